"""HTTP requests to a DICOMweb peer, and sending objects by STOW-RS."""

import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import fstat
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any, BinaryIO

import httpx
from pydantic import AliasPath, BaseModel, Field, ValidationError
from pydicom.uid import UID

from node import dicom_status
from node.config.peers import WebPeer
from node.config.tls import Tls, tls_failure
from node.dicom_status import Images, SendOutcome, SendStatus, not_stored
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, write_parts
from node.errors import PeerRejectionError, UnreachableError

CONNECT_SECONDS = 15.0
_EMPTY_TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # for http, to skip loading the system's CAs
CHUNK_BYTES = 2**18
MAX_RESPONSE_BYTES = 2**20
GATEWAY_ERRORS = (502, 503, 504)
STATUSES_WITH_A_LISTING = (200, 202, 409)
TOO_LARGE, WRONG_MEDIA_TYPE, NO_ROOM = 413, 415, 507


def client_for(peer: WebPeer, timeout_seconds: float) -> httpx.Client:
    """Return a client for paths under the peer's root, or raise `UnreachableError`.

    It follows no redirect, and uses no proxy or credentials from the environment.
    """
    headers = {"Accept": DICOM_JSON, "Accept-Encoding": "identity", "User-Agent": "Parenchyma"}
    if peer.token:
        headers["Authorization"] = f"Bearer {peer.token.get_secret_value()}"
    try:
        context = (peer.tls or Tls()).client_context() if peer.is_https else _EMPTY_TLS_CONTEXT
    except OSError as error:
        raise UnreachableError(f"{peer.location} cannot be reached: {error.strerror}.") from error
    return httpx.Client(
        base_url=peer.url,
        headers=headers,
        auth=(peer.username, peer.password.get_secret_value()) if peer.username and peer.password else None,
        verify=context,
        timeout=httpx.Timeout(timeout_seconds, connect=min(CONNECT_SECONDS, timeout_seconds)),
        follow_redirects=False,
        trust_env=False,
    )


