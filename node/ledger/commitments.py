"""Storage commitment: the sent objects that a destination has yet to confirm that it keeps."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from sqlalchemy import exists, select

from node.dicom_status import CLASS_NOT_SUPPORTED
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import DELIVERIES, OutboxItem
from node.ledger.tables import DeliveryRow, ObjectRow
from node.lifecycle import OPEN_COMMITMENT_STATES, CommitmentState, Event, ResultState

REPORT_WAITS_SECONDS = (60, 600, 3600, 6 * 3600, 24 * 3600)  # after each request; an archive may take hours
MAX_RESENDS = 3
UIDS_PER_QUERY = 500

_IS_AWAITED = DeliveryRow.commitment == CommitmentState.AWAITED


def next_awaited(ledger: Transaction, destination: str) -> list[OutboxItem]:
    """Return the objects of one result for which a commitment request is due."""
    return outbox.due_items(ledger, DELIVERIES.where(_IS_AWAITED, DeliveryRow.destination == destination))


def is_awaited(ledger: Transaction, item: OutboxItem) -> bool:
    return bool(ledger.scalar(select(exists().where(DeliveryRow.id == item.delivery_id, _IS_AWAITED))))


def abandon(ledger: Transaction, items: Sequence[OutboxItem], why: str, *, min_requests: int = 0) -> bool:
    """Stop asking about those that were asked about `min_requests` times. Say whether there were any."""
    deliveries = [row for row in _awaited(ledger, items) if row.commitment_requests >= min_requests]
    for delivery in deliveries:
        ledger.apply(delivery, Event.COMMITMENT_ABANDONED)
        delivery.explain(why)
    if deliveries:
        message = outbox.timeline_message(deliveries[0].destination, len(deliveries), f"not committed. {why}")
        ledger.note(ledger.touch_study(items[0].study_id), message)
    return bool(deliveries)


def mark_requested(ledger: Transaction, items: Sequence[OutboxItem], transaction_uid: str) -> None:
    """Commit this before sending the request, since the report can arrive before the request's answer."""
    for delivery in _awaited(ledger, items):
        delivery.due_at = ledger.after(REPORT_WAITS_SECONDS[delivery.commitment_requests])
        delivery.commitment_requests += 1
        delivery.transaction_uid = transaction_uid


def note_request_failed(ledger: Transaction, items: Sequence[OutboxItem], why: str) -> None:
    for delivery in _awaited(ledger, items):
        delivery.explain(why)
        delivery.due_at = max(delivery.due_at, ledger.after(REPORT_WAITS_SECONDS[0]))


def record_report(
    ledger: Transaction,
    destinations: Collection[str],
    transaction_uid: str,
    committed: Collection[str],
    failed: Mapping[str, int],
) -> None:
    """A commitment counts however late it comes. A failure counts only in answer to the latest request."""
    outcomes: Counter[tuple[int, str, str]] = Counter()
    for delivery, obj in _open_deliveries(ledger, destinations, sorted({*committed, *failed})):
        is_latest, failure = delivery.transaction_uid == transaction_uid, failed.get(obj.sop_instance_uid)
        # If two peers share an AE title and a host, only the transaction tells whose report this is.
        if failure is None and (is_latest or len(destinations) == 1):
            ledger.apply(delivery, Event.COMMITMENT_REPORTED)
            delivery.explain(None)
            outcomes[obj.study_id, delivery.destination, "committed."] += 1
        elif failure is not None and is_latest:
            outcomes[obj.study_id, delivery.destination, _record_failure(ledger, delivery, failure)] += 1
    for (study_id, destination, outcome), count in outcomes.items():
        ledger.note(ledger.touch_study(study_id), outbox.timeline_message(destination, count, outcome))


def _open_deliveries(
    ledger: Transaction, destinations: Collection[str], uids: Sequence[str]
) -> Iterator[tuple[DeliveryRow, ObjectRow]]:
    is_open = DeliveryRow.commitment.in_(OPEN_COMMITMENT_STATES) & DeliveryRow.destination.in_(destinations)
    rows = select(DeliveryRow, ObjectRow).join(DeliveryRow.object).where(is_open)
    for start in range(0, len(uids), UIDS_PER_QUERY):
        batch = rows.where(ObjectRow.sop_instance_uid.in_(uids[start : start + UIDS_PER_QUERY]))
        yield from ((delivery, obj) for delivery, obj in ledger.execute(batch).all())


def _record_failure(ledger: Transaction, delivery: DeliveryRow, status: int) -> str:
    """Send the object again if that can help. Return the outcome, for the timeline."""
    note, result = f"The peer did not commit to keeping the object (0x{status:04X}).", delivery.object.result
    delivery.explain(note)
    delivery.transaction_uid = None
    if (
        delivery.commitment is CommitmentState.UNCONFIRMED  # retention may have freed its file since
        or status == CLASS_NOT_SUPPORTED  # the peer commits to no object of this class
        or (result and result.state is not ResultState.CURRENT)
    ):
        ledger.apply(delivery, Event.COMMITMENT_ABANDONED)
        return f"not committed (0x{status:04X})."
    ledger.apply(delivery, Event.COMMITMENT_FAILED)
    delivery.sent_at = None
    if delivery.commitment_requests > MAX_RESENDS:
        ledger.apply(delivery, Event.REPEATEDLY_NOT_KEPT)
        delivery.commitment_requests = 0
        return f"parked until `parenchyma studies retry`. {note}"
    ledger.apply(delivery, Event.NOT_KEPT)
    delivery.attempts, delivery.due_at = 0, ledger.after(4.0 ** (delivery.commitment_requests - 1))
    return f"to be sent again. {note}"


def _awaited(ledger: Transaction, items: Sequence[OutboxItem]) -> list[DeliveryRow]:
    return [row for row in outbox.deliveries_of(ledger, items) if row.commitment is CommitmentState.AWAITED]
