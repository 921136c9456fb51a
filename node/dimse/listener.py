"""The DICOM listener: it serves C-ECHO, C-STORE and storage commitment reports, a thread per connection."""

import errno
import logging
import os
import socket
import ssl
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Protocol

from pydicom import Dataset
from pydicom.filereader import read_dataset
from pydicom.uid import UID
from pynetdicom.presentation import NonPatientObjectPresentationContexts, PresentationContext

from node.config import Config
from node.config.tls import explain_caller_failure
from node.dicom_status import PROCESSING_FAILURE, REFUSALS, SUCCESS, UNRECOGNISED_OPERATION, check_uid
from node.dimse import negotiation, wire
from node.dimse.commitment import STORAGE_COMMITMENT
from node.dimse.negotiation import VERIFICATION, AssociationRejection, AssociationRequest
from node.dimse.wire import CallerError, CommandField, DimseRequest, DisconnectedError, Pdu, PduStream
from node.errors import RefusedError, StartError
from node.monitoring import REFUSED, REJECTED

log = logging.getLogger(__name__)

REQUEST_SECONDS = 10.0  # allowed for the TLS handshake, and again for the association request
STOP_SECONDS = 5.0
POLL_SECONDS = 0.1
MAX_PENDING_CONNECTIONS = 64
MAX_REPORT_BYTES = 4 * 2**20
NON_PATIENT_CLASSES = {context.abstract_syntax for context in NonPatientObjectPresentationContexts}

# Takes the names of the peers that the caller may be, and its commitment report. Returns a DIMSE status.
RecordReport = Callable[[Collection[str], Dataset], int]


class HasConfig(Protocol):
    config: Config  # a reload replaces it


class ObjectReceiver(Protocol):
    def receive(self, chunks: Iterable[bytes], sender: str) -> object:
        """Store a Part 10 file durably, or raise a `RefusedError`."""


