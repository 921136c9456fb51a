"""One study in the console: its page and its report images."""

from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from PIL import Image, ImageDraw

from analyzers.dicom.part10 import PIXEL_TAGS
from analyzers.dicom.stored_files import open_stored_file
from analyzers.results import Status
from node.config.access import Role
from node.config.sections import viewer_link
from node.ledger import reports
from node.ledger.database import Transaction
from node.ledger.reports import ResultReport, StudyReport, describe_use
from node.ledger.tables import StudyRow
from node.ledger.worklist import worklist_entries
from node.lifecycle import ResultState, StudyState
from node.web.console.actions import available_buttons, current_message
from node.web.console.pages import ConsoleDep, ConsoleRequest, study_or_404
from node.web.dependencies import STUDY, PathUidsDep
from node.web.roles import requires
from sr_templates.pages.theme import BRIGHT, TextStyle

_WHY_INVALID = {
    ResultState.FLAGGED: "It is no longer valid.",
    ResultState.REPLACED: "A later version replaces it.",
    ResultState.WITHDRAWN: "The node withdrew it.",
    ResultState.RETRACTED: "An administrator retracted it.",
    ResultState.CANCELLED: "It was cancelled before it was sent.",
    ResultState.WITHHELD: "No DICOM objects were made for it.",
}
_BANNER_COLOUR, _BANNER_HEIGHT = (176, 32, 36), 96
_BANNER_TEXT = TextStyle(48, BRIGHT, "Semibold")

router = APIRouter()


class DoNotUse(NamedTuple):
    """Why a result must not be used."""

    label: str
    reason: str


def do_not_use(result: ResultReport, study: StudyReport) -> DoNotUse | None:
    if result.state is not ResultState.CURRENT:
        return DoNotUse(result.state.capitalize(), result.note or _WHY_INVALID[result.state])
    if study.state is StudyState.BLOCKED:
        return DoNotUse("Unconfirmed", "The study’s patient is in doubt.")
    if result.is_valid:
        return None
    if result.is_comparison:
        return DoNotUse("Unconfirmed", "A study that it compares has changed, or its patient is in doubt.")
    if study.is_rerun:
        return DoNotUse("Unconfirmed", "An administrator asked for a new version, which is not ready yet.")
    return DoNotUse("Unconfirmed", "The study has changed, and no analysis has confirmed this result.")


def heading_context(
    console: ConsoleRequest, ledger: Transaction, study: StudyRow, report: StudyReport
) -> dict[str, object]:
    """Return what the top of a study's page shows: its patient, state and buttons."""
    assert console.site.config.web
    return {
        "report": report,
        "entry": worklist_entries(ledger, [study])[0],
        "actions": available_buttons(console, ledger, study),
        "viewer": viewer_link(console.site.config.web.viewer_url, study.uid, study.accession_number),
        "message": current_message(console, report, console.request.query_params.get("message", "")),
    }


@router.get(STUDY)
@requires(Role.READ)
def show_study(console: ConsoleDep, uids: PathUidsDep) -> Response:
    config = console.site.config
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        console.audit_reading(study.uid)
        report = reports.report(ledger, study)
        shown = [(each, do_not_use(each, report)) for each in report.results if not each.is_superseded]
        usable = [result for result, warning in shown if not warning]
        current = [result for result in report.results if result.state is ResultState.CURRENT]
        return console.page(
            "study",
            **heading_context(console, ledger, study, report),
            valid=[result for result in usable if result.status is Status.DONE],
            not_done=[result for result in usable if result.status is not Status.DONE],
            invalid=[(result, why) for result, why in shown[::-1] if why and result.status is Status.DONE],
            series=[(series, describe_use(series, report, config)) for series in report.series],
            used_series={source["uid"] for result in current for source in result.inputs.values()},
        )


@router.get(STUDY + "/pages/{instance}")
@requires(Role.READ)
def show_report_page(console: ConsoleDep, uids: PathUidsDep) -> Response:
    """Return a secondary capture as PNG. If its result is invalid, it is grey under a red banner."""
    with console.site.ledger.read() as ledger:
        report = reports.report(ledger, study_or_404(ledger, uids.study))
    pages = {page.uid: (page, result) for result in report.results for page in result.pages}
    if uids.instance not in pages:
        raise HTTPException(404, "The study has no such page, or retention has freed it.")
    page, result = pages[uids.instance]
    console.audit_reading(report.uid)
    image, file = _read_capture(console.site.data.root / page.path), BytesIO()
    if warning := do_not_use(result, report):
        image = _with_banner(image, f"{warning.label}: do not use this result")
    image.save(file, "PNG", compress_level=2)
    return Response(file.getvalue(), media_type="image/png")


def _read_capture(path: Path) -> Image.Image:
    with open_stored_file(path) as stored:
        pixels = stored.bulk[PIXEL_TAGS[0]]
        content = b"".join(stored.read(pixels, 0, pixels.length or 0))
        return Image.frombytes("RGB", (stored.dataset.Columns, stored.dataset.Rows), content)


def _with_banner(image: Image.Image, text: str) -> Image.Image:
    sheet = Image.new("RGB", (image.width, image.height + _BANNER_HEIGHT), _BANNER_COLOUR)
    sheet.paste(image.convert("L"), (0, _BANNER_HEIGHT))
    centre = (sheet.width / 2, _BANNER_HEIGHT / 2)
    ImageDraw.Draw(sheet).text(centre, text, _BANNER_TEXT.colour, _BANNER_TEXT.font(text), anchor="mm")
    return sheet
