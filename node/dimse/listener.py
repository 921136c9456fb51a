"""The DICOM port: a thread for each caller, with TLS if it is set."""

import errno
import logging
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import chain

from pydicom.filereader import read_dataset
from pydicom.uid import UID
from pynetdicom.presentation import NonPatientObjectPresentationContexts, PresentationContext

from node.delivery.commitment import peers_reporting_as, record_commitment_report
from node.dicom_status import PROCESSING_FAILURE, REFUSALS, SUCCESS, UNRECOGNISED_OPERATION
from node.dimse import negotiation
from node.dimse import wire as messages
from node.dimse.commitment import STORAGE_COMMITMENT
from node.dimse.negotiation import VERIFICATION, AssociationRejection, AssociationRequest, read_proposal
from node.dimse.wire import Command, DroppedError, HungUpError, Pdu, Request, Wire, at_most, file_header
from node.errors import RefusedError, StartError
from node.intake.receiving import Intake, check_uid
from node.monitoring import REFUSED, REJECTED
from node.site import Site

log = logging.getLogger(__name__)

REQUEST_SECONDS = 10.0  # for a TLS handshake, and again for a caller to say who it is
STOP_SECONDS = 5.0
POLL_SECONDS = 0.1


class Listener:
    def __init__(self, site: Site, intake: Intake) -> None:
        self._site, self._intake = site, intake
        self._callers, self._closing = Callers(), threading.Event()
        self._tls_config, tls = site.config, site.config.dicom.tls
        self._tls = tls.server_context() if tls else None

    @contextmanager
    def listening(self) -> Iterator[int]:
        """Yield the port. An image under way at the end is not acknowledged, so its sender keeps it."""
        with self._bind() as server:
            thread = threading.Thread(target=self._accept, args=(server,), name="listener", daemon=True)
            thread.start()
            try:
                yield server.getsockname()[1]
            finally:
                self._closing.set()
                thread.join()
                self._callers.hang_up(STOP_SECONDS)

    def _bind(self) -> socket.socket:
        host, port = self._site.config.dicom.host, self._site.config.dicom.port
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
                self._start(*server.accept())
            except TimeoutError:
                self._follow_reload()
            except (OSError, RuntimeError) as error:  # out of files or threads, for now
                log.error("A caller could not be answered: %s", error)
                self._closing.wait(1)

    def _follow_reload(self) -> None:
        """Certificates are read again, since one is often renewed under the same path."""
        if self._site.config is self._tls_config:
            return
        self._tls_config = self._site.config
        try:
            if tls := self._tls_config.dicom.tls:
                self._tls = tls.server_context()
        except OSError as error:
            log.error("The files of dicom.tls cannot be used, so the former ones stay in force: %s", error)

    def _start(self, connection: socket.socket, address: tuple[str, ...]) -> None:
        self._follow_reload()
        self._callers.add(connection)
        try:
            threading.Thread(
                target=self._answer, args=(connection, address[0]), name="caller", daemon=True
            ).start()
        except RuntimeError:
            self._close(connection)
            raise

    def _answer(self, connection: socket.socket, address: str) -> None:
        try:
            with suppress(HungUpError, ConnectionError), self._secured(connection) as stream:
                wire = Wire(stream)
                wire.allow(self._request_seconds, renewable=False)
                proposal = read_proposal(wire.read_request())
                acceptor = Acceptor(self._site, self._intake, wire, proposal, address)
                acceptor.run(partial(self._callers.place, connection))
                wire.linger()
        except DroppedError as error:
            REJECTED.inc()
            log.warning("Rejected a caller at %s. %s", address, error)
        except Exception:
            log.exception("A caller at %s could not be served", address)
        finally:
            self._close(connection)

    @contextmanager
    def _secured(self, connection: socket.socket) -> Iterator[socket.socket]:
        """TLS takes a duplicate, so that another thread can still hang up on the plain socket."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.dup() as duplicate:
            duplicate.settimeout(self._request_seconds)
            with _shake_hands(self._tls, duplicate) if self._tls else duplicate as stream:
                yield stream

    def _close(self, connection: socket.socket) -> None:
        self._callers.remove(connection)
        connection.close()

    @property
    def _request_seconds(self) -> float:
        return min(REQUEST_SECONDS, self._site.config.limits.idle_seconds)


def _shake_hands(context: ssl.SSLContext, connection: socket.socket) -> ssl.SSLSocket:
    try:
        return context.wrap_socket(connection, server_side=True)
    except TimeoutError as error:
        raise DroppedError("Its TLS handshake stalled.") from error
    except ssl.SSLCertVerificationError as error:
        raise DroppedError(f"Its certificate is not trusted: {error.verify_message}.") from error
    except ssl.SSLEOFError as error:  # a port probe
        raise HungUpError("It hung up.") from error
    except ssl.SSLError as error:
        raise DroppedError(f"Its TLS handshake failed: {error.reason}.") from error
    except OSError as error:
        raise HungUpError("Its connection broke.") from error


# MERGED: The open connections. Those that have not said who they are take no association's place.


MAX_STRANGERS = 64


class Callers:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: set[socket.socket] = set()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._associated: set[socket.socket] = set()

    def add(self, connection: socket.socket) -> None:
        """The oldest stranger makes room, so that stalled ones can keep no peer out."""
        with self._changed:
            if len(self._strangers) >= MAX_STRANGERS:
                del self._strangers[oldest := next(iter(self._strangers))]
                _hang_up(oldest)
            self._open.add(connection)
            self._strangers[connection] = None

    def remove(self, connection: socket.socket) -> None:
        with self._changed:
            self._open.discard(connection)
            self._strangers.pop(connection, None)
            self._changed.notify_all()

    @contextmanager
    def place(self, connection: socket.socket, max_associations: int) -> Iterator[bool]:
        """Hold an association's place for the block. Yield False if there is none."""
        with self._changed:
            if has_place := len(self._associated) < max_associations:
                self._strangers.pop(connection, None)
                self._associated.add(connection)
        try:
            yield has_place
        finally:
            with self._changed:
                self._associated.discard(connection)

    def hang_up(self, timeout_seconds: float) -> None:
        """End every connection, and wait for its thread to let go of it."""
        with self._changed:
            for connection in self._open:
                _hang_up(connection)
            self._changed.wait_for(lambda: not self._open, timeout_seconds)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


