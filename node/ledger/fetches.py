"""Back-fills in the ledger: the studies that have been requested from peers."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import exists, func, select

from node.ledger.database import Transaction
from node.ledger.tables import FetchRow, JobRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, Event, FetchState, JobState, allows

MAX_IN_FLIGHT = 2  # one being analysed, and the next ready for it
RETRY_SECONDS = 60.0
UNFINISHED = (FetchState.RETRIEVING, FetchState.WANTED)  # an interrupted retrieval goes first


@dataclass(frozen=True)
class FetchProgress:
    peer: str
    state: FetchState
    note: str | None
    studies: int


def of_study(ledger: Transaction, study: StudyRow) -> FetchRow | None:
    """Return the study's back-fill. A study that arrived before its retrieval began has none."""
    return ledger.scalar(select(FetchRow).filter_by(study_uid=study.uid, is_begun=True))


def needs_fetching(ledger: Transaction, study_uid: str) -> bool:
    """Return whether the study was neither received nor requested, or its back-fill failed."""
    fetch = _row(ledger, study_uid)
    return fetch.state is FetchState.FAILED if fetch else not _is_known(ledger, study_uid)


def request(ledger: Transaction, study_uids: Iterable[str], peer: str, actor: str, *, send: bool) -> None:
    for uid in study_uids:
        fetch = _row(ledger, uid) or FetchRow(study_uid=uid, state=FetchState.WANTED, is_begun=False)
        ledger.apply(fetch, Event.REQUESTED)
        fetch.peer, fetch.send, fetch.prior_for = peer, send, None
        fetch.due_at, fetch.attempts, fetch.note = ledger.now, 0, None
        ledger.add(fetch)
        ledger.audit(actor, "fetched", uid, f"From {peer}, with results to be {'sent' if send else 'held'}")


def is_unknown(ledger: Transaction, study_uid: str) -> bool:
    return not (_row(ledger, study_uid) or _is_known(ledger, study_uid))


def request_prior(ledger: Transaction, study_uid: str, peer: str, later: StudyRow) -> None:
    """A reader is waiting for the comparison, so this is due before any back-fill."""
    fetch = FetchRow(study_uid=study_uid, state=FetchState.WANTED, peer=peer, send=False, is_begun=False)
    fetch.prior_for, fetch.due_at = later.uid, datetime.fromtimestamp(0, UTC)
    ledger.add(fetch)
    ledger.audit("node", "fetched", study_uid, f"From {peer}, as a prior for study {later.uid}")


def cancel(ledger: Transaction) -> int:
    """Cancel the retrievals that are still waiting, and return how many."""
    waiting = ledger.scalars(select(FetchRow).filter_by(state=FetchState.WANTED)).all()
    for fetch in waiting:
        if fetch.is_begun:  # keep the row, so that results from the images that arrived stay held
            ledger.apply(fetch, Event.FETCH_ABANDONED)
            fetch.note = "The back-fill was cancelled."
        else:
            ledger.delete(fetch)
    return len(waiting)


def has_capacity(ledger: Transaction) -> bool:
    """Return whether no new work is queued, and fewer than `MAX_IN_FLIGHT` back-fill jobs are active."""
    new_work = exists().where(JobRow.state == JobState.QUEUED, ~JobRow.is_backfill)
    live = JobRow.state.in_((JobState.QUEUED, JobState.RUNNING))
    in_flight = ledger.scalar(select(func.count()).where(live, JobRow.is_backfill)) or 0
    return in_flight < MAX_IN_FLIGHT and not ledger.scalar(select(new_work))


def next_wanted(ledger: Transaction, peer: str) -> str | None:
    due = select(FetchRow.study_uid).where(FetchRow.peer == peer, FetchRow.due_at <= ledger.now)
    first = due.order_by(FetchRow.due_at, FetchRow.id).limit(1)
    uids = (ledger.scalar(first.where(FetchRow.state == state)) for state in UNFINISHED)
    return next(filter(None, uids), None)


def begin(ledger: Transaction, study_uid: str) -> bool:
    """Mark the study as being retrieved. Return False if it no longer needs to be."""
    fetch = _row(ledger, study_uid, Event.RETRIEVAL_STARTED)
    if fetch is None:
        return False
    if not fetch.is_begun and _is_new_work(ledger, fetch):
        ledger.delete(fetch)
        return False
    ledger.apply(fetch, Event.RETRIEVAL_STARTED)
    fetch.is_begun = True
    return True


def finish(ledger: Transaction, study_uid: str) -> None:
    """Mark the study as retrieved. It is complete, so its job is queued without the quiet time."""
    if fetch := _row(ledger, study_uid, Event.RETRIEVAL_FINISHED):
        ledger.apply(fetch, Event.RETRIEVAL_FINISHED)
        fetch.note = None
    if study := ledger.find_study(study_uid):
        if job := ledger.scalar(select(JobRow).filter_by(study_id=study.id, state=JobState.SETTLING)):
            ledger.apply(job, Event.SETTLED)
            job.ready_at = ledger.now
        ledger.note(study, "The back-fill retrieved the whole study.")


def fail(ledger: Transaction, study_uid: str, reason: str, max_attempts: int) -> None:
    if fetch := _row(ledger, study_uid, Event.RETRIEVAL_INTERRUPTED):
        fetch.attempts += 1
        is_last = fetch.attempts >= max_attempts
        ledger.apply(fetch, Event.FETCH_ABANDONED if is_last else Event.RETRIEVAL_INTERRUPTED)
        fetch.note, fetch.due_at = reason, ledger.after(RETRY_SECONDS)
    if study := ledger.find_study(study_uid):
        ledger.note(study, f"The back-fill did not retrieve the whole study. {reason}")


def postpone(ledger: Transaction, study_uid: str, reason: str) -> None:
    """Record a failure that was not this study's fault, and so counts as no attempt."""
    if fetch := _row(ledger, study_uid, Event.RETRIEVAL_INTERRUPTED):
        ledger.apply(fetch, Event.RETRIEVAL_INTERRUPTED)
        fetch.note, fetch.is_begun = reason, _is_known(ledger, study_uid)


def progress(ledger: Transaction) -> list[FetchProgress]:
    group = (FetchRow.peer, FetchRow.state, FetchRow.note)
    counts = select(*group, func.count()).group_by(*group).order_by(*group)
    return [FetchProgress(*row) for row in ledger.execute(counts)]


def _row(ledger: Transaction, study_uid: str, event: Event | None = None) -> FetchRow | None:
    """With an `event`, return only a fetch that allows it: `studies fetch --cancel` may have ended it."""
    fetch = ledger.scalar(select(FetchRow).filter_by(study_uid=study_uid))
    return fetch if fetch and (event is None or allows(fetch.state, event)) else None


def _is_new_work(ledger: Transaction, fetch: FetchRow) -> bool:
    """Return whether the study was sent to the node after the request, or is still being analysed."""
    has_live_job = exists().where(JobRow.study_id == StudyRow.id, JobRow.state.in_(LIVE_JOB_STATES))
    is_new = (StudyRow.last_received_at >= fetch.due_at) | has_live_job
    return bool(ledger.scalar(select(exists().where(StudyRow.uid == fetch.study_uid, is_new))))


def _is_known(ledger: Transaction, study_uid: str) -> bool:
    return bool(ledger.scalar(select(exists().where(StudyRow.uid == study_uid))))
