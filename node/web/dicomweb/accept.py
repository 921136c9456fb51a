"""Content negotiation (PS3.18 8.7): choose a media type and transfer syntax from the Accept header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated
from urllib.request import parse_http_list

from fastapi import Depends, Request

from node.dicomweb.multipart import MULTIPART, MediaType

OCTET_STREAM = "application/octet-stream"
MAX_RANGES = 64


class NotAcceptableError(Exception):
    """The request accepts nothing that the node can send."""


@dataclass(frozen=True)
class Representation:
    media_type: str
    syntax: str
    is_implied: bool = True  # may be sent when the request names no transfer syntax

    @property
    def syntax_parameter(self) -> str:
        return f"transfer-syntax={re.sub('[^0-9.]', '', self.syntax)}"  # a sender's text, used in a header

    def __str__(self) -> str:
        return f"{self.media_type}; {self.syntax_parameter}"


@dataclass(frozen=True)
class MediaRange:
    """One media range of an Accept header."""

    media_type: str  # for multipart, the type of the parts
    syntax: str | None
    is_multipart: bool

    def covers(self, media_type: str) -> bool:
        wanted = self.media_type.replace("/x-", "/")  # earlier editions used x- for JPEG-LS and RLE
        return wanted in (media_type, "*/*", f"{media_type.partition('/')[0]}/*")

    def accepts(self, offer: Representation) -> bool:
        is_allowed = self.syntax in ("*", offer.syntax) if self.syntax else offer.is_implied
        return is_allowed and self.covers(offer.media_type)


def parse_accept(header: str) -> list[MediaRange]:
    """Return the header's media ranges, the most preferred first."""
    ranges = [MediaType.parse(text) for text in parse_http_list(header.strip() or "*/*")[:MAX_RANGES]]
    return [_media_range(each) for each in sorted(ranges, key=_quality, reverse=True) if _quality(each)]


def choose_representation(
    accept: Sequence[MediaRange], offered: Sequence[Representation], *, is_single: bool
) -> tuple[Representation, bool]:
    """Return a representation and whether to send it as multipart. The first acceptable offer wins."""
    for media_range in accept:
        acceptable = list(filter(media_range.accepts, offered))
        if acceptable and (media_range.is_multipart or is_single):
            return acceptable[0], media_range.is_multipart
    offers = " or ".join(f'{MULTIPART}; type="{f.media_type}"; {f.syntax_parameter}' for f in offered)
    raise NotAcceptableError(f"The node cannot convert the object to that form. Accept {offers}.")


def choose_media_type(accept: Sequence[MediaRange], media_types: Sequence[str]) -> str:
    """Choose a JSON or XML type. Older clients ask for application/dicom+json as application/json."""
    for media_range in accept:
        for media_type in media_types:
            if media_range.covers(media_type) or media_range.covers(media_type.replace("dicom+", "")):
                return media_type
    raise NotAcceptableError(f"Accept {' or '.join(media_types)}.")


def _quality(parsed: MediaType) -> float:
    text = parsed.parameters.get("q", "1")
    return float(text) if re.fullmatch(r"[01](\.[0-9]*)?|\.[0-9]+", text) else 1.0


def _media_range(parsed: MediaType) -> MediaRange:
    syntax = parsed.parameters.get("transfer-syntax")
    if parsed.name in (MULTIPART, "multipart/*", "*/*"):
        return MediaRange(parsed.parameters.get("type", "*/*").lower(), syntax, is_multipart=True)
    return MediaRange(parsed.name, syntax, is_multipart=False)


async def _accepted(request: Request) -> list[MediaRange]:
    """A link cannot set a header, so the standard also allows an `accept` query parameter."""
    return parse_accept(",".join(request.query_params.getlist("accept") or request.headers.getlist("accept")))


AcceptDep = Annotated[list[MediaRange], Depends(_accepted)]
