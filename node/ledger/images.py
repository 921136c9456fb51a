"""Recording a received image, and what a resent, corrected or moved image does to its study's results."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from sqlalchemy import bindparam, delete, exists, insert, select, update

from analyzers.dicom.headers import Header
from analyzers.dicom.instances import Instance
from node.ledger import identity, jobs, results
from node.ledger.database import Transaction
from node.ledger.identity import PATIENT_HAS_FILES, SERIES_IS_PRESENT
from node.ledger.jobs import HAS_FILES, QuietTimes
from node.ledger.tables import InstanceRow, PatientRow, RejectedImageRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import JobState, Reason, ResultState
from node.patients import disagree, is_clerical_change

_COPIES = (
    select(InstanceRow.path, StudyRow.uid, InstanceRow.sender)
    .join(StudyRow)
    .where(InstanceRow.sop_instance_uid == bindparam("uid"))
)
_FILE = select(InstanceRow).filter_by(path=bindparam("path"))
_SERIES = select(SeriesRow, HAS_FILES).filter_by(study_id=bindparam("study_id"), uid=bindparam("uid"))
_IS_STORED = select(exists().where(InstanceRow.path == bindparam("path")))
IS_REJECTED = exists().where(
    RejectedImageRow.study_uid == bindparam("study_uid"),
    RejectedImageRow.sop_instance_uid == bindparam("image"),
)


@dataclass(frozen=True)
class ReceivedImage:
    """An object whose file is synced to disk, and that is about to be recorded."""

    instance: Instance
    header: Header
    path: str
    size_bytes: int
    sender: str
    accepted_by: frozenset[str]  # the analyzers that could use it
    is_quick: bool  # all of them are
    priority: int | None  # None if no rule takes it
    first_sender: str | None = None  # who sent the copy that it corrects, if a rule takes only that sender
    is_uploaded: bool = False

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
    """A stored file with the same SOP Instance UID as a received image."""

    path: str
    study_uid: str
    sender: str


class DuplicateKind(Enum):
    """How a received image compares with a stored copy."""

    SAME = auto()
    NEWLY_ROUTED = auto()  # the same, but a rule takes it from this sender and did not from the first
    OTHER_PATIENT = auto()
    OTHER_TAGS = auto()
    COPY_UNREADABLE = auto()
    MOVED = auto()  # the same pixels, in another study
    UNRELATED = auto()  # only the UID is the same, so both are kept

    @property
    def keeps_the_copy(self) -> bool:
        return self in (DuplicateKind.SAME, DuplicateKind.UNRELATED)


Comparisons = Mapping[StoredCopy, DuplicateKind]


class CopiesChangedError(Exception):
    """Another sender, retention or a deletion added or removed a copy after the comparison."""


def copies(ledger: Transaction, sop_instance_uid: str) -> set[StoredCopy]:
    return {StoredCopy(*row) for row in ledger.connection().execute(_COPIES, {"uid": sop_instance_uid})}


def is_stored(ledger: Transaction, path: str) -> bool:
    return bool(ledger.connection().scalar(_IS_STORED, {"path": path}))


def record(ledger: Transaction, image: ReceivedImage, compared: Comparisons, times: QuietTimes) -> bool:
    """Record an image, given how it compares with each of its copies. Say whether its file must be kept."""
    instance = image.instance
    if ledger.scalar(
        select(IS_REJECTED), {"study_uid": instance.study_uid, "image": instance.sop_instance_uid}
    ):
        return False
    study = ledger.find_study(instance.study_uid)
    if copies(ledger, instance.sop_instance_uid) != compared.keys():
        raise CopiesChangedError
    if study and (same := [copy for copy, kind in compared.items() if kind is DuplicateKind.SAME]):
        _record_duplicate(ledger, study, image, same[0], times)
        return False
    study, also_in = study or _new_study(ledger, image), None
    for series, copy in _earlier_places(ledger, image, compared):
        old_study = ledger.get_one(StudyRow, series.study_id)
        if _why_not_a_correction(ledger, old_study, image):
            also_in = old_study
            continue
        identity.remember_former(study, identity.all_patients(ledger, old_study), instance.patient)
        if copy:
            _drop_file(ledger, copy)
        leave_study(ledger, series, study, image.sender, times)
    _add_image(ledger, study, image, compared, times, also_in)
    return True


def _record_duplicate(
    ledger: Transaction, study: StudyRow, image: ReceivedImage, same: StoredCopy, times: QuietTimes
) -> None:
    """A duplicate starts no job, unless it shows that the stored image may be analysed after all."""
    file = ledger.scalars(_FILE, {"path": same.path}).one()
    series = ledger.get_one(SeriesRow, file.series_id)
    if file.is_left_behind or (series.priority is None and image.priority is not None):
        file.is_left_behind = series.has_left = False
        _add_routing(series, image)
        jobs.schedule(ledger, study, times)
    study.last_received_at = ledger.now  # so that retention does not free a study while it is being resent


def _add_image(
    ledger: Transaction,
    study: StudyRow,
    image: ReceivedImage,
    compared: Comparisons,
    times: QuietTimes,
    also_in: StudyRow | None,
) -> None:
    """If the image's other patient is not taken as a correction, both copies stay, for a person to choose.

    `also_in` is the other study that keeps the image for that reason.
    """
    conflict, kinds = study.conflict, set(compared.values())
    was_empty = not ledger.scalar(select(exists().where(SeriesRow.study_id == study.id, SERIES_IS_PRESENT)))
    patient, is_new_patient = identity.find_or_add(ledger, study, image.instance.patient)
    if not compared and _corrects_freed_image(ledger, study, image, is_new_patient):
        kinds.add(DuplicateKind.OTHER_PATIENT)
    if doubt := _why_not_a_correction(ledger, study, image):
        kinds.discard(DuplicateKind.OTHER_PATIENT)
        ledger.note_once(study, doubt, image.sender)
    elif DuplicateKind.OTHER_PATIENT in kinds:
        identity.remember_former(study, identity.all_patients(ledger, study), patient.details)
    is_correction = bool(kinds & {DuplicateKind.OTHER_PATIENT, DuplicateKind.OTHER_TAGS})
    if is_correction or DuplicateKind.MOVED in kinds:
        _copy_study_tags(study, image)
    series = _update_series(ledger, study, image, is_correction)
    if also_in:
        identity.mark_copied(study, series, also_in)
    ledger.execute(insert(InstanceRow), image.as_row(study.id, series.id, patient.id, ledger.now))
    for copy, kind in compared.items():
        if kind in kinds and not kind.keeps_the_copy and kind is not DuplicateKind.MOVED:
            identity.drop_empty_series(ledger, study, [_drop_file(ledger, copy).series_id])
    if (was_empty and not doubt) or DuplicateKind.OTHER_PATIENT in kinds:
        ledger.execute(delete(PatientRow).where(PatientRow.study_id == study.id, ~PATIENT_HAS_FILES))
    _invalidate_results(ledger, study, image, kinds, is_new_patient)
    jobs.update_conflict(ledger, study)
    if image.accepted_by or is_correction or conflict != study.conflict:
        jobs.schedule(ledger, study, times)
    ledger.touch_study(study.id)
    study.last_received_at, study.purged_at = ledger.now, None


def _why_not_a_correction(ledger: Transaction, study: StudyRow, image: ReceivedImage) -> str | None:
    """Say why an image may not give a study's scan to another patient until a person agrees."""
    patient = image.instance.patient
    if identity.is_former(study, patient):  # it may be a scanner's stale copy
        return "Images came again under a patient that they were corrected from."
    # An outside CD may have another hospital's patient ID, under which not even a withdrawal may be filed.
    was_sent = image.is_uploaded and any(row.offered_at for row in results.with_objects(ledger, study))
    if was_sent and any(disagree(row.details, patient) for row in identity.patient_rows(ledger, study)):
        return "Images were uploaded under another patient than the one that has the result."
    return None


