"""The even steps that best fit a stack's slice positions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Millimetres = NDArray[np.float64]

MIN_SLICES = 8
MAX_LONE_SLICES = 10  # HRCT may store each of this many expiratory slices as a series of its own
SAME_POSITION_MM = 0.05
_ROUNDING_MM = 0.11  # some scanners give positions to a tenth, so 0.625 mm reads as 0.6 and 0.7
_STRAY_MM = 50.0
_MAX_OFFSET_STEPS = 0.2


@dataclass(frozen=True)
class Steps:
    first_mm: float
    step_mm: float
    count: int

    def nearest(self, heights_mm: Millimetres) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return for each step its nearest slice, and whether that slice lies on it."""
        steps_mm = self.first_mm + self.step_mm * np.arange(self.count)
        midpoints_mm = (heights_mm[:-1] + heights_mm[1:]) / 2
        # The nudge keeps a tie from turning on rounding.
        nearest = np.searchsorted(midpoints_mm, steps_mm - 1e-3)
        return nearest, np.abs(heights_mm[nearest] - steps_mm) <= _tolerance_mm(self.step_mm)


def without_strays(heights_mm: Millimetres) -> slice:
    """Leave out a few slices far beyond either end. `heights_mm` ascend."""
    gaps_mm = np.diff(heights_mm)
    is_far = gaps_mm > max(_STRAY_MM, 5 * float(np.median(gaps_mm)))
    runs = np.split(np.arange(len(heights_mm)), np.flatnonzero(is_far) + 1)
    solid = [run for run in runs if len(run) >= MIN_SLICES] or runs
    return slice(solid[0][0], solid[-1][-1] + 1)


def fit_steps(heights_mm: Millimetres) -> Steps:
    """Fit the longest run at the commonest step, then all slices that agree with it."""
    run_mm = _longest_even_run(heights_mm)
    step_mm, zero_mm = np.polyfit(np.arange(len(run_mm)), run_mm, 1)
    for _ in range(3):  # each fit reaches further, where positions are rounded
        indices = np.rint((heights_mm - zero_mm) / step_mm)
        agree = np.abs(zero_mm + indices * step_mm - heights_mm) <= _tolerance_mm(step_mm)
        if len(set(indices[agree])) > 1:
            step_mm, zero_mm = np.polyfit(indices[agree], heights_mm[agree], 1)
    first, last = np.rint((heights_mm[[0, -1]] - zero_mm) / step_mm).tolist()
    return Steps(float(zero_mm + first * step_mm), round(float(step_mm), 6), int(last - first) + 1)


def _tolerance_mm(step_mm: float) -> float:
    return max(_MAX_OFFSET_STEPS * step_mm, 0.6 * _ROUNDING_MM)


def _longest_even_run(heights_mm: Millimetres) -> Millimetres:
    gaps_mm = np.diff(heights_mm)
    ordered_mm = np.sort(gaps_mm)
    reach_mm = ordered_mm + np.minimum(_ROUNDING_MM, 0.6 * ordered_mm)  # never as far as a doubled step
    commonest = (np.searchsorted(ordered_mm, reach_mm) - np.arange(len(gaps_mm))).argmax()
    is_uneven = (gaps_mm < ordered_mm[commonest]) | (gaps_mm > reach_mm[commonest])
    return max(np.split(heights_mm, np.flatnonzero(is_uneven) + 1), key=len)
