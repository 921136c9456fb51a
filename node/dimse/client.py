"""Associations that this node asks for."""

import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.presentation import PresentationContext

from node.config.peers import DimsePeer
from node.config.tls import Tls, explain_tls_failure
from node.dicom_status import SendOutcome, SendStatus, outcome_of_status, unreadable_file
from node.dimse.wire import MAX_PDU_BYTES
from node.errors import UnreachableError

CONNECT_SECONDS = 15.0
MAX_ANSWER_BYTES = 16 * 2**20
PROPOSED_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)


@contextmanager
def associate(
    ae_title: str,
    peer: DimsePeer,
    contexts: Iterable[PresentationContext],
    timeout_seconds: float,
    handlers: Iterable[Any] = (),
    on_start: Callable[[Association], None] = lambda association: None,
) -> Iterator[Association]:
    """Call a peer as `ae_title` and release it afterwards, or raise `UnreachableError`.

    `timeout_seconds` is for each answer. If the peer refuses every context, the association has no
    `accepted_contexts` and is not established. `on_start` gets it before any wait, for `bounds.hang_up`.
    """
    call = _Call(ae_title, peer, timeout_seconds)
    started = (evt.EVT_ACSE_SENT, lambda event: on_start(event.assoc))
    association = call.place(list(contexts), [started, *handlers])
    _keep_answers_for_the_sender(association)
    serving = _serve_reports_in_turn(association)
    try:
        yield association
    finally:
        with serving:
            association.release()


