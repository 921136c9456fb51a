"""Results as recorded: their objects, their standing, and what replaces what."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby

from sqlalchemy import ColumnElement, bindparam, delete, exists, false, or_, select, true, update
from sqlalchemy.orm import aliased, load_only, selectinload

from analyzers.pipeline import AnalyzerStatus, superseded_declines
from analyzers.results import Status
from node.assignments import EarlierResult, History, JobOutcome, NewResult, Provenance, WrittenObject
from node.config import Config
from node.ledger import fetches
from node.ledger.database import Transaction
from node.ledger.tables import DeliveryRow, ObjectRow, ResultRow, SeriesRow, StudyRow
from node.lifecycle import DeliveryState, ResultState
from node.routing.router import Route, route_of
from node.wording import counted
from sr_templates.types import NoticeKind, Predecessor

# Current, and confirmed for the study as it is now. Nothing else is sent or shown.
IS_UP_TO_DATE = (ResultRow.standing == ResultState.CURRENT) & (ResultRow.revision == StudyRow.revision)

_IS_OWN = select(exists().where(ObjectRow.sop_instance_uid == bindparam("uid")))


def of_study(ledger: Transaction, study: StudyRow) -> list[ResultRow]:
    """Return its results and notices, oldest first, with their objects and deliveries."""
    whole = selectinload(ResultRow.objects).selectinload(ObjectRow.deliveries)
    rows = select(ResultRow).filter_by(study_id=study.id).order_by(ResultRow.id)
    return list(ledger.scalars(rows.options(whole)))


def history(ledger: Transaction, study: StudyRow) -> History:
    rows = of_study(ledger, study)
    earlier = (row for row in rows if row.version and row.standing is not ResultState.CANCELLED)
    seen = [row for row in rows if row.offered_at and row.notice in (None, NoticeKind.DECLINED)]
    declined_at = seen[-1].created_at if seen and seen[-1].notice else None
    return History(tuple(map(_as_earlier, earlier)), declined_at)


def record(ledger: Transaction, study: StudyRow, revision: int, outcome: JobOutcome, config: Config) -> None:
    """Record what a job found in the study as it was at `revision`."""
    # Results without objects only describe the latest job. The timeline remembers the others.
    ledger.execute(delete(ResultRow).filter_by(study_id=study.id, version=None, notice=None))
    study.header, study.changed_at = outcome.header, ledger.now
    for series in ledger.scalars(select(SeriesRow).filter_by(study_id=study.id)):
        series.passed_over = outcome.passed_over.get(series.uid)
    if revision == study.revision:
        _judge_earlier(ledger, study, outcome)
    else:
        ledger.note(study, "The study changed meanwhile, so its results wait for the next analysis.")
    fetch = fetches.of_study(ledger, study)
    rows = [_as_row(study, revision, new) for new in outcome.new]
    for row, new in zip(rows, outcome.new, strict=True):
        is_pilot = route_of(config, new.route.rule).hold  # `--send` lifts only the hold for a study's age
        route = replace(new.route, hold=is_pilot or not fetch.send) if fetch else new.route
        _enter(ledger, row, replace(new, route=route), config)
    superseded = superseded_ids(of_study(ledger, study))
    for row, new in zip(rows, outcome.new, strict=True):
        if row.id not in superseded:
            _add_to_timeline(ledger, study, row, new)


def made_from(ledger: Transaction, study: StudyRow, series_uid: str) -> list[ResultRow]:
    return [
        row
        for row in _with_objects(ledger, study)
        if any(s["uid"] == series_uid for s in row.inputs.values())
    ]


def disown_all(ledger: Transaction, study: StudyRow, why: str) -> None:
    """The study is another patient's now, so no notice may name the former one either."""
    study.header = None
    for row in _with_objects(ledger, study):
        disown(ledger, row, why)


def disown_users(ledger: Transaction, study: StudyRow, sop_instance_uid: str, why: str) -> None:
    for row in _with_objects(ledger, study):
        if row.standing is ResultState.CURRENT and sop_instance_uid in row.images:
            disown(ledger, row, why)


def disown(ledger: Transaction, row: ResultRow, why: str) -> None:
    """`why` may be printed on a withdrawal page."""
    if row.standing is ResultState.CURRENT:
        row.note = why
        demote(ledger, row, ResultState.FLAGGED if row.offered_at else ResultState.CANCELLED, why)


def demote(ledger: Transaction, row: ResultRow, standing: ResultState, why: str = "") -> None:
    """Only a flagged result can stand again, so only it keeps what is unsent."""
    row.standing, row.study.changed_at = standing, ledger.now
    ledger.note(row.study, f"{row.analyzer}: version {row.version} is {standing}. {why}".strip())
    if standing is not ResultState.FLAGGED:
        cancel_unsent(ledger, row)


def cancel_unsent(ledger: Transaction, row: ResultRow) -> None:
    ledger.execute(
        update(DeliveryRow)
        .where(DeliveryRow.object_id.in_(select(ObjectRow.id).filter_by(result_id=row.id)))
        .where(DeliveryRow.state != DeliveryState.SENT)
        .values(state=DeliveryState.CANCELLED)
    )


