"""The running node: it starts the listener, the web server, the workers and the other threads."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Self

from analyzers.protocol import Analyzer, installed_analyzers
from node.alerts import AlertWorker
from node.audit_syslog import SyslogWorker
from node.backfill.fetcher import Fetcher, may_have_study
from node.config import Config, merge_reloaded_config
from node.delivery.commitment import record_report
from node.delivery.notice_worker import NoticeWorker
from node.delivery.worker import DeliveryWorker
from node.dimse.listener import Listener
from node.intake.receiving import Intake
from node.ledger import jobs, outbox, reports
from node.ledger.database import Ledger
from node.ledger.reports import StudyReport
from node.ledger.study_state import PAUSE_ADVICE
from node.lifecycle import Reason
from node.retention import RetentionWorker
from node.site import Site, Threads
from node.workers.scheduler import Scheduler

if TYPE_CHECKING:
    from node.cluster import Dispatcher

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class Node:
    """Runs for the length of a `with` block, or raises `node.errors.StartError`.

    Workers are spawned, so a script needs the usual `if __name__ == "__main__":`, and any `analyzers`
    given in place of the installed ones must be picklable. With `warm_up`, workers load their models
    at once rather than for their first study.

        with Node(config) as node:
            ...  # send a study to node.port
            print(node.wait(study_uid).results)
    """

    port: int
    web_port: int | None = None

    def __init__(
        self, config: Config, analyzers: Sequence[Analyzer] | None = None, *, warm_up: bool = False
    ) -> None:
        analyzers = installed_analyzers() if analyzers is None else tuple(analyzers)
        self.site = Site(config, analyzers, Ledger(config.data_dir, url=config.ledger))
        self._warm_up = warm_up
        self._served_destinations: set[str] = set()
        self._dispatcher: Dispatcher | None = None

    def __enter__(self) -> Self:
        site, intake = self.site, Intake(self.site)
        site.stopping.clear()
        self._served_destinations.clear()
        with ExitStack() as running:
            running.enter_context(site.data.locked())
            running.enter_context(closing(site.ledger)).database.lock_for_serving()
            site.ledger.upgrade()
            site.sweep()
            if site.data.pause_marker.exists():
                log.warning("%s %s", Reason.PAUSED.explain().sentence, PAUSE_ADVICE)
            listener = Listener(site, intake, partial(record_report, site))
            self.port = running.enter_context(listener.listening())
            if site.config.web:
                from node.web.server import serving  # FastAPI is slow to import

                self.web_port = running.enter_context(serving(site, intake))
            self._threads = running.enter_context(Threads(site.stopping))
            self._start_threads(intake)
            self._running = running.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._running.close()

    def reload(self, config: Config) -> list[str]:
        """Apply a new config. Return the names of the changed settings that need a restart."""
        for dropped in sorted(set(self.site.config.destinations) - set(config.destinations)):
            log.warning(
                "%s is no longer under any send_to, so it gets no new results. "
                "`parenchyma studies send` sends those of one study.",
                dropped,
            )
        self.site.config, waiting = merge_reloaded_config(self.site.config, config)
        self._start_delivery_workers()
        if self._dispatcher:
            self._dispatcher.publish()
        return waiting

    def report(self, study_uid: str) -> StudyReport | None:
        """Return what the ledger knows of a study, if any of it has arrived."""
        with self.site.ledger.read() as ledger:
            study = ledger.find_study(study_uid)
            return reports.report(ledger, study) if study else None

    def settle(self, study_uid: str) -> None:
        """Queue a study that is known to be complete, without waiting out its quiet time."""
        with self.site.ledger.write() as ledger:
            jobs.schedule(ledger, reports.find(ledger, study_uid), jobs.AT_ONCE, asked=True)

    def wait(self, study_uid: str, timeout_seconds: float = 600) -> StudyReport:
        """Return once a study has no analysis or delivery to come, or raise `TimeoutError`."""
        deadline = time.monotonic() + timeout_seconds
        while not ((report := self.report(study_uid)) and report.state.is_final):
            if time.monotonic() > deadline:
                state = f"is still {report.state}. {report.reason or ''}" if report else "has not arrived."
                raise TimeoutError(f"After {timeout_seconds:g} s, study {study_uid} {state}".strip())
            time.sleep(POLL_SECONDS)
        return report

    def _start_threads(self, intake: Intake) -> None:
        Scheduler(self.site, warm_up=self._warm_up).start(self._threads)
        self._threads.repeat("notice worker", NoticeWorker(self.site).review_or_wait)
        self._threads.repeat("retention worker", RetentionWorker(self.site).free_and_wait)
        self._threads.repeat("alert worker", AlertWorker(self.site).alert_and_wait)
        self._threads.repeat("syslog worker", SyslogWorker(self.site).forward_and_wait)
        fetcher = Fetcher(self.site, intake)
        self._threads.repeat("fetcher", fetcher.fetch_or_wait, fetcher.interrupt)
        self._start_delivery_workers()
        if broker := self.site.config.broker:
            from node.cluster import Dispatcher  # Celery is an extra

            self._dispatcher = Dispatcher(self.site, broker)
            self._dispatcher.start(self._threads)

    def _start_delivery_workers(self) -> None:
        """Every peer gets one, since a withdrawal goes to any that has the result, whatever the rules say."""
        destinations = {name for name, peer in self.site.config.peers.items() if peer.can_be_called}
        with self.site.ledger.read() as ledger:
            destinations.update(outbox.pending_destinations(ledger))
        ask_peer = partial(may_have_study, self.site, Intake(self.site))
        for destination in destinations - self._served_destinations:
            delivery_worker = DeliveryWorker(destination, self.site, may_have_study=ask_peer)
            self._threads.repeat(
                "delivery worker", delivery_worker.deliver_or_wait, delivery_worker.interrupt
            )
            self._served_destinations.add(destination)
