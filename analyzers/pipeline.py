"""The one way from a study to results, for the command line, the node and Python callers."""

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


def analyze(
    study: Study,
    options: Options | None = None,
    *,
    analyzers: Sequence[Analyzer] | None = None,
    skip: Collection[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Analysis:
    """Offer a study to each analyzer. Unfit input and our own faults become results, not exceptions.

    A fallback runs after the analyzers up its chain, and only if none of them is done or has failed.
    That holds across one that is left out of `analyzers`, or named in `skip`.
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
        try:
            results += _run(analyzer, case)
        except NotApplicableError as refusal:
            refusals.append((analyzer, str(refusal)))
    return Analysis(study, tuple(results), None if results else _why_no_result(study, refusals))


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


def _run(analyzer: Analyzer, case: Case) -> list[Result]:
    start = time.perf_counter() - sum(case.seconds.values())  # shared work counts for all who use it
    try:
        if case.study.conflict and any(map(analyzer.accepts, case.study.instances)):
            raise UnfitInputError(case.study.conflict)
        results = analyzer.run(case)
    except NotApplicableError:
        raise
    except UnfitInputError as error:
        results = [
            Result(
                analyzer.name,
                analyzer.version,
                Status.DECLINED,
                reason=str(error),
                passed_over=error.passed_over,
            )
        ]
    except Exception as error:
        log.exception("%s failed on study %s", analyzer.name, case.study.uid)
        reason = f"{type(error).__name__}: {error}"
        results = [Result(analyzer.name, analyzer.version, Status.FAILED, reason=reason)]
    seconds = {**case.seconds, "total": time.perf_counter() - start}
    return [replace(result, seconds=seconds) for result in results]


# MERGED: Which of a study's declines people are shown.
#
# An analyzer's decline is superseded once a fallback has answered. If the fallback gave figures, its notes
# say what was withheld. If it declined too, its reason is the one to act on, as it needs least of the images.


class AnalyzerStatus(NamedTuple):
    analyzer: str
    family: str
    status: Status


def superseded_declines(answers: Sequence[AnalyzerStatus]) -> Iterator[bool]:
    """Say of each answer of one analysis, in the order that they ran, whether it is a superseded decline."""
    for place, answer in enumerate(answers):
        yield answer.status == Status.DECLINED and any(
            other_place > place or other.status != Status.DECLINED
            for other_place, other in enumerate(answers)
            if other.family == answer.family and other.analyzer != answer.analyzer
        )
