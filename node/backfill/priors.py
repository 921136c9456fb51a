"""Asks a peer for a patient's latest earlier chest CT, when a new CT has none on the node to compare with."""

from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import select

from analyzers.dicom.instances import Patient
from analyzers.radiograph.tags import names_other_body_part
from analyzers.visits import MAX_STUDIES_PER_ID
from node.backfill.source import RemoteStudy, StudyQuery
from node.ledger import comparisons, fetches, identity
from node.ledger.database import Transaction
from node.ledger.notices import last_job
from node.ledger.tables import FetchRow, StudyRow
from node.patients import is_same_record

MAX_FETCHES = 3  # for one study. Only the analysis shows whether a fetched CT is of the chest
RECHECK_SECONDS = 30.0
GIVE_UP_AFTER = timedelta(days=1)


def next_due(ledger: Transaction) -> str | None:
    due = select(StudyRow.uid).where(StudyRow.prior_search_at <= ledger.now)
    return ledger.scalar(due.order_by(StudyRow.prior_search_at).limit(1))


def begin(ledger: Transaction, study_uid: str) -> StudyQuery | None:
    """Return the search to make now, if any. The study comes up again until it needs no further one."""
    if (study := ledger.find_study(study_uid)) is None:
        return None
    study.prior_search_at = ledger.after(RECHECK_SECONDS)
    patient = comparisons.visits_of(ledger, patient_id := comparisons.patient_id_of(ledger, study))
    tried = ledger.scalars(select(FetchRow.state).filter_by(prior_for=study_uid)).all()
    if (job := last_job(ledger, study)) and ledger.now - (job.ended_at or ledger.now) < GIVE_UP_AFTER:
        if patient.must_wait(study) or any(state in fetches.UNFINISHED for state in tried):
            return None
        own, studies = identity.fullest_patient(ledger, study), {row.study for row in patient.rows}
        dates = [each.date for each in studies if is_same_record(identity.fullest_patient(ledger, each), own)]
        if min(dates, default=None) == study.date and len(tried) < MAX_FETCHES:
            return StudyQuery((), (patient_id,), None, frozenset({"CT"}))
    study.prior_search_at = None
    return None


def request(ledger: Transaction, study_uid: str, peer: str, found: Iterable[RemoteStudy]) -> None:
    """Request the newest of the peer's CTs that may be a prior, or else end the search."""
    if (study := ledger.find_study(study_uid)) is None:
        return
    own = identity.fullest_patient(ledger, study)
    of_patient = (each for each in found if is_same_record(Patient(each.patient_id, each.issuer), own))
    earlier = [each for each in of_patient if "" < each.date < study.date]
    for each in earlier if len(earlier) <= MAX_STUDIES_PER_ID else ():
        if not names_other_body_part(each.description) and fetches.is_unknown(ledger, each.study_uid):
            fetches.request_prior(ledger, each.study_uid, peer, study)
            ledger.note(study, f"Asked {peer} for an earlier CT of this patient, study {each.study_uid}.")
            return
    study.prior_search_at = None
    ledger.note(study, f"{peer} has no further earlier chest CT of this patient to fetch.")
