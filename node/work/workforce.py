"""The node's own workers, and the timers of their queue."""

import logging
import threading

from sqlalchemy.exc import OperationalError

from node.config.values import MB
from node.ledger import backlog, jobs
from node.site import Site
from node.threads import Threads
from node.work.claimant import POLL_SECONDS, Claimant
from node.work.pool import WorkerPool
from node.work.takes import Takes

log = logging.getLogger(__name__)

LEDGER_PAUSE_SECONDS = 1.0


class _LocalClaimant(Claimant):
    def __init__(self, site: Site, has_resumed: threading.Event) -> None:
        super().__init__(site, jobs.LOCAL_WORKER, Takes.ALL, site.config.workers)
        self._has_resumed = has_resumed

    def has_work(self, *, only_quick: bool) -> bool:
        """Resuming would take a job that was claimed before it for the last node's."""
        return self._has_resumed.is_set() and super().has_work(only_quick=only_quick)


class Workforce:
    def __init__(self, site: Site, *, warm_up: bool = False) -> None:
        self._site, self._warm_up = site, warm_up
        self._has_resumed = threading.Event()
        self._has_warned = self._was_refusing = False

    def start(self, threads: Threads) -> None:
        """A full disk does not stop the start. The work is then resumed once the ledger can be written."""
        self.advance()
        threads.repeat("timers", self._tick)
        claimant = _LocalClaimant(self._site, self._has_resumed)
        WorkerPool(self._site, claimant, warm_up=self._warm_up).start(threads)

    def _tick(self) -> None:
        self._site.stopping.wait(POLL_SECONDS if self.advance() else LEDGER_PAUSE_SECONDS)

    def advance(self) -> bool:
        """Act on the timers that have run out, and say whether the ledger allowed it."""
        try:
            self._resume_once()
            self._recover()
            self._run_timers()
        except OperationalError as error:
            if not self._has_warned:
                log.warning("The ledger cannot be written, so the queue waits: %s.", error.orig)
            self._has_warned = True
        else:
            self._has_warned = False
        return not self._has_warned

    def _run_timers(self) -> None:
        site = self._site
        is_refusing = site.data.free_bytes() < (site.config.limits.reserve_mb + 1) * MB  # no room for a slice
        self._was_refusing |= is_refusing
        with site.ledger.read() as ledger:
            is_due = backlog.is_timer_due(ledger)
        if is_due or self._was_refusing != is_refusing:
            with site.ledger.write() as ledger:
                if self._was_refusing:
                    jobs.postpone(ledger, site.settling)
                jobs.advance(ledger, site.config.limits.attempts)
            self._was_refusing = is_refusing

    def _resume_once(self) -> None:
        if not self._has_resumed.is_set():
            with self._site.ledger.write() as ledger:
                jobs.resume(ledger, self._site.settling)
                jobs.extend_leases(ledger)
            self._has_resumed.set()

    def _recover(self) -> None:
        """Images were refused while the ledger was away, and leases could not be renewed."""
        if self._has_warned:
            with self._site.ledger.write() as ledger:
                jobs.postpone(ledger, self._site.settling)
                jobs.extend_leases(ledger)
