"""What happened to a study, as plain values for the console and `parenchyma studies show`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import exists, func, select

from analyzers.dicom.instances import Patient
from node.assignments import ResultContent, content_fields, notes_of
from node.config import Config
from node.errors import UnknownStudyError
from node.ledger import fetches, identity, results, study_state, worklist
from node.ledger.database import Transaction
from node.ledger.notices import output_of
from node.ledger.tables import (
    AuditRow,
    EventRow,
    InstanceRow,
    NoticeRow,
    ObjectRow,
    PatientRow,
    ResultRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import LIVE_JOB_STATES, CommitmentState, DeliveryState, ResultState, StudyState
from node.routing.router import why_not_routed
from sr_templates.types import OVERLAY_NAME_PREFIX, NoticeKind

_ADMIN_ACTIONS = ("released", "retried", "cancelled", "chose", "retracted")  # as `admin_actions` audits them
_NOTICE_TITLES = {
    NoticeKind.WITHDRAWAL: "Withdrawal page",
    NoticeKind.DECLINED: '"Not analysed" page',
    NoticeKind.REJECTION: "Rejection note",
    NoticeKind.IMAGES: "Uploaded images",
}


@dataclass(frozen=True)
class PatientReport:
    """Patient details that some of a study's images carry."""

    key: int  # for `admin_actions.choose_patient`
    details: Patient
    images: int  # that are still stored
    is_former: bool  # the study was once corrected away from these details


@dataclass(frozen=True)
class SeriesReport:
    uid: str
    number: str
    modality: str
    description: str
    accepted_by: tuple[str, ...]  # the analyzers that could use it
    is_routed: bool  # a rule took it when it arrived
    passed_over: str | None  # why the rules excluded it from the latest job
    images: int  # that are still stored
    sample: tuple[str, str] | None  # the path and the sender of one of them
    copied_to: str | None = None  # the UID of another patient's study that has the same images


@dataclass(frozen=True)
class DeliveryReport:
    destination: str
    state: DeliveryState
    commitment: CommitmentState | None
    note: str | None
    objects: int


@dataclass(frozen=True)
class PageReport:
    """A report page or Grad-CAM page whose file is still stored."""

    uid: str
    description: str | None
    path: str


@dataclass(frozen=True)
class ResultReport(ResultContent):
    id: int
    analyzer: str
    rule: str | None
    state: ResultState
    note: str | None  # why it is not current
    version: int | None  # None if it has no objects, or was cancelled so that another takes its number
    is_comparison: bool
    is_valid: bool  # see `results.IS_VALID`
    is_superseded: bool  # it is a decline that a fallback's result hides
    pages: tuple[PageReport, ...]
    held_back: tuple[str, ...]  # the models whose research scores are held back
    folder: Path | None  # of its objects, relative to the data directory
    slices_path: str | None
    deliveries: tuple[DeliveryReport, ...]

    @property
    def notes(self) -> list[str]:
        return notes_of(self.legend)


@dataclass(frozen=True)
class NoticeReport:
    kind: NoticeKind
    created_at: datetime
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
    patients: tuple[PatientReport, ...] = ()
    sends_images: bool = False
    is_uploaded: bool = False
    is_rerun: bool = False  # an administrator asked for the analysis that is to come
    admin_actions: tuple[str, ...] = ()  # what people have done about it, oldest first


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
    output = output_of(ledger, study)
    superseded, valid = results.superseded_ids(output.results), results.valid_ids(ledger, study)
    found = tuple(_result(row, row.id in valid, row.id in superseded) for row in output.results)
    events = ledger.scalars(select(EventRow).filter_by(study_id=study.id).order_by(EventRow.id)).all()
    patients = tuple(_patient(ledger, study, row) for row in identity.patient_rows(ledger, study))
    state, reason = study_state.state_of(ledger, study)
    untold = None if output.has_stable_results else study_state.who_is_untold(output)  # or `reason` says it
    series_rows = identity.present_series(ledger, study)
    series, fetch = tuple(_series(ledger, row) for row in series_rows), fetches.of_study(ledger, study)
    done = select(AuditRow.detail).where(AuditRow.study_uid == study.uid, AuditRow.action.in_(_ADMIN_ACTIONS))
    return StudyReport(
        uid=study.uid,
        accession_number=study.accession_number,
        description=study.description,
        patient_ids=tuple(sorted({patient.details.id for patient in patients})),
        received_at=study.last_received_at,
        state=state,
        reason=" ".join(filter(None, [untold, reason, _held_back_advice(found)])) or None,
        is_purged=bool(series) and not any(each.images for each in series) and _was_purged(ledger, study),
        fetched_from=fetch.peer if fetch else None,
        series=series,
        results=found,
        notices=tuple(map(_notice, output.notices)),
        events=tuple(TimelineEntry(event.at, event.actor, event.message) for event in events),
        patients=patients,
        sends_images=study.sends_images,
        is_uploaded=any(row.is_uploaded for row in series_rows),
        is_rerun=bool(output.job and output.job.rerun and output.job.state in LIVE_JOB_STATES),
        admin_actions=tuple(ledger.scalars(done.order_by(AuditRow.id))),
    )


