"""Upload from a browser: one file in each request, streamed to intake."""

import logging
from collections.abc import Iterator

from anyio import from_thread, to_thread
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from analyzers.dicom.part10 import UnreadableFileError
from node.config.access import Role
from node.config.values import MB
from node.errors import NoSpaceError, RefusedError
from node.intake.receiving import Intake, Origin
from node.ledger import images
from node.web.console.formatting import person
from node.web.console.pages import ConsoleDep, ConsoleRequest
from node.web.roles import requires

log = logging.getLogger(__name__)

router = APIRouter()


@router.get("/upload")
@requires(Role.OPERATE)
def show_upload(console: ConsoleDep) -> Response:
    config = console.site.config
    return console.page("upload", config=config, largest_bytes=config.limits.object_mb * MB)


@router.post("/upload")
@requires(Role.OPERATE)
async def upload(request: Request, console: ConsoleDep) -> Response:
    return await to_thread.run_sync(_store, console, limiter=request.app.state.uploads)


def _store(console: ConsoleRequest) -> Response:
    intake: Intake = console.request.app.state.intake
    try:
        stored = intake.receive(_chunks(console.request), console.session.user, origin=Origin.UPLOAD)
    except RefusedError as refusal:
        log.warning("Refused an object from %s. %s", console.session.user, refusal)
        status = 507 if isinstance(refusal, NoSpaceError) else 422
        return JSONResponse({"refusal": _refusal_message(refusal)}, status)
    with console.site.ledger.read() as ledger:
        study = ledger.find_study(stored.study_uid)
        if study is None or not images.copies(ledger, stored.sop_instance_uid):
            return JSONResponse(
                {"refusal": "The node does not store its own results, rejection notes or rejected images."}
            )
        about = [stored.patient.id, study.description, study.accession_number]
    named = {"patient": person(stored.patient.name), "about": " · ".join(filter(None, about))}
    return JSONResponse({"url": f"/studies/{stored.study_uid}", **named})


def _refusal_message(refusal: RefusedError) -> str:
    """A dropped folder often has files that are not DICOM. A parser's error would not help with those."""
    is_not_dicom = isinstance(refusal.__cause__, UnreadableFileError)
    return "The file is not DICOM, or is unreadable." if is_not_dicom else str(refusal)


def _chunks(request: Request) -> Iterator[bytes]:
    """Read the body from a worker thread. An interrupted upload raises, so no partial file is stored."""
    chunks = request.stream()

    async def next_chunk() -> bytes:
        return await anext(chunks, b"")

    return iter(lambda: from_thread.run(next_chunk), b"")
