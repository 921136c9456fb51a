"""Empties the outbox of one destination, so that a dead one delays no other."""

import logging
import time
from collections.abc import Sequence

from node.config import Config
from node.config.peers import DimsePeer, WebPeer
from node.delivery.commitment import CommitmentUser
from node.delivery.consignment import Consignment
from node.dicom_status import Sender
from node.dimse.client import DimseSender
from node.errors import UnreachableError
from node.ledger import outbox
from node.ledger.outbox import Parcel
from node.routing.router import route_of
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class Courier:
    """It reads the config afresh for each result, and so follows a reload."""

    def __init__(self, destination: str, site: Site) -> None:
        self._destination, self._site = destination, site
        self._ledger, self._stopping = site.ledger, site.stopping
        self._failures = 0
        self._sender: Sender | None = None
        self.commitment = CommitmentUser(destination, site)

    def interrupt(self) -> None:
        """End any wait for the peer, from another thread."""
        if sender := self._sender:
            sender.interrupt()
        self.commitment.interrupt()

    def deliver_or_wait(self) -> None:
        config = self._site.config
        delivered = self.deliver_next()
        if self._failures:
            self._pause(config, outbox.back_off_seconds(self._failures))
        elif not self.commitment.ask_next() and not delivered:
            self._stopping.wait(POLL_SECONDS)

    def deliver_next(self) -> bool:
        """Offer the due objects of one result, and say whether the destination was reached."""
        config, failures, self._failures = self._site.config, self._failures, 0
        peer = config.peers.get(self._destination)
        can_be_called = peer is not None and peer.can_be_called
        if self._destination not in config.destinations:
            self._note_stranded(can_be_called)
        if peer is None or not can_be_called or not (parcels := self._next_allowed(config)):
            return False
        self._sender = _sender_for(config, peer)
        try:
            Consignment(self._site, config, self._destination, parcels).send(self._sender)
        except UnreachableError as error:
            self._failures = failures + 1
            self._note_unreachable(parcels, str(error))
        return not self._failures

    def _pause(self, config: Config, seconds: float) -> None:
        """A reload ends it, since that may have mended the peer."""
        deadline = time.monotonic() + seconds
        while self._site.config is config and time.monotonic() < deadline:
            if self._stopping.wait(POLL_SECONDS):
                return

    def _next_allowed(self, config: Config) -> list[Parcel]:
        """However an object came to be in the outbox, the config of this moment decides whether it leaves."""
        peer = config.peers[self._destination]
        # Whoever holds a result must hear that it is taken back, even if it gets no new ones.
        find = outbox.next_parcels if self._destination in config.destinations else outbox.next_withdrawals
        while True:
            with self._ledger.read() as ledger:
                parcels = find(ledger, self._destination)
            unwanted = [p for p in parcels if not peer.accepts_kind(p.kind)]
            barred = [p for p in parcels if not route_of(config, p.rule).may_send(p.research_model)]
            if not unwanted and not barred:
                return parcels
            with self._ledger.write() as ledger:
                if unwanted:
                    outbox.cancel_unwanted(ledger, unwanted, self._destination)
                else:
                    outbox.hold_back(ledger, barred)

    def _note_stranded(self, can_be_called: bool) -> None:
        why = f"{self._destination} is no longer a destination. Put it back under send_to to send these."
        while not self._stopping.is_set():
            with self._ledger.read() as ledger:
                parcels = outbox.next_untold(ledger, self._destination, why, withdrawals=not can_be_called)
            if not parcels:
                return
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, parcels, why)
                if study := outbox.touch_study_of(ledger, parcels[0]):
                    ledger.note(study, why)

    def _note_unreachable(self, parcels: Sequence[Parcel], why: str) -> None:
        if not self._stopping.is_set():
            log.warning("%s Trying again in %g s.", why, outbox.back_off_seconds(self._failures))
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, parcels, why)


def _sender_for(config: Config, peer: DimsePeer | WebPeer) -> Sender:
    if isinstance(peer, WebPeer):
        from node.dicomweb.client import WebSender  # httpx is slow to import

        return WebSender(peer, config.limits.send_seconds)
    return DimseSender(config.ae_title, peer, config.limits.send_seconds)
