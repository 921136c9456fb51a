"""Sends a mail or a webhook about each problem that lasts. An alert has counts, and nothing from a study."""

import logging
import socket
import time
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from pydantic import SecretStr
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from analyzers.output import counted
from node.config.alerts import AlertSettings
from node.config.values import MB
from node.ledger.database import Transaction
from node.ledger.outbox import SENDABLE
from node.ledger.tables import DeliveryRow, StudyRow
from node.lifecycle import StudyState
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS = 10.0
GROWTH_SECONDS = 86_400  # a problem that keeps growing is reported again after this long
STATE_FILE = "alerts.json"
ADVICE = "The console and `parenchyma studies list` show the studies. The node's log has the other causes."
# Stalled studies are left out, because their destination is reported instead.
STUDY_PROBLEMS = {
    StudyState.FLAGGED: "An invalid result has not been withdrawn",
    StudyState.BLOCKED: "The patient is in doubt",
    StudyState.FAILED: "The analysis failed",
    StudyState.PARKED: "A destination refused the results",
    StudyState.HELD: "Results wait for release",
}


class Problem(NamedTuple):
    sentence: str
    size: int = 1  # the number of studies or objects


@dataclass
class _Recipient:
    sizes: dict[str, int] = field(default_factory=dict)  # of the open problems that it has been told of
    told_at: float = 0.0
    tried_at: float = 0.0


class AlertWorker:
    """Each recipient has its own record, so that one that is down causes no repeats at the others."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._problems: dict[str, Problem] = {}
        self._first_seen: dict[str, float] = {}
        self._saved = site.data.load_state(STATE_FILE)
        self._recipients = {name: _Recipient(**record) for name, record in self._saved.items()}

    def alert_and_wait(self) -> None:
        if settings := self._site.config.alerts:
            self.alert(settings, time.time())
        self._site.stopping.wait(min(POLL_SECONDS, settings.after_seconds) if settings else POLL_SECONDS)

    def alert(self, settings: AlertSettings, now: float) -> None:
        self._problems = problems = self._find_problems()
        self._first_seen = {key: self._first_seen.get(key, now) for key in problems}
        lasting = {
            key: p for key, p in problems.items() if now - self._first_seen[key] >= settings.after_seconds
        }
        for name, url in settings.to.items():
            known = self._recipients.setdefault(name, _Recipient())
            known.sizes = {
                key: min(n, problems[key].size) for key, n in known.sizes.items() if key in problems
            }
            has_grown = any(problem.size > known.sizes.get(key, 0) for key, problem in lasting.items())
            is_due = lasting.keys() - known.sizes or (has_grown and now - known.told_at >= GROWTH_SECONDS)
            if is_due and now - known.tried_at >= settings.after_seconds and not self._site.stopping.is_set():
                known.tried_at = now
                if self._send(name, url, [problem.sentence for problem in lasting.values()]):
                    known.sizes |= {key: problem.size for key, problem in lasting.items()}
                    known.told_at = now
        if (state := {name: asdict(each) for name, each in self._recipients.items()}) != self._saved:
            self._site.data.save_state(STATE_FILE, state)
            self._saved = state

    def _find_problems(self) -> dict[str, Problem]:
        try:
            with self._site.ledger.read() as ledger:
                problems = _undelivered(ledger) | _studies(ledger)
        except SQLAlchemyError:
            return self._problems | {"ledger": Problem("The ledger cannot be read.")}
        if self._site.data.free_bytes() < self._site.config.limits.reserve_mb * MB:
            problems["disk"] = Problem("The disk is down to its reserve, so images are refused.")
        if self._site.worker_start_failures:
            problems["worker"] = Problem("A worker cannot start.")
        return problems

    def _send(self, name: str, url: SecretStr, sentences: list[str]) -> bool:
        from apprise import Apprise  # slow to import

        title = f"Parenchyma needs attention: {self._site.config.ae_title} on {socket.gethostname()}"
        body = "\n".join([*sentences, "", ADVICE])
        if Apprise(url.get_secret_value()).notify(body, title, "warning", body_format="text"):
            log.info("Sent an alert to %s.", name)
            return True
        log.warning("The alert to %s could not be sent. It is tried again after alerts.after_seconds.", name)
        return False


def _undelivered(ledger: Transaction) -> dict[str, Problem]:
    """A pending delivery has a note once an attempt has failed, so a long queue alone is no problem."""
    owed = SENDABLE.with_only_columns(DeliveryRow.destination, func.count()).group_by(DeliveryRow.destination)
    return {
        f"peer {peer}": Problem(f"Results are not reaching {peer}: {counted(size, 'object')} to send.", size)
        for peer, size in ledger.execute(owed.having(func.count(DeliveryRow.note) > 0))
    }


def _studies(ledger: Transaction) -> dict[str, Problem]:
    by_state = select(StudyRow.state, func.count()).where(StudyRow.state.in_(STUDY_PROBLEMS))
    sizes = dict(ledger.execute(by_state.group_by(StudyRow.state)).all())
    return {
        str(state): Problem(f"{sentence} for {counted(sizes[state], 'study', 'studies')}.", sizes[state])
        for state, sentence in STUDY_PROBLEMS.items()
        if state in sizes
    }
