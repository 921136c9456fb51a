"""Freeing or deleting a study in the ledger, and the conditions that forbid it.

A study's files are listed as discards in the same transaction, and removed from the disk after it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Exists,
    SQLColumnExpression,
    Text,
    and_,
    cast,
    delete,
    exists,
    func,
    insert,
    select,
    union_all,
    update,
)
from sqlalchemy.orm import aliased

from analyzers.results import Status
from node.config.sections import Retention
from node.ledger import comparisons
from node.ledger.database import Transaction
from node.ledger.jobs import HAS_FILES
from node.ledger.notices import output_of
from node.ledger.results import IS_VALID
from node.ledger.tables import (
    IMAGE,
    AuditRow,
    DeliveryRow,
    DiscardRow,
    FetchRow,
    InstanceRow,
    JobRow,
    ObjectRow,
    RejectedImageRow,
    ResultRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import (
    LIVE_JOB_STATES,
    CommitmentState,
    DeliveryState,
    Event,
    FetchState,
    JobState,
    Reason,
    ResultState,
)

Conditions = Mapping[str, ColumnElement[bool]]  # SQL conditions on a StudyRow, by the words that explain each

RECENTLY_READ = timedelta(hours=1)
DISCARDS_PER_BATCH = 500
# Any state that is not listed here counts as unfinished, so that a new state is safe by default.
_FINISHED_DELIVERY_STATES = (
    DeliveryState.SENT,
    DeliveryState.CANCELLED,
    DeliveryState.REJECTED,
    DeliveryState.HELD_BACK,
)


def _is_among(state: SQLColumnExpression[object], *states: str) -> ColumnElement[bool]:
    """The cast hides the index on states, which SQLite would scan for each study instead of its few rows."""
    return cast(state, Text).in_([str(value) for value in states])


def _has(table: type[JobRow | ResultRow | ObjectRow], *conditions: ColumnElement[bool]) -> Exists:
    return exists().where(table.study_id == StudyRow.id, *conditions)


def _has_delivery(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return ObjectRow.deliveries.any(*conditions)


_IS_UNANALYSED = cast(SeriesRow.accepted_by, Text) == "[]"
_LATER = aliased(JobRow)
_IS_LAST_JOB = ~exists().where(_LATER.study_id == JobRow.study_id, _LATER.id > JobRow.id)
_IS_CURRENT = ResultRow.state == ResultState.CURRENT
_IS_ONLY_COPY = and_(
    _IS_CURRENT & ~ResultRow.is_prior_only & ~ResultRow.is_comparison,
    ResultRow.objects.any(~ObjectRow.is_purged) & ~ResultRow.objects.any(_has_delivery()),
)
_JOB_FAILED = _has(
    JobRow, _is_among(JobRow.state, JobState.FAILED), _IS_LAST_JOB, JobRow.revision == StudyRow.revision
)
_OWES_DELIVERY = _has(ObjectRow, _has_delivery(DeliveryRow.state.not_in(_FINISHED_DELIVERY_STATES)))

UNFINISHED_WORK: Conditions = {
    "its analysis is waiting or under way": _has(JobRow, _is_among(JobRow.state, *LIVE_JOB_STATES)),
    "its analysis failed": _JOB_FAILED | _has(ResultRow, IS_VALID, ResultRow.status == Status.FAILED),
    "its patient is in doubt": StudyRow.conflict.is_not(None),
    "it is being fetched": exists().where(
        FetchRow.study_uid == StudyRow.uid, FetchRow.state == FetchState.RETRIEVING
    ),
    "results have yet to be delivered": _OWES_DELIVERY
    | _has(ResultRow, _IS_ONLY_COPY, ResultRow.is_held.expression),
    "a destination has yet to commit to its results": _has(
        ObjectRow, _has_delivery(_is_among(DeliveryRow.commitment, CommitmentState.AWAITED))
    ),
    "a destination has a result that is no longer valid": _has(
        ResultRow, ResultRow.state == ResultState.FLAGGED
    ),
}
HAS_ONLY_COPY = _has(ResultRow, _IS_ONLY_COPY)
HAS_HELD_BACK_SCORE = _has(
    ResultRow,
    _IS_CURRENT,
    ResultRow.objects.any(_has_delivery(_is_among(DeliveryRow.state, DeliveryState.HELD_BACK))),
)


def reasons_to_keep(ledger: Transaction, retention: Retention) -> Conditions:
    """Return all that stops retention. Only `UNFINISHED_WORK` stops an administrator's deletion."""
    is_recent = StudyRow.last_received_at > ledger.now - timedelta(days=retention.held_back_days)
    was_read = exists().where(
        AuditRow.study_uid == StudyRow.uid,
        AuditRow.action == "read",
        AuditRow.at > ledger.now - RECENTLY_READ,
    )
    only_copies = {} if retention.only_copies else {"its results have no destination": HAS_ONLY_COPY}
    return {
        **UNFINISHED_WORK,
        **only_copies,
        "a research score is held back": is_recent & HAS_HELD_BACK_SCORE,
        "it is being read": was_read,
    }


