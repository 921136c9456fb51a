"""Derives a study's state, and the sentence that explains it, from its job, results and deliveries."""

from collections.abc import Sequence

from analyzers.results import Status
from node.ledger import fetches, identity
from node.ledger.database import Transaction
from node.ledger.notices import StudyOutput, last_job, output_of
from node.ledger.results import decline_reasons, is_uploaded
from node.ledger.tables import DeliveryRow, JobRow, ResultRow, StudyRow
from node.lifecycle import (
    STALLED_REASONS,
    UNSENT_STATES,
    DeliveryState,
    JobState,
    Reason,
    ResultState,
    StudyState,
)
from sr_templates.types import NoticeKind

FLAG_ADVICE = "A destination has a result that is no longer valid, and is about to be told."
RERUN_ADVICE = "`parenchyma studies retry --rerun` makes a new version."
CONFLICT_ADVICE = (
    "Correct it in the PACS and send the whole study again, or choose the patient with "
    "`parenchyma studies choose`."
)
STALE_ADVICE = (
    "Some came again under its former patient. Choose the patient with `parenchyma studies choose`."
)
COPY_ADVICE = "They may have been moved, or anonymised. Say whose they are with `parenchyma studies choose`."
STALL_ADVICE = "`parenchyma studies cancel` gives up, and `parenchyma studies send` sends to another peer."
PAUSE_ADVICE = (
    "Once what changed since the backup has been sent again and analysed, run `parenchyma studies resume`."
)

Explained = tuple[StudyState, str | None]


def state_of(ledger: Transaction, study: StudyRow) -> Explained:
    if study.conflict:
        return StudyState.BLOCKED, f"{study.conflict} {_how_to_unblock(ledger, study)}"
    job = last_job(ledger, study)
    if job and job.state is JobState.SETTLING:
        return StudyState.SETTLING, f"It waits for more images until {job.ready_at.astimezone():%H:%M:%S}."
    if job and job.state in (JobState.QUEUED, JobState.RUNNING):
        return StudyState.QUEUED if job.state is JobState.QUEUED else StudyState.ANALYSING, None
    output = output_of(ledger, study)
    if unfinished := _unfinished(output):
        return unfinished[0], " ".join(filter(None, [who_is_untold(output), unfinished[1]])) or None
    return _finished(output) or (StudyState.IGNORED, _why_ignored(ledger, study, job))


def who_is_untold(output: StudyOutput) -> str | None:
    """Name the destinations that a withdrawal page has yet to reach."""
    pages = (notice for notice in output.notices if notice.kind is NoticeKind.WITHDRAWAL)
    untold = sorted({d.destination for page in pages for d in page.deliveries if d.state in UNSENT_STATES})
    sentence = "{} has not been told yet, and may still show a result that is no longer valid."
    return " ".join(map(sentence.format, untold)) or None


def _how_to_unblock(ledger: Transaction, study: StudyRow) -> str:
    if not identity.has_disagreeing_patients(ledger, study):
        return COPY_ADVICE
    is_stale = any(identity.is_former(study, row.details) for row in identity.patient_rows(ledger, study))
    return STALE_ADVICE if is_stale else CONFLICT_ADVICE


def _unfinished(output: StudyOutput) -> Explained | None:
    """Work in progress comes first, then what waits for an administrator."""
    job = output.latest_analysis
    notes = {d.state: d.note for row in output.current for d in row.deliveries}
    up_to_date = output.sendable
    deliveries = [delivery for row in up_to_date for delivery in row.deliveries]
    is_sending = any(delivery.state is DeliveryState.PENDING for delivery in deliveries)
    why_stalled = _why_stalled(deliveries)
    owed = [each.notice for each in output.owed()]
    flags = [why for notice in owed if notice.kind is not NoticeKind.DECLINED for why in notice.reasons]
    why_flagged = " ".join(dict.fromkeys([FLAG_ADVICE, *flags, *_why_withheld(output.results)]))
    failures = [row.reason for row in output.results if row.status is Status.FAILED and row in up_to_date]
    if job and job.state is JobState.FAILED:
        failures.append(job.reason)
    waiting = (d for row in output.current for d in row.deliveries if d.state is DeliveryState.PARKED)
    parked = {d.destination: f"{d.destination}: {d.note}" for d in waiting}
    is_held = DeliveryState.HELD in notes or any(row.is_held_with_no_destination for row in output.current)
    return _first(
        (why_stalled is not None, StudyState.STALLED, why_stalled),
        (is_sending, StudyState.SENDING, notes.get(DeliveryState.PENDING)),
        (bool(flags), StudyState.FLAGGED, why_flagged),
        (bool(owed), StudyState.SENDING, None),
        (bool(failures), StudyState.FAILED, failures[-1] if failures else None),
        (bool(parked), StudyState.PARKED, " ".join(parked.values())),
        (is_held, StudyState.HELD, _why_held(output) if is_held else None),
    )


def _why_held(output: StudyOutput) -> str:
    peers = {d.destination for row in output.current for d in row.deliveries if d.state is DeliveryState.HELD}
    if is_uploaded(output.ledger, output.study):
        cause = "it was uploaded, so its patient must be checked"
    elif fetches.of_study(output.ledger, output.study):
        cause = "it is a back-fill"
    else:
        cause = "the config sets delivery: hold, or hold_older_than_days"
    held = f"Held for {', '.join(sorted(peers))}" if peers else "Held"
    return f"{held}, because {cause}. `parenchyma studies release` sends its results."


def _why_stalled(deliveries: Sequence[DeliveryRow]) -> str | None:
    """Objects on their way to one destination must not hide that another has parked some."""
    pending = [delivery for delivery in deliveries if delivery.state is DeliveryState.PENDING]
    busy = {delivery.destination for delivery in pending}
    stalled = [delivery for delivery in pending if delivery.reason_code in STALLED_REASONS]
    parked = [d for d in deliveries if busy and d.state is DeliveryState.PARKED and d.destination not in busy]
    if stalled:
        return (
            f"{stalled[0].note} {PAUSE_ADVICE if stalled[0].reason_code is Reason.PAUSED else STALL_ADVICE}"
        )
    return f"{parked[0].destination}: {parked[0].note}" if parked else None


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
    series = identity.present_series(ledger, study)
    if not series:
        return "Its images were moved to another study, or rejected."
    if job and job.reason:
        return job.reason
    if not any(each.accepted_by for each in series):
        return "No analyzer takes images of this kind."
    if all(each.priority is None for each in series):
        return "No rule takes it. Once one does, `parenchyma studies retry` analyses it."
    return "Its analysis was cancelled."
