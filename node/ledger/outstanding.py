"""What keeps a study from being finished. Each condition is on a StudyRow, by the words that explain it."""

from collections.abc import Mapping
from datetime import timedelta

from sqlalchemy import ColumnElement, Exists, SQLColumnExpression, Text, cast, exists, select
from sqlalchemy.orm import aliased

from analyzers.results import Status
from node.config.sections import Retention
from node.ledger import states
from node.ledger.database import Transaction
from node.ledger.results import IS_IN_FORCE
from node.ledger.row_states import (
    ENDED_DELIVERY_STATES,
    LIVE_JOB_STATES,
    Commitment,
    DeliveryState,
    FetchState,
    JobState,
)
from node.ledger.tables import AuditRow, DeliveryRow, FetchRow, JobRow, ObjectRow, ResultRow, StudyRow
from node.work.assignments import Standing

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
_IS_CURRENT = ResultRow.standing == Standing.CURRENT
_HAS_FILES = ResultRow.objects.any(~ObjectRow.is_purged)
_JOB_FAILED = _has_job(
    _is_among(JobRow.state, JobState.FAILED), _IS_LAST_JOB, JobRow.revision == StudyRow.revision
)
_OWES_DELIVERY = _has_result(_has_delivery(DeliveryRow.state.not_in(_NOT_OWED)))
_HELD_WITH_NO_DESTINATION = _has_result(_IS_CURRENT & ResultRow.is_held, _HAS_FILES, ~_has_delivery())

WORK: Conditions = {
    "its analysis is waiting or under way": _has_job(_is_among(JobRow.state, *LIVE_JOB_STATES)),
    "its analysis failed": _JOB_FAILED | _has_result(IS_IN_FORCE, ResultRow.status == Status.FAILED),
    "its images disagree on the patient": StudyRow.conflict.is_not(None),
    "it is being fetched": exists().where(
        FetchRow.study_uid == StudyRow.uid, FetchRow.state == FetchState.RETRIEVING
    ),
    "results have yet to be delivered": _OWES_DELIVERY | _HELD_WITH_NO_DESTINATION,
    "a destination has yet to commit to its results": _has_result(
        _has_delivery(_is_among(DeliveryRow.commitment, Commitment.AWAITED))
    ),
    "a destination holds a result that no longer stands": _has_result(ResultRow.standing == Standing.FLAGGED),
}
ONLY_COPY = _has_result(_IS_CURRENT, ResultRow.notice.is_(None), _HAS_FILES, ~_has_delivery())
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
    holdings = states.at_rest(ledger, study)
    return ["a notice has yet to be made for a destination"] if holdings and holdings.owed() else []