def reasons_that_apply(ledger: Transaction, study: StudyRow, conditions: Conditions) -> list[str]:
    answers = ledger.execute(select(*conditions.values()).select_from(StudyRow).filter_by(id=study.id)).one()
    return [why for why, applies in zip(conditions, answers, strict=True) if applies]


def owed_notices(ledger: Transaction, study: StudyRow) -> list[str]:
    """No SQL condition finds these. The running node makes them a moment after a retraction or a change."""
    return ["a notice has yet to be made for a destination"] if output_of(ledger, study).owed() else []


@dataclass(frozen=True)
class FreeableStudy:
    uid: str
    image_bytes: int
    result_paths: Sequence[str]


def freeable(ledger: Transaction, retention: Retention, received_by: datetime) -> Iterator[FreeableStudy]:
    """Yield the studies that may be freed, oldest first. An index skips those that already have been."""
    is_freeable = [~condition for condition in reasons_to_keep(ledger, retention).values()]
    studies = (
        select(StudyRow.id, StudyRow.uid)
        .where(StudyRow.purged_at.is_(None), StudyRow.last_received_at <= received_by, *is_freeable)
        .order_by(StudyRow.last_received_at)
    )
    with ledger.execute(studies.execution_options(yield_per=20)) as rows:
        for study_id, uid in rows:
            size = ledger.scalar(select(func.sum(InstanceRow.size_bytes)).filter_by(study_id=study_id))
            yield FreeableStudy(uid, int(size or 0), ledger.scalars(_result_paths(study_id)).all())


def purge(ledger: Transaction, study: StudyRow, why: str) -> None:
    """Free a study's files. Its rows stay, so that a resend is recognised and a result can be retracted."""
    _discard_files(ledger, study)
    _cancel_held_back(ledger, study)
    ledger.execute(update(ObjectRow).where(ObjectRow.study_id == study.id).values(is_purged=True))
    ledger.execute(update(ResultRow).where(ResultRow.study_id == study.id).values(slices_path=None))
    study.purged_at, study.sends_images = ledger.now, False
    ledger.note(study, f"Retention freed its images and result objects. {why}".strip())
    ledger.audit("node", "purged", study.uid, why)


def studies_with_unanalysed(ledger: Transaction, received_by: datetime, most: int) -> Sequence[str]:
    """Return the UIDs of idle studies that have files which no analyzer takes, oldest first."""
    has_any = exists().where(SeriesRow.study_id == StudyRow.id, _IS_UNANALYSED, HAS_FILES)
    studies = select(StudyRow.uid).where(StudyRow.purged_at.is_(None), _is_idle(received_by), has_any)
    return ledger.scalars(studies.order_by(StudyRow.last_received_at).limit(most)).all()


