"""Reading a study's results, and changing their states."""

from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import groupby

from sqlalchemy import ColumnElement, and_, bindparam, exists, false, or_, select, true
from sqlalchemy.orm import aliased, load_only, selectinload

from analyzers.pipeline import AnalyzerStatus, superseded_declines
from analyzers.results import Status
from node.assignments import (
    EarlierResult,
    Provenance,
    ResultContent,
    content_fields,
)
from node.config import Config
from node.ledger.database import Transaction
from node.ledger.tables import (
    IMAGE,
    DeliveryRow,
    NoticeRow,
    ObjectRow,
    RejectedImageRow,
    ResultRow,
    ResultSourceRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import DeliveryState, Event, Reason, ResultState, allows
from node.routing.router import Route, route_of
from sr_templates.types import NoticeKind, Predecessor

_SOURCE, _SOURCE_STUDY = aliased(ResultRow), aliased(StudyRow)
_HAS_SOURCE = (
    exists()
    .where(ResultSourceRow.result_id == ResultRow.id, ResultSourceRow.source_id == _SOURCE.id)
    .where(_SOURCE.study_id == _SOURCE_STUDY.id)
    .correlate_except(ResultSourceRow, _SOURCE, _SOURCE_STUDY)
)


def _is_confirmed(result: type[ResultRow], study: type[StudyRow]) -> ColumnElement[bool]:
    return and_(
        result.state == ResultState.CURRENT, result.revision == study.revision, study.conflict.is_(None)
    )


HAS_INVALID_SOURCE = _HAS_SOURCE.where(~_is_confirmed(_SOURCE, _SOURCE_STUDY))
# Current, confirmed since its study last changed, and with no doubt about the patient, as are its sources.
# No other result is sent or shown. The query must join the study.
IS_VALID = _is_confirmed(ResultRow, StudyRow) & ~HAS_INVALID_SOURCE
SOURCES_ARE_RELEASED = ~_HAS_SOURCE.where(_SOURCE.is_held, _SOURCE.offered_at.is_(None))

_IS_OWN = select(exists().where(ObjectRow.sop_instance_uid == bindparam("uid"), ObjectRow.kind != IMAGE))


def of_study(ledger: Transaction, study: StudyRow) -> list[ResultRow]:
    """Return a study's results, oldest first, with their objects and deliveries loaded."""
    with_deliveries = selectinload(ResultRow.objects).selectinload(ObjectRow.deliveries)
    rows = select(ResultRow).filter_by(study_id=study.id).order_by(ResultRow.id)
    return list(ledger.scalars(rows.options(with_deliveries)))


def with_objects(ledger: Transaction, study: StudyRow) -> list[ResultRow]:
    rows = select(ResultRow).filter_by(study_id=study.id).where(ResultRow.version.is_not(None))
    return list(ledger.scalars(rows.order_by(ResultRow.id)))


def made_from(ledger: Transaction, study: StudyRow, series: SeriesRow) -> list[ResultRow]:
    rows = with_objects(ledger, study)
    return [row for row in rows if any(source["uid"] == series.uid for source in row.inputs.values())]


def is_uploaded(ledger: Transaction, study: StudyRow) -> bool:
    return bool(ledger.scalar(select(exists().where(SeriesRow.study_id == study.id, SeriesRow.is_uploaded))))


def rejected_uids(ledger: Transaction, study_uid: str) -> set[str]:
    return set(ledger.scalars(select(RejectedImageRow.sop_instance_uid).filter_by(study_uid=study_uid)))


def earlier_results(
    ledger: Transaction, study: StudyRow, *, comparisons: bool = False
) -> tuple[EarlierResult, ...]:
    """Return the results that a job may confirm or replace, or else the study's comparisons."""
    rows = [row for row in with_objects(ledger, study) if row.is_comparison == comparisons]
    rows = [row for row in rows if row.state is not ResultState.CANCELLED]
    replaced, rejected = {row.replaces_id for row in rows}, rejected_uids(ledger, study.uid)
    return tuple(_as_earlier(row, rejected, has_successor=row.id in replaced) for row in rows)


def declined_at(ledger: Transaction, study: StudyRow) -> datetime | None:
    """Return when a "Not analysed" page was made, if it was offered and no newer result has been."""
    objects = (
        select(ObjectRow).outerjoin(ResultRow).outerjoin(NoticeRow).where(ObjectRow.study_id == study.id)
    )
    is_page = (NoticeRow.kind == NoticeKind.DECLINED) & NoticeRow.offered_at.is_not(None)
    offered = objects.where(is_page | ResultRow.offered_at.is_not(None))
    newest = ledger.scalar(offered.order_by(ObjectRow.id.desc()).limit(1))
    return newest.notice.created_at if newest and newest.notice else None


def _as_earlier(row: ResultRow, rejected: set[str], *, has_successor: bool) -> EarlierResult:
    assert row.version is not None
    srs = (obj for obj in row.objects if obj.kind == "sr")
    reports = {sr.task: Predecessor(sr.series_uid, sr.sop_instance_uid, row.created_at) for sr in srs}
    of_scores = {task: report for task, report in reports.items() if task}
    images = frozenset(row.images)
    # Every destination refused its replacement, which was then cancelled. The next version must follow it.
    is_last_sent = row.state is ResultState.REPLACED and not has_successor
    return EarlierResult(
        row.id,
        Provenance(row.analyzer, row.family, row.identity, images - rejected, row.fingerprint),
        ResultState.WITHDRAWN if is_last_sent else row.state,
        was_offered=row.offered_at is not None,
        version=row.version,
        report=reports.get(None),
        score_reports=of_scores,
        content=ResultContent(**content_fields(row)),
        header=row.header,
        used_rejected_images=not images.isdisjoint(rejected),
    )


def confirm(ledger: Transaction, row: ResultRow) -> None:
    ledger.apply(row, Event.CONFIRMED)
    row.revision = row.study.revision
    row.explain(None)


def invalidate(ledger: Transaction, row: ResultRow, reason: Reason) -> None:
    """Flag a current result for withdrawal, or cancel it if it was never offered."""
    if row.state is ResultState.CURRENT:
        row.explain(reason.explain())
        event = Event.OUTDATED_AFTER_OFFER if row.offered_at else Event.OUTDATED_BEFORE_OFFER
        demote(ledger, row, event, row.note)


def demote(ledger: Transaction, row: ResultRow, event: Event, why: str | None = None) -> None:
    """Apply an event that ends a result's validity, and add it to the timeline."""
    ledger.apply(row, event)
    name = "the unsent result" if row.state is ResultState.CANCELLED else f"version {row.version}"
    ledger.note(row.study, f"{row.analyzer}: {name} is {row.state}. {why or ''}".strip())
    if not allows(row.state, Event.CONFIRMED):  # otherwise its unsent objects may still be needed
        cancel_unsent(ledger, row)


def cancel_unsent(ledger: Transaction, row: ResultRow | NoticeRow) -> None:
    for delivery in row.deliveries:
        if allows(delivery.state, Event.DELIVERY_CANCELLED):
            ledger.apply(delivery, Event.DELIVERY_CANCELLED)


def mark_offered(ledger: Transaction, row: ResultRow | NoticeRow) -> None:
    """Record that a destination may now have this result or notice, and what that does to earlier results."""
    row.offered_at = ledger.now
    if isinstance(row, NoticeRow):
        for result in with_objects(ledger, row.study):
            is_subject = any(obj.sop_instance_uid in row.subjects for obj in result.objects)
            if is_subject and result.state is ResultState.FLAGGED and row.former_patient_id is None:
                demote(ledger, result, Event.WITHDRAWAL_OFFERED)
    elif row.replaces_id is not None:
        replaced = ledger.get_one(ResultRow, row.replaces_id)
        ledger.apply(replaced, Event.NEW_VERSION_OFFERED)
        replaced.explain(Reason.REPLACED.explain(version=row.version))
        cancel_unsent(ledger, replaced)


def is_own_object(ledger: Transaction, sop_instance_uid: str) -> bool:
    return bool(ledger.connection().scalar(_IS_OWN, {"uid": sop_instance_uid}))


def is_object_file(ledger: Transaction, path: str) -> bool:
    """Say whether a path is an object's file, or a folder that has one."""
    is_inside = (ObjectRow.path > f"{path}/") & (ObjectRow.path < f"{path}0")  # "0" follows "/"
    return bool(ledger.scalar(select(exists().where((ObjectRow.path == path) | is_inside))))


def may_be_shown(config: Config) -> ColumnElement[bool]:
    """Return the condition for serving an object by DICOMweb. The query must join its result and study."""
    delivery = aliased(DeliveryRow)
    held_back = exists().where(delivery.object_id == ObjectRow.id, delivery.state == DeliveryState.HELD_BACK)
    rules = (None, *(rule.name for rule in config.rules))
    allowed = or_(*((ResultRow.rule == rule) & _allows_research(route_of(config, rule)) for rule in rules))
    is_released = ~ResultRow.is_held & (ObjectRow.research_model.is_(None) | (allowed & ~held_back))
    return IS_VALID & ~ObjectRow.is_purged & is_released & SOURCES_ARE_RELEASED & ~ResultRow.is_prior_only


def _allows_research(route: Route) -> ColumnElement[bool]:
    if isinstance(route.research_scores, bool):
        return true() if route.research_scores else false()
    return ObjectRow.research_model.in_(route.research_scores)


def valid_ids(ledger: Transaction, study: StudyRow) -> set[int]:
    return set(
        ledger.scalars(select(ResultRow.id).filter_by(study_id=study.id).join(StudyRow).where(IS_VALID))
    )


def superseded_ids(rows: Sequence[ResultRow]) -> set[int]:
    """Return a study's declines that a fallback's result hides, from the same job or still current."""
    revisions = {row.revision for row in rows if row.status is Status.DECLINED}
    latest = [row for row in rows if row.revision in revisions or row.state is ResultState.CURRENT]
    hidden = superseded_declines([AnalyzerStatus(row.analyzer, row.family, row.status) for row in latest])
    return {row.id for row, is_hidden in zip(latest, hidden, strict=True) if is_hidden}


def superseded_in(ledger: Transaction, study_ids: Collection[int]) -> set[int]:
    """Return the superseded declines of many studies, without loading their measurements."""
    columns = (ResultRow.analyzer, ResultRow.family, ResultRow.status, ResultRow.state, ResultRow.revision)
    query = select(ResultRow).options(load_only(ResultRow.study_id, *columns))
    query = query.where(ResultRow.study_id.in_(study_ids)).order_by(ResultRow.study_id, ResultRow.id)
    by_study = groupby(ledger.scalars(query), lambda row: row.study_id)
    return {result_id for _, rows in by_study for result_id in superseded_ids(list(rows))}


def decline_reasons(
    rows: Sequence[ResultRow], revision: int, withdrawn: Collection[ResultRow] = ()
) -> list[str]:
    """Return why each family declined at this revision, and why the analyzers of `withdrawn` results did."""
    hidden, analyzers = superseded_ids(rows), {row.analyzer for row in withdrawn}
    declined = (row for row in rows if row.status is Status.DECLINED and row.revision == revision)
    shown = (row for row in declined if row.id not in hidden or row.analyzer in analyzers)
    return list(dict.fromkeys(row.reason for row in shown if row.reason))