def _corrects_freed_image(
    ledger: Transaction, study: StudyRow, image: ReceivedImage, is_new_patient: bool
) -> bool:
    """Say whether this is an image that retention freed, sent again with other patient details."""
    patient = image.instance.patient
    freed = [row.details for row in identity.patient_rows(ledger, study, ~PATIENT_HAS_FILES)]
    contradicts = any(disagree(each, patient) for each in freed)
    is_clerical = any(each != patient and is_clerical_change(each, patient) for each in freed)
    if not contradicts and (is_clerical or not is_new_patient):
        return False
    series, has_files = _find_series(ledger, study, image)
    used = ledger.scalars(select(ResultRow.images).filter_by(study_id=study.id)).all()
    was_used = any(image.instance.sop_instance_uid in uids for uids in used)
    return was_used or bool(contradicts and series and not has_files)


def _invalidate_results(
    ledger: Transaction,
    study: StudyRow,
    image: ReceivedImage,
    kinds: Collection[DuplicateKind],
    is_new_patient: bool,
) -> None:
    """Nothing that was made from the earlier copy of a corrected image may be sent."""
    if DuplicateKind.OTHER_PATIENT in kinds:
        if is_new_patient:
            ledger.note(study, "Images were sent again with other patient details.", actor=image.sender)
        jobs.cancel(ledger, study)
        study.header = None  # no notice may name the former patient either
        for row in results.with_objects(ledger, study):
            results.invalidate(ledger, row, Reason.PATIENT_CHANGED)
    elif DuplicateKind.OTHER_TAGS in kinds:
        jobs.cancel(ledger, study, (JobState.RUNNING,))
        for row in results.with_objects(ledger, study):
            if row.state is ResultState.CURRENT and image.instance.sop_instance_uid in row.images:
                results.invalidate(ledger, row, Reason.TAGS_CORRECTED)
    elif DuplicateKind.NEWLY_ROUTED in kinds:
        jobs.cancel(ledger, study, (JobState.RUNNING,))  # the file that it was given is being replaced