@dataclass
class _Call:
    """pynetdicom only logs why a call failed, so this watches it."""

    ae_title: str
    peer: DimsePeer
    timeout_seconds: float
    tls_error: ssl.SSLError | None = None
    rejection: str | None = None
    was_connected: bool = False

    def place(self, contexts: list[PresentationContext], handlers: list[Any]) -> Association:
        peer, ae = self.peer, AE(self.ae_title)
        assert peer.port is not None
        ae.connection_timeout = ae.acse_timeout = connect_seconds = min(CONNECT_SECONDS, self.timeout_seconds)
        ae.dimse_timeout, ae.network_timeout = self.timeout_seconds, None
        handlers += [
            (evt.EVT_CONN_OPEN, self._on_open, [connect_seconds]),
            (evt.EVT_ESTABLISHED, lambda event: guard_socket(event.assoc, self.timeout_seconds)),
            (evt.EVT_PDU_RECV, self._on_pdu),
            (evt.EVT_PDU_RECV, _bound_answer),
        ]
        deadline = time.monotonic() + connect_seconds
        try:
            tls = (self._watched(peer.tls), peer.address) if peer.tls else None
            association = ae.associate(
                peer.address, peer.port, contexts, peer.ae_title, tls_args=tls, evt_handlers=handlers
            )
        except OSError as error:
            raise UnreachableError(f"{peer.where} cannot be reached: {error.strerror}.") from error
        if not association.is_established and not association.rejected_contexts:
            raise UnreachableError(f"{peer.where} {self._explain(timed_out=time.monotonic() >= deadline)}")
        return association

    def _on_open(self, event: evt.Event, timeout_seconds: float) -> None:
        self.was_connected = True
        guard_socket(event.assoc, timeout_seconds)

    def _on_pdu(self, event: evt.Event) -> None:
        if isinstance(event.pdu, A_ASSOCIATE_RJ):  # pynetdicom takes a prompt one for a failure to connect
            self.rejection = "no reason given"
            with suppress(ValueError):  # a reason that the standard lacks
                self.rejection = event.pdu.reason_str

    def _watched(self, tls: Tls) -> ssl.SSLContext:
        class WatchedSocket(ssl.SSLSocket):
            # Under TLS 1.3, a refusal of this node's certificate comes with the first read.
            connect = self._noting_tls_errors(ssl.SSLSocket.connect)
            recv = self._noting_tls_errors(ssl.SSLSocket.recv)

        context = tls.client_context()
        context.sslsocket_class = WatchedSocket
        return context

    def _noting_tls_errors(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            try:
                return method(*arguments)
            except ssl.SSLError as error:
                self.tls_error = self.tls_error or error
                raise

        return watched

    def _explain(self, *, timed_out: bool) -> str:
        if self.rejection:
            return f"rejected {self.ae_title}: {self.rejection}."
        if self.tls_error:
            return explain_tls_failure(self.tls_error)
        if self.was_connected and not timed_out:
            advice = "trusts this node's certificate" if self.peer.tls else "takes DICOM without TLS there"
            return f"hung up. Check that it {advice}."
        return "does not answer."


def _bound_answer(event: evt.Event) -> None:
    message = event.assoc.dimse.message
    parts = (message.encoded_command_set, message.data_set) if message else ()
    if sum(part.tell() for part in parts if part) > MAX_ANSWER_BYTES:
        disconnect(event.assoc)


def _keep_answers_for_the_sender(association: Association) -> None:
    """pynetdicom's reactor polls the same queue, and on a busy machine can take an answer and drop it."""
    get_msg = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_msg(block) if block else (None, None)  # type: ignore[method-assign]


def _serve_reports_in_turn(association: Association) -> threading.Lock:
    """pynetdicom answers an N-EVENT-REPORT in a thread of its own. Return a lock that is held meanwhile."""
    serving, serve = threading.Lock(), association._serve_request

    def serve_in_turn(*request: Any) -> None:
        with serving:
            serve(*request)
            association._is_paused = True  # or the next request could wait forever for a paused reactor

    association._serve_request = serve_in_turn  # type: ignore[method-assign,assignment]
    return serving


# MERGED: Limits that pynetdicom lacks: it would hold any PDU in memory, and wait forever for one.


def guard_socket(association: Association, timeout_seconds: float) -> None:
    """Time out a peer that stalls within a PDU, and hang up on one that announces a huge one."""
    transport = association.dul.socket
    assert transport is not None
    assert transport.socket is not None
    connection = transport.socket
    connection.settimeout(timeout_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def recv(nr_bytes: int) -> bytearray:
        if nr_bytes > 2 * MAX_PDU_BYTES:  # some peers miscount their headers
            raise ConnectionAbortedError(f"The peer announced a PDU of {nr_bytes} bytes.")
        received = bytearray()
        while len(received) < nr_bytes and (part := connection.recv(nr_bytes - len(received))):
            received += part
        if sys.platform == "linux":  # a peer that uses Nagle's algorithm would stall on each answer
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return received

    transport.recv = recv  # type: ignore[method-assign]


def disconnect(association: Association) -> None:
    """Unlike an abort, this never waits for the peer."""
    if (transport := association.dul.socket) and (connection := transport.socket):
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own would go on in plain text


# MERGED: C-STORE to one peer.


class DimseSender:
    def __init__(self, ae_title: str, peer: DimsePeer, timeout_seconds: float) -> None:
        self._ae_title, self._peer, self._timeout_seconds = ae_title, peer, timeout_seconds
        self._association: Association | None = None

    @contextmanager
    def connected(self, sop_class_uids: Iterable[str]) -> Iterator[None]:
        """Propose these classes alone, or raise `UnreachableError`."""
        contexts = [build_context(uid, list(PROPOSED_SYNTAXES)) for uid in dict.fromkeys(sop_class_uids)]
        with associate(self._ae_title, self._peer, contexts, self._timeout_seconds, on_start=self._remember):
            yield

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        association, name = self._association, UID(sop_class_uid).name
        assert association is not None
        if all(context.abstract_syntax != sop_class_uid for context in association.accepted_contexts):
            return SendOutcome(SendStatus.REFUSED, f"It does not accept {name}.", is_known_absent=True)
        try:
            status = association.send_c_store(dcmread(path)).get("Status")
        except (OSError, InvalidDicomError, ValueError, AttributeError):
            return unreadable_file(name)
        except RuntimeError:  # the peer has just hung up
            status = None
        if status is None:
            return SendOutcome(SendStatus.LATER, f"It gave no answer to {name}.")
        return outcome_of_status(status, name)

    @property
    def is_disconnected(self) -> bool:
        association = self._association
        return not association or (bool(association.accepted_contexts) and not association.is_established)

    def interrupt(self) -> None:
        if self._association:
            disconnect(self._association)

    def _remember(self, association: Association) -> None:
        self._association = association
