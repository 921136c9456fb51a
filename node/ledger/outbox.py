"""What is owed to each destination, and what became of each try."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Select, bindparam, exists, select
from sqlalchemy.orm import aliased

from node.config.peers import OBJECT_KINDS
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import ENDED_DELIVERY_STATES, CommitmentState, DeliveryState
from node.wording import counted

LONGEST_PAUSE_SECONDS = 60.0
DELIVERIES = select(DeliveryRow).join(DeliveryRow.object).join(ObjectRow.result).join(ResultRow.study)

_PENDING = DELIVERIES.where(DeliveryRow.state == DeliveryState.PENDING, results.IS_UP_TO_DATE)
_OFFER, _OFFERED, _EARLIER = aliased(DeliveryRow), aliased(ObjectRow), aliased(ResultRow)
_HOLDS_EARLIER = exists().where(
    (_EARLIER.study_id == ResultRow.study_id) & (_EARLIER.version < ResultRow.version),
    (_OFFERED.result_id == _EARLIER.id) & _OFFERED.task.is_not_distinct_from(ObjectRow.task),
    (_OFFER.object_id == _OFFERED.id) & (_OFFER.destination == DeliveryRow.destination),
    _OFFER.offered_at.is_not(None),
)
# A withdrawal page, a rejection note, or what replaces something that the destination holds.
_TAKES_BACK = ObjectRow.kind.not_in(OBJECT_KINDS) | _HOLDS_EARLIER
# Once a study is deleted, SQLite gives its rows' ids to the next one, so a parcel is known by UID as well.
_IS_PARCEL = (DeliveryRow.id == bindparam("id")) & (ObjectRow.sop_instance_uid == bindparam("uid"))
_TO_OFFER = _PENDING.add_columns(ResultRow).where(_IS_PARCEL)
_STUDY = DELIVERIES.with_only_columns(StudyRow.id).where(_IS_PARCEL)


@dataclass(frozen=True)
class OutboxItem:
    delivery_id: int
    study_id: int
    sop_class_uid: str
    sop_instance_uid: str
    path: str
    kind: str
    attempts: int
    research_model: str | None
    rule: str | None
    was_offered: bool  # on an earlier try


def back_off_seconds(failures: int) -> float:
    return min(LONGEST_PAUSE_SECONDS, 2.0 ** min(failures - 1, 16))


def summary(destination: str, count: int, what: str) -> str:
    return f"{destination}: {counted(count, 'object')} {what}"


def next_items(ledger: Transaction, destination: str) -> list[OutboxItem]:
    """Return the due objects of the result that has waited longest."""
    return due_items(ledger, _PENDING.where(DeliveryRow.destination == destination))


def next_withdrawals(ledger: Transaction, destination: str) -> list[OutboxItem]:
    return due_items(ledger, _PENDING.where(DeliveryRow.destination == destination, _TAKES_BACK))


def due_items(ledger: Transaction, deliveries: Select[DeliveryRow]) -> list[OutboxItem]:
    """Of a selection from `DELIVERIES`, return those that are due, for one result."""
    due = deliveries.where(DeliveryRow.due_at <= ledger.now)
    first = ledger.scalar(due.order_by(DeliveryRow.due_at, DeliveryRow.id).limit(1))
    if first is None:
        return []
    result = first.object.result
    rows = ledger.execute(due.add_columns(ObjectRow).where(ResultRow.id == result.id).order_by(ObjectRow.id))
    return [_as_parcel(delivery, obj, result) for delivery, obj in rows]


def pending_destinations(ledger: Transaction) -> set[str]:
    """Name those for which anything waits, whether or not the config still does."""
    names = select(DeliveryRow.destination).distinct()
    unsent = set(DeliveryState).difference(ENDED_DELIVERY_STATES)
    return {
        *ledger.scalars(names.where(DeliveryRow.state.in_(unsent))),
        *ledger.scalars(names.where(DeliveryRow.commitment == CommitmentState.AWAITED)),
    }


def touch_study_of(ledger: Transaction, item: OutboxItem) -> StudyRow | None:
    """Return None if the study has been deleted."""
    return ledger.touch_study(item.study_id) if ledger.scalar(_STUDY, _key(item)) else None


def touch_deliveries(ledger: Transaction, items: Sequence[OutboxItem]) -> list[DeliveryRow]:
    """Return the rows of one result's parcels, or none if its study has been deleted."""
    if not touch_study_of(ledger, items[0]):
        return []
    these = DeliveryRow.id.in_([item.delivery_id for item in items])
    return list(ledger.scalars(select(DeliveryRow).where(these)))


