"""Outbound associations, made with pynetdicom, and C-STORE to a peer.

The functions that patch or read pynetdicom's internals say so. Those internals are the same in 3.0.0 to
3.0.4, and pyproject.toml caps the version. Check each of them before you raise the cap.
"""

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
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.presentation import PresentationContext

from node import dicom_status
from node.config.peers import DimsePeer
from node.config.tls import Tls, tls_failure
from node.dicom_status import Images, SendOutcome, SendStatus
from node.dimse.wire import MAX_PDU_BYTES, shut_down
from node.errors import PeerRejectionError, UnreachableError

CONNECT_SECONDS = 15.0
MAX_RESPONSE_BYTES = 16 * 2**20
MAX_CONTEXTS = 128
REJECTED_PERMANENT = 1  # PS3.8 table 9-21
OUTBOUND_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)


@dataclass
class _ConnectionAttempt:
    """Records why an association could not be opened, which pynetdicom only logs."""

    ae_title: str
    peer: DimsePeer
    timeout_seconds: float
    tls_error: ssl.SSLError | None = None
    rejection: A_ASSOCIATE_RJ | None = None
    was_connected: bool = False

    def connect(self, contexts: list[PresentationContext], handlers: list[Any]) -> Association:
        peer, ae = self.peer, AE(self.ae_title)
        assert peer.port is not None
        ae.connection_timeout = ae.acse_timeout = connect_seconds = min(CONNECT_SECONDS, self.timeout_seconds)
        ae.dimse_timeout, ae.network_timeout = self.timeout_seconds, None
        handlers += [
            (evt.EVT_CONN_OPEN, self._on_open, [connect_seconds]),
            (evt.EVT_ESTABLISHED, lambda event: _limit_socket(event.assoc, self.timeout_seconds)),
            (evt.EVT_PDU_RECV, self._on_pdu),
            (evt.EVT_PDU_RECV, _limit_response_size),
        ]
        deadline = time.monotonic() + connect_seconds
        try:
            tls = (self._tls_context(peer.tls), peer.address) if peer.tls else None
            association = ae.associate(
                peer.address, peer.port, contexts, peer.ae_title, tls_args=tls, evt_handlers=handlers
            )
        except OSError as error:
            raise UnreachableError(f"{peer.location} cannot be reached: {error.strerror}.") from error
        if not association.is_established and not association.rejected_contexts:
            raise self._failure(timed_out=time.monotonic() >= deadline)
        return association

    def _on_open(self, event: evt.Event, timeout_seconds: float) -> None:
        self.was_connected = True
        _limit_socket(event.assoc, timeout_seconds)

    def _on_pdu(self, event: evt.Event) -> None:
        if isinstance(event.pdu, A_ASSOCIATE_RJ):  # pynetdicom reports an immediate one as no connection
            self.rejection = event.pdu

    def _tls_context(self, tls: Tls) -> ssl.SSLContext:
        class RecordingSocket(ssl.SSLSocket):
            # Under TLS 1.3, the peer's refusal of our certificate arrives with the first read.
            connect = self._recording_tls_errors(ssl.SSLSocket.connect)
            recv = self._recording_tls_errors(ssl.SSLSocket.recv)

        context = tls.client_context()
        context.sslsocket_class = RecordingSocket
        return context

    def _recording_tls_errors(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def recording(*arguments: Any) -> Any:
            try:
                return method(*arguments)
            except ssl.SSLError as error:
                self.tls_error = self.tls_error or error
                raise

        return recording

    def _failure(self, *, timed_out: bool) -> UnreachableError:
        location = self.peer.location
        if self.rejection:
            reason = "no reason given"
            with suppress(ValueError):  # a reason code that the standard does not define
                reason = self.rejection.reason_str
            kind = PeerRejectionError if self.rejection.result == REJECTED_PERMANENT else UnreachableError
            return kind(f"{location} rejected {self.ae_title}: {reason}.")
        if self.tls_error:
            return tls_failure(location, self.tls_error)
        if self.was_connected and not timed_out:
            advice = "trusts this node's certificate" if self.peer.tls else "accepts DICOM without TLS"
            return UnreachableError(f"{location} closed the connection. Check that it {advice}.")
        return UnreachableError(f"{location} does not answer.")


def _limit_response_size(event: evt.Event) -> None:
    """Reads the internal `dimse.message`, in which pynetdicom collects a response of any size."""
    message = event.assoc.dimse.message
    parts = (message.encoded_command_set, message.data_set) if message else ()
    if sum(part.tell() for part in parts if part) > MAX_RESPONSE_BYTES:
        _disconnect(event.assoc)


def _keep_reactor_from_taking_responses(association: Association) -> None:
    """Patches `dimse.get_msg`. The reactor thread polls the same queue, and may drop a response."""
    get_msg = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_msg(block) if block else (None, None)  # type: ignore[method-assign]


def _serve_reports_under_lock(association: Association) -> threading.Lock:
    """Return a lock that is taken while pynetdicom's extra thread responds to an N-EVENT-REPORT.

    Patches `Association._serve_request`, and sets `Association._is_paused`.
    """
    serving, serve = threading.Lock(), association._serve_request

    def serve_under_lock(*request: Any) -> None:
        with serving:
            serve(*request)
            association._is_paused = True  # or the next request could wait forever for the reactor to pause

    association._serve_request = serve_under_lock  # type: ignore[method-assign,assignment]
    return serving


def _limit_socket(association: Association, timeout_seconds: float) -> None:
    """Patches `dul.socket.recv`, which would wait forever for the rest of a PDU, and read one of any size."""
    transport = association.dul.socket
    assert transport is not None
    connection = transport.socket
    assert connection is not None
    connection.settimeout(timeout_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def recv(nr_bytes: int) -> bytearray:
        if nr_bytes > 2 * MAX_PDU_BYTES:  # with a margin, since some peers miscount their headers
            raise ConnectionAbortedError(f"The peer announced a PDU of {nr_bytes} bytes.")
        received = bytearray()
        while len(received) < nr_bytes and (part := connection.recv(nr_bytes - len(received))):
            received += part
        if sys.platform == "linux":  # a peer that uses Nagle's algorithm would stall on each response
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return received

    transport.recv = recv  # type: ignore[method-assign]


def _disconnect(association: Association) -> None:
    """Shut down the internal `dul.socket`. Unlike an abort, this never waits for the peer."""
    if (transport := association.dul.socket) and (connection := transport.socket):
        shut_down(connection)


def _fixed_syntax(path: Path) -> UID | None:
    """Return a file's transfer syntax, unless pynetdicom can convert it to either outbound one."""
    with suppress(OSError, InvalidDicomError, ValueError, AttributeError):  # `store` reports these
        syntax = UID(read_file_meta_info(path).TransferSyntaxUID)
        return syntax if syntax.is_valid and syntax not in OUTBOUND_SYNTAXES else None
    return None


class DimseClient:
    """Opens associations to one peer, one at a time. Another thread can interrupt them."""

    def __init__(self, ae_title: str, peer: DimsePeer, timeout_seconds: float) -> None:
        self.ae_title, self.peer, self.timeout_seconds = ae_title, peer, timeout_seconds
        self._association: Association | None = None

    @contextmanager
    def connected(
        self, sop_class_uids: Iterable[str], images: Images = (), handlers: Iterable[Any] = ()
    ) -> Iterator[Association]:
        """Propose only these SOP classes and release the association afterwards, or raise `UnreachableError`.

        If the peer refuses every class, the association has no `accepted_contexts` and is not established.
        """
        contexts = [build_context(uid, list(OUTBOUND_SYNTAXES)) for uid in dict.fromkeys(sop_class_uids)]
        as_stored = dict.fromkeys((uid, syntax) for uid, path in images if (syntax := _fixed_syntax(path)))
        contexts = [*contexts, *(build_context(uid, syntax) for uid, syntax in as_stored)][:MAX_CONTEXTS]
        attempt = _ConnectionAttempt(self.ae_title, self.peer, self.timeout_seconds)
        association = attempt.connect(contexts, [(evt.EVT_ACSE_SENT, self._remember), *handlers])
        _keep_reactor_from_taking_responses(association)
        serving = _serve_reports_under_lock(association)
        try:
            yield association
        finally:
            with serving:
                association.release()

    def interrupt(self) -> None:
        if self._association:
            _disconnect(self._association)

    def _remember(self, event: evt.Event) -> None:
        """Runs before the wait for the peer's acceptance, so that the wait can be interrupted."""
        self._association = event.assoc


class DimseSender(DimseClient):
    """The `Sender` for C-STORE."""

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        association, name = self._association, UID(sop_class_uid).name
        assert association is not None
        accepted = {
            c.transfer_syntax[0] for c in association.accepted_contexts if c.abstract_syntax == sop_class_uid
        }
        if (syntax := _fixed_syntax(path)) == DeflatedExplicitVRLittleEndian:  # it could inflate to any size
            return dicom_status.not_stored(SendStatus.REFUSED, "The node sends no deflated image by C-STORE.")
        if accepted.isdisjoint([syntax] if syntax else OUTBOUND_SYNTAXES):
            refused = f"{name} in {syntax.name}" if syntax else name
            return dicom_status.not_stored(SendStatus.REFUSED, f"The peer does not accept {refused}.")
        try:
            status = association.send_c_store(dcmread(path)).get("Status")
        except (OSError, InvalidDicomError, ValueError, AttributeError):
            return dicom_status.unreadable_file(name)
        except RuntimeError:  # the peer has just disconnected
            status = None
        if status is None:
            return dicom_status.no_response(name)
        return dicom_status.outcome_of_status(status, name)

    @property
    def is_disconnected(self) -> bool:
        association = self._association
        return not association or (bool(association.accepted_contexts) and not association.is_established)
