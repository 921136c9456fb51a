"""What an administrator can do about a study. Each action is added to its timeline and the audit trail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import exists, select, union

from analyzers.output import counted
from analyzers.results import Status
from node.config import Config
from node.ledger import forwarding, identity, image_removal, jobs, reports, results
from node.ledger.database import Transaction
from node.ledger.notices import StudyOutput, explain_retraction, output_of
from node.ledger.tables import DeliveryRow, NoticeRow, ObjectRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import DeliveryState, Event, JobState, Reason, ResultState, StudyState, allows
from node.routing.router import route_of
from node.storage import DataDirectory, sync_folder
from sr_templates.types import NoticeKind, RejectionReason

_STATES_WITH_A_JOB = (StudyState.SETTLING, StudyState.QUEUED, StudyState.ANALYSING)
_PAGE_KINDS = (NoticeKind.WITHDRAWAL, NoticeKind.DECLINED)


class Action(StrEnum):
    RELEASE = "release"
    RELEASE_RESEARCH = "release-research"
    RESEND = "resend"
    CHOOSE = "choose"
    SEND = "send"
    CANCEL = "cancel"
    ANALYSE = "analyse"
    RERUN = "rerun"
    RETRACT = "retract"


@dataclass(frozen=True)
class Retraction:
    objects: int  # how many of them any destination may have
    destinations: tuple[str, ...]

    @property
    def summary(self) -> str:
        if not self.destinations:
            return "Retracted the results before any of them was sent."
        return f"Retracted {counted(self.objects, 'object')} sent to {', '.join(self.destinations)}."


def available_actions(ledger: Transaction, study: StudyRow, config: Config) -> list[Action]:
    """Return the actions that would have an effect now."""
    output, report = output_of(ledger, study), reports.report(ledger, study)
    rows = output.sendable
    unaddressed = (row.is_held_with_no_destination for row in rows)
    deferred = (
        d.note for d in _deliveries(rows, DeliveryState.PENDING) if d.reason_code is not Reason.PAUSED
    )
    usable = [] if report.state in _STATES_WITH_A_JOB else _usable_series(study, report)
    was_analysed = output.latest_analysis and output.latest_analysis.state is JobState.DONE
    # The analyzers saw every image and had no use for any, as with a radiograph of a hip.
    is_futile = was_analysed and not output.results and not any(series.passed_over for series in usable)
    applies = {
        Action.RELEASE: any(unaddressed) or _deliveries(rows, DeliveryState.HELD),
        Action.RELEASE_RESEARCH: _allowed_research(rows, config),
        Action.RESEND: any(deferred) or _deliveries(rows, DeliveryState.PARKED),
        Action.CHOOSE: study.conflict,
        Action.SEND: send_choices(ledger, study, config),
        Action.CANCEL: cancel_choices(ledger, study),
        Action.ANALYSE: usable and not is_futile and _needs_analysis(report, usable),
        Action.RERUN: usable and output.results,
        Action.RETRACT: _retractable(output),
    }
    return [action for action in Action if applies[action]]


def releasable(ledger: Transaction, *, research: bool = False) -> Sequence[str]:
    """Return the UIDs of the studies with held results, or with held-back research scores, oldest first.

    Uploads are left out of the former, since each needs its patient checked.
    """
    state = DeliveryState.HELD_BACK if research else DeliveryState.HELD
    waiting = ResultRow.id.in_(select(ObjectRow.result_id).join(DeliveryRow).filter_by(state=state))
    is_releasable = waiting & ~ResultRow.is_held if research else waiting | ResultRow.is_held
    of_results = select(ResultRow.study_id).where(ResultRow.state == ResultState.CURRENT, is_releasable)
    ids = of_results if research else union(of_results, select(NoticeRow.study_id).where(NoticeRow.is_held))
    studies = select(StudyRow.uid).where(StudyRow.id.in_(ids)).order_by(StudyRow.id)
    is_uploaded = exists().where(SeriesRow.study_id == StudyRow.id, SeriesRow.is_uploaded)
    return ledger.scalars(studies if research else studies.where(~is_uploaded)).all()


def release(ledger: Transaction, study: StudyRow, actor: str) -> int:
    """Release held objects, and return how many. Those with no destination become readable by DICOMweb."""
    rows = output_of(ledger, ledger.touch_study(study.id)).current
    count = sum(len(row.objects) for row in rows if row.is_held_with_no_destination)
    count += _make_due(ledger, _deliveries(rows, DeliveryState.HELD), Event.RELEASED)
    for row in rows:
        row.is_held = False
    forwarding.follow_results(ledger, study)
    if count:
        _record(ledger, study, actor, "released", f"Released {counted(count, 'held object')}.")
    return count


def release_research(ledger: Transaction, study: StudyRow, actor: str, config: Config) -> int:
    """Release the held-back research scores that the config now allows. Return how many objects that is."""
    if count := _make_due(
        ledger, _allowed_research(output_of(ledger, study).current, config), Event.RELEASED
    ):
        _record(ledger, study, actor, "released", f"Released {counted(count, 'object')} of research scores.")
    return count


def resend(ledger: Transaction, study: StudyRow, actor: str) -> int:
    """Try parked and deferred objects again now, and return how many."""
    output = output_of(ledger, study)
    unsent = _deliveries(output.current, DeliveryState.PARKED, DeliveryState.PENDING)
    if count := _make_due(ledger, unsent, Event.RETRIED):
        output.cancel_obsolete()  # a withdrawal page is not needed if the replacement goes after all
        message = f"Asked for {counted(count, 'unsent object')} to be tried again."
        _record(ledger, study, actor, "retried", message)
    return count


def send_choices(ledger: Transaction, study: StudyRow, config: Config) -> list[str]:
    """Return the peers that could be sent some of the study's valid results, and are not getting them."""
    output = output_of(ledger, study)
    return [
        name for name, peer in config.peers.items() if peer.can_be_called and _lacking(output, name, config)
    ]


