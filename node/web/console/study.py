"""One study in the console: its page, its report images and its buttons."""

from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from PIL import Image, ImageDraw

from analyzers.dicom.part10 import PIXEL_TAGS, open_stored_file
from analyzers.output import counted
from analyzers.results import Status
from node.config import Config
from node.config.access import Role
from node.config.sections import viewer_link
from node.ledger import admin_actions, reports
from node.ledger.admin_actions import Action
from node.ledger.database import Transaction
from node.ledger.reports import ResultReport, StudyReport, describe_use
from node.ledger.tables import StudyRow
from node.ledger.worklist import worklist_entries
from node.lifecycle import ResultState, StudyState
from node.web.console.pages import ConsoleDep, ConsoleRequest, FormDep, redirect, study_or_404
from node.web.console.previews import UPLOAD_WARNING, perform_choice, preview
from node.web.dependencies import STUDY, PathUidsDep
from node.web.roles import require, requires
from sr_templates.pages.theme import BRIGHT, TextStyle
from sr_templates.types import RejectionReason


class Button(NamedTuple):
    label: str
    question: str | None = None  # asked first, if the action can put something new in a PACS
    consequence: str = ""
    look: str = ""  # "primary" only for a button that moves a waiting study on
    role: Role = Role.OPERATE


BUTTONS = {
    Action.RELEASE: Button(
        "Release",
        "Release this study’s results?",
        "They go into the patient’s record at once. You can retract them, but someone may read them first.",
        "primary",
    ),
    Action.RELEASE_RESEARCH: Button(
        "Release research scores",
        "Release this study’s research scores?",
        "Their models are not validated at this site. They go into the patient’s record, marked as research.",
    ),
    Action.RESEND: Button("Resend", look="primary"),
    Action.CHOOSE: Button(
        "Choose patient",
        "Whose are this study’s images?",
        "Check in the PACS first. Your choice changes the images on the node, and not those in the PACS.",
        "primary",
        Role.ADMIN,
    ),
    Action.SEND: Button(
        "Send",
        "Send this study’s results?",
        "They go into the patient’s record at the peer that you choose, with any research scores that the "
        "config allows. You can retract them, but someone may read them first.",
    ),
    Action.CANCEL: Button(
        "Cancel delivery", "Cancel this study’s delivery?", "“Send” can still send its valid results later."
    ),
    Action.ANALYSE: Button(
        "Analyse", "Analyse this study?", "The results are sent at once, unless they are held.", "primary"
    ),
    Action.RERUN: Button(
        "Rerun",
        "Make a new version of this study’s results?",
        "The study is analysed again, with the current models and settings. The new version says that it "
        "replaces the old one, and may go straight into the patient’s record.",
    ),
    Action.RETRACT: Button(
        "Retract",
        "Retract this study’s results?",
        "Each destination that received results gets a rejection note and a withdrawal page. Unsent results "
        "are cancelled. This cannot be undone, but a rerun makes new results.",
        "danger",
    ),
}
REJECTION_LABELS = {
    RejectionReason.SAFETY: "Patient safety",
    RejectionReason.QUALITY: "Quality",
    RejectionReason.WORKLIST: "Wrong worklist entry",
}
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
    if result.is_confirmed:
        return None
    if result.is_comparison:
        return DoNotUse("Unconfirmed", "A study that it compares has changed, or its patient is in doubt.")
    if study.is_rerun:
        return DoNotUse("Unconfirmed", "An administrator asked for a new version, which is not ready yet.")
    return DoNotUse("Unconfirmed", "The study has changed, and no analysis has confirmed this result.")


