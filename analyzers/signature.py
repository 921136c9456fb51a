"""An anatomical signature, which shows whether two CTs are of one person: the shape of the upper lungs.

The rib cage and the mediastinum give that shape, and a breath changes it far less than the lung bases.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from analyzers.geometry import Labels

Signature = Mapping[str, Sequence[int]]

SIDES = {"right": 1, "left": 2}
DEPTHS_MM = np.arange(8, 129, 8)  # below the apex
ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
APEX_ML = 5
MAX_DIFFERENCE_MM = 2.0


def chest_signature(sides: Labels, voxel_mm: float) -> dict[str, list[int]]:
    """Return how far each lung reaches in each direction, in tenths of a millimetre, on each level."""
    directions, signature = np.stack([np.sin(ANGLES), np.cos(ANGLES)]), {}
    for name, label in SIDES.items():
        planes = [np.argwhere(plane) * voxel_mm for plane in sides[::-1] == label]
        above_ml = np.cumsum([0, *map(len, planes)]) * voxel_mm**3 / 1000
        apex = np.interp(APEX_ML, above_ml, np.arange(len(above_ml)))
        levels = (apex + DEPTHS_MM / voxel_mm).astype(int)
        if levels[-1] < len(planes) and all(len(planes[z]) for z in levels):
            reach_mm = np.array([(planes[z] @ directions).max(0) for z in levels])
            signature[name] = (10 * reach_mm).round().astype(int).ravel().tolist()
    return signature


def is_same_chest(first: Signature, second: Signature) -> bool:
    return difference_mm(first, second) <= MAX_DIFFERENCE_MM


def difference_mm(first: Signature, second: Signature) -> float:
    """Return how much two shapes differ, apart from their position. It is infinite if no lung is in both."""
    differences = []
    for side in first.keys() & second.keys():
        gap_mm = np.subtract(first[side], second[side]).reshape(-1, len(ANGLES)) / 10
        differences.append(float(np.abs(gap_mm + np.roll(gap_mm, len(ANGLES) // 2, 1)).mean() / 2))
    return min(differences, default=np.inf)
