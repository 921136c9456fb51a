"""What keeps a study from being finished. Each condition is on a StudyRow, by the words that explain it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import (
    ColumnElement,
    Exists,
    Select,
    SQLColumnExpression,
    Text,
    cast,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.orm import aliased

from analyzers.results import Status
from node.config.sections import Retention
from node.ledger import study_state
from node.ledger.database import Transaction
from node.ledger.results import IS_UP_TO_DATE
from node.ledger.tables import (
    AuditRow,
    DeliveryRow,
    DiscardRow,
    FetchRow,
    InstanceRow,
    JobRow,
    ObjectRow,
    ResultRow,
    StudyRow,
)
from node.lifecycle import (
    ENDED_DELIVERY_STATES,
    LIVE_JOB_STATES,
    CommitmentState,
    DeliveryState,
    FetchState,
    JobState,
    ResultState,
)

Conditions = Mapping[str, ColumnElement[bool]]

READING = timedelta(hours=1)
# Whatever is not named here is owed, so a new state is safe by default.
_NOT_OWED = (*ENDED_DELIVERY_STATES, DeliveryState.HELD_BACK)


def _is_among(state: SQLColumnExpression[object], *states: str) -> ColumnElement[bool]:
    """The cast hides the index on states, which SQLite would walk for each study instead of its few rows."""
    return cast(state, Text).in_([str(value) for value in states])


def _has_job(*conditions: ColumnElement[bool]) -> Exists:
    return exists().where(JobRow.study_id == StudyRow.id, *conditions)


def _has_result(*conditions: ColumnElement[bool]) -> Exists:
    return exists().where(ResultRow.study_id == StudyRow.id, *conditions)


def _has_delivery(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return ResultRow.objects.any(ObjectRow.deliveries.any(*conditions))


_LATER = aliased(JobRow)
_IS_LAST_JOB = ~exists().where(_LATER.study_id == JobRow.study_id, _LATER.id > JobRow.id)
_IS_CURRENT = ResultRow.standing == ResultState.CURRENT
_HAS_OBJECT_FILES = ResultRow.objects.any(~ObjectRow.is_purged)
_JOB_FAILED = _has_job(
    _is_among(JobRow.state, JobState.FAILED), _IS_LAST_JOB, JobRow.revision == StudyRow.revision
)
_OWES_DELIVERY = _has_result(_has_delivery(DeliveryRow.state.not_in(_NOT_OWED)))
_HELD_WITH_NO_DESTINATION = _has_result(_IS_CURRENT & ResultRow.is_held, _HAS_OBJECT_FILES, ~_has_delivery())

WORK: Conditions = {
    "its analysis is waiting or under way": _has_job(_is_among(JobRow.state, *LIVE_JOB_STATES)),
    "its analysis failed": _JOB_FAILED | _has_result(IS_UP_TO_DATE, ResultRow.status == Status.FAILED),
    "its images disagree on the patient": StudyRow.conflict.is_not(None),
    "it is being fetched": exists().where(
        FetchRow.study_uid == StudyRow.uid, FetchRow.state == FetchState.RETRIEVING
    ),
    "results have yet to be delivered": _OWES_DELIVERY | _HELD_WITH_NO_DESTINATION,
    "a destination has yet to commit to its results": _has_result(
        _has_delivery(_is_among(DeliveryRow.commitment, CommitmentState.AWAITED))
    ),
    "a destination holds a result that no longer stands": _has_result(
        ResultRow.standing == ResultState.FLAGGED
    ),
}
ONLY_COPY = _has_result(_IS_CURRENT, ResultRow.notice.is_(None), _HAS_OBJECT_FILES, ~_has_delivery())
HELD_BACK = _has_result(_IS_CURRENT, _has_delivery(_is_among(DeliveryRow.state, DeliveryState.HELD_BACK)))


def reasons_to_keep(ledger: Transaction, retention: Retention) -> Conditions:
    """Return all that retention respects. An administrator who deletes a study answers only to `WORK`."""
    is_young = StudyRow.last_received_at > ledger.now - timedelta(days=retention.held_back_days)
    was_read = exists().where(
        AuditRow.study_uid == StudyRow.uid, AuditRow.action == "read", AuditRow.at > ledger.now - READING
    )
    only_copies = {} if retention.only_copies else {"its results have no destination": ONLY_COPY}
    return {
        **WORK,
        **only_copies,
        "a research score is held back": is_young & HELD_BACK,
        "it is being read": was_read,
    }


def that_apply(ledger: Transaction, study: StudyRow, conditions: Conditions) -> list[str]:
    answers = ledger.execute(select(*conditions.values()).select_from(StudyRow).filter_by(id=study.id)).one()
    return [why for why, applies in zip(conditions, answers, strict=True) if applies]


def owed_notices(ledger: Transaction, study: StudyRow) -> list[str]:
    """No query can tell these, which the running node makes a moment after a retraction or a change."""
    holdings = study_state.at_rest(ledger, study)
    return ["a notice has yet to be made for a destination"] if holdings and holdings.owed() else []


# MERGED: Letting go of a study. Its files are listed as discards in the same transaction, and removed after it.  # noqa: E501


BATCH = 500


@dataclass(frozen=True)
class Finished:
    uid: str
    image_bytes: int
    object_paths: Sequence[str]


def finished(ledger: Transaction, retention: Retention, received_by: datetime) -> Iterator[Finished]:
    """Yield the studies that may be freed, oldest first. An index passes over those that have been."""
    is_free = [~condition for condition in reasons_to_keep(ledger, retention).values()]
    studies = (
        select(StudyRow.id, StudyRow.uid)
        .where(StudyRow.purged_at.is_(None), StudyRow.last_received_at <= received_by, *is_free)
        .order_by(StudyRow.last_received_at)
    )
    with ledger.execute(studies.execution_options(yield_per=20)) as rows:
        for study_id, uid in rows:
            size = ledger.scalar(select(func.sum(InstanceRow.size_bytes)).filter_by(study_id=study_id))
            yield Finished(uid, int(size or 0), ledger.scalars(_object_paths(study_id)).all())


def purge(ledger: Transaction, study: StudyRow, why: str) -> None:
    """Keep all but the files, so that a resend is known and a result can still be retracted."""
    _discard_files(ledger, study)
    _cancel_held_back(ledger, study)
    ledger.execute(update(ObjectRow).where(_is_of(study.id)).values(is_purged=True))
    study.purged_at = study.changed_at = ledger.now
    ledger.note(study, f"Retention freed its images and result objects. {why}".strip())
    ledger.audit("node", "purged", study.uid, why)


def erase(ledger: Transaction, study: StudyRow, actor: str, detail: str) -> None:
    """Keep nothing but the audit trail. A running job loses its lease."""
    _discard_files(ledger, study)
    ledger.audit(actor, "deleted", study.uid, detail)
    ledger.execute(delete(FetchRow).filter_by(study_uid=study.uid))
    ledger.execute(delete(StudyRow).filter_by(id=study.id))  # the other rows follow by cascade


def discards(ledger: Transaction) -> list[str]:
    return list(ledger.scalars(select(DiscardRow.path).order_by(DiscardRow.id).limit(BATCH)))


def forget_discards(ledger: Transaction, paths: Sequence[str]) -> None:
    ledger.execute(delete(DiscardRow).where(DiscardRow.path.in_(paths)))


def _discard_files(ledger: Transaction, study: StudyRow) -> None:
    for paths in (select(InstanceRow.path).filter_by(study_id=study.id), _object_paths(study.id)):
        ledger.execute(insert(DiscardRow).from_select(["path"], paths))
    ledger.execute(delete(InstanceRow).filter_by(study_id=study.id))


def _cancel_held_back(ledger: Transaction, study: StudyRow) -> None:
    deliveries = select(DeliveryRow).join(DeliveryRow.object).where(_is_of(study.id))
    held_back = [d for d in ledger.scalars(deliveries) if d.state is DeliveryState.HELD_BACK]
    for delivery in held_back:
        delivery.state, delivery.note = DeliveryState.CANCELLED, "It was held back until retention freed it."
    for model in dict.fromkeys(delivery.object.research_model for delivery in held_back):
        ledger.note(
            study,
            f"The research score of {model} was never released, and its objects are freed. The score stays "
            "here. To make them anew, send the study again and run `parenchyma studies retry --rerun`.",
        )


def _object_paths(study_id: int) -> Select[str]:
    return select(ObjectRow.path).where(_is_of(study_id), ~ObjectRow.is_purged)


def _is_of(study_id: int) -> ColumnElement[bool]:
    return ObjectRow.result_id.in_(select(ResultRow.id).filter_by(study_id=study_id))
