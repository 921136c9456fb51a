"""What an administrator can do about a study. Each action is entered in its timeline and the audit trail."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import select, update

from analyzers.results import Status
from node.config import Config
from node.ledger import jobs, reports, results
from node.ledger.database import Transaction
from node.ledger.notices import RETRACTED, deliveries_of, is_held_with_no_destination
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow, StudyRow
from node.lifecycle import DeliveryState, ResultState, StudyState
from node.routing.router import route_of
from node.wording import counted
from sr_templates.types import NoticeKind, RejectionReason

_WITH_A_JOB = (StudyState.SETTLING, StudyState.QUEUED, StudyState.ANALYSING)


class Action(StrEnum):
    RELEASE = "release"
    RELEASE_RESEARCH = "release-research"
    RESEND = "resend"
    ANALYSE = "analyse"
    RERUN = "rerun"
    RETRACT = "retract"


@dataclass(frozen=True)
class Retraction:
    objects: int  # that any destination may hold
    destinations: tuple[str, ...]

    @property
    def summary(self) -> str:
        if not self.destinations:
            return "Retracted the results before any of them was sent."
        return f"Retracted {counted(self.objects, 'object')} from {', '.join(self.destinations)}."


def available_actions(ledger: Transaction, study: StudyRow, config: Config) -> list[Action]:
    """Return what is worth offering now. It only reads."""
    rows, report = results.of_study(ledger, study), reports.report(ledger, study)
    current = [row for row in rows if row.standing is ResultState.CURRENT and row.revision == study.revision]
    unaddressed = filter(is_held_with_no_destination, current)
    deferred = (delivery for delivery in _deliveries(current, DeliveryState.PENDING) if delivery.note)
    usable = [] if report.state in _WITH_A_JOB else _usable(study, report)
    applies = {
        Action.RELEASE: any(unaddressed) or _deliveries(current, DeliveryState.HELD),
        Action.RELEASE_RESEARCH: _allowed_now(current, config),
        Action.RESEND: any(deferred) or _deliveries(current, DeliveryState.PARKED),
        Action.ANALYSE: usable and _deserves_another(report, usable),
        Action.RERUN: usable and any(not row.notice for row in rows),
        Action.RETRACT: _retractable(rows),
    }
    return [action for action in Action if applies[action]]


def releasable(ledger: Transaction, *, research: bool = False) -> Sequence[str]:
    """Return the UIDs of the studies with held results, or with held-back research scores. Oldest first."""
    state = DeliveryState.HELD_BACK if research else DeliveryState.HELD
    waiting = ResultRow.id.in_(select(ObjectRow.result_id).join(DeliveryRow).filter_by(state=state))
    is_releasable = waiting & ~ResultRow.is_held if research else waiting | ResultRow.is_held
    study_ids = select(ResultRow.study_id).where(ResultRow.standing == ResultState.CURRENT, is_releasable)
    return ledger.scalars(select(StudyRow.uid).where(StudyRow.id.in_(study_ids)).order_by(StudyRow.id)).all()


def release(ledger: Transaction, study: StudyRow, actor: str) -> int:
    """Put held objects in the outbox, and return how many. Those with no destination may now be retrieved."""
    rows = _current(ledger, study)
    count = sum(len(row.objects) for row in rows if is_held_with_no_destination(row))
    count += _make_due(ledger, _deliveries(rows, DeliveryState.HELD))
    for row in rows:
        row.is_held = False
    if count:
        _record(ledger, study, actor, "released", f"Released {counted(count, 'held object')}.")
    return count


def release_research(ledger: Transaction, study: StudyRow, actor: str, config: Config) -> int:
    """Put in the outbox the held-back research scores that the config now allows. Return how many objects."""
    if count := _make_due(ledger, _allowed_now(_current(ledger, study), config)):
        _record(ledger, study, actor, "released", f"Released {counted(count, 'object')} of research scores.")
    return count


def resend(ledger: Transaction, study: StudyRow, actor: str) -> int:
    """Try parked and deferred objects again now, and return how many."""
    unsent = _deliveries(_current(ledger, study), DeliveryState.PARKED, DeliveryState.PENDING)
    if count := _make_due(ledger, unsent):
        message = f"Asked for {counted(count, 'unsent object')} to be tried again."
        _record(ledger, study, actor, "retried", message)
    return count


def reanalyse(ledger: Transaction, study: StudyRow, actor: str, *, rerun: bool) -> bool:
    """Queue a study that failed or that the rules passed over, or with `rerun` any. Say whether it was."""
    ledger.touch_study(study.id)
    report = reports.report(ledger, study)
    usable = _usable(study, report)
    if not usable or not (rerun or _deserves_another(report, usable)):
        return False
    if rerun:
        _lift_retraction(ledger, study)
    jobs.schedule(ledger, study, jobs.AT_ONCE, rerun=rerun, asked=True)
    message = "Asked for a new version." if rerun else "Asked for another analysis."
    _record(ledger, study, actor, "retried", message)
    return True


def retract(
    ledger: Transaction, study: StudyRow, actor: str, rejection: RejectionReason = RejectionReason.SAFETY
) -> Retraction | None:
    """Take back all that was made of a study, if anything. The running node then tells the destinations."""
    ledger.touch_study(study.id)
    if not (rows := _retractable(results.of_study(ledger, study))):
        return None
    offered = [d for row in rows for d in deliveries_of(row) if d.offered_at]
    destinations = tuple(sorted({d.destination for d in offered}))
    retraction = Retraction(len({d.object_id for d in offered}), destinations)
    jobs.cancel(ledger, study)
    ledger.execute(update(ResultRow).filter_by(study_id=study.id).values(notify=None))
    for row in rows:
        _take_back(ledger, row, rejection)
    _record(ledger, study, actor, "retracted", f"{retraction.summary} Reason: {rejection}.")
    return retraction


def _allowed_now(rows: Sequence[ResultRow], config: Config) -> list[DeliveryRow]:
    held_back = _deliveries(rows, DeliveryState.HELD_BACK)
    return [d for d in held_back if route_of(config, d.object.result.rule).may_send(d.object.research_model)]


def _usable(study: StudyRow, report: reports.StudyReport) -> list[reports.SeriesReport]:
    return [series for series in report.series if series.accepted_by and series.images and not study.conflict]


def _retractable(rows: Sequence[ResultRow]) -> list[ResultRow]:
    found = [row for row in rows if _can_be_retracted(row)]
    return [] if all(row.notice == NoticeKind.WITHDRAWAL for row in found) else found


def _can_be_retracted(row: ResultRow) -> bool:
    if not row.objects or row.notice == NoticeKind.REJECTION or row.standing is ResultState.CANCELLED:
        return False
    return row.rejection is None or row.standing is ResultState.WITHDRAWN  # as after asking for a rerun


def _take_back(ledger: Transaction, row: ResultRow, rejection: RejectionReason) -> None:
    row.rejection = rejection
    if row.notice or row.standing is ResultState.REPLACED:
        results.cancel_unsent(ledger, row)
    else:
        row.note = RETRACTED[rejection]
        results.demote(ledger, row, ResultState.RETRACTED)


def _lift_retraction(ledger: Transaction, study: StudyRow) -> None:
    for row in results.of_study(ledger, study):
        if row.standing is ResultState.RETRACTED:
            row.standing = ResultState.WITHDRAWN if row.offered_at else ResultState.CANCELLED


def _deserves_another(report: reports.StudyReport, usable: Sequence[reports.SeriesReport]) -> bool:
    has_failed = report.state is StudyState.FAILED or any(r.status is Status.FAILED for r in report.results)
    was_passed_over = any(series.passed_over for series in usable)
    return has_failed or report.state is StudyState.IGNORED or (was_passed_over and report.state.is_final)


def _current(ledger: Transaction, study: StudyRow) -> list[ResultRow]:
    ledger.touch_study(study.id)
    return [row for row in results.of_study(ledger, study) if row.standing is ResultState.CURRENT]


def _deliveries(rows: Sequence[ResultRow], *states: DeliveryState) -> list[DeliveryRow]:
    return [d for row in rows for d in deliveries_of(row) if d.state in states and not d.object.is_purged]


def _make_due(ledger: Transaction, deliveries: Sequence[DeliveryRow]) -> int:
    for delivery in deliveries:
        delivery.state, delivery.due_at, delivery.attempts = DeliveryState.PENDING, ledger.now, 0
    return len(deliveries)


def _record(ledger: Transaction, study: StudyRow, actor: str, action: str, message: str) -> None:
    ledger.note(study, message, actor)
    ledger.audit(actor, action, study.uid, message)
