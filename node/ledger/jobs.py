"""The job queue. A job waits for its study to settle, is claimed under a lease, and ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from secrets import token_hex

from sqlalchemy import ColumnElement, Select, bindparam, exists, select, update
from sqlalchemy.orm import aliased

from analyzers.output import counted
from node.assignments import Assignment, JobOutcome
from node.config import Config
from node.errors import LeaseLostError
from node.ledger import fetches, identity, queues, recording, results, search_index
from node.ledger.database import Transaction
from node.ledger.tables import InstanceRow, JobRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import (
    LIVE_JOB_STATES,
    VALID_OR_FLAGGED,
    WAITING_JOB_STATES,
    Event,
    JobClass,
    JobState,
    ResultState,
)
from node.storage import new_name

LEASE_SECONDS = 60.0
LONE_SERIES_FACTOR = 10  # a study that lacks a series, such as a second phase, waits this many times as long
LOCAL_WORKER = "local"
QUICK_SUFFIX = " quick"
LOCAL_WORKERS = (LOCAL_WORKER, LOCAL_WORKER + QUICK_SUFFIX)  # these stop when the node does
# After each crash of the node during a job, the job waits this long once the node is up. A node that crashes
# whatever it does never gets that far. A job that itself causes the crashes uses up the list, and fails.
CRASH_DELAYS_SECONDS = (0, 0, 1, 4, 16, 64, 256)

_FILE = aliased(InstanceRow)
HAS_FILES = exists().where(_FILE.series_id == SeriesRow.id)
_WAITING_JOB = (
    select(JobRow).filter_by(study_id=bindparam("study_id")).where(JobRow.state.in_(WAITING_JOB_STATES))
)


@dataclass(frozen=True)
class QuietTimes:
    """How long a study waits for more images."""

    quiet_seconds: float
    max_wait_seconds: float
    series_needed: Mapping[str, int]  # by analyzer

    def quiet_seconds_for(self, series: Sequence[SeriesRow]) -> float:
        found = {name: sum(name in s.accepted_by for s in series) for name in self.series_needed}
        is_incomplete = any(0 < found[name] < needed for name, needed in self.series_needed.items())
        return self.quiet_seconds * (LONE_SERIES_FACTOR if is_incomplete else 1)


AT_ONCE = QuietTimes(0, 0, {})


def schedule(
    ledger: Transaction, study: StudyRow, times: QuietTimes, *, rerun: bool = False, asked: bool = False
) -> None:
    """Record that a study has changed: its results wait to be confirmed, and its quiet timer starts again.

    A study that an administrator `asked` for gets a job even if no rule routed its images.
    """
    stored = ledger.scalars(_usable_series(study.id)).all()
    inputs, routed, job = _inputs(stored), _routed(stored), _waiting_job(ledger, study)
    ledger.touch_study(study.id).revision += 1
    is_wanted = routed or (inputs and (asked or job)) or (stored and _has_results_to_confirm(ledger, study))
    if study.conflict or not is_wanted:
        if job:
            _end(ledger, job, Event.JOB_CANCELLED)
        for row in () if study.conflict or stored else results.with_objects(ledger, study):
            if row.state is ResultState.CURRENT:  # no job can confirm it, and nothing speaks against it
                row.revision = study.revision
        return
    if job:
        ledger.apply(job, Event.STUDY_CHANGED)
    job = job or _new_job(ledger, study)
    job.rerun |= rerun
    job.is_quick = all(s.is_quick for s in inputs)
    job.priority = max((s.priority or 0 for s in routed), default=0)
    job.quiet_seconds = times.quiet_seconds_for(inputs)
    _start_timer(ledger, job, times)
    ledger.add(job)


def cancel(ledger: Transaction, study: StudyRow, states: Sequence[JobState] = LIVE_JOB_STATES) -> None:
    for job in _jobs(ledger, JobRow.study_id == study.id, JobRow.state.in_(states)):
        _end(ledger, job, Event.JOB_CANCELLED)


def update_conflict(ledger: Transaction, study: StudyRow) -> None:
    """Block or unblock a study, after a change to its patients or to what is known of its copies."""
    search_index.update(ledger, study)  # every change to its patients or its accession number ends here
    if identity.update_conflict(ledger, study):
        cancel(ledger, study)


def advance(ledger: Transaction, max_attempts: int) -> None:
    """Queue the jobs whose studies have settled, and take back those whose leases have expired."""
    for job in _jobs(ledger, queues.has_settled(ledger.now)):
        ledger.apply(job, Event.SETTLED)
    for job in _jobs(ledger, queues.has_expired(ledger.now)):
        if job.worker in LOCAL_WORKERS:  # the node renews these leases itself, so the worker is not at fault
            reason = "The node was paused or could not write its ledger, so the job's lease expired."
            _interrupt(ledger, job, reason)
        else:
            _fail_attempt(ledger, job, "Its worker stopped answering.", max_attempts)


def postpone(ledger: Transaction, times: QuietTimes) -> None:
    """Restart the quiet timers of slow jobs. While the node refuses images, a pause proves no study whole."""
    for job in _jobs(ledger, JobRow.state == JobState.SETTLING, ~JobRow.is_quick):
        _start_timer(ledger, job, times)


def restart_quiet_timers(ledger: Transaction, times: QuietTimes) -> None:
    for job in _jobs(ledger, JobRow.state == JobState.SETTLING):
        inputs = _inputs(ledger.scalars(_usable_series(job.study_id)).all())
        job.opened_at, job.quiet_seconds = ledger.now, times.quiet_seconds_for(inputs)
        _start_timer(ledger, job, times)


def resume(ledger: Transaction, times: QuietTimes) -> None:
    """At start-up, restart the quiet timers, since senders were cut off, and requeue this node's own jobs."""
    restart_quiet_timers(ledger, times)
    for job in _jobs(ledger, JobRow.state == JobState.QUEUED, JobRow.interruptions > 0):
        _delay_after_crash(ledger, job)
    for job in _jobs(ledger, JobRow.state == JobState.RUNNING, JobRow.worker.in_(LOCAL_WORKERS)):
        _interrupt(ledger, job, "The node was killed.")


