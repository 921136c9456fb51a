"""The objects of one result, sent over one connection."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from node.config import Config
from node.config.peers import DimsePeer, WebPeer
from node.delivery.commitment import CommitmentRequester
from node.dicom_status import Sender, SendOutcome, SendStatus
from node.dimse.client import DimseSender
from node.errors import UnreachableError
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import OutboxItem
from node.routing.router import route_of
from node.site import Site

log = logging.getLogger(__name__)

MAX_ERRORS = 10  # for one object, before it is parked


class SendBatch:
    def __init__(self, site: Site, config: Config, destination: str, items: Sequence[OutboxItem]) -> None:
        self._site, self._config, self._destination, self._parcels = site, config, destination, items
        peer = config.peers[destination]
        self._wants_commitment = isinstance(peer, DimsePeer) and peer.commitment
        self._tally: Counter[str] = Counter()

    def send(self, sender: Sender) -> None:
        """Stop early if the study or the config changes. Raise `UnreachableError` if the peer is lost."""
        with sender.connected(item.sop_class_uid for item in self._parcels):
            try:
                self._send_each(sender)
            finally:
                self._summarise()

    def _send_each(self, sender: Sender) -> None:
        """One commit holds the answer to an object and the offer of the next."""
        waiting = iter(self._parcels)
        with self._site.ledger.write() as ledger:
            item = self._offer(ledger, next(waiting))
        while item:
            path = self._site.data.root / item.path
            answer = sender.store(item.sop_class_uid, item.sop_instance_uid, path)
            with self._site.ledger.write() as ledger:
                what = self._record(ledger, item, answer)
                item = None if sender.is_disconnected else self._offer(ledger, next(waiting, None))
            self._tally[what] += 1

    def _offer(self, ledger: Transaction, item: OutboxItem | None) -> OutboxItem | None:
        may_go_on = self._site.config is self._config and not self._site.stopping.is_set()
        return item if item and may_go_on and outbox.offer(ledger, item) else None

    def _record(self, ledger: Transaction, item: OutboxItem, answer: SendOutcome) -> str:
        note = answer.note or ""
        if answer.status is SendStatus.STORED:
            outbox.mark_sent(ledger, item, answer.note, wants_commitment=self._wants_commitment)
            return f"sent. {note}".strip()
        if answer.is_known_absent:
            outbox.take_back_offer(ledger, item)
        if answer.status is SendStatus.REFUSED or (
            answer.status is SendStatus.ERROR and item.attempts + 1 >= MAX_ERRORS
        ):
            outbox.park(ledger, item, note)
            return f"parked until `parenchyma studies retry`. {note}"
        outbox.defer(ledger, item, note)
        return f"to be sent again. {note}"

    def _summarise(self) -> None:
        first = self._parcels[0]
        with self._site.ledger.write() as ledger:
            if not (study := outbox.touch_study_of(ledger, first)):
                return
            for what, count in self._tally.items():
                message = outbox.summary(self._destination, count, what)
                if first.attempts == 0 or not what.startswith("to be"):
                    ledger.note(study, message)
                else:  # a long outage must not flood the timeline
                    log.warning("Study %s: %s", study.uid, message)


# MERGED: Empties the outbox of one destination, so that a dead one delays no other.


POLL_SECONDS = 0.2


class DeliveryWorker:
    """It reads the config afresh for each result, and so follows a reload."""

    def __init__(self, destination: str, site: Site) -> None:
        self._destination, self._site = destination, site
        self._ledger, self._stopping = site.ledger, site.stopping
        self._failures = 0
        self._sender: Sender | None = None
        self.commitment = CommitmentRequester(destination, site)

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
        if peer is None or not can_be_called or not (items := self._next_allowed(config)):
            return False
        self._sender = _sender_for(config, peer)
        try:
            SendBatch(self._site, config, self._destination, items).send(self._sender)
        except UnreachableError as error:
            self._failures = failures + 1
            self._note_unreachable(items, str(error))
        return not self._failures

    def _pause(self, config: Config, seconds: float) -> None:
        """A reload ends it, since that may have mended the peer."""
        deadline = time.monotonic() + seconds
        while self._site.config is config and time.monotonic() < deadline:
            if self._stopping.wait(POLL_SECONDS):
                return

    def _next_allowed(self, config: Config) -> list[OutboxItem]:
        """However an object came to be in the outbox, the config of this moment decides whether it leaves."""
        peer = config.peers[self._destination]
        # Whoever holds a result must hear that it is taken back, even if it gets no new ones.
        find = outbox.next_items if self._destination in config.destinations else outbox.next_withdrawals
        while True:
            with self._ledger.read() as ledger:
                items = find(ledger, self._destination)
            unwanted = [p for p in items if not peer.accepts_kind(p.kind)]
            barred = [p for p in items if not route_of(config, p.rule).may_send(p.research_model)]
            if not unwanted and not barred:
                return items
            with self._ledger.write() as ledger:
                if unwanted:
                    outbox.cancel_unwanted(ledger, unwanted, self._destination)
                else:
                    outbox.hold_back(ledger, barred)

    def _note_stranded(self, can_be_called: bool) -> None:
        why = f"{self._destination} is no longer a destination. Put it back under send_to to send these."
        while not self._stopping.is_set():
            with self._ledger.read() as ledger:
                items = outbox.next_untold(ledger, self._destination, why, withdrawals=not can_be_called)
            if not items:
                return
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, items, why)
                if study := outbox.touch_study_of(ledger, items[0]):
                    ledger.note(study, why)

    def _note_unreachable(self, items: Sequence[OutboxItem], why: str) -> None:
        if not self._stopping.is_set():
            log.warning("%s Trying again in %g s.", why, outbox.back_off_seconds(self._failures))
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, items, why)


def _sender_for(config: Config, peer: DimsePeer | WebPeer) -> Sender:
    if isinstance(peer, WebPeer):
        from node.dicomweb.client import WebSender  # httpx is slow to import

        return WebSender(peer, config.limits.send_seconds)
    return DimseSender(config.ae_title, peer, config.limits.send_seconds)
