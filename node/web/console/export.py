"""Exports the studies that match the worklist's search, as the two tables that `analyze` writes."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse
from xlsxwriter import Workbook

from analyzers.output import DECIMALS, JsonObject, as_csv, counted, region_rows
from analyzers.results import Status
from node.assignments import notes_of
from node.config.access import Role
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.tables import ResultRow
from node.ledger.worklist import PageCursor, WorklistEntry, worklist_entries
from node.lifecycle import StudyState
from node.web.console.pages import ConsoleDep, FormDep
from node.web.console.worklist import WorklistFilter
from node.web.roles import requires
from sr_templates.header import format_date

STUDIES_PER_BATCH = 400
MAX_SHEET_ROWS = 2**20 - 1  # Excel's limit, less the header
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_STUDY_COLUMNS = ("patient_id", "patient_name", "accession_number", "study_date", "study", "state")
_REMARKS = ("reason", "warnings", "notes", "parameters", "state_reason")

router = APIRouter()


class _Table:
    """Keeps its rows in a file until the last is known, because the header must name every column."""

    def __init__(self, file: IO[str], first: Sequence[str], last: Sequence[str]) -> None:
        self._file, self._found, self._last, self.size = file, dict.fromkeys(first), last, 0

    def add(self, row: JsonObject) -> None:
        self._found |= dict.fromkeys(row)
        self.size += 1
        print(json.dumps(row), file=self._file)

    @property
    def columns(self) -> list[str]:
        return [*(column for column in self._found if column not in self._last), *self._last]

    def rows(self) -> Iterator[JsonObject]:
        self._file.seek(0)
        return map(json.loads, self._file)


@router.post("/export")
@requires(Role.READ)
def export(console: ConsoleDep, form: FormDep) -> StreamingResponse:
    """Take the search box's own text, since the list may not have caught up with it."""
    selection = WorklistFilter.from_search(console.session, form.get("state", ""), form.get("text", ""))
    if (name := form.get("table", "results")) not in ("results", "studies", "workbook"):
        raise HTTPException(400, "The export asks for a table that does not exist.")
    with TemporaryFile("w+") as of_results, TemporaryFile("w+") as of_studies:
        tables = {
            "results": _Table(
                of_results, (*_STUDY_COLUMNS, "analyzer", "version", "status", "region"), _REMARKS
            ),
            "studies": _Table(
                of_studies,
                (*_STUDY_COLUMNS, "outcome", "analyzer", "reason", "fallback_reason"),
                _REMARKS[-1:],
            ),
        }
        with console.site.ledger.read() as ledger:
            for entry, shown in _entries(ledger, selection):
                tables["studies"].add(_study_row(entry, shown))
                for row in _result_rows(entry, shown):
                    tables["results"].add(row)
        filters = [f"state {selection.state}"] * bool(selection.state) + ["a search"] * bool(selection.text)
        scope = " and ".join(filters) or "every study"
        console.audit("exported", f"{counted(tables['studies'].size, 'study', 'studies')}, of {scope}")
        file = TemporaryFile()  # noqa: SIM115  (the response closes it)
        if name == "workbook":
            _write_workbook(tables, file)
        else:
            _write_csv(tables[name], file)
    suffix, media_type = ("xlsx", XLSX) if name == "workbook" else ("csv", "text/csv")
    filename = f"parenchyma-{name}-{datetime.now():%Y%m%d-%H%M%S}.{suffix}"
    headers = {
        "Content-Disposition": f'attachment; filename="{filename}"',
        "Content-Length": str(file.tell()),
    }
    return StreamingResponse(_chunks(file), 200, headers, media_type)


def _entries(
    ledger: Transaction, selection: WorklistFilter
) -> Iterator[tuple[WorklistEntry, list[ResultRow]]]:
    """Yield each study with its valid results, less the declines that a fallback's result hides."""
    cursor = None
    while studies := selection.studies(ledger, STUDIES_PER_BATCH, cursor):
        superseded = results.superseded_in(ledger, [study.id for study in studies])
        for entry in worklist_entries(ledger, studies):
            yield entry, [result for result in entry.results if result.id not in superseded]
        cursor = PageCursor.of(studies[-1])


def _study_cells(entry: WorklistEntry) -> JsonObject:
    """A blocked study may have several patients."""
    ids = " or ".join(dict.fromkeys(patient.patient_id for patient in entry.patients))
    names = " or ".join(dict.fromkeys(patient.name for patient in entry.patients))
    cells = (ids, names, entry.study.accession_number, format_date(entry.study.date), entry.study.uid)
    return dict(zip(_STUDY_COLUMNS, (*cells, entry.state), strict=True)) | {"state_reason": entry.reason}


def _study_row(entry: WorklistEntry, shown: Sequence[ResultRow]) -> JsonObject:
    analysed = [result for result in shown if not result.is_comparison]
    order = (Status.FAILED, Status.DONE, Status.DECLINED)
    if entry.state is StudyState.FAILED and all(result.status is not Status.FAILED for result in analysed):
        return _study_cells(entry) | {"outcome": Status.FAILED, "reason": entry.reason}
    if not (result := min(analysed, key=lambda each: order.index(each.status), default=None)):
        return _study_cells(entry) | {"outcome": "not analysed", "reason": entry.reason}
    declines = dict.fromkeys(each.reason or "" for each in entry.results if each not in shown)
    return _study_cells(entry) | {
        "outcome": result.status,
        "analyzer": result.analyzer,
        "reason": result.reason,
        "fallback_reason": " ".join(each for each in declines if each != result.reason),
    }


def _result_rows(entry: WorklistEntry, shown: Sequence[ResultRow]) -> Iterator[JsonObject]:
    if not shown:
        yield _study_cells(entry) | {"status": _study_row(entry, shown)["outcome"], "reason": entry.reason}
    for result in shown:
        shared = _study_cells(entry) | {
            key: getattr(result, key) for key in ("analyzer", "version", "status")
        }
        shared |= {"reason": result.reason, "parameters": "; ".join(result.legend.get("parameters", ()))}
        shared |= {"warnings": " ".join(result.warnings), "notes": " ".join(notes_of(result.legend))}
        rounded = {
            region: {key: round(value, DECIMALS) for key, value in values.items()}
            for region, values in result.measurements.items()
        }
        series = {role: source["uid"] for role, source in result.inputs.items()}
        yield from (shared | cells | series for cells in region_rows(rounded, result.scores))


def _write_csv(table: _Table, file: IO[bytes]) -> None:
    columns = table.columns
    file.write(BOM_UTF8 + as_csv(columns, []).encode())  # without a byte order mark, Excel misreads accents
    for row in table.rows():
        file.write(as_csv(columns, [row], with_header=False).encode(errors="backslashreplace"))


def _write_workbook(tables: Mapping[str, _Table], file: IO[bytes]) -> None:
    if any(table.size > MAX_SHEET_ROWS for table in tables.values()):
        raise HTTPException(413, "There are more rows than a sheet can hold. Export CSV, or fewer studies.")
    with (
        TemporaryDirectory() as folder,
        Workbook(file, {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": folder}) as workbook,
    ):
        for name, table in tables.items():
            sheet, columns = workbook.add_worksheet(name), table.columns
            sheet.add_write_handler(str, type(sheet).write_string)  # never a formula or a link
            sheet.freeze_panes(1, 0)
            sheet.write_row(0, 0, columns)
            for number, row in enumerate(table.rows(), 1):
                sheet.write_row(number, 0, [row.get(column) for column in columns])


def _chunks(file: IO[bytes]) -> Iterable[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, 2**18), b"")