def purge_unanalysed(ledger: Transaction, study_uid: str, received_by: datetime) -> bool:
    """Free a study's files that no analyzer takes, unless it is no longer idle."""
    if not (study := ledger.scalar(select(StudyRow).filter_by(uid=study_uid).where(_is_idle(received_by)))):
        return False
    series = select(SeriesRow.id).where(SeriesRow.study_id == study.id, _IS_UNANALYSED)
    _discard_images(ledger, InstanceRow.series_id.in_(series))
    message = "The disk was short of space, so retention freed the series that no analyzer takes."
    ledger.note(study, message)
    ledger.audit("node", "purged", study.uid, message)
    return True


def _is_idle(received_by: datetime) -> ColumnElement[bool]:
    """A job is given all of a study's files, and a blocked study's files are for a person to choose from."""
    has_job = _has(JobRow, _is_among(JobRow.state, *LIVE_JOB_STATES))
    is_needed = has_job | StudyRow.conflict.is_not(None) | StudyRow.sends_images
    return (StudyRow.last_received_at <= received_by) & ~is_needed


def erase(ledger: Transaction, study: StudyRow, actor: str, detail: str) -> None:
    """Delete everything about a study but its audit entries. A running job loses its lease."""
    _discard_files(ledger, study)
    comparisons.erase_figures(ledger, study)
    ledger.audit(actor, "deleted", study.uid, detail)
    ledger.execute(delete(FetchRow).filter_by(prior_for=study.uid, is_begun=False))
    wanted_by = select(FetchRow.prior_for).filter_by(study_uid=study.uid)  # or it would be fetched again
    ledger.execute(update(StudyRow).where(StudyRow.uid.in_(wanted_by)).values(prior_search_at=None))
    for table in (FetchRow, RejectedImageRow):
        ledger.execute(delete(table).filter_by(study_uid=study.uid))
    ledger.execute(delete(StudyRow).filter_by(id=study.id))  # the other rows follow by cascade


def discards(ledger: Transaction) -> list[str]:
    return list(ledger.scalars(select(DiscardRow.path).order_by(DiscardRow.id).limit(DISCARDS_PER_BATCH)))


def forget_discards(ledger: Transaction, paths: Sequence[str]) -> None:
    ledger.execute(delete(DiscardRow).where(DiscardRow.path.in_(paths)))


def _discard_files(ledger: Transaction, study: StudyRow) -> None:
    _discard_images(ledger, InstanceRow.study_id == study.id)
    ledger.execute(insert(DiscardRow).from_select(["path"], _result_paths(study.id)))


def _discard_images(ledger: Transaction, condition: ColumnElement[bool]) -> None:
    ledger.execute(insert(DiscardRow).from_select(["path"], select(InstanceRow.path).where(condition)))
    ledger.execute(delete(InstanceRow).where(condition))


def _cancel_held_back(ledger: Transaction, study: StudyRow) -> None:
    deliveries = select(DeliveryRow).join(DeliveryRow.object).where(ObjectRow.study_id == study.id)
    held_back = [d for d in ledger.scalars(deliveries) if d.state is DeliveryState.HELD_BACK]
    for delivery in held_back:
        ledger.apply(delivery, Event.DELIVERY_CANCELLED)
        delivery.explain(Reason.FILES_FREED.explain())
    for model in dict.fromkeys(delivery.object.research_model for delivery in held_back):
        ledger.note(
            study,
            f"The research score of {model} was never released, and its objects are freed. The score stays "
            "here. To make them again, send the study again and run `parenchyma studies retry --rerun`.",
        )


def _result_paths(study_id: int) -> "CompoundSelect[str]":
    return union_all(
        select(ObjectRow.path).filter_by(study_id=study_id, is_purged=False).where(ObjectRow.kind != IMAGE),
        select(ResultRow.slices_path).filter_by(study_id=study_id).where(ResultRow.slices_path.is_not(None)),
    )
