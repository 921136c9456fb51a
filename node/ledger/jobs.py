"""Which of a study's series a result may be made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from secrets import token_hex

from sqlalchemy import ColumnElement, Select, bindparam, exists, select, update
from sqlalchemy.orm import aliased

from node.assignments import Assignment, JobOutcome
from node.config import Config
from node.errors import LeaseLostError
from node.ledger import fetches, queues, results
from node.ledger.database import Transaction
from node.ledger.tables import InstanceRow, JobRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, WAITING_JOB_STATES, JobClass, JobState, ResultState
from node.storage import new_name
from node.wording import counted

_FILE = aliased(InstanceRow)
HAS_FILES = exists().where(_FILE.series_id == SeriesRow.id)


def usable_series(study_id: int) -> Select[SeriesRow]:
    """Not one that retention has freed, nor one that has partly moved to another study."""
    return select(SeriesRow).where(
        SeriesRow.study_id == study_id, HAS_FILES, ~HAS_FILES.where(_FILE.is_left_behind)
    )


# MERGED: The queue: a job settles, is claimed under a lease, and ends.


LEASE_SECONDS = 60.0
LONE_SERIES_FACTOR = 10
LOCAL_WORKER = "local"
QUICK_SUFFIX = " quick"
LOCAL_WORKERS = (LOCAL_WORKER, LOCAL_WORKER + QUICK_SUFFIX)  # they die with the node


@dataclass(frozen=True)
class QuietTimes:
    quiet_seconds: float
    max_wait_seconds: float
    series_needed: Mapping[str, int]  # by analyzer

    def quiet_for(self, stored: Sequence[SeriesRow]) -> float:
        found = {name: sum(name in s.accepted_by for s in stored) for name in self.series_needed}
        incomplete = any(0 < found[name] < needed for name, needed in self.series_needed.items())
        return self.quiet_seconds * (LONE_SERIES_FACTOR if incomplete else 1)


AT_ONCE = QuietTimes(0, 0, {})


def schedule(
    ledger: Transaction, study: StudyRow, settling: QuietTimes, *, rerun: bool = False, asked: bool = False
) -> None:
    """Note that a study has changed: its results wait to be confirmed, and its quiet timer starts again.

    A study that an administrator `asked` for gets a job even if no rule took its images.
    """
    stored = ledger.scalars(usable_series(study.id)).all()
    inputs, taken = _inputs(stored), _taken(stored)
    job = waiting_job(ledger, study)
    study.revision, study.changed_at = study.revision + 1, ledger.now
    is_wanted = taken or (inputs and (asked or job)) or (stored and _has_results_to_confirm(ledger, study))
    if study.conflict or not is_wanted:
        if job:
            end(ledger, job, JobState.CANCELLED)
        return
    job = job or _new_job(ledger, study)
    job.state = JobState.SETTLING
    job.rerun |= rerun
    job.is_quick = all(s.modality != "CT" for s in inputs)
    job.priority = max((s.priority or 0 for s in taken), default=0)
    job.quiet_seconds = settling.quiet_for(inputs)
    _start_timer(ledger, job, settling)
    ledger.add(job)


def cancel(ledger: Transaction, study: StudyRow, states: Sequence[JobState] = LIVE_JOB_STATES) -> None:
    live = JobRow.state.in_(states)
    for job in ledger.scalars(select(JobRow).filter_by(study_id=study.id).where(live)).all():
        end(ledger, job, JobState.CANCELLED)


def advance(ledger: Transaction, max_attempts: int) -> None:
    """Queue the studies that have settled, and take back the jobs whose leases have run out."""
    for job in _jobs(ledger, queues.has_settled(ledger.now)):
        job.state, job.study.changed_at = JobState.QUEUED, ledger.now
    for job in _jobs(ledger, queues.has_lapsed(ledger.now)):
        if job.worker in LOCAL_WORKERS:  # the node watches these, so it is the node that stood still
            interrupt(ledger, job, "The node stood still, or could not write its ledger.")
        else:
            lose(ledger, job, "Its worker stopped answering.", max_attempts)


def postpone(ledger: Transaction, settling: QuietTimes) -> None:
    """Start the quiet timers of CTs again, within the longest wait: silence says nothing while we refuse."""
    for job in _jobs(ledger, JobRow.state == JobState.SETTLING, ~JobRow.is_quick):
        _start_timer(ledger, job, settling)


def resume(ledger: Transaction, settling: QuietTimes) -> None:
    """At start: senders were cut off, so timers begin again; the jobs of the node's own workers are free."""
    for job in _jobs(ledger, JobRow.state == JobState.SETTLING):
        inputs = _inputs(ledger.scalars(usable_series(job.study_id)).all())
        job.opened_at, job.quiet_seconds = ledger.now, settling.quiet_for(inputs)
        _start_timer(ledger, job, settling)
    for job in _jobs(ledger, JobRow.state == JobState.QUEUED, JobRow.interruptions > 0):
        start_probation(ledger, job)
    for job in _jobs(ledger, JobRow.state == JobState.RUNNING, JobRow.worker.in_(LOCAL_WORKERS)):
        interrupt(ledger, job, "The node was killed.")


