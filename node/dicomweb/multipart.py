"""The media types of PS3.18 that both the client and the server name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from email.message import Message
from email.utils import collapse_rfc2231_value
from enum import Enum, auto

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

DICOM = "application/dicom"
DICOM_JSON = "application/dicom+json"


# MERGED: multipart/related bodies (RFC 2387), read and written as streams.


MULTIPART = "multipart/related"
MAX_HEADERS, MAX_HEADER_BYTES = 16, 4096  # of one part
MAX_FILLER_BYTES = 2**17  # read in a row with nothing of any part in them


class MultipartError(Exception):
    """A body is not multipart/related, or is cut short."""


class _Mark(Enum):
    PART_BEGINS = auto()
    PART_ENDS = auto()
    BODY_ENDS = auto()


@dataclass(frozen=True)
class MediaType:
    name: str  # in lower case, as the parameters' names are
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "MediaType":
        """Take parameters quoted or bare, as in `type=application/dicom`, which many senders write."""
        message = Message()
        message["Content-Type"] = text
        (name, _), *parameters = message.get_params() or [("", "")]
        return cls(name.lower(), {key.lower(): collapse_rfc2231_value(value) for key, value in parameters})


def read_parts(content_type: str, chunks: Iterable[bytes]) -> Iterator[Iterator[bytes]]:
    """Yield each part's content, as chunks that end only at its boundary, or raise `MultipartError`.

    What is left unread of a part is skipped when the next one is asked for.
    """
    events = _events(_boundary(content_type), chunks)
    for event in events:
        if event is _Mark.PART_BEGINS:
            yield _content(events)


def write_parts(boundary: str, parts: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Frame parts, each given as its media type and its chunks."""
    for media_type, chunks in parts:
        yield f"--{boundary}\r\nContent-Type: {media_type}\r\n\r\n".encode()
        yield from chunks
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()


def _boundary(content_type: str) -> str:
    media_type = MediaType.parse(content_type)
    boundary = media_type.parameters.get("boundary", "")
    if media_type.name != MULTIPART or not (boundary and boundary.isascii()):
        raise MultipartError(f"The Content-Type must be {MULTIPART}, with a boundary.")
    return boundary


def _content(events: Iterator[bytes | _Mark]) -> Iterator[bytes]:
    while isinstance(event := next(events), bytes):
        yield event


def _events(boundary: str, chunks: Iterable[bytes]) -> Iterator[bytes | _Mark]:
    found: list[bytes | _Mark] = []
    filler_bytes = 0
    try:
        parser = _parser(boundary, found)
        for chunk in chunks:
            parser.write(chunk)
            filler_bytes = 0 if found else filler_bytes + len(chunk)
            yield from found
            if _Mark.BODY_ENDS in found:
                return
            if filler_bytes > MAX_FILLER_BYTES:
                raise MultipartError("The body does not hold the boundary that its Content-Type names.")
            found.clear()
    except FormParserError:  # its message quotes the body
        yield from found  # a part is no less whole for what follows it
        raise MultipartError("A boundary or a part's headers are malformed, or too long.") from None
    raise MultipartError("The body ends before its closing boundary.")


def _parser(boundary: str, found: list[bytes | _Mark]) -> MultipartParser:
    return MultipartParser(
        boundary,
        {
            "on_headers_finished": lambda: found.append(_Mark.PART_BEGINS),
            "on_part_data": lambda data, start, end: found.append(data[start:end]),
            "on_part_end": lambda: found.append(_Mark.PART_ENDS),
            "on_end": lambda: found.append(_Mark.BODY_ENDS),
        },
        max_header_count=MAX_HEADERS,
        max_header_size=MAX_HEADER_BYTES,
    )
