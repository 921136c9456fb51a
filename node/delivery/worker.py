"""Sends the outbox of one destination. Each has its own thread, so one that is down delays no other."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from node.config import Config
from node.config.peers import DimsePeer, WebPeer
from node.delivery.batch import SendBatch
from node.delivery.commitment import CommitmentRequester
from node.dicom_status import Sender
from node.dimse.client import DimseSender
from node.errors import PeerRejectionError, UnreachableError
from node.ledger import outbox
from node.ledger.outbox import OutboxItem
from node.lifecycle import Explanation, Reason
from node.routing.router import route_of
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
LONG_OUTAGE = timedelta(minutes=15)  # the node goes on trying, but the waiting studies then need attention

MayHaveStudy = Callable[[str, str, str], bool]  # takes a peer's name, a study UID and a patient ID
SenderFactory = Callable[[Config, DimsePeer | WebPeer], Sender]


class _Outage(NamedTuple):
    failures: int
    began_at: datetime
    tried_at: datetime


def _network_sender(config: Config, peer: DimsePeer | WebPeer) -> Sender:
    if isinstance(peer, WebPeer):
        from node.dicomweb.client import WebSender  # httpx is slow to import

        return WebSender(peer, config.limits.send_seconds)
    return DimseSender(config.ae_title, peer, config.limits.send_seconds)


class DeliveryWorker:
    """It reads the config again for each result, so that a reload takes effect."""

    def __init__(
        self,
        destination: str,
        site: Site,
        make_sender: SenderFactory = _network_sender,
        may_have_study: MayHaveStudy = lambda *_: True,
    ) -> None:
        self._destination, self._site, self._make_sender = destination, site, make_sender
        self._ledger, self._stopping = site.ledger, site.stopping
        self._may_have_study = may_have_study
        self._outage: _Outage | None = None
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
        if self._outage:
            self._pause(config, self._outage)
        elif not self.commitment.ask_next() and not delivered:
            self._stopping.wait(POLL_SECONDS)

    def deliver_next(self) -> bool:
        """Send the due objects of one result or notice. Say whether there were any, and the peer answered."""
        config, outage, self._outage = self._site.config, self._outage, None
        if self._site.data.pause_marker.exists():
            self._mark_stalled(Reason.PAUSED.explain())
            return False
        peer = config.peers.get(self._destination)
        can_be_called = peer is not None and peer.can_be_called
        if self._destination not in config.destinations:
            why = Reason.NOT_A_DESTINATION.explain(peer=self._destination)
            self._mark_stalled(why, with_follow_ups=not can_be_called)
        if peer is None or not can_be_called or not (items := self._next_allowed(config)):
            return False
        if self._drop_if_not_needed(items[0]):
            return True
        self._sender = self._make_sender(config, peer)
        try:
            SendBatch(self._site, config, self._destination, items).send(self._sender)
        except UnreachableError as error:
            self._note_unreachable(items, error, outage)
        return self._outage is None

    def _pause(self, config: Config, outage: _Outage) -> None:
        """A reload ends the pause, since it may have corrected the peer's settings. So does a Resend."""
        deadline = time.monotonic() + outbox.back_off_seconds(outage.failures)
        while self._site.config is config and time.monotonic() < deadline:
            if self._stopping.wait(POLL_SECONDS):
                return
            with self._ledger.read() as ledger:
                if outbox.has_become_due(ledger, self._destination, outage.tried_at):
                    return

    def _drop_if_not_needed(self, item: OutboxItem) -> bool:
        """A page under a former patient would bring that patient back to a PACS that has merged them."""
        if item.former_place is None or self._may_have_study(self._destination, *item.former_place):
            return False
        why = Reason.NOT_AT_PEER.explain()
        with self._ledger.write() as ledger:
            outbox.give_up(ledger, [item], why)
            if study := outbox.study_of(ledger, item):
                ledger.note(study, outbox.timeline_message(self._destination, 1, f"not sent. {why.sentence}"))
        return True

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

    def _mark_stalled(self, why: Explanation, *, with_follow_ups: bool = True) -> None:
        """Say on each waiting object, and in its study's timeline, why it will not leave by itself."""
        while not self._stopping.is_set():
            with self._ledger.read() as ledger:
                items = outbox.next_unmarked(
                    ledger, self._destination, why.reason, with_follow_ups=with_follow_ups
                )
            if not items:
                return
            with self._ledger.write() as ledger:
                outbox.postpone(ledger, items, why)
                if study := outbox.study_of(ledger, items[0]):
                    ledger.note(study, why.sentence)

    def _note_unreachable(
        self, items: Sequence[OutboxItem], error: UnreachableError, earlier: _Outage | None
    ) -> None:
        with self._ledger.read() as ledger:
            now = ledger.now
        failures, began_at = (earlier.failures + 1, earlier.began_at) if earlier else (1, now)
        self._outage = _Outage(failures, began_at, now)
        if self._stopping.is_set():
            return
        log.warning("%s Trying again in %g s.", error, outbox.back_off_seconds(failures))
        why: Explanation | str = str(error)
        is_long = now - began_at >= LONG_OUTAGE or items[0].keeps_failing  # it may be from before a restart
        if is_long or isinstance(error, PeerRejectionError):
            self._mark_stalled(why := Reason.KEEPS_FAILING.explain(peer=self._destination, why=error))
        with self._ledger.write() as ledger:
            outbox.postpone(ledger, items, why)
            self._outage = _Outage(failures, began_at, ledger.now)
