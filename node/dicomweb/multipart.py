"""DICOMweb's media types, and multipart/related bodies (RFC 2387) read and written as streams."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from email.message import Message
from email.utils import collapse_rfc2231_value
from enum import Enum, auto

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

DICOM = "application/dicom"
DICOM_JSON = "application/dicom+json"
MULTIPART = "multipart/related"
MAX_HEADERS, MAX_HEADER_BYTES = 16, 4096  # of one part
MAX_SKIPPED_BYTES = 2**17  # consecutive bytes that belong to no part


class MultipartError(Exception):
    """A body is not multipart/related, or is truncated."""


class _Event(Enum):
    PART_BEGINS = auto()
    PART_ENDS = auto()
    BODY_ENDS = auto()


@dataclass(frozen=True)
class MediaType:
    name: str  # lower case, like the names of the parameters
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "MediaType":
        """Accept unquoted parameters too, since many senders write `type=application/dicom`."""
        message = Message()
        message["Content-Type"] = text
        (name, _), *parameters = message.get_params() or [("", "")]
        return cls(name.lower(), {key.lower(): collapse_rfc2231_value(value) for key, value in parameters})


def read_parts(content_type: str, chunks: Iterable[bytes]) -> Iterator[Iterator[bytes]]:
    """Yield an iterator over each part's content, or raise `MultipartError`.

    An iterator ends normally only if its part is complete. Its unread rest is skipped at the next part.
    """
    events = _events(_boundary(content_type), chunks)
    for event in events:
        if event is _Event.PART_BEGINS:
            yield _content(events)


def write_parts(boundary: str, parts: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Yield a multipart body for (media type, chunks) pairs."""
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


def _content(events: Iterator[bytes | _Event]) -> Iterator[bytes]:
    while isinstance(event := next(events), bytes):
        yield event


def _events(boundary: str, chunks: Iterable[bytes]) -> Iterator[bytes | _Event]:
    found: list[bytes | _Event] = []
    skipped_bytes = 0
    try:
        parser = _parser(boundary, found)
        for chunk in chunks:
            parser.write(chunk)
            skipped_bytes = 0 if found else skipped_bytes + len(chunk)
            yield from found
            if _Event.BODY_ENDS in found:
                return
            if skipped_bytes > MAX_SKIPPED_BYTES:
                raise MultipartError("The body does not contain the boundary that its Content-Type names.")
            found.clear()
    except FormParserError:  # its message quotes the body
        yield from found  # the parts before the error are still complete
        raise MultipartError("A boundary or a part's headers are malformed, or too long.") from None
    raise MultipartError("The body ends before its closing boundary.")


def _parser(boundary: str, found: list[bytes | _Event]) -> MultipartParser:
    return MultipartParser(
        boundary,
        {
            "on_headers_finished": lambda: found.append(_Event.PART_BEGINS),
            "on_part_data": lambda data, start, end: found.append(data[start:end]),
            "on_part_end": lambda: found.append(_Event.PART_ENDS),
            "on_end": lambda: found.append(_Event.BODY_ENDS),
        },
        max_header_count=MAX_HEADERS,
        max_header_size=MAX_HEADER_BYTES,
    )
