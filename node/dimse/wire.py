"""Reads a caller's PDUs (PS3.8 section 9.3) and DIMSE requests (PS3.7 section 9.3), and encodes responses.

Memory and time are bounded whatever the caller sends. pynetdicom only encodes and decodes the PDUs that open
an association: its two threads would poll for each image and copy it several times, which costs as much as
all the rest of intake.
"""

import io
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from analyzers.dicom.headers import PARSING_ERRORS, Header

MAX_PDU_BYTES = 2**20
MAX_COMMAND_BYTES = 2**14
CHUNK_BYTES = 2**18
MIN_PROGRESS_BYTES = 2**16  # needed to renew a timeout, so that a trickle of bytes does not
CLOSE_SECONDS = 1.0

_PDU_HEADER = struct.Struct(">BxL")  # type and length
_PDV_HEADER = struct.Struct(">LBB")  # length, presentation context and message control header
_IS_COMMAND, _IS_LAST = 1, 2
_IS_RESPONSE, _NO_DATA_SET = 0x8000, 0x0101


class Pdu(IntEnum):
    ASSOCIATE_RQ, ASSOCIATE_RJ, DATA, RELEASE_RQ, RELEASE_RP, ABORT = 1, 3, 4, 5, 6, 7


class CallerError(Exception):
    """The caller disconnected, stalled or broke the protocol. Intake would blame an OSError on the disk."""


class DisconnectedError(CallerError):
    """The caller closed the connection, or aborted the association."""


@dataclass(frozen=True)
class PdvHeader:
    context_id: int
    is_command: bool
    is_last: bool
    size_bytes: int


