"""Read-only queries on the job queue and the outbox. Their cost does not grow with the ledger."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, exists, func, or_, select, true
from sqlalchemy.orm import aliased

from node.ledger.database import Transaction
from node.ledger.outbox import SENDABLE
from node.ledger.tables import DeliveryRow, JobRow, NoticeRow, ResultRow, StudyRow
from node.lifecycle import DeliveryState, JobClass, JobState

SUSPECT_INTERRUPTIONS = 2

_OTHER = aliased(JobRow)
# Jobs during which the node crashed repeatedly run one at a time, to tell which of them is the cause.
_BOTH_SUSPECT = (JobRow.interruptions >= SUSPECT_INTERRUPTIONS) & (
    _OTHER.interruptions >= SUSPECT_INTERRUPTIONS
)
_MUST_WAIT = exists().where(
    _OTHER.state == JobState.RUNNING, (_OTHER.study_id == JobRow.study_id) | _BOTH_SUSPECT
)
_IS_NEW_AND_QUICK = JobRow.is_quick & ~JobRow.is_backfill
_OF_CLASS = {
    JobClass.ALL: true(),
    JobClass.CT: ~JobRow.is_quick,
    JobClass.RADIOGRAPHS: JobRow.is_quick.expression,
}


def claimable(
    ledger: Transaction, *, only_quick: bool = False, job_class: JobClass = JobClass.ALL
) -> Select[JobRow]:
    """Return the jobs that may be claimed, most urgent first. `only_quick` leaves out back-fills too."""
    jobs = select(JobRow).where(
        _is_ready(ledger.now), _IS_NEW_AND_QUICK if only_quick else _OF_CLASS[job_class]
    )
    urgency = (JobRow.is_backfill, JobRow.is_quick.desc(), JobRow.priority.desc(), JobRow.ready_at, JobRow.id)
    return jobs.order_by(*urgency)


def has_work(ledger: Transaction, *, only_quick: bool = False, job_class: JobClass = JobClass.ALL) -> bool:
    jobs = claimable(ledger, only_quick=only_quick, job_class=job_class)
    return bool(ledger.scalar(select(jobs.order_by(None).exists())))


def has_settled(now: datetime) -> ColumnElement[bool]:
    return (JobRow.state == JobState.SETTLING) & (JobRow.ready_at <= now)


def has_expired(now: datetime) -> ColumnElement[bool]:
    return (JobRow.state == JobState.RUNNING) & (JobRow.lease_ends_at <= now)


def is_timer_due(ledger: Transaction) -> bool:
    """Say whether `jobs.advance` has anything to do."""
    return _count(ledger, or_(has_settled(ledger.now), has_expired(ledger.now))) > 0


def is_quick_job_stuck(ledger: Transaction, worker: str, workers: int) -> bool:
    """Say whether a quick job waits, while all the workers of that name run a slow job or a back-fill."""
    are_all_busy = _count(ledger, _is_running_on(worker), ~_IS_NEW_AND_QUICK) >= workers
    return are_all_busy and has_work(ledger, only_quick=True)


def is_new_ct_stuck(ledger: Transaction, worker: str, workers: int) -> bool:
    """Say whether more new CTs wait than there are workers of that name without a job."""
    waiting = _count(ledger, _is_ready(ledger.now), ~JobRow.is_quick, ~JobRow.is_backfill)
    return waiting > workers - _count(ledger, _is_running_on(worker))


def _is_ready(now: datetime) -> ColumnElement[bool]:
    return (JobRow.state == JobState.QUEUED) & (JobRow.ready_at <= now) & ~_MUST_WAIT


def _is_running_on(worker: str) -> ColumnElement[bool]:
    return (JobRow.state == JobState.RUNNING) & (JobRow.worker == worker)


def _count(ledger: Transaction, *conditions: ColumnElement[bool]) -> int:
    return ledger.scalar(select(func.count(JobRow.id)).where(*conditions)) or 0


class OutboxStats(NamedTuple):
    objects: int = 0
    oldest_seconds: float = 0.0


def count_received(ledger: Transaction, seconds: float) -> int:
    return ledger.scalar(select(func.count()).where(StudyRow.last_received_at > ledger.after(-seconds))) or 0


def queue_wait_seconds(ledger: Transaction) -> float:
    """Return the longest time that a queued job, other than a back-fill, has waited for a worker."""
    queued = select(func.min(JobRow.ready_at)).where(JobRow.state == JobState.QUEUED, ~JobRow.is_backfill)
    return _seconds_since(ledger.scalar(queued), ledger)


def outbox_stats(ledger: Transaction) -> dict[str, OutboxStats]:
    """Return how many objects are due for each destination, and the age of the oldest."""
    oldest = func.min(func.coalesce(ResultRow.created_at, NoticeRow.created_at))
    pending = SENDABLE.with_only_columns(DeliveryRow.destination, func.count(), oldest).group_by(
        DeliveryRow.destination
    )
    return {
        to: OutboxStats(count, _seconds_since(oldest, ledger))
        for to, count, oldest in ledger.execute(pending)
    }


def last_error(ledger: Transaction, destination: str) -> str | None:
    """Return why the latest object that has yet to reach a destination did not."""
    for state in (DeliveryState.PENDING, DeliveryState.PARKED):
        failed = select(DeliveryRow.note).filter_by(state=state, destination=destination)
        if note := ledger.scalar(
            failed.where(DeliveryRow.note != "").order_by(DeliveryRow.due_at.desc()).limit(1)
        ):
            return note
    return None


def _seconds_since(moment: datetime | None, ledger: Transaction) -> float:
    return max(0.0, (ledger.now - moment).total_seconds()) if moment else 0.0