def send_to(ledger: Transaction, study: StudyRow, actor: str, destination: str, config: Config) -> int:
    """Send the study's valid results to one of `send_choices`. Return how many objects that is."""
    objects = _lacking(output_of(ledger, study), destination, config)
    for obj in objects:
        delivery = next((each for each in obj.deliveries if each.destination == destination), None)
        if delivery is None:
            delivery = DeliveryRow(destination=destination, state=DeliveryState.PENDING, due_at=ledger.now)
            obj.deliveries.append(delivery)
        _make_due(ledger, [delivery], Event.SEND_REQUESTED)
        delivery.is_requested = True
        delivery.explain(None)
        obj.owner.is_held = bool(_deliveries([obj.owner], DeliveryState.HELD))
        if obj.result:
            obj.result.is_prior_only = False
    forwarding.follow_results(ledger, study, resend_to=destination)
    if objects:
        message = f"Asked for {counted(len(objects), 'object')} to be sent to {destination}."
        _record(ledger, study, actor, "released", message)
    return len(objects)


def cancel_choices(ledger: Transaction, study: StudyRow) -> list[str]:
    """Return the destinations for which any of the study's objects are waiting."""
    return sorted({delivery.destination for delivery in _waiting(output_of(ledger, study))})


def cancel(ledger: Transaction, study: StudyRow, actor: str, destination: str) -> int:
    """Stop trying to send a study's objects to a destination, and return how many they were."""
    waiting = [d for d in _waiting(output_of(ledger, study)) if d.destination == destination]
    for delivery in waiting:
        ledger.apply(delivery, Event.DELIVERY_CANCELLED)
        delivery.explain(Reason.CANCELLED_BY_ADMIN.explain())
    if waiting:
        _record(
            ledger,
            study,
            actor,
            "cancelled",
            f"Cancelled {counted(len(waiting), 'object')} for {destination}.",
        )
    return len(waiting)


def resume_delivery(ledger: Transaction, data: DataDirectory, actor: str) -> bool:
    """End the pause that a restored node starts in, and say whether there was one."""
    if not data.pause_marker.exists():
        return False
    paused = select(DeliveryRow).filter_by(state=DeliveryState.PENDING, reason_code=Reason.PAUSED)
    for delivery in ledger.scalars(paused).all():
        delivery.explain(None)
        ledger.touch_study(delivery.study_id)
    ledger.audit(actor, "resumed", detail="Delivery was resumed after a restore.")
    data.pause_marker.unlink()
    sync_folder(data.root)
    return True


def choose_patient(ledger: Transaction, study: StudyRow, actor: str, patient_key: int) -> int | None:
    """Keep one of the patients that a study's images disagree on. Return how many images that removed.

    `patient_key` is a `PatientReport.key`. The answer is None if that choice is no longer open.
    """
    chosen = next((row for row in identity.patient_rows(ledger, study) if row.id == patient_key), None)
    if chosen is None or not identity.has_disagreeing_patients(ledger, study):
        return None
    removed = image_removal.keep_patient(ledger, study, chosen)
    _record(ledger, study, actor, "chose", f"Chose the patient, and removed {counted(removed, 'object')}.")
    return removed


def decide_on_copies(ledger: Transaction, study: StudyRow, actor: str, *, belong_here: bool) -> bool:
    """Say whose the images are that another patient's study has too. Return whether there were any."""
    if not identity.copied_series(ledger, study):
        return False
    if belong_here:
        image_removal.keep_copied_series(ledger, study)
        message = "Confirmed that the images are this patient's."
    else:
        removed = image_removal.remove_copied_series(ledger, study)
        message = f"Said that the images are another patient's, and removed {counted(removed, 'image')}."
    _record(ledger, study, actor, "chose", message)
    return True


