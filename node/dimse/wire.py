"""A caller's connection, as the PDUs of PS3.8 section 9.3. Memory and time are bounded whatever it sends.

pynetdicom encodes and decodes the PDUs that open an association. Its own two threads would poll for each
image and copy it several times, which costs as much as all the rest of intake, so P-DATA is read here.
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
from io import BytesIO
from typing import Any

from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from analyzers.dicom.headers import PARSING_ERRORS, Header

MAX_PDU_BYTES = 2**20
CHUNK_BYTES = 2**18
LEAST_PROGRESS_BYTES = 2**16  # that renew a caller's time, so that a trickle does not
LINGER_SECONDS = 1.0

_PDU_HEADER = struct.Struct(">BxL")  # type and length
_PDV_HEADER = struct.Struct(">LBB")  # length, presentation context and message control header
_IS_COMMAND, _IS_LAST = 1, 2


class Pdu(IntEnum):
    ASSOCIATE_RQ, ASSOCIATE_RJ, DATA, RELEASE_RQ, RELEASE_RP, ABORT = 1, 3, 4, 5, 6, 7


class DroppedError(Exception):
    """The caller hung up, stalled or broke the protocol. It is no OSError, which would blame the disk."""


class HungUpError(DroppedError):
    """The caller closed the connection, or aborted the association."""


@dataclass(frozen=True)
class Fragment:
    context_id: int
    is_command: bool
    is_last: bool
    size_bytes: int


class _Timed(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.allow(0, renewable=False)

    def allow(self, seconds: float, *, renewable: bool) -> None:
        self._seconds, self._renewable = seconds, renewable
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
        if self._renewable and self._progress_bytes >= LEAST_PROGRESS_BYTES:
            self.allow(self._seconds, renewable=True)
        return count


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._timed = connection, _Timed(connection)
        self._reader = io.BufferedReader(self._timed)
        self._left_in_pdu = 0
        self._seconds = 0.0

    def allow(self, seconds: float, *, renewable: bool = True) -> None:
        """Give the caller this long from now. If `renewable`, it starts again with each 64 KiB that come."""
        self._seconds = seconds
        self._timed.allow(seconds, renewable=renewable)

    def read_request(self) -> bytes:
        kind, size_bytes = _PDU_HEADER.unpack(header := self._read(_PDU_HEADER.size))
        if kind != Pdu.ASSOCIATE_RQ:
            raise DroppedError("It does not speak DICOM, or it speaks TLS where dicom.tls is not set.")
        if size_bytes > MAX_PDU_BYTES:
            raise DroppedError(f"It announced a request of {size_bytes} bytes.")
        return header + self._read(size_bytes)

    def next_fragment(self) -> Fragment | None:
        """Return the header of a PDV, whose value must be read next, or None if a release is asked for."""
        if not self._left_in_pdu and not self._next_data_pdu():
            return None
        length, context_id, control = _PDV_HEADER.unpack(self._read(_PDV_HEADER.size))
        if not 2 <= length <= self._left_in_pdu - 4:
            raise DroppedError("A PDV does not fit its PDU.")
        self._left_in_pdu -= 4 + length
        return Fragment(context_id, bool(control & _IS_COMMAND), bool(control & _IS_LAST), length - 2)

    def value(self, fragment: Fragment) -> Iterator[bytes]:
        for start in range(0, fragment.size_bytes, CHUNK_BYTES):
            yield self._read(min(CHUNK_BYTES, fragment.size_bytes - start))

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
            self._connection.settimeout(self._seconds)
            self._connection.sendall(encoded)
        except OSError as error:
            raise HungUpError("It does not read its answers.") from error

    def linger(self) -> None:
        """Let the caller close first: a close over unread bytes is a reset, which may lose our last PDU."""
        self.allow(LINGER_SECONDS, renewable=False)
        with suppress(DroppedError):
            while True:
                self._read(io.DEFAULT_BUFFER_SIZE)

    def _next_data_pdu(self) -> bool:
        kind, self._left_in_pdu = _PDU_HEADER.unpack(self._read(_PDU_HEADER.size))
        if kind == Pdu.ABORT:
            raise HungUpError("It aborted the association.")
        if kind not in (Pdu.DATA, Pdu.RELEASE_RQ):
            raise DroppedError(f"It sent a PDU of type {kind} within an association.")
        return bool(kind == Pdu.DATA)

    def _read(self, size_bytes: int) -> bytes:
        try:
            received = self._reader.read(size_bytes)
        except TimeoutError as error:
            raise DroppedError(f"It was silent, or too slow, for {self._seconds:g} s.") from error
        except OSError as error:
            raise HungUpError("Its connection broke.") from error
        if len(received) < size_bytes:
            raise HungUpError("It hung up.")
        return received


# MERGED: DIMSE requests as they come off the wire, and their responses: PS3.7 section 9.3 and annex E.


MAX_COMMAND_BYTES = 2**14
NO_DATA_SET = 0x0101
_IS_RESPONSE = 0x8000


class Command(IntEnum):
    C_STORE, C_ECHO, N_EVENT_REPORT = 0x0001, 0x0030, 0x0100


@dataclass(frozen=True)
class Request:
    context_id: int
    command: int
    message_id: int
    sop_class_uid: str
    sop_instance_uid: str
    event_type: int | None
    data_set: Iterator[bytes]  # still on the wire: it must be read to its end before the next request


def read_request(wire: Wire) -> Request | None:
    """Return None if the caller asks for a release."""
    if (first := wire.next_fragment()) is None:
        return None
    fields = _decoded(at_most(MAX_COMMAND_BYTES, _values(wire, first.context_id, True, first)))
    command, message_id, data_set_type = map(
        fields.binary, ("CommandField", "MessageID", "CommandDataSetType")
    )
    if command is None or command & _IS_RESPONSE or message_id is None or data_set_type is None:
        raise DroppedError("It sent a command that is no request.")
    return Request(
        first.context_id,
        command,
        message_id,
        fields.code("AffectedSOPClassUID"),
        fields.code("AffectedSOPInstanceUID"),
        fields.binary("EventTypeID"),
        iter(()) if data_set_type == NO_DATA_SET else _values(wire, first.context_id, False),
    )


def at_most(max_bytes: int, chunks: Iterable[bytes]) -> bytes:
    whole = bytearray()
    for chunk in chunks:
        whole += chunk
        if len(whole) > max_bytes:
            raise DroppedError(f"It sent a message of over {max_bytes} bytes.")
    return bytes(whole)


def response(request: Request, status: int, comment: str = "") -> bytes:
    fields: dict[str, str | int | None] = {
        "AffectedSOPClassUID": request.sop_class_uid or None,
        "CommandField": request.command | _IS_RESPONSE,
        "MessageIDBeingRespondedTo": request.message_id,
        "CommandDataSetType": NO_DATA_SET,
        "Status": status,
        "ErrorComment": comment[:64] or None,
        "AffectedSOPInstanceUID": request.sop_instance_uid or None,
        "EventTypeID": request.event_type,
    }
    body = b"".join(_implicit(keyword, value) for keyword, value in fields.items() if value is not None)
    return struct.pack("<4xLL", 4, len(body)) + body


def file_header(request: Request, transfer_syntax: str) -> bytes:
    """Return what precedes the data set in a Part 10 file. pydicom is too slow to write it for each image."""
    uids = {
        "MediaStorageSOPClassUID": request.sop_class_uid,
        "MediaStorageSOPInstanceUID": request.sop_instance_uid,
        "TransferSyntaxUID": transfer_syntax,
        "ImplementationClassUID": PYNETDICOM_IMPLEMENTATION_UID,
    }
    version = struct.pack("<HH2s2xL2B", 2, 1, b"OB", 2, 0, 1)
    body = version + b"".join(_explicit_uid(keyword, uid) for keyword, uid in uids.items())
    return bytes(128) + b"DICM" + struct.pack("<HH2sHL", 2, 0, b"UL", 4, len(body)) + body


def _values(wire: Wire, context_id: int, is_command: bool, first: Fragment | None = None) -> Iterator[bytes]:
    fragment = first or wire.next_fragment()
    while fragment and (fragment.context_id, fragment.is_command) == (context_id, is_command):
        yield from wire.value(fragment)
        if fragment.is_last:
            return
        fragment = wire.next_fragment()
    raise DroppedError("It sent the fragments of a message out of order.")


def _decoded(command_set: bytes) -> Header:
    try:
        elements = data_element_generator(BytesIO(command_set), is_implicit_VR=True, is_little_endian=True)
        return Header({int(element.tag): element for element in elements})
    except PARSING_ERRORS as error:
        raise DroppedError("It sent an unreadable command.") from error


def _implicit(keyword: str, value: str | int) -> bytes:
    encoded = struct.pack("<H", value) if isinstance(value, int) else _padded(keyword, value)
    return struct.pack("<2xHL", keyword_dict[keyword], len(encoded)) + encoded


def _explicit_uid(keyword: str, uid: str) -> bytes:
    encoded = _padded(keyword, uid)
    return struct.pack("<HH2sH", 2, keyword_dict[keyword] & 0xFFFF, b"UI", len(encoded)) + encoded


def _padded(keyword: str, text: str) -> bytes:
    padding = b"\0" if dictionary_VR(keyword_dict[keyword]) == "UI" else b" "
    return text.encode("ascii", "replace") + padding * (len(text) % 2)
