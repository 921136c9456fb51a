"""Retrieves wanted studies, one at a time."""

import logging
import time

from node.backfill.source import DimseSource, FetchError, StudySource
from node.config.peers import WebPeer
from node.config.values import MB
from node.errors import UnreachableError
from node.intake.receiving import Intake
from node.ledger import fetches
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
UNREACHABLE_SECONDS = 30.0
NO_ROOM = "It waits until more disk is free than limits.reserve_mb and half of retention.headroom_mb."


def source_for(name: str, site: Site, intake: Intake) -> StudySource:
    peer = site.config.peers[name]
    if isinstance(peer, WebPeer):
        from node.backfill.web_source import WebSource  # httpx is slow to import

        return WebSource(name, peer, site, intake)
    return DimseSource(peer, site.config)


class Fetcher:
    def __init__(self, site: Site, intake: Intake) -> None:
        self._site, self._intake = site, intake
        self._source: StudySource | None = None
        self._paused_until: dict[str, float] = {}  # by peer

    def fetch_or_wait(self) -> None:
        if not self.fetch_next():
            self._site.stopping.wait(POLL_SECONDS)

    def fetch_next(self) -> bool:
        """Try for one study, unless that could delay new work. Say whether there was one to try for."""
        if (wanted := self._next_wanted()) is None:
            return False
        peer, study_uid = wanted
        with self._site.ledger.write() as ledger:
            if not fetches.begin(ledger, study_uid):
                return True
        try:
            self._retrieve(peer, study_uid)
        except (UnreachableError, FetchError) as error:
            self._note_failure(peer, study_uid, error)
        else:
            with self._site.ledger.write() as ledger:
                fetches.finish(ledger, study_uid)
        return True

    def interrupt(self) -> None:
        if self._source:
            self._source.interrupt()

    def _next_wanted(self) -> tuple[str, str] | None:
        peers = [name for name, peer in self._site.config.peers.items() if peer.can_be_called]
        ready = [name for name in peers if self._paused_until.get(name, 0) <= time.monotonic()]
        with self._site.ledger.read() as ledger:
            wanted = next(((p, uid) for p in ready if (uid := fetches.next_wanted(ledger, p))), None)
            return wanted if wanted and fetches.has_room(ledger) else None

    def _retrieve(self, peer: str, study_uid: str) -> None:
        config = self._site.config
        # Held results keep their images, so a back-fill could fill the disk and have new images refused.
        if self._site.data.free_bytes() < (config.limits.reserve_mb + config.retention.headroom_mb / 2) * MB:
            raise UnreachableError(NO_ROOM)
        self._source = source_for(peer, self._site, self._intake)
        self._source.retrieve(study_uid)
        with self._site.ledger.read() as ledger:
            if ledger.find_study(study_uid) is None:
                raise FetchError("No image of it came. Check this node's address in the peer.")

    def _note_failure(self, peer: str, study_uid: str, error: Exception) -> None:
        if self._site.stopping.is_set():
            return  # the next start goes on with it
        log.warning("Study %s could not be fetched from %s. %s", study_uid, peer, error)
        with self._site.ledger.write() as ledger:
            if isinstance(error, UnreachableError):
                fetches.postpone(ledger, study_uid, str(error))
                self._paused_until[peer] = time.monotonic() + UNREACHABLE_SECONDS
            else:
                fetches.fail(ledger, study_uid, str(error), self._site.config.limits.attempts)
