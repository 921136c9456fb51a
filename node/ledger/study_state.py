"""A study's state, and the sentence that explains it."""

from collections.abc import Sequence

from sqlalchemy import select

from analyzers.results import Status
from node.ledger import results
from node.ledger.database import Transaction
from node.ledger.notices import ANALYSIS_FAILED, Holdings, deliveries_of, is_held_with_no_destination
from node.ledger.tables import JobRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, DeliveryState, JobState, ResultState, StudyState
from sr_templates.types import NoticeKind

FLAG_ADVICE = "A destination holds a result that no longer stands, and is about to be told."
RERUN_ADVICE = "`parenchyma studies retry --rerun` makes a new version."


Explained = tuple[StudyState, str | None]

_OF_LIVE_JOBS = {
    JobState.SETTLING: StudyState.SETTLING,
    JobState.QUEUED: StudyState.QUEUED,
    JobState.RUNNING: StudyState.ANALYSING,
}


def state_of(ledger: Transaction, study: StudyRow) -> Explained:
    if study.conflict:
        return StudyState.BLOCKED, f"{study.conflict} Correct it in the PACS, and send the whole study again."
    job = last_job(ledger, study)
    if job and job.state is JobState.SETTLING:
        return StudyState.SETTLING, f"It waits for more images until {job.ready_at.astimezone():%H:%M:%S}."
    if job and job.state in _OF_LIVE_JOBS:
        return _OF_LIVE_JOBS[job.state], None
    holdings = _holdings(ledger, study, job)
    return (
        _of_deliveries(holdings, job)
        or _of_results(holdings)
        or (StudyState.IGNORED, _why_ignored(ledger, study, job))
    )


def last_job(ledger: Transaction, study: StudyRow) -> JobRow | None:
    """A job that is still to end counts as later than any that has."""
    in_order = select(JobRow).filter_by(study_id=study.id).order_by(JobRow.state.in_(LIVE_JOB_STATES).desc())
    return ledger.scalar(in_order.order_by(JobRow.id.desc()).limit(1))


def at_rest(ledger: Transaction, study: StudyRow) -> Holdings | None:
    """Return None while a result may yet be confirmed or replaced, or the patient is in doubt."""
    job = last_job(ledger, study)
    return None if study.conflict or (job and job.state in LIVE_JOB_STATES) else _holdings(ledger, study, job)


def _holdings(ledger: Transaction, study: StudyRow, job: JobRow | None) -> Holdings:
    reason = None
    if job and job.revision == study.revision:
        reason = ANALYSIS_FAILED if job.state is JobState.FAILED else job.reason
    return Holdings(results.of_study(ledger, study), study.revision, reason)


def _of_deliveries(holdings: Holdings, job: JobRow | None) -> Explained | None:
    """What is under way, then what waits for an administrator."""
    current = [row for row in holdings.rows if row.standing is ResultState.CURRENT]
    notes = {d.state: d.note for row in current for d in deliveries_of(row)}
    in_force = [row for row in current if row.revision == holdings.revision]
    sendable = {d.state for row in in_force for d in deliveries_of(row)}
    owed = [each.notice for each in holdings.owed()]
    flags = [why for notice in owed if notice.kind is not NoticeKind.DECLINED for why in notice.reasons]
    why_flagged = " ".join(dict.fromkeys([FLAG_ADVICE, *flags, *_withheld(holdings.rows)]))
    failures = [row.reason for row in in_force if row.status is Status.FAILED]
    if job and job.state is JobState.FAILED and job.revision == holdings.revision:
        failures.append(job.reason)
    is_held = DeliveryState.HELD in notes or any(map(is_held_with_no_destination, current))
    return _first(
        (DeliveryState.PENDING in sendable, StudyState.SENDING, notes.get(DeliveryState.PENDING)),
        (bool(flags), StudyState.FLAGGED, why_flagged),
        (bool(owed), StudyState.SENDING, None),
        (bool(failures), StudyState.FAILED, failures[-1] if failures else None),
        (DeliveryState.PARKED in notes, StudyState.PARKED, notes.get(DeliveryState.PARKED)),
        (is_held, StudyState.HELD, "`parenchyma studies release` sends its results."),
        (notes.keys() == {DeliveryState.HELD_BACK}, StudyState.HELD, None),
    )


def _of_results(holdings: Holdings) -> Explained | None:
    """A result without objects describes one job, and says nothing once the images have changed."""
    found = [r for r in holdings.rows if not r.notice and (r.version or r.revision == holdings.revision)]
    statuses = {row.status for row in found if row.standing is ResultState.CURRENT}
    notes = {row.standing: row.note for row in found}
    why_retracted = f"{notes.get(ResultState.RETRACTED)} {RERUN_ADVICE}"
    withdrawn = [row for row in found if row.standing is ResultState.WITHDRAWN]
    why_declined = results.decline_reasons(found, holdings.revision, withdrawn)
    why_withdrawn = [notes.get(ResultState.WITHDRAWN), *why_declined, *_withheld(found)]
    return _first(
        (Status.DONE in statuses, StudyState.DONE, None),
        (ResultState.RETRACTED in notes, StudyState.RETRACTED, why_retracted),
        (ResultState.WITHDRAWN in notes, StudyState.WITHDRAWN, " ".join(filter(None, why_withdrawn))),
        (Status.DECLINED in statuses, StudyState.DECLINED, " ".join([*why_declined, *_withheld(found)])),
    )


def _withheld(rows: Sequence[ResultRow]) -> list[str]:
    notes = [row.note for row in rows if row.standing is ResultState.WITHHELD and row.note]
    return [*notes, RERUN_ADVICE] if notes else []


def _first(*in_order: tuple[bool, StudyState, str | None]) -> Explained | None:
    return next(((state, reason) for applies, state, reason in in_order if applies), None)


def _why_ignored(ledger: Transaction, study: StudyRow, job: JobRow | None) -> str:
    series = ledger.scalars(select(SeriesRow).filter_by(study_id=study.id)).all()
    if not series:
        return "Its images were moved to another study."
    if job and job.reason:
        return job.reason
    if not any(each.accepted_by for each in series):
        return "No analyzer takes images of this kind."
    if all(each.priority is None for each in series):
        return "No rule takes it. Once one does, `parenchyma studies retry` analyses it."
    return "Its analysis was cancelled."
