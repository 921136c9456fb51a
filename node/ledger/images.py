"""An image on its way into the ledger, and the stored files that share its UID."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from sqlalchemy import ColumnElement, bindparam, delete, exists, insert, select, update

from analyzers.dicom.headers import Header
from analyzers.dicom.instances import Instance, Patient
from analyzers.dicom.studies import find_conflict
from node.ledger import jobs, results
from node.ledger.database import Transaction
from node.ledger.jobs import HAS_FILES
from node.ledger.tables import InstanceRow, PatientRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import JobState


@dataclass(frozen=True)
class ReceivedImage:
    instance: Instance
    header: Header
    path: str
    size_bytes: int
    sender: str
    accepted_by: frozenset[str]  # the analyzers that could use it
    priority: int | None  # None if no rule takes it
    first_sender: str | None = None  # of the copy that it corrects, where only that one's is taken

    def as_row(self, study_id: int, series_id: int, patient_id: int, now: datetime) -> dict[str, object]:
        return {
            "study_id": study_id,
            "series_id": series_id,
            "patient_id": patient_id,
            "sop_instance_uid": self.instance.sop_instance_uid,
            "sop_class_uid": self.instance.sop_class_uid,
            "path": self.path,
            "size_bytes": self.size_bytes,
            "sender": self.first_sender or self.sender,
            "received_at": now,
        }


@dataclass(frozen=True)
class StoredCopy:
    path: str
    study_uid: str
    sender: str


class DuplicateKind(Enum):
    """How an arrival stands to a copy."""

    SAME = auto()
    NEWLY_TAKEN = auto()  # the same, but from a sender that a rule takes, unlike the copy's
    OTHER_IDENTITY = auto()
    OTHER_TAGS = auto()
    LOST = auto()  # the copy's file cannot be read
    MOVED = auto()  # the same pixels, in another study
    UNRELATED = auto()  # only the UID is shared, so both are kept

    @property
    def keeps_the_copy(self) -> bool:
        return self in (DuplicateKind.SAME, DuplicateKind.UNRELATED)


# MERGED: Images as they enter the ledger, and what a resent one does to its study.


_COPIES = (
    select(InstanceRow.path, StudyRow.uid, InstanceRow.sender)
    .join(StudyRow)
    .where(InstanceRow.sop_instance_uid == bindparam("uid"))
)
_FILE = select(InstanceRow).filter_by(path=bindparam("path"))
_SERIES = select(SeriesRow, HAS_FILES).filter_by(study_id=bindparam("study_id"), uid=bindparam("uid"))
_IS_STORED = select(exists().where(InstanceRow.path == bindparam("path")))


class CopiesChangedError(Exception):
    """A copy came or went after the comparison, by another sender, retention or a deletion."""


def copies(ledger: Transaction, sop_instance_uid: str) -> set[StoredCopy]:
    return {StoredCopy(*row) for row in ledger.connection().execute(_COPIES, {"uid": sop_instance_uid})}


def is_stored(ledger: Transaction, path: str) -> bool:
    return bool(ledger.connection().scalar(_IS_STORED, {"path": path}))


def record(
    ledger: Transaction,
    arrival: ReceivedImage,
    compared: Mapping[StoredCopy, DuplicateKind],
    settling: jobs.QuietTimes,
) -> bool:
    """Enter an image, given how it stands to each of its copies. Say whether its file is wanted."""
    study = ledger.find_study(arrival.instance.study_uid)
    if copies(ledger, arrival.instance.sop_instance_uid) != compared.keys():
        raise CopiesChangedError
    if study and (same := _that_are(compared, DuplicateKind.SAME)):
        _repeat(ledger, study, arrival, same[0], settling)
        return False
    for copy in _that_are(compared, DuplicateKind.MOVED):
        move_stored(ledger, copy, arrival, settling)
    if not compared:
        move_freed(ledger, arrival, settling)
    _enter(ledger, study or _new_study(ledger, arrival), arrival, compared, settling)
    return True


def _that_are(compared: Mapping[StoredCopy, DuplicateKind], *wanted: DuplicateKind) -> list[StoredCopy]:
    return [copy for copy, likeness in compared.items() if likeness in wanted]


def _repeat(
    ledger: Transaction, study: StudyRow, arrival: ReceivedImage, same: StoredCopy, settling: jobs.QuietTimes
) -> None:
    """A duplicate starts nothing, unless it shows that its image may be used after all."""
    file = ledger.scalars(_FILE, {"path": same.path}).one()
    series = ledger.get_one(SeriesRow, file.series_id)
    if file.is_left_behind or (series.priority is None and arrival.priority is not None):
        file.is_left_behind, study.changed_at = False, ledger.now
        _widen(series, arrival)
        jobs.schedule(ledger, study, settling)
    study.last_received_at = ledger.now  # which keeps retention from a study in the middle of its resend


def _enter(
    ledger: Transaction,
    study: StudyRow,
    arrival: ReceivedImage,
    compared: Mapping[StoredCopy, DuplicateKind],
    settling: jobs.QuietTimes,
) -> None:
    conflict, found = study.conflict, set(compared.values())
    was_empty = not ledger.scalar(select(exists().where(SeriesRow.study_id == study.id)))
    patient, is_new_identity = _enter_patient(ledger, study, arrival.instance.patient)
    if not compared and _corrects_freed(ledger, study, arrival, is_new_identity):
        found.add(DuplicateKind.OTHER_IDENTITY)
    is_correction = bool(found & {DuplicateKind.OTHER_IDENTITY, DuplicateKind.OTHER_TAGS})
    if is_correction or DuplicateKind.MOVED in found:
        _describe_study(study, arrival)
    series = _series(ledger, study, arrival, is_correction)
    ledger.execute(insert(InstanceRow), arrival.as_row(study.id, series.id, patient.id, ledger.now))
    for copy, likeness in compared.items():
        if not likeness.keeps_the_copy and likeness is not DuplicateKind.MOVED:
            _forget(ledger, study, copy)
    if was_empty or DuplicateKind.OTHER_IDENTITY in found:
        forget_all_former(ledger, study)
    _withdraw(ledger, study, arrival, found, is_new_identity)
    check_agreement(ledger, study)
    if arrival.accepted_by or is_correction or conflict != study.conflict:
        jobs.schedule(ledger, study, settling)
    study.last_received_at, study.changed_at, study.purged_at = ledger.now, ledger.now, None


def _corrects_freed(
    ledger: Transaction, study: StudyRow, arrival: ReceivedImage, is_new_identity: bool
) -> bool:
    """Say whether this is an image that retention freed, come again with other patient details."""
    instance = arrival.instance
    contradicts = contradicts_freed(ledger, study, instance.patient)
    if not (is_new_identity or contradicts):
        return False
    series, has_files = _find_series(ledger, study, arrival)
    used = ledger.scalars(select(ResultRow.images).filter_by(study_id=study.id)).all()
    was_used = any(instance.sop_instance_uid in images for images in used)
    return was_used or bool(contradicts and series and not has_files)


def _withdraw(
    ledger: Transaction,
    study: StudyRow,
    arrival: ReceivedImage,
    found: Collection[DuplicateKind],
    is_new_identity: bool,
) -> None:
    """Nothing made from the earlier copy of a corrected image may leave."""
    if DuplicateKind.OTHER_IDENTITY in found:
        if is_new_identity:
            ledger.note(study, "Images came again with other patient details.", actor=arrival.sender)
        jobs.cancel(ledger, study)
        results.disown_all(ledger, study, "The patient's details changed after it was made.")
    elif DuplicateKind.OTHER_TAGS in found:
        jobs.cancel(ledger, study, (JobState.RUNNING,))
        why = "An image that it used came again with corrected tags."
        results.disown_users(ledger, study, arrival.instance.sop_instance_uid, why)
    elif DuplicateKind.NEWLY_TAKEN in found:
        jobs.cancel(ledger, study, (JobState.RUNNING,))  # it would miss the file


def _forget(ledger: Transaction, study: StudyRow, copy: StoredCopy) -> None:
    file = ledger.scalars(_FILE, {"path": copy.path}).one()
    ledger.delete(file)
    ledger.execute(delete(SeriesRow).where(SeriesRow.id == file.series_id, ~HAS_FILES))
    forget_if_former(ledger, study, file.patient_id)


def _new_study(ledger: Transaction, arrival: ReceivedImage) -> StudyRow:
    study = StudyRow(
        uid=arrival.instance.study_uid, first_received_at=ledger.now, last_received_at=ledger.now
    )
    _describe_study(study, arrival)
    ledger.add(study)
    ledger.flush()
    return study


def _describe_study(study: StudyRow, arrival: ReceivedImage) -> None:
    header = arrival.header
    study.accession_number, study.dicom_study_id = header.text("AccessionNumber"), header.text("StudyID")
    study.date, study.time = header.code("StudyDate"), header.code("StudyTime")
    study.description = header.text("StudyDescription")
    study.referring_physician = header.text("ReferringPhysicianName")


def _find_series(
    ledger: Transaction, study: StudyRow, arrival: ReceivedImage
) -> tuple[SeriesRow | None, bool]:
    """Also say whether it has files."""
    found = ledger.execute(_SERIES, {"study_id": study.id, "uid": arrival.instance.series_uid}).first()
    return (found[0], found[1]) if found else (None, False)


def _series(ledger: Transaction, study: StudyRow, arrival: ReceivedImage, is_correction: bool) -> SeriesRow:
    known, has_files = _find_series(ledger, study, arrival)
    series, header = known or SeriesRow(study_id=study.id, uid=arrival.instance.series_uid), arrival.header
    if is_correction or not has_files:
        series.modality = arrival.instance.modality
        series.number, series.description = header.code("SeriesNumber"), header.text("SeriesDescription")
    if not has_files:
        series.accepted_by, series.priority = [], None
        ledger.note(study, f"Series {series.number or series.uid} began to arrive.", actor=arrival.sender)
        ledger.audit(arrival.sender, "sent", study.uid, f"Series {series.uid}")
    if known and not has_files and arrival.accepted_by:
        _describe_study(study, arrival)  # it may have been corrected since it was freed
    _widen(series, arrival)
    ledger.add(series)
    ledger.flush()
    return series


def _widen(series: SeriesRow, arrival: ReceivedImage) -> None:
    series.priority = max((p for p in (series.priority, arrival.priority) if p is not None), default=None)
    series.accepted_by = sorted(arrival.accepted_by.union(series.accepted_by))


# MERGED: Images that come again in another study. The newest study wins, and the old one gets no result of them.  # noqa: E501


MOVED = "Images that it used were moved to another study."


def move_stored(
    ledger: Transaction, copy: StoredCopy, arrival: ReceivedImage, settling: jobs.QuietTimes
) -> None:
    file = ledger.scalars(select(InstanceRow).filter_by(path=copy.path)).one()
    study, series = ledger.touch_study(file.study_id), ledger.get_one(SeriesRow, file.series_id)
    ledger.delete(file)
    forget_if_former(ledger, study, file.patient_id)
    _leave(ledger, study, series, arrival, settling)


def move_freed(ledger: Transaction, arrival: ReceivedImage, settling: jobs.QuietTimes) -> None:
    """After retention there are no pixels to compare, so the UIDs of series and image must do as proof."""
    instance = arrival.instance
    twins = select(SeriesRow, HAS_FILES, StudyRow).join_from(SeriesRow, StudyRow)
    twins = twins.where(SeriesRow.uid == instance.series_uid, StudyRow.uid != instance.study_uid)
    for series, has_files, study in ledger.execute(twins).all():
        made = results.made_from(ledger, study, series.uid)
        if any(instance.sop_instance_uid in row.images for row in made) or not (made or has_files):
            _leave(ledger, study, series, arrival, settling)


def _leave(
    ledger: Transaction, study: StudyRow, series: SeriesRow, arrival: ReceivedImage, settling: jobs.QuietTimes
) -> None:
    """A PACS moves a series whole but may resend only part, so what remains of it is in doubt too."""
    remaining = update(InstanceRow).filter_by(series_id=series.id, is_left_behind=False)
    ledger.execute(remaining.values(is_left_behind=True))
    ledger.note_once(
        study,
        f"Images of series {series.number or series.uid} were moved to study {arrival.instance.study_uid}. "
        "Any that remain are not analysed until they are sent again.",
        arrival.sender,
    )
    jobs.cancel(ledger, study, (JobState.RUNNING,))
    for row in results.made_from(ledger, study, series.uid):
        results.disown(ledger, row, MOVED)
    ledger.execute(delete(SeriesRow).where(SeriesRow.id == series.id, ~HAS_FILES))
    check_agreement(ledger, study)
    jobs.schedule(ledger, study, settling)


# MERGED: The identities that a study's images carry, or carried before retention freed them.


_PATIENT_HAS_FILES = exists().where(InstanceRow.patient_id == PatientRow.id)


def _enter_patient(ledger: Transaction, study: StudyRow, patient: Patient) -> tuple[PatientRow, bool]:
    """Return an identity's row, and whether it is new to the study."""
    # Compared here: given the name too, a database may search every "Anonymous" that it holds.
    for known in _rows(ledger, study):
        if _as_patient(known) == patient:
            return known, False
    row = PatientRow(study_id=study.id, patient_id=patient.id, issuer=patient.issuer, name=patient.name)
    row.folded_name, row.birth_date, row.sex = patient.name.casefold(), patient.birth_date, patient.sex
    ledger.add(row)
    ledger.flush()
    return row, True


