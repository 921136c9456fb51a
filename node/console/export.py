"""The results that stand, as CSV: a row for each region of each, as in the results.csv of `analyze`."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from sqlalchemy import select

from analyzers.output import DECIMALS, as_csv, region_rows
from node.console.selection import Selection
from node.console.visits import Fields, TheVisit
from node.ledger import declines
from node.ledger.database import Ledger, Transaction
from node.ledger.listing import STANDS, ListedStudy, as_listed
from node.ledger.tables import ResultRow, StudyRow
from node.ledger.worklist import Place
from node.results.legend import notes_of
from node.wording.counts import counted
from sr_templates.person import dicom_date

STUDIES_A_BATCH = 400
_LEADING = (
    *("patient_id", "patient_name", "accession_number", "study_date", "study"),
    *("state", "analyzer", "version", "status", "region"),
)
_TRAILING = ("reason", "warnings", "notes", "parameters")

Row = dict[str, Any]

router = APIRouter()


@dataclass
class _Survey:
    """The first line must name the columns of every analyzer, so the results are skimmed beforehand."""

    batches: list[list[int]] = field(default_factory=list)  # of studies
    result_ids: set[int] = field(default_factory=set)
    columns: Row = field(default_factory=dict)

    def add(self, ledger: Transaction, study_ids: list[int]) -> None:
        self.batches.append(study_ids)
        skimmed = select(ResultRow.id, ResultRow.measurements, ResultRow.scores, ResultRow.inputs)
        skimmed = skimmed.where(ResultRow.study_id.in_(study_ids), STANDS)
        superseded = declines.superseded_in(ledger, study_ids)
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
            place = Place.of(studies[-1])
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


def _rows(ledger: Transaction, study_ids: Sequence[int], result_ids: set[int]) -> Iterator[Row]:
    found = {study.id: study for study in ledger.scalars(select(StudyRow).where(StudyRow.id.in_(study_ids)))}
    for entry in as_listed(ledger, [found[study_id] for study_id in study_ids if study_id in found]):
        for result in (result for result in entry.results if result.id in result_ids):
            shared = _shared(entry, result)
            yield from (shared | cells for cells in _cells(result.measurements, result.scores, result.inputs))


def _shared(entry: ListedStudy, result: ResultRow) -> Row:
    (patient,), study = entry.patients, entry.study
    identity = (patient.patient_id, patient.name, study.accession_number, dicom_date(study.date), study.uid)
    outcome = (entry.state, result.analyzer, result.version, result.status)
    notes, parameters = notes_of(result.legend), (result.legend or {}).get("parameters", ())
    remarks = (result.reason, " ".join(result.warnings), " ".join(notes), "; ".join(parameters))
    return dict(zip((*_LEADING[:-1], *_TRAILING), (*identity, *outcome, *remarks), strict=True))


def _cells(measurements: Mapping[str, Row], scores: Sequence[Row], inputs: Mapping[str, Row]) -> list[Row]:
    series = {role: source["uid"] for role, source in inputs.items()}
    rounded = {
        region: {key: round(value, DECIMALS) for key, value in values.items()}
        for region, values in measurements.items()
    }
    return [cells | series for cells in region_rows(rounded, scores)]
