"""A faster way to record the common case: a new image of a known series and a known patient.

It writes what `images.record` would, but its statements are built once and load no ORM objects.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import Row, and_, bindparam, exists, insert, or_, select, update
from sqlalchemy.orm import aliased

from analyzers.dicom.instances import Patient
from node.ledger.database import Transaction
from node.ledger.images import IS_REJECTED, ReceivedImage
from node.ledger.jobs import HAS_FILES
from node.ledger.tables import InstanceRow, JobRow, ObjectRow, PatientRow, SeriesRow, StudyRow
from node.lifecycle import JobState

_OTHER_SERIES, _ANY_JOB = aliased(SeriesRow), aliased(JobRow)
_NEEDS_FULL_PATH = or_(
    exists().where(InstanceRow.sop_instance_uid == bindparam("image")),
    exists().where(ObjectRow.sop_instance_uid == bindparam("image")),
    exists().where(
        _OTHER_SERIES.uid == SeriesRow.uid, _OTHER_SERIES.id != SeriesRow.id, ~_OTHER_SERIES.has_left
    ),
    ~HAS_FILES,
    SeriesRow.has_left,
    IS_REJECTED,
)
_STUDY = select(StudyRow.id).filter_by(uid=bindparam("study_uid"), conflict=None).scalar_subquery()
_KNOWN_ROWS = (
    select(
        *(PatientRow.patient_id, PatientRow.issuer, PatientRow.name, PatientRow.birth_date, PatientRow.sex),
        *(PatientRow.id.label("patient"), SeriesRow.id.label("series"), JobRow.id.label("settling_job")),
        *(SeriesRow.study_id, SeriesRow.accepted_by, SeriesRow.priority, SeriesRow.is_uploaded),
        *(JobRow.opened_at, JobRow.quiet_seconds),
        exists().where(_ANY_JOB.study_id == SeriesRow.study_id).label("has_had_a_job"),
    )
    .join_from(SeriesRow, PatientRow, PatientRow.study_id == SeriesRow.study_id)
    .outerjoin(JobRow, and_(JobRow.study_id == SeriesRow.study_id, JobRow.state == JobState.SETTLING))
    .where(SeriesRow.study_id == _STUDY, SeriesRow.uid == bindparam("series"), ~_NEEDS_FULL_PATH)
)
_NEW_INSTANCE = insert(InstanceRow)
_TOUCH_STUDY = (
    update(StudyRow)
    .filter_by(id=bindparam("study"))
    .values(revision=StudyRow.revision + bindparam("changes"))
)
_RESTART_TIMER = update(JobRow).filter_by(id=bindparam("job"))


def record(ledger: Transaction, images: Sequence[ReceivedImage], max_wait_seconds: float) -> list[bool]:
    """Record the images that are the common case, and say which those were. Write nothing of the others."""
    execute, now = ledger.connection().execute, ledger.now
    files, studies, timers, outcomes = {}, [], [], []
    for image in images:
        uid = image.instance.sop_instance_uid
        keys = {"study_uid": image.instance.study_uid, "series": image.instance.series_uid, "image": uid}
        rows = () if uid in files else execute(_KNOWN_ROWS, keys).all()
        known = next((row for row in rows if _changes_no_known_row(image, row)), None)
        outcomes.append(known is not None)
        if known is None:
            continue
        files[uid] = image.as_row(known.study_id, known.series, known.patient, now)
        changes = 1 if image.accepted_by else 0
        studies.append({"study": known.study_id, "changes": changes, "last_received_at": now})
        if image.accepted_by and known.settling_job:
            deadline = known.opened_at + timedelta(seconds=max_wait_seconds)
            ready_at = min(ledger.after(known.quiet_seconds), deadline)
            timers.append({"job": known.settling_job, "ready_at": ready_at})
    for statement, values in (
        (_NEW_INSTANCE, [*files.values()]),
        (_TOUCH_STUDY, studies),
        (_RESTART_TIMER, timers),
    ):
        if values:
            execute(statement, values)
    return outcomes


def _changes_no_known_row(image: ReceivedImage, known: Row[*tuple[Any, ...]]) -> bool:
    """Say whether the rows of the image's patient, series and job need no update."""
    priority = image.priority
    needs_a_job = image.accepted_by and (known.priority is not None or known.has_had_a_job)
    return (
        image.instance.patient == Patient(*known[:5])
        and (known.is_uploaded or not image.is_uploaded)
        and image.accepted_by.issubset(known.accepted_by)
        and (priority is None or (known.priority is not None and priority <= known.priority))
        and (known.settling_job is not None or not needs_a_job)
    )
