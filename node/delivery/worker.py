"""Sends the outbox of one destination. Each has its own thread, so one that is down delays no other."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from enum import StrEnum

from node.config import Config
from node.config.peers import DimsePeer, WebPeer
from node.delivery.commitment import CommitmentRequester
from node.dicom_status import Sender, SendOutcome, SendStatus
from node.dimse.client import DimseSender
from node.errors import UnreachableError
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import OutboxItem
from node.lifecycle import Reason
from node.routing.router import route_of
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
MAX_ERRORS = 10  # for one object, before it is parked

SenderFactory = Callable[[Config, DimsePeer | WebPeer], Sender]


def _network_sender(config: Config, peer: DimsePeer | WebPeer) -> Sender:
    if isinstance(peer, WebPeer):
        from node.dicomweb.client import WebSender  # httpx is slow to import

        return WebSender(peer, config.limits.send_seconds)
    return DimseSender(config.ae_title, peer, config.limits.send_seconds)


class DeliveryWorker:
    """It reads the config again for each result, so that a reload takes effect."""

    def __init__(self, destination: str, site: Site, make_sender: SenderFactory = _network_sender) -> None:
        self._destination, self._site, self._make_sender = destination, site, make_sender
        self._ledger, self._stopping = site.ledger, site.stopping
        self._unreachable_count = 0
        self._sender: Sender | None = None
        self.commitment = CommitmentRequester(destination, site)

    def interrupt(self) -> None:
        """End any wait for the peer. Call this from another thread."""
        if sender := self._sender:
            sender.interrupt()
        self.commitment.interrupt()

    def deliver_or_wait(self) -> None:
        config = self._site.config
        delivered = self.deliver_next()
        if self._unreachable_count:
            self._pause(config, outbox.back_off_seconds(self._unreachable_count))
        elif not self.commitment.ask_next() and not delivered:
            self._stopping.wait(POLL_SECONDS)

    def deliver_next(self) -> bool:
        """Send the due objects of one result or notice. Say whether there were any, and the peer answered."""
        config, failures, self._unreachable_count = self._site.config, self._unreachable_count, 0
        peer = config.peers.get(self._destination)
        can_be_called = peer is not None and peer.can_be_called
        if self._destination not in config.destinations:
            self._mark_stranded(can_be_called)
        if peer is None or not can_be_called or not (items := self._next_allowed(config)):
            return False
        self._sender = self._make_sender(config, peer)
        try:
            SendBatch(self._site, config, self._destination, items).send(self._sender)
        except UnreachableError as error:
            self._unreachable_count = failures + 1
            self._note_unreachable(items, str(error))
        return not self._unreachable_count

    def _pause(self, config: Config, seconds: float) -> None:
        """A reload ends the pause, since it may have corrected the peer's settings."""
        deadline = time.monotonic() + seconds
        while self._site.config is config and time.monotonic() < deadline:
            if self._stopping.wait(POLL_SECONDS):
                return

    def _next_allowed(self, config: Config) -> list[OutboxItem]:
        """Return the next objects to send, after taking out those that the current config forbids."""
        peer = config.peers[self._destination]
        # A former destination gets no new results, but must still be told of those that it has.
        only_follow_ups = self._destination not in config.destinations
        while True:
            with self._ledger.read() as ledger:
                items = outbox.next_items(ledger, self._destination, only_follow_ups=only_follow_ups)
            unwanted = [item for item in items if not peer.accepts_kind(item.kind)]
            research = [
                item for item in items if not route_of(config, item.rule).may_send(item.research_model)
            ]
            if not unwanted and not research:
                return items
            with self._ledger.write() as ledger:
                if unwanted:
                    outbox.cancel_unwanted(ledger, unwanted, self._destination)
                else:
                    outbox.hold_back(ledger, research)

    def _mark_stranded(self, can_be_called: bool) -> None:
        """Say on each waiting object, and in its study's timeline, that this is no longer a destination."""
        why = Reason.NOT_A_DESTINATION.explain(peer=self._destination)
        while not self._stopping.is_set():
            with self._ledger.read() as ledger:
                items = outbox.next_stranded(ledger, self._destination, with_follow_ups=not can_be_called)
            if not items:
                return
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, items, why)
                if study := outbox.study_of(ledger, items[0]):
                    ledger.note(study, why.sentence)

    def _note_unreachable(self, items: Sequence[OutboxItem], why: str) -> None:
        if not self._stopping.is_set():
            log.warning("%s Trying again in %g s.", why, outbox.back_off_seconds(self._unreachable_count))
            with self._ledger.write() as ledger:
                outbox.note_unreachable(ledger, items, why)


class _AttemptResult(StrEnum):
    """What became of an object, as the timeline words it."""

    SENT = "sent."
    PARKED = "parked until `parenchyma studies retry`."
    DEFERRED = "to be sent again."


class SendBatch:
    """The objects of one result or notice, sent over one connection."""

    def __init__(self, site: Site, config: Config, destination: str, items: Sequence[OutboxItem]) -> None:
        self._site, self._config, self._destination, self._items = site, config, destination, items
        peer = config.peers[destination]
        self._wants_commitment = isinstance(peer, DimsePeer) and peer.commitment
        self._counts: Counter[tuple[_AttemptResult, str]] = Counter()  # with the peer's answer

    def send(self, sender: Sender) -> None:
        """Stop early if the study or the config changes. Raise `UnreachableError` if the peer is lost."""
        with sender.connected(item.sop_class_uid for item in self._items):
            try:
                self._send_each(sender)
            finally:
                self._add_to_timeline()

    def _send_each(self, sender: Sender) -> None:
        """To halve the commits, one transaction records the answer for an object and offers the next."""
        waiting = iter(self._items)
        with self._site.ledger.write() as ledger:
            item = self._offer(ledger, next(waiting))
        while item:
            outcome = sender.store(
                item.sop_class_uid, item.sop_instance_uid, self._site.data.root / item.path
            )
            with self._site.ledger.write() as ledger:
                result = self._record(ledger, item, outcome)
                item = None if sender.is_disconnected else self._offer(ledger, next(waiting, None))
            self._counts[result, outcome.note or ""] += 1

    def _offer(self, ledger: Transaction, item: OutboxItem | None) -> OutboxItem | None:
        may_continue = self._site.config is self._config and not self._site.stopping.is_set()
        return item if item and may_continue and outbox.offer(ledger, item) else None

    def _record(self, ledger: Transaction, item: OutboxItem, outcome: SendOutcome) -> _AttemptResult:
        if outcome.status is SendStatus.STORED:
            outbox.mark_sent(ledger, item, outcome.note, wants_commitment=self._wants_commitment)
            return _AttemptResult.SENT
        if outcome.is_known_absent:
            outbox.undo_offer(ledger, item)
        is_last_error = outcome.status is SendStatus.ERROR and item.attempts + 1 >= MAX_ERRORS
        if outcome.status is SendStatus.REFUSED or is_last_error:
            outbox.park(ledger, item, outcome.note or "")
            return _AttemptResult.PARKED
        outbox.defer(ledger, item, outcome.note or "")
        return _AttemptResult.DEFERRED

    def _add_to_timeline(self) -> None:
        first = self._items[0]
        with self._site.ledger.write() as ledger:
            if not (study := outbox.study_of(ledger, first)):
                return
            for (result, note), count in self._counts.items():
                message = outbox.timeline_message(self._destination, count, f"{result} {note}")
                if result is _AttemptResult.DEFERRED and first.attempts:  # an outage must not flood it
                    log.warning("Study %s: %s", study.uid, message)
                else:
                    ledger.note(study, message)
