"""Sends an upload's images to each destination that its results have been released to.

The images are the objects of one `NoticeRow`, so the outbox retries, parks and cancels them like any other,
and stops them while the study is blocked or has changed. The objects refer to the images' own files.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Row, delete, select

from node.ledger.database import Transaction
from node.ledger.notices import StudyOutput, output_of
from node.ledger.tables import (
    IMAGE,
    DeliveryRow,
    InstanceRow,
    NoticeRow,
    ObjectRow,
    ResultRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import DeliveryState, Event, Reason
from sr_templates.types import NoticeKind

SAME_UID = "Some images are not sent, because images of another study have the same UIDs."
_NO_REVISION = -1  # no study has it, so nothing is sent
_RELEASED = (DeliveryState.PENDING, DeliveryState.SENT, DeliveryState.PARKED)

_Files = Mapping[str, Row[*tuple[Any, ...]]]  # by SOP Instance UID


def follow_results(ledger: Transaction, study: StudyRow, resend_to: str | None = None) -> None:
    """Make the images' deliveries match the stored files, and the deliveries of the valid results.

    A delivery that a person cancelled stays so, unless they now ask to `resend_to` its destination.
    """
    if not study.sends_images:
        return
    files = _uploaded_files(ledger, study)
    _forget_replaced(ledger, study, files)
    output = output_of(ledger, study)
    valid = [row for row in output.sendable if isinstance(row, ResultRow)]
    released = {
        d.destination: d.is_requested for row in valid for d in row.deliveries if d.state in _RELEASED
    }
    notice = next((row for row in output.notices if row.kind is NoticeKind.IMAGES), None)
    if notice is None and released and files:
        notice = NoticeRow(
            study=study, kind=NoticeKind.IMAGES, reasons=[], subjects=[], created_at=ledger.now
        )
    if notice is None:
        return
    notice.revision = study.revision if released else _NO_REVISION
    ledger.add(notice)
    if released:
        _add_objects(output, notice, files)
    for obj in (obj for obj in notice.objects if not obj.is_purged):
        for destination, is_requested in released.items():
            _address(ledger, obj, destination, is_requested, is_resend=destination == resend_to)


def _uploaded_files(ledger: Transaction, study: StudyRow) -> _Files:
    """Of two files with one UID, keep the later, as WADO-RS does."""
    files = select(InstanceRow.sop_instance_uid, InstanceRow.sop_class_uid, InstanceRow.path, SeriesRow.uid)
    files = files.join(SeriesRow).where(InstanceRow.study_id == study.id, ~InstanceRow.is_left_behind)
    return {
        row[0]: row for row in ledger.execute(files.where(SeriesRow.is_uploaded).order_by(InstanceRow.id))
    }


def _forget_replaced(ledger: Transaction, study: StudyRow, files: _Files) -> None:
    """An image that was corrected, moved or rejected is not sent. A freed one stays on record."""
    for obj in ledger.scalars(select(ObjectRow).filter_by(study_id=study.id, kind=IMAGE)).all():
        file = files.get(obj.sop_instance_uid)
        if file.path != obj.path if file else not obj.is_purged:
            ledger.execute(delete(ObjectRow).filter_by(id=obj.id))
            ledger.expire_all()


def _add_objects(output: StudyOutput, notice: NoticeRow, files: _Files) -> None:
    known = {obj.sop_instance_uid for obj in notice.objects}
    for uid, sop_class_uid, path, series_uid in (file for uid, file in files.items() if uid not in known):
        if output.ledger.scalar(select(ObjectRow.id).filter_by(sop_instance_uid=uid)):
            output.ledger.note_once(output.study, SAME_UID, "node")
            continue
        obj = ObjectRow(study_id=output.study.id, kind=IMAGE, path=path, series_uid=series_uid, deliveries=[])
        obj.sop_instance_uid, obj.sop_class_uid = uid, sop_class_uid
        notice.objects.append(obj)


def _address(
    ledger: Transaction, obj: ObjectRow, destination: str, is_requested: bool, *, is_resend: bool
) -> None:
    delivery = next((each for each in obj.deliveries if each.destination == destination), None)
    if delivery is None:
        delivery = DeliveryRow(destination=destination, state=DeliveryState.PENDING, due_at=ledger.now)
        delivery.is_requested = is_requested
        obj.deliveries.append(delivery)
    elif delivery.state is DeliveryState.CANCELLED and (
        is_resend or delivery.reason_code is not Reason.CANCELLED_BY_ADMIN
    ):
        ledger.apply(delivery, Event.SEND_REQUESTED)
        delivery.explain(None)
        delivery.is_requested |= is_requested
