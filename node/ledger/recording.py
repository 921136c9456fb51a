"""Records a job's results with their objects, and addresses each object to its destinations."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from sqlalchemy import delete, select

from analyzers.output import counted
from analyzers.results import Status
from node.assignments import (
    JobOutcome,
    NewResult,
    WrittenObject,
    content_fields,
)
from node.config import Config
from node.ledger import fetches
from node.ledger.database import Transaction
from node.ledger.results import confirm, invalidate, is_uploaded, of_study, superseded_ids, with_objects
from node.ledger.tables import (
    DeliveryRow,
    ObjectRow,
    ResultRow,
    SeriesRow,
    StudyRow,
)
from node.lifecycle import DeliveryState, Reason, ResultState
from node.routing.router import Route, route_of

UPLOAD_HOLD = "The images were uploaded, so the results wait until a person has checked whose they are."


def record(ledger: Transaction, study: StudyRow, revision: int, outcome: JobOutcome, config: Config) -> None:
    """Record what a job found in the study as it was at `revision`."""
    # A result without objects is kept only until the next job. The timeline still mentions it.
    ledger.execute(delete(ResultRow).filter_by(study_id=study.id, version=None))
    study.header = outcome.header
    for series in ledger.scalars(select(SeriesRow).filter_by(study_id=study.id)):
        series.passed_over = outcome.passed_over.get(series.uid)
    if revision == study.revision:
        _update_earlier(ledger, study, outcome)
    else:
        ledger.note(study, "The study changed during the analysis, so its results wait for the next one.")
    found = [replace(new, route=_route(ledger, study, new.route, config)) for new in outcome.new]
    rows = [_add(ledger, study, revision, new, config) for new in found]
    superseded = superseded_ids(of_study(ledger, study))
    for row, new in zip(rows, found, strict=True):
        if row.id not in superseded:
            _add_to_timeline(ledger, study, row, new.route)
    if config.fetch_priors_from and any(row.visit for row in rows) and not fetches.of_study(ledger, study):
        study.prior_search_at = ledger.now


def record_comparison(
    ledger: Transaction, study: StudyRow, new: NewResult, sources: Sequence[ResultRow], config: Config
) -> None:
    route = _route(ledger, study, new.route, config)
    if any(source.is_unreleased for source in sources):
        route = replace(route, hold=True, holds_new_versions=True)
    row = _add(ledger, study, study.revision, replace(new, route=route), config)
    row.is_comparison, row.patient_id, row.sources = True, sources[-1].patient_id, list(sources)
    _add_to_timeline(ledger, study, row, route)
    if row.objects:
        study.purged_at = None  # so that retention frees the new files too


def _update_earlier(ledger: Transaction, study: StudyRow, outcome: JobOutcome) -> None:
    for row in with_objects(ledger, study):
        if row.id in outcome.confirmed:
            confirm(ledger, row)
            if found := outcome.confirmed[row.id]:
                if found.visit and row.visit and row.fingerprint != found.provenance.fingerprint:
                    row.visit = found.visit.as_json()  # the corrected tags may decide what is comparable
                row.identity, row.fingerprint = found.provenance.identity, found.provenance.fingerprint
                row.passed_over = {**row.passed_over, **found.content.passed_over}
                row.legend = {**row.legend, "later_fallback_reason": found.content.legend["fallback_reason"]}
            ledger.note(study, f"{row.analyzer}: version {row.version} is still valid.")
        elif row.id in outcome.outdated:
            is_rerun = any(
                new.objects and new.provenance.fingerprint == row.fingerprint for new in outcome.new
            )
            invalidate(ledger, row, Reason.RERUN if is_rerun else Reason.NOT_CONFIRMED)


def _route(ledger: Transaction, study: StudyRow, route: Route, config: Config) -> Route:
    """Apply the holds that depend on how the images came."""
    if route.send_to and is_uploaded(ledger, study):  # an outside patient's ID may be a local patient's too
        return replace(route, hold=True, hold_reason=UPLOAD_HOLD)
    if fetch := fetches.of_study(ledger, study):
        if fetch.prior_for:
            return replace(route, send_to=(), hold_reason=None, is_prior_only=True)
        # `studies fetch --send` lifts the hold on an old study, but not that of `delivery: hold`.
        return replace(route, hold=route_of(config, route.rule).hold or not fetch.send)
    return route


def _add(ledger: Transaction, study: StudyRow, revision: int, new: NewResult, config: Config) -> ResultRow:
    route = new.route
    row = ResultRow(
        **content_fields(new.content),
        **asdict(new.provenance) | {"images": sorted(new.provenance.images)},
        study_id=study.id,
        state=ResultState.WITHHELD if new.withheld else ResultState.CURRENT,
        rule=route.rule,
        revision=revision,
        header=new.header,
        version=new.version,
        replaces_id=new.replaces_id,
        slices_path=new.slices_path,
        visit=new.visit.as_json() if new.visit and new.objects else None,
        patient_id=new.visit.patient_id if new.visit and new.objects else None,
        objects=list(_objects(ledger, study, new, route, config)),
    )
    row.explain(new.withheld)
    if row.status is Status.DECLINED:
        row.notify = [to for to in route.send_to if route.notify_declined and _accepts(config, to, "capture")]
    states = {delivery.state for delivery in row.deliveries}
    is_being_sent = DeliveryState.PENDING in states and DeliveryState.HELD not in states
    row.is_prior_only = route.is_prior_only and not states
    row.is_held = route.hold and bool(row.objects or row.notify) and not (is_being_sent or row.is_prior_only)
    ledger.add(row)
    return row


def _objects(
    ledger: Transaction, study: StudyRow, new: NewResult, route: Route, config: Config
) -> Iterator[ObjectRow]:
    """Address each object to its route's destinations, and to any that has a version that it replaces.

    A hold does not apply to the latter, which would otherwise go on showing the old numbers.
    """
    earlier = list(_replaced_versions(ledger, new.replaces_id))
    offered = {(d.object.task, d.destination) for row in earlier for d in row.deliveries if d.offered_at}
    is_urgent = bool(earlier) and not (earlier[0].state.is_taken_back or route.holds_new_versions)
    if is_urgent and is_uploaded(ledger, study):  # a person checked only the earlier version's patient
        is_urgent = earlier[0].identity == new.provenance.identity
    for written in new.objects:
        with_earlier = sorted(destination for task, destination in offered if task == written.task)
        states = {
            to: _first_state(written, route, is_urgent and to in with_earlier)
            for to in (*route.send_to, *with_earlier)
            if _accepts(config, to, written.kind) and to not in route.barred
        }
        yield object_row(ledger, study, written, states, config)


def object_row(
    ledger: Transaction,
    study: StudyRow,
    written: WrittenObject,
    states: dict[str, DeliveryState],
    config: Config,
) -> ObjectRow:
    """Return the row of a new object, with a delivery for each destination in `states`."""
    row = ObjectRow(**asdict(written), study_id=study.id, deliveries=[])
    for destination, state in states.items():
        peer = config.peers.get(destination)
        has_no_address = state is DeliveryState.PENDING and not (peer and peer.can_be_called)
        state = DeliveryState.PARKED if has_no_address else state
        row.deliveries.append(DeliveryRow(destination=destination, state=state, due_at=ledger.now))
        if has_no_address:
            row.deliveries[-1].explain(Reason.NO_ADDRESS.explain(peer=destination))
    return row


def _replaced_versions(ledger: Transaction, result_id: int | None) -> Iterator[ResultRow]:
    while result_id is not None:
        yield (row := ledger.get_one(ResultRow, result_id))
        result_id = row.replaces_id


def _first_state(written: WrittenObject, route: Route, is_urgent: bool) -> DeliveryState:
    if not route.may_send(written.research_model):
        return DeliveryState.HELD_BACK
    return DeliveryState.HELD if route.hold and not is_urgent else DeliveryState.PENDING


def _accepts(config: Config, destination: str, kind: str) -> bool:
    return destination not in config.peers or config.peers[destination].accepts_kind(kind)


def _add_to_timeline(ledger: Transaction, study: StudyRow, row: ResultRow, route: Route) -> None:
    made = f"Version {row.version}, with {counted(len(row.objects), 'object')}."
    ledger.note(study, f"{row.analyzer}: {row.status}. {row.reason or row.note or made}")
    if row.is_prior_only and row.objects:
        ledger.note(study, "The study was fetched only as a prior, so this result is not sent.")
    if row.is_held and route.hold_reason:
        ledger.note(study, route.hold_reason)
    for model in dict.fromkeys(obj.research_model for obj in row.objects):
        if route.send_to and not route.may_send(model):
            ledger.note(study, f"The research score of {model} is held back.")
