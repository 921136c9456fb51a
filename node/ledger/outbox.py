"""The outbox: the objects that are due for each destination, and the outcome of each attempt to send one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Select, bindparam, exists, select
from sqlalchemy.orm import aliased

from analyzers.output import counted
from node.config.peers import OBJECT_KINDS
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.tables import IMAGE, DeliveryRow, NoticeRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import UNSENT_STATES, CommitmentState, DeliveryState, Event, Explanation, Reason, allows
from sr_templates.types import NoticeKind

MAX_BACK_OFF_SECONDS = 60.0
DELIVERIES = (
    select(DeliveryRow)
    .join(DeliveryRow.object)
    .join(StudyRow, StudyRow.id == ObjectRow.study_id)
    .outerjoin(ObjectRow.result)
    .outerjoin(ObjectRow.notice)
)
# Only an urgent notice is sent for a study that is blocked, or has changed since the object was confirmed.
SENDABLE = DELIVERIES.where(
    DeliveryRow.state == DeliveryState.PENDING,
    (results.IS_VALID & results.SOURCES_ARE_RELEASED)
    | ((NoticeRow.revision == StudyRow.revision) & StudyRow.conflict.is_(None))
    | NoticeRow.is_urgent,
)

_OLD_DELIVERY, _OLD_OBJECT, _OLD_RESULT = aliased(DeliveryRow), aliased(ObjectRow), aliased(ResultRow)
_HAS_EARLIER_VERSION = exists().where(
    (_OLD_RESULT.study_id == ResultRow.study_id) & (_OLD_RESULT.version < ResultRow.version),
    (_OLD_OBJECT.result_id == _OLD_RESULT.id) & _OLD_OBJECT.task.is_not_distinct_from(ObjectRow.task),
    (_OLD_DELIVERY.object_id == _OLD_OBJECT.id) & (_OLD_DELIVERY.destination == DeliveryRow.destination),
    _OLD_DELIVERY.offered_at.is_not(None),
)
# A withdrawal page, a rejection note, a new version of what the destination has, or what a person asked for.
_IS_FOLLOW_UP = (
    ObjectRow.kind.not_in((*OBJECT_KINDS, IMAGE)) | _HAS_EARLIER_VERSION | DeliveryRow.is_requested
)
# SQLite reuses the ids of a deleted study's rows, so an item is identified by its UID as well.
_IS_ITEM = (DeliveryRow.id == bindparam("id")) & (ObjectRow.sop_instance_uid == bindparam("uid"))
_SENDABLE_ITEM, _ITEM = SENDABLE.where(_IS_ITEM), DELIVERIES.where(_IS_ITEM)


@dataclass(frozen=True)
class OutboxItem:
    """A delivery as it was read, for use outside the transaction."""

    delivery_id: int
    study_id: int
    sop_class_uid: str
    sop_instance_uid: str
    path: str
    kind: str
    attempts: int
    research_model: str | None
    rule: str | None
    was_offered: bool  # in an earlier attempt
    keeps_failing: bool = False
    is_optional: bool = False  # a rejection note, which many archives refuse
    former_place: tuple[str, str] | None = None  # a page's study UID, and the former patient ID that it has


def back_off_seconds(failures: int) -> float:
    """Return the wait before an object or an unreachable peer is tried again: 1 s, doubling to a minute."""
    return min(MAX_BACK_OFF_SECONDS, 2.0 ** min(failures - 1, 16))  # the inner limit prevents an overflow


def timeline_message(destination: str, count: int, outcome: str) -> str:
    return f"{destination}: {counted(count, 'object')} {outcome}".strip()


def next_items(ledger: Transaction, destination: str, *, only_follow_ups: bool = False) -> list[OutboxItem]:
    """Return the due objects of the result or notice that has waited longest."""
    sendable = SENDABLE.where(DeliveryRow.destination == destination)
    return due_items(ledger, sendable.where(_IS_FOLLOW_UP) if only_follow_ups else sendable)


def next_unmarked(
    ledger: Transaction, destination: str, reason: Reason, *, with_follow_ups: bool
) -> list[OutboxItem]:
    """Return one result's due objects that lack this reason. `NOT_A_DESTINATION` goes before any other."""
    lacks = (DeliveryRow.reason_code.is_distinct_from(code) for code in (reason, Reason.NOT_A_DESTINATION))
    unmarked = SENDABLE.where(DeliveryRow.destination == destination, *lacks)
    return due_items(ledger, unmarked if with_follow_ups else unmarked.where(~_IS_FOLLOW_UP))


