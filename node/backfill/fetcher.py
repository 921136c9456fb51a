"""The loop that retrieves the requested studies, one at a time."""

import logging
import time

from node.backfill import priors
from node.backfill.source import DimseSource, FetchError, StudySource
from node.config.peers import WebPeer
from node.config.values import MB
from node.errors import UnreachableError
from node.intake.receiving import Intake
from node.ledger import fetches
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
PAUSE_SECONDS = 30.0


class LowDiskError(Exception):
    """Too little disk space is free for a back-fill."""


def source_for(name: str, site: Site, intake: Intake, *, to_retrieve: bool = False) -> StudySource:
    config, peer = site.config, site.config.peers[name]
    if isinstance(peer, WebPeer):
        from node.backfill.web_source import WebSource  # httpx is slow to import

        return WebSource(name, peer, site, intake)
    # During a C-MOVE, a peer may stay silent until it has moved the whole study.
    timeout_seconds = config.max_wait_seconds if to_retrieve else config.limits.send_seconds
    return DimseSource(config.ae_title, peer, timeout_seconds)


def may_have_study(site: Site, intake: Intake, peer: str, study_uid: str, patient_id: str) -> bool:
    """Ask a peer whether it has a study under a patient ID. Only a clear answer counts as no."""
    source, keys = source_for(peer, site, intake), {"StudyInstanceUID": study_uid}
    try:
        # Some archives give one answer for each study UID, so ask with the patient ID too.
        found = [*source.find(keys | {"PatientID": patient_id}), *source.find(keys)]
    except (FetchError, UnreachableError):
        return True
    patient_ids = {study.patient_id for study in found if study.study_uid == study_uid}
    return not patient_ids or not patient_ids.isdisjoint({patient_id, ""})


class Fetcher:
    def __init__(self, site: Site, intake: Intake) -> None:
        self._site, self._intake = site, intake
        self._source: StudySource | None = None
        self._paused_until: dict[str, float] = {}  # by peer

    def fetch_or_wait(self) -> None:
        has_searched = self.search_for_prior()
        if not (self.fetch_next() or has_searched):
            self._site.stopping.wait(POLL_SECONDS)

    def search_for_prior(self) -> bool:
        """Request a prior for one new study, if it still needs one. Return whether a study was due."""
        if (peer := self._site.config.fetch_priors_from) is None or self._is_paused(peer):
            return False
        with self._site.ledger.read() as ledger:
            if (study_uid := priors.next_due(ledger)) is None:
                return False
        with self._site.ledger.write() as ledger:
            if (query := priors.begin(ledger, study_uid)) is None:
                return True
        try:
            self._source = source_for(peer, self._site, self._intake)
            found = query.run(self._source)
        except (FetchError, UnreachableError) as error:
            self._paused_until[peer] = time.monotonic() + PAUSE_SECONDS
            with self._site.ledger.write() as ledger:
                if (study := ledger.find_study(study_uid)) and not self._site.stopping.is_set():
                    ledger.note_once(study, f"The search for a prior will be tried again. {error}", "node")
        else:
            with self._site.ledger.write() as ledger:
                priors.request(ledger, study_uid, peer, found)
        return True

    def fetch_next(self) -> bool:
        """Try to retrieve one study, unless that could delay new work. Return whether one was due."""
        if (wanted := self._next_wanted()) is None:
            return False
        peer, study_uid = wanted
        with self._site.ledger.write() as ledger:
            if not fetches.begin(ledger, study_uid):
                return True
        try:
            self._retrieve(peer, study_uid)
        except (FetchError, UnreachableError, LowDiskError) as error:
            self._record_failure(peer, study_uid, error)
        else:
            with self._site.ledger.write() as ledger:
                fetches.finish(ledger, study_uid)
        return True

    def interrupt(self) -> None:
        if self._source:
            self._source.interrupt()

    def _is_paused(self, peer: str) -> bool:
        return time.monotonic() < self._paused_until.get(peer, 0)

    def _next_wanted(self) -> tuple[str, str] | None:
        peers = [name for name, peer in self._site.config.peers.items() if peer.can_be_called]
        ready = [name for name in peers if not self._is_paused(name)]
        with self._site.ledger.read() as ledger:
            wanted = next(((p, uid) for p in ready if (uid := fetches.next_wanted(ledger, p))), None)
            return wanted if wanted and fetches.has_capacity(ledger) else None

    def _retrieve(self, peer: str, study_uid: str) -> None:
        config = self._site.config
        # Held results keep their images, so a back-fill could fill the disk and block new images.
        if self._site.data.free_bytes() < (config.limits.reserve_mb + config.retention.headroom_mb / 2) * MB:
            raise LowDiskError("Waiting for limits.reserve_mb plus half of retention.headroom_mb to be free.")
        self._source = source_for(peer, self._site, self._intake, to_retrieve=True)
        self._source.retrieve(study_uid)
        with self._site.ledger.read() as ledger:
            if ledger.find_study(study_uid) is None:
                raise FetchError("No image arrived. Check this node's address in the peer's settings.")

    def _record_failure(self, peer: str, study_uid: str, error: Exception) -> None:
        if self._site.stopping.is_set():
            return  # the fetch resumes at the next start
        log.warning("Study %s could not be fetched from %s. %s", study_uid, peer, error)
        with self._site.ledger.write() as ledger:
            if isinstance(error, UnreachableError | LowDiskError):
                fetches.postpone(ledger, study_uid, str(error))
                self._paused_until[peer] = time.monotonic() + PAUSE_SECONDS
            else:
                fetches.fail(ledger, study_uid, str(error), self._site.config.limits.attempts)