def mark_offered(ledger: Transaction, row: ResultRow) -> None:
    """From now on a destination may hold this result or notice, so only a new version can undo it."""
    row.offered_at = ledger.now
    if row.replaces_id is not None:
        predecessor = ledger.get_one(ResultRow, row.replaces_id)
        predecessor.standing, predecessor.note = ResultState.REPLACED, f"Version {row.version} replaces it."
        cancel_unsent(ledger, predecessor)
    for earlier in _with_objects(ledger, row.study) if row.subjects else ():
        named = any(obj.sop_instance_uid in (row.subjects or ()) for obj in earlier.objects)
        if named and earlier.standing is ResultState.FLAGGED:
            demote(ledger, earlier, ResultState.WITHDRAWN)


def is_own_object(ledger: Transaction, sop_instance_uid: str) -> bool:
    return bool(ledger.connection().scalar(_IS_OWN, {"uid": sop_instance_uid}))


def is_object_file(ledger: Transaction, path: str) -> bool:
    return bool(ledger.scalar(select(exists().where(ObjectRow.path == path))))


def may_be_shown(config: Config) -> ColumnElement[bool]:
    """The condition, on an object with its result and study, for giving it to whoever asks."""
    delivery = aliased(DeliveryRow)
    held_back = exists().where(delivery.object_id == ObjectRow.id, delivery.state == DeliveryState.HELD_BACK)
    rules = (None, *(rule.name for rule in config.rules))
    allowed = or_(*((ResultRow.rule == rule) & _is_let_out(route_of(config, rule)) for rule in rules))
    is_free = ~ResultRow.is_held & (ObjectRow.research_model.is_(None) | (allowed & ~held_back))
    return IS_UP_TO_DATE & ResultRow.notice.is_(None) & ~ObjectRow.is_purged & is_free


def _is_let_out(route: Route) -> ColumnElement[bool]:
    if isinstance(route.research_scores, bool):
        return true() if route.research_scores else false()
    return ObjectRow.research_model.in_(route.research_scores)


def _enter(ledger: Transaction, row: ResultRow, new: NewResult, config: Config) -> None:
    row.objects = addressed(ledger, new, config)
    row.notify = told_of_decline(new.route, config) if new.status is Status.DECLINED else None
    states = {delivery.state for obj in row.objects for delivery in obj.deliveries}
    is_all_on_its_way = DeliveryState.PENDING in states and DeliveryState.HELD not in states
    row.is_held = new.route.hold and bool(row.objects or row.notify) and not is_all_on_its_way
    ledger.add(row)


def _add_to_timeline(ledger: Transaction, study: StudyRow, row: ResultRow, new: NewResult) -> None:
    made = f"Version {new.version}, with {counted(len(new.objects), 'object')}."
    ledger.note(study, f"{row.analyzer}: {new.status}. {new.reason or new.withheld or made}")
    if row.is_held and new.route.hold_reason:
        ledger.note(study, new.route.hold_reason)
    for model in dict.fromkeys(written.research_model for written in new.objects):
        if new.route.send_to and not new.route.may_send(model):
            ledger.note(study, f"The research score of {model} is held back.")


def _with_objects(ledger: Transaction, study: StudyRow) -> list[ResultRow]:
    rows = select(ResultRow).filter_by(study_id=study.id).where(ResultRow.version.is_not(None))
    return list(ledger.scalars(rows.order_by(ResultRow.id)))


def _judge_earlier(ledger: Transaction, study: StudyRow, outcome: JobOutcome) -> None:
    for row in _with_objects(ledger, study):
        if row.id in outcome.confirmed:
            row.standing, row.note, row.revision = ResultState.CURRENT, None, study.revision
            row.passed_over = {**row.passed_over, **outcome.confirmed[row.id]}
            if row.id in outcome.later_notes:
                row.legend = {**(row.legend or {}), "later_notes": list(outcome.later_notes[row.id])}
            ledger.note(study, f"{row.analyzer}: version {row.version} still stands.")
        elif row.id in outcome.unconfirmed:
            disown(ledger, row, "A later analysis of the study did not give this result again.")


def _as_earlier(row: ResultRow) -> EarlierResult:
    assert row.version is not None
    srs = (obj for obj in row.objects if obj.kind == "sr")
    reports = {sr.task: Predecessor(sr.series_uid, sr.sop_instance_uid, row.created_at) for sr in srs}
    of_scores = {task: report for task, report in reports.items() if task}
    basis = Provenance(row.analyzer, row.family, row.identity, frozenset(row.images), row.fingerprint)
    offered = row.offered_at is not None
    return EarlierResult(row.id, basis, row.standing, offered, row.version, reports.get(None), of_scores)