def extend_leases(ledger: Transaction) -> None:
    """After the ledger was out of reach: remote workers could not renew, and are not to blame."""
    remote = update(JobRow).where(JobRow.state == JobState.RUNNING, JobRow.worker.not_in(LOCAL_WORKERS))
    ledger.execute(remote.values(lease_ends_at=ledger.after(LEASE_SECONDS)))


def claim(
    ledger: Transaction, worker: str, *, only_quick: bool = False, job_class: JobClass = JobClass.ALL
) -> Assignment | None:
    """Take the most urgent job. The attempt counts now, so a job that kills its worker cannot run forever."""
    job = ledger.scalar(queues.in_order(ledger, only_quick=only_quick, job_class=job_class).limit(1))
    if job is None:
        return None
    lease, folder = token_hex(16), new_name("results")
    job.state, job.worker, job.revision = JobState.RUNNING, worker, job.study.revision
    job.lease, job.lease_ends_at, job.folder = lease, ledger.after(LEASE_SECONDS), folder
    job.attempts, job.study.changed_at = job.attempts + 1, ledger.now
    senders = _senders(ledger, job.study)
    ledger.note(job.study, f"Analysing {counted(len(senders), 'image')} (attempt {job.attempts}).")
    earlier = results.history(ledger, job.study)
    return Assignment(job.id, lease, job.study.uid, senders, folder, earlier, job.rerun)


def is_backfill(ledger: Transaction, assignment: Assignment) -> bool:
    return _held(ledger, assignment).is_backfill


def renew(ledger: Transaction, assignment: Assignment) -> None:
    _held(ledger, assignment).lease_ends_at = ledger.after(LEASE_SECONDS)


def commit(ledger: Transaction, assignment: Assignment, outcome: JobOutcome, config: Config) -> None:
    """Record results, their objects and their deliveries together."""
    job = _held(ledger, assignment)
    assert job.revision is not None
    results.record(ledger, job.study, job.revision, outcome, config)
    end(ledger, job, JobState.DONE, outcome.reason)
    if outcome.reason:
        ledger.note(job.study, f"Not analysed. {outcome.reason}")


def fail(ledger: Transaction, assignment: Assignment, reason: str, max_attempts: int) -> None:
    lose(ledger, _held(ledger, assignment), reason, max_attempts)


def is_last_attempt(ledger: Transaction, assignment: Assignment, max_attempts: int) -> bool:
    return _held(ledger, assignment).attempts >= max_attempts


def requeue_uncounted(
    ledger: Transaction, assignment: Assignment, reason: str, *, goes_last: bool = False
) -> None:
    """Return a job that is not to blame, at no cost."""
    job = _held(ledger, assignment)
    job.ready_at = ledger.now if goes_last else job.ready_at
    refund(ledger, job, reason)


def has_committed(ledger: Transaction, folder: str) -> bool:
    return ledger.scalar(select(JobRow.state).filter_by(folder=folder)) is JobState.DONE


def writer_of(ledger: Transaction, folder: str) -> str | None:
    return ledger.scalar(select(JobRow.worker).filter_by(folder=folder, state=JobState.RUNNING))


def _taken(stored: Sequence[SeriesRow]) -> list[SeriesRow]:
    return [s for s in stored if s.accepted_by and s.priority is not None]


def _inputs(stored: Sequence[SeriesRow]) -> list[SeriesRow]:
    """A rule may take one phase of a pair, and its analyzer still gets both."""
    analyzers = {name for s in _taken(stored) or stored for name in s.accepted_by}
    return [s for s in stored if analyzers.intersection(s.accepted_by)]


def _new_job(ledger: Transaction, study: StudyRow) -> JobRow:
    is_backfill = fetches.of_study(ledger, study) is not None
    return JobRow(study_id=study.id, opened_at=ledger.now, rerun=False, is_backfill=is_backfill)


