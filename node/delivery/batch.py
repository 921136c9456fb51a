"""Sends the objects of one result or notice, and records the peer's answer to each."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

from node.config import Config
from node.config.peers import DimsePeer
from node.dicom_status import Sender, SendOutcome, SendStatus
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import OutboxItem
from node.ledger.tables import IMAGE
from node.lifecycle import Explanation, Reason
from node.site import Site

log = logging.getLogger(__name__)

MAX_ERRORS = 10  # for one object, before it is parked
# The node goes on trying after each of these, but the study then needs attention.
MANY_DEFERRALS = 20  # they take about 15 minutes
MANY_UNANSWERED = 2
MAX_UNANSWERED_WAIT_SECONDS = 3600.0


class _AttemptResult(StrEnum):
    """What became of an object, as the timeline words it."""

    SENT = "sent."
    PARKED = "parked until `parenchyma studies retry`."
    DEFERRED = "to be sent again."
    GIVEN_UP = "not accepted. The withdrawal page is enough."


class SendBatch:
    """The objects of one result or notice, sent over one connection."""

    def __init__(self, site: Site, config: Config, destination: str, items: Sequence[OutboxItem]) -> None:
        self._site, self._config, self._destination, self._items = site, config, destination, items
        peer = config.peers[destination]
        self._wants_commitment = isinstance(peer, DimsePeer) and peer.commitment
        self._counts: Counter[tuple[_AttemptResult, str]] = Counter()  # with the peer's answer

    def send(self, sender: Sender) -> None:
        """Stop early if the study or the config changes. Raise `UnreachableError` if the peer is lost."""
        images = ((i.sop_class_uid, self._site.data.root / i.path) for i in self._items if i.kind == IMAGE)
        with sender.connected((item.sop_class_uid for item in self._items), images):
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
            path, started = self._site.data.root / item.path, time.monotonic()
            outcome = sender.store(item.sop_class_uid, item.sop_instance_uid, path)
            with self._site.ledger.write() as ledger:
                result = self._record(ledger, item, outcome)
                if is_unanswered := outcome.status is SendStatus.NO_RESPONSE:
                    self._let_others_go_first(ledger, [item, *waiting], outcome, time.monotonic() - started)
                must_stop = is_unanswered or sender.is_disconnected
                item = None if must_stop else self._offer(ledger, next(waiting, None))
            self._counts[result, outcome.note or ""] += 1

    def _let_others_go_first(
        self, ledger: Transaction, unsent: Sequence[OutboxItem], outcome: SendOutcome, waited_seconds: float
    ) -> None:
        """Each unanswered object keeps other studies waiting, so the whole result waits longer each time."""
        failures = 1 + sum(item.attempts for item in unsent)
        seconds = max(outbox.back_off_seconds(failures), waited_seconds * 2 ** min(failures, 16))
        why = self._explain(outcome, is_stalled=failures >= MANY_UNANSWERED)
        outbox.postpone(ledger, unsent, why, min(seconds, MAX_UNANSWERED_WAIT_SECONDS))

    def _explain(self, outcome: SendOutcome, *, is_stalled: bool) -> Explanation | str:
        note = outcome.note or ""
        return Reason.KEEPS_FAILING.explain(peer=self._destination, why=note) if is_stalled else note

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
        if outcome.status is not SendStatus.REFUSED and not is_last_error:
            outbox.defer(ledger, item, self._explain(outcome, is_stalled=item.attempts + 1 >= MANY_DEFERRALS))
            return _AttemptResult.DEFERRED
        if item.is_optional:
            outbox.give_up(ledger, [item], Reason.NOT_ACCEPTED.explain(why=outcome.note))
            return _AttemptResult.GIVEN_UP
        outbox.park(ledger, item, outcome.note or "")
        return _AttemptResult.PARKED

    def _add_to_timeline(self) -> None:
        first, was_tried = self._items[0], any(item.attempts for item in self._items)
        with self._site.ledger.write() as ledger:
            if not (study := outbox.study_of(ledger, first)):
                return
            for (result, note), count in self._counts.items():
                message = outbox.timeline_message(self._destination, count, f"{result} {note}")
                if result is _AttemptResult.DEFERRED and was_tried:  # an outage must not flood it
                    log.warning("Study %s: %s", study.uid, message)
                else:
                    ledger.note(study, message)