def reanalyse(ledger: Transaction, study: StudyRow, actor: str, *, rerun: bool) -> bool:
    """Queue a study that failed or that no rule took, or with `rerun` any study. Say whether it was."""
    report = reports.report(ledger, study)
    usable = _usable_series(study, report)
    if not usable or not (rerun or _needs_analysis(report, usable)):
        return False
    for row in results.with_objects(ledger, study) if rerun else ():
        if row.state is ResultState.RETRACTED:
            ledger.apply(row, Event.RERUN_AFTER_OFFER if row.offered_at else Event.RERUN_BEFORE_OFFER)
    jobs.schedule(ledger, study, jobs.AT_ONCE, rerun=rerun, asked=True)
    message = "Asked for a new version." if rerun else "Asked for another analysis."
    _record(ledger, study, actor, "retried", message)
    return True


def retract(
    ledger: Transaction, study: StudyRow, actor: str, rejection: RejectionReason = RejectionReason.SAFETY
) -> Retraction | None:
    """Take back all that was made for a study, if anything. The running node then tells the destinations."""
    output = output_of(ledger, study)
    if not (rows := _retractable(output)):
        return None
    offered = [delivery for row in rows for delivery in row.deliveries if delivery.offered_at]
    retraction = Retraction(
        len({d.object_id for d in offered}), tuple(sorted({d.destination for d in offered}))
    )
    jobs.cancel(ledger, study)
    for result in output.results:
        result.notify = None
    for delivery in (delivery for notice in output.notices for delivery in notice.deliveries):
        if delivery.reason_code is Reason.CANCELLED_BY_ADMIN:  # so that the page is made again
            delivery.explain(None)
    for row in rows:
        row.rejection = rejection
        if isinstance(row, ResultRow) and allows(row.state, Event.RETRACTED):
            row.explain(explain_retraction(rejection))
            results.demote(ledger, row, Event.RETRACTED)
        else:
            results.cancel_unsent(ledger, row)
    forwarding.follow_results(ledger, study)
    _record(ledger, study, actor, "retracted", f"{retraction.summary} Reason: {rejection}.")
    return retraction


def _retractable(output: StudyOutput) -> list[ResultRow | NoticeRow]:
    """Withdrawal pages are retracted along with results, but are no reason for a retraction by themselves."""
    with_objects = (row for row in output.results if row.objects and row.state is not ResultState.CANCELLED)
    # A rerun turns a retracted result into a withdrawn one, which can be retracted again.
    rows = [row for row in with_objects if row.rejection is None or row.state is ResultState.WITHDRAWN]
    pages = [row for row in output.notices if row.kind in _PAGE_KINDS and row.rejection is None]
    return [*rows, *pages] if rows or any(page.kind is NoticeKind.DECLINED for page in pages) else []


def _waiting(output: StudyOutput) -> list[DeliveryRow]:
    return _deliveries(output.sendable, DeliveryState.PENDING, DeliveryState.PARKED, DeliveryState.HELD)


def _lacking(output: StudyOutput, destination: str, config: Config) -> list[ObjectRow]:
    """Return the objects of valid results that a peer may be sent, and neither has nor is about to get."""

    def lacks(obj: ObjectRow) -> bool:
        return all(
            allows(d.state, Event.SEND_REQUESTED)
            and (d.state is not DeliveryState.PENDING or d.reason_code is Reason.NOT_A_DESTINATION)
            for d in obj.deliveries
            if d.destination == destination
        )

    return [
        obj
        for row in output.sendable
        if isinstance(row, ResultRow) or row.kind is NoticeKind.IMAGES
        for obj in row.objects
        if not obj.is_purged and config.peers[destination].accepts_kind(obj.kind) and lacks(obj)
        if isinstance(row, NoticeRow) or route_of(config, row.rule).may_send(obj.research_model)
    ]


def _allowed_research(rows: Iterable[ResultRow | NoticeRow], config: Config) -> list[DeliveryRow]:
    return [
        delivery
        for row in rows
        if isinstance(row, ResultRow)
        for delivery in _deliveries([row], DeliveryState.HELD_BACK)
        if route_of(config, row.rule).may_send(delivery.object.research_model)
    ]


def _usable_series(study: StudyRow, report: reports.StudyReport) -> list[reports.SeriesReport]:
    return [series for series in report.series if series.accepted_by and series.images and not study.conflict]


def _needs_analysis(report: reports.StudyReport, usable: Sequence[reports.SeriesReport]) -> bool:
    has_failed = report.state is StudyState.FAILED or any(r.status is Status.FAILED for r in report.results)
    was_passed_over = any(series.passed_over for series in usable)
    return has_failed or report.state is StudyState.IGNORED or (was_passed_over and report.state.is_final)


def _deliveries(rows: Iterable[ResultRow | NoticeRow], *states: DeliveryState) -> list[DeliveryRow]:
    return [d for row in rows for d in row.deliveries if d.state in states and not d.object.is_purged]


def _make_due(ledger: Transaction, deliveries: Sequence[DeliveryRow], event: Event) -> int:
    for delivery in deliveries:
        ledger.apply(delivery, event)
        delivery.due_at, delivery.attempts = ledger.now, 0
    return len(deliveries)


def _record(ledger: Transaction, study: StudyRow, actor: str, action: str, message: str) -> None:
    ledger.note(study, message, actor)
    ledger.audit(actor, action, study.uid, message)