def _as_row(study: StudyRow, revision: int, new: NewResult) -> ResultRow:
    return ResultRow(
        study_id=study.id,
        analyzer=new.basis.analyzer,
        analyzer_version=new.analyzer_version,
        family=new.basis.family,
        rule=new.route.rule,
        identity=new.basis.identity,
        fingerprint=new.basis.fingerprint,
        images=sorted(new.basis.images),
        status=new.status,
        reason=new.reason,
        standing=ResultState.WITHHELD if new.withheld else ResultState.CURRENT,
        note=new.withheld,
        revision=revision,
        version=new.version,
        replaces_id=new.replaces_id,
        created_at=new.created_at,
        warnings=list(new.warnings),
        inputs=dict(new.inputs),
        passed_over=dict(new.passed_over),
        measurements=dict(new.measurements),
        legend=dict(new.legend),
        scores=[dict(score) for score in new.scores],
    )


# MERGED: Which destinations a new object is for, and whether it waits.


def addressed(ledger: Transaction, new: NewResult, config: Config) -> list[ObjectRow]:
    """A replacement also goes wherever its predecessors went, whatever the rules say now.

    A hold does not keep it from a destination that would otherwise go on showing the old numbers.
    """
    predecessors = list(_predecessors(ledger, new.replaces_id))
    holders = {
        (obj.task, delivery.destination)
        for row in predecessors
        for obj in row.objects
        for delivery in obj.deliveries
        if delivery.offered_at
    }
    is_urgent = bool(predecessors) and not predecessors[0].standing.is_taken_back
    rows = []
    for written in new.objects:
        holding = sorted(destination for task, destination in holders if task == written.task)
        deliveries = [
            delivery_to(ledger, to, _state(written, new.route, is_urgent and to in holding), config)
            for to in dict.fromkeys([*new.route.send_to, *holding])
            if _takes(config, to, written.kind)
        ]
        rows.append(ObjectRow(**asdict(written), deliveries=deliveries))
    return rows


def told_of_decline(route: Route, config: Config) -> list[str]:
    return [to for to in route.send_to if route.notify_declined and _takes(config, to, "capture")]


def delivery_to(ledger: Transaction, destination: str, state: DeliveryState, config: Config) -> DeliveryRow:
    delivery = DeliveryRow(destination=destination, state=state, due_at=ledger.now)
    peer = config.peers.get(destination)
    if state is DeliveryState.PENDING and not (peer and peer.can_be_called):
        delivery.state = DeliveryState.PARKED
        delivery.note = (
            f"{destination} holds an earlier result, but the config no longer says how to call it."
        )
    return delivery


def _predecessors(ledger: Transaction, result_id: int | None) -> Iterator[ResultRow]:
    while result_id is not None:
        yield (row := ledger.get_one(ResultRow, result_id))
        result_id = row.replaces_id


def _state(written: WrittenObject, route: Route, is_urgent: bool) -> DeliveryState:
    if not route.may_send(written.research_model):
        return DeliveryState.HELD_BACK
    return DeliveryState.HELD if route.hold and not is_urgent else DeliveryState.PENDING


def _takes(config: Config, destination: str, kind: str) -> bool:
    return destination not in config.peers or config.peers[destination].accepts_kind(kind)


# MERGED: What is said of the declines among one study's rows. The ledger keeps those of its latest job.


def superseded_ids(rows: Sequence[ResultRow]) -> set[int]:
    """Return the declines that a fallback has answered: in the same job, or with a result that stands."""
    revisions = {row.revision for row in rows if row.status is Status.DECLINED}
    latest = [row for row in rows if row.revision in revisions or row.standing is ResultState.CURRENT]
    answers = [AnalyzerStatus(row.analyzer, row.family, row.status) for row in latest]
    return {
        row.id
        for row, is_superseded in zip(latest, superseded_declines(answers), strict=True)
        if is_superseded
    }


def superseded_in(ledger: Transaction, study_ids: Collection[int]) -> set[int]:
    """Return the superseded declines of many studies, without loading their measurements."""
    columns = (ResultRow.analyzer, ResultRow.family, ResultRow.status, ResultRow.standing, ResultRow.revision)
    query = select(ResultRow).options(load_only(ResultRow.study_id, *columns))
    rows = ledger.scalars(
        query.where(ResultRow.study_id.in_(study_ids)).order_by(ResultRow.study_id, ResultRow.id)
    )
    by_study = groupby(rows, lambda row: row.study_id)
    return {result_id for _, of_study in by_study for result_id in superseded_ids(list(of_study))}


def decline_reasons(
    rows: Sequence[ResultRow], revision: int, withdrawn: Collection[ResultRow] = ()
) -> list[str]:
    """Return why each family declined at this revision, and why the analyzers of `withdrawn` results did."""
    hidden, analyzers = superseded_ids(rows), {row.analyzer for row in withdrawn}
    declined = (row for row in rows if row.status is Status.DECLINED and row.revision == revision)
    shown = (row for row in declined if row.id not in hidden or row.analyzer in analyzers)
    return list(dict.fromkeys(row.reason for row in shown if row.reason))