def offer(ledger: Transaction, item: OutboxItem) -> bool:
    """Say whether an object may leave now. Commit this before sending it, in case the node dies meanwhile."""
    found = ledger.execute(_TO_OFFER, _key(item)).first() if touch_study_of(ledger, item) else None
    if found is None:
        return False
    delivery, result = found
    delivery.offered_at = delivery.offered_at or ledger.now
    if result.offered_at is None:
        results.mark_offered(ledger, result)
    return True


def mark_sent(
    ledger: Transaction, item: OutboxItem, warning: str | None = None, *, wants_commitment: bool = False
) -> None:
    if delivery := _tried(ledger, item, warning):
        delivery.state, delivery.sent_at, delivery.due_at = DeliveryState.SENT, ledger.now, ledger.now
        delivery.commitment = CommitmentState.AWAITED if wants_commitment else None


def defer(ledger: Transaction, item: OutboxItem, why: str) -> None:
    if delivery := _tried(ledger, item, why):
        delivery.due_at = ledger.after(back_off_seconds(delivery.attempts))


def park(ledger: Transaction, item: OutboxItem, why: str) -> None:
    if (delivery := _tried(ledger, item, why)) and delivery.state is DeliveryState.PENDING:
        delivery.state = DeliveryState.PARKED


def take_back_offer(ledger: Transaction, item: OutboxItem) -> None:
    """The destination said no. Unless an earlier try reached it, no rejection note may name this."""
    if not item.was_offered:
        for delivery in touch_deliveries(ledger, [item]):
            delivery.offered_at = None


def hold_back(ledger: Transaction, items: Sequence[OutboxItem]) -> None:
    """Take research scores out of the outbox, since the config has stopped allowing them."""
    if study := _take_out(ledger, items, DeliveryState.HELD_BACK):
        for model in dict.fromkeys(item.research_model for item in items):
            message = f"The research score of {model} is held back: the running node does not allow it."
            ledger.note(study, message)


def cancel_unwanted(ledger: Transaction, items: Sequence[OutboxItem], destination: str) -> None:
    """Take objects out of the outbox, since their kinds have left the peer's `objects`."""
    if study := _take_out(ledger, items, DeliveryState.CANCELLED):
        kinds = " or ".join(dict.fromkeys(item.kind for item in items))
        ledger.note(study, f"{destination} no longer takes {kinds} objects, so it is not sent them.")


def note_unreachable(ledger: Transaction, items: Sequence[OutboxItem], why: str) -> None:
    """Send these to the back of the line. The objects were not tried, so no attempt is counted."""
    for delivery in touch_deliveries(ledger, items):
        if delivery.state is DeliveryState.PENDING:
            delivery.note, delivery.due_at = why, ledger.now


def next_untold(ledger: Transaction, destination: str, why: str, *, withdrawals: bool) -> list[OutboxItem]:
    """Return one result's due objects whose note does not yet say why they wait."""
    untold = _PENDING.where(DeliveryRow.destination == destination, DeliveryRow.note.is_distinct_from(why))
    return due_items(ledger, untold if withdrawals else untold.where(~_TAKES_BACK))


def _key(item: OutboxItem) -> dict[str, object]:
    return {"id": item.delivery_id, "uid": item.sop_instance_uid}


def _tried(ledger: Transaction, item: OutboxItem, note: str | None) -> DeliveryRow | None:
    if not touch_study_of(ledger, item):
        return None
    delivery = ledger.get_one(DeliveryRow, item.delivery_id)
    delivery.attempts += 1
    delivery.note = note
    return delivery


def _take_out(ledger: Transaction, items: Sequence[OutboxItem], state: DeliveryState) -> StudyRow | None:
    for delivery in touch_deliveries(ledger, items):
        if delivery.state is DeliveryState.PENDING:
            delivery.state, delivery.note = state, None
    return touch_study_of(ledger, items[0])


def _as_parcel(delivery: DeliveryRow, obj: ObjectRow, result: ResultRow) -> OutboxItem:
    return OutboxItem(
        delivery_id=delivery.id,
        study_id=result.study_id,
        sop_class_uid=obj.sop_class_uid,
        sop_instance_uid=obj.sop_instance_uid,
        path=obj.path,
        kind=obj.kind,
        attempts=delivery.attempts,
        research_model=obj.research_model,
        rule=result.rule,
        was_offered=delivery.offered_at is not None,
    )