def extend_leases(ledger: Transaction) -> None:
    """Call this after an outage of the ledger, during which remote workers could not renew their leases."""
    remote = update(JobRow).where(JobRow.state == JobState.RUNNING, JobRow.worker.not_in(LOCAL_WORKERS))
    ledger.execute(remote.values(lease_ends_at=ledger.after(LEASE_SECONDS)))


def claim(
    ledger: Transaction, worker: str, *, only_quick: bool = False, job_class: JobClass = JobClass.ALL
) -> Assignment | None:
    """Take the most urgent job. The attempt counts now, so a job that kills its worker cannot run forever."""
    job = ledger.scalar(queues.claimable(ledger, only_quick=only_quick, job_class=job_class).limit(1))
    if job is None:
        return None
    study, lease, folder = job.study, token_hex(16), new_name("results")
    ledger.apply(job, Event.CLAIMED)
    job.worker, job.revision, job.attempts = worker, study.revision, job.attempts + 1
    job.lease, job.lease_ends_at, job.folder = lease, ledger.after(LEASE_SECONDS), folder
    senders = _senders(ledger, study)
    ledger.note(study, f"Analysing {counted(len(senders), 'image')} (attempt {job.attempts}).")
    earlier, declined_at = results.earlier_results(ledger, study), results.declined_at(ledger, study)
    copied = identity.copied_results(ledger, study)
    return Assignment(job.id, lease, study.uid, senders, folder, earlier, declined_at, job.rerun, copied)


def leased_job(ledger: Transaction, assignment: Assignment) -> JobRow:
    """Return an assignment's job, or raise `LeaseLostError`."""
    job = ledger.get(JobRow, assignment.job_id)
    if job is None or job.state is not JobState.RUNNING or job.lease != assignment.lease:
        raise LeaseLostError(f"Job {assignment.job_id} was cancelled, or given to another worker.")
    return job


def renew(ledger: Transaction, assignment: Assignment) -> None:
    leased_job(ledger, assignment).lease_ends_at = ledger.after(LEASE_SECONDS)


def commit(ledger: Transaction, assignment: Assignment, outcome: JobOutcome, config: Config) -> None:
    """Record a job's results, their objects and their deliveries in one transaction."""
    job = leased_job(ledger, assignment)
    assert job.revision is not None
    in_doubt = identity.record_pixels(ledger, job.study, outcome.pixel_digests)
    if identity.copied_results(ledger, job.study) != assignment.copied:
        _requeue_uncounted(ledger, job, "Its pages must warn of results that these images had elsewhere.")
    else:
        recording.record(ledger, job.study, job.revision, outcome, config)
        _end(ledger, job, Event.RESULTS_RECORDED, outcome.reason)
        if outcome.reason:
            ledger.note(job.study, f"Not analysed. {outcome.reason}")
    for study in in_doubt:
        update_conflict(ledger, study)


def fail(ledger: Transaction, assignment: Assignment, reason: str, max_attempts: int) -> None:
    _fail_attempt(ledger, leased_job(ledger, assignment), reason, max_attempts)


def requeue_uncounted(
    ledger: Transaction, assignment: Assignment, reason: str, *, goes_last: bool = False
) -> None:
    """Requeue a job that was stopped for a reason other than its study, without counting the attempt."""
    job = leased_job(ledger, assignment)
    job.ready_at = ledger.now if goes_last else job.ready_at
    _requeue_uncounted(ledger, job, reason)


def has_committed(ledger: Transaction, folder: str) -> bool:
    return ledger.scalar(select(JobRow.state).filter_by(folder=folder)) is JobState.DONE