def shut_down(connection: socket.socket) -> None:
    """End a connection from any thread. `SSLSocket.shutdown` would let it continue without encryption."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _DeadlineReader(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.set_timeout(0, renewable=False)

    def set_timeout(self, seconds: float, *, renewable: bool) -> None:
        self.seconds, self._renewable = seconds, renewable
        self._deadline, self._progress_bytes = time.monotonic() + seconds, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left_seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(left_seconds)
        if sys.platform == "linux":  # a sender that uses Nagle's algorithm would stall on each image
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        count = self._connection.recv_into(buffer)
        self._progress_bytes += count
        if self._renewable and self._progress_bytes >= MIN_PROGRESS_BYTES:
            self.set_timeout(self.seconds, renewable=True)
        return count


class PduStream:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._timer = connection, _DeadlineReader(connection)
        self._reader = io.BufferedReader(self._timer)
        self._left_in_pdu = 0

    def set_timeout(self, seconds: float, *, renewable: bool = True) -> None:
        """Give the caller this long from now. If `renewable`, each 64 KiB received restarts the time."""
        self._timer.set_timeout(seconds, renewable=renewable)

    def read_association_request(self) -> bytes:
        kind, size_bytes = _PDU_HEADER.unpack(header := self._read(_PDU_HEADER.size))
        if kind != Pdu.ASSOCIATE_RQ:
            raise CallerError("The caller did not send DICOM, or it uses TLS and dicom.tls is not set.")
        if size_bytes > MAX_PDU_BYTES:
            raise CallerError(f"The caller announced an association request of {size_bytes} bytes.")
        return header + self._read(size_bytes)

    def next_pdv(self) -> PdvHeader | None:
        """Return the next PDV's header, or None for a release request. Read the PDV's value next."""
        if not self._left_in_pdu and not self._next_data_pdu():
            return None
        length, context_id, control = _PDV_HEADER.unpack(self._read(_PDV_HEADER.size))
        if not 2 <= length <= self._left_in_pdu - 4:
            raise CallerError("The length of a PDV does not fit its PDU.")
        self._left_in_pdu -= 4 + length
        return PdvHeader(context_id, bool(control & _IS_COMMAND), bool(control & _IS_LAST), length - 2)

    def read_value(self, pdv: PdvHeader) -> Iterator[bytes]:
        for start in range(0, pdv.size_bytes, CHUNK_BYTES):
            yield self._read(min(CHUNK_BYTES, pdv.size_bytes - start))

    def send_command(self, context_id: int, command: bytes, max_pdu_bytes: int) -> None:
        step = max(2, ((max_pdu_bytes or MAX_PDU_BYTES) - _PDV_HEADER.size) & ~1)
        for start in range(0, len(command), step):
            part, is_last = command[start : start + step], start + step >= len(command)
            header = _PDV_HEADER.pack(2 + len(part), context_id, _IS_COMMAND | _IS_LAST * is_last)
            self.send_pdu(Pdu.DATA, header + part)

    def send_pdu(self, kind: Pdu, body: bytes = bytes(4)) -> None:
        self.send(_PDU_HEADER.pack(kind, len(body)) + body)

    def send(self, encoded: bytes) -> None:
        try:
            self._connection.settimeout(self._timer.seconds)
            self._connection.sendall(encoded)
        except OSError as error:
            raise DisconnectedError("The caller is not reading the responses.") from error

    def wait_for_close(self) -> None:
        """Let the caller close first: closing with unread bytes sends a reset, which can lose a PDU."""
        self.set_timeout(CLOSE_SECONDS, renewable=False)
        with suppress(CallerError):
            while True:
                self._read(io.DEFAULT_BUFFER_SIZE)

    def _next_data_pdu(self) -> bool:
        kind, self._left_in_pdu = _PDU_HEADER.unpack(self._read(_PDU_HEADER.size))
        if kind == Pdu.ABORT:
            raise DisconnectedError("The caller aborted the association.")
        if kind not in (Pdu.DATA, Pdu.RELEASE_RQ):
            raise CallerError(f"The caller sent an unexpected PDU of type {kind} during an association.")
        return bool(kind == Pdu.DATA)

    def _read(self, size_bytes: int) -> bytes:
        try:
            received = self._reader.read(size_bytes)
        except TimeoutError as error:
            raise CallerError(f"The caller was silent or too slow for {self._timer.seconds:g} s.") from error
        except OSError as error:
            raise DisconnectedError("The connection was lost.") from error
        if len(received) < size_bytes:
            raise DisconnectedError("The caller closed the connection.")
        return received


class CommandField(IntEnum):
    C_STORE, C_ECHO, N_EVENT_REPORT = 0x0001, 0x0030, 0x0100


@dataclass(frozen=True)
class DimseRequest:
    context_id: int
    command: int
    message_id: int
    sop_class_uid: str
    sop_instance_uid: str
    event_type: int | None
    data_set: Iterator[bytes]  # not yet read from the socket; exhaust it before the next request


def read_request(stream: PduStream) -> DimseRequest | None:
    """Return the next request, or None if the caller asks to release the association."""
    if (first := stream.next_pdv()) is None:
        return None
    fields = _decode_command(_fragments(stream, first.context_id, True, first))
    command, message_id, data_set_type = map(
        fields.binary, ("CommandField", "MessageID", "CommandDataSetType")
    )
    if command is None or command & _IS_RESPONSE or message_id is None or data_set_type is None:
        raise CallerError("The caller sent a command that is not a request.")
    return DimseRequest(
        first.context_id,
        command,
        message_id,
        fields.code("AffectedSOPClassUID"),
        fields.code("AffectedSOPInstanceUID"),
        fields.binary("EventTypeID"),
        iter(()) if data_set_type == _NO_DATA_SET else _fragments(stream, first.context_id, False),
    )


def join_up_to(max_bytes: int, chunks: Iterable[bytes]) -> bytes:
    whole = bytearray()
    for chunk in chunks:
        whole += chunk
        if len(whole) > max_bytes:
            raise CallerError(f"The caller sent a message of over {max_bytes} bytes.")
    return bytes(whole)


def encode_response(request: DimseRequest, status: int, comment: str = "") -> bytes:
    fields: dict[str, str | int | None] = {
        "AffectedSOPClassUID": request.sop_class_uid or None,
        "CommandField": request.command | _IS_RESPONSE,
        "MessageIDBeingRespondedTo": request.message_id,
        "CommandDataSetType": _NO_DATA_SET,
        "Status": status,
        "ErrorComment": comment[:64] or None,
        "AffectedSOPInstanceUID": request.sop_instance_uid or None,
        "EventTypeID": request.event_type,
    }
    body = b"".join(
        _encode_implicit(keyword, value) for keyword, value in fields.items() if value is not None
    )
    return struct.pack("<4xLL", 4, len(body)) + body


def encode_file_header(request: DimseRequest, transfer_syntax: str) -> bytes:
    """Return what precedes the data set in a Part 10 file. pydicom is too slow to write it for each image."""
    uids = {
        "MediaStorageSOPClassUID": request.sop_class_uid,
        "MediaStorageSOPInstanceUID": request.sop_instance_uid,
        "TransferSyntaxUID": transfer_syntax,
        "ImplementationClassUID": PYNETDICOM_IMPLEMENTATION_UID,
    }
    version = struct.pack("<HH2s2xL2B", 2, 1, b"OB", 2, 0, 1)
    body = version + b"".join(_encode_explicit_uid(keyword, uid) for keyword, uid in uids.items())
    return bytes(128) + b"DICM" + struct.pack("<HH2sHL", 2, 0, b"UL", 4, len(body)) + body


def _fragments(
    stream: PduStream, context_id: int, is_command: bool, first: PdvHeader | None = None
) -> Iterator[bytes]:
    pdv = first or stream.next_pdv()
    while pdv and (pdv.context_id, pdv.is_command) == (context_id, is_command):
        yield from stream.read_value(pdv)
        if pdv.is_last:
            return
        pdv = stream.next_pdv()
    raise CallerError("The caller sent the fragments of a message out of order.")


def _decode_command(chunks: Iterable[bytes]) -> Header:
    stream = io.BytesIO(join_up_to(MAX_COMMAND_BYTES, chunks))
    try:
        elements = data_element_generator(stream, is_implicit_VR=True, is_little_endian=True)
        return Header({int(element.tag): element for element in elements})
    except PARSING_ERRORS as error:
        raise CallerError("The caller sent an unreadable command.") from error


def _encode_implicit(keyword: str, value: str | int) -> bytes:
    encoded = struct.pack("<H", value) if isinstance(value, int) else _padded(keyword, value)
    return struct.pack("<2xHL", keyword_dict[keyword], len(encoded)) + encoded


def _encode_explicit_uid(keyword: str, uid: str) -> bytes:
    encoded = _padded(keyword, uid)
    return struct.pack("<HH2sH", 2, keyword_dict[keyword] & 0xFFFF, b"UI", len(encoded)) + encoded


def _padded(keyword: str, text: str) -> bytes:
    padding = b"\0" if dictionary_VR(keyword_dict[keyword]) == "UI" else b" "
    return text.encode("ascii", "replace") + padding * (len(text) % 2)
