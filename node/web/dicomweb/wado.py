"""WADO-RS (PS3.18 10.4): objects, metadata, frames and bulk data, streamed from the disk."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydicom.uid import ExplicitVRLittleEndian
from sqlalchemy import exists, select

from analyzers.dicom.part10 import CHUNK_BYTES, PIXEL_TAGS
from analyzers.dicom.stored_files import StoredFile, open_stored_file, to_little_endian
from analyzers.output import counted
from node.config.access import Role
from node.dicomweb.multipart import DICOM, DICOM_JSON, MULTIPART, write_parts
from node.ledger import search
from node.ledger.database import Transaction
from node.ledger.search import StoredObject
from node.ledger.tables import AuditRow
from node.web.dependencies import (
    AUDIT_SECONDS,
    INSTANCE,
    SERIES,
    STUDY,
    PathUidsDep,
    SiteDep,
    UserDep,
    url_of,
)
from node.web.dicomweb import dicom_json, encodings
from node.web.dicomweb.accept import AcceptDep, Representation, choose_media_type, choose_representation
from node.web.dicomweb.decompression import find_lossless_pixels
from node.web.dicomweb.encodings import UNCOMPRESSED, StoredFrames, locate_frames
from node.web.roles import requires

Part = tuple[Representation, Iterator[bytes]]

router = APIRouter()


def _find_objects(site: SiteDep, user: UserDep, target: PathUidsDep) -> dict[Path, StoredObject]:
    """Look up the requested files, and record the read in the audit trail before any is opened."""
    assert target.study
    read = (user, target.study, f"Series {target.series}" if target.series else "The whole study")
    with site.ledger.read() as ledger:
        found = search.stored_objects(ledger, site.config, target.study, target.series, target.instance)
        is_audited = _is_audited(ledger, *read)
    if not found:
        raise HTTPException(404, "No such study, series or instance is stored, or it may not be shown now.")
    if not is_audited:
        with site.ledger.write() as ledger:
            if not _is_audited(ledger, *read):  # a parallel request may have recorded it meanwhile
                ledger.audit(user, "read", *read[1:])
    return {site.data.root / each.path: each for each in found}


RequestedObjects = Annotated[dict[Path, StoredObject], Depends(_find_objects)]


@router.get(STUDY)
@router.get(SERIES)
@router.get(INSTANCE)
@requires(Role.READ)
def retrieve_objects(found: RequestedObjects, target: PathUidsDep, accept: AcceptDep) -> Response:
    is_single = bool(target.instance)
    chosen = {path: choose_representation(accept, _offers(path), is_single=is_single) for path in found}
    parts = ((offer, _read_object(path, offer)) for path, (offer, _) in chosen.items())
    return _send(DICOM, parts, all(is_multipart for _, is_multipart in chosen.values()))


@router.get(STUDY + "/metadata")
@router.get(SERIES + "/metadata")
@router.get(INSTANCE + "/metadata")
@requires(Role.READ)
def retrieve_metadata(request: Request, found: RequestedObjects, study: str, accept: AcceptDep) -> Response:
    def json_array() -> Iterator[bytes]:
        for number, (path, each) in enumerate(found.items()):
            url = url_of(request, study, each.series_uid, each.sop_instance_uid)
            with open_stored_file(path) as stored:
                attributes = dicom_json.from_file(stored, url)
                attributes |= dicom_json.from_values({"AvailableTransferSyntaxUID": stored.syntax})
            yield (b"," if number else b"[") + dicom_json.dumps(attributes)
        yield b"]"

    return _stream(choose_media_type(accept, [DICOM_JSON]), json_array())


@router.get(INSTANCE + "/frames/{numbers}")
@requires(Role.READ)
def retrieve_frames(found: RequestedObjects, numbers: str, accept: AcceptDep) -> Response:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", numbers):
        raise HTTPException(400, "Frames are numbered from 1, with commas between them.")
    (path,), indices = found, [int(number) - 1 for number in numbers.split(",")]
    frames = locate_frames(path)
    if frames is None or max(indices) >= frames.count:
        count = counted(frames.count, "frame") if frames else "no frames"
        raise HTTPException(404, f"The object has {count}.")
    return _send_frames(path, frames, indices, accept)


@router.get(INSTANCE + "/bulk/{location:path}")
@requires(Role.READ)
def retrieve_bulk_data(found: RequestedObjects, location: str, accept: AcceptDep) -> Response:
    """`location` is a tag, preceded by TAG/ITEM/ for each sequence that contains it."""
    (path,) = found
    is_pixels = location in (f"{tag:08X}" for tag in PIXEL_TAGS)
    frames = locate_frames(path) if is_pixels else None
    offer, is_multipart = choose_representation(
        accept, frames.offers if frames else [UNCOMPRESSED], is_single=True
    )
    if frames and offer != UNCOMPRESSED:
        return _send_frames(path, frames, range(frames.count), accept)
    return _send(offer.media_type, [(offer, _read_bulk_data(path, location))], is_multipart)


def _is_audited(ledger: Transaction, user: str, study_uid: str, detail: str) -> bool:
    same = select(AuditRow).filter_by(study_uid=study_uid, actor=user, action="read", detail=detail)
    return bool(ledger.scalar(select(exists(same.where(AuditRow.at > ledger.after(-AUDIT_SECONDS))))))


def _offers(path: Path) -> list[Representation]:
    with open_stored_file(path) as stored:
        syntax = stored.syntax
    if syntax == ExplicitVRLittleEndian or not (
        syntax in encodings.CONVERTED_SYNTAXES or find_lossless_pixels(path)
    ):
        return [Representation(DICOM, syntax)]
    # Explicit VR Little Endian is the default (PS3.18 8.7.3.4).
    return [Representation(DICOM, syntax, is_implied=False), Representation(DICOM, ExplicitVRLittleEndian)]


def _read_object(path: Path, offer: Representation) -> Iterator[bytes]:
    with open_stored_file(path) as stored:
        if offer.syntax == stored.syntax:
            stored.file.seek(0)
            yield from iter(lambda: stored.file.read(CHUNK_BYTES), b"")
        else:
            yield from encodings.as_explicit_little_endian(stored, find_lossless_pixels(path))


def _send_frames(path: Path, frames: StoredFrames, indices: Sequence[int], accept: AcceptDep) -> Response:
    def frame(index: int) -> Iterator[bytes]:
        with open_stored_file(path) as stored:
            yield from frames.read(stored, index, offer)

    offer, is_multipart = choose_representation(accept, frames.offers, is_single=len(indices) == 1)
    return _send(offer.media_type, ((offer, frame(index)) for index in indices), is_multipart)


def _read_bulk_data(path: Path, location: str) -> Iterator[bytes]:
    with open_stored_file(path) as stored:
        bulk = {f"{tag:08X}": bulk for tag, bulk in stored.bulk.items()}.get(location)
        if bulk and bulk.length:
            yield from stored.read(bulk, 0, bulk.length)
        elif location == f"{PIXEL_TAGS[0]:08X}" and (lossless := find_lossless_pixels(path)):
            yield from lossless.read_all(stored)
        else:
            yield _read_header_value(stored, location)


def _read_header_value(stored: StoredFile, location: str) -> bytes:
    found: Any = stored.dataset
    with suppress(LookupError, ValueError, TypeError, AttributeError, OverflowError):
        for depth, step in enumerate(location.split("/")):
            found = found[int(step, 10 if depth % 2 else 16)]
        if isinstance(found.value, bytes):
            return to_little_endian(found.value, stored.swap_bytes(found.VR))
    raise HTTPException(404, "The object has no bulk data at this URI.")


def _send(media_type: str, parts: Iterable[Part], is_multipart: bool) -> Response:
    if not is_multipart:
        ((offer, chunks),) = parts
        return _stream(str(offer), chunks)
    boundary = token_hex(16)
    body = write_parts(boundary, ((str(offer), chunks) for offer, chunks in parts))
    return _stream(f'{MULTIPART}; type="{media_type}"; boundary={boundary}', body)


def _stream(media_type: str, chunks: Iterator[bytes]) -> Response:
    """Read two blocks first, so that an early error gets an HTTP status. A later one aborts the response."""
    blocks = _in_blocks(chunks)
    first, second = next(blocks), next(blocks, None)
    if second is None:
        return Response(first, media_type=media_type)
    return StreamingResponse(chain([first, second], blocks), media_type=media_type)


def _in_blocks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Join small chunks, since the server switches threads for each block that it sends."""
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) >= CHUNK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
