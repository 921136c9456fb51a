"""Dividing each lung into parts that fill it exactly: thirds, or lobes."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from analyzers.geometry import Box, Grid, Labels
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.resampling import resample_labels

PartsBySide = Mapping[int, Sequence[int]]
THIRDS: PartsBySide = {RIGHT: (1, 2, 3), LEFT: (4, 5, 6)}
LOBES: PartsBySide = {RIGHT: (1, 2, 3), LEFT: (4, 5)}
SIDE_OF_LOBE = np.array([0, RIGHT, RIGHT, RIGHT, LEFT, LEFT], np.uint8)  # by label


def divide_into_thirds(sides: Labels) -> Labels:
    """Divide each lung along z into thirds of equal volume: from the apex, 1 to 3 right and 4 to 6 left."""
    thirds = np.zeros(sides.shape, np.uint8)
    box = Box.around(sides)
    for side, labels in THIRDS.items():
        in_side = sides[box] == side
        areas = np.array([np.count_nonzero(plane) for plane in in_side])
        fraction_above = 1 - (np.cumsum(areas) - areas / 2) / max(areas.sum(), 1)
        slice_labels = np.array(labels, np.uint8)[np.minimum(3 * fraction_above, 2).astype(int)]
        thirds[box] += in_side * slice_labels[:, None, None]
    return thirds


def fill_lungs(seeds: Labels, seed_grid: Grid, parts: PartsBySide, sides: Labels, grid: Grid) -> Labels:
    """Give each lung voxel the label of the nearest seed of its own side. The seeds are on a coarse grid."""
    filled = np.zeros(sides.shape, np.uint8)
    box = Box.around(sides)
    for side, labels in parts.items():
        if (seeded := np.isin(seeds, labels)).any():
            nearest = ndimage.distance_transform_edt(~seeded, return_distances=False, return_indices=True)
            spread = resample_labels(seeds[tuple(nearest)], seed_grid, grid.crop(box))
            filled[box] += spread * (sides[box] == side)
    return filled