def as_unreachable_error(peer: WebPeer, error: httpx.RequestError) -> UnreachableError:
    """Describe a failed request. The original message is not used, since it may quote the peer."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.TimeoutException) or isinstance(cause, ConnectionRefusedError):
        return UnreachableError(f"{peer.location} does not answer.")
    if isinstance(cause, ssl.SSLError):
        return tls_failure(peer.location, cause)
    if isinstance(error, httpx.ConnectError) and isinstance(cause, OSError):
        return UnreachableError(f"{peer.location} cannot be reached: {cause.strerror}.")
    return UnreachableError(f"{peer.location} closed the connection. Check its url and its tls settings.")


def raise_if_unavailable(peer: WebPeer, response: httpx.Response) -> None:
    """Raise `UnreachableError` for a response that every other request would get too."""
    status = response.status_code
    if status in (408, 429, *GATEWAY_ERRORS):
        raise UnreachableError(f"{peer.location} is busy or down (HTTP {status}).")
    if status in (401, 403, 407):
        problem = "refused this node's credentials"
    elif status in (404, 405):
        problem = "has no such DICOMweb service"
    elif 300 <= status < 400:
        problem = "redirects to another address; set its url to that address"
    elif response.is_success and "html" in response.headers.get("Content-Type", "").lower():
        problem = "returned a web page, such as a login form, instead of a DICOMweb response"
    else:
        return
    raise PeerRejectionError(f"{peer.location} {problem} (HTTP {status}).")


def read_body(response: httpx.Response, limit_bytes: int, timeout_seconds: float) -> bytes | None:
    """Return the raw body of a streamed response, or None if it is over the limit."""
    body, deadline = bytearray(), time.monotonic() + timeout_seconds
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit_bytes:
            return None
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("The response arrived too slowly.")
    return bytes(body)


class WebSender:
    """The `Sender` for STOW-RS. Each object has its own request, so that one refusal delays no other."""

    def __init__(self, peer: WebPeer, timeout_seconds: float) -> None:
        self._peer, self._timeout_seconds = peer, timeout_seconds
        self._client: httpx.Client | None = None
        self._socket: socket.socket | None = None
        self.is_disconnected = False

    @contextmanager
    def connected(self, sop_class_uids: Iterable[str], images: Images = ()) -> Iterator[None]:
        with client_for(self._peer, self._timeout_seconds) as self._client:
            self._check_reachable()
            yield

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        name = UID(sop_class_uid).name
        try:
            with path.open("rb") as file:
                response, body = self._post(file)
        except OSError:
            return dicom_status.unreadable_file(name)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise as_unreachable_error(self._peer, error) from error
        except httpx.RequestError:
            self.is_disconnected = True
            return dicom_status.no_response(name)
        raise_if_unavailable(self._peer, response)
        return outcome_of_response(response.status_code, body, sop_instance_uid, name)

    def interrupt(self) -> None:
        if connection := self._socket:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's would continue unencrypted

    def _check_reachable(self) -> None:
        """A result cannot be cancelled once a POST has begun, so first check that the server is up."""
        try:
            response, _ = self._request("OPTIONS")
        except httpx.RequestError as error:
            raise as_unreachable_error(self._peer, error) from error
        if response.status_code in GATEWAY_ERRORS:
            raise_if_unavailable(self._peer, response)

    def _post(self, file: BinaryIO) -> tuple[httpx.Response, bytes | None]:
        boundary = token_hex(16)
        framing_bytes = sum(map(len, write_parts(boundary, [(DICOM, ())])))
        headers = {
            "Content-Type": f'{MULTIPART}; type="{DICOM}"; boundary={boundary}',
            "Content-Length": str(framing_bytes + fstat(file.fileno()).st_size),  # some refuse chunking
        }
        content = write_parts(boundary, [(DICOM, iter(partial(file.read, CHUNK_BYTES), b""))])
        return self._request("POST", headers=headers, content=content)

    def _request(self, method: str, **request: Any) -> tuple[httpx.Response, bytes | None]:
        assert self._client is not None
        extensions = {"trace": self._remember_socket}
        with self._client.stream(method, "studies", extensions=extensions, **request) as response:
            return response, read_body(response, MAX_RESPONSE_BYTES, self._timeout_seconds)

    def _remember_socket(self, step: str, details: dict[str, Any]) -> None:
        if step in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._socket = details["return_value"].get_extra_info("socket")


def _value_of(tag: str, *index: int) -> Any:
    return Field(validation_alias=AliasPath(tag, "Value", *index))


class _ResponseItem(BaseModel):
    uid: Annotated[str, _value_of("00081155", 0)] = ""
    warning: Annotated[int, _value_of("00081196", 0)] = 0
    failure: Annotated[int, _value_of("00081197", 0)] = dicom_status.PROCESSING_FAILURE


class _StowResponse(BaseModel):
    failed: Annotated[tuple[_ResponseItem, ...] | None, _value_of("00081198")] = None
    stored: Annotated[tuple[_ResponseItem, ...] | None, _value_of("00081199")] = None


def outcome_of_response(status: int, body: bytes | None, sop_instance_uid: str, name: str) -> SendOutcome:
    """An object counts as stored only if the response lists it (PS3.18 section 10.5.3 and annex I)."""
    if status in (TOO_LARGE, WRONG_MEDIA_TYPE):
        why = "as too large" if status == TOO_LARGE else "for its media type"
        return not_stored(SendStatus.REFUSED, f"The peer refused {name} {why} (HTTP {status}).")
    if status == NO_ROOM:
        return not_stored(SendStatus.LATER, f"The peer had no room for {name} (HTTP {status}).")
    try:
        listing = _StowResponse.model_validate_json(body or b"")
    except ValidationError:
        listing = _StowResponse()
    # A peer that could not parse the object lists it without a UID.
    if failed := [item for item in listing.failed or () if item.uid in (sop_instance_uid, "")]:
        return _outcome_of_failure(failed[0].failure, name)
    if status not in STATUSES_WITH_A_LISTING:
        return SendOutcome(SendStatus.ERROR, f"The peer refused {name} (HTTP {status}).")
    if stored := [item for item in listing.stored or () if item.uid == sop_instance_uid]:
        warning = stored[0].warning
        return dicom_status.stored_with_warning(warning, name) if warning else SendOutcome(SendStatus.STORED)
    note = f"The peer's response (HTTP {status}) does not list {name} as stored, in DICOM JSON."
    return SendOutcome(SendStatus.ERROR, note)


def _outcome_of_failure(reason: int, name: str) -> SendOutcome:
    outcome = dicom_status.outcome_of_status(reason, name)
    if reason == dicom_status.SYNTAX_NOT_SUPPORTED:
        return not_stored(SendStatus.REFUSED, outcome.note)
    if outcome.status is SendStatus.STORED and reason != dicom_status.ALREADY_STORED:
        # The object is listed as failed, although its code means success or a warning.
        return SendOutcome(SendStatus.ERROR, f"The peer refused {name} (0x{reason:04X}).")
    return outcome
