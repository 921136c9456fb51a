"""The whole node: a listener, workers and couriers around one ledger."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Self

from analyzers.protocol import Analyzer, installed_analyzers
from node.config import Config
from node.courier import Courier
from node.dimse.listener import Listener
from node.intake import Intake
from node.ledger import images, jobs, reports
from node.ledger.database import Ledger
from node.ledger.reports import StudyReport
from node.storage import DataDirectory
from node.supervisor import LOCAL_WORKER, Supervisor

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
PAUSE_AFTER_ERROR_SECONDS = 5.0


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

    def __init__(
        self, config: Config, analyzers: Sequence[Analyzer] | None = None, *, warm_up: bool = False
    ) -> None:
        self.config, self._warm_up = config, warm_up
        self.analyzers = installed_analyzers() if analyzers is None else tuple(analyzers)
        self.ledger = Ledger(config.data_dir)
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        data, intake = DataDirectory(self.config.data_dir), Intake(self.config, self.analyzers, self.ledger)
        with ExitStack() as running:
            running.enter_context(data.locked())
            running.enter_context(closing(self.ledger)).upgrade()
            with self.ledger.write() as ledger:
                jobs.resume(ledger, intake.settling, LOCAL_WORKER, self.config.limits.attempts)
            data.sweep(self._is_recorded)
            self.port = running.enter_context(Listener(self.config, intake).listening())
            self._start_threads(running)
            self._running = running.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._running.close()

    def report(self, study_uid: str) -> StudyReport | None:
        """Return what the ledger knows of a study, if any of it has arrived."""
        with self.ledger.read() as ledger:
            study = ledger.find_study(study_uid)
            return reports.report(ledger, study) if study else None

    def settle(self, study_uid: str) -> None:
        """Queue a study that is known to be whole, without waiting out its quiet time."""
        with self.ledger.write() as ledger:
            jobs.schedule(ledger, reports.find(ledger, study_uid), jobs.AT_ONCE)

    def wait(self, study_uid: str, timeout_seconds: float = 600) -> StudyReport:
        """Return once a study has no analysis or delivery to come, or raise `TimeoutError`."""
        deadline = time.monotonic() + timeout_seconds
        while not ((report := self.report(study_uid)) and report.state.is_final):
            if time.monotonic() > deadline:
                state = f"is still {report.state}. {report.reason or ''}" if report else "has not arrived."
                raise TimeoutError(f"After {timeout_seconds:g} s, study {study_uid} {state}".strip())
            time.sleep(2 * TICK_SECONDS)
        return report

    def _start_threads(self, running: ExitStack) -> None:
        self._stopping.clear()
        self._repeat(running, "timers", self._tick)
        supervisor = Supervisor(self.config, self.analyzers, self.ledger, self._is_recorded, self._stopping)
        for _ in range(self.config.workers):
            self._repeat(running, "supervisor", lambda: supervisor.run_worker(self._warm_up))
        for destination in self.config.send_to:
            courier = Courier(destination, self.config, self.ledger, self._stopping)
            self._repeat(running, "courier", courier.deliver_or_wait, courier.sender.interrupt)

    def _repeat(
        self, running: ExitStack, name: str, step: Callable[[], None], wake: Callable[[], None] = lambda: None
    ) -> None:
        """Run `step` in a thread, again and again, until the node stops."""

        def loop() -> None:
            while not self._stopping.is_set():
                try:
                    step()
                except Exception:  # such as a full disk: the ledger is unharmed, so go on
                    log.exception("The %s met an error, and will try again", name)
                    self._stopping.wait(PAUSE_AFTER_ERROR_SECONDS)

        def stop() -> None:
            self._stopping.set()
            thread.join(1)  # time for an answer that is on its way
            while thread.is_alive():
                wake()
                thread.join(TICK_SECONDS)

        thread = threading.Thread(target=loop, name=name, daemon=True)
        thread.start()
        running.callback(stop)

    def _tick(self) -> None:
        with self.ledger.write() as ledger:
            jobs.advance(ledger, self.config.limits.attempts)
        self._stopping.wait(2 * TICK_SECONDS)

    def _is_recorded(self, name: str) -> bool:
        with self.ledger.read() as ledger:
            return images.is_stored(ledger, name) or jobs.uses_folder(ledger, name)
