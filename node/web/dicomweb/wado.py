"""WADO-RS (PS3.18 10.4): objects, metadata, frames and bulk data, streamed from the disk."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydicom.uid import ExplicitVRLittleEndian
from sqlalchemy import exists, select

from analyzers.dicom.part10 import CHUNK_BYTES, PIXEL_TAGS, Part10File, open_stored_file, to_little_endian
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, write_parts
from node.ledger import search
from node.ledger.database import Transaction
from node.ledger.search import StoredObject
from node.ledger.tables import AuditRow
from node.web.dependencies import INSTANCE, SERIES, STUDY, PathUidsDep, SiteDep, UserDep, url_of
from node.web.dicomweb import dicom_json
from node.web.dicomweb.accept import (
    AcceptDep,
    MediaRange,
    Representation,
    choose_media_type,
    choose_representation,
)
from node.web.dicomweb.encodings import (
    CONVERTED_SYNTAXES,
    UNCOMPRESSED,
    StoredFrames,
    as_explicit_little_endian,
    locate_frames,
)
from node.wording import counted

AUDIT_SECONDS = 600  # one row stands for a user's reads of a series over this time

router = APIRouter()


def _find(site: SiteDep, user: UserDep, target: PathUidsDep) -> dict[Path, StoredObject]:
    """Nothing is read before the audit trail holds it."""
    assert target.study
    read = (user, target.study, f"Series {target.series}" if target.series else "The whole study")
    with site.ledger.read() as ledger:
        found = search.stored_objects(ledger, site.config, target.study, target.series, target.instance)
        is_audited = _is_audited(ledger, *read)
    if not found:
        raise HTTPException(404, "The node does not hold that, or may not show it now.")
    if not is_audited:
        with site.ledger.write() as ledger:
            if not _is_audited(ledger, *read):  # a viewer asks for many frames at once
                ledger.audit(user, "read", *read[1:])
    return {site.data.root / each.path: each for each in found}


Found = Annotated[dict[Path, StoredObject], Depends(_find)]


@router.get(STUDY)
@router.get(SERIES)
@router.get(INSTANCE)
def retrieve_objects(found: Found, target: PathUidsDep, wishes: AcceptDep) -> Response:
    chosen = {
        path: choose_representation(wishes, _forms(path), is_single=bool(target.instance)) for path in found
    }
    parts = ((form, _object(path, form)) for path, (form, _) in chosen.items())
    if all(is_multipart for _, is_multipart in chosen.values()):
        return _multipart(DICOM, parts)
    return _single(parts)


@router.get(STUDY + "/metadata")
@router.get(SERIES + "/metadata")
@router.get(INSTANCE + "/metadata")
def retrieve_metadata(request: Request, found: Found, study: str, wishes: AcceptDep) -> Response:
    def described() -> Iterator[bytes]:
        for number, (path, each) in enumerate(found.items()):
            url = url_of(request, study, each.series_uid, each.sop_instance_uid)
            with open_stored_file(path) as stored:
                attributes = dicom_json.from_file(stored, url)
                attributes |= dicom_json.from_values({"AvailableTransferSyntaxUID": stored.syntax})
            yield (b"," if number else b"[") + dicom_json.dumps(attributes)
        yield b"]"

    return _streamed(choose_media_type(wishes, [DICOM_JSON]), described())


@router.get(INSTANCE + "/frames/{numbers}")
def retrieve_frames(found: Found, numbers: str, wishes: AcceptDep) -> Response:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", numbers):
        raise HTTPException(400, "Frames are numbered from 1, with commas between them.")
    (path,), indices = found, [int(number) - 1 for number in numbers.split(",")]
    frames = locate_frames(path)
    if frames is None or max(indices) >= frames.count:
        held = counted(frames.count, "frame") if frames else "no frames"
        raise HTTPException(404, f"The object has {held}.")
    return _frames(path, frames, indices, wishes)


@router.get(INSTANCE + "/bulk/{place:path}")
def retrieve_bulk_data(found: Found, place: str, wishes: AcceptDep) -> Response:
    """`place` is a tag, after the tag and item number of each sequence that holds it."""
    (path,) = found
    is_pixels = place in (f"{tag:08X}" for tag in PIXEL_TAGS)
    if is_pixels and (frames := locate_frames(path)) and frames.forms != [UNCOMPRESSED]:
        return _frames(path, frames, range(frames.count), wishes)
    form, is_multipart = choose_representation(wishes, [UNCOMPRESSED], is_single=True)
    parts = [(form, _bulk_data(path, place))]
    return _multipart(form.media_type, parts) if is_multipart else _single(parts)


def _is_audited(ledger: Transaction, user: str, study_uid: str, detail: str) -> bool:
    same = select(AuditRow).filter_by(study_uid=study_uid, actor=user, action="read", detail=detail)
    return bool(ledger.scalar(select(exists(same.where(AuditRow.at > ledger.after(-AUDIT_SECONDS))))))


def _forms(path: Path) -> list[Representation]:
    with open_stored_file(path) as stored:
        converted = (
            [Representation(DICOM, ExplicitVRLittleEndian)] if stored.syntax in CONVERTED_SYNTAXES else []
        )
        return [Representation(DICOM, stored.syntax), *converted]


def _object(path: Path, form: Representation) -> Iterator[bytes]:
    with open_stored_file(path) as stored:
        if form.syntax == stored.syntax:
            stored.file.seek(0)
            yield from iter(lambda: stored.file.read(CHUNK_BYTES), b"")
        else:
            yield from as_explicit_little_endian(stored)


def _frames(
    path: Path, frames: StoredFrames, indices: Sequence[int], wishes: Sequence[MediaRange]
) -> Response:
    def frame(index: int) -> Iterator[bytes]:
        with open_stored_file(path) as stored:
            yield from frames.read(stored, index)

    form, is_multipart = choose_representation(wishes, frames.forms, is_single=len(indices) == 1)
    parts = ((form, frame(index)) for index in indices)
    return _multipart(form.media_type, parts) if is_multipart else _single(parts)


def _bulk_data(path: Path, place: str) -> Iterator[bytes]:
    with open_stored_file(path) as stored:
        bulk = {f"{tag:08X}": bulk for tag, bulk in stored.bulk.items()}.get(place)
        yield from stored.read(bulk, 0, bulk.length) if bulk and bulk.length else [_in_header(stored, place)]


def _in_header(stored: Part10File, place: str) -> bytes:
    found: Any = stored.dataset
    try:
        for depth, step in enumerate(place.split("/")):
            found = found[int(step, 10 if depth % 2 else 16)]
        if isinstance(found.value, bytes):
            return to_little_endian(found.value, stored.swap_bytes(found.VR))
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
        pass
    raise HTTPException(404, "The object has no bulk data there.")


def _multipart(media_type: str, parts: Iterable[tuple[Representation, Iterator[bytes]]]) -> Response:
    boundary = token_hex(16)
    body = write_parts(boundary, ((str(form), chunks) for form, chunks in parts))
    return _streamed(f'{MULTIPART}; type="{media_type}"; boundary={boundary}', body)


def _single(parts: Iterable[tuple[Representation, Iterator[bytes]]]) -> Response:
    ((form, chunks),) = parts
    return _streamed(str(form), chunks)


def _streamed(media_type: str, chunks: Iterator[bytes]) -> Response:
    """An error near the start gets its own status. A later one breaks the answer off, unfinished."""
    blocks = _in_blocks(chunks)
    first, second = next(blocks), next(blocks, None)
    if second is None:
        return Response(first, media_type=media_type)
    return StreamingResponse(chain([first, second], blocks), media_type=media_type)


def _in_blocks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Each block costs a change of thread."""
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) >= CHUNK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