def _was_purged(ledger: Transaction, study: StudyRow) -> bool:
    """A study may also have lost its images to a rejection note, or to another patient."""
    return bool(
        ledger.scalar(select(exists().where(AuditRow.study_uid == study.uid, AuditRow.action == "purged")))
    )


def _patient(ledger: Transaction, study: StudyRow, row: PatientRow) -> PatientReport:
    images = ledger.scalar(select(func.count()).where(InstanceRow.patient_id == row.id)) or 0
    return PatientReport(row.id, row.details, images, identity.is_former(study, row.details))


def _held_back_advice(found: Sequence[ResultReport]) -> str | None:
    current = (result for result in found if result.state is ResultState.CURRENT)
    if not (models := ", ".join(model for result in current for model in result.held_back)):
        return None
    return (
        f"A research score was held back. To send it, set research_scores to true or [{models}], "
        "reload or restart the node, and run `parenchyma studies release --research` on this study "
        "within retention.held_back_days."
    )


def _series(ledger: Transaction, row: SeriesRow) -> SeriesReport:
    of_series = InstanceRow.series_id == row.id
    sample = ledger.execute(select(InstanceRow.path, InstanceRow.sender).where(of_series).limit(1)).first()
    return SeriesReport(
        uid=row.uid,
        number=row.number,
        modality=row.modality,
        description=row.description,
        accepted_by=tuple(row.accepted_by),
        is_routed=row.priority is not None,
        passed_over=row.passed_over,
        images=ledger.scalar(select(func.count()).where(of_series)) or 0,
        sample=(sample.path, sample.sender) if sample else None,
        copied_to=row.copied_to,
    )


def _result(row: ResultRow, is_valid: bool, is_superseded: bool) -> ResultReport:
    held_back = {d.object.research_model for d in row.deliveries if d.state is DeliveryState.HELD_BACK}
    return ResultReport(
        **content_fields(row),
        id=row.id,
        analyzer=row.analyzer,
        rule=row.rule,
        state=row.state,
        note=row.note,
        version=None if row.state is ResultState.CANCELLED else row.version,
        is_valid=is_valid,
        is_comparison=row.is_comparison,
        is_superseded=is_superseded,
        pages=tuple(
            PageReport(o.sop_instance_uid, o.description, o.path) for o in row.objects if _is_page(o)
        ),
        held_back=tuple(sorted(filter(None, held_back))),
        folder=next((Path(obj.path).parent for obj in row.objects if not obj.is_purged), None),
        slices_path=row.slices_path,
        deliveries=_deliveries(row),
    )


def _is_page(obj: ObjectRow) -> bool:
    return (
        obj.kind == "capture"
        and not obj.is_purged
        and not Path(obj.path).name.startswith(OVERLAY_NAME_PREFIX)
    )


def _notice(row: NoticeRow) -> NoticeReport:
    return NoticeReport(row.kind, row.created_at, " ".join(row.reasons), len(row.subjects), _deliveries(row))


def _deliveries(row: ResultRow | NoticeRow) -> tuple[DeliveryReport, ...]:
    in_order = sorted(row.deliveries, key=lambda delivery: (delivery.destination, delivery.state))
    counts = Counter((d.destination, d.state, d.commitment, d.note) for d in in_order)
    return tuple(DeliveryReport(*kind, count) for kind, count in counts.items())


def describe_use(series: SeriesReport, study: StudyReport, config: Config) -> str:
    """Say what a series was used for, or why it was passed over."""
    current = [r for r in study.results if r.state is ResultState.CURRENT and not r.is_comparison]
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
    if series.passed_over or series.is_routed or study.results:
        return series.passed_over
    if series.sample is None:
        return "No rule took it."
    path, sender = series.sample
    return why_not_routed(config, series.accepted_by, config.data_dir / path, sender)
