"""Which studies the worklist shows, and the export holds."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from secrets import token_hex
from typing import Any, Self
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response, StreamingResponse
from sqlalchemy import select

from analyzers.input_checks import printable
from analyzers.output import DECIMALS, as_csv, region_rows
from node.assignments import notes_of
from node.config.values import MB
from node.ledger import queues, results, worklist
from node.ledger.database import Ledger, Transaction
from node.ledger.tables import ResultRow, StudyRow
from node.ledger.worklist import IS_VALID_RESULT, PageCursor, WorklistEntry, worklist_entries
from node.lifecycle import StudyState
from node.site import Site
from node.web.console.pages import Fields, TheVisit, go_to
from node.web.sessions import Session
from node.wording import counted
from sr_templates.header import format_date

LONGEST_SEARCH = 200
FILTERS: Mapping[str, Sequence[StudyState]] = {
    "": (),
    "attention": [state for state in StudyState if state.needs_attention],
    "under-way": [state for state in StudyState if not state.is_final],
    **{state: [state] for state in StudyState},
}


class ForgottenSearchError(HTTPException):
    def __init__(self) -> None:
        super().__init__(410, "A search lasts only as long as the sign-in that made it. Search again.")


@dataclass(frozen=True)
class Selection:
    """A search names a patient, so the session keeps its text and a URL holds only a key to it."""

    state: str = ""
    text: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.state not in FILTERS:
            raise HTTPException(400, "No study can be in that state.")

    @classmethod
    def typed(cls, session: Session, state: str, text: str) -> Self:
        if not (text := printable(text).strip()[:LONGEST_SEARCH]):
            return cls(state)
        session.keep("search", key := token_hex(6), note=text)
        return cls(state, text, key)

    @classmethod
    def linked(cls, session: Session, parameters: Mapping[str, str]) -> Self:
        key = parameters.get("search", "")
        text = session.recall("search", key) if key else ""
        if text is None:
            raise ForgottenSearchError
        return cls(parameters.get("state", ""), text, key)

    def url(self, before: PageCursor | None = None) -> str:
        parameters = {"state": self.state, "search": self.key, "before": before}
        return f"/?{urlencode({name: value for name, value in parameters.items() if value})}".rstrip("?")

    def in_state(self, state: str) -> Self:
        return replace(self, state=state)

    def studies(self, ledger: Transaction, limit: int, before: PageCursor | None) -> Sequence[StudyRow]:
        where = [worklist.search_clause(ledger, self.text)] if self.text else []
        where += [before.older()] if before else []
        return worklist.latest_studies(ledger, limit, None, FILTERS[self.state], where)


# MERGED: The worklist, under a glance at the node's health.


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
    owed: dict[str, queues.OutboxStats]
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
            entries=worklist_entries(ledger, studies[:PAGE_SIZE]),
            is_first=place is None,
            older=selection.url(PageCursor.of(studies[PAGE_SIZE - 1])) if len(studies) > PAGE_SIZE else None,
            glance=_glance(ledger, visit.site),
            dicom=visit.site.config.dicom,
            states=StudyState,
            limits={"count": MOST_COUNTED, "late_seconds": LATE_SECONDS, "search": LONGEST_SEARCH},
        )


@router.post("/search")
def search(visit: TheVisit, fields: Fields) -> Response:
    return go_to(Selection.typed(visit.session, fields.get("state", ""), fields.get("text", "")).url())


def _place(before: str) -> PageCursor | None:
    try:
        return PageCursor.parse(before) if before else None
    except ValueError:
        raise HTTPException(400, "That is no page of the worklist.") from None


def _glance(ledger: Transaction, site: Site) -> Glance:
    return Glance(
        attention=queues.count_studies(ledger, FILTERS["attention"], MOST_COUNTED),
        under_way=queues.count_studies(ledger, FILTERS["under-way"], MOST_COUNTED),
        queue_wait_seconds=queues.queue_wait_seconds(ledger),
        received=queues.count_received(ledger, DAY_SECONDS),
        owed=queues.outbox_stats(ledger),
        free_bytes=site.data.free_bytes(),
        reserve_bytes=site.config.limits.reserve_mb * MB,
    )


# MERGED: The results that stand, as CSV: a row for each region of each, as in the results.csv of `analyze`.


STUDIES_A_BATCH = 400
_LEADING = (
    *("patient_id", "patient_name", "accession_number", "study_date", "study"),
    *("state", "analyzer", "version", "status", "region"),
)
_TRAILING = ("reason", "warnings", "notes", "parameters")

CsvRow = dict[str, Any]


@dataclass
class _Survey:
    """The first line must name the columns of every analyzer, so the results are skimmed beforehand."""

    batches: list[list[int]] = field(default_factory=list)  # of studies
    result_ids: set[int] = field(default_factory=set)
    columns: CsvRow = field(default_factory=dict)

    def add(self, ledger: Transaction, study_ids: list[int]) -> None:
        self.batches.append(study_ids)
        skimmed = select(ResultRow.id, ResultRow.measurements, ResultRow.scores, ResultRow.inputs)
        skimmed = skimmed.where(ResultRow.study_id.in_(study_ids), IS_VALID_RESULT)
        superseded = results.superseded_in(ledger, study_ids)
        for result_id, measurements, scores, inputs in ledger.execute(skimmed):
            if result_id in superseded:
                continue
            self.result_ids.add(result_id)
            for cells in _cells(measurements, scores, inputs):
                self.columns |= cells


@router.post("/export")
def export(visit: TheVisit, fields: Fields) -> StreamingResponse:
    selection, survey, place = Selection.linked(visit.session, fields), _Survey(), None
    with visit.site.ledger.read() as ledger:
        while studies := selection.studies(ledger, STUDIES_A_BATCH, place):
            survey.add(ledger, [study.id for study in studies])
            place = PageCursor.of(studies[-1])
    narrowed = [f"state {selection.state}"] * bool(selection.state) + ["a search"] * bool(selection.text)
    scope = " and ".join(narrowed) or "every study"
    visit.audit("exported", f"{counted(len(survey.result_ids), 'result')}, of {scope}")
    headers = {"Content-Disposition": f'attachment; filename="parenchyma-{datetime.now():%Y%m%d-%H%M%S}.csv"'}
    return StreamingResponse(_lines(visit.site.ledger, survey), 200, headers, "text/csv")


def _lines(ledger: Ledger, survey: _Survey) -> Iterator[bytes]:
    """No transaction stays open while a slow browser reads."""
    columns = list(dict.fromkeys([*_LEADING, *survey.columns, *_TRAILING]))
    yield BOM_UTF8 + as_csv(columns, []).encode()  # without the mark, Excel misreads accents
    for study_ids in survey.batches:
        with ledger.read() as transaction:
            lines = as_csv(columns, _rows(transaction, study_ids, survey.result_ids), with_header=False)
        yield lines.encode(errors="backslashreplace")


def _rows(ledger: Transaction, study_ids: Sequence[int], result_ids: set[int]) -> Iterator[CsvRow]:
    found = {study.id: study for study in ledger.scalars(select(StudyRow).where(StudyRow.id.in_(study_ids)))}
    for entry in worklist_entries(ledger, [found[study_id] for study_id in study_ids if study_id in found]):
        for result in (result for result in entry.results if result.id in result_ids):
            shared = _shared(entry, result)
            yield from (shared | cells for cells in _cells(result.measurements, result.scores, result.inputs))


def _shared(entry: WorklistEntry, result: ResultRow) -> CsvRow:
    (patient,), study = entry.patients, entry.study
    identity = (patient.patient_id, patient.name, study.accession_number, format_date(study.date), study.uid)
    outcome = (entry.state, result.analyzer, result.version, result.status)
    notes, parameters = notes_of(result.legend), (result.legend or {}).get("parameters", ())
    remarks = (result.reason, " ".join(result.warnings), " ".join(notes), "; ".join(parameters))
    return dict(zip((*_LEADING[:-1], *_TRAILING), (*identity, *outcome, *remarks), strict=True))


def _cells(
    measurements: Mapping[str, CsvRow], scores: Sequence[CsvRow], inputs: Mapping[str, CsvRow]
) -> list[CsvRow]:
    series = {role: source["uid"] for role, source in inputs.items()}
    rounded = {
        region: {key: round(value, DECIMALS) for key, value in values.items()}
        for region, values in measurements.items()
    }
    return [cells | series for cells in region_rows(rounded, scores)]
