"""Copies the audit trail to syslog. It follows the ledger, so it also copies what commands record there."""

import json
import logging
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from sqlalchemy import select

from node.ledger.tables import AuditRow
from node.site import Site

log = logging.getLogger(__name__)

POLL_SECONDS, TIMEOUT_SECONDS = 1.0, 5.0
ENTRIES_PER_POLL = 200
MAX_DETAIL_CHARACTERS = 1000  # so that any entry fits in a datagram
PRIORITY = 85  # the facility authpriv, and the severity notice
STATE_FILE = "syslog.json"


class SyslogWorker:
    def __init__(self, site: Site) -> None:
        self._site, self._is_down = site, False
        self._last_id: int = site.data.load_state(STATE_FILE).get("last_id", 0)

    def forward_and_wait(self) -> None:
        if address := self._site.config.audit_syslog:
            self.forward(address)
        self._site.stopping.wait(POLL_SECONDS)

    def forward(self, address: str) -> None:
        """The ledger has one writer at a time, so no entry can appear later with a lower id."""
        unsent = select(AuditRow).where(AuditRow.id > self._last_id).order_by(AuditRow.id)
        with self._site.ledger.read() as ledger:
            rows = ledger.scalars(unsent.limit(ENTRIES_PER_POLL))
            messages = {row.id: _message(row, is_local=address.startswith("/")) for row in rows}
        if not messages:
            return
        try:
            _send(address, list(messages.values()))
        except OSError as error:
            if not self._is_down:
                log.warning(
                    "The audit trail cannot be sent to %s (%s). It waits in the ledger.", address, error
                )
            self._is_down = True
        else:
            self._is_down, self._last_id = False, max(messages)
            self._site.data.save_state(STATE_FILE, {"last_id": self._last_id})


def _message(row: AuditRow, is_local: bool) -> bytes:
    """Use RFC 5424, except on a local socket, where syslog daemons expect only a priority and a tag."""
    at = row.at.isoformat(timespec="milliseconds")
    entry = {"id": row.id, "at": at, "actor": row.actor, "action": row.action, "study": row.study_uid}
    header = "parenchyma:" if is_local else f"1 {at} {socket.gethostname()} parenchyma - audit -"
    text = json.dumps(entry | {"detail": row.detail[:MAX_DETAIL_CHARACTERS]})
    return f"<{PRIORITY}>{header} {text}\n".encode()


def _send(address: str, messages: Sequence[bytes]) -> None:
    """The standard `SysLogHandler` has no timeout and hides failures, so entries would be lost unnoticed."""
    url = urlsplit(address)
    if url.scheme == "tcp":
        with socket.create_connection((url.hostname, url.port or 0), TIMEOUT_SECONDS) as stream:
            stream.sendall(b"".join(messages))
        return
    family: int = socket.AF_UNIX
    target: str | tuple[object, ...] = address
    if url.scheme == "udp":
        family, *_, target = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as datagrams:
        datagrams.settimeout(TIMEOUT_SECONDS)
        for message in messages:
            datagrams.sendto(message, target)
