"""One job, from stored images to objects on disk. This runs in a worker process, never in the listener."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from analyzers.dicom.studies import Study, find_studies
from analyzers.pipeline import analyze
from analyzers.protocol import Analyzer, Options, families_of, preferred_analyzers
from analyzers.results import Result, Status
from node.assignments import Assignment, EarlierResult, JobOutcome, NewResult, ResultContent, write_object
from node.config import Config, chosen_models
from node.lifecycle import ResultState
from node.routing import router
from node.storage import DataDirectory
from node.workers.versions import Known, New, VersionHistory, Withheld, provenance_of, was_corrected
from sr_templates.header import read_header
from sr_templates.render import render
from sr_templates.types import Policy

log = logging.getLogger(__name__)


def run_job(assignment: Assignment, config: Config, analyzers: Sequence[Analyzer]) -> JobOutcome:
    study, by_name = _read_study(assignment, config), {analyzer.name: analyzer for analyzer in analyzers}
    senders = {config.data_dir / path: sender for path, sender in assignment.senders.items()}
    plan = router.plan_study(config, analyzers, study, senders)
    options = Options(device=config.device, models=chosen_models(config), thresholds=config.thresholds)
    families, preferred = families_of(analyzers), preferred_analyzers(analyzers)
    analysis = analyze(plan.study, options, analyzers=analyzers, skip=families.keys() - plan.routes.keys())

    found = []
    for result in analysis.results:
        name, result = (
            result.analyzer,
            replace(result, passed_over={**plan.passed_over, **result.passed_over}),
        )
        content = ResultContent.of(result, _fallback_reason(analysis.results, preferred.get(name, ())))
        provenance = provenance_of(result, study, families.get(name, name), by_name.get(name))
        found.append((result, NewResult(content, provenance, plan.routes[name])))

    history = VersionHistory(
        [_in_current_family(earlier, families) for earlier in assignment.earlier],
        frozenset(instance.sop_instance_uid for instance in plan.study.instances),
        config.limits.replacements,
        assignment.rerun,
        preferred,
        plan.routes.keys(),
    )
    outcome = _make_versions(found, history, assignment, config)
    for earlier in _unchecked(history, outcome):
        if not was_corrected(earlier.provenance, study, by_name.get(earlier.provenance.analyzer)):
            outcome = replace(outcome, confirmed={**outcome.confirmed, earlier.id: None})
    return replace(
        outcome,
        outdated=_outdated(history, outcome),
        reason=plan.reason or analysis.reason,
        passed_over=plan.passed_over,
        header=_notice_header(study, analyzers),
        is_worth_retrying=analysis.is_worth_retrying,
    )


def load_models(config: Config) -> None:
    from analyzers.models.inference import load_model  # torch is slow to import

    for folder in filter(None, chosen_models(config).values()):
        load_model(folder, config.device)


def _read_study(assignment: Assignment, config: Config) -> Study:
    paths = [config.data_dir / path for path in assignment.senders]
    for path in paths:
        path.stat()  # a missing file must fail the job, and not be declined as a gap in the scan
    (study,) = find_studies(paths)
    return study


def _fallback_reason(results: Sequence[Result], preferred: Sequence[str]) -> str | None:
    """Return why the nearest analyzer up a fallback's chain declined."""
    reasons = {result.analyzer: result.reason for result in results if result.status is Status.DECLINED}
    return next((reasons[name] for name in preferred if name in reasons), None)


def _in_current_family(earlier: EarlierResult, families: Mapping[str, str]) -> EarlierResult:
    """The analyzer that headed a chain when the result was stored may since have become a fallback."""
    family = families.get(earlier.provenance.family, earlier.provenance.family)
    return replace(earlier, provenance=replace(earlier.provenance, family=family))


def _make_versions(
    found: Sequence[tuple[Result, NewResult]], history: VersionHistory, assignment: Assignment, config: Config
) -> JobOutcome:
    """Render the results that are new, and list the earlier ones that were found again."""
    done = [(result, new) for result, new in found if result.status is Status.DONE]
    decisions = history.decide([new.provenance for _, new in done])
    new_results, confirmed = [new for result, new in found if result.status is not Status.DONE], {}
    for number, ((result, new), decision) in enumerate(zip(done, decisions, strict=True), start=1):
        match decision:
            case Known(earlier):
                confirmed[earlier.id] = new.content
            case Withheld(why):
                new_results.append(replace(new, withheld=why))
            case New(earlier):
                new = replace(new, version=decision.version, replaces_id=earlier.id if earlier else None)
                policy, folder = _policy(config, decision, assignment), f"{assignment.folder}/{number}"
                new_results.append(_with_objects(new, result, policy, config, folder))
    return JobOutcome(tuple(new_results), confirmed)


def _policy(config: Config, decision: New, assignment: Assignment) -> Policy:
    policy = Policy(config.palette, version=decision.version, declined_at=assignment.declined_at)
    if earlier := decision.replaces:
        policy = replace(policy, replaces=earlier.report, replaces_scores=earlier.score_reports)
        return replace(policy, follows_withdrawal=earlier.state.is_taken_back)
    return policy


def _with_objects(new: NewResult, result: Result, policy: Policy, config: Config, folder: str) -> NewResult:
    try:
        rendering = render(result, policy)
    except Exception as error:
        log.exception("The objects of %s could not be made", result.analyzer)
        reason = f"Rendering raised {type(error).__name__}."
        failed = replace(new.content, status=Status.FAILED, scores=(), reason=reason)
        return NewResult(failed, new.provenance, new.route)
    data = DataDirectory(config.data_dir)
    objects = tuple(write_object(obj, data, f"{folder}/{obj.name}.dcm") for obj in rendering.objects)
    return replace(new, objects=objects)


def _unchecked(history: VersionHistory, outcome: JobOutcome) -> list[EarlierResult]:
    """Return the current results whose images or analyzer this job lacked, and that it did not replace."""
    settled = {new.replaces_id for new in outcome.new}.union(outcome.confirmed)
    current = (earlier for earlier in history.earlier if earlier.state is ResultState.CURRENT)
    return [
        earlier for earlier in current if earlier.id not in settled and not history.was_reanalysed(earlier)
    ]


def _outdated(history: VersionHistory, outcome: JobOutcome) -> frozenset[int]:
    """A failure is our fault, and so says nothing against the earlier results of its family."""
    failed = {new.provenance.family for new in outcome.new if new.content.status is Status.FAILED}
    checked = {earlier.id for earlier in history.confirmable if earlier.provenance.family not in failed}
    return frozenset(checked - outcome.confirmed.keys())


def _notice_header(study: Study, analyzers: Sequence[Analyzer]) -> bytes | None:
    """Prefer a scan's header, since a dose report often has fewer of the patient and study tags."""
    scans = (image for image in study.instances if any(analyzer.accepts(image) for analyzer in analyzers))
    try:
        return read_header(next(scans, study.instances[0]).path).as_bytes()
    except Exception:  # pydicom raises many kinds of error for a broken element
        log.exception("Study %s: no header could be kept for its notices", study.uid)
        return None
