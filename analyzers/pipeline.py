"""Runs the analyzers on one study. The command line, the node and the Python API all call `analyze`."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from analyzers.dicom.image_kinds import why_not_axial, why_not_ct
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.protocol import Analyzer, Case, Options, installed_analyzers, preferred_analyzers
from analyzers.results import Result, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Analysis:
    study: Study
    results: tuple[Result, ...]
    reason: str | None = None  # why there are no results
    is_worth_retrying: bool = (
        False  # an analyzer or a score failed in a way that may not recur in a new process
    )


def analyze(
    study: Study,
    options: Options | None = None,
    *,
    analyzers: Sequence[Analyzer] | None = None,
    skip: Collection[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Analysis:
    """Run each analyzer on a study. Unfit input gives a declined result, and an exception a failed one.

    A fallback runs after the analyzers up its chain, and only if none of them succeeded or failed.
    That holds across an analyzer that is left out of `analyzers`, or named in `skip`.
    """
    case = Case(study, options or Options(), on_stage)
    offered = installed_analyzers() if analyzers is None else analyzers
    preferred = preferred_analyzers([*installed_analyzers(), *offered])
    results = case.results
    refusals: list[tuple[Analyzer, str]] = []
    for analyzer in sorted(offered, key=lambda analyzer: len(preferred[analyzer.name])):
        answered = {result.analyzer for result in results if result.status is not Status.DECLINED}
        if analyzer.name in skip or answered.intersection(preferred[analyzer.name]):
            continue
        start = time.perf_counter() - sum(case.seconds.values())  # shared work counts for all who use it
        try:
            found = _run(analyzer, case)
        except NotApplicableError as refusal:
            refusals.append((analyzer, str(refusal)))
            continue
        except Exception as error:
            log.exception("%s failed on study %s", analyzer.name, study.uid)
            reason = f"{type(error).__name__}: {error}"
            found = [Result(analyzer.name, analyzer.version, Status.FAILED, reason=reason)]
            case.note_failure(error)
        seconds = {**case.seconds, "total": time.perf_counter() - start}
        results += [replace(result, seconds=seconds) for result in found]
    case.clear_shared()
    why_none = None if results else _why_no_result(study, refusals)
    return Analysis(study, tuple(results), why_none, case.is_worth_retrying)


def _run(analyzer: Analyzer, case: Case) -> list[Result]:
    try:
        if case.study.conflict and any(map(analyzer.accepts, case.study.instances)):
            raise UnfitInputError(case.study.conflict)
        results = analyzer.run(case)
    except UnfitInputError as error:
        declined = Result(analyzer.name, analyzer.version, Status.DECLINED)
        return [replace(declined, reason=str(error), passed_over=error.passed_over)]
    return [replace(r, window_hu=getattr(analyzer, "window_hu", r.window_hu)) for r in results]


def _why_no_result(study: Study, refusals: Sequence[tuple[Analyzer, str]]) -> str:
    """Leave out the analyzers of other modalities: a hip radiograph's reason must not be about CT."""
    images = study.instances
    relevant = [why for analyzer, why in refusals if not images or any(map(analyzer.accepts, images))]
    if relevant or not images:  # a volume file, such as NIfTI, has no DICOM images to accept
        return " ".join(dict.fromkeys(relevant))
    ct_kinds = (why_not_axial(each) for image in images if not why_not_ct(image) for each in image.slices)
    if kinds := list(dict.fromkeys(filter(None, ct_kinds))):
        return " ".join(["No analyzer takes CT images of this kind.", *kinds[:3]])
    modalities = ", ".join(sorted({image.modality or "not given" for image in images}))
    return f"No analyzer takes images of this kind (modality {modalities})."


class AnalyzerStatus(NamedTuple):
    analyzer: str
    family: str  # the analyzer at the top of its chain of fallbacks
    status: Status


def superseded_declines(statuses: Sequence[AnalyzerStatus]) -> Iterator[bool]:
    """Say of each result of one analysis, in the order of running, whether it is a decline to hide.

    A decline is hidden once a fallback has run. If the fallback gave figures, its notes say what is missing.
    If it declined too, its reason is the one to act on, because it demands least of the images.
    """
    for index, this in enumerate(statuses):
        yield this.status == Status.DECLINED and any(
            other_index > index or other.status != Status.DECLINED
            for other_index, other in enumerate(statuses)
            if other.family == this.family and other.analyzer != this.analyzer
        )