def contradicts_freed(ledger: Transaction, study: StudyRow, patient: Patient) -> bool:
    return any(
        find_conflict([_as_patient(row), patient]) for row in _rows(ledger, study, ~_PATIENT_HAS_FILES)
    )


def forget_all_former(ledger: Transaction, study: StudyRow) -> None:
    ledger.execute(delete(PatientRow).where(PatientRow.study_id == study.id, ~_PATIENT_HAS_FILES))


def forget_if_former(ledger: Transaction, study: StudyRow, row_id: int) -> None:
    """The last one stays, so that an emptied study can still be found by its patient."""
    if len(_rows(ledger, study)) > 1:
        ledger.execute(delete(PatientRow).where(PatientRow.id == row_id, ~_PATIENT_HAS_FILES))


def check_agreement(ledger: Transaction, study: StudyRow) -> None:
    conflict = find_conflict([_as_patient(row) for row in _rows(ledger, study)])
    if conflict and conflict != study.conflict:
        ledger.note(study, f"{conflict} Nothing is analysed or sent until they agree.")
        jobs.cancel(ledger, study)
    elif study.conflict and not conflict:
        ledger.note(study, "Its images agree on the patient again.")
    study.conflict = conflict


def _rows(ledger: Transaction, study: StudyRow, *conditions: ColumnElement[bool]) -> Sequence[PatientRow]:
    rows = select(PatientRow).filter_by(study_id=study.id).where(*conditions)
    return sorted(ledger.scalars(rows), key=lambda row: row.id)


def _as_patient(row: PatientRow) -> Patient:
    return Patient(row.patient_id, row.issuer, row.name, row.birth_date, row.sex)