def has_become_due(ledger: Transaction, destination: str, since: datetime) -> bool:
    is_new = (DeliveryRow.due_at > since) & (DeliveryRow.due_at <= ledger.now)
    return bool(
        ledger.scalar(select(SENDABLE.where(DeliveryRow.destination == destination, is_new).exists()))
    )


def due_items(ledger: Transaction, deliveries: Select[DeliveryRow]) -> list[OutboxItem]:
    """From a query built on `DELIVERIES`, return one result's or notice's due objects, least tried first."""
    due = deliveries.where(DeliveryRow.due_at <= ledger.now)
    first = ledger.scalar(due.order_by(DeliveryRow.due_at, DeliveryRow.id).limit(1))
    if first is None:
        return []
    result = first.object.result
    siblings = due.where(
        ObjectRow.result_id == result.id if result else ObjectRow.notice_id == first.object.notice_id
    )
    rows = ledger.execute(siblings.add_columns(ObjectRow).order_by(DeliveryRow.attempts, ObjectRow.id))
    return [_as_item(delivery, obj, result.rule if result else None) for delivery, obj in rows]


def pending_destinations(ledger: Transaction) -> set[str]:
    """Return the destinations for which anything is waiting, including those that have left the config."""
    names = select(DeliveryRow.destination).distinct()
    return {
        *ledger.scalars(names.where(DeliveryRow.state.in_(UNSENT_STATES))),
        *ledger.scalars(names.where(DeliveryRow.commitment == CommitmentState.AWAITED)),
    }


def study_of(ledger: Transaction, item: OutboxItem) -> StudyRow | None:
    """Return the item's study, marked as changed, or None if it has been deleted."""
    return ledger.touch_study(item.study_id) if ledger.scalar(_ITEM, _key(item)) else None


def deliveries_of(ledger: Transaction, items: Sequence[OutboxItem]) -> list[DeliveryRow]:
    """Return the rows of one result's items, or none if their study has been deleted."""
    if not study_of(ledger, items[0]):
        return []
    ids = [item.delivery_id for item in items]
    return list(ledger.scalars(select(DeliveryRow).where(DeliveryRow.id.in_(ids))))


def offer(ledger: Transaction, item: OutboxItem) -> bool:
    """Say whether an object may be sent now. Commit this before sending, in case the node dies meanwhile."""
    if (delivery := ledger.scalar(_SENDABLE_ITEM, _key(item))) is None:
        return False
    ledger.touch_study(item.study_id)
    delivery.offered_at = delivery.offered_at or ledger.now
    if delivery.object.owner.offered_at is None:
        results.mark_offered(ledger, delivery.object.owner)
    return True


def undo_offer(ledger: Transaction, item: OutboxItem) -> None:
    """The destination refused the object. Unless an earlier attempt reached it, no notice may name it."""
    if not item.was_offered:
        for delivery in deliveries_of(ledger, [item]):
            delivery.offered_at = None


def mark_sent(
    ledger: Transaction, item: OutboxItem, warning: str | None = None, *, wants_commitment: bool = False
) -> None:
    if (delivery := _count_attempt(ledger, item, warning)) and allows(delivery.state, Event.STORED):
        ledger.apply(delivery, Event.STORED)
        delivery.sent_at = delivery.due_at = ledger.now
        if wants_commitment:
            ledger.apply(delivery, Event.COMMITMENT_NEEDED)


