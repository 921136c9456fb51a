"""A study's buttons, and “Resume”: which are shown, their confirmations, and the message after each."""

import threading
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from node.assignments import digest_of
from node.config import Config
from node.config.access import Role
from node.ledger import admin_actions, reports
from node.ledger.admin_actions import Action
from node.ledger.database import Transaction
from node.ledger.reports import StudyReport
from node.ledger.tables import StudyRow
from node.ledger.worklist import worklist_entries
from node.web.auth import SIGNED_OUT
from node.web.console.pages import ConsoleDep, ConsoleRequest, FormDep, redirect, study_or_404
from node.web.console.previews import UPLOAD_WARNING, perform_choice, preview, resume_consequences
from node.web.dependencies import STUDY, PathUidsDep
from node.web.roles import require, requires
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
_ONE_AT_A_TIME = threading.Lock()  # so that the second half of a double click finds the first's message

router = APIRouter()


class Message(NamedTuple):
    """What a button did. It is in the past tense, so that it stays true as the study moves on."""

    text: str
    is_done: bool
    at: datetime
    action_count: int  # of the study's admin actions at the time. A later action makes the message obsolete


def available_buttons(console: ConsoleRequest, ledger: Transaction, study: StudyRow) -> dict[Action, Button]:
    actions = admin_actions.available_actions(ledger, study, console.site.config)
    return {action: BUTTONS[action] for action in actions if console.may(BUTTONS[action].role)}


def current_message(console: ConsoleRequest, report: StudyReport, key: str) -> Message | None:
    message: Message | None = console.session.get("message", report.uid, key)
    return message if message and message.action_count == len(report.admin_actions) else None


def _show(console: ConsoleRequest, study_uid: str, key: str, message: Message) -> Response:
    """The URL names the message, so that only this tab shows it, and no refresh uses it up."""
    console.session.put("message", study_uid, key, note=message)
    return redirect(f"/studies/{study_uid}?message={key}")


def _refusal(ledger: Transaction, report: StudyReport, why: str) -> Message:
    return Message(f"Nothing was done: {why}.", False, ledger.now, len(report.admin_actions))


@router.get(STUDY + "/{name}")
@requires(Role.OPERATE)
def confirm(console: ConsoleDep, uids: PathUidsDep, name: str) -> Response:
    action = _parse_action(console, name)
    with console.site.ledger.read() as ledger:
        study, why = study_or_404(ledger, uids.study), None
        if SIGNED_OUT in console.request.query_params:
            why = f"you were no longer signed in when you pressed “{BUTTONS[action].label}”"
        elif action not in available_buttons(console, ledger, study):
            why = f"“{BUTTONS[action].label}” no longer applies to this study"
        if why:
            return _show(console, study.uid, action, _refusal(ledger, reports.report(ledger, study), why))
        if not BUTTONS[action].question:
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
    action, config = _parse_action(console, name), console.site.config
    if form.get("reason", RejectionReason.SAFETY) not in REJECTION_LABELS:
        raise HTTPException(400, "The reason for the retraction is not one of the choices.")
    key = digest_of([action, form])[:12]
    with _ONE_AT_A_TIME:
        with console.site.ledger.write() as ledger:
            study = study_or_404(ledger, uids.study)
            shown = preview(ledger, study, action, config)
            is_unchanged = not BUTTONS[action].question or form.get("seen") == shown.digest
            if not is_unchanged or action not in available_buttons(console, ledger, study):
                refusal = _refusal(ledger, shown.report, "the study changed after the page loaded")
                message = current_message(console, shown.report, key) or refusal
            elif shown.choices and form.get("choice") not in shown.choices:
                message = _refusal(ledger, shown.report, "none of the choices was selected")
            else:
                _perform(action, ledger, study, console.session.user, form, config)
                done = reports.report(ledger, study).admin_actions
                message = Message(done[-1], True, ledger.now, len(done))
        return _show(console, str(uids.study), key, message)


def _parse_action(console: ConsoleRequest, name: str) -> Action:
    if name not in BUTTONS:
        raise HTTPException(404)
    require(console.request, BUTTONS[Action(name)].role)
    return Action(name)


def _perform(
    action: Action, ledger: Transaction, study: StudyRow, user: str, form: Mapping[str, str], config: Config
) -> None:
    match action:
        case Action.RELEASE:
            admin_actions.release(ledger, study, user)
        case Action.RELEASE_RESEARCH:
            admin_actions.release_research(ledger, study, user, config)
        case Action.RESEND:
            admin_actions.resend(ledger, study, user)
        case Action.CHOOSE | Action.SEND | Action.CANCEL:
            perform_choice(ledger, study, user, action, form["choice"], config)
        case Action.ANALYSE | Action.RERUN:
            admin_actions.reanalyse(ledger, study, user, rerun=action is Action.RERUN)
        case Action.RETRACT:
            rejection = RejectionReason(form.get("reason", RejectionReason.SAFETY))
            admin_actions.retract(ledger, study, user, rejection)


@router.get("/resume")
@requires(Role.ADMIN)
def confirm_resume(console: ConsoleDep) -> Response:
    """A node that was restored from a backup starts with delivery paused."""
    if not console.site.data.pause_marker.exists():
        return redirect("/")
    with console.site.ledger.read() as ledger:
        was_signed_out = SIGNED_OUT in console.request.query_params
        return console.page("resume", consequences=resume_consequences(ledger), was_signed_out=was_signed_out)


@router.post("/resume")
@requires(Role.ADMIN)
def resume(console: ConsoleDep) -> Response:
    with console.site.ledger.write() as ledger:
        admin_actions.resume_delivery(ledger, console.site.data, console.session.user)
    return redirect("/")
