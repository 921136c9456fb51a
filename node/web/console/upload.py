"""Upload from a browser: one file a request, streamed to intake."""

import logging
from collections.abc import Iterator

from anyio import from_thread, to_thread
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from analyzers.dicom.part10 import UnreadableFileError
from node.config.values import MB
from node.errors import NoSpaceError, RefusedError
from node.intake.receiving import Intake
from node.ledger import images
from node.web.console.formatting import person
from node.web.console.pages import TheVisit, Visit

log = logging.getLogger(__name__)

router = APIRouter()


@router.get("/upload")
def show_upload(visit: TheVisit) -> Response:
    config = visit.site.config
    return visit.page("upload", config=config, largest_bytes=config.limits.object_mb * MB)


@router.post("/upload")
async def upload(request: Request, visit: TheVisit) -> Response:
    return await to_thread.run_sync(_store, visit, limiter=request.app.state.uploads)


def _store(visit: Visit) -> Response:
    intake: Intake = visit.request.app.state.intake
    try:
        stored = intake.receive(_chunks(visit.request), visit.session.user)
    except RefusedError as refusal:
        log.warning("Refused an object from %s. %s", visit.session.user, refusal)
        status = 507 if isinstance(refusal, NoSpaceError) else 422
        return JSONResponse({"refusal": _explained(refusal)}, status)
    with visit.site.ledger.read() as ledger:
        study = ledger.find_study(stored.study_uid)
        if study is None or not images.copies(ledger, stored.sop_instance_uid):
            return JSONResponse(
                {"refusal": "It is a result or a rejection note, which the node never keeps."}
            )
        about = [stored.patient.id, study.description, study.accession_number]
    named = {"patient": person(stored.patient.name), "about": " · ".join(filter(None, about))}
    return JSONResponse({"url": f"/studies/{stored.study_uid}", **named})


def _explained(refusal: RefusedError) -> str:
    """Unlike a PACS, a person sends whatever else lies in the folder."""
    is_stray = isinstance(refusal.__cause__, UnreadableFileError)
    return "It is not a DICOM image, or is unreadable." if is_stray else str(refusal)


def _chunks(request: Request) -> Iterator[bytes]:
    """A body that is cut short raises, so that no part of a file is stored."""
    chunks = request.stream()

    async def next_chunk() -> bytes:
        return await anext(chunks, b"")

    return iter(lambda: from_thread.run(next_chunk), b"")