def _earlier_places(
    ledger: Transaction, image: ReceivedImage, compared: Comparisons
) -> Iterator[tuple[SeriesRow, StoredCopy | None]]:
    """Yield each series of another study that had this image, with its file unless retention freed it."""
    for copy in (copy for copy, kind in compared.items() if kind is DuplicateKind.MOVED):
        yield ledger.get_one(SeriesRow, ledger.scalars(_FILE, {"path": copy.path}).one().series_id), copy
    if compared:
        return
    # After retention there are no pixels to compare, so a move is known by its series and instance UIDs.
    instance = image.instance
    elsewhere = select(SeriesRow, HAS_FILES, StudyRow).join_from(SeriesRow, StudyRow)
    elsewhere = elsewhere.where(SeriesRow.uid == instance.series_uid, StudyRow.uid != instance.study_uid)
    for series, has_files, study in ledger.execute(elsewhere.where(~SeriesRow.has_left)).all():
        made = results.made_from(ledger, study, series)
        if any(instance.sop_instance_uid in row.images for row in made) or not (made or has_files):
            yield series, None


def leave_study(
    ledger: Transaction, series: SeriesRow, new_study: StudyRow, actor: str, times: QuietTimes
) -> None:
    """A PACS moves a series whole but may resend only part of it, so the rest is not analysed either."""
    study = ledger.touch_study(series.study_id)
    remaining = update(InstanceRow).filter_by(series_id=series.id, is_left_behind=False)
    ledger.execute(remaining.values(is_left_behind=True))
    ledger.note_once(
        study,
        f"Images of series {series.number or series.uid} were moved to study {new_study.uid}. "
        "Any that remain are not analysed until they are sent again.",
        actor,
    )
    jobs.cancel(ledger, study, (JobState.RUNNING,))
    for row in results.made_from(ledger, study, series):
        results.invalidate(ledger, row, Reason.IMAGES_MOVED)
    identity.mark_left(series)
    identity.drop_empty_series(ledger, study, [series.id])
    jobs.update_conflict(ledger, study)
    jobs.schedule(ledger, study, times)


def _drop_file(ledger: Transaction, copy: StoredCopy) -> InstanceRow:
    ledger.delete(file := ledger.scalars(_FILE, {"path": copy.path}).one())
    # The last patient row stays, so that a study with no images left can still be found by its patient.
    if len(identity.patient_rows(ledger, ledger.get_one(StudyRow, file.study_id))) > 1:
        ledger.execute(delete(PatientRow).where(PatientRow.id == file.patient_id, ~PATIENT_HAS_FILES))
    return file


def _new_study(ledger: Transaction, image: ReceivedImage) -> StudyRow:
    study = StudyRow(uid=image.instance.study_uid, first_received_at=ledger.now, last_received_at=ledger.now)
    _copy_study_tags(study, image)
    ledger.add(study)
    ledger.flush()
    return study


def _copy_study_tags(study: StudyRow, image: ReceivedImage) -> None:
    header = image.header
    study.accession_number, study.dicom_study_id = header.text("AccessionNumber"), header.text("StudyID")
    study.date, study.time = header.code("StudyDate"), header.code("StudyTime")
    study.description = header.text("StudyDescription")
    study.referring_physician = header.text("ReferringPhysicianName")


def _find_series(ledger: Transaction, study: StudyRow, image: ReceivedImage) -> tuple[SeriesRow | None, bool]:
    """Return the image's series, if it is known, and whether it has stored files."""
    found = ledger.execute(_SERIES, {"study_id": study.id, "uid": image.instance.series_uid}).first()
    return (found[0], found[1]) if found else (None, False)


def _update_series(
    ledger: Transaction, study: StudyRow, image: ReceivedImage, is_correction: bool
) -> SeriesRow:
    known, has_files = _find_series(ledger, study, image)
    series, header = known or SeriesRow(study_id=study.id, uid=image.instance.series_uid), image.header
    if is_correction or not has_files:
        series.modality = image.instance.modality
        series.number, series.description = header.code("SeriesNumber"), header.text("SeriesDescription")
    if not has_files:
        series.accepted_by, series.priority, series.is_quick, series.is_uploaded = [], None, True, False
        ledger.note(study, f"Series {series.number or series.uid} began to arrive.", actor=image.sender)
        ledger.audit(image.sender, "sent", study.uid, f"Series {series.uid}")
    if known and not has_files and image.accepted_by:
        _copy_study_tags(study, image)  # they may have been corrected since the series was freed
    series.is_uploaded, series.has_left = series.is_uploaded or image.is_uploaded, False
    _add_routing(series, image)
    ledger.add(series)
    ledger.flush()
    return series


def _add_routing(series: SeriesRow, image: ReceivedImage) -> None:
    series.priority = max((p for p in (series.priority, image.priority) if p is not None), default=None)
    series.accepted_by = sorted(image.accepted_by.union(series.accepted_by))
    series.is_quick &= image.is_quick
