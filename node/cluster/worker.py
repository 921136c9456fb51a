"""A worker on another machine: the node's own supervisors, woken by the bell and bound by its terms."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from analyzers.protocol import installed_analyzers
from node.cluster import terms
from node.cluster.bell import Bell
from node.config import Config, load_config_for_worker, merge_reloaded_config
from node.errors import ConfigError, StartError
from node.ledger import pairing
from node.ledger.database import Ledger
from node.site import Site
from node.threads import Threads
from node.work.assignments import Assignment
from node.work.claimant import Claimant
from node.work.pool import WorkerPool
from node.work.takes import Takes

log = logging.getLogger(__name__)

UNWOKEN_SECONDS = 5.0  # it looks in the ledger this often with no message, as when Redis is down
STOP_SECONDS = 0.2


@contextmanager
def working(config_file: Path, takes: Takes, processes: int) -> Iterator[None]:
    config = load_config_for_worker(config_file)
    assert config.broker
    with closing(Ledger(config.data_dir, url=config.ledger)) as ledger, closing(Bell(config.broker)) as bell:
        site = Site(config, installed_analyzers(), ledger)
        ledger.check_schema()
        with ledger.explaining_errors(), ledger.read() as transaction:
            terms.check(transaction, terms.terms_of(config, site.analyzers))
        claimant = RemoteClaimant(site, config_file, bell, takes, processes)
        with bell.listening(claimant.name), Threads(site.stopping) as threads:
            WorkerPool(site, claimant).start(threads)
            log.info("Working as %s, taking %s.", claimant.name, takes)
            yield


class RemoteClaimant(Claimant):
    def __init__(self, site: Site, config_file: Path, bell: Bell, takes: Takes, processes: int) -> None:
        super().__init__(site, f"{os.getpid()}@{socket.gethostname()}", takes, processes)
        self._config_file, self._bell = config_file, bell
        self._objection: str | None = None

    def await_work(self) -> None:
        deadline = time.monotonic() + UNWOKEN_SECONDS
        while time.monotonic() < deadline and not self._site.stopping.is_set():
            if self._bell.wait(STOP_SECONDS) and not self._objection:
                return

    def claim(self, *, only_quick: bool) -> Assignment | None:
        """If `serve` has been reloaded, this worker's file may have the new settings too."""
        with suppress(StartError):
            return self._claim_under(self._site.config, only_quick)
        try:
            config, _ = merge_reloaded_config(self._site.config, load_config_for_worker(self._config_file))
            return self._claim_under(config, only_quick)
        except (ConfigError, StartError) as error:
            self._object(str(error))
            return None

    def _claim_under(self, config: Config, only_quick: bool) -> Assignment | None:
        """Files are read before the ledger is locked, since a share can hang."""
        site, own = self._site, terms.terms_of(config, self._site.analyzers)
        with site.ledger.read() as ledger:
            pairing.check(ledger.connection(), config.data_dir)
        with site.ledger.write() as ledger:
            terms.check(ledger, own)
            site.config = config
            self._object(None)
            return self._claim_in(ledger, only_quick)

    def _object(self, objection: str | None) -> None:
        if objection and objection != self._objection:
            log.error("%s It takes no study meanwhile.", objection)
        elif self._objection and not objection:
            log.info("This worker agrees with `serve` again.")
        self._objection = objection
