"""One study's page."""

from typing import NamedTuple

from fastapi import APIRouter
from fastapi.responses import Response

from analyzers.results import Status
from node.config.sections import viewer_link
from node.console.actions import offered
from node.console.visits import TheVisit, study_named
from node.ledger import reports
from node.ledger.listing import as_listed
from node.ledger.reports import ResultReport, StudyReport
from node.ledger.study_states import StudyState
from node.web.dependencies import STUDY, PathUidsDep
from node.wording.series_use import use_of
from node.work.assignments import Standing

_WHY_NOT = {
    Standing.FLAGGED: "It is no longer true of the study.",
    Standing.REPLACED: "A later version replaces it.",
    Standing.WITHDRAWN: "It was withdrawn.",
    Standing.RETRACTED: "An administrator retracted it.",
    Standing.CANCELLED: "It was overtaken before it left the node.",
    Standing.WITHHELD: "No objects were made of it.",
}

router = APIRouter()


class Mark(NamedTuple):
    """Why a result must not be used."""

    word: str
    why: str


def mark_of(result: ResultReport, study: StudyReport) -> Mark | None:
    if result.standing is not Standing.CURRENT:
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
            entry=as_listed(ledger, [study])[0],
            standing=[result for result, mark in done if not mark],
            unfinished=[result for result, mark in marked if result.status is not Status.DONE and not mark],
            past=[(result, mark) for result, mark in reversed(done) if mark],
            series=[(series, use_of(series, report, config)) for series in report.series],
            actions=offered(ledger, study, config),
            viewer=viewer_link(config.web.viewer_url, study.uid, study.accession_number),
            message=visit.session.take("message", study.uid),
        )
