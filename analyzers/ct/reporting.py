"""What the CT analyses share in building a result: summary sentences, caveats, notes and histograms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from analyzers.ct import measures, segments
from analyzers.ct.issues import ScanIssue, Severity, messages, most_severe_first
from analyzers.ct.phases import Phase
from analyzers.ct.region_measures import joint_counts
from analyzers.ct.scans import ChestScan
from analyzers.ct.selection import ScanChoice
from analyzers.dicom.facts import read_acquisition
from analyzers.geometry import Floats, Source
from analyzers.protocol import Analyzer
from analyzers.results import Acquisition, Findings, Measure, Region, Result, Segment, Status
from analyzers.thresholds import NOTABLE_HAA_PCT

# The summary compares two percentages only if they differ by this many points and by this factor.
LARGE_DIFFERENCE_PCT, LARGE_RATIO = 5.0, 1.5
MAX_PARTS_NAMED = 3  # if disease is high in more lobes, the summary names the one that is spared
_LOWEST_HU, _BIN_HU = -1024.5, 5  # edges lie between whole values, so that every bin spans five of them

T = TypeVar("T")
_ValuesBySegment = Mapping[Segment, Mapping[Measure, float]]


def build_result(
    analyzer: Analyzer,
    choice: ScanChoice,
    phases: Sequence[Phase],  # one for each of the choice's scans
    findings: Findings,
    more_issues: Sequence[ScanIssue],
    more_inputs: Mapping[str, Source],
) -> Result:
    """Report each issue as a note, a warning or a lifted limit, and as a caveat in the summary."""
    inputs = {role: scan.stack.source for role, scan in choice.scans.items()} | dict(more_inputs)
    used = {source.uid for source in inputs.values()}
    choice = replace(
        choice, issues=[*_high_attenuation_issues(findings.regions[0]), *choice.issues, *more_issues]
    )
    stack_notes = [note for scan in choice.scans.values() for note in scan.stack.notes]
    notes = dict.fromkeys([*findings.notes, *stack_notes, *messages(choice.issues, Severity.NOTE)])
    findings = _with_unsmoothed_laa950(findings, phases[0])
    return Result(
        analyzer.name,
        analyzer.version,
        Status.DONE,
        replace(findings, summary=with_caveats(findings.summary, choice.issues), notes=tuple(notes)),
        inputs=inputs,
        passed_over={uid: why for uid, why in choice.passed_over.items() if uid not in used},
        warnings=choice.warnings,
        lifted_limits=choice.lifted_limits,
        acquisitions=dict(zip(choice.scans, map(_acquisition, choice.scans.values(), phases), strict=True)),
    )


def _acquisition(scan: ChestScan, phase: Phase) -> Acquisition:
    return replace(
        read_acquisition(scan.stack.source),
        kernel=scan.stack.kernel,
        thickness_mm=scan.stack.thickness_mm,
        blur_mm=phase.blur_mm,
        sharpness=round(scan.texture.sharpness(), 4),
        noise_hu=round(scan.texture.noise_hu(), 1),
    )


def _with_unsmoothed_laa950(findings: Findings, inspiration: Phase) -> Findings:
    whole, *parts = findings.regions
    if measures.LAA950.key not in (by_key := {m.key: value for m, value in whole.values.items()}):
        return findings
    pct = by_key[measures.LAA950.key] if inspiration.unsmoothed_pct is None else inspiration.unsmoothed_pct
    whole = replace(whole, values={**whole.values, measures.UNSMOOTHED_LAA950: pct})
    return replace(findings, regions=(whole, *parts))


def with_caveats(summary: str, issues: Sequence[ScanIssue]) -> str:
    """Append the issues' findings. One that applies to both phases is given once."""
    caveats = dict.fromkeys(issue.problem for issue in most_severe_first(issues) if issue.in_summary)
    return f"{summary} Caveat{'s' * (len(caveats) > 1)}: {'; '.join(caveats)}." if caveats else summary


def describe_distribution(regions: Sequence[Region], names: Mapping[Measure, str]) -> Iterator[str]:
    """Yield a sentence for each named percentage that is uneven, within the lungs or between them."""
    if regions[0].values.get(measures.HAA, 0) > NOTABLE_HAA_PCT:
        names = {**names, measures.HAA: "High-attenuation lung"}
    values = {region.segment: region.values for region in regions}
    predominance = _predominant_lobes if any(map(segments.is_lobe, values)) else _predominant_thirds
    for measure, name in names.items():
        if clauses := [*predominance(values, measure), *_side_difference(values, measure)]:
            yield f"{name} {', and '.join(clauses)}."


