"""What the parts of a running node share, and the threads that they run in."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sqlalchemy.exc import OperationalError

from analyzers.protocol import Analyzer
from node.config import Config
from node.ledger import images, jobs, results
from node.ledger.database import Ledger
from node.storage import DataDirectory


class Site:
    """The config, the analyzers, the ledger and the data directory of one node."""

    def __init__(self, config: Config, analyzers: Sequence[Analyzer], ledger: Ledger) -> None:
        self.config = config  # a reload replaces it, so no part keeps a copy
        self.analyzers, self.ledger = analyzers, ledger
        self.data = DataDirectory(config.data_dir)
        self.stopping = threading.Event()
        self.worker_start_failures: dict[int, str] = {}  # by supervisor thread: why its worker cannot start

    @property
    def quiet_times(self) -> jobs.QuietTimes:
        needed = {analyzer.name: analyzer.series_needed for analyzer in self.analyzers}
        return jobs.QuietTimes(self.config.quiet_seconds, self.config.max_wait_seconds, needed)

    def sweep(self) -> None:
        """At start-up, remove files that a crash left unrecorded, unless a remote worker is writing them."""
        self.data.sweep(
            self.is_recorded, lambda name: self.writer_of(name) not in (None, *jobs.LOCAL_WORKERS)
        )

    def writer_of(self, folder: str) -> str | None:
        with self.ledger.read() as ledger:
            return jobs.writer_of(ledger, folder)

    def is_recorded(self, name: str) -> bool:
        """Say whether the ledger refers to a file or folder of the data directory."""
        with self.ledger.read() as ledger:
            return any(
                uses(ledger, name) for uses in (images.is_stored, jobs.has_committed, results.is_object_file)
            )


log = logging.getLogger(__name__)

PAUSE_AFTER_ERROR_SECONDS = 5.0


class Threads(ExitStack):
    """Leaving the `with` block sets `stopping`, and waits for each loop to end."""

    def __init__(self, stopping: threading.Event) -> None:
        super().__init__()
        self._stopping = stopping

    def repeat(self, name: str, step: Callable[[], None], wake: Callable[[], None] = lambda: None) -> None:
        """Call `step` in a loop in a new thread. `wake` interrupts any wait that ignores `stopping`."""
        thread = threading.Thread(target=self._loop, args=(name, step), name=name, daemon=True)
        thread.start()
        self.callback(self._stop, thread, wake)

    def _loop(self, name: str, step: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            try:
                step()
            except OperationalError as error:
                log.warning("The %s waits, since the ledger cannot be used: %s.", name, error.orig)
                self._stopping.wait(PAUSE_AFTER_ERROR_SECONDS)
            except Exception:  # such as a full disk. The transaction was rolled back, so it is safe to go on
                log.exception("The %s raised an error, and will try again", name)
                self._stopping.wait(PAUSE_AFTER_ERROR_SECONDS)

    def _stop(self, thread: threading.Thread, wake: Callable[[], None]) -> None:
        self._stopping.set()
        thread.join(1)  # give a peer's answer time to arrive
        while thread.is_alive():
            wake()
            thread.join(0.1)
