"""Back-fills: the studies that are wanted from peers."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import exists, func, select, update

from node.ledger.database import Transaction
from node.ledger.tables import FetchRow, JobRow, StudyRow
from node.lifecycle import LIVE_JOB_STATES, FetchState, JobState

IN_FLIGHT = 2  # one being analysed, and the next ready for it
RETRY_SECONDS = 60.0
UNFINISHED = (FetchState.RETRIEVING, FetchState.WANTED)  # what a stop cut short goes first


@dataclass(frozen=True)
class Progress:
    peer: str
    state: FetchState
    note: str | None
    studies: int


def of_study(ledger: Transaction, study: StudyRow) -> FetchRow | None:
    """A wanted study that comes by itself first is new work like any other."""
    return ledger.scalar(select(FetchRow).filter_by(study_uid=study.uid, is_begun=True))


def is_lacking(ledger: Transaction, study_uid: str) -> bool:
    """Say whether a study has neither come nor been asked for, or could not be fetched whole."""
    fetch = _row(ledger, study_uid)
    return fetch.state is FetchState.FAILED if fetch else not _is_known(ledger, study_uid)


def request(ledger: Transaction, study_uids: Iterable[str], peer: str, actor: str, *, send: bool) -> None:
    for uid in study_uids:
        fetch = _row(ledger, uid) or FetchRow(study_uid=uid, is_begun=False)
        fetch.peer, fetch.send, fetch.state = peer, send, FetchState.WANTED
        fetch.due_at, fetch.attempts, fetch.note = ledger.now, 0, None
        ledger.add(fetch)
        ledger.audit(actor, "fetched", uid, f"From {peer}, with results to be {'sent' if send else 'held'}")


def cancel(ledger: Transaction) -> int:
    """Give up on the studies that are still wanted, and return how many."""
    unwanted = ledger.scalars(select(FetchRow).filter_by(state=FetchState.WANTED)).all()
    for fetch in unwanted:
        if fetch.is_begun:  # what came of it must stay held
            fetch.state, fetch.note = FetchState.FAILED, "It was cancelled."
        else:
            ledger.delete(fetch)
    return len(unwanted)


def has_room(ledger: Transaction) -> bool:
    """Say whether no new work is waiting for a worker, and few back-fills are."""
    new_work = exists().where(JobRow.state == JobState.QUEUED, ~JobRow.is_backfill)
    live = JobRow.state.in_((JobState.QUEUED, JobState.RUNNING))
    in_flight = ledger.scalar(select(func.count()).where(live, JobRow.is_backfill)) or 0
    return in_flight < IN_FLIGHT and not ledger.scalar(select(new_work))


def next_wanted(ledger: Transaction, peer: str) -> str | None:
    due = select(FetchRow.study_uid).where(FetchRow.peer == peer, FetchRow.due_at <= ledger.now)
    first = due.order_by(FetchRow.due_at, FetchRow.id).limit(1)
    uids = (ledger.scalar(first.where(FetchRow.state == state)) for state in UNFINISHED)
    return next(filter(None, uids), None)


def begin(ledger: Transaction, study_uid: str) -> bool:
    """Say whether the study is still to be retrieved."""
    fetch = _row(ledger, study_uid)
    if fetch is None:
        return False
    if not fetch.is_begun and _is_new_work(ledger, fetch):
        ledger.delete(fetch)
        return False
    fetch.state, fetch.is_begun = FetchState.RETRIEVING, True
    return True


def finish(ledger: Transaction, study_uid: str) -> None:
    """The study is whole, so it need not wait out its quiet time."""
    if fetch := _row(ledger, study_uid):
        fetch.state, fetch.note = FetchState.RETRIEVED, None
    if study := ledger.find_study(study_uid):
        settling = update(JobRow).filter_by(study_id=study.id, state=JobState.SETTLING)
        ledger.execute(settling.values(state=JobState.QUEUED, ready_at=ledger.now))
        ledger.note(study, "It was fetched whole.")


def fail(ledger: Transaction, study_uid: str, why: str, max_attempts: int) -> None:
    if fetch := _row(ledger, study_uid):
        fetch.attempts += 1
        fetch.state = FetchState.FAILED if fetch.attempts >= max_attempts else FetchState.WANTED
        fetch.note, fetch.due_at = why, ledger.after(RETRY_SECONDS)
    if study := ledger.find_study(study_uid):
        ledger.note(study, f"It was not fetched whole. {why}")


def postpone(ledger: Transaction, study_uid: str, why: str) -> None:
    """The study is not to blame, so no attempt is counted."""
    if fetch := _row(ledger, study_uid):
        fetch.state, fetch.note, fetch.is_begun = FetchState.WANTED, why, _is_known(ledger, study_uid)


def progress(ledger: Transaction) -> list[Progress]:
    kind = (FetchRow.peer, FetchRow.state, FetchRow.note)
    counts = select(*kind, func.count()).group_by(*kind).order_by(*kind)
    return [Progress(*row) for row in ledger.execute(counts)]


def _row(ledger: Transaction, study_uid: str) -> FetchRow | None:
    return ledger.scalar(select(FetchRow).filter_by(study_uid=study_uid))


def _is_new_work(ledger: Transaction, fetch: FetchRow) -> bool:
    """Say whether the study has come by itself since it was asked for, or is still being analysed."""
    is_busy = exists().where(JobRow.study_id == StudyRow.id, JobRow.state.in_(LIVE_JOB_STATES))
    is_new = (StudyRow.last_received_at >= fetch.due_at) | is_busy
    return bool(ledger.scalar(select(exists().where(StudyRow.uid == fetch.study_uid, is_new))))


def _is_known(ledger: Transaction, study_uid: str) -> bool:
    return bool(ledger.scalar(select(exists().where(StudyRow.uid == study_uid))))
