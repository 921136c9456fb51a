"""What an administrator can do about a study. Each action is added to its timeline and the audit trail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import select, union

from analyzers.output import counted
from analyzers.results import Status
from node.config import Config
from node.ledger import jobs, reports, results
from node.ledger.database import Transaction
from node.ledger.notices import StudyOutput, explain_retraction, output_of
from node.ledger.tables import DeliveryRow, NoticeRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import DeliveryState, Event, ResultState, StudyState, allows
from node.routing.router import route_of
from sr_templates.types import NoticeKind, RejectionReason

_STATES_WITH_A_JOB = (StudyState.SETTLING, StudyState.QUEUED, StudyState.ANALYSING)


class Action(StrEnum):
    RELEASE = "release"
    RELEASE_RESEARCH = "release-research"
    RESEND = "resend"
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
        return f"Retracted {counted(self.objects, 'object')} from {', '.join(self.destinations)}."


def available_actions(ledger: Transaction, study: StudyRow, config: Config) -> list[Action]:
    """Return the actions that would have an effect now."""
    output, report = output_of(ledger, study), reports.report(ledger, study)
    rows = [row for row in output.current if row.revision == study.revision]
    unaddressed = (row.is_held_with_no_destination for row in rows)
    deferred = (delivery.note for delivery in _deliveries(rows, DeliveryState.PENDING))
    usable = [] if report.state in _STATES_WITH_A_JOB else _usable_series(study, report)
    applies = {
        Action.RELEASE: any(unaddressed) or _deliveries(rows, DeliveryState.HELD),
        Action.RELEASE_RESEARCH: _allowed_research(rows, config),
        Action.RESEND: any(deferred) or _deliveries(rows, DeliveryState.PARKED),
        Action.ANALYSE: usable and _needs_analysis(report, usable),
        Action.RERUN: usable and output.results,
        Action.RETRACT: _retractable(output),
    }
    return [action for action in Action if applies[action]]


def releasable(ledger: Transaction, *, research: bool = False) -> Sequence[str]:
    """Return the UIDs of the studies with held results, or with held-back research scores, oldest first."""
    state = DeliveryState.HELD_BACK if research else DeliveryState.HELD
    waiting = ResultRow.id.in_(select(ObjectRow.result_id).join(DeliveryRow).filter_by(state=state))
    is_releasable = waiting & ~ResultRow.is_held if research else waiting | ResultRow.is_held
    of_results = select(ResultRow.study_id).where(ResultRow.state == ResultState.CURRENT, is_releasable)
    ids = of_results if research else union(of_results, select(NoticeRow.study_id).where(NoticeRow.is_held))
    return ledger.scalars(select(StudyRow.uid).where(StudyRow.id.in_(ids)).order_by(StudyRow.id)).all()


def release(ledger: Transaction, study: StudyRow, actor: str) -> int:
    """Release held objects, and return how many. Those with no destination become readable by DICOMweb."""
    rows = output_of(ledger, ledger.touch_study(study.id)).current
    count = sum(len(row.objects) for row in rows if row.is_held_with_no_destination)
    count += _make_due(ledger, _deliveries(rows, DeliveryState.HELD), Event.RELEASED)
    for row in rows:
        row.is_held = False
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
    unsent = _deliveries(output_of(ledger, study).current, DeliveryState.PARKED, DeliveryState.PENDING)
    if count := _make_due(ledger, unsent, Event.RETRIED):
        message = f"Asked for {counted(count, 'unsent object')} to be tried again."
        _record(ledger, study, actor, "retried", message)
    return count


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
    for row in rows:
        row.rejection = rejection
        if isinstance(row, ResultRow) and allows(row.state, Event.RETRACTED):
            row.explain(explain_retraction(rejection))
            results.demote(ledger, row, Event.RETRACTED)
        else:
            results.cancel_unsent(ledger, row)
    _record(ledger, study, actor, "retracted", f"{retraction.summary} Reason: {rejection}.")
    return retraction


def _retractable(output: StudyOutput) -> list[ResultRow | NoticeRow]:
    """Withdrawal pages are retracted along with results, but are no reason for a retraction by themselves."""
    with_objects = (row for row in output.results if row.objects and row.state is not ResultState.CANCELLED)
    # A rerun turns a retracted result into a withdrawn one, which can be retracted again.
    rows = [row for row in with_objects if row.rejection is None or row.state is ResultState.WITHDRAWN]
    pages = [row for row in output.notices if row.kind is not NoticeKind.REJECTION and row.rejection is None]
    return [*rows, *pages] if rows or any(page.kind is NoticeKind.DECLINED for page in pages) else []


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