class Listener:
    def __init__(self, site: HasConfig, intake: ObjectReceiver, record_report: RecordReport) -> None:
        self.site, self.intake, self.record_report = site, intake, record_report
        self._connections, self._closing = _OpenConnections(), threading.Event()
        self.unable_to_convert: set[str] = set()  # callers whose next inferior contexts are accepted
        self._tls_config, tls = site.config, site.config.dicom.tls
        self._tls = tls.server_context() if tls else None

    @contextmanager
    def listening(self) -> Iterator[int]:
        """Yield the port. An image in transfer at the end is not acknowledged, so its sender keeps it."""
        with self._bind() as server:
            thread = threading.Thread(target=self._accept, args=(server,), name="listener", daemon=True)
            thread.start()
            try:
                yield server.getsockname()[1]
            finally:
                self._closing.set()
                thread.join()
                self._connections.shut_down_all(STOP_SECONDS)

    def choose_cores(self) -> None:
        """While there are several associations, keep each one's thread on the same core.

        Only one of them can run Python at a time. Passing Python's lock between cores, as happens at each
        system call, adds about half to the CPU time of an image.
        """
        if sys.platform == "linux":
            with suppress(OSError):
                cores = sorted(os.sched_getaffinity(os.getpid()))  # the main thread's
                shared = cores[os.getpid() % len(cores)]  # so that nodes on one machine tend to differ
                os.sched_setaffinity(0, [shared] if len(self._connections.associated) > 1 else cores)

    def _bind(self) -> socket.socket:
        host, port = self.site.config.dicom.host, self.site.config.dicom.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server(
                (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            advice = {
                errno.EADDRINUSE: "The port is already in use. Stop what uses it, or change dicom.port.",
                errno.EACCES: "This user may not use that port. Set dicom.port to 1024 or more.",
            }.get(error.errno or 0, f"{error.strerror}. Set dicom.host to an address of this machine.")
            raise StartError(f"Cannot listen on {host}:{port}. {advice}") from error

    def _accept(self, server: socket.socket) -> None:
        server.settimeout(POLL_SECONDS)
        while not self._closing.is_set():
            try:
                connection, (address, *_) = server.accept()
                self._start_thread(connection, address)
            except TimeoutError:
                self._reload_tls()
            except (OSError, RuntimeError) as error:  # temporarily out of file descriptors or threads
                log.error("A DICOM connection could not be accepted: %s", error)
                self._closing.wait(1)

    def _reload_tls(self) -> None:
        """Read the certificates after every reload, since one is often renewed under the same path."""
        if self.site.config is self._tls_config:
            return
        self._tls_config = self.site.config
        try:
            if tls := self._tls_config.dicom.tls:
                self._tls = tls.server_context()
        except OSError as error:
            log.error("The files of dicom.tls cannot be loaded, so the previous ones stay in use: %s", error)

    def _start_thread(self, connection: socket.socket, address: str) -> None:
        self._reload_tls()
        self._connections.add(connection)
        serve = partial(self._serve, connection, address)
        try:
            threading.Thread(target=serve, name="caller", daemon=True).start()
        except RuntimeError:
            self._connections.close(connection)
            raise

    def _serve(self, connection: socket.socket, address: str) -> None:
        seconds = min(REQUEST_SECONDS, self.site.config.limits.idle_seconds)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # TLS takes over the socket that it wraps, and other threads must still be able to shut it down.
            with connection.dup() as duplicate:
                duplicate.settimeout(seconds)
                with _tls_handshake(self._tls, duplicate) if self._tls else duplicate as secured:
                    stream = PduStream(secured)
                    stream.set_timeout(seconds, renewable=False)
                    request = negotiation.decode_request(stream.read_association_request())
                    self._associate(connection, _InboundAssociation(self, stream, request, address))
                    stream.wait_for_close()
        except (DisconnectedError, ConnectionError):
            pass
        except CallerError as error:
            REJECTED.inc()
            log.warning("Rejected a caller at %s. %s", address, error)
        except Exception:
            log.exception("A caller at %s could not be served", address)
        finally:
            self._connections.close(connection)

    def _associate(self, connection: socket.socket, association: "_InboundAssociation") -> None:
        if rejection := association.find_rejection():
            return association.reject(rejection)
        limit = self.site.config.limits.associations
        with self._connections.association_slot(connection, limit) as has_slot:
            if not has_slot:
                reason = f"limits.associations ({limit}) is reached. The caller may try again later."
                return association.reject(AssociationRejection(negotiation.LOCAL_LIMIT_EXCEEDED, reason))
            last_pdu = association.serve()
        # The slot is freed first, because the caller may reconnect as soon as it gets this PDU.
        return association.stream.send_pdu(last_pdu)


class _InboundAssociation:
    def __init__(
        self, listener: Listener, stream: PduStream, request: AssociationRequest, address: str
    ) -> None:
        self._listener, self._site, self.stream = listener, listener.site, stream
        self._request, self._caller, self._address = request, request.calling_ae_title, address

    def find_rejection(self) -> AssociationRejection | None:
        self._checked_config = self._site.config
        return negotiation.find_rejection(self._checked_config, self._request, self._address)

    def reject(self, rejection: AssociationRejection) -> None:
        REJECTED.inc()
        log.warning("Rejected %r at %s. %s", self._caller, self._address, rejection.reason)
        self.stream.send_pdu(Pdu.ASSOCIATE_RJ, bytes((0, *rejection.codes)))

    def serve(self) -> Pdu:
        """Accept the association and respond to its requests. Return the PDU that must end it."""
        results = negotiation.negotiate(self._request, may_report=bool(self._commitment_peers()))
        has_refused, has_finished = self._refuse_inferior(results), False
        self.stream.send(negotiation.encode_acceptance(self._request, results))
        contexts = {context.context_id: context for context in negotiation.accepted(results)}
        requests = 0
        try:
            self.stream.set_timeout(self._site.config.limits.idle_seconds)
            while request := wire.read_request(self.stream):
                self._listener.choose_cores()
                self._respond(request, contexts)
                requests += 1
                self.stream.set_timeout(self._site.config.limits.idle_seconds)
            has_finished = requests > 0
        except DisconnectedError:
            raise
        except CallerError as error:
            log.warning("Aborted the association with %r at %s. %s", self._caller, self._address, error)
            return Pdu.ABORT
        finally:
            if has_refused and not has_finished:
                self._listener.unable_to_convert.add(self._caller)
                log.warning(
                    "%r gave up after its lossy or undecodable transfer syntaxes were refused. "
                    "They will be accepted when it tries again.",
                    self._caller,
                )
        return Pdu.RELEASE_RP

    def _refuse_inferior(self, results: Iterable[PresentationContext]) -> bool:
        """Say whether any was refused. A caller that gave up last time may have its files in no other."""
        inferior = negotiation.inferior(negotiation.accepted(results))
        if inferior and self._caller in self._listener.unable_to_convert:
            self._listener.unable_to_convert.discard(self._caller)
            return False
        for context in inferior:
            context.result = negotiation.SYNTAX_NOT_SUPPORTED
        return bool(inferior)

    def _respond(self, request: DimseRequest, contexts: Mapping[int | None, PresentationContext]) -> None:
        if request.context_id not in contexts:
            raise CallerError("The caller used a presentation context that was not accepted.")
        if self._site.config is not self._checked_config and (rejection := self.find_rejection()):
            raise CallerError(f"The config was reloaded. {rejection.reason}")
        self.stream.set_timeout(idle_seconds := self._site.config.limits.idle_seconds)
        status, comment = self._status_and_comment(request, contexts[request.context_id])
        self.stream.set_timeout(idle_seconds, renewable=False)  # for discarding the unread part of a data set
        if status == SUCCESS:  # only a failure may be sent before the data set ends: PS3.7 section 9.1.1.2
            deque(request.data_set, maxlen=0)
        response = wire.encode_response(request, status, comment)
        self.stream.send_command(request.context_id, response, self._request.max_pdu_bytes)
        deque(request.data_set, maxlen=0)

    def _status_and_comment(self, request: DimseRequest, context: PresentationContext) -> tuple[int, str]:
        try:
            return self._perform(request, context.abstract_syntax, context.transfer_syntax[0]), ""
        except RefusedError as refusal:
            log.warning("Refused an object from %s. %s", self._caller, refusal)
            return REFUSALS[type(refusal)], str(refusal)
        except CallerError:
            raise
        except Exception:
            log.exception("A request from %s failed", self._caller)
            return PROCESSING_FAILURE, ""

    def _perform(self, request: DimseRequest, sop_class: UID | None, syntax: UID) -> int:
        if request.command == CommandField.C_ECHO:
            return SUCCESS
        if request.command == CommandField.C_STORE and sop_class not in (VERIFICATION, STORAGE_COMMITMENT):
            return self._store(request, syntax)
        if request.command == CommandField.N_EVENT_REPORT and sop_class == STORAGE_COMMITMENT:
            encoded = BytesIO(wire.join_up_to(MAX_REPORT_BYTES, request.data_set))
            report = read_dataset(encoded, syntax.is_implicit_VR, is_little_endian=True)
            return self._listener.record_report(self._commitment_peers(), report)
        return UNRECOGNISED_OPERATION

    def _store(self, request: DimseRequest, syntax: UID) -> int:
        with REFUSED.count_exceptions(RefusedError):
            check_uid(request.sop_instance_uid)
        # Colour palettes and the like are of no use here, but refusing one would block a router's queue.
        if request.sop_class_uid not in NON_PATIENT_CLASSES:
            file = chain([wire.encode_file_header(request, syntax)], request.data_set)
            self._listener.intake.receive(file, self._caller)
        return SUCCESS

    def _commitment_peers(self) -> list[str]:
        """Name the peers for which this caller may send a storage commitment report."""
        peers = negotiation.peers_with_title(self._site.config, self._caller.strip())
        return [
            name for name, peer in peers.items() if peer.commitment and peer.allows_address(self._address)
        ]


class _OpenConnections:
    """A connection is pending until its association is accepted, and uses no association slot until then."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: set[socket.socket] = set()
        self._pending: dict[socket.socket, None] = {}  # oldest first
        self.associated: set[socket.socket] = set()

    def add(self, connection: socket.socket) -> None:
        """At the limit, drop the oldest pending connection, so that stalled ones cannot lock peers out."""
        with self._changed:
            if len(self._pending) >= MAX_PENDING_CONNECTIONS:
                del self._pending[oldest := next(iter(self._pending))]
                wire.shut_down(oldest)
            self._open.add(connection)
            self._pending[connection] = None

    def close(self, connection: socket.socket) -> None:
        with self._changed:
            self._open.discard(connection)
            self._pending.pop(connection, None)
            self._changed.notify_all()
        connection.close()

    @contextmanager
    def association_slot(self, connection: socket.socket, max_associations: int) -> Iterator[bool]:
        """Occupy a slot for the length of the block. Yield False if none is free."""
        with self._changed:
            if has_slot := len(self.associated) < max_associations:
                self._pending.pop(connection, None)
                self.associated.add(connection)
        try:
            yield has_slot
        finally:
            with self._changed:
                self.associated.discard(connection)

    def shut_down_all(self, timeout_seconds: float) -> None:
        """Shut down every connection, and wait for its thread to close it."""
        with self._changed:
            for connection in self._open:
                wire.shut_down(connection)
            self._changed.wait_for(lambda: not self._open, timeout_seconds)


def _tls_handshake(context: ssl.SSLContext, connection: socket.socket) -> ssl.SSLSocket:
    try:
        return context.wrap_socket(connection, server_side=True)
    except TimeoutError as error:
        raise CallerError("The TLS handshake timed out.") from error
    except ssl.SSLEOFError as error:  # typical of a port scan or a load balancer's check
        raise DisconnectedError("The caller closed the connection.") from error
    except ssl.SSLError as error:
        raise CallerError(explain_caller_failure(error)) from error
    except OSError as error:
        raise DisconnectedError("The connection was lost.") from error
