"""Mask operations on the lung finder's grid of cubic voxels."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Mask

VOXEL_MM = 2.0
VOXEL_ML = VOXEL_MM**3 / 1000
VOXEL_FACE_CM2 = VOXEL_MM**2 / 100

Pieces = NDArray[np.int32]

_WITHIN_A_SLICE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def dilate(mask: Mask, voxels: int = 1) -> Mask:
    # Shifted slices are some twenty times faster than ndimage.binary_dilation.
    for _ in range(voxels):
        before, mask = mask, mask.copy()
        for axis in range(3):
            source, target = np.moveaxis(before, axis, 0), np.moveaxis(mask, axis, 0)
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
    return mask


def erode(mask: Mask, voxels: int = 1) -> Mask:
    return ~dilate(~mask, voxels)


def opened(mask: Mask, voxels: int = 1) -> Mask:
    return dilate(erode(mask, voxels), voxels)


def closed(mask: Mask, voxels: int = 1) -> Mask:
    return erode(dilate(mask, voxels), voxels)


def pieces_of(mask: Mask, *, by_slice: bool = False) -> tuple[Pieces, NDArray[np.int64]]:
    """Number the connected pieces from 1, and count their voxels. The background counts 0."""
    pieces, count = ndimage.label(mask, _WITHIN_A_SLICE if by_slice else None)
    return pieces, np.bincount(pieces[mask], minlength=count + 1)


def largest_piece(mask: Mask) -> Mask:
    pieces, sizes = pieces_of(mask)
    largest: Mask = mask & (pieces == sizes.argmax())
    return largest


def filled_by_slice(mask: Mask) -> Mask:
    """Add whatever an axial slice of the mask encloses."""
    pieces, sizes = pieces_of(~mask, by_slice=True)
    enclosed = np.ones(len(sizes), bool)
    enclosed[pieces[:, [0, -1]]] = enclosed[pieces[:, :, [0, -1]]] = False
    filled: Mask = mask | enclosed[pieces]
    return filled


def flanked(mask: Mask, axis: int) -> Mask:
    """Return the voxels that have some of the mask on both sides along an axis."""
    forwards = np.logical_or.accumulate(mask, axis)
    backwards = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    between: Mask = forwards & backwards
    return between