def _senders(ledger: Transaction, study: StudyRow) -> dict[str, str]:
    is_usable = InstanceRow.series_id.in_(usable_series(study.id).with_only_columns(SeriesRow.id))
    images = select(InstanceRow.path, InstanceRow.sender).where(is_usable).order_by(InstanceRow.id)
    return dict(ledger.execute(images).all())


def _has_results_to_confirm(ledger: Transaction, study: StudyRow) -> bool:
    """Those of a running job count: they will be of an earlier revision."""
    stands = ResultRow.standing.in_((ResultState.CURRENT, ResultState.FLAGGED)) & ResultRow.version.is_not(
        None
    )
    made = exists().where(ResultRow.study_id == study.id, stands)
    coming = exists().where(JobRow.study_id == study.id, JobRow.state == JobState.RUNNING)
    return bool(ledger.scalar(select(made | coming)))


def _start_timer(ledger: Transaction, job: JobRow, settling: QuietTimes) -> None:
    deadline = job.opened_at + timedelta(seconds=settling.max_wait_seconds)
    job.ready_at = min(ledger.after(job.quiet_seconds), deadline)


def _jobs(ledger: Transaction, *conditions: ColumnElement[bool]) -> Sequence[JobRow]:
    return ledger.scalars(select(JobRow).where(*conditions).order_by(JobRow.id)).all()


def _held(ledger: Transaction, assignment: Assignment) -> JobRow:
    job = ledger.get(JobRow, assignment.job_id)
    if job is None or job.state is not JobState.RUNNING or job.lease != assignment.lease:
        raise LeaseLostError(f"Job {assignment.job_id} was cancelled, or given to another worker.")
    return job


# MERGED: How an attempt at a job ends short of a result, and who pays for it.


# How long the node must stay up without a job, after each death under it. A node that dies often, whatever
# it does, never sits these out. One that dies only under this job does, and so fails it in the end.
PROBATION_SECONDS = (0, 0, 1, 4, 16, 64, 256)

_WAITING_JOB = (
    select(JobRow).filter_by(study_id=bindparam("study_id")).where(JobRow.state.in_(WAITING_JOB_STATES))
)


def waiting_job(ledger: Transaction, study: StudyRow) -> JobRow | None:
    return ledger.scalar(_WAITING_JOB, {"study_id": study.id})


def lose(ledger: Transaction, job: JobRow, reason: str, max_attempts: int) -> None:
    """Its worker failed, and the study may be the cause."""
    ledger.note(job.study, f"Attempt {job.attempts} of {max_attempts} failed. {reason}")
    if job.attempts >= max_attempts:
        end(ledger, job, JobState.FAILED, reason)
    else:
        job.ready_at = ledger.now  # behind the others, or a study that hangs would stop them thrice over
        _requeue(ledger, job)


def interrupt(ledger: Transaction, job: JobRow, reason: str) -> None:
    """The whole node failed, which is seldom a study's doing."""
    job.interruptions += 1
    if job.interruptions <= len(PROBATION_SECONDS):
        start_probation(ledger, job)
        refund(ledger, job, reason)
        return
    reason = f"The node went down {job.interruptions} times while it analysed this study, and ran without it."
    ledger.note(job.study, f"The analysis is given up. {reason}")
    end(ledger, job, JobState.FAILED, reason)


def start_probation(ledger: Transaction, job: JobRow) -> None:
    if pause_seconds := PROBATION_SECONDS[job.interruptions - 1]:
        job.ready_at = ledger.after(pause_seconds)


def refund(ledger: Transaction, job: JobRow, reason: str) -> None:
    job.attempts -= 1
    ledger.note(job.study, f"The analysis will start again. {reason}")
    _requeue(ledger, job)


def end(ledger: Transaction, job: JobRow, state: JobState, reason: str | None = None) -> None:
    job.state, job.reason, job.ended_at = state, reason, ledger.now
    job.lease = job.lease_ends_at = None
    job.study.changed_at = ledger.now


def _requeue(ledger: Transaction, job: JobRow) -> None:
    if newer := waiting_job(ledger, job.study):
        newer.rerun |= job.rerun
        newer.interruptions = job.interruptions
        end(ledger, job, JobState.CANCELLED)
    else:
        job.state, job.lease, job.lease_ends_at = JobState.QUEUED, None, None
        job.study.changed_at = ledger.now
