"""What the results of the CT analyzers have in common."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from analyzers.copd_prm import CopdPrm
from analyzers.ct import measures
from analyzers.ct.faults import Fault, Gravity
from analyzers.ct.scans import ChestScans
from analyzers.ct.selection import Choice, may_hold_a_pair
from analyzers.ct.summary import DENSE_LUNG_PCT, has_dense_lung, with_caveats
from analyzers.geometry import Floats, Hounsfield
from analyzers.protocol import Analyzer, Case
from analyzers.results import Findings, Region, Result, Status
from analyzers.volumes import Source

OUTSIDE_THE_MASK = "Consolidated or collapsed lung at the pleura lies outside the mask, and is not counted."
_LOWEST_HU, _BIN_HU = -1024.5, 5  # edges fall between whole values, so no bin gets more of them


def histogram_edges_hu(highest_hu: int) -> Floats:
    return np.arange(_LOWEST_HU, highest_hu + _BIN_HU, _BIN_HU, dtype=np.float32)


def histogram_bins(hu: Hounsfield | Floats, edges_hu: Floats) -> NDArray[np.uint8]:
    """Values above the histogram get one bin too many, for the caller to drop."""
    return ((hu - np.float32(_LOWEST_HU)) / _BIN_HU).clip(0, len(edges_hu) - 1).astype(np.uint8)


def finished(
    analyzer: Analyzer,
    choice: Choice,
    findings: Findings,
    further_faults: Sequence[Fault],
    further_inputs: Mapping[str, Source],
) -> Result:
    """Put each fault among the notes, the warnings or the lifted limits, and into the summary."""
    inputs = {role: scan.stack.source for role, scan in choice.scans.items()} | dict(further_inputs)
    used = {source.uid for source in inputs.values()}
    faults = [*_dense_lung(findings.regions[0]), *choice.faults, *further_faults]
    of_reading = [note for scan in choice.scans.values() for note in scan.stack.notes]
    notes = (*findings.notes, *of_reading, *(f.sentence for f in faults if f.gravity is Gravity.NOTE))
    return Result(
        analyzer.name,
        analyzer.version,
        Status.DONE,
        replace(findings, summary=with_caveats(findings.summary, faults), notes=tuple(dict.fromkeys(notes))),
        inputs=inputs,
        passed_over={uid: why for uid, why in choice.passed_over.items() if uid not in used},
        warnings=tuple(fault.sentence for fault in faults if fault.gravity is Gravity.WARNING),
        lifted_limits=choice.lifted_limits,
    )


def why_no_response_map(found: ChestScans, case: Case) -> list[str]:
    """Quote the pair's decline, unless the study is a plain single CT of which no reader expects a map."""
    declines = [result for result in case.results if result.analyzer == CopdPrm.name]
    return [f"No response map was made. {each.reason}" for each in declines if may_hold_a_pair(found)]


def _dense_lung(whole: Region) -> Iterator[Fault]:
    if has_dense_lung(whole):
        dense = f"{whole.values[measures.HAA]:.0f} % of the lung is of high attenuation (−600 to −250 HU)"
        yield Fault(Gravity.WARNING, f"{dense}, which can hide emphysema and air trapping", OUTSIDE_THE_MASK)
    if (excluded_pct := whole.values.get(measures.EXCLUDED, 0)) > DENSE_LUNG_PCT:
        excluded = f"{excluded_pct:.0f} % of the lung is denser than −500 HU"
        yield Fault(Gravity.WARNING, f"{excluded}, and is left out of the percentages")
