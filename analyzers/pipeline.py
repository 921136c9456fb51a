"""The one way from a study to results, for the command line, the node and Python callers."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.protocol import Analyzer, Case, Options, installed_analyzers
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
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Analysis:
    """Offer a study to each analyzer. Unfit input and our own faults become results, not exceptions."""
    case = Case(study, options or Options(), on_stage)
    results = case.results
    refusals: list[str] = []
    for analyzer in installed_analyzers() if analyzers is None else analyzers:
        if any(r.analyzer == analyzer.fallback_for and r.status is not Status.DECLINED for r in results):
            continue
        try:
            results += _run(analyzer, case)
        except NotApplicableError as refusal:
            refusals.append(str(refusal))
    return Analysis(study, tuple(results), None if results else " ".join(dict.fromkeys(refusals)))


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
