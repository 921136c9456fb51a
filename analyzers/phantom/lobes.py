"""The phantom's lobes, labelled 1 to 5: right upper, middle and lower, then left upper and lower."""

from dataclasses import dataclass
from math import cos, hypot, radians, sin

import torch
from torch import Tensor

from analyzers.geometry import Triple

MIDDLE_LOBE = 2
FISSURE_MM = 0.18  # the thickness of the two layers of pleura
# Fissures by the lobe below them. Each is its z and y in the middle of the lung, its slope in
# degrees, its sideways tilt, and its curvatures per mm: along the slope, sideways, and the twist. They follow
# the median fit to 39 lobe maps of the TotalSegmentator data set (Wasserthal et al. 2023).
RIGHT_FISSURES = {3: (-140, 1, 47, 0.07, 1e-3, 4e-4, 2.4e-3), 2: (-120, -30, 9, 0.01, 3.4e-3, 1.1e-3, 6e-4)}
LEFT_FISSURES = {5: (-140, 5, 55, -0.07, 7e-4, 1.7e-3, 4e-3)}
AFTER_RIGHT_LOBECTOMY = {  # by the removed lobe; these places are assumed, not measured
    1: {3: (-140, -2, 95, 0.1, -2e-3, 1e-3, 0.0)},
    2: {3: (-130, -12, 45, 0.0, 2e-3, 1e-3, 0.0)},
    3: {2: (-122, -20, -20, 0.0, 2e-3, 1e-3, 0.0)},
}


@dataclass(frozen=True)
class Lobes:
    removed: int = 0  # 0 for none
    horizontal_fissure: bool = True

    @property
    def labels(self) -> set[int]:
        return {1, 2, 3, 4, 5} - {self.removed, 0 if self.horizontal_fissure else MIDDLE_LOBE}

    def locate(self, points_mm: Tensor, left: Tensor, spacing_mm: Triple = (1, 1, 1)) -> tuple[Tensor, ...]:
        """Return each point's lobe, its distance from a fissure, and the fissure's share of its voxel."""
        lobe, distance_mm, share = left.byte(), torch.full(left.shape, torch.inf), torch.zeros(left.shape)
        right = AFTER_RIGHT_LOBECTOMY.get(self.removed, RIGHT_FISSURES)
        for in_lung, labels, fissures in ((~left, {1, 2, 3}, right), (left, {4, 5}, LEFT_FISSURES)):
            rest, (top, *lower) = in_lung.nonzero()[:, 0], sorted(labels & self.labels)
            for below in reversed(lower):
                height_mm, voxel_mm = _height_mm(points_mm[rest], fissures[below], spacing_mm)
                distance_mm[rest] = distance_mm[rest].minimum(height_mm.abs())
                share[rest] += (1 - height_mm.abs() / voxel_mm).relu() * FISSURE_MM / voxel_mm
                lobe[rest], rest = below, rest[height_mm > 0]
            lobe[rest] = top
        return lobe, distance_mm, share


def _height_mm(points_mm: Tensor, fissure: tuple[float, ...], spacing_mm: Triple) -> tuple[Tensor, float]:
    """Return roughly how far points lie above a fissure, and the width of a voxel across it."""
    z_mm, y_mm, slope_deg, tilt, arch, side_arch, twist = fissure
    z, y, outward = points_mm[:, 0] - z_mm, points_mm[:, 1] - y_mm, points_mm[:, 2].abs() - 75
    rise, run = sin(radians(slope_deg)), cos(radians(slope_deg))
    along = rise * z + run * y
    fall = arch * along**2 + outward * (tilt + side_arch * outward + twist * along)
    waves = 1.2 * torch.sin(along / 15) * torch.cos(outward / 19)
    return run * z - rise * y + fall + waves, hypot(run * spacing_mm[0], rise * spacing_mm[1])
