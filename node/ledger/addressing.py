"""Which destinations a new object is for, and whether it waits."""

from collections.abc import Iterator
from dataclasses import asdict

from node.config import Config
from node.ledger.database import Transaction
from node.ledger.row_states import DeliveryState
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow
from node.routing.router import Route
from node.work.assignments import NewResult, WrittenObject


def addressed(ledger: Transaction, new: NewResult, config: Config) -> list[ObjectRow]:
    """A replacement also goes wherever its predecessors went, whatever the rules say now.

    A hold does not keep it from a destination that would otherwise go on showing the old numbers.
    """
    predecessors = list(_predecessors(ledger, new.replaces_id))
    holders = {
        (obj.task, delivery.destination)
        for row in predecessors
        for obj in row.objects
        for delivery in obj.deliveries
        if delivery.offered_at
    }
    is_urgent = bool(predecessors) and not predecessors[0].standing.is_taken_back
    rows = []
    for written in new.objects:
        holding = sorted(destination for task, destination in holders if task == written.task)
        deliveries = [
            delivery_to(ledger, to, _state(written, new.route, is_urgent and to in holding), config)
            for to in dict.fromkeys([*new.route.send_to, *holding])
            if _takes(config, to, written.kind)
        ]
        rows.append(ObjectRow(**asdict(written), deliveries=deliveries))
    return rows


def told_of_decline(route: Route, config: Config) -> list[str]:
    return [to for to in route.send_to if route.notify_declined and _takes(config, to, "capture")]


def delivery_to(ledger: Transaction, destination: str, state: DeliveryState, config: Config) -> DeliveryRow:
    delivery = DeliveryRow(destination=destination, state=state, due_at=ledger.now)
    peer = config.peers.get(destination)
    if state is DeliveryState.PENDING and not (peer and peer.can_be_called):
        delivery.state = DeliveryState.PARKED
        delivery.note = (
            f"{destination} holds an earlier result, but the config no longer says how to call it."
        )
    return delivery


def _predecessors(ledger: Transaction, result_id: int | None) -> Iterator[ResultRow]:
    while result_id is not None:
        yield (row := ledger.get_one(ResultRow, result_id))
        result_id = row.replaces_id


def _state(written: WrittenObject, route: Route, is_urgent: bool) -> DeliveryState:
    if not route.may_send(written.research_model):
        return DeliveryState.HELD_BACK
    return DeliveryState.HELD if route.hold and not is_urgent else DeliveryState.PENDING


def _takes(config: Config, destination: str, kind: str) -> bool:
    return destination not in config.peers or config.peers[destination].accepts_kind(kind)
