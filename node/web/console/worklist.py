"""The console's worklist: its search and filter, the node's health figures above it, and its CSV export."""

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
from analyzers.output import DECIMALS, as_csv, counted, region_rows
from node.assignments import notes_of
from node.config.access import Role
from node.config.values import MB
from node.ledger import queues, results, search_index, worklist
from node.ledger.database import Ledger, Transaction
from node.ledger.tables import ResultRow, StudyRow
from node.ledger.worklist import IS_VALID_RESULT, PageCursor, WorklistEntry, worklist_entries
from node.lifecycle import StudyState
from node.site import Site
from node.web.console.pages import ConsoleDep, FormDep, redirect
from node.web.roles import requires
from node.web.sessions import Session
from sr_templates.header import format_date

MAX_SEARCH_LENGTH = 200
FILTERS: Mapping[str, Sequence[StudyState]] = {
    "": (),
    "attention": [state for state in StudyState if state.needs_attention],
    "under-way": [state for state in StudyState if not (state.is_final or state.needs_attention)],
    **{state: [state] for state in StudyState},
}
PAGE_SIZE = 25
MAX_COUNT = 1000
LATE_SECONDS = 300  # a job or a delivery that has waited longer is highlighted
DAY_SECONDS = 86_400
STUDIES_PER_BATCH = 400
_FIRST_COLUMNS = (
    *("patient_id", "patient_name", "accession_number", "study_date", "study"),
    *("state", "analyzer", "version", "status", "region"),
)
_LAST_COLUMNS = ("reason", "warnings", "notes", "parameters")

CsvRow = dict[str, Any]


router = APIRouter()


class ExpiredSearchError(HTTPException):
    def __init__(self) -> None:
        super().__init__(410, "This search belongs to an earlier sign-in. Search again.")


@dataclass(frozen=True)
class WorklistFilter:
    """A state and a search text. The text may name a patient, so a URL has only its key in the session."""

    state: str = ""
    text: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if self.state not in FILTERS:
            raise HTTPException(400, "The link asks for a study state that does not exist.")

    @classmethod
    def from_search(cls, session: Session, state: str, text: str) -> Self:
        if not (text := printable(text).strip()[:MAX_SEARCH_LENGTH]):
            return cls(state)
        session.put("search", key := token_hex(6), note=text)
        return cls(state, text, key)

    @classmethod
    def from_parameters(cls, session: Session, parameters: Mapping[str, str]) -> Self:
        key = parameters.get("search", "")
        text = session.get("search", key) if key else ""
        if text is None:
            raise ExpiredSearchError
        return cls(parameters.get("state", ""), text, key)

    def url(self, before: PageCursor | None = None) -> str:
        parameters = {"state": self.state, "search": self.key, "before": before}
        return f"/?{urlencode({name: value for name, value in parameters.items() if value})}".rstrip("?")

    def in_state(self, state: str) -> Self:
        return replace(self, state=state)

    def studies(self, ledger: Transaction, limit: int, before: PageCursor | None) -> Sequence[StudyRow]:
        where = [search_index.typed_clause(ledger, self.text)] if self.text else []
        where += [before.older()] if before else []
        return worklist.latest_studies(ledger, limit, None, FILTERS[self.state], where)


@router.get("/")
@requires(Role.READ)
def show_worklist(console: ConsoleDep, before: str = "") -> Response:
    try:
        selection, cursor = (
            WorklistFilter.from_parameters(console.session, console.request.query_params),
            _parse_cursor(before),
        )
    except ExpiredSearchError:  # such as a bookmarked one
        return redirect("/")
    console.audit_once("searched", "The console's worklist" + ", by a text" * bool(selection.text))
    with console.site.ledger.read() as ledger:
        studies = selection.studies(ledger, PAGE_SIZE + 1, cursor)
        return console.page(
            "worklist",
            selection=selection,
            entries=worklist_entries(ledger, studies[:PAGE_SIZE]),
            is_first=cursor is None,
            older=selection.url(PageCursor.of(studies[PAGE_SIZE - 1])) if len(studies) > PAGE_SIZE else None,
            health=_health_figures(ledger, console.site),
            dicom=console.site.config.dicom,
            states=StudyState,
            limits={"count": MAX_COUNT, "late_seconds": LATE_SECONDS, "search": MAX_SEARCH_LENGTH},
        )


@router.post("/search")
@requires(Role.READ)
def search(console: ConsoleDep, form: FormDep) -> Response:
    return redirect(
        WorklistFilter.from_search(console.session, form.get("state", ""), form.get("text", "")).url()
    )


def _parse_cursor(before: str) -> PageCursor | None:
    try:
        return PageCursor.parse(before) if before else None
    except ValueError:
        raise HTTPException(400, "The link to this worklist page is malformed.") from None


