"""Upload from a browser: one file or ZIP archive in each request, streamed to intake."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial

from anyio import from_thread, to_thread
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.paths import MAX_UNPACKED_BYTES, Archive, ArchiveError
from analyzers.input_checks import printable
from node.config.access import Role
from node.config.values import MB
from node.errors import RefusedError
from node.intake.receiving import Intake, Origin
from node.ledger import images
from node.storage import new_name
from node.web.console.formatting import person
from node.web.console.pages import ConsoleDep, ConsoleRequest
from node.web.roles import requires

log = logging.getLogger(__name__)

Outcome = dict[str, str]  # of one file: its study's `url`, `patient` and `about`, or else a `refusal`

router = APIRouter()


@router.get("/upload")
@requires(Role.OPERATE)
def show_upload(console: ConsoleDep) -> Response:
    config = console.site.config
    largest_bytes = {"file": config.limits.object_mb * MB, "archive": MAX_UNPACKED_BYTES}
    return console.page("upload", config=config, largest_bytes=largest_bytes)


@router.post("/upload")
@requires(Role.OPERATE)
async def upload(request: Request, console: ConsoleDep, send_images: bool = False) -> Response:
    """Answer with a list of outcomes. Those of an archive's files name their `member`."""

    def store() -> list[Outcome]:
        if request.headers.get("content-type") == "application/zip":
            return _store_archive(console, _chunks(request), send_images)
        return [_store(console, _chunks(request), send_images)]

    return JSONResponse(await to_thread.run_sync(store, limiter=request.app.state.uploads))


def _store_archive(console: ConsoleRequest, chunks: Iterable[bytes], send_images: bool) -> list[Outcome]:
    """Unpack in the data directory, where the node removes what a crash has left."""
    data, folder, outcomes = console.site.data, new_name("images"), []
    name = f"{folder}/upload.zip"
    archive = Archive(data.root / name, "The archive", unpack_in=data.root / folder)
    with data.tentative(folder, lambda _: False), closing(archive):
        try:
            with data.create(name) as copy:
                for chunk in chunks:
                    console.request.app.state.intake.check_room(0, len(chunk))
                    if copy.tell() + len(chunk) > MAX_UNPACKED_BYTES:
                        raise ArchiveError(
                            f"The archive is past the limit of {MAX_UNPACKED_BYTES >> 30} GiB."
                        )
                    copy.write(chunk)
            files = archive.unpack()
        except (ArchiveError, RefusedError) as refusal:
            return [{"refusal": str(refusal)}]
        for file in files:
            with file.open("rb") as content:
                outcome = _store(console, iter(partial(content.read, MB), b""), send_images)
            outcomes.append(outcome | {"member": printable(file.member)})
    return outcomes or [{"refusal": "The archive has no files."}]


def _store(console: ConsoleRequest, chunks: Iterable[bytes], send_images: bool) -> Outcome:
    intake: Intake = console.request.app.state.intake
    try:
        stored = intake.receive(chunks, console.session.user, origin=Origin.UPLOAD)
    except RefusedError as refusal:
        log.warning("Refused an object from %s. %s", console.session.user, refusal)
        return {"refusal": _refusal_message(refusal)}
    with console.site.ledger.write() if send_images else console.site.ledger.read() as ledger:
        study = ledger.find_study(stored.study_uid)
        if study is None or not images.copies(ledger, stored.sop_instance_uid):
            return {"refusal": "The node does not store its own results, rejection notes or rejected images."}
        if send_images and not study.sends_images:
            study.sends_images = True
            ledger.note(
                study, "Asked for the uploaded images to be sent with the results.", console.session.user
            )
        about = " · ".join(filter(None, [stored.patient.id, study.description, study.accession_number]))
    return {"url": f"/studies/{stored.study_uid}", "patient": person(stored.patient.name), "about": about}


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
