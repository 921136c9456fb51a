"""A study's buttons. What cannot be called back from a PACS is confirmed first, on a page of its own."""

import hashlib
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from PIL import Image, ImageDraw

from analyzers.dicom.part10 import PIXEL_TAGS, open_stored_file
from analyzers.results import Status
from node.config import Config
from node.config.sections import viewer_link
from node.ledger import admin_actions, reports
from node.ledger.admin_actions import Action
from node.ledger.database import Transaction
from node.ledger.reports import ResultReport, StudyReport, describe_use
from node.ledger.tables import StudyRow
from node.ledger.worklist import worklist_entries
from node.lifecycle import ResultState, StudyState
from node.web.console.pages import Fields, TheVisit, Visit, go_to, study_named
from node.web.dependencies import STUDY, PathUidsDep
from node.wording import counted
from sr_templates.pages.canvas import BRIGHT, TextStyle
from sr_templates.types import RejectionReason

_UNLESS_HELD = "Unless the config holds them, its results go straight to their destinations."


class Button(NamedTuple):
    label: str
    question: str | None = None  # None if it needs no confirming
    consequence: str = ""


BUTTONS = {
    Action.RELEASE: Button(
        "Release",
        "Release this study’s results?",
        "They go into the patient’s record at once. They can be retracted later, but not unseen.",
    ),
    Action.RELEASE_RESEARCH: Button(
        "Release research scores",
        "Release this study’s research scores?",
        "Their models are not validated at this site. They go into the patient’s record, marked as research.",
    ),
    Action.RESEND: Button("Resend"),
    Action.ANALYSE: Button("Analyse", "Analyse this study?", _UNLESS_HELD),
    Action.RERUN: Button(
        "Rerun",
        "Make a new version of this study’s results?",
        "The study is analysed again, with the models now in service. The new version says that it "
        "replaces the old one, and may go straight into the patient’s record.",
    ),
    Action.RETRACT: Button(
        "Retract",
        "Retract this study’s results?",
        "Every destination that has any of them is sent a rejection note and a withdrawal page, and nothing "
        "else of them is sent. This cannot be undone: only a rerun makes results again.",
    ),
}
REJECTIONS = {
    RejectionReason.SAFETY: "Patient safety",
    RejectionReason.QUALITY: "Quality",
    RejectionReason.WORKLIST: "Wrong worklist entry",
}

router = APIRouter()


class Message(NamedTuple):
    text: str
    is_done: bool


def offered(ledger: Transaction, study: StudyRow, config: Config) -> dict[Action, Button]:
    return {action: BUTTONS[action] for action in admin_actions.available_actions(ledger, study, config)}


@router.get(STUDY + "/{name}")
def confirm(visit: TheVisit, target: PathUidsDep, name: str) -> Response:
    action = _action(name)
    with visit.site.ledger.read() as ledger:
        study = study_named(ledger, target.study)
        if action not in offered(ledger, study, visit.site.config) or not BUTTONS[action].question:
            return go_to(f"/studies/{study.uid}")
        report = reports.report(ledger, study)
        visit.audit_reading(study.uid)
        return visit.page(
            "confirm",
            action=action,
            button=BUTTONS[action],
            report=report,
            entry=worklist_entries(ledger, [study])[0],
            seen=_digest_of(ledger, study),
            rejections=REJECTIONS if action is Action.RETRACT else {},
        )


@router.post(STUDY + "/{name}")
def act(visit: TheVisit, target: PathUidsDep, name: str, fields: Fields) -> Response:
    action, rejection = _action(name), fields.get("reason", RejectionReason.SAFETY)
    if rejection not in REJECTIONS:
        raise HTTPException(400, "That is no reason for a retraction.")
    with visit.site.ledger.write() as ledger:
        study = study_named(ledger, target.study)
        is_as_seen = not BUTTONS[action].question or fields.get("seen") == _digest_of(ledger, study)
        if is_as_seen and action in offered(ledger, study, visit.site.config):
            message = Message(
                _carry_out(action, visit, ledger, study, RejectionReason(rejection)), is_done=True
            )
        else:
            message = Message("Nothing was done: the study has changed since you looked.", is_done=False)
    visit.session.keep("message", str(target.study), note=message)
    return go_to(f"/studies/{target.study}")


def _action(name: str) -> Action:
    if name not in BUTTONS:
        raise HTTPException(404)
    return Action(name)


def _digest_of(ledger: Transaction, study: StudyRow) -> str:
    """A confirmation is for the images and results that were there when it was asked for."""
    made = [(result.analyzer, result.version) for result in reports.report(ledger, study).results]
    return hashlib.sha256(repr((study.revision, made)).encode()).hexdigest()[:16]


