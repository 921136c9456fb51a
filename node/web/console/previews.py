"""What a person is shown before an action, and the choices that it offers. The commands show the same."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import func, select

from analyzers.dicom.instances import Patient
from analyzers.output import counted
from node.config import Config
from node.ledger import admin_actions, identity, reports
from node.ledger.admin_actions import Action
from node.ledger.database import Transaction
from node.ledger.outbox import SENDABLE
from node.ledger.reports import PatientReport, SeriesReport, StudyReport
from node.ledger.tables import JobRow, ObjectRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, UNSENT_STATES, DeliveryState, ResultState
from node.patients import disagree
from node.web.console.formatting import person
from sr_templates.header import SEX_LABELS, format_date
from sr_templates.types import NoticeKind

KEEP, REMOVE = "keep", "remove"  # the choices for images that are also in another patient's study
UPLOAD_WARNING = (
    "This study was uploaded. A PACS files results by patient ID, so they go to whoever has this ID there. "
    "Check in the PACS that it is the same person."
)
_STATE_TO_RELEASE = {Action.RELEASE: DeliveryState.HELD, Action.RELEASE_RESEARCH: DeliveryState.HELD_BACK}


@dataclass(frozen=True)
class Choice:
    value: str  # for `perform_choice`
    label: str
    consequence: str
    warning: str = ""


@dataclass(frozen=True)
class CopiedSeries:
    series: SeriesReport
    other_patient: str


@dataclass(frozen=True)
class Preview:
    action: Action
    report: StudyReport
    revision: int
    choices: dict[str, Choice]  # by value
    copies: list[CopiedSeries]
    destinations: list[str]  # of a release
    needs_patient_check: bool

    @property
    def digest(self) -> str:
        """A confirmation applies only to what was shown, and only if nobody has acted on the study since."""
        made = [(r.id, r.version, r.state) for r in self.report.results], self.report.admin_actions
        shown = (self.revision, made, self.choices, self.copies, self.destinations, self.needs_patient_check)
        return hashlib.sha256(repr((shown, self.report.sends_images)).encode()).hexdigest()[:16]


def preview(ledger: Transaction, study: StudyRow, action: Action, config: Config) -> Preview:
    report = reports.report(ledger, study)
    choices, copies = list[Choice](), list[CopiedSeries]()
    match action:
        case Action.CHOOSE if identity.has_disagreeing_patients(ledger, study):
            choices = [_patient_choice(patient, report) for patient in report.patients]
        case Action.CHOOSE:
            copies = [_copied_series(ledger, series) for series in report.series if series.copied_to]
            choices = _copy_choices(identity.fullest_patient(ledger, study), copies) if copies else []
        case Action.SEND:
            peers = admin_actions.send_choices(ledger, study, config)
            choices = [Choice(peer, peer, config.peers[peer].location) for peer in peers]
        case Action.CANCEL:
            choices = [_cancel_choice(peer, report) for peer in admin_actions.cancel_choices(ledger, study)]
    deliveries = [d for row in report.results if row.state is ResultState.CURRENT for d in row.deliveries]
    deliveries += [d for notice in report.notices for d in notice.deliveries]
    return Preview(
        action,
        report,
        study.revision,
        {choice.value: choice for choice in choices},
        copies,
        sorted({each.destination for each in deliveries if each.state is _STATE_TO_RELEASE.get(action)}),
        needs_patient_check=report.is_uploaded and action in (Action.SEND, *_STATE_TO_RELEASE),
    )


def describe_patient(patient: Patient) -> str:
    facts = (
        person(patient.name),
        f"ID {patient.id}" if patient.id else "No patient ID",
        patient.issuer and f"Issuer {patient.issuer}",
        patient.birth_date and f"Born {format_date(patient.birth_date)}",
        SEX_LABELS.get(patient.sex),
    )
    return " · ".join(filter(None, facts))


def _patient_choice(patient: PatientReport, report: StudyReport) -> Choice:
    others = sum(other.images for other in report.patients if disagree(other.details, patient.details))
    return Choice(
        str(patient.key),
        describe_patient(patient.details),
        f"{counted(patient.images, 'image')} with these details. Choosing them deletes "
        f"{counted(others, 'other image')} from the node, and withdraws any result made for another patient.",
        "The study was once corrected away from these details, so this may be an old copy."
        if patient.is_former
        else "",
    )


def _copied_series(ledger: Transaction, series: SeriesReport) -> CopiedSeries:
    other = ledger.find_study(str(series.copied_to))
    patient = describe_patient(identity.fullest_patient(ledger, other)) if other else "No longer on the node"
    return CopiedSeries(series, patient)


def _copy_choices(patient: Patient, copies: list[CopiedSeries]) -> list[Choice]:
    images = counted(sum(copy.series.images for copy in copies), "stored image")
    return [
        Choice(
            KEEP,
            f"The images belong to {describe_patient(patient)}",
            "The other study is a copy, such as an anonymised one. If its series have the same UIDs, they "
            "leave it and their results are withdrawn. Otherwise it is not changed, so retract its results "
            "if its patient is wrong.",
        ),
        Choice(
            REMOVE,
            "The images belong to the other study's patient",
            f"The series leave this study, which deletes {images}. The results made from them are withdrawn.",
        ),
    ]


def _cancel_choice(peer: str, report: StudyReport) -> Choice:
    is_withdrawal_unsent = any(
        delivery.destination == peer and delivery.state in UNSENT_STATES
        for notice in report.notices
        if notice.kind in (NoticeKind.WITHDRAWAL, NoticeKind.REJECTION)
        for delivery in notice.deliveries
    )
    warning = (
        f"This cancels a withdrawal. {peer} goes on showing a result that is no longer valid, "
        "until someone removes it there."
    )
    consequence = f"The objects that wait for {peer} are not sent. Any that it already has stay there."
    return Choice(peer, peer, consequence, warning if is_withdrawal_unsent else "")


def perform_choice(
    ledger: Transaction, study: StudyRow, actor: str, action: Action, value: str, config: Config
) -> str:
    """Carry out one of the choices of a preview that was made in this transaction. Say what was done."""
    if action is Action.SEND:
        count = admin_actions.send_to(ledger, study, actor, value, config)
        return f"{counted(count, 'object')} will be sent to {value}."
    if action is Action.CANCEL:
        count = admin_actions.cancel(ledger, study, actor, value)
        return f"Cancelled {counted(count, 'object')} for {value}."
    if value in (KEEP, REMOVE):
        admin_actions.decide_on_copies(ledger, study, actor, belong_here=value == KEEP)
        return "The images stay in this study." if value == KEEP else "The images have left this study."
    removed = admin_actions.choose_patient(ledger, study, actor, int(value))
    return f"Chose the patient, and deleted {counted(removed or 0, 'image')}."


def resume_consequences(ledger: Transaction) -> list[str]:
    count = ledger.scalar(SENDABLE.with_only_columns(func.count(ObjectRow.study_id.distinct()))) or 0
    unanalysed = ledger.scalar(select(func.count()).where(JobRow.state.in_(LIVE_JOB_STATES))) or 0
    wait = (
        f"Wait for {counted(unanalysed, 'analysis', 'analyses')} to finish. "
        "A scan that was moved with new UIDs is recognised only once it is analysed."
    )
    return [
        f"{counted(count, 'study', 'studies')} will be sent at once.",
        "The node does not know of patients that were corrected since the backup, until the PACS sends those "
        "studies again. Have it send them first, or their results may go to the wrong patient.",
        *([wait] if unanalysed else []),
    ]
