"""Taking images out of a study: because a peer's rejection note names them, or because a person says so."""

from collections.abc import Collection, Sequence

from sqlalchemy import select

from analyzers.output import counted
from node.ledger import identity, images, jobs, results
from node.ledger.database import Transaction
from node.ledger.jobs import QuietTimes
from node.ledger.notices import explain_retraction
from node.ledger.tables import (
    DiscardRow,
    InstanceRow,
    PatientRow,
    RejectedImageRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import CommitmentState, Event, JobState, Reason, ResultState, allows
from node.patients import disagree, patient_in
from sr_templates.types import RejectionReason


def record_rejection_note(
    ledger: Transaction,
    study_uid: str,
    uids: Collection[str],
    rejection: RejectionReason,
    sender: str,
    peers: Collection[str],
    times: QuietTimes,
) -> None:
    """Apply a note from `sender`, which may be any of `peers`. The images that it names may arrive later."""
    if not (new := set(uids) - results.rejected_uids(ledger, study_uid)):
        return
    ledger.add_all(RejectedImageRow(study_uid=study_uid, sop_instance_uid=uid) for uid in new)
    summary = f"A rejection note names {counted(len(new), 'object')}. Reason: {rejection}."
    ledger.audit(sender, "rejected", study_uid, summary)
    if (study := ledger.find_study(study_uid)) is None:
        return
    ledger.note(study, summary, sender)
    _reject_own_objects(ledger, study, new, rejection, peers)
    affected = [row for row in results.with_objects(ledger, study) if not new.isdisjoint(row.images)]
    for row in affected:
        results.invalidate(ledger, row, Reason.IMAGES_REJECTED)
    for series in identity.copied_series(ledger, study):  # the note says which of the two studies is wrong
        if any(row in affected for row in results.made_from(ledger, study, series)):
            series.copied_to = None
    if (files := [file for file in _files(ledger, study) if file.sop_instance_uid in new]) or affected:
        _remove(ledger, study, files, times)


def _reject_own_objects(
    ledger: Transaction,
    study: StudyRow,
    uids: Collection[str],
    rejection: RejectionReason,
    peers: Collection[str],
) -> None:
    """A peer that rejects any part of a valid result retracts it, so the other destinations are told too."""
    for row in results.of_study(ledger, study):
        named = [delivery for delivery in row.deliveries if delivery.object.sop_instance_uid in uids]
        for delivery in named:
            if delivery.destination in peers and allows(delivery.state, Event.REJECTED_BY_PEER):
                ledger.apply(delivery, Event.REJECTED_BY_PEER)
                if delivery.commitment is CommitmentState.AWAITED:
                    ledger.apply(delivery, Event.COMMITMENT_ABANDONED)
        if row.state is ResultState.CURRENT and any(obj.sop_instance_uid in uids for obj in row.objects):
            row.rejection = rejection
            row.explain(explain_retraction(rejection, Reason.REJECTED_BY_PEER))
            results.demote(ledger, row, Event.RETRACTED, row.note)


def keep_patient(ledger: Transaction, study: StudyRow, chosen: PatientRow) -> int:
    """Remove the images that contradict the chosen patient, and return how many they were."""
    others = {
        row.id: row.details
        for row in identity.patient_rows(ledger, study)
        if disagree(row.details, chosen.details)
    }
    identity.remember_former(study, others.values(), chosen.details)
    for row in results.with_objects(ledger, study):
        if row.header is None or disagree(patient_in(row.header), chosen.details):
            results.invalidate(ledger, row, Reason.PATIENT_CHANGED)
    if study.header and disagree(patient_in(study.header), chosen.details):
        study.header = None
    files = [file for file in _files(ledger, study) if file.patient_id in others]
    _remove(ledger, study, files, jobs.AT_ONCE, others)
    return len(files)


def keep_copied_series(ledger: Transaction, study: StudyRow) -> None:
    """The images are this patient's.

    If the other study has them with new UIDs, it is a copy, such as an anonymised one, and is left alone.
    If it has the same series, they have been moved back from there.
    """
    for series in identity.copied_series(ledger, study):
        same = select(SeriesRow).join(StudyRow).where(StudyRow.uid == series.copied_to)
        if old_series := ledger.scalar(same.where(SeriesRow.uid == series.uid)):
            _finish_move(ledger, old_series, study)
        else:
            study.accepted_copies = [*study.accepted_copies, str(series.copied_to)]
        series.copied_to = None
    _analyse_again(ledger, study, jobs.AT_ONCE)


def _finish_move(ledger: Transaction, series: SeriesRow, new_study: StudyRow) -> None:
    """Only the files that the new study has too are deleted, since it may have been sent part of a series."""
    old_study = ledger.get_one(StudyRow, series.study_id)
    patient = identity.fullest_patient(ledger, new_study)
    identity.remember_former(new_study, identity.all_patients(ledger, old_study), patient)
    arrived = {file.sop_instance_uid for file in _files(ledger, new_study)}
    files = [
        f for f in _files(ledger, old_study) if f.series_id == series.id and f.sop_instance_uid in arrived
    ]
    _delete_files(ledger, old_study, files)
    images.leave_study(ledger, series, new_study, "node", jobs.AT_ONCE)


def remove_copied_series(ledger: Transaction, study: StudyRow) -> int:
    """The images are the other study's patient's. Return how many of them were still stored."""
    copied = {series.id: series for series in identity.copied_series(ledger, study)}
    for series in copied.values():
        for row in results.made_from(ledger, study, series):
            results.invalidate(ledger, row, Reason.IMAGES_MOVED)
        series.copied_to = None
    files = [file for file in _files(ledger, study) if file.series_id in copied]
    _remove(ledger, study, files, jobs.AT_ONCE)
    identity.drop_empty_series(ledger, study, copied)  # retention may have freed their files
    return len(files)


def _files(ledger: Transaction, study: StudyRow) -> Sequence[InstanceRow]:
    return ledger.scalars(select(InstanceRow).filter_by(study_id=study.id)).all()


def _remove(
    ledger: Transaction,
    study: StudyRow,
    files: Sequence[InstanceRow],
    times: QuietTimes,
    patient_ids: Collection[int] = (),
) -> None:
    """Delete files' rows and the given patients' rows, and have what remains analysed again."""
    _delete_files(ledger, study, files, patient_ids)
    identity.drop_empty_series(ledger, study, {file.series_id for file in files})
    _analyse_again(ledger, study, times)


def _analyse_again(ledger: Transaction, study: StudyRow, times: QuietTimes) -> None:
    jobs.cancel(ledger, study, (JobState.RUNNING,))
    jobs.update_conflict(ledger, study)
    jobs.schedule(ledger, study, times)


def _delete_files(
    ledger: Transaction, study: StudyRow, files: Sequence[InstanceRow], patient_ids: Collection[int] = ()
) -> None:
    ledger.add_all(DiscardRow(path=file.path) for file in files)
    for file in files:
        ledger.delete(file)
    unused = (
        PatientRow.id.in_({*patient_ids, *(file.patient_id for file in files)}) & ~identity.PATIENT_HAS_FILES
    )
    for row in identity.patient_rows(ledger, study, unused):
        if len(identity.patient_rows(ledger, study)) > 1:  # the last stays, so that the study can be found
            ledger.delete(row)
