"""A machine as the queue knows it: its name in the ledger, what it takes, and how it hears of work."""

import logging
import re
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

POLL_SECONDS = 0.2


class JobClaimer:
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

    def must_give_way(self, ledger: Transaction, assignment: Assignment) -> bool:
        """A back-fill does to a new CT. A new radiograph has the quick worker."""
        may_displace = self.job_class is not JobClass.RADIOGRAPHS and jobs.is_backfill(ledger, assignment)
        return may_displace and queues.is_new_ct_stuck(ledger, self.name, self.processes)

    def _claim_in(self, ledger: Transaction, only_quick: bool) -> Assignment | None:
        name = self.name + jobs.QUICK_SUFFIX if only_quick else self.name
        return jobs.claim(ledger, name, only_quick=only_quick, job_class=self.job_class)


# MERGED: What a worker's answer means for its job, and for the worker.


# The pipeline turns an exception into a failed result, so only its words are left. These are the words of
# Python and NumPy, of torch's two allocators, of CUDA's libraries, of ITK and of C++.
OUT_OF_MEMORY = re.compile(
    r"MemoryError|can't allocate memory|CUDA error|_STATUS_ALLOC_FAILED|Failed to allocate|bad_alloc"
)


@dataclass(frozen=True)
class HandBack:
    reason: str


def conclude(
    ledger: Transaction, assignment: Assignment, answer: JobOutcome | WorkerFailure | HandBack, config: Config
) -> bool:
    """End an attempt, and say whether it committed results."""
    attempts = config.limits.attempts
    match answer:
        case HandBack(reason):
            jobs.requeue_uncounted(ledger, assignment, reason)
        case WorkerFailure(disk_full=True):
            jobs.requeue_uncounted(ledger, assignment, "The disk is full.", goes_last=True)
        case WorkerFailure(reason):
            jobs.fail(ledger, assignment, reason, attempts)
        # The last attempt keeps what the other analyzers made, and the error's own words.
        case JobOutcome() if _ran_out_of_memory(answer) and not jobs.is_last_attempt(
            ledger, assignment, attempts
        ):
            jobs.fail(ledger, assignment, "The worker ran out of memory, or lost its GPU.", attempts)
        case JobOutcome():
            jobs.commit(ledger, assignment, answer, config)
            return True
    return False


def is_worker_fit(answer: JobOutcome | WorkerFailure | HandBack | None) -> bool:
    """After any failure it is replaced: one CUDA error would otherwise fail every study that follows."""
    if isinstance(answer, JobOutcome):
        return all(result.status is not Status.FAILED for result in answer.new)
    return isinstance(answer, WorkerFailure) and answer.disk_full


def _ran_out_of_memory(outcome: JobOutcome) -> bool:
    return any(r.status is Status.FAILED and OUT_OF_MEMORY.search(r.reason or "") for r in outcome.new)


# MERGED: Claims jobs for one worker process, keeps their leases alive, and replaces the process if it fails.


log = logging.getLogger(__name__)

RENEW_SECONDS = 2.0  # also how soon a cancelled job, or new work behind a back-fill, is noticed
RESTART_SECONDS = 5.0
DISK_FULL_SECONDS = (1.0, 300.0)  # the first wait for room, and the longest