def histogram(highest_hu: int, *voxels_hu: Tensor) -> tuple[Floats, NDArray[np.int64]]:
    """Return the bin edges, and the voxel counts with one axis for each of one or two densities."""
    edges_hu = np.arange(_LOWEST_HU, highest_hu + _BIN_HU, _BIN_HU, dtype=np.float32)
    size = len(edges_hu)  # the last bin takes all higher values, and is dropped
    bins = [(hu - _LOWEST_HU).div_(_BIN_HU).clamp_(0, size - 1).byte() for hu in voxels_hu]
    counts = joint_counts(bins[0], bins[-1], (size, size))[:-1, :-1].astype(np.int64)
    return edges_hu, counts if len(bins) == 2 else counts.sum(1)


def consolidation_note(whole: Region) -> Iterator[str]:
    """Small or unrecognised lesions get no estimate of dense lung, so say that the mask leaves them out."""
    if measures.DENSE_LUNG not in whole.values:
        yield "Any consolidation or collapse at the pleura would lie outside the mask, and not be measured."


def _high_attenuation_issues(whole: Region) -> Iterator[ScanIssue]:
    if (haa_pct := whole.values.get(measures.HAA, 0)) > NOTABLE_HAA_PCT:
        dense = f"{haa_pct:.0f} % of the lung is of high attenuation (−600 to −250 HU)"
        problem = f"{dense}, which can hide emphysema and air trapping"
        yield ScanIssue(Severity.WARNING, problem, " ".join(consolidation_note(whole)))
    if (excluded_pct := whole.values.get(measures.EXCLUDED, 0)) > NOTABLE_HAA_PCT:
        excluded = f"{excluded_pct:.0f} % of the lung is denser than −500 HU"
        yield ScanIssue(Severity.WARNING, f"{excluded}, and is left out of the response map's percentages")


def _predominant_thirds(values: _ValuesBySegment, measure: Measure) -> Iterator[str]:
    pct_by_level = {}
    for index, level in enumerate(("upper", "middle", "lower")):
        thirds = [values.get(third, {}) for third in segments.THIRDS[index::3]]  # right and left
        weighted = [(each[measure], each[measures.INSPIRATORY_VOLUME]) for each in thirds if measure in each]
        if not weighted:
            return
        pct_by_level[level] = sum(pct * size for pct, size in weighted) / sum(size for _, size in weighted)
    if levels := _highest(pct_by_level):
        yield f"predominates in the {' and '.join(levels)} thirds"


def _predominant_lobes(values: _ValuesBySegment, measure: Measure) -> Iterator[str]:
    """A lung that has no lobes takes part with its thirds."""
    lobes = list(filter(segments.is_lobe, values))
    thirds = [each for each in segments.THIRDS if each.laterality not in {lobe.laterality for lobe in lobes}]
    pcts = {part: values[part][measure] for part in lobes + thirds if measure in values.get(part, {})}
    names = {part: f"the {part.label.lower()} ({measure.format(pct)})" for part, pct in pcts.items()}
    if not (highest := _highest(pcts)):
        return
    is_one_lung = highest == [part for part in pcts if part.laterality == highest[0].laterality]
    if is_one_lung and any(_side_difference(values, measure)):
        return  # the clause on the two lungs says the same
    if len(highest) > MAX_PARTS_NAMED:
        yield f"is least in {names[min(pcts, key=pcts.__getitem__)]}"
    else:
        *others, last = (names[part] for part in highest)
        yield f"predominates in {', '.join(others)}{' and ' * bool(others)}{last}"


def _highest(pcts: Mapping[T, float]) -> list[T]:
    """Return the keys in the top third of the range, or none if the percentages are about even."""
    low_pct, high_pct = min(pcts.values(), default=0), max(pcts.values(), default=0)
    if not _is_large_difference(low_pct, high_pct):
        return []
    return [key for key, pct in pcts.items() if pct > low_pct + 2 / 3 * (high_pct - low_pct)]


def _side_difference(values: _ValuesBySegment, measure: Measure) -> Iterator[str]:
    right, left = (values.get(lung, {}).get(measure) for lung in segments.LUNGS[1:])
    if right is not None and left is not None and _is_large_difference(min(right, left), max(right, left)):
        yield f"makes up {measure.format(right)} of the right lung against {measure.format(left)} of the left"


def _is_large_difference(low_pct: float, high_pct: float) -> bool:
    return high_pct - low_pct >= LARGE_DIFFERENCE_PCT and high_pct >= LARGE_RATIO * low_pct