def writer_of(ledger: Transaction, folder: str) -> str | None:
    """Return the worker whose running job writes to a results folder."""
    return ledger.scalar(select(JobRow.worker).filter_by(folder=folder, state=JobState.RUNNING))


def _fail_attempt(ledger: Transaction, job: JobRow, reason: str, max_attempts: int) -> None:
    ledger.note(job.study, f"Attempt {job.attempts} of {max_attempts} failed. {reason}")
    if job.attempts >= max_attempts:
        _end(ledger, job, Event.OUT_OF_ATTEMPTS, reason)
    else:
        job.ready_at = ledger.now  # last in the queue, so that a study that hangs does not block the others
        _requeue(ledger, job)


def _interrupt(ledger: Transaction, job: JobRow, reason: str) -> None:
    """The whole node failed. A study is seldom the cause of that, so the attempt is not counted."""
    job.interruptions += 1
    if job.interruptions <= len(CRASH_DELAYS_SECONDS):
        _delay_after_crash(ledger, job)
        _requeue_uncounted(ledger, job, reason)
        return
    reason = f"The node went down {job.interruptions} times while analysing this study, but ran without it."
    ledger.note(job.study, f"The analysis is abandoned. {reason}")
    _end(ledger, job, Event.OUT_OF_ATTEMPTS, reason)


def _delay_after_crash(ledger: Transaction, job: JobRow) -> None:
    if delay_seconds := CRASH_DELAYS_SECONDS[job.interruptions - 1]:
        job.ready_at = ledger.after(delay_seconds)


def _requeue_uncounted(ledger: Transaction, job: JobRow, reason: str) -> None:
    job.attempts -= 1
    ledger.note(job.study, f"The analysis will start again. {reason}")
    _requeue(ledger, job)


def _requeue(ledger: Transaction, job: JobRow) -> None:
    if newer := _waiting_job(ledger, job.study):  # a study has at most one waiting job
        newer.rerun |= job.rerun
        newer.interruptions = job.interruptions
        _end(ledger, job, Event.JOB_CANCELLED)
    else:
        ledger.apply(job, Event.ATTEMPT_LOST)
        job.lease = job.lease_ends_at = None


def _end(ledger: Transaction, job: JobRow, event: Event, reason: str | None = None) -> None:
    ledger.apply(job, event)
    job.reason, job.ended_at, job.lease, job.lease_ends_at = reason, ledger.now, None, None


def _usable_series(study_id: int) -> Select[SeriesRow]:
    """Leave out any series that retention has freed, or that has partly moved to another study."""
    is_whole = ~HAS_FILES.where(_FILE.is_left_behind)
    return select(SeriesRow).where(SeriesRow.study_id == study_id, HAS_FILES, is_whole)


def _routed(stored: Sequence[SeriesRow]) -> list[SeriesRow]:
    return [s for s in stored if s.accepted_by and s.priority is not None]


def _inputs(stored: Sequence[SeriesRow]) -> list[SeriesRow]:
    """A rule may route only one phase of a pair, and its analyzer still gets both."""
    analyzers = {name for s in _routed(stored) or stored for name in s.accepted_by}
    return [s for s in stored if analyzers.intersection(s.accepted_by)]


def _new_job(ledger: Transaction, study: StudyRow) -> JobRow:
    is_backfill = fetches.of_study(ledger, study) is not None
    return JobRow(
        study_id=study.id, state=JobState.SETTLING, opened_at=ledger.now, rerun=False, is_backfill=is_backfill
    )


def _waiting_job(ledger: Transaction, study: StudyRow) -> JobRow | None:
    return ledger.scalar(_WAITING_JOB, {"study_id": study.id})


def _senders(ledger: Transaction, study: StudyRow) -> dict[str, str]:
    is_usable = InstanceRow.series_id.in_(_usable_series(study.id).with_only_columns(SeriesRow.id))
    images = select(InstanceRow.path, InstanceRow.sender).where(is_usable).order_by(InstanceRow.id)
    return dict(ledger.execute(images).all())


def _has_results_to_confirm(ledger: Transaction, study: StudyRow) -> bool:
    """A running job counts too, since its results will be for an earlier revision of the study."""
    confirmable = ResultRow.state.in_(VALID_OR_FLAGGED) & ResultRow.version.is_not(None)
    made = exists().where(ResultRow.study_id == study.id, confirmable)
    coming = exists().where(JobRow.study_id == study.id, JobRow.state == JobState.RUNNING)
    return bool(ledger.scalar(select(made | coming)))


def _start_timer(ledger: Transaction, job: JobRow, times: QuietTimes) -> None:
    deadline = job.opened_at + timedelta(seconds=times.max_wait_seconds)
    job.ready_at = min(ledger.after(job.quiet_seconds), deadline)


def _jobs(ledger: Transaction, *conditions: ColumnElement[bool]) -> Sequence[JobRow]:
    return ledger.scalars(select(JobRow).where(*conditions).order_by(JobRow.id)).all()
