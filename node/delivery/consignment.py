"""The objects of one result, sent over one connection."""

import logging
from collections import Counter
from collections.abc import Sequence

from node.config import Config
from node.config.peers import DimsePeer
from node.dicom_status import Sender, SendOutcome, SendStatus
from node.ledger import outbox
from node.ledger.database import Transaction
from node.ledger.outbox import Parcel
from node.site import Site

log = logging.getLogger(__name__)

MAX_ERRORS = 10  # for one object, before it is parked


class Consignment:
    def __init__(self, site: Site, config: Config, destination: str, parcels: Sequence[Parcel]) -> None:
        self._site, self._config, self._destination, self._parcels = site, config, destination, parcels
        peer = config.peers[destination]
        self._wants_commitment = isinstance(peer, DimsePeer) and peer.commitment
        self._tally: Counter[str] = Counter()

    def send(self, sender: Sender) -> None:
        """Stop early if the study or the config changes. Raise `UnreachableError` if the peer is lost."""
        with sender.connected(parcel.sop_class_uid for parcel in self._parcels):
            try:
                self._send_each(sender)
            finally:
                self._summarise()

    def _send_each(self, sender: Sender) -> None:
        """One commit holds the answer to an object and the offer of the next."""
        waiting = iter(self._parcels)
        with self._site.ledger.write() as ledger:
            parcel = self._offer(ledger, next(waiting))
        while parcel:
            path = self._site.data.root / parcel.path
            answer = sender.store(parcel.sop_class_uid, parcel.sop_instance_uid, path)
            with self._site.ledger.write() as ledger:
                what = self._record(ledger, parcel, answer)
                parcel = None if sender.is_disconnected else self._offer(ledger, next(waiting, None))
            self._tally[what] += 1

    def _offer(self, ledger: Transaction, parcel: Parcel | None) -> Parcel | None:
        may_go_on = self._site.config is self._config and not self._site.stopping.is_set()
        return parcel if parcel and may_go_on and outbox.offer(ledger, parcel) else None

    def _record(self, ledger: Transaction, parcel: Parcel, answer: SendOutcome) -> str:
        note = answer.note or ""
        if answer.status is SendStatus.STORED:
            outbox.mark_sent(ledger, parcel, answer.note, wants_commitment=self._wants_commitment)
            return f"sent. {note}".strip()
        if answer.is_known_absent:
            outbox.take_back_offer(ledger, parcel)
        if answer.status is SendStatus.REFUSED or (
            answer.status is SendStatus.ERROR and parcel.attempts + 1 >= MAX_ERRORS
        ):
            outbox.park(ledger, parcel, note)
            return f"parked until `parenchyma studies retry`. {note}"
        outbox.defer(ledger, parcel, note)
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
