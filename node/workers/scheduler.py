"""Starts a machine's workers, and runs the timers of the job queue."""

import logging
import threading
from datetime import UTC, datetime
from functools import partial

from sqlalchemy.exc import OperationalError

from analyzers.cores import available_cores
from node.config.values import MB
from node.ledger import jobs, queues
from node.lifecycle import JobClass
from node.site import Site, Threads
from node.workers.supervisor import POLL_SECONDS, JobClaimer, Supervisor

QUICK_CORES_DIVISOR = 4  # the quick worker gets a quarter of the cores. It is seldom busy, so they are shared


class WorkerPool:
    """The general workers take any job. One more starts when a quick job first has to wait for them."""

    def __init__(self, site: Site, claimer: JobClaimer, *, warm_up: bool = False) -> None:
        self._claimer, self._warm_up = claimer, warm_up
        cores = available_cores()
        threads = max(1, cores // claimer.processes) if claimer.processes > 1 else None
        self._general = Supervisor(site, claimer, threads)
        self._quick = Supervisor(site, claimer, max(1, cores // QUICK_CORES_DIVISOR), only_quick=True)

    def start(self, threads: Threads) -> None:
        for number in range(self._claimer.processes):
            threads.repeat("supervisor", partial(self._general.run_worker, number, self._warm_up))
        if self._claimer.processes and self._claimer.job_class is not JobClass.CT:
            threads.repeat("quick supervisor", self._run_quick)

    def _run_quick(self) -> None:
        if self._claimer.is_quick_job_stuck():
            self._quick.run_worker(self._claimer.processes, warm_up=False)  # it needs no model for CT
        else:
            self._claimer.await_work()


log = logging.getLogger(__name__)

LEDGER_PAUSE_SECONDS = 1.0


class _LocalClaimer(JobClaimer):
    def __init__(self, site: Site, has_resumed: threading.Event) -> None:
        super().__init__(site, jobs.LOCAL_WORKER, JobClass.ALL, site.config.workers)
        self._has_resumed = has_resumed

    def has_work(self, *, only_quick: bool) -> bool:
        """Claim nothing before `jobs.resume`, which would take the job for one that a crash interrupted."""
        return self._has_resumed.is_set() and super().has_work(only_quick=only_quick)


class Scheduler:
    def __init__(self, site: Site, *, warm_up: bool = False) -> None:
        self._site, self._warm_up = site, warm_up
        self._has_resumed = threading.Event()
        self._ledger_is_down = self._was_refusing = False
        self._last_seen = datetime.min.replace(tzinfo=UTC)

    def start(self, threads: Threads) -> None:
        """The node starts even on a full disk. Its jobs are then resumed once the ledger can be written."""
        self.advance()
        threads.repeat("timers", self._tick)
        claimer = _LocalClaimer(self._site, self._has_resumed)
        WorkerPool(self._site, claimer, warm_up=self._warm_up).start(threads)

    def _tick(self) -> None:
        self._site.stopping.wait(POLL_SECONDS if self.advance() else LEDGER_PAUSE_SECONDS)

    def advance(self) -> bool:
        """Act on the timers that have expired, and say whether the ledger could be written."""
        try:
            self._resume_once()
            self._recover()
            self._run_timers()
        except OperationalError as error:
            if not self._ledger_is_down:
                log.warning("The ledger cannot be written, so the queue waits: %s.", error.orig)
            self._ledger_is_down = True
        else:
            self._ledger_is_down = False
        return not self._ledger_is_down

    def _run_timers(self) -> None:
        site = self._site
        is_refusing = site.data.free_bytes() < (site.config.limits.reserve_mb + 1) * MB  # no room for a slice
        self._was_refusing |= is_refusing
        with site.ledger.read() as ledger:
            is_due, now = queues.is_timer_due(ledger), ledger.now
        if now < self._last_seen:
            self._follow_clock_step()
        self._last_seen = now
        if is_due or self._was_refusing != is_refusing:
            with site.ledger.write() as ledger:
                if self._was_refusing:
                    jobs.postpone(ledger, site.quiet_times)
                jobs.advance(ledger, site.config.limits.attempts)
            self._was_refusing = is_refusing

    def _follow_clock_step(self) -> None:
        with self._site.ledger.write() as ledger:
            log.warning("The clock was set back by %.0f s.", (self._last_seen - ledger.now).total_seconds())
            ledger.pull_back_timers()
            jobs.restart_quiet_timers(ledger, self._site.quiet_times)
            jobs.extend_leases(ledger)

    def _resume_once(self) -> None:
        if not self._has_resumed.is_set():
            with self._site.ledger.write() as ledger:
                ledger.pull_back_timers()  # the clock may have been set back while the node was stopped
                jobs.resume(ledger, self._site.quiet_times)
                jobs.extend_leases(ledger)
            self._has_resumed.set()

    def _recover(self) -> None:
        """While the ledger was down, images were refused and leases could not be renewed."""
        if self._ledger_is_down:
            with self._site.ledger.write() as ledger:
                jobs.postpone(ledger, self._site.quiet_times)
                jobs.extend_leases(ledger)
