"""The worklist, under a glance at the node's health."""

from dataclasses import dataclass

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response

from node.config.values import MB
from node.console.pages import go_to
from node.console.selection import FILTERS, LONGEST_SEARCH, ForgottenSearchError, Selection
from node.console.visits import Fields, TheVisit
from node.ledger import vitals
from node.ledger.database import Transaction
from node.ledger.listing import as_listed
from node.ledger.study_states import StudyState
from node.ledger.worklist import Place
from node.site import Site

PAGE_SIZE = 25
MOST_COUNTED = 1000
LATE_SECONDS = 300  # for work that is queued or owed
DAY_SECONDS = 86_400

router = APIRouter()


@dataclass(frozen=True)
class Glance:
    attention: int
    under_way: int
    queue_wait_seconds: float
    received: int
    owed: dict[str, vitals.Owed]
    free_bytes: int
    reserve_bytes: int


@router.get("/")
def show_worklist(visit: TheVisit, before: str = "") -> Response:
    try:
        selection, place = Selection.linked(visit.session, visit.request.query_params), _place(before)
    except ForgottenSearchError:  # as in a bookmark
        return go_to("/")
    visit.audit_once("searched", "The console's worklist" + ", by a text" * bool(selection.text))
    with visit.site.ledger.read() as ledger:
        studies = selection.studies(ledger, PAGE_SIZE + 1, place)
        return visit.page(
            "worklist",
            selection=selection,
            entries=as_listed(ledger, studies[:PAGE_SIZE]),
            is_first=place is None,
            older=selection.url(Place.of(studies[PAGE_SIZE - 1])) if len(studies) > PAGE_SIZE else None,
            glance=_glance(ledger, visit.site),
            dicom=visit.site.config.dicom,
            states=StudyState,
            limits={"count": MOST_COUNTED, "late_seconds": LATE_SECONDS, "search": LONGEST_SEARCH},
        )


@router.post("/search")
def search(visit: TheVisit, fields: Fields) -> Response:
    return go_to(Selection.typed(visit.session, fields.get("state", ""), fields.get("text", "")).url())


def _place(before: str) -> Place | None:
    try:
        return Place.parse(before) if before else None
    except ValueError:
        raise HTTPException(400, "That is no page of the worklist.") from None


def _glance(ledger: Transaction, site: Site) -> Glance:
    return Glance(
        attention=vitals.count_in(ledger, FILTERS["attention"], MOST_COUNTED),
        under_way=vitals.count_in(ledger, FILTERS["under-way"], MOST_COUNTED),
        queue_wait_seconds=vitals.queue_wait_seconds(ledger),
        received=vitals.count_received(ledger, DAY_SECONDS),
        owed=vitals.owed(ledger),
        free_bytes=site.data.free_bytes(),
        reserve_bytes=site.config.limits.reserve_mb * MB,
    )
