"""An anatomical signature, which shows whether two CTs are of one person: the shape of the upper lungs.

The rib cage and the mediastinum give that shape. Two signatures are compared by what is left of their
difference, once the movements that a breath and the position on the table can cause are fitted to it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from analyzers.geometry import Labels

Signature = Mapping[str, Sequence[int]]
Array = NDArray[np.float64]

SIDES = {"right": 1, "left": 2}  # as in the lung mask
APEX_ML = 10  # depths count from the level with this much lung above it, which is steadier than the top
DEPTHS_MM = np.arange(0, 145, 8)
UPPER_SHARE, MIN_DEPTHS = 0.75, 8  # a signature ends above the diaphragm, and needs this many depths
ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
MAX_DIFFERENCE_MM = {1: 2.0, 2: 2.5}  # by the number of lungs; docs/benchmarks.md has the error rates
MAX_STRETCH_YX = (0.12, 0.08)  # no breath that can be compared deepens or widens the chest by more
_OUTLIER_MM, _USUAL_STRETCH = 1.5, 0.03
_OUTWARD_YX = np.stack([np.sin(ANGLES), np.cos(ANGLES)])


def chest_signature(sides: Labels, voxel_mm: float) -> dict[str, list[int]]:
    """Return how far each lung reaches in each direction at each depth, in tenths of a millimetre."""
    signature = {}
    for name, label in SIDES.items():
        lung = sides[::-1] == label
        areas = lung.sum((1, 2))
        above_ml = (areas.cumsum() - areas / 2) * voxel_mm**3 / 1000
        apex, end = np.interp((APEX_ML, UPPER_SHARE * above_ml[-1]), above_ml, np.arange(len(areas)))
        levels = [level for level in apex + DEPTHS_MM / voxel_mm if level < end]
        if len(levels) >= MIN_DEPTHS:
            filled = np.flatnonzero(areas[: int(levels[-1]) + 2])
            reach = np.array([(np.argwhere(lung[z]) @ _OUTWARD_YX).max(0) for z in filled])
            reach_mm = np.transpose([np.interp(levels, filled, each) for each in reach.T]) * voxel_mm
            signature[name] = (10 * reach_mm).round().astype(int).ravel().tolist()
    return signature


def is_same_chest(first: Signature, second: Signature) -> bool:
    """The two must have a lung in common."""
    return difference_mm(first, second) <= MAX_DIFFERENCE_MM[len(first.keys() & second.keys())]


def difference_mm(first: Signature, second: Signature) -> float:
    """Return the typical distance that remains between two shapes, with a penalty for a large movement."""
    sides = sorted(first.keys() & second.keys())
    size = min(len(each[side]) for each in (first, second) for side in sides)
    both_mm = np.array([[each[side][:size] for side in sides] for each in (first, second)]) / 10
    both_mm = both_mm.reshape(2, -1, len(ANGLES))
    both_mm -= (both_mm.mean(1) @ np.linalg.pinv(_OUTWARD_YX) @ _OUTWARD_YX)[:, None]  # centre each
    gap_mm = (both_mm[1] - both_mm[0]).ravel()
    movements = _movements(both_mm.mean(0).reshape(len(sides), -1, len(ANGLES)))
    weights, penalty = np.ones(len(gap_mm)), len(gap_mm) / 40
    for _ in range(3):  # a Cauchy loss, so that local disease counts for little
        weighted = movements * weights
        amounts = np.linalg.solve(
            weighted @ movements.T + penalty * np.eye(len(movements)), weighted @ gap_mm
        )
        weights = 1 / (1 + ((gap_mm - amounts @ movements) / _OUTLIER_MM) ** 2)
    if (_USUAL_STRETCH * np.abs(amounts[-2:]) > MAX_STRETCH_YX).any():
        return np.inf
    loss = -np.log(weights).sum() + penalty * (amounts @ amounts) / _OUTLIER_MM**2
    return float(_OUTLIER_MM * np.sqrt(np.expm1(loss / len(gap_mm))))


def _movements(reach_mm: Array) -> Array:
    """Return how each movement, at its usual size, changes `reach_mm` (by lung, depth and angle)."""
    out_y, out_x = _OUTWARD_YX
    along_mm = (np.roll(reach_mm, -1, 2) - np.roll(reach_mm, 1, 2)) / (2 * np.sin(ANGLES[1]))
    y, x = reach_mm * out_y + along_mm * out_x, reach_mm * out_x - along_mm * out_y
    z, slope = DEPTHS_MM[: reach_mm.shape[1], None], np.gradient(reach_mm, DEPTHS_MM[1], axis=1)
    shifts = 20 * out_y, 20 * out_x, *(3 * slope * lung[:, None, None] for lung in np.eye(len(slope)))
    turns = 0.1 * z * out_y, 0.1 * y * slope, 0.05 * z * out_x, 0.05 * (x * out_y - y * out_x)
    breath = 0.1 * z * slope, _USUAL_STRETCH * y * out_y, _USUAL_STRETCH * x * out_x
    return np.array([each.ravel() for each in np.broadcast_arrays(*shifts, *turns, *breath)])