class Supervisor:
    def __init__(
        self, site: Site, claimer: JobClaimer, threads: int | None, *, only_quick: bool = False
    ) -> None:
        self._site, self._ledger, self._data, self._stopping = site, site.ledger, site.data, site.stopping
        self._claimer, self._threads, self._only_quick = claimer, threads, only_quick
        self._patience_seconds = DISK_FULL_SECONDS[0]

    def run_worker(self, warm_up: bool) -> None:
        """Start a worker and feed it until it can no longer be trusted, or the node stops."""
        worker = WorkerProcess(self._site.config, self._site.analyzers, warm_up, self._threads)
        try:
            if self._await_ready(worker):
                while not self._stopping.is_set() and self._feed(worker):
                    pass
        finally:
            worker.kill()

    def _await_ready(self, worker: WorkerProcess) -> bool:
        answer = None
        while answer is None and not self._stopping.is_set():
            answer = worker.answer(POLL_SECONDS)
        if isinstance(answer, WorkerFailure) and not self._stopping.wait(POLL_SECONDS):
            log.error("A worker could not start. %s", answer.reason)
            self._stopping.wait(RESTART_SECONDS)
        return isinstance(answer, Ready)

    def _feed(self, worker: WorkerProcess) -> bool:
        """Run the next job, if any, and say whether the worker is fit for another."""
        if worker.answer(0):  # it died while idle, which no job should pay for
            return False
        if (assignment := self._claim()) is None:
            self._claimer.await_work()
            return True
        answer = None
        with self._data.tentative(assignment.folder, self._site.is_recorded):
            try:
                with suppress(LeaseLostError):
                    answer = self._perform(worker, assignment)
            finally:
                if not is_worker_fit(answer):
                    worker.kill()  # before its files are removed
        self._rest_if_full(isinstance(answer, WorkerFailure) and answer.disk_full)
        return is_worker_fit(answer)

    def _claim(self) -> Assignment | None:
        try:
            has_work = self._claimer.has_work(only_quick=self._only_quick)
            return self._claimer.claim(only_quick=self._only_quick) if has_work else None
        except OperationalError as error:
            self._await_ledger(error)
            return None

    def _perform(
        self, worker: WorkerProcess, assignment: Assignment
    ) -> JobOutcome | WorkerFailure | HandBack:
        started = time.monotonic()
        worker.assign(assignment, self._site.config)
        answer = self._await_answer(worker, assignment)
        seconds = time.monotonic() - started
        if self._conclude(assignment, answer):
            ANALYSIS_SECONDS.observe(seconds)
        return answer

    def _await_answer(
        self, worker: WorkerProcess, assignment: Assignment
    ) -> JobOutcome | WorkerFailure | HandBack:
        limit = self._site.config.limits.analysis_seconds
        started = renewed = time.monotonic()
        while not isinstance(answer := worker.answer(POLL_SECONDS), JobOutcome | WorkerFailure):
            if self._stopping.is_set():
                return HandBack("The node was stopped.")
            if time.monotonic() - started > limit:
                return WorkerFailure(f"The analysis took longer than limits.analysis_seconds ({limit:g}).")
            if time.monotonic() - renewed > RENEW_SECONDS:
                with suppress(OperationalError):  # the lease outlasts a short spell of a full disk
                    self._renew_or_give_way(assignment)
                renewed = time.monotonic()
        return answer

    def _renew_or_give_way(self, assignment: Assignment) -> None:
        """One transaction decides and hands back, so that one new study displaces one back-fill."""
        with self._ledger.write() as ledger:
            if not self._claimer.must_give_way(ledger, assignment):
                return jobs.renew(ledger, assignment)
            jobs.requeue_uncounted(ledger, assignment, "A back-fill gives way to new work.")
        raise LeaseLostError(f"Job {assignment.job_id} was handed back.")

    def _conclude(self, assignment: Assignment, answer: JobOutcome | WorkerFailure | HandBack) -> bool:
        """Say whether results were committed. Finished work waits for a ledger that cannot be written."""
        while True:
            try:
                with self._ledger.write() as ledger:
                    return conclude(ledger, assignment, answer, self._site.config)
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
        self._await_room(RESTART_SECONDS)

    def _rest_if_full(self, is_full: bool) -> None:
        first, longest = DISK_FULL_SECONDS
        if is_full:
            self._await_room(self._patience_seconds)
        self._patience_seconds = min(2 * self._patience_seconds, longest) if is_full else first

    def _await_room(self, longest_seconds: float) -> None:
        """Another try with no more room than the last would fail as it did."""
        deadline, free_bytes = time.monotonic() + longest_seconds, self._data.free_bytes()
        while time.monotonic() < deadline and not self._stopping.wait(POLL_SECONDS):
            if self._data.free_bytes() > free_bytes:
                return
