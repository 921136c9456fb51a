"""One job, from stored images to objects on disk. This runs in a worker process, never in the listener."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from analyzers.dicom.decoding import read_used_bits
from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import parse_file
from analyzers.dicom.studies import Study, find_studies
from analyzers.errors import UnfitInputError
from analyzers.geometry import Frame
from analyzers.pipeline import analyze
from analyzers.protocol import Analyzer, Options, families_of, preferred_analyzers
from analyzers.results import Result, Status
from node.assignments import Assignment, EarlierResult, JobOutcome, NewResult, ResultContent, write_object
from node.config import Config, chosen_models
from node.lifecycle import ResultState
from node.routing import router
from node.slices import encode_slices
from node.storage import DataDirectory
from node.workers.versions import Known, New, VersionHistory, Withheld, provenance_of, was_corrected
from sr_templates.header import read_header
from sr_templates.render import render
from sr_templates.types import Policy

log = logging.getLogger(__name__)

# A PACS files or places result objects by these, so a change to one needs a new version.
FILING_TAGS = ("AccessionNumber", "StudyDate", "FrameOfReferenceUID", "PatientOrientation")
SAMPLED_FRAMES = 3  # of each series. Their pixels identify it
MIN_GREY_LEVELS = 32  # a frame with fewer, such as a blank one or a mask, could be in anyone's scan
WRITING_THREADS = 8  # each waits for the disk, which can commit their syncs together


def run_job(assignment: Assignment, config: Config, analyzers: Sequence[Analyzer]) -> JobOutcome:
    study, by_name = _read_study(assignment, config), {analyzer.name: analyzer for analyzer in analyzers}
    senders = {config.data_dir / path: sender for path, sender in assignment.senders.items()}
    plan = router.plan_study(config, analyzers, study, senders)
    options = Options(device=config.device, models=chosen_models(config), thresholds=config.thresholds)
    options = replace(options, aligned_scan=_keeps_slices(config))
    families, preferred = families_of(analyzers), preferred_analyzers(analyzers)
    analysis = analyze(plan.study, options, analyzers=analyzers, skip=families.keys() - plan.routes.keys())

    found = []
    for result in analysis.results:
        result = replace(result, passed_over={**plan.passed_over, **result.passed_over})
        name, source = result.analyzer, next(iter(_frames_of(result)), None)
        why_fallback = _fallback_reason(analysis.results, preferred.get(name, ()))
        content = ResultContent.of(result, why_fallback, _filing(source.path) if source else ())
        provenance = provenance_of(result, study, families.get(name, name), by_name.get(name))
        header = _header_of(source.path) if source else None
        found.append((result, NewResult(content, provenance, plan.routes[name], header, visit=result.visit)))

    history = VersionHistory(
        [_in_current_family(earlier, families) for earlier in assignment.earlier],
        frozenset(instance.sop_instance_uid for instance in plan.study.instances),
        config.limits.replacements,
        assignment.rerun,
        preferred,
        plan.routes.keys(),
        first_version=assignment.copied.version + 1,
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
        pixel_digests=_pixel_digests(analysis.results, study),
        is_worth_retrying=analysis.is_worth_retrying,
    )


def load_models(config: Config) -> None:
    from analyzers.models.inference import load_model  # torch is slow to import

    for folder in filter(None, chosen_models(config).values()):
        load_model(folder, config.device)


def _keeps_slices(config: Config) -> bool:
    """Only the console shows slices. A cluster's workers do not read `web`, so they always keep them."""
    return bool(config.web or config.broker)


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
    decisions = history.decide([new for _, new in done])
    new_results, confirmed = [new for result, new in found if result.status is not Status.DONE], {}
    for number, ((result, new), decision) in enumerate(zip(done, decisions, strict=True), start=1):
        match decision:
            case Known(earlier):
                confirmed[earlier.id] = new
            case Withheld(why):
                new_results.append(replace(new, withheld=why))
            case New(earlier):
                new = replace(new, version=decision.version, replaces_id=earlier.id if earlier else None)
                policy, folder = _policy(config, decision, assignment), f"{assignment.folder}/{number}"
                new_results.append(_with_objects(new, result, policy, config, folder))
    return JobOutcome(tuple(new_results), confirmed)


def _policy(config: Config, decision: New, assignment: Assignment) -> Policy:
    policy = Policy(config.palette, version=decision.version, declined_at=assignment.declined_at)
    policy = replace(policy, copied_series=assignment.copied.series)
    if earlier := decision.replaces:
        policy = replace(policy, replaces=earlier.report, replaces_scores=earlier.score_reports)
        return replace(policy, follows_withdrawal=earlier.state.is_taken_back)
    return policy


def _with_objects(new: NewResult, result: Result, policy: Policy, config: Config, folder: str) -> NewResult:
    try:
        rendering = render(result, policy)
        slices = encode_slices(result, policy.palette) if _keeps_slices(config) else []
    except Exception as error:
        log.exception("The objects of %s could not be made", result.analyzer)
        reason = f"Rendering raised {type(error).__name__}."
        failed = replace(new.content, status=Status.FAILED, scores=(), reason=reason)
        return NewResult(failed, new.provenance, new.route)
    data = DataDirectory(config.data_dir)
    with ThreadPoolExecutor(WRITING_THREADS) as pool:
        written = [
            pool.submit(write_object, each, data, f"{folder}/{each.name}.dcm") for each in rendering.objects
        ]
        if slices_path := f"{folder}.slices" if slices else None:
            with data.create(slices_path) as file:
                file.writelines(slices)
    return replace(new, objects=tuple(each.result() for each in written), slices_path=slices_path)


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
    return _header_of(next(scans, study.instances[0]).path)


def _header_of(path: Path) -> bytes | None:
    try:
        return read_header(path).as_bytes()
    except Exception:  # pydicom raises many kinds of error for a broken element
        log.exception("The patient and study tags of %s could not be kept for notices", path.name)
        return None


def _frames_of(result: Result) -> list[Frame]:
    return [frame for source in result.inputs.values() for frame in source.frames if frame]


def _filing(path: Path) -> list[str]:
    with without_pydicom_warnings():
        return list(map(parse_file(path).header.text, FILING_TAGS))


def _pixel_digests(results: Sequence[Result], study: Study) -> dict[str, list[str]]:
    """Return digests of a few frames of each analysed series, by which a copy with new UIDs is known."""
    by_path, digests = {instance.path: instance for instance in study.instances}, dict[str, list[str]]()
    for source in {source.frames: source for result in results for source in result.inputs.values()}.values():
        frames = (frame for frame in source.frames if frame)
        for frame in sorted(frames, key=lambda f: _sampling_order(by_path[f.path], f))[:SAMPLED_FRAMES]:
            instance = by_path[frame.path]
            if digest := _pixel_digest(instance, (frame.number or 1) - 1):
                digests.setdefault(instance.series_uid, []).append(digest)
    return digests


def _sampling_order(instance: Instance, frame: Frame) -> bytes:
    """Shuffle frames by their position alone, so that a copy that lacks some slices samples the same ones."""
    position_mm = instance.slices[(frame.number or 1) - 1].position_lps_mm if instance.slices else None
    return hashlib.sha256(repr([round(mm) for mm in position_mm or ()]).encode()).digest()


def _pixel_digest(instance: Instance, index: int) -> str | None:
    with suppress(UnfitInputError):
        for pixels in read_used_bits(instance, [index]) if instance.pixel_data else ():
            if np.count_nonzero(np.bincount(pixels.ravel())) >= MIN_GREY_LEVELS:
                return hashlib.sha256(pixels.astype("<u2").tobytes()).hexdigest()
    return None