def _carry_out(
    action: Action, visit: Visit, ledger: Transaction, study: StudyRow, why: RejectionReason
) -> str:
    user = visit.session.user
    match action:
        case Action.RELEASE:
            return f"Released {counted(admin_actions.release(ledger, study, user), 'object')}."
        case Action.RELEASE_RESEARCH:
            count = admin_actions.release_research(ledger, study, user, visit.site.config)
            return f"Released {counted(count, 'object')} of research scores."
        case Action.RESEND:
            count = admin_actions.resend(ledger, study, user)
            return f"{counted(count, 'unsent object')} will be tried again."
        case Action.ANALYSE | Action.RERUN:
            admin_actions.reanalyse(ledger, study, user, rerun=action is Action.RERUN)
            return "The study will be analysed again."
        case Action.RETRACT:
            retraction = admin_actions.retract(ledger, study, user, why)
            assert retraction
            return retraction.summary


# MERGED: One study's page.


_WHY_NOT = {
    ResultState.FLAGGED: "It is no longer true of the study.",
    ResultState.REPLACED: "A later version replaces it.",
    ResultState.WITHDRAWN: "It was withdrawn.",
    ResultState.RETRACTED: "An administrator retracted it.",
    ResultState.CANCELLED: "It was overtaken before it left the node.",
    ResultState.WITHHELD: "No objects were made of it.",
}


class Mark(NamedTuple):
    """Why a result must not be used."""

    word: str
    why: str


def mark_of(result: ResultReport, study: StudyReport) -> Mark | None:
    if result.standing is not ResultState.CURRENT:
        return Mark(result.standing.capitalize(), result.note or _WHY_NOT[result.standing])
    if not result.is_confirmed or study.state is StudyState.BLOCKED:
        return Mark("Unconfirmed", "The study has changed since, and no analysis has confirmed this result.")
    return None


@router.get(STUDY)
def show_study(visit: TheVisit, target: PathUidsDep) -> Response:
    config = visit.site.config
    assert config.web
    with visit.site.ledger.read() as ledger:
        study = study_named(ledger, target.study)
        visit.audit_reading(study.uid)
        report = reports.report(ledger, study)
        marked = [(result, mark_of(result, report)) for result in report.results if not result.is_superseded]
        done = [(result, mark) for result, mark in marked if result.status is Status.DONE]
        return visit.page(
            "study",
            report=report,
            entry=worklist_entries(ledger, [study])[0],
            standing=[result for result, mark in done if not mark],
            unfinished=[result for result, mark in marked if result.status is not Status.DONE and not mark],
            past=[(result, mark) for result, mark in reversed(done) if mark],
            series=[(series, describe_use(series, report, config)) for series in report.series],
            actions=offered(ledger, study, config),
            viewer=viewer_link(config.web.viewer_url, study.uid, study.accession_number),
            message=visit.session.take("message", study.uid),
        )


# MERGED: Report pages and Grad-CAM, as the PACS gets them. One that no longer stands says so in its pixels.


_BAND, _BAND_HEIGHT = (176, 32, 36), 96
_STAMP = TextStyle(48, BRIGHT, "Semibold")


@router.get(STUDY + "/pages/{instance}")
def show_picture(visit: TheVisit, target: PathUidsDep) -> Response:
    with visit.site.ledger.read() as ledger:
        report = reports.report(ledger, study_named(ledger, target.study))
    pages = {page.uid: (page, result) for result in report.results for page in result.pages}
    if target.instance not in pages:
        raise HTTPException(404, "The study has no such page, or retention has freed it.")
    page, result = pages[target.instance]
    visit.audit_reading(report.uid)
    picture, file = _read(visit.site.data.root / page.path), BytesIO()
    if mark := mark_of(result, report):
        picture = _stamped(picture, f"{mark.word}: do not use this result")
    picture.save(file, "PNG", compress_level=2)
    return Response(file.getvalue(), media_type="image/png")


def _read(path: Path) -> Image.Image:
    with open_stored_file(path) as stored:
        pixels = stored.bulk[PIXEL_TAGS[0]]
        content = b"".join(stored.read(pixels, 0, pixels.length or 0))
        return Image.frombytes("RGB", (stored.dataset.Columns, stored.dataset.Rows), content)


def _stamped(picture: Image.Image, text: str) -> Image.Image:
    sheet = Image.new("RGB", (picture.width, picture.height + _BAND_HEIGHT), _BAND)
    sheet.paste(picture.convert("L"), (0, _BAND_HEIGHT))
    centre = (sheet.width / 2, _BAND_HEIGHT / 2)
    ImageDraw.Draw(sheet).text(centre, text, _STAMP.colour, _STAMP.font(text), anchor="mm")
    return sheet
