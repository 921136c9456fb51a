"""One job, from stored images to synced objects. This runs in a worker, never in the listener."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from analyzers.dicom.studies import Study, find_studies
from analyzers.pipeline import analyze
from analyzers.protocol import Analyzer, Options, families_of, preferred_analyzers
from analyzers.results import Result, Status, score_entry
from node.assignments import (
    Assignment,
    EarlierResult,
    JobOutcome,
    NewResult,
    Provenance,
    legend_of,
    write_object,
)
from node.config import Config, chosen_models
from node.lifecycle import ResultState
from node.routing import router
from node.routing.router import Route
from node.storage import DataDirectory
from node.workers.versions import Known, Lineage, New, Verdict, Withheld, basis_of, is_outdated
from sr_templates.header import read_header
from sr_templates.render import render
from sr_templates.score_text import score_summary
from sr_templates.types import Policy

log = logging.getLogger(__name__)


def run_job(assignment: Assignment, config: Config, analyzers: Sequence[Analyzer]) -> JobOutcome:
    study = _read_study(assignment, config)
    senders = {config.data_dir / path: sender for path, sender in assignment.senders.items()}
    plan = router.plan_study(config, analyzers, study, senders)
    options = Options(device=config.device, models=chosen_models(config), thresholds=config.thresholds)
    families = families_of(analyzers)
    analysis = analyze(plan.study, options, analyzers=analyzers, skip=families.keys() - plan.routes.keys())
    results = [replace(r, passed_over={**plan.passed_over, **r.passed_over}) for r in analysis.results]
    found = [(r, basis_of(r, study, families.get(r.analyzer, r.analyzer))) for r in results]
    done = [(result, basis) for result, basis in found if result.status is Status.DONE]
    lineage = Lineage(
        [_in_family(earlier, families) for earlier in assignment.history.results],
        frozenset(instance.sop_instance_uid for instance in plan.study.instances),
        config.limits.replacements,
        assignment.rerun,
        preferred_analyzers(analyzers),
        plan.routes.keys(),
    )
    verdicts = lineage.judge([basis for _, basis in done])

    new = [
        _summary(result, basis, plan.routes[result.analyzer])
        for result, basis in found
        if result.status is not Status.DONE
    ]
    confirmed: dict[int, Mapping[str, str]] = {}
    later_notes: dict[int, list[str]] = {}
    for number, ((result, basis), verdict) in enumerate(zip(done, verdicts, strict=True), start=1):
        route = plan.routes[result.analyzer]
        match verdict:
            case Known(earlier):
                confirmed[earlier.id] = result.passed_over
                later_notes[earlier.id] = _notes_on_declines(result, results)
            case Withheld(why):
                new.append(replace(_summary(result, basis, route), withheld=why))
            case New():
                policy = _policy(config, verdict, assignment.history.declined_at)
                bare, folder = _summary(result, basis, route), f"{assignment.folder}/{number}"
                new.append(_rendered(result, bare, verdict.replaces, policy, config, folder))
    unseen = _out_of_reach(lineage, verdicts) - confirmed.keys()
    confirmed |= {e.id: {} for e in lineage.earlier if e.id in unseen and not is_outdated(e.basis, study)}
    # A fault of ours says nothing against an earlier result.
    failed = {result.basis.family for result in new if result.status is Status.FAILED}
    judged = {earlier.id for earlier in lineage.revivable if earlier.basis.family not in failed}
    unconfirmed, reason = frozenset(judged - confirmed.keys()), plan.reason or analysis.reason
    header = _header(study, analyzers)
    return JobOutcome(tuple(new), confirmed, unconfirmed, reason, plan.passed_over, header, later_notes)


def load_models(config: Config) -> None:
    from analyzers.models.inference import load_model  # torch is slow to import

    for folder in filter(None, chosen_models(config).values()):
        load_model(folder, config.device)


def _read_study(assignment: Assignment, config: Config) -> Study:
    paths = [config.data_dir / path for path in assignment.senders]
    for path in paths:
        path.stat()  # a file that has gone is our fault, not a gap in the scan
    (study,) = find_studies(paths)
    return study


def _in_family(earlier: EarlierResult, families: Mapping[str, str]) -> EarlierResult:
    """A stored family may name an analyzer in the middle of today's chain."""
    family = families.get(earlier.basis.family, earlier.basis.family)
    return replace(earlier, basis=replace(earlier.basis, family=family))


def _header(study: Study, analyzers: Sequence[Analyzer]) -> bytes | None:
    """A scan states the patient and the study more fully than a dose report does."""
    scans = (image for image in study.instances if any(analyzer.accepts(image) for analyzer in analyzers))
    try:
        return read_header(next(scans, study.instances[0]).path).as_bytes()
    except Exception:  # pydicom has no one error for a broken element
        log.exception("Study %s: no header could be kept for its notices", study.uid)
        return None


def _out_of_reach(lineage: Lineage, verdicts: Sequence[Verdict]) -> set[int]:
    """Return the current results whose images or analyzer this job lacked. Unless replaced, they stand."""
    replaced = {v.replaces.id for v in verdicts if isinstance(v, New) and v.replaces}
    current = (earlier for earlier in lineage.earlier if earlier.standing is ResultState.CURRENT)
    return {e.id for e in current if not lineage.was_reanalysed(e)} - replaced


def _notes_on_declines(result: Result, results: Sequence[Result]) -> list[str]:
    """A known result gets no new pages, yet may have a new reason, as when an unfit expiration has come."""
    reasons = [other.reason for other in results if other.status is Status.DECLINED and other.reason]
    notes = result.findings.notes if result.findings else ()
    return [note for note in notes if any(reason in note for reason in reasons)]


def _summary(result: Result, basis: Provenance, route: Route) -> NewResult:
    return NewResult(
        basis,
        route,
        result.version,
        result.status,
        result.reason,
        result.warnings,
        {role: {"uid": source.uid, "label": source.label} for role, source in result.inputs.items()},
        dict(result.passed_over),
        {
            region: {key: float(v) for key, v in values.items()}
            for region, values in result.measurements.items()
        },
        tuple(score_entry(score) | {"summary": score_summary(score)} for score in result.scores),
        datetime.now(UTC),
        legend_of(result),
    )


def _policy(config: Config, verdict: New, declined_at: datetime | None) -> Policy:
    policy = Policy(config.palette, version=verdict.version, declined_at=declined_at)
    if earlier := verdict.replaces:
        policy = replace(policy, replaces=earlier.report, replaces_scores=earlier.score_reports)
        return replace(policy, follows_withdrawal=earlier.standing.is_taken_back)
    return policy


def _rendered(
    result: Result, new: NewResult, earlier: EarlierResult | None, policy: Policy, config: Config, folder: str
) -> NewResult:
    try:
        rendering = render(result, policy)
    except Exception as error:
        log.exception("The objects of %s could not be made", result.analyzer)
        return replace(
            new, status=Status.FAILED, scores=(), reason=f"Rendering raised {type(error).__name__}."
        )
    data = DataDirectory(config.data_dir)
    objects = tuple(write_object(obj, data, f"{folder}/{obj.name}.dcm") for obj in rendering.objects)
    return replace(new, version=policy.version, replaces_id=earlier.id if earlier else None, objects=objects)
