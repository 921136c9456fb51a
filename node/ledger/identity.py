"""Whose a study is: the patients that its images name, those that it had before, and its copies elsewhere.

A study is blocked while its images disagree on the patient, or are also in another patient's study.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import aliased

from analyzers.dicom.instances import Patient
from analyzers.dicom.studies import find_conflict
from node.assignments import CopiedResults
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.tables import InstanceRow, PatientRow, PixelDigestRow, SeriesRow, StudyRow
from node.lifecycle import ResultState
from node.patients import disagree, is_clerical_change
from sr_templates.encoding import UTF_8, item

PATIENT_HAS_FILES = exists().where(InstanceRow.patient_id == PatientRow.id)
SERIES_IS_PRESENT = ~SeriesRow.has_left | exists().where(InstanceRow.series_id == SeriesRow.id)


def patient_rows(ledger: Transaction, study: StudyRow, *conditions: ColumnElement[bool]) -> list[PatientRow]:
    rows = select(PatientRow).filter_by(study_id=study.id).where(*conditions)
    return sorted(ledger.scalars(rows), key=lambda row: row.id)


def find_or_add(ledger: Transaction, study: StudyRow, patient: Patient) -> tuple[PatientRow, bool]:
    """Return the row for these patient details, and whether they are new to the study."""
    # Compared here and not in SQL, which might use the name's index and scan every "Anonymous" in the ledger.
    for known in patient_rows(ledger, study):
        if known.details == patient:
            return known, False
    row = PatientRow(study_id=study.id, patient_id=patient.id, issuer=patient.issuer, name=patient.name)
    row.folded_name, row.birth_date, row.sex = patient.name.casefold(), patient.birth_date, patient.sex
    ledger.add(row)
    ledger.flush()
    return row, True


def fullest_patient(ledger: Transaction, study: StudyRow) -> Patient:
    return max((row.details for row in patient_rows(ledger, study)), key=lambda p: len("".join(astuple(p))))


def former_patients(study: StudyRow) -> list[Patient]:
    return [Patient(*details) for details in study.former_patients]


def all_patients(ledger: Transaction, study: StudyRow) -> list[Patient]:
    """Return the patients that a study has, and those that it had."""
    return [*former_patients(study), *(row.details for row in patient_rows(ledger, study))]


def remember_former(study: StudyRow, earlier: Collection[Patient], now: Patient) -> None:
    """Record that a study's images have been corrected from the `earlier` patients to this one."""
    former = dict.fromkeys(each for each in (*former_patients(study), *earlier) if disagree(each, now))
    study.former_patients = [list(astuple(patient)) for patient in former]


def is_former(study: StudyRow, patient: Patient) -> bool:
    """Say whether the study was corrected away from this patient, so that the image may be a stale copy."""
    return any(is_clerical_change(each, patient) for each in former_patients(study))


def has_disagreeing_patients(ledger: Transaction, study: StudyRow) -> bool:
    return find_conflict([row.details for row in patient_rows(ledger, study)]) is not None


def present_series(ledger: Transaction, study: StudyRow) -> Sequence[SeriesRow]:
    series = select(SeriesRow).where(SeriesRow.study_id == study.id, SERIES_IS_PRESENT)
    return ledger.scalars(series.order_by(SeriesRow.id)).all()


def copied_series(ledger: Transaction, study: StudyRow) -> Sequence[SeriesRow]:
    """Return the series that are also in another patient's study, until a person says whose they are."""
    series = select(SeriesRow).where(SeriesRow.study_id == study.id, SeriesRow.copied_to.is_not(None))
    return ledger.scalars(series.order_by(SeriesRow.id)).all()


def update_conflict(ledger: Transaction, study: StudyRow) -> bool:
    """Work out whether the study is blocked. Say whether it has a new cause, so that its jobs must stop."""
    conflict = find_conflict([row.details for row in patient_rows(ledger, study)])
    for series in () if conflict else copied_series(ledger, study):
        other = ledger.find_study(str(series.copied_to))
        if other and not disagree(fullest_patient(ledger, study), fullest_patient(ledger, other)):
            series.copied_to = None  # the PACS has given both studies one patient
    if not conflict and (others := dict.fromkeys(str(s.copied_to) for s in copied_series(ledger, study))):
        conflict = f"Its images are also in study {', '.join(others)}, under another patient."
    is_new = bool(conflict) and conflict != study.conflict
    if is_new:
        ledger.note(study, f"{conflict} No result is made or sent until that is resolved.")
    elif study.conflict and not conflict:
        ledger.note(study, "Its patient is no longer in doubt.")
    study.conflict = conflict
    return is_new


def mark_copied(study: StudyRow, series: SeriesRow, other: StudyRow) -> None:
    if other.uid not in study.accepted_copies:
        series.copied_to = other.uid


