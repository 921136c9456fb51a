"""Finds the lobes of each lung, and how much of each boundary the image supports.

A boundary is held as its signed distance in millimetres, positive in the lower lobe for an oblique fissure
and in the middle lobe for the horizontal one.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box, Labels, Volume
from analyzers.lungs import lobe_networks as networks
from analyzers.lungs.fissures import Fissure, FoundLobes
from analyzers.lungs.parts import LOBES
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.resampling import resample, resample_labels, resample_scan

FISSURES = {RIGHT: (Fissure.RIGHT_OBLIQUE, Fissure.HORIZONTAL), LEFT: (Fissure.LEFT_OBLIQUE,)}
MIN_LUNG_ML = 200  # a lung with less air has collapsed, and shows no fissure
MIN_MARK = 0.1  # after `SUPPORT_BLUR_MM`; a sharp, certain mark gives 0.55
SUPPORT_BLUR_MM = 2.0
# A boundary that is drawn through real lung with no fissure gets up to about 0.3 from false marks.
# A horizontal fissure is often incomplete, so it needs less than an oblique one.
MIN_SUPPORT = {Fissure.RIGHT_OBLIQUE: 0.6, Fissure.HORIZONTAL: 0.4, Fissure.LEFT_OBLIQUE: 0.6}
# Each round moves a boundary to the marks within the first distance, smoothly over the second.
FIT_ROUNDS_MM = ((8.0, 9.0), (5.0, 6.0), (3.0, 4.0))


def segment_lobes(volume: Volume, sides: Labels, device: torch.device) -> FoundLobes:
    labels = np.zeros_like(sides)
    support: dict[Fissure, float] = {}
    for side, fissures in FISSURES.items():
        in_lung = sides == side
        if (volume_ml := np.count_nonzero(in_lung) * volume.grid.voxel_ml) < MIN_LUNG_ML:
            labels[in_lung] = LOBES[side][0]
            support |= dict.fromkeys(fissures if volume_ml else (), 0.0)
            continue
        box = Box.around(in_lung)
        lung = _Lung(volume, in_lung.view(np.uint8), box, device)
        distances_mm = lung.fit_to_marks(lung.expected_boundaries(is_left=side == LEFT)[: len(fissures)])
        support |= dict(zip(fissures, lung.support(distances_mm), strict=True))
        beyond = (resample(distances_mm, lung.grid, volume.grid.crop(box)) > 0).to(torch.uint8)
        lobes = 4 + beyond[0] if side == LEFT else 1 + torch.maximum(2 * beyond[0], beyond[1])
        np.copyto(labels[box], lobes.cpu().numpy(), where=in_lung[box])
    return FoundLobes(
        labels, support, frozenset(each for each in support if support[each] >= MIN_SUPPORT[each])
    )


@cache
def _networks(device: torch.device) -> tuple[networks.FissureNetwork, networks.ShapeNetwork]:
    return (
        networks.FissureNetwork().load(networks.FISSURE_WEIGHTS, device),
        networks.ShapeNetwork().load(networks.SHAPE_WEIGHTS, device),
    )


class _Lung:
    """One lung on the fissure network's grid, with that network's marks."""

    def __init__(self, volume: Volume, in_lung: Labels, box: Box, device: torch.device) -> None:
        fissure_network, self._shape_network = _networks(device)
        grid = volume.grid.crop(box).with_spacing(networks.VOXEL_MM)
        depth, height, width = (count + count % 2 for count in grid.shape_zyx)
        self.grid = replace(grid, shape_zyx=(depth, height, width))
        limits = (-1100, networks.HIGHEST_HU)
        hu = resample_scan(volume.hu, volume.grid, self.grid, blur_mm=0.5, limits=limits, device=device)
        self.mask = torch.from_numpy(resample_labels(in_lung, volume.grid, self.grid) > 0).to(device)
        self.marks = fissure_network(networks.fissure_input(hu, self.mask)[None])[0].sigmoid() * self.mask

    def expected_boundaries(self, *, is_left: bool) -> Tensor:
        """Return the shape network's boundaries. A logit over its own slope is the distance to its zero."""
        z, y, x = np.divide(self.grid.extent_zyx_mm, np.subtract(networks.SHAPE_GRID, 1)).tolist()
        scaled = replace(self.grid, shape_zyx=networks.SHAPE_GRID, spacing_zyx_mm=(z, y, x))
        mirror = [-1] if is_left else []
        seen = resample(torch.stack([self.mask, self.marks]), self.grid, scaled, networks.SHAPE_BLUR_MM)
        inputs = networks.shape_input(*seen.flip(mirror), is_left=is_left)
        logits = resample(self._shape_network(inputs[None])[0].flip(mirror), scaled, scaled, 2.5)
        slopes = torch.stack(torch.gradient(logits, spacing=[z, y, x], dim=(1, 2, 3))).norm(dim=0)
        return resample(logits / resample(slopes, scaled, scaled, 6).clamp(min=0.02), scaled, self.grid)

    def fit_to_marks(self, distances_mm: Tensor) -> Tensor:
        coarse, strength = self.grid.with_spacing(3 * networks.VOXEL_MM), self.marks.square()
        for band_mm, smoothing_mm in FIT_ROUNDS_MM:
            weights = strength * (1 - (distances_mm / band_mm).square()).clamp(min=0).square()
            if len(distances_mm) == 2:  # where the two meet, each takes only the marks that are nearer to it
                oblique_mm, horizontal_mm = distances_mm
                is_horizontal = -oblique_mm > horizontal_mm.abs()
                weights *= torch.stack([~is_horizontal, is_horizontal])
            total, moment = resample(
                torch.stack([weights, weights * distances_mm]), self.grid, coarse, smoothing_mm
            )
            distances_mm = distances_mm - resample(moment / (total + 0.02 / smoothing_mm), coarse, self.grid)
        return distances_mm

    def support(self, distances_mm: Tensor) -> list[float]:
        """Return the share of each boundary that has marks on it."""
        on_boundary = (distances_mm.abs() < networks.VOXEL_MM / 2) & self.mask
        on_boundary[1:] &= distances_mm[0] < 0  # the horizontal fissure ends at the oblique one
        is_marked = resample(self.marks, self.grid, self.grid, SUPPORT_BLUR_MM) > MIN_MARK
        return [float((each & is_marked).sum() / each.sum().clamp(min=1)) for each in on_boundary]