@router.get(STUDY)
@requires(Role.READ)
def show_study(console: ConsoleDep, uids: PathUidsDep) -> Response:
    config = console.site.config
    assert config.web
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        console.audit_reading(study.uid)
        report = reports.report(ledger, study)
        shown = [(each, do_not_use(each, report)) for each in report.results if not each.is_superseded]
        usable = [result for result, warning in shown if not warning]
        current = [result for result in report.results if result.state is ResultState.CURRENT]
        return console.page(
            "study",
            report=report,
            entry=worklist_entries(ledger, [study])[0],
            valid=[result for result in usable if result.status is Status.DONE],
            not_done=[result for result in usable if result.status is not Status.DONE],
            invalid=[(result, why) for result, why in shown[::-1] if why and result.status is Status.DONE],
            series=[(series, describe_use(series, report, config)) for series in report.series],
            used_series={source["uid"] for result in current for source in result.inputs.values()},
            actions={
                a: b for a, b in _available_buttons(ledger, study, config).items() if console.may(b.role)
            },
            viewer=viewer_link(config.web.viewer_url, study.uid, study.accession_number),
            message=console.session.pop("message", study.uid),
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


class FlashMessage(NamedTuple):
    text: str
    is_done: bool


def _available_buttons(ledger: Transaction, study: StudyRow, config: Config) -> dict[Action, Button]:
    return {action: BUTTONS[action] for action in admin_actions.available_actions(ledger, study, config)}


@router.get(STUDY + "/{name}")
@requires(Role.OPERATE)
def confirm(console: ConsoleDep, uids: PathUidsDep, name: str) -> Response:
    action = _parse_action(console, name)
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        if (
            action not in _available_buttons(ledger, study, console.site.config)
            or not BUTTONS[action].question
        ):
            return redirect(f"/studies/{study.uid}")
        shown = preview(ledger, study, action, console.site.config)
        for uid in {study.uid, *(str(copy.series.copied_to) for copy in shown.copies)}:
            console.audit_reading(uid)
        return console.page(
            "confirm",
            action=action,
            button=BUTTONS[action],
            report=shown.report,
            entry=worklist_entries(ledger, [study])[0],
            preview=shown,
            upload_warning=UPLOAD_WARNING,
            rejections=REJECTION_LABELS if action is Action.RETRACT else {},
        )


@router.post(STUDY + "/{name}")
@requires(Role.OPERATE)
def perform_action(console: ConsoleDep, uids: PathUidsDep, name: str, form: FormDep) -> Response:
    action, rejection = _parse_action(console, name), form.get("reason", RejectionReason.SAFETY)
    if rejection not in REJECTION_LABELS:
        raise HTTPException(400, "The reason for the retraction is not one of the choices.")
    with console.site.ledger.write() as ledger:
        study = study_or_404(ledger, uids.study)
        shown, choice = preview(ledger, study, action, console.site.config), form.get("choice", "")
        is_unchanged = not BUTTONS[action].question or form.get("seen") == shown.digest
        if not is_unchanged or action not in _available_buttons(ledger, study, console.site.config):
            message = FlashMessage(
                "Nothing was done: the study changed after the page loaded.", is_done=False
            )
        elif shown.choices and choice not in shown.choices:
            message = FlashMessage("Nothing was done: none of the choices was selected.", is_done=False)
        else:
            text = _perform(action, console, ledger, study, RejectionReason(rejection), choice)
            message = FlashMessage(text, is_done=True)
    console.session.put("message", str(uids.study), note=message)
    return redirect(f"/studies/{uids.study}")


def _parse_action(console: ConsoleRequest, name: str) -> Action:
    if name not in BUTTONS:
        raise HTTPException(404)
    require(console.request, BUTTONS[Action(name)].role)
    return Action(name)


def _perform(
    action: Action,
    console: ConsoleRequest,
    ledger: Transaction,
    study: StudyRow,
    why: RejectionReason,
    choice: str,
) -> str:
    user = console.session.user
    match action:
        case Action.RELEASE:
            return f"Released {counted(admin_actions.release(ledger, study, user), 'object')}."
        case Action.RELEASE_RESEARCH:
            count = admin_actions.release_research(ledger, study, user, console.site.config)
            return f"Released {counted(count, 'object')} of research scores."
        case Action.RESEND:
            count = admin_actions.resend(ledger, study, user)
            return f"{counted(count, 'unsent object')} will be tried again."
        case Action.CHOOSE | Action.SEND | Action.CANCEL:
            return perform_choice(ledger, study, user, action, choice, console.site.config)
        case Action.ANALYSE | Action.RERUN:
            admin_actions.reanalyse(ledger, study, user, rerun=action is Action.RERUN)
            return "The study will be analysed again."
        case Action.RETRACT:
            retraction = admin_actions.retract(ledger, study, user, why)
            assert retraction
            return retraction.summary
