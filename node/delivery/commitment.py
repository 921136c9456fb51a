"""Asks a destination to commit to keeping what it was sent, and records its reports."""

import logging
import time
from collections.abc import Collection, Sequence

from pydicom import Dataset
from pydicom.uid import generate_uid
from pynetdicom import evt
from pynetdicom.association import Association

from node.config import Config
from node.config.peers import DimsePeer
from node.dicom_status import INVALID_ARGUMENT, SUCCESS
from node.dimse import commitment
from node.dimse.client import DimseClient
from node.dimse.commitment import STORAGE_COMMITMENT, CommitmentReport, UnreadableReportError
from node.errors import UnreachableError
from node.ledger import commitments
from node.ledger.outbox import OutboxItem
from node.site import Site

log = logging.getLogger(__name__)

REPORT_WAIT_SECONDS = 1.0  # for a report on the association that asked for it
MAX_REQUESTS = len(commitments.REPORT_WAITS_SECONDS)
NO_REPORT = f"No report came after {MAX_REQUESTS} requests. Check that the peer can call this node."


class CommitmentRequester:
    def __init__(self, destination: str, site: Site) -> None:
        self._destination, self._site, self._ledger = destination, site, site.ledger
        self._client: DimseClient | None = None

    def interrupt(self) -> None:
        if self._client:
            self._client.interrupt()

    def ask_next(self) -> bool:
        """Request commitment for one result that is due, and say whether there was one."""
        with self._ledger.read() as ledger:
            items = commitments.next_awaited(ledger, self._destination)
        if not items:
            return False
        config = self._site.config
        peer = config.peers.get(self._destination)
        with self._ledger.write() as ledger:
            if not (isinstance(peer, DimsePeer) and peer.commitment):
                commitments.abandon(ledger, items, "The config no longer asks for its commitment.")
                return True
            if commitments.abandon(ledger, items, NO_REPORT, min_requests=MAX_REQUESTS):
                return True
        try:
            self._ask(config, peer, items)
        except UnreachableError as error:
            self._note_failure(items, str(error))
            return False
        return True

    def _ask(self, config: Config, peer: DimsePeer, items: Sequence[OutboxItem]) -> None:
        self._client = DimseClient(config.ae_title, peer, config.limits.send_seconds)
        handlers = [(evt.EVT_N_EVENT_REPORT, self._on_report)]
        with self._client.connected([STORAGE_COMMITMENT], handlers=handlers) as association:
            if association.accepted_contexts:
                self._request(association, items)
            else:
                with self._ledger.write() as ledger:
                    commitments.abandon(ledger, items, "The peer does not offer storage commitment.")

    def _request(self, association: Association, items: Sequence[OutboxItem]) -> None:
        transaction_uid = generate_uid(None)
        with self._ledger.write() as ledger:
            commitments.mark_requested(ledger, items, transaction_uid)
        objects = [(item.sop_class_uid, item.sop_instance_uid) for item in items]
        status = commitment.request(association, transaction_uid, objects)
        if status == SUCCESS:
            self._await_report(association, items[0])
        else:
            answer = "no answer" if status is None else f"status 0x{status:04X}"
            self._note_failure(items, f"The peer gave {answer} when asked for commitment.")

    def _await_report(self, association: Association, item: OutboxItem) -> None:
        deadline = time.monotonic() + REPORT_WAIT_SECONDS
        while association.is_established and time.monotonic() < deadline:
            with self._ledger.read() as ledger:
                if not commitments.is_awaited(ledger, item):
                    return
            if self._site.stopping.wait(0.05):
                return

    def _on_report(self, event: evt.Event) -> tuple[int, None]:
        return record_report(self._site, [self._destination], event.event_information), None

    def _note_failure(self, items: Sequence[OutboxItem], why: str) -> None:
        if not self._site.stopping.is_set():
            log.warning("%s: storage commitment will be asked for again. %s", self._destination, why)
            with self._ledger.write() as ledger:
                commitments.note_request_failed(ledger, items, why)


def record_report(site: Site, destinations: Collection[str], information: Dataset) -> int:
    """Record an N-EVENT-REPORT from a caller that may be any of `destinations`. Return the DIMSE status."""
    try:
        report = CommitmentReport.read(information)
    except UnreadableReportError as error:
        log.warning("A storage commitment report from %s is unreadable. %s", ", ".join(destinations), error)
        return INVALID_ARGUMENT
    with site.ledger.write() as ledger:
        commitments.record_report(
            ledger, destinations, report.transaction_uid, report.committed, report.failed
        )
    return SUCCESS
