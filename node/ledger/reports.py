"""What happened to a study, as plain values."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import func, select

from analyzers.results import Status
from node.assignments import notes_of
from node.config import Config
from node.errors import UnknownStudyError
from node.ledger import fetches, results, study_state, worklist
from node.ledger.database import Transaction
from node.ledger.notices import deliveries_of
from node.ledger.tables import EventRow, InstanceRow, ObjectRow, PatientRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import CommitmentState, DeliveryState, ResultState, StudyState
from node.routing.router import why_not_routed
from sr_templates.types import OVERLAY_NAME_PREFIX, NoticeKind

_NOTICE_TITLES = {
    NoticeKind.WITHDRAWAL: "Withdrawal page",
    NoticeKind.DECLINED: '"Not analysed" page',
    NoticeKind.REJECTION: "Rejection note",
}


@dataclass(frozen=True)
class SeriesReport:
    uid: str
    number: str
    modality: str
    description: str
    accepted_by: tuple[str, ...]  # the analyzers that could use it
    is_taken: bool  # by a rule, when it came
    passed_over: str | None  # why the rules kept it from the last job
    images: int  # that are still stored
    sample: tuple[str, str] | None  # the path and the sender of one of them


@dataclass(frozen=True)
class DeliveryReport:
    destination: str
    state: DeliveryState
    commitment: CommitmentState | None
    note: str | None
    objects: int


@dataclass(frozen=True)
class PageReport:
    """A report page or a Grad-CAM, still stored."""

    uid: str
    description: str | None
    path: str


@dataclass(frozen=True)
class ResultReport:
    id: int
    made_at: datetime
    analyzer: str
    rule: str | None
    status: Status
    reason: str | None
    standing: ResultState
    note: str | None
    version: int | None
    is_confirmed: bool  # for the study as it is now
    is_superseded: bool  # a decline that a fallback has answered, which people are not shown
    warnings: Sequence[str]
    notes: Sequence[str]
    inputs: Mapping[str, Mapping[str, str]]  # role: the series' uid and label
    passed_over: Mapping[str, str]
    measurements: Mapping[str, Mapping[str, float]]
    scores: Sequence[Mapping[str, Any]]  # as in result.json, each with its summary
    legend: Mapping[str, Any]  # a `node.results.legend.Legend`
    pages: tuple[PageReport, ...]
    held_back: tuple[str, ...]  # the models whose research scores wait
    folder: Path | None  # of its objects, relative to the data directory
    deliveries: tuple[DeliveryReport, ...]


@dataclass(frozen=True)
class NoticeReport:
    kind: NoticeKind
    made_at: datetime
    reason: str
    subjects: int  # the objects that it withdraws or rejects
    deliveries: tuple[DeliveryReport, ...]

    @property
    def title(self) -> str:
        return _NOTICE_TITLES[self.kind]


@dataclass(frozen=True)
class TimelineEntry:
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
    is_purged: bool  # retention has freed its images
    fetched_from: str | None  # the peer, if it is a back-fill
    series: tuple[SeriesReport, ...]
    results: tuple[ResultReport, ...]  # oldest first
    notices: tuple[NoticeReport, ...]
    events: tuple[TimelineEntry, ...]


def find(ledger: Transaction, uid_or_accession: str) -> StudyRow:
    matches = (StudyRow.uid == uid_or_accession) | (StudyRow.accession_number == uid_or_accession)
    studies = ledger.scalars(select(StudyRow).where(matches).limit(10)).all() if uid_or_accession else []
    if not studies:
        raise UnknownStudyError("No study has that UID or accession number. See `parenchyma studies list`.")
    if len(studies) > 1:
        uids = ", ".join(study.uid for study in studies)
        raise UnknownStudyError(f"Several studies have that accession number. Give one UID: {uids}.")
    return studies[0]


def latest(
    ledger: Transaction, limit: int, patient_id: str | None = None, wanted: Collection[StudyState] = ()
) -> list[StudyReport]:
    return [report(ledger, study) for study in worklist.latest_studies(ledger, limit, patient_id, wanted)]


def report(ledger: Transaction, study: StudyRow) -> StudyReport:
    rows = results.of_study(ledger, study)
    superseded = results.superseded_ids(rows)
    found = tuple(_result(row, row.id in superseded) for row in rows if not row.notice)
    events = ledger.scalars(select(EventRow).filter_by(study_id=study.id).order_by(EventRow.id)).all()
    patient_ids = ledger.scalars(select(PatientRow.patient_id).filter_by(study_id=study.id).distinct()).all()
    state, reason = study_state.state_of(ledger, study)
    series, fetch = _series(ledger, study), fetches.of_study(ledger, study)
    return StudyReport(
        uid=study.uid,
        accession_number=study.accession_number,
        description=study.description,
        patient_ids=tuple(sorted(patient_ids)),
        received_at=study.last_received_at,
        state=state,
        reason=" ".join(filter(None, [reason, _held_back_advice(found)])) or None,
        is_purged=bool(series) and not any(each.images for each in series),
        fetched_from=fetch.peer if fetch else None,
        series=series,
        results=found,
        notices=tuple(_notice(row, NoticeKind(row.notice)) for row in rows if row.notice),
        events=tuple(TimelineEntry(event.at, event.actor, event.message) for event in events),
    )


def _held_back_advice(found: Sequence[ResultReport]) -> str | None:
    current = (result for result in found if result.standing is ResultState.CURRENT)
    if not (models := ", ".join(model for result in current for model in result.held_back)):
        return None
    return (
        f"A research score was held back. To send it, set research_scores to true or [{models}], "
        "reload or restart the node, and run `parenchyma studies release --research` on this study "
        "within retention.held_back_days."
    )


def _series(ledger: Transaction, study: StudyRow) -> tuple[SeriesReport, ...]:
    rows = ledger.scalars(select(SeriesRow).filter_by(study_id=study.id).order_by(SeriesRow.id)).all()
    return tuple(_one_series(ledger, row) for row in rows)


def _one_series(ledger: Transaction, row: SeriesRow) -> SeriesReport:
    of_series = InstanceRow.series_id == row.id
    sample = ledger.execute(select(InstanceRow.path, InstanceRow.sender).where(of_series).limit(1)).first()
    return SeriesReport(
        uid=row.uid,
        number=row.number,
        modality=row.modality,
        description=row.description,
        accepted_by=tuple(row.accepted_by),
        is_taken=row.priority is not None,
        passed_over=row.passed_over,
        images=ledger.scalar(select(func.count()).where(of_series)) or 0,
        sample=(sample.path, sample.sender) if sample else None,
    )


def _result(row: ResultRow, is_superseded: bool) -> ResultReport:
    held_back = {d.object.research_model for d in deliveries_of(row) if d.state is DeliveryState.HELD_BACK}
    return ResultReport(
        id=row.id,
        made_at=row.created_at,
        analyzer=row.analyzer,
        rule=row.rule,
        status=row.status,
        reason=row.reason,
        standing=row.standing,
        note=row.note,
        version=row.version,
        is_confirmed=row.revision == row.study.revision,
        is_superseded=is_superseded,
        warnings=row.warnings,
        notes=notes_of(row.legend),
        inputs=row.inputs,
        passed_over=row.passed_over,
        measurements=row.measurements,
        scores=row.scores,
        legend=row.legend or {},
        pages=tuple(
            PageReport(o.sop_instance_uid, o.description, o.path) for o in row.objects if _is_page(o)
        ),
        held_back=tuple(sorted(filter(None, held_back))),
        folder=next((Path(obj.path).parent for obj in row.objects if not obj.is_purged), None),
        deliveries=_deliveries(row),
    )


def _is_page(obj: ObjectRow) -> bool:
    return (
        obj.kind == "capture"
        and not obj.is_purged
        and not Path(obj.path).name.startswith(OVERLAY_NAME_PREFIX)
    )


def _notice(row: ResultRow, kind: NoticeKind) -> NoticeReport:
    return NoticeReport(kind, row.created_at, row.reason or "", len(row.subjects or ()), _deliveries(row))


def _deliveries(row: ResultRow) -> tuple[DeliveryReport, ...]:
    in_order = sorted(deliveries_of(row), key=lambda delivery: (delivery.destination, delivery.state))
    counts = Counter((d.destination, d.state, d.commitment, d.note) for d in in_order)
    return tuple(DeliveryReport(*kind, count) for kind, count in counts.items())


# MERGED: Which of a study's series were used, and why the others were passed over.


def describe_use(series: SeriesReport, study: StudyReport, config: Config) -> str:
    current = [result for result in study.results if result.standing is ResultState.CURRENT]
    roles = [
        f"used by {result.analyzer} as {role}"
        for result in current
        for role, source in result.inputs.items()
        if source["uid"] == series.uid
    ]
    reasons = [result.passed_over[series.uid] for result in current if series.uid in result.passed_over]
    if roles or reasons:
        return "; ".join(roles) or f"passed over: {reasons[-1]}"
    why = _why_unused(series, study, config)
    return f"passed over: {why}" if why else ""


def _why_unused(series: SeriesReport, study: StudyReport, config: Config) -> str | None:
    if not series.accepted_by:
        return "no analyzer takes images of this kind"
    if series.passed_over or series.is_taken or study.results:
        return series.passed_over
    if series.sample is None:
        return "No rule took it."
    path, sender = series.sample
    return why_not_routed(config, series.accepted_by, config.data_dir / path, sender)
