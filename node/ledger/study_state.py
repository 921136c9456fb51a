"""Derives a study's state, and the sentence that explains it, from its job, results and deliveries."""

from collections.abc import Sequence

from sqlalchemy import select

from analyzers.results import Status
from node.ledger.database import Transaction
from node.ledger.notices import StudyOutput, last_job, output_of
from node.ledger.results import decline_reasons
from node.ledger.tables import JobRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import DeliveryState, JobState, ResultState, StudyState
from sr_templates.types import NoticeKind

FLAG_ADVICE = "A destination has a result that is no longer valid, and is about to be told."
RERUN_ADVICE = "`parenchyma studies retry --rerun` makes a new version."

Explained = tuple[StudyState, str | None]


def state_of(ledger: Transaction, study: StudyRow) -> Explained:
    if study.conflict:
        return StudyState.BLOCKED, f"{study.conflict} Correct it in the PACS, and send the whole study again."
    job = last_job(ledger, study)
    if job and job.state is JobState.SETTLING:
        return StudyState.SETTLING, f"It waits for more images until {job.ready_at.astimezone():%H:%M:%S}."
    if job and job.state in (JobState.QUEUED, JobState.RUNNING):
        return StudyState.QUEUED if job.state is JobState.QUEUED else StudyState.ANALYSING, None
    output = output_of(ledger, study)
    return _unfinished(output) or _finished(output) or (StudyState.IGNORED, _why_ignored(ledger, study, job))


def _unfinished(output: StudyOutput) -> Explained | None:
    """Work in progress comes first, then what waits for an administrator."""
    revision, job = output.study.revision, output.latest_analysis
    notes = {d.state: d.note for row in output.current for d in row.deliveries}
    up_to_date = [row for row in output.current if row.revision == revision]
    is_sending = any(d.state is DeliveryState.PENDING for row in up_to_date for d in row.deliveries)
    owed = [each.notice for each in output.owed()]
    flags = [why for notice in owed if notice.kind is not NoticeKind.DECLINED for why in notice.reasons]
    why_flagged = " ".join(dict.fromkeys([FLAG_ADVICE, *flags, *_why_withheld(output.results)]))
    failures = [row.reason for row in output.results if row.status is Status.FAILED and row in up_to_date]
    if job and job.state is JobState.FAILED:
        failures.append(job.reason)
    is_held = DeliveryState.HELD in notes or any(row.is_held_with_no_destination for row in output.current)
    return _first(
        (is_sending, StudyState.SENDING, notes.get(DeliveryState.PENDING)),
        (bool(flags), StudyState.FLAGGED, why_flagged),
        (bool(owed), StudyState.SENDING, None),
        (bool(failures), StudyState.FAILED, failures[-1] if failures else None),
        (DeliveryState.PARKED in notes, StudyState.PARKED, notes.get(DeliveryState.PARKED)),
        (is_held, StudyState.HELD, "`parenchyma studies release` sends its results."),
        (notes.keys() == {DeliveryState.HELD_BACK}, StudyState.HELD, None),
    )


def _finished(output: StudyOutput) -> Explained | None:
    revision = output.study.revision
    # A result without objects, such as a decline, is ignored once the images have changed.
    rows = [row for row in output.results if row.version or row.revision == revision]
    statuses = {row.status for row in rows if row.state is ResultState.CURRENT}
    notes = {row.state: row.note for row in rows}
    why_retracted = f"{notes.get(ResultState.RETRACTED)} {RERUN_ADVICE}"
    withdrawn = [row for row in rows if row.state is ResultState.WITHDRAWN]
    why_declined = [*decline_reasons(rows, revision, withdrawn), *_why_withheld(rows)]
    why_withdrawn = filter(None, [notes.get(ResultState.WITHDRAWN), *why_declined])
    return _first(
        (Status.DONE in statuses, StudyState.DONE, None),
        (ResultState.RETRACTED in notes, StudyState.RETRACTED, why_retracted),
        (ResultState.WITHDRAWN in notes, StudyState.WITHDRAWN, " ".join(why_withdrawn)),
        (Status.DECLINED in statuses, StudyState.DECLINED, " ".join(why_declined)),
    )


def _why_withheld(rows: Sequence[ResultRow]) -> list[str]:
    notes = [row.note for row in rows if row.state is ResultState.WITHHELD and row.note]
    return [*notes, RERUN_ADVICE] if notes else []


def _first(*candidates: tuple[bool, StudyState, str | None]) -> Explained | None:
    return next(((state, reason) for applies, state, reason in candidates if applies), None)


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