def _health_figures(ledger: Transaction, site: Site) -> dict[str, object]:
    return {
        "attention": queues.count_studies(ledger, FILTERS["attention"], MAX_COUNT),
        "under_way": queues.count_studies(ledger, FILTERS["under-way"], MAX_COUNT),
        "queue_wait_seconds": queues.queue_wait_seconds(ledger),
        "received": queues.count_received(ledger, DAY_SECONDS),
        "owed": queues.outbox_stats(ledger),
        "free_bytes": site.data.free_bytes(),
        "reserve_bytes": site.config.limits.reserve_mb * MB,
    }


@dataclass
class _ExportPlan:
    """A first pass over the results, because the header line must name the columns of every analyzer."""

    batches: list[list[int]] = field(default_factory=list)  # of study ids
    result_ids: set[int] = field(default_factory=set)
    columns: CsvRow = field(default_factory=dict)

    def add(self, ledger: Transaction, study_ids: list[int]) -> None:
        self.batches.append(study_ids)
        query = select(ResultRow.id, ResultRow.measurements, ResultRow.scores, ResultRow.inputs)
        query = query.where(ResultRow.study_id.in_(study_ids), IS_VALID_RESULT)
        superseded = results.superseded_in(ledger, study_ids)
        for result_id, measurements, scores, inputs in ledger.execute(query):
            if result_id in superseded:
                continue
            self.result_ids.add(result_id)
            for cells in _region_cells(measurements, scores, inputs):
                self.columns |= cells


@router.post("/export")
@requires(Role.READ)
def export(console: ConsoleDep, form: FormDep) -> StreamingResponse:
    """Stream the valid results as CSV, with a row for each region, like the results.csv of `analyze`."""
    selection, plan, cursor = WorklistFilter.from_parameters(console.session, form), _ExportPlan(), None
    with console.site.ledger.read() as ledger:
        while studies := selection.studies(ledger, STUDIES_PER_BATCH, cursor):
            plan.add(ledger, [study.id for study in studies])
            cursor = PageCursor.of(studies[-1])
    filters = [f"state {selection.state}"] * bool(selection.state) + ["a search"] * bool(selection.text)
    scope = " and ".join(filters) or "every study"
    console.audit("exported", f"{counted(len(plan.result_ids), 'result')}, of {scope}")
    headers = {"Content-Disposition": f'attachment; filename="parenchyma-{datetime.now():%Y%m%d-%H%M%S}.csv"'}
    return StreamingResponse(_csv_chunks(console.site.ledger, plan), 200, headers, "text/csv")


def _csv_chunks(ledger: Ledger, plan: _ExportPlan) -> Iterator[bytes]:
    """Read each batch in its own transaction, so that none stays open while a slow browser downloads."""
    columns = list(dict.fromkeys([*_FIRST_COLUMNS, *plan.columns, *_LAST_COLUMNS]))
    yield BOM_UTF8 + as_csv(columns, []).encode()  # without a byte order mark, Excel misreads accents
    for study_ids in plan.batches:
        with ledger.read() as transaction:
            lines = as_csv(columns, _rows(transaction, study_ids, plan.result_ids), with_header=False)
        yield lines.encode(errors="backslashreplace")


def _rows(ledger: Transaction, study_ids: Sequence[int], result_ids: set[int]) -> Iterator[CsvRow]:
    found = {study.id: study for study in ledger.scalars(select(StudyRow).where(StudyRow.id.in_(study_ids)))}
    for entry in worklist_entries(ledger, [found[study_id] for study_id in study_ids if study_id in found]):
        for result in (result for result in entry.results if result.id in result_ids):
            shared = _study_cells(entry, result)
            yield from (
                shared | cells for cells in _region_cells(result.measurements, result.scores, result.inputs)
            )


def _study_cells(entry: WorklistEntry, result: ResultRow) -> CsvRow:
    (patient,), study = entry.patients, entry.study
    identity = (patient.patient_id, patient.name, study.accession_number, format_date(study.date), study.uid)
    outcome = (entry.state, result.analyzer, result.version, result.status)
    notes, parameters = notes_of(result.legend), result.legend.get("parameters", ())
    remarks = (result.reason, " ".join(result.warnings), " ".join(notes), "; ".join(parameters))
    return dict(zip((*_FIRST_COLUMNS[:-1], *_LAST_COLUMNS), (*identity, *outcome, *remarks), strict=True))


def _region_cells(
    measurements: Mapping[str, CsvRow], scores: Sequence[CsvRow], inputs: Mapping[str, CsvRow]
) -> list[CsvRow]:
    series = {role: source["uid"] for role, source in inputs.items()}
    rounded = {
        region: {key: round(value, DECIMALS) for key, value in values.items()}
        for region, values in measurements.items()
    }
    return [cells | series for cells in region_rows(rounded, scores)]
