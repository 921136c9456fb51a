"""Finds the lobes of each lung, and how much of each boundary the image supports.

A boundary is held as its signed distance in millimetres, positive in the lower lobe for an oblique fissure
and in the middle lobe for the horizontal one.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from analyzers.geometry import Box, Grid
from analyzers.lungs import lobe_networks as networks
from analyzers.lungs.fissures import Fissure, FoundLobes, supported_fissures
from analyzers.lungs.parts import LOBES, SIDE_OF_LOBE
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.masks import (
    box_around,
    count,
    empty_labels,
    is_empty,
)
from analyzers.overlap import overlapped_map
from analyzers.resampling import SLAB_SLICES, DeviceVolume, resample, resample_labels, resample_scan

FISSURES = {RIGHT: (Fissure.RIGHT_OBLIQUE, Fissure.HORIZONTAL), LEFT: (Fissure.LEFT_OBLIQUE,)}
MIN_LUNG_ML = 200  # a lung with less air has collapsed, and shows no fissure
MIN_MARK = 0.1  # after `SUPPORT_BLUR_MM`; a sharp, certain mark gives 0.55
SUPPORT_BLUR_MM = 2.0
_MARGIN_MM = 6  # of the scan around the lungs, for interpolation
# Each round moves a boundary to the marks within the first distance, smoothly over the second.
FIT_ROUNDS_MM = ((8.0, 9.0), (5.0, 6.0), (3.0, 4.0))


def segment_lobes(volume: DeviceVolume, sides: Tensor) -> FoundLobes:
    both, labels = volume.grid.widen(box_around(sides), _MARGIN_MM), empty_labels(sides)
    lungs = overlapped_map(sides.device, partial(_divide_lung, volume.crop(both), sides[both]), FISSURES)
    support, sizes = dict[Fissure, float](), np.zeros(len(SIDE_OF_LOBE))
    for lung in filter(None, lungs):
        labels[both][lung.box].add_(lung.labels)
        support, sizes = support | lung.support, sizes + lung.sizes_by_label
    return FoundLobes(labels, support, supported_fissures(support, sizes))


class _DividedLung(NamedTuple):
    box: Box
    labels: Tensor  # cropped to `box`
    support: dict[Fissure, float]
    sizes_by_label: list[int]


def _divide_lung(volume: DeviceVolume, sides: Tensor, side: int) -> _DividedLung | None:
    if is_empty(in_lung := sides == side):
        return None
    box, fissures = box_around(in_lung), FISSURES[side]
    grid, in_lung = volume.grid.crop(box), in_lung[box].contiguous()
    if count(in_lung) * grid.voxel_ml < MIN_LUNG_ML:
        return _DividedLung(box, in_lung.byte() * LOBES[side][0], dict.fromkeys(fissures, 0.0), [0])
    lung = _Lung(volume, in_lung, grid)
    distances_mm = lung.fit_to_marks(lung.expected_boundaries(is_left=side == LEFT)[: len(fissures)])
    labels, depth = in_lung.byte(), len(in_lung)
    for start in range(0, depth, 2 * SLAB_SLICES):
        z = slice(start, min(start + 2 * SLAB_SLICES, depth))
        slab = grid.crop(Box(z, *(slice(0, size) for size in grid.shape_zyx[1:])))
        labels[z].mul_(_lobes_of(resample(distances_mm, lung.grid, slab)))
    sizes = (_lobes_of(distances_mm) * lung.mask).flatten().bincount(minlength=len(SIDE_OF_LOBE))
    return _DividedLung(
        box, labels, dict(zip(fissures, lung.support(distances_mm), strict=True)), sizes.tolist()
    )


def _lobes_of(distances_mm: Tensor) -> Tensor:
    """Return the labels for the one boundary of a left lung, or the two of a right lung."""
    beyond = (distances_mm > 0).view(torch.uint8)
    return 4 + beyond[0] if len(beyond) == 1 else 1 + torch.maximum(2 * beyond[0], beyond[1])


@cache
def _networks(device: torch.device) -> tuple[networks.FissureNetwork, networks.ShapeNetwork]:
    return (
        networks.FissureNetwork().load(networks.FISSURE_WEIGHTS, device),
        networks.ShapeNetwork().load(networks.SHAPE_WEIGHTS, device),
    )


class _Lung:
    """One lung on the fissure network's grid, with that network's marks."""

    def __init__(self, volume: DeviceVolume, in_lung: Tensor, lung_box: Grid) -> None:
        fissure_network, self._shape_network = _networks(in_lung.device)
        grid = lung_box.with_spacing(networks.VOXEL_MM)
        depth, height, width = (size + size % 2 for size in grid.shape_zyx)
        self.grid = replace(grid, shape_zyx=(depth, height, width))
        hu = resample_scan(
            volume.hu, volume.grid, self.grid, blur_mm=0.5, limits=(-1100, networks.HIGHEST_HU)
        )
        # The empty border is what repeats where the new grid reaches past the lung's box.
        bordered = replace(lung_box, shape_zyx=tuple(np.add(lung_box.shape_zyx, 1).tolist()))
        self.mask = resample_labels(pad(in_lung, [0, 1] * 3), bordered, self.grid)
        self.marks = fissure_network.infer(networks.fissure_input(hu, self.mask)).sigmoid_().mul_(self.mask)

    def expected_boundaries(self, *, is_left: bool) -> Tensor:
        """Return the shape network's boundaries. A logit over its own slope is the distance to its zero."""
        z, y, x = np.divide(self.grid.extent_zyx_mm, np.subtract(networks.SHAPE_GRID, 1)).tolist()
        scaled = replace(self.grid, shape_zyx=networks.SHAPE_GRID, spacing_zyx_mm=(z, y, x))
        mirror = [-1] if is_left else []
        seen = resample(torch.stack([self.mask, self.marks]), self.grid, scaled, networks.SHAPE_BLUR_MM)
        inputs = networks.shape_input(*seen.flip(mirror), is_left=is_left)
        logits = resample(self._shape_network.infer(inputs).flip(mirror), scaled, scaled, 2.5)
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