def defer(ledger: Transaction, item: OutboxItem, why: Explanation | str) -> None:
    if delivery := _count_attempt(ledger, item, why):
        delivery.due_at = ledger.after(back_off_seconds(delivery.attempts))


def park(ledger: Transaction, item: OutboxItem, why: str) -> None:
    if (delivery := _count_attempt(ledger, item, why)) and allows(delivery.state, Event.REFUSED):
        ledger.apply(delivery, Event.REFUSED)


def give_up(ledger: Transaction, items: Sequence[OutboxItem], why: Explanation) -> None:
    """Cancel a notice that its destination does not need or does not take."""
    _take_out(ledger, items, Event.DELIVERY_CANCELLED, why)


def hold_back(ledger: Transaction, items: Sequence[OutboxItem]) -> None:
    """Take research scores out of the outbox, because the config no longer allows them."""
    if study := _take_out(ledger, items, Event.RESEARCH_DISALLOWED):
        for model in dict.fromkeys(item.research_model for item in items):
            message = f"The research score of {model} is held back: the running node does not allow it."
            ledger.note(study, message)


def cancel_unwanted(ledger: Transaction, items: Sequence[OutboxItem], destination: str) -> None:
    """Take objects out of the outbox, because the peer's `objects` setting no longer lists their kinds."""
    if study := _take_out(ledger, items, Event.DELIVERY_CANCELLED):
        kinds = " or ".join(dict.fromkeys(item.kind for item in items))
        ledger.note(study, f"{destination} no longer takes {kinds} objects, so they are not sent to it.")


def postpone(
    ledger: Transaction, items: Sequence[OutboxItem], why: Explanation | str, seconds: float = 0
) -> None:
    """Move these to the back of the outbox. They were not tried, so no attempt is counted."""
    for delivery in _still_pending(ledger, items):
        delivery.explain(why)
        delivery.due_at = ledger.after(seconds)


def _key(item: OutboxItem) -> dict[str, object]:
    return {"id": item.delivery_id, "uid": item.sop_instance_uid}


def _count_attempt(
    ledger: Transaction, item: OutboxItem, note: Explanation | str | None
) -> DeliveryRow | None:
    if delivery := ledger.scalar(_ITEM, _key(item)):
        ledger.touch_study(item.study_id)
        delivery.attempts += 1
        if delivery.state is DeliveryState.PENDING or note is None:  # keep why it was cancelled meanwhile
            delivery.explain(note)
    return delivery


def _still_pending(ledger: Transaction, items: Sequence[OutboxItem]) -> list[DeliveryRow]:
    return [delivery for delivery in deliveries_of(ledger, items) if delivery.state is DeliveryState.PENDING]


def _take_out(
    ledger: Transaction, items: Sequence[OutboxItem], event: Event, why: Explanation | None = None
) -> StudyRow | None:
    for delivery in _still_pending(ledger, items):
        ledger.apply(delivery, event)
        delivery.explain(why)
    return study_of(ledger, items[0])


def _as_item(delivery: DeliveryRow, obj: ObjectRow, rule: str | None) -> OutboxItem:
    notice = obj.notice
    former_id = notice.former_patient_id if notice else None
    return OutboxItem(
        delivery_id=delivery.id,
        study_id=obj.study_id,
        sop_class_uid=obj.sop_class_uid,
        sop_instance_uid=obj.sop_instance_uid,
        path=obj.path,
        kind=obj.kind,
        attempts=delivery.attempts,
        research_model=obj.research_model,
        rule=rule,
        was_offered=delivery.offered_at is not None,
        keeps_failing=delivery.reason_code is Reason.KEEPS_FAILING,
        is_optional=notice is not None and notice.kind is NoticeKind.REJECTION,
        former_place=(notice.study.uid, former_id) if notice and former_id is not None else None,
    )