# MERGED: One inbound association, from its request to its release, in one thread.


class Acceptor:
    def __init__(
        self, site: Site, intake: Intake, wire: Wire, proposal: AssociationRequest, address: str
    ) -> None:
        self._site, self._wire, self._proposal, self._address = site, wire, proposal, address
        self._caller = proposal.calling_ae_title
        self._services = Services(site, intake, self._caller, address)

    def run(self, take_place: Callable[[int], AbstractContextManager[bool]]) -> None:
        if objection := self._find_objection():
            return self._reject(objection)
        with take_place(limit := self._site.config.limits.associations) as has_place:
            if not has_place:
                why = f"It may call again later: limits.associations ({limit}) is reached."
                return self._reject(AssociationRejection(negotiation.TOO_MANY, why))
            last_pdu = self._serve()
        return self._wire.send_pdu(last_pdu)  # once its place is free, as it may call again at once

    def _find_objection(self) -> AssociationRejection | None:
        self._judged_by = config = self._site.config
        return negotiation.find_objection(config, self._caller, self._proposal.called_ae_title, self._address)

    def _reject(self, objection: AssociationRejection) -> None:
        REJECTED.inc()
        log.warning("Rejected %r at %s. %s", self._caller, self._address, objection.why)
        self._wire.send_pdu(Pdu.ASSOCIATE_RJ, bytes((0, *objection.codes)))

    def _serve(self) -> Pdu:
        """Accept, and answer requests. Return the PDU that ends the association."""
        may_report = bool(peers_reporting_as(self._site.config, self._caller, self._address))
        answers = negotiation.agree(self._proposal, may_report=may_report)
        self._wire.send(negotiation.acceptance(self._proposal, answers))
        contexts = {context.context_id: context for context in negotiation.accepted(answers)}
        try:
            while self._answer_next(contexts):
                pass
        except HungUpError:
            raise
        except DroppedError as error:
            log.warning("Dropped %r at %s. %s", self._caller, self._address, error)
            return Pdu.ABORT
        return Pdu.RELEASE_RP

    def _answer_next(self, contexts: Mapping[int | None, PresentationContext]) -> bool:
        self._wire.allow(self._site.config.limits.idle_seconds)
        if (request := messages.read_request(self._wire)) is None:
            return False
        if request.context_id not in contexts:
            raise DroppedError("It used a presentation context that was not accepted.")
        if self._site.config is not self._judged_by and (objection := self._find_objection()):
            raise DroppedError(f"The config was reloaded. {objection.why}")
        self._wire.allow(idle_seconds := self._site.config.limits.idle_seconds)
        status, comment = self._services.answer(request, contexts[request.context_id])
        self._wire.allow(idle_seconds, renewable=False)  # for the rest of a data set that is not wanted
        if status == SUCCESS:
            deque(request.data_set, maxlen=0)
        # A refusal need not wait for the end of the data set: PS3.7 section 9.1.1.2.
        response = messages.response(request, status, comment)
        self._wire.send_command(request.context_id, response, self._proposal.max_pdu_bytes)
        deque(request.data_set, maxlen=0)
        return True


# MERGED: What the node does with a request: C-ECHO, C-STORE, and a report of storage commitment.


OF_NO_STUDY = {context.abstract_syntax for context in NonPatientObjectPresentationContexts}
MAX_REPORT_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Services:
    """For one caller, who has been let in."""

    site: Site
    intake: Intake
    calling_ae_title: str
    address: str

    def answer(self, request: Request, context: PresentationContext) -> tuple[int, str]:
        """Return a status and a comment. A refusal may leave some of the data set unread."""
        try:
            return self._perform(request, context.abstract_syntax, context.transfer_syntax[0]), ""
        except RefusedError as refusal:
            log.warning("Refused an object from %s. %s", self.calling_ae_title, refusal)
            return REFUSALS[type(refusal)], str(refusal)
        except DroppedError:
            raise
        except Exception:
            log.exception("A request from %s failed", self.calling_ae_title)
            return PROCESSING_FAILURE, ""

    def _perform(self, request: Request, sop_class: UID | None, syntax: UID) -> int:
        if request.command == Command.C_ECHO:
            return SUCCESS
        if request.command == Command.C_STORE and sop_class not in (VERIFICATION, STORAGE_COMMITMENT):
            return self._store(request, syntax)
        if request.command == Command.N_EVENT_REPORT and sop_class == STORAGE_COMMITMENT:
            encoded = BytesIO(at_most(MAX_REPORT_BYTES, request.data_set))
            report = read_dataset(encoded, syntax.is_implicit_VR, is_little_endian=True)
            return record_commitment_report(self.site, self.calling_ae_title, self.address, report)
        return UNRECOGNISED_OPERATION

    def _store(self, request: Request, syntax: UID) -> int:
        with REFUSED.count_exceptions(RefusedError):
            check_uid(request.sop_instance_uid)
        # A colour palette or a hanging protocol is no input to anything, and a refusal clogs a router.
        if request.sop_class_uid not in OF_NO_STUDY:
            file = chain([file_header(request, syntax)], request.data_set)
            self.intake.receive(file, self.calling_ae_title)
        return SUCCESS
