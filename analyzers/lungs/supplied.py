"""Lungs from a researcher's own mask."""

from pathlib import Path

import numpy as np

from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Labels, Volume
from analyzers.lungs.parts import fill_lungs
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs
from analyzers.resampling import resample_labels
from analyzers.volume_files import read_labels


def supplied_sides(path: Path, volume: Volume, found: Lungs) -> Labels:
    """Tools number left and right differently, so the sides come from the lungs found in the scan."""
    mask = ((read_labels(path, volume.grid) > 0) & (volume.hu > PADDING_HU)).view(np.uint8)
    coarse = resample_labels(mask, volume.grid, found.chest.grid) > 0
    shared = np.count_nonzero(coarse & found.mask)
    if shared < max(0.8 * np.count_nonzero(coarse), 0.75 * np.count_nonzero(found.mask)):
        raise UnfitInputError(f"The mask {path.name} does not lie on the lungs of {volume.source.label}.")
    return fill_lungs(found.sides, found.chest.grid, {1: (RIGHT, LEFT)}, mask, volume.grid)
