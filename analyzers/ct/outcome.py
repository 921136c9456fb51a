"""What the results of both CT analyzers have in common."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import measures
from analyzers.ct.lobes import Lobes
from analyzers.ct.selection import Choice
from analyzers.geometry import Floats, Hounsfield
from analyzers.protocol import Analyzer
from analyzers.results import Findings, Region, Result, Status

DENSE_LUNG_PCT = 12
_LOWEST_HU, _BIN_HU, _BINS = -1024.5, 5, 105  # edges fall between whole values, so no bin gets more of them
HISTOGRAM_EDGES_HU = (_LOWEST_HU + _BIN_HU * np.arange(_BINS + 1)).astype(np.float32)


def histogram_bins(hu: Hounsfield | Floats) -> NDArray[np.uint8]:
    """Values above the histogram get one bin too many, for the caller to drop."""
    return ((hu - np.float32(_LOWEST_HU)) / _BIN_HU).clip(0, _BINS).astype(np.uint8)


def finished(
    analyzer: Analyzer, choice: Choice, lobes: Lobes, findings: Findings, warnings: Sequence[str] = ()
) -> Result:
    inputs = {role: scan.stack.source for role, scan in choice.scans.items()} | dict(lobes.inputs)
    used = {source.uid for source in inputs.values()}
    return Result(
        analyzer.name,
        analyzer.version,
        Status.DONE,
        findings,
        inputs=inputs,
        passed_over={uid: why for uid, why in choice.passed_over.items() if uid not in used},
        warnings=(*warnings, *_dense_lung(findings.regions[0]), *choice.warnings, *lobes.warnings),
        lifted_limits=choice.lifted_limits,
    )


def _dense_lung(whole: Region) -> Iterator[str]:
    if (haa_pct := whole.values[measures.HAA]) > DENSE_LUNG_PCT:
        dense = f"{haa_pct:.0f} % of the lung is of high attenuation (−600 to −250 HU)"
        yield f"{dense}. Fibrosis, ground glass or a shallow breath can hide emphysema and air trapping."
    if (excluded_pct := whole.values.get(measures.EXCLUDED, 0)) > DENSE_LUNG_PCT:
        yield f"{excluded_pct:.0f} % of the lung is denser than −500 HU, and is left out of the percentages."
