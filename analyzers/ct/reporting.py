"""The text that a radiologist pastes into the report: the figures, where disease lies, and the caveats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from analyzers.copd_prm import CopdPrm
from analyzers.ct import measures
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.scans import ChestScans
from analyzers.ct.selection import ScanChoice, may_hold_a_pair
from analyzers.geometry import Floats, Hounsfield, Source
from analyzers.protocol import Analyzer, Case
from analyzers.results import Findings, Measure, Region, Result, Status
from analyzers.thresholds import STANDARD_THRESHOLDS, Thresholds

# Two shares differ much if they are this many points apart, and one is this many times the other.
LARGE_DIFFERENCE_PCT, LARGE_RATIO = 5.0, 1.5
DENSE_LUNG_PCT = 12
_LEVELS = ("upper", "middle", "lower")


def has_dense_lung(whole: Region) -> bool:
    return whole.values.get(measures.HAA, 0) > DENSE_LUNG_PCT


def distribution(regions: Sequence[Region], names: Mapping[Measure, str]) -> Iterator[str]:
    """Yield a sentence for each named share that is uneven, from apex to base or between the lungs."""
    if has_dense_lung(regions[0]):  # below this, high attenuation is mostly the edges of vessels
        names = {**names, measures.HAA: "High-attenuation lung"}
    by_key = {region.segment.key: region.values for region in regions}
    for measure, name in names.items():
        if clauses := [*_zones(by_key, measure), *_sides(by_key, measure)]:
            yield f"{name} {', and '.join(clauses)}."


def changed_thresholds(thresholds: Thresholds) -> list[str]:
    return [
        f"The {name} threshold is −{-hu} HU, not the standard −{-standard_hu} HU."
        for name, hu, standard_hu in (
            ("emphysema", thresholds.emphysema_hu, STANDARD_THRESHOLDS.emphysema_hu),
            ("air trapping", thresholds.trapping_hu, STANDARD_THRESHOLDS.trapping_hu),
        )
        if hu != standard_hu
    ]


def with_caveats(summary: str, faults: Sequence[ScanIssue]) -> str:
    """The gravest come first. Both phases often share a finding, which is then given once."""
    ordered = sorted(faults, key=lambda fault: -fault.gravity)
    findings = list(dict.fromkeys(fault.finding for fault in ordered if fault.in_summary))
    return f"{summary} Caveat{'s' * (len(findings) > 1)}: {'; '.join(findings)}." if findings else summary


def _zones(by_key: Mapping[str, Mapping[Measure, float]], measure: Measure) -> Iterator[str]:
    shares_pct = {}
    for level in _LEVELS:
        thirds = [values for key, values in by_key.items() if key.endswith(f"_{level}_third")]
        weighted = [(each[measure], each[measures.INSPIRATORY_VOLUME]) for each in thirds if measure in each]
        if not weighted:
            return
        shares_pct[level] = sum(pct * size for pct, size in weighted) / sum(size for _, size in weighted)
    least_pct, most_pct = min(shares_pct.values()), max(shares_pct.values())
    if _differ_much(least_pct, most_pct):
        levels = [
            level for level, pct in shares_pct.items() if pct > least_pct + 2 / 3 * (most_pct - least_pct)
        ]
        yield f"predominates in the {' and '.join(levels)} thirds"


def _sides(by_key: Mapping[str, Mapping[Measure, float]], measure: Measure) -> Iterator[str]:
    right, left = (by_key.get(key, {}).get(measure) for key in ("right_lung", "left_lung"))
    if right is not None and left is not None and _differ_much(min(right, left), max(right, left)):
        yield f"makes up {measure.format(right)} of the right lung against {measure.format(left)} of the left"


def _differ_much(lower_pct: float, higher_pct: float) -> bool:
    return higher_pct - lower_pct >= LARGE_DIFFERENCE_PCT and higher_pct >= LARGE_RATIO * lower_pct


# MERGED: What the results of the CT analyzers have in common.


OUTSIDE_THE_MASK = "Consolidated or collapsed lung at the pleura lies outside the mask, and is not counted."
_LOWEST_HU, _BIN_HU = -1024.5, 5  # edges fall between whole values, so no bin gets more of them


def histogram_edges_hu(highest_hu: int) -> Floats:
    return np.arange(_LOWEST_HU, highest_hu + _BIN_HU, _BIN_HU, dtype=np.float32)


def histogram_bins(hu: Hounsfield | Floats, edges_hu: Floats) -> NDArray[np.uint8]:
    """Values above the histogram get one bin too many, for the caller to drop."""
    return ((hu - np.float32(_LOWEST_HU)) / _BIN_HU).clip(0, len(edges_hu) - 1).astype(np.uint8)


def finished(
    analyzer: Analyzer,
    choice: ScanChoice,
    findings: Findings,
    further_faults: Sequence[ScanIssue],
    further_inputs: Mapping[str, Source],
) -> Result:
    """Put each fault among the notes, the warnings or the lifted limits, and into the summary."""
    inputs = {role: scan.stack.source for role, scan in choice.scans.items()} | dict(further_inputs)
    used = {source.uid for source in inputs.values()}
    faults = [*_dense_lung(findings.regions[0]), *choice.faults, *further_faults]
    of_reading = [note for scan in choice.scans.values() for note in scan.stack.notes]
    notes = (*findings.notes, *of_reading, *(f.sentence for f in faults if f.gravity is Severity.NOTE))
    return Result(
        analyzer.name,
        analyzer.version,
        Status.DONE,
        replace(findings, summary=with_caveats(findings.summary, faults), notes=tuple(dict.fromkeys(notes))),
        inputs=inputs,
        passed_over={uid: why for uid, why in choice.passed_over.items() if uid not in used},
        warnings=tuple(fault.sentence for fault in faults if fault.gravity is Severity.WARNING),
        lifted_limits=choice.lifted_limits,
    )


def why_no_response_map(found: ChestScans, case: Case) -> list[str]:
    """Quote the pair's decline, unless the study is a plain single CT of which no reader expects a map."""
    declines = [result for result in case.results if result.analyzer == CopdPrm.name]
    return [f"No response map was made. {each.reason}" for each in declines if may_hold_a_pair(found)]


def _dense_lung(whole: Region) -> Iterator[ScanIssue]:
    if has_dense_lung(whole):
        dense = f"{whole.values[measures.HAA]:.0f} % of the lung is of high attenuation (−600 to −250 HU)"
        yield ScanIssue(
            Severity.WARNING, f"{dense}, which can hide emphysema and air trapping", OUTSIDE_THE_MASK
        )
    if (excluded_pct := whole.values.get(measures.EXCLUDED, 0)) > DENSE_LUNG_PCT:
        excluded = f"{excluded_pct:.0f} % of the lung is denser than −500 HU"
        yield ScanIssue(Severity.WARNING, f"{excluded}, and is left out of the percentages")
