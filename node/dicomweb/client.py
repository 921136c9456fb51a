"""Requests that this node makes of a DICOMweb peer."""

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

from node.config.peers import WebPeer
from node.config.tls import Tls, explain_tls_failure
from node.dicom_status import (
    ALREADY_STORED,
    PROCESSING_FAILURE,
    SYNTAX_NOT_SUPPORTED,
    SendOutcome,
    SendStatus,
    outcome_of_status,
    unreadable_file,
)
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, write_parts
from node.errors import UnreachableError

CONNECT_SECONDS = 15.0
_TRUSTS_NO_ONE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # plain http need not load the system's authorities


def client_for(peer: WebPeer, timeout_seconds: float) -> httpx.Client:
    """Return a client for paths under the peer's root, or raise `UnreachableError`.

    It follows no redirect, and takes no proxy or credentials from the environment.
    """
    headers = {"Accept": DICOM_JSON, "Accept-Encoding": "identity", "User-Agent": "Parenchyma"}
    if peer.token:
        headers["Authorization"] = f"Bearer {peer.token.get_secret_value()}"
    try:
        context = (peer.tls or Tls()).client_context() if peer.is_https else _TRUSTS_NO_ONE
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
    """Put a failed request into words. The error's own could quote what the peer sent."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.TimeoutException) or isinstance(cause, ConnectionRefusedError):
        return UnreachableError(f"{peer.location} does not answer.")
    if isinstance(cause, ssl.SSLError):
        return UnreachableError(f"{peer.location} {explain_tls_failure(cause)}")
    if isinstance(error, httpx.ConnectError) and isinstance(cause, OSError):
        return UnreachableError(f"{peer.location} cannot be reached: {cause.strerror}.")
    return UnreachableError(f"{peer.location} hung up. Check its url and its tls settings.")


def raise_if_unavailable(peer: WebPeer, response: httpx.Response) -> None:
    """Raise `UnreachableError` for an answer that any other request would get as well."""
    status = response.status_code
    if status in (401, 403, 407):
        problem = "refused this node's credentials"
    elif status in (408, 429, 502, 503, 504):
        problem = "is busy or down"
    elif status in (404, 405):
        problem = "has no such DICOMweb service"
    elif 300 <= status < 400:
        problem = "points to another address, which must be given as its url"
    elif response.is_success and "html" in response.headers.get("Content-Type", "").lower():
        problem = "gave a web page, such as a login form, in place of a DICOMweb answer"
    else:
        return
    raise UnreachableError(f"{peer.location} {problem} (HTTP {status}).")


def read_answer(response: httpx.Response, limit_bytes: int, timeout_seconds: float) -> bytes | None:
    """Return the body of a streamed response, or None if it is over the limit. Nothing is inflated."""
    body, deadline = bytearray(), time.monotonic() + timeout_seconds
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit_bytes:
            return None
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("The answer came too slowly.")
    return bytes(body)


# MERGED: STOW-RS to one peer. Each object has its own request, so that one refusal holds up no other.


CHUNK_BYTES = 2**18
MAX_ANSWER_BYTES = 2**20
GATEWAY_ERRORS = (502, 503, 504)


class WebSender:
    def __init__(self, peer: WebPeer, timeout_seconds: float) -> None:
        self._peer, self._timeout_seconds = peer, timeout_seconds
        self._client: httpx.Client | None = None
        self._socket: socket.socket | None = None
        self.is_disconnected = False

    @contextmanager
    def connected(self, sop_class_uids: Iterable[str]) -> Iterator[None]:
        with client_for(self._peer, self._timeout_seconds) as self._client:
            self._knock()
            yield

    def store(self, sop_class_uid: str, sop_instance_uid: str, path: Path) -> SendOutcome:
        name = UID(sop_class_uid).name
        try:
            with path.open("rb") as file:
                response, body = self._post(file)
        except OSError:
            return unreadable_file(name)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise as_unreachable_error(self._peer, error) from error
        except httpx.RequestError:
            self.is_disconnected = True
            return SendOutcome(SendStatus.LATER, f"It gave no answer to {name}.")
        raise_if_unavailable(self._peer, response)
        return interpret(response.status_code, body, sop_instance_uid, name)

    def interrupt(self) -> None:
        if connection := self._socket:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own would go on in plain text

    def _knock(self) -> None:
        """A result that is offered can no longer be cancelled, so first see that someone is there."""
        try:
            response, _ = self._exchange("OPTIONS")
        except httpx.RequestError as error:
            raise as_unreachable_error(self._peer, error) from error
        if response.status_code in GATEWAY_ERRORS:
            raise_if_unavailable(self._peer, response)

    def _post(self, file: BinaryIO) -> tuple[httpx.Response, bytes | None]:
        boundary = token_hex(16)
        framing_bytes = sum(map(len, write_parts(boundary, [(DICOM, ())])))
        headers = {
            "Content-Type": f'{MULTIPART}; type="{DICOM}"; boundary={boundary}',
            "Content-Length": str(framing_bytes + fstat(file.fileno()).st_size),  # not all take chunks
        }
        content = write_parts(boundary, [(DICOM, iter(partial(file.read, CHUNK_BYTES), b""))])
        return self._exchange("POST", headers=headers, content=content)

    def _exchange(self, method: str, **request: Any) -> tuple[httpx.Response, bytes | None]:
        assert self._client is not None
        with self._client.stream(method, "studies", extensions={"trace": self._watch}, **request) as response:
            return response, read_answer(response, MAX_ANSWER_BYTES, self._timeout_seconds)

    def _watch(self, step: str, details: dict[str, Any]) -> None:
        if step in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._socket = details["return_value"].get_extra_info("socket")


# MERGED: What a STOW-RS response (PS3.18 section 10.5.3 and annex I) says of one object.


WITH_A_REPORT = (200, 202, 409)
TOO_LARGE, WRONG_MEDIA_TYPE, NO_ROOM = 413, 415, 507


def _at(tag: str, *index: int) -> Any:
    return Field(validation_alias=AliasPath(tag, "Value", *index))


class _Instance(BaseModel):
    uid: Annotated[str, _at("00081155", 0)] = ""
    warning: Annotated[int, _at("00081196", 0)] = 0
    failure: Annotated[int, _at("00081197", 0)] = PROCESSING_FAILURE


class _Report(BaseModel):
    failed: Annotated[tuple[_Instance, ...] | None, _at("00081198")] = None
    stored: Annotated[tuple[_Instance, ...] | None, _at("00081199")] = None


def interpret(status: int, body: bytes | None, sop_instance_uid: str, name: str) -> SendOutcome:
    """Only the object's own entry shows that it is stored. The peer's words may name the patient."""
    if status in (TOO_LARGE, WRONG_MEDIA_TYPE):
        why = "as too large" if status == TOO_LARGE else "for its media type"
        return SendOutcome(
            SendStatus.REFUSED, f"It refused {name} {why} (HTTP {status}).", is_known_absent=True
        )
    if status == NO_ROOM:
        return SendOutcome(
            SendStatus.LATER, f"It had no room for {name} (HTTP {status}).", is_known_absent=True
        )
    report = _read(body)
    # A peer that could not read the object cannot name it.
    if failed := [one for one in report.failed or () if one.uid in (sop_instance_uid, "")]:
        return _answer_to_failure(failed[0].failure, name)
    if status not in WITH_A_REPORT:
        return SendOutcome(SendStatus.ERROR, f"It refused {name} (HTTP {status}).")
    if stored := [one for one in report.stored or () if one.uid == sop_instance_uid]:
        warning = stored[0].warning
        return SendOutcome(
            SendStatus.STORED, f"It stored {name} with warning 0x{warning:04X}." if warning else None
        )
    return SendOutcome(
        SendStatus.ERROR, f"Its answer (HTTP {status}) does not say in DICOM JSON that it stored {name}."
    )


def _read(body: bytes | None) -> _Report:
    try:
        return _Report.model_validate_json(body or b"")
    except ValidationError:
        return _Report()


def _answer_to_failure(reason: int, name: str) -> SendOutcome:
    answer = outcome_of_status(reason, name)
    if reason == SYNTAX_NOT_SUPPORTED:
        return SendOutcome(SendStatus.REFUSED, answer.note, is_known_absent=True)
    if (
        answer.status is SendStatus.STORED and reason != ALREADY_STORED
    ):  # it failed, whatever kind of code it gives
        return SendOutcome(SendStatus.ERROR, f"It refused {name} (0x{reason:04X}).")
    return answer
