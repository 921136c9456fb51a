"""Dividing each lung into parts that fill it exactly: thirds, or lobes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Grid, Labels
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.masks import (
    box_around,
    empty_labels,
    plane_counts,
)
from analyzers.resampling import apply_per_axis, resample_labels

PartsBySide = Mapping[int, Sequence[int]]
THIRDS: PartsBySide = {RIGHT: (1, 2, 3), LEFT: (4, 5, 6)}
LOBES: PartsBySide = {RIGHT: (1, 2, 3), LEFT: (4, 5)}
SIDE_OF_LOBE = np.array([0, RIGHT, RIGHT, RIGHT, LEFT, LEFT], np.uint8)  # by label


def divide_into_thirds(sides: Labels) -> Labels:
    """Divide each lung along z into thirds of equal volume: from the apex, 1 to 3 right and 4 to 6 left."""
    return thirds_of(torch.from_numpy(sides)).numpy()


def thirds_of(sides: Tensor) -> Tensor:
    """Do what `divide_into_thirds` does, on any device."""
    thirds, box = empty_labels(sides), box_around(sides)
    for side, labels in THIRDS.items():
        in_side = sides[box] == side
        areas = plane_counts(in_side, 0).double()
        fraction_above = 1 - (areas.cumsum(0) - areas / 2) / areas.sum().clamp(min=1)
        slice_labels = labels[0] + (3 * fraction_above).clamp(max=2).byte()
        thirds[box].addcmul_(in_side.view(torch.uint8), slice_labels[:, None, None])
    return thirds


def as_seeds(labels: Tensor) -> Tensor:
    """Return a label volume in the form that `fill_lungs` takes."""
    return torch.stack([labels == label for label in range(len(SIDE_OF_LOBE))])


def fill_lungs(seeds: Tensor, seed_grid: Grid, parts: PartsBySide, sides: Tensor, grid: Grid) -> Tensor:
    """Give each lung voxel the label that the nearest seeds of its own side vote for.

    `seeds` is (label, z, y, x) on a coarse grid: how many seeds of each label lie in each voxel.
    """
    filled = torch.zeros_like(sides)
    # A vote weakens fast with distance, so that the nearest seeds decide, but it never reaches zero.
    planes = [torch.arange(float(size), device=seeds.device) for size in seed_grid.shape_zyx]
    weights = [(1 + (each[:, None] - each).square()) ** -2 for each in planes]
    for side, labels in parts.items():
        most, winner = weights[0].new_zeros(seed_grid.shape_zyx), sides.new_zeros(seed_grid.shape_zyx)
        for label in labels:
            votes = apply_per_axis(seeds[label].float(), weights)
            most, winner = most.maximum(votes), winner.masked_fill_(votes > most, label)
        filled.addcmul_(resample_labels(winner, seed_grid, grid), (sides == side).view(torch.uint8))
    return filled