def mark_left(series: SeriesRow) -> None:
    """Record that a series no longer belongs to its study, so that a copy elsewhere blocks nothing."""
    series.has_left, series.copied_to = True, None


def drop_empty_series(ledger: Transaction, study: StudyRow, ids: Collection[int]) -> None:
    """Delete the series that have no files. One with pixel digests stays, so that a copy is recognised."""
    for series in ledger.scalars(select(SeriesRow).where(SeriesRow.id.in_(ids))).all():
        if _has_files(ledger, series):
            continue
        if not ledger.scalar(select(exists().where(PixelDigestRow.series_id == series.id))):
            ledger.delete(series)
        elif not _is_in_use(ledger, study, series):
            mark_left(series)


def record_pixels(
    ledger: Transaction, study: StudyRow, digests: Mapping[str, Collection[str]]
) -> set[StudyRow]:
    """Store digests of a study's pixels, by series UID. Return the studies that this puts in doubt.

    Of two patients' studies with the same pixels, the one that had them first is in doubt: a PACS that moves
    a scan often gives it new UIDs. The later one may only be an anonymised copy, so a person must decide.
    """
    for series in ledger.scalars(select(SeriesRow).filter_by(study_id=study.id)).all():
        known = set(ledger.scalars(select(PixelDigestRow.digest).filter_by(series_id=series.id)))
        new = set(digests.get(series.uid, ())) - known
        ledger.add_all(PixelDigestRow(series_id=series.id, digest=digest) for digest in new)
    in_doubt = set()
    for own, other_series, other in _same_pixels(ledger, study):
        is_copy = other_series.id < own.id
        first, series, later = (other, other_series, study) if is_copy else (study, own, other)
        has_left = own.has_left or other_series.has_left
        if series.copied_to is None and not has_left and _is_in_use(ledger, first, series):
            mark_copied(first, series, later)
            in_doubt.add(first)
    return in_doubt


def _is_in_use(ledger: Transaction, study: StudyRow, series: SeriesRow) -> bool:
    made = results.made_from(ledger, study, series)
    return _has_files(ledger, series) or any(row.state is ResultState.CURRENT for row in made)


def _has_files(ledger: Transaction, series: SeriesRow) -> bool:
    return bool(ledger.scalar(select(exists().where(InstanceRow.series_id == series.id))))


def copied_results(ledger: Transaction, study: StudyRow) -> CopiedResults:
    """Return the sent results that a PACS may have copied into this study, along with the images."""
    rows = [
        row
        for own, series, other in _same_pixels(ledger, study)
        if series.id < own.id or series.has_left
        for row in results.made_from(ledger, other, series)
        if row.offered_at
    ]
    offered = (d.object for row in rows for d in row.deliveries if d.offered_at)
    series_names = {f"{obj.series_number or ''} {obj.description or obj.kind}".strip() for obj in offered}
    return CopiedResults(max((row.version or 0 for row in rows), default=0), tuple(sorted(series_names)))


def _same_pixels(ledger: Transaction, study: StudyRow) -> Iterator[tuple[SeriesRow, SeriesRow, StudyRow]]:
    """Yield a series of this study, a series with the same pixels under another patient, and its study."""
    own, own_digest = aliased(SeriesRow), aliased(PixelDigestRow)
    pairs = select(own.id, SeriesRow.id).select_from(own).join(own_digest, own_digest.series_id == own.id)
    pairs = pairs.join(PixelDigestRow, PixelDigestRow.digest == own_digest.digest).join(
        SeriesRow, SeriesRow.id == PixelDigestRow.series_id
    )
    pairs = pairs.where(own.study_id == study.id, SeriesRow.study_id != study.id)
    for ids in ledger.execute(pairs.distinct()).all():
        series, other_series = (ledger.get_one(SeriesRow, series_id) for series_id in ids)
        other = ledger.get_one(StudyRow, other_series.study_id)
        if disagree(fullest_patient(ledger, study), fullest_patient(ledger, other)):
            yield series, other_series, other


def current_header(ledger: Transaction, study: StudyRow) -> bytes:
    """Return the patient and study tags that the last job read, or else those in the ledger's columns."""
    if study.header:
        return study.header
    patient = fullest_patient(ledger, study)
    texts = {
        "PatientName": patient.name,
        "PatientID": patient.id,
        "IssuerOfPatientID": patient.issuer,
        "PatientBirthDate": patient.birth_date,
        "PatientSex": patient.sex,
        "StudyInstanceUID": study.uid,
        "StudyDate": study.date,
        "StudyTime": study.time,
        "StudyID": study.dicom_study_id,
        "StudyDescription": study.description,
        "AccessionNumber": study.accession_number,
        "ReferringPhysicianName": study.referring_physician,
    }
    return item(SpecificCharacterSet=UTF_8, **{keyword: text.encode() for keyword, text in texts.items()})
