"""Which of the forms that the node can give a request accepts (PS3.18 8.7)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated
from urllib.request import parse_http_list

from fastapi import Depends, Request
from pydicom.uid import ExplicitVRLittleEndian

from node.dicomweb.multipart import MULTIPART, MediaType

OCTET_STREAM = "application/octet-stream"
MAX_RANGES = 64


class NotAcceptableError(Exception):
    """Nothing that the node can give is among what was asked for."""


@dataclass(frozen=True)
class Representation:
    media_type: str
    syntax: str
    is_implied: bool = True  # may be given where no transfer syntax is named

    def __str__(self) -> str:
        syntax = re.sub("[^0-9.]", "", self.syntax)  # a sender wrote it, and it goes into a header
        return f"{self.media_type}; transfer-syntax={syntax}"


@dataclass(frozen=True)
class MediaRange:
    """One media range of an Accept header."""

    media_type: str  # of the parts, where multipart
    syntax: str | None
    is_multipart: bool

    def covers(self, media_type: str) -> bool:
        wanted = self.media_type.replace("/x-", "/")  # as earlier editions named JPEG-LS and RLE
        return wanted in (media_type, "*/*", f"{media_type.partition('/')[0]}/*")

    def takes(self, form: Representation) -> bool:
        is_allowed = self.syntax in ("*", form.syntax) if self.syntax else form.is_implied
        return is_allowed and self.covers(form.media_type)


def parse_accept(header: str) -> list[MediaRange]:
    """Return what a header asks for, the most wanted first."""
    ranges = [MediaType.parse(text) for text in parse_http_list(header.strip() or "*/*")[:MAX_RANGES]]
    return [_wish(each) for each in sorted(ranges, key=_quality, reverse=True) if _quality(each)]


def choose_representation(
    wishes: Sequence[MediaRange], forms: Sequence[Representation], *, is_single: bool
) -> tuple[Representation, bool]:
    """Return a form, and whether to send it as multipart. Give the stored form first."""
    for wish in wishes:
        taken = [form for form in forms if wish.takes(form) and (wish.is_multipart or is_single)]
        default = [form for form in taken if not wish.syntax and form.syntax == ExplicitVRLittleEndian]
        if taken:
            return (default or taken)[0], wish.is_multipart
    offers = " or ".join(f'{MULTIPART}; type="{f.media_type}"; {str(f).partition("; ")[2]}' for f in forms)
    raise NotAcceptableError(f"The node neither compresses nor decompresses. Accept {offers}.")


def choose_media_type(wishes: Sequence[MediaRange], media_types: Sequence[str]) -> str:
    """Choose among types such as application/dicom+json, for which older clients ask as application/json."""
    for wish in wishes:
        for media_type in media_types:
            if wish.covers(media_type) or wish.covers(media_type.replace("dicom+", "")):
                return media_type
    raise NotAcceptableError(f"Accept {' or '.join(media_types)}.")


def _quality(media_range: MediaType) -> float:
    text = media_range.parameters.get("q", "1")
    return float(text) if re.fullmatch(r"[01](\.[0-9]*)?|\.[0-9]+", text) else 1.0


def _wish(media_range: MediaType) -> MediaRange:
    syntax = media_range.parameters.get("transfer-syntax")
    if media_range.name in (MULTIPART, "multipart/*", "*/*"):
        return MediaRange(media_range.parameters.get("type", "*/*").lower(), syntax, is_multipart=True)
    return MediaRange(media_range.name, syntax, is_multipart=False)


async def _wishes(request: Request) -> list[MediaRange]:
    """A link cannot set a header, so the standard lets the query stand in for it."""
    return parse_accept(",".join(request.query_params.getlist("accept") or request.headers.getlist("accept")))


AcceptDep = Annotated[list[MediaRange], Depends(_wishes)]
