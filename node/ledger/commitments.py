"""Storage commitment: which sent objects a destination has yet to vouch for."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from sqlalchemy import exists, select

from node.dicom_status import CLASS_NOT_SUPPORTED
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import DELIVERIES, OutboxItem
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow
from node.lifecycle import CommitmentState, DeliveryState, ResultState

REPORT_WAITS_SECONDS = (60, 600, 3600, 6 * 3600, 24 * 3600)  # after each request; an archive may take hours
MAX_RESENDS = 3
UIDS_A_QUERY = 500

_AWAITED = DELIVERIES.where(DeliveryRow.commitment == CommitmentState.AWAITED)


def next_awaited(ledger: Transaction, destination: str) -> list[OutboxItem]:
    """Return the objects of one result that it is time to ask about."""
    return outbox.due_items(ledger, _AWAITED.where(DeliveryRow.destination == destination))


def give_up_on_exhausted(ledger: Transaction, items: Sequence[OutboxItem]) -> bool:
    """Stop waiting for those that have been asked about too often, and say whether there were any."""
    limit = len(REPORT_WAITS_SECONDS)
    exhausted = [row for row in _awaited(ledger, items) if row.commitment_requests >= limit]
    _give_up(ledger, exhausted, f"No report came after {limit} requests. Check that it can call this node.")
    return bool(exhausted)


def give_up(ledger: Transaction, items: Sequence[OutboxItem], why: str) -> None:
    _give_up(ledger, _awaited(ledger, items), why)


def mark_requested(ledger: Transaction, items: Sequence[OutboxItem], transaction_uid: str) -> None:
    """Commit this before asking, since the report can come before the answer."""
    for delivery in _awaited(ledger, items):
        delivery.due_at = ledger.after(REPORT_WAITS_SECONDS[delivery.commitment_requests])
        delivery.commitment_requests += 1
        delivery.transaction_uid = transaction_uid


def note_unasked(ledger: Transaction, items: Sequence[OutboxItem], why: str) -> None:
    for delivery in _awaited(ledger, items):
        delivery.note, delivery.due_at = why, max(delivery.due_at, ledger.after(REPORT_WAITS_SECONDS[0]))


def is_awaited(ledger: Transaction, item: OutboxItem) -> bool:
    awaited = (DeliveryRow.id == item.delivery_id) & (DeliveryRow.commitment == CommitmentState.AWAITED)
    return bool(ledger.scalar(select(exists().where(awaited))))


def record_report(
    ledger: Transaction,
    destinations: Collection[str],
    transaction_uid: str,
    committed: Collection[str],
    failed: Mapping[str, int],
) -> None:
    """A commitment counts however late it comes. A failure counts only in answer to the latest request."""
    tallies: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for delivery, uid, study_id in _asked_about(ledger, destinations, {*committed, *failed}):
        tally = tallies[study_id, delivery.destination]
        is_latest = delivery.transaction_uid == transaction_uid
        if uid not in failed and (is_latest or len(destinations) == 1):  # two may share a title and a host
            delivery.commitment, delivery.note = CommitmentState.COMMITTED, None
            tally["committed."] += 1
        elif is_latest:
            tally[_record_failure(ledger, delivery, failed[uid])] += 1
    for (study_id, destination), tally in tallies.items():
        for what, count in tally.items():
            ledger.note(ledger.touch_study(study_id), outbox.summary(destination, count, what))


def _asked_about(
    ledger: Transaction, destinations: Collection[str], uids: Collection[str]
) -> list[tuple[DeliveryRow, str, int]]:
    """Return each delivery with its object's UID and its study, which is marked as changed."""
    is_open = DeliveryRow.commitment.in_([CommitmentState.AWAITED, CommitmentState.UNCONFIRMED])
    asked = DELIVERIES.where(is_open, DeliveryRow.destination.in_(destinations))
    found: list[tuple[DeliveryRow, str, int]] = []
    remaining = iter(uids)
    while some := list(islice(remaining, UIDS_A_QUERY)):
        these = asked.where(ObjectRow.sop_instance_uid.in_(some))
        for study_id in set(ledger.scalars(these.with_only_columns(ResultRow.study_id))):
            ledger.touch_study(study_id)
        rows = ledger.execute(these.add_columns(ObjectRow.sop_instance_uid, ResultRow.study_id))
        found += [(delivery, uid, study_id) for delivery, uid, study_id in rows]
    return found


def _record_failure(ledger: Transaction, delivery: DeliveryRow, reason: int) -> str:
    delivery.note = note = f"It would not commit to keeping it (0x{reason:04X})."
    is_given_up = delivery.commitment is CommitmentState.UNCONFIRMED  # so its file may be gone
    if (
        is_given_up
        or reason == CLASS_NOT_SUPPORTED  # for commitment, so sending it again would not help
        or delivery.object.result.standing is not ResultState.CURRENT
    ):
        delivery.commitment, delivery.transaction_uid = CommitmentState.UNCONFIRMED, None
        return f"not committed (0x{reason:04X})."
    delivery.commitment = delivery.transaction_uid = delivery.sent_at = None
    if delivery.commitment_requests > MAX_RESENDS:
        delivery.state, delivery.commitment_requests = DeliveryState.PARKED, 0
        return f"parked until `parenchyma studies retry`. {note}"
    delivery.state, delivery.attempts = DeliveryState.PENDING, 0
    delivery.due_at = ledger.after(4.0 ** (delivery.commitment_requests - 1))
    return f"to be sent again. {note}"


def _awaited(ledger: Transaction, items: Sequence[OutboxItem]) -> list[DeliveryRow]:
    return [
        row for row in outbox.touch_deliveries(ledger, items) if row.commitment is CommitmentState.AWAITED
    ]


def _give_up(ledger: Transaction, deliveries: Sequence[DeliveryRow], why: str) -> None:
    for delivery in deliveries:
        delivery.commitment, delivery.note = CommitmentState.UNCONFIRMED, why
    if deliveries:
        message = outbox.summary(deliveries[0].destination, len(deliveries), f"not committed. {why}")
        ledger.note(deliveries[0].object.result.study, message)
