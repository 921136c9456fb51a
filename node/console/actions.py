"""A study's buttons. What cannot be called back from a PACS is confirmed first, on a page of its own."""

import hashlib
from typing import NamedTuple

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from node.config import Config
from node.console.pages import go_to
from node.console.visits import Fields, TheVisit, Visit, study_named
from node.ledger import interventions, reports
from node.ledger.database import Transaction
from node.ledger.interventions import Action
from node.ledger.listing import as_listed
from node.ledger.tables import StudyRow
from node.web.dependencies import STUDY, PathUidsDep
from node.wording.counts import counted
from sr_templates.notice import Rejection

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
    Rejection.SAFETY: "Patient safety",
    Rejection.QUALITY: "Quality",
    Rejection.WORKLIST: "Wrong worklist entry",
}

router = APIRouter()


class Message(NamedTuple):
    text: str
    is_done: bool


def offered(ledger: Transaction, study: StudyRow, config: Config) -> dict[Action, Button]:
    return {action: BUTTONS[action] for action in interventions.possible(ledger, study, config)}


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
            entry=as_listed(ledger, [study])[0],
            seen=_digest_of(ledger, study),
            rejections=REJECTIONS if action is Action.RETRACT else {},
        )


@router.post(STUDY + "/{name}")
def act(visit: TheVisit, target: PathUidsDep, name: str, fields: Fields) -> Response:
    action, rejection = _action(name), fields.get("reason", Rejection.SAFETY)
    if rejection not in REJECTIONS:
        raise HTTPException(400, "That is no reason for a retraction.")
    with visit.site.ledger.write() as ledger:
        study = study_named(ledger, target.study)
        is_as_seen = not BUTTONS[action].question or fields.get("seen") == _digest_of(ledger, study)
        if is_as_seen and action in offered(ledger, study, visit.site.config):
            message = Message(_carry_out(action, visit, ledger, study, Rejection(rejection)), is_done=True)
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


def _carry_out(action: Action, visit: Visit, ledger: Transaction, study: StudyRow, why: Rejection) -> str:
    user = visit.session.user
    match action:
        case Action.RELEASE:
            return f"Released {counted(interventions.release(ledger, study, user), 'object')}."
        case Action.RELEASE_RESEARCH:
            count = interventions.release_research(ledger, study, user, visit.site.config)
            return f"Released {counted(count, 'object')} of research scores."
        case Action.RESEND:
            count = interventions.resend(ledger, study, user)
            return f"{counted(count, 'unsent object')} will be tried again."
        case Action.ANALYSE | Action.RERUN:
            interventions.reanalyse(ledger, study, user, rerun=action is Action.RERUN)
            return "The study will be analysed again."
        case Action.RETRACT:
            retraction = interventions.retract(ledger, study, user, why)
            assert retraction
            return retraction.summary
