"""What happened to a study, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from sqlalchemy import func, select

from analyzers.results import Status
from node.assignments import Standing
from node.errors import UnknownStudyError
from node.ledger import images
from node.ledger.database import Transaction
from node.ledger.tables import (
    DeliveryRow,
    DeliveryState,
    EventRow,
    InstanceRow,
    JobRow,
    JobState,
    ObjectRow,
    PatientRow,
    ResultRow,
    SeriesRow,
    StudyRow,
)

FLAG_ADVICE = "A destination holds a result that no longer stands."


class StudyState(StrEnum):
    SETTLING = "settling"
    QUEUED = "queued"
    ANALYSING = "analysing"
    SENDING = "sending"
    HELD = "held"
    PARKED = "parked"
    DONE = "done"
    DECLINED = "declined"
    FLAGGED = "flagged"
    FAILED = "failed"
    BLOCKED = "blocked"
    IGNORED = "ignored"

    @property
    def is_final(self) -> bool:
        """Nothing more will happen without new images or a command."""
        return self not in (StudyState.SETTLING, StudyState.QUEUED, StudyState.ANALYSING, StudyState.SENDING)


@dataclass(frozen=True)
class SeriesReport:
    uid: str
    number: str
    modality: str
    description: str
    is_usable: bool
    images: int


@dataclass(frozen=True)
class DeliveryReport:
    destination: str
    state: DeliveryState
    note: str | None
    objects: int


@dataclass(frozen=True)
class ResultReport:
    analyzer: str
    status: Status
    reason: str | None
    standing: Standing
    note: str | None
    version: int | None
    is_confirmed: bool  # for the study as it is now
    warnings: Sequence[str]
    inputs: Mapping[str, Mapping[str, str]]  # role: the series' uid and label
    passed_over: Mapping[str, str]
    measurements: Mapping[str, Mapping[str, float]]
    scores: Sequence[Mapping[str, Any]]  # as in result.json, each with its summary
    held_back: tuple[str, ...]  # the models whose research scores wait
    folder: Path | None  # of its objects, relative to the data directory
    deliveries: tuple[DeliveryReport, ...]


@dataclass(frozen=True)
class Event:
    at: datetime
    actor: str
    message: str


@dataclass(frozen=True)
class StudyReport:
    uid: str
    accession_number: str
    description: str
    patient_ids: tuple[str, ...]
    received_at: datetime
    state: StudyState
    reason: str | None
    series: tuple[SeriesReport, ...]
    results: tuple[ResultReport, ...]  # oldest first
    events: tuple[Event, ...]


def find(ledger: Transaction, uid_or_accession: str) -> StudyRow:
    matches = (StudyRow.uid == uid_or_accession) | (StudyRow.accession_number == uid_or_accession)
    studies = ledger.scalars(select(StudyRow).where(matches).limit(10)).all() if uid_or_accession else []
    if not studies:
        raise UnknownStudyError("No study has that UID or accession number. See `parenchyma studies list`.")
    if len(studies) > 1:
        uids = ", ".join(study.uid for study in studies)
        raise UnknownStudyError(f"Several studies have that accession number. Give one UID: {uids}.")
    return studies[0]


def latest(ledger: Transaction, limit: int, patient_id: str | None = None) -> list[StudyReport]:
    studies = select(StudyRow).order_by(StudyRow.last_received_at.desc()).limit(limit)
    if patient_id is not None:
        studies = studies.where(StudyRow.id.in_(select(PatientRow.study_id).filter_by(patient_id=patient_id)))
    return [report(ledger, study) for study in ledger.scalars(studies).all()]


def report(ledger: Transaction, study: StudyRow) -> StudyReport:
    rows = ledger.scalars(select(ResultRow).filter_by(study_id=study.id).order_by(ResultRow.id)).all()
    results = tuple(_result(ledger, row) for row in rows)
    events = ledger.scalars(select(EventRow).filter_by(study_id=study.id).order_by(EventRow.id)).all()
    patient_ids = ledger.scalars(select(PatientRow.patient_id).filter_by(study_id=study.id).distinct()).all()
    state, reason = _state(ledger, study, results)
    return StudyReport(
        study.uid,
        study.accession_number,
        study.description,
        tuple(sorted(patient_ids)),
        study.last_received_at,
        state,
        " ".join(filter(None, [reason, _held_back_advice(results)])) or None,
        _series(ledger, study),
        results,
        tuple(Event(event.at, event.actor, event.message) for event in events),
    )


def _state(
    ledger: Transaction, study: StudyRow, results: Sequence[ResultReport]
) -> tuple[StudyState, str | None]:
    job = ledger.scalar(select(JobRow).filter_by(study_id=study.id).order_by(JobRow.id.desc()).limit(1))
    if study.conflict:
        return StudyState.BLOCKED, f"{study.conflict} Correct it in the PACS, and send the whole study again."
    if job is None:
        return StudyState.IGNORED, "No analyzer takes images of this kind."
    if job.state is JobState.SETTLING:
        return StudyState.SETTLING, f"It waits for more images until {job.ready_at.astimezone():%H:%M:%S}."
    by_job = {
        JobState.QUEUED: StudyState.QUEUED,
        JobState.RUNNING: StudyState.ANALYSING,
        JobState.FAILED: StudyState.FAILED,
    }
    if job.state in by_job:
        return by_job[job.state], job.reason
    reason = job.reason if images.has_images(ledger, study) else "Its images were moved to another study."
    return _state_of_results(results) or (StudyState.IGNORED, reason)


def _state_of_results(results: Sequence[ResultReport]) -> tuple[StudyState, str | None] | None:
    current = [result for result in results if result.standing is Standing.CURRENT]
    deliveries = {d.state: d.note for result in current for d in result.deliveries}
    sendable = {d.state for result in current if result.is_confirmed for d in result.deliveries}
    reasons = {result.status: result.reason for result in reversed(current)}
    flags = [result.note for result in results if result.standing is Standing.FLAGGED]
    withheld = [result.note for result in results if result.standing is Standing.WITHHELD]
    in_order = (
        (DeliveryState.PENDING in sendable, StudyState.SENDING, deliveries.get(DeliveryState.PENDING)),
        (Status.FAILED in reasons, StudyState.FAILED, reasons.get(Status.FAILED)),
        (DeliveryState.PARKED in deliveries, StudyState.PARKED, deliveries.get(DeliveryState.PARKED)),
        (
            DeliveryState.HELD in deliveries,
            StudyState.HELD,
            "`parenchyma studies release` sends its results.",
        ),
        (bool(flags), StudyState.FLAGGED, " ".join(filter(None, [FLAG_ADVICE, *flags[-1:], *withheld]))),
        (deliveries.keys() == {DeliveryState.HELD_BACK}, StudyState.HELD, None),
        (Status.DONE in reasons, StudyState.DONE, None),
        (Status.DECLINED in reasons, StudyState.DECLINED, reasons.get(Status.DECLINED)),
    )
    return next(((state, reason) for applies, state, reason in in_order if applies), None)


def _held_back_advice(results: Sequence[ResultReport]) -> str | None:
    current = (result for result in results if result.standing is Standing.CURRENT)
    if not (models := ", ".join(model for result in current for model in result.held_back)):
        return None
    return (
        f"A research score was held back. To send it, set research_scores to true or [{models}], "
        "restart the node, and run `parenchyma studies release --research` on this study."
    )


def _series(ledger: Transaction, study: StudyRow) -> tuple[SeriesReport, ...]:
    images = select(func.count()).where(InstanceRow.series_id == SeriesRow.id).scalar_subquery()
    rows = ledger.execute(
        select(SeriesRow, images).where(SeriesRow.study_id == study.id).order_by(SeriesRow.id)
    )
    return tuple(
        SeriesReport(s.uid, s.number, s.modality, s.description, bool(s.accepted_by), n) for s, n in rows
    )


def _result(ledger: Transaction, row: ResultRow) -> ResultReport:
    kind = (DeliveryRow.destination, DeliveryRow.state, DeliveryRow.note)
    counts = select(*kind, func.count()).join(DeliveryRow.object).where(ObjectRow.result_id == row.id)
    path = ledger.scalar(select(ObjectRow.path).filter_by(result_id=row.id).limit(1))
    models = (
        select(ObjectRow.research_model).filter_by(result_id=row.id).distinct().join(ObjectRow.deliveries)
    )
    held_back = ledger.scalars(models.where(DeliveryRow.state == DeliveryState.HELD_BACK))
    return ResultReport(
        analyzer=row.analyzer,
        status=row.status,
        reason=row.reason,
        standing=row.standing,
        note=row.note,
        version=row.version,
        is_confirmed=row.revision == row.study.revision,
        warnings=row.warnings,
        inputs=row.inputs,
        passed_over=row.passed_over,
        measurements=row.measurements,
        scores=row.scores,
        held_back=tuple(sorted(filter(None, held_back))),
        folder=Path(path).parent if path else None,
        deliveries=tuple(DeliveryReport(*found) for found in ledger.execute(counts.group_by(*kind))),
    )
