"""One patient in the console: the figures of each CT, the latest comparison, and all their studies."""

from collections.abc import Sequence

from fastapi import APIRouter
from fastapi.responses import Response
from sqlalchemy import select

from analyzers.follow_up import is_same_person, key_figures
from analyzers.visits import Visit, is_linkable_id
from node.config.access import Role
from node.ledger import comparisons, identity, reports
from node.ledger.database import Transaction
from node.ledger.tables import PatientRow, StudyRow
from node.ledger.worklist import WorklistEntry, worklist_entries
from node.patients import disagree, is_same_record
from node.web.console.pages import ConsoleDep, study_or_404
from node.web.dependencies import PathUidsDep
from node.web.roles import requires

MAX_STUDIES = 200

router = APIRouter()


@router.get("/patients/of/{study}")
@requires(Role.READ)
def show_patient(console: ConsoleDep, uids: PathUidsDep) -> Response:
    """A study's UID stands for its patient, since a URL stays in the browser's history."""
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        console.audit_once("read", "Its patient's page in the console", study.uid)
        linked = _linked_studies(ledger, study)
        entries = sorted(worklist_entries(ledger, linked or [study]), key=_date_and_time, reverse=True)
        rows = comparisons.visits_of(ledger, comparisons.patient_id_of(ledger, study)).rows
        visits = {row: Visit.from_json(row.visit or {}) for row in rows if row.study in linked}
        by_date = sorted(visits, key=lambda row: (visits[row].date, visits[row].time))
        # Only one person's figures may share a table: this study's, or the latest CT's that fits it.
        fitting = [row for row in reversed(by_date) if _has_same_details(ledger, row.study, study)]
        first = max(fitting, key=lambda row: row.study is study, default=None)
        same = [
            row for row in by_date if first and (row is first or is_same_person(visits[row], visits[first]))
        ]
        figures = [(visits[row], key_figures(visits[row])) for row in same]
        latest = reports.report(ledger, same[-1].study).results if same else ()
        return console.page(
            "patient",
            patient=next(entry for entry in entries if entry.study is study).patients[0],
            entries=entries,
            is_linked=bool(linked),
            visits=figures,
            measures=list(dict.fromkeys(measure for _, values in figures for measure in values)),
            left_out=len(visits) - len(same),
            comparison=next((each for each in latest if each.is_comparison and each.is_valid), None),
        )


def _linked_studies(ledger: Transaction, study: StudyRow) -> Sequence[StudyRow]:
    """Return the studies with this one's patient ID and issuer, or none if those name no one person."""
    patient = identity.fullest_patient(ledger, study)
    rows = ledger.scalars(select(PatientRow).filter_by(patient_id=patient.id).limit(MAX_STUDIES + 1)).all()
    if study.conflict or len(rows) > MAX_STUDIES or not is_linkable_id(patient.id):
        return ()
    ids = {row.study_id for row in rows if is_same_record(row.details, patient)}
    return ledger.scalars(select(StudyRow).where(StudyRow.id.in_(ids))).all()


def _has_same_details(ledger: Transaction, *studies: StudyRow) -> bool:
    first, second = (identity.fullest_patient(ledger, each) for each in studies)
    return not disagree(first, second) and len({first.sex, second.sex} - {""}) < 2


def _date_and_time(entry: WorklistEntry) -> tuple[str, str]:
    return entry.study.date, entry.study.time
