"""The 2 mm copy of a scan that lung segmentation works on, and binary morphology on its grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Box, Floats, Grid, Mask, Volume
from analyzers.resampling import resample_scan

VOXEL_MM = 2.0
VOXEL_ML = VOXEL_MM**3 / 1000
VOXEL_AREA_CM2 = VOXEL_MM**2 / 100

AIR_BELOW_HU = -400  # halfway between lung and chest wall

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


def label_components(mask: Mask, *, by_slice: bool = False) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the connected components, labelled from 1, and each label's voxel count (0 for label 0)."""
    components, count = ndimage.label(mask, _WITHIN_A_SLICE if by_slice else None)
    return components, np.bincount(components[mask], minlength=count + 1)


def largest_component(mask: Mask) -> Mask:
    components, sizes = label_components(mask)
    return np.asarray(mask & (components == sizes.argmax()))


def fill_holes_by_slice(mask: Mask) -> Mask:
    components, sizes = label_components(~mask, by_slice=True)
    enclosed = np.ones(len(sizes), bool)
    enclosed[components[:, [0, -1]]] = enclosed[components[:, :, [0, -1]]] = False
    return np.asarray(mask | enclosed[components])


def flanked(mask: Mask, axis: int) -> Mask:
    """Return the voxels that have some of the mask on both sides along an axis."""
    forwards = np.logical_or.accumulate(mask, axis)
    backwards = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.asarray(forwards & backwards)


@dataclass(frozen=True)
class CoarseChest:
    """A scan resampled to cubic voxels of `VOXEL_MM`, with the patient's outline."""

    hu: Floats
    grid: Grid
    midline_x: float  # the x index of the body's centroid
    body: Mask  # the patient and any air inside, without table, mattress or clothing

    @classmethod
    def of(cls, volume: Volume, device: torch.device) -> "CoarseChest":
        grid = volume.grid.with_spacing(VOXEL_MM)
        coarse = resample_scan(volume.hu, volume.grid, grid, blur_mm=0.7, limits=(-1024, 1000), device=device)
        hu = coarse.cpu().numpy()
        body = _body_mask(hu > AIR_BELOW_HU)
        columns = np.count_nonzero(body, (0, 1))
        return cls(hu, grid, float(columns @ np.arange(len(columns)) / max(columns.sum(), 1)), body)

    @cached_property
    def air(self) -> Mask:
        """Lungs, airways, and any other gas inside the patient."""
        return self.body & (self.hu < AIR_BELOW_HU)

    @property
    def off_centre_mm(self) -> NDArray[np.float64]:
        """The distance from the midline, for each x index."""
        return np.asarray(np.abs(np.arange(self.hu.shape[2]) - self.midline_x) * VOXEL_MM)

    def crop(self, box: Box) -> "CoarseChest":
        return CoarseChest(self.hu[box], self.grid.crop(box), self.midline_x - box.x.start, self.body[box])


def _body_mask(tissue: Mask) -> Mask:
    body = fill_holes_by_slice(largest_component(opened(tissue)))  # opening separates the table
    # It also breaks a chest wall that a tight field of view has thinned, so restore the lung behind that.
    holes, sizes = label_components(fill_holes_by_slice(tissue) & ~tissue & ~body, by_slice=True)
    if sizes.any():
        within = np.bincount(holes[(holes > 0) & (flanked(body, 1) | flanked(body, 2))], minlength=len(sizes))
        breached = (2 * within > sizes)[holes]
        body |= breached | dilate(breached) & tissue
    return closed(body, 3)  # bridges the few slices in which a drain or a tracheostomy opens the skin
