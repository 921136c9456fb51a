"""Claims jobs for one worker process, renews their leases and records their outcomes."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy.exc import OperationalError

from analyzers.results import Status
from node.assignments import Assignment, JobOutcome
from node.config import Config
from node.errors import LeaseLostError
from node.ledger import jobs, queues
from node.ledger.database import Transaction
from node.lifecycle import JobClass
from node.monitoring import ANALYSIS_SECONDS
from node.site import Site
from node.workers.process import Ready, WorkerFailure, WorkerProcess

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
RENEW_SECONDS = 2.0  # also how soon a cancelled job, or new work behind a back-fill, is noticed
RESTART_SECONDS = 5.0
START_TIMEOUT_SECONDS = 300.0  # a call to a faulty GPU driver may never return
DISK_FULL_SECONDS = (1.0, 300.0)  # the first wait for free space, and the longest


class JobClaimer:
    """Claims jobs for the workers of one machine, under its name in the ledger."""

    def __init__(self, site: Site, name: str, job_class: JobClass, processes: int) -> None:
        self._site, self.name, self.job_class, self.processes = site, name, job_class, processes

    def await_work(self) -> None:
        """Return when it is worth looking in the ledger again."""
        self._site.stopping.wait(POLL_SECONDS)

    def has_work(self, *, only_quick: bool) -> bool:
        with self._site.ledger.read() as ledger:
            return queues.has_work(ledger, only_quick=only_quick, job_class=self.job_class)

    def claim(self, *, only_quick: bool) -> Assignment | None:
        with self._site.ledger.write() as ledger:
            return self._claim_in(ledger, only_quick)

    def is_quick_job_stuck(self) -> bool:
        with self._site.ledger.read() as ledger:
            return queues.is_quick_job_stuck(ledger, self.name, self.processes)

    def must_yield(self, ledger: Transaction, assignment: Assignment) -> bool:
        """Say whether this job is a back-fill that a new CT waits for. Quick jobs have their own worker."""
        is_backfill = (
            self.job_class is not JobClass.RADIOGRAPHS and jobs.leased_job(ledger, assignment).is_backfill
        )
        return is_backfill and queues.is_new_ct_stuck(ledger, self.name, self.processes)

    def _claim_in(self, ledger: Transaction, only_quick: bool) -> Assignment | None:
        name = self.name + jobs.QUICK_SUFFIX if only_quick else self.name
        return jobs.claim(ledger, name, only_quick=only_quick, job_class=self.job_class)


@dataclass(frozen=True)
class NodeStopping:
    """The job was interrupted because the node is shutting down."""


AttemptEnd = JobOutcome | WorkerFailure | NodeStopping


def _end_attempt(ledger: Transaction, assignment: Assignment, answer: AttemptEnd, config: Config) -> bool:
    """Record how an attempt ended, and say whether it committed results."""
    attempts = config.limits.attempts
    match answer:
        case NodeStopping():
            jobs.requeue_uncounted(ledger, assignment, "The node was stopped.")
        case WorkerFailure(disk_full=True):
            jobs.requeue_uncounted(ledger, assignment, "The disk is full.", goes_last=True)
        case WorkerFailure(reason, no_gpu=True):
            jobs.requeue_uncounted(ledger, assignment, reason)
        case WorkerFailure(reason):
            jobs.fail(ledger, assignment, reason, attempts)
        # The last attempt is committed, to keep the other analyzers' results and the error's message.
        case JobOutcome(is_worth_retrying=True) if jobs.leased_job(ledger, assignment).attempts < attempts:
            jobs.fail(ledger, assignment, "The worker may have run out of memory, or lost its GPU.", attempts)
        case JobOutcome():
            jobs.commit(ledger, assignment, answer, config)
            return True
    return False


def _can_reuse_worker(answer: AttemptEnd | None) -> bool:
    """A worker is replaced after any failure, since one CUDA error would fail every study that follows."""
    if isinstance(answer, JobOutcome):
        return not (
            answer.is_worth_retrying or any(new.content.status is Status.FAILED for new in answer.new)
        )
    return isinstance(answer, WorkerFailure) and answer.disk_full


class Supervisor:
    def __init__(
        self, site: Site, claimer: JobClaimer, threads: int | None, *, only_quick: bool = False
    ) -> None:
        self._site, self._ledger, self._data, self._stopping = site, site.ledger, site.data, site.stopping
        self._claimer, self._threads, self._only_quick = claimer, threads, only_quick
        self._disk_wait_seconds = DISK_FULL_SECONDS[0]
        # /healthz leaves out the quick worker, which is not started again once its jobs have gone to others.
        self._start_failures = {} if only_quick else site.worker_start_failures

    def run_worker(self, number: int, warm_up: bool) -> None:
        """Start a worker and give it jobs, until it must be replaced or the node stops."""
        worker = WorkerProcess(self._site.config, self._site.analyzers, warm_up, self._threads, number)
        try:
            if self._await_ready(worker):
                while not self._stopping.is_set() and self._run_next_job(worker):
                    pass
        finally:
            worker.kill()

    def _await_ready(self, worker: WorkerProcess) -> bool:
        answer, thread, deadline = None, threading.get_ident(), time.monotonic() + START_TIMEOUT_SECONDS
        while answer is None and not self._stopping.is_set():
            answer = worker.answer(POLL_SECONDS)
            if answer is None and time.monotonic() > deadline:
                answer = WorkerFailure(f"It was not ready after {START_TIMEOUT_SECONDS:g} seconds.")
        if isinstance(answer, WorkerFailure) and not self._stopping.wait(POLL_SECONDS):
            if self._start_failures.get(thread) != answer.reason:
                log.error("A worker could not start, and will keep trying. %s", answer.reason)
            self._start_failures[thread] = answer.reason
            self._stopping.wait(RESTART_SECONDS)
        elif self._start_failures.pop(thread, None) and isinstance(answer, Ready):
            log.info("The worker has now started.")
        return isinstance(answer, Ready)

    def _run_next_job(self, worker: WorkerProcess) -> bool:
        """Run the next job, if any, and say whether the worker can be used for another."""
        if worker.answer(0):  # it died while idle, which must not count as a job's attempt
            return False
        if worker.device != self._site.config.device:  # a new worker tests the device that a reload set
            return False
        if (assignment := self._claim()) is None:
            self._claimer.await_work()
            return True
        answer = None
        with self._data.tentative(assignment.folder, self._site.is_recorded):
            try:
                with suppress(LeaseLostError):
                    answer = self._run(worker, assignment)
            finally:
                if not _can_reuse_worker(answer):
                    worker.kill()  # before its files are removed
        self._wait_if_disk_full(isinstance(answer, WorkerFailure) and answer.disk_full)
        return _can_reuse_worker(answer)

    def _claim(self) -> Assignment | None:
        try:
            has_work = self._claimer.has_work(only_quick=self._only_quick)
            return self._claimer.claim(only_quick=self._only_quick) if has_work else None
        except OperationalError as error:
            self._await_ledger(error)
            return None

    def _run(self, worker: WorkerProcess, assignment: Assignment) -> AttemptEnd:
        started = time.monotonic()
        worker.assign(assignment, self._site.config)
        answer = self._await_answer(worker, assignment)
        seconds = time.monotonic() - started
        if self._record(assignment, answer):
            ANALYSIS_SECONDS.observe(seconds)
        return answer

    def _await_answer(self, worker: WorkerProcess, assignment: Assignment) -> AttemptEnd:
        limit = self._site.config.limits.analysis_seconds
        started = renewed = time.monotonic()
        while not isinstance(answer := worker.answer(POLL_SECONDS), JobOutcome | WorkerFailure):
            if self._stopping.is_set():
                return NodeStopping()
            if time.monotonic() - started > limit:
                return WorkerFailure(f"The analysis took longer than limits.analysis_seconds ({limit:g}).")
            if time.monotonic() - renewed > RENEW_SECONDS:
                with suppress(OperationalError):  # the lease is long enough to miss a few renewals
                    self._renew_or_yield(assignment)
                renewed = time.monotonic()
        return answer

    def _renew_or_yield(self, assignment: Assignment) -> None:
        """One transaction decides and requeues, so that one new study displaces only one back-fill."""
        with self._ledger.write() as ledger:
            if not self._claimer.must_yield(ledger, assignment):
                return jobs.renew(ledger, assignment)
            jobs.requeue_uncounted(ledger, assignment, "This back-fill was paused for a new study.")
        raise LeaseLostError(f"Job {assignment.job_id} was requeued.")

    def _record(self, assignment: Assignment, answer: AttemptEnd) -> bool:
        """Say whether results were committed. If the ledger cannot be written, wait until it can."""
        while True:
            try:
                with self._ledger.write() as ledger:
                    return _end_attempt(ledger, assignment, answer, self._site.config)
            except LeaseLostError:
                raise
            except OperationalError as error:
                self._await_ledger(error)
                if self._stopping.is_set():
                    return False
            except Exception as error:
                if not isinstance(answer, JobOutcome):
                    raise
                log.exception("Study %s: its results could not be recorded", assignment.study_uid)
                answer = WorkerFailure(
                    f"Recording its results raised {type(error).__name__}; the log has more."
                )

    def _await_ledger(self, error: OperationalError) -> None:
        log.warning("The ledger cannot be written, so analysis waits: %s.", error.orig)
        self._await_free_space(RESTART_SECONDS)

    def _wait_if_disk_full(self, is_full: bool) -> None:
        first, longest = DISK_FULL_SECONDS
        if is_full:
            self._await_free_space(self._disk_wait_seconds)
        self._disk_wait_seconds = min(2 * self._disk_wait_seconds, longest) if is_full else first

    def _await_free_space(self, longest_seconds: float) -> None:
        """Wait until more space is free than now, since another attempt would otherwise fail the same way."""
        deadline, free_bytes = time.monotonic() + longest_seconds, self._data.free_bytes()
        while time.monotonic() < deadline and not self._stopping.wait(POLL_SECONDS):
            if self._data.free_bytes() > free_bytes:
                return
