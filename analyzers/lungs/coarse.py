"""The 2 mm copy of a scan that lung segmentation works on, with the outline of the patient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box, Grid
from analyzers.lungs.components import Components, fill_holes_by_slice, largest_component
from analyzers.masks import (
    closed,
    dilate,
    flanked,
    opened,
    plane_counts,
)
from analyzers.resampling import DeviceVolume, resample_scan

VOXEL_MM = 2.0
VOXEL_ML = VOXEL_MM**3 / 1000
VOXEL_AREA_CM2 = VOXEL_MM**2 / 100

AIR_BELOW_HU = -400  # halfway between lung and chest wall


@dataclass(frozen=True)
class CoarseChest:
    """A scan resampled to cubic voxels of `VOXEL_MM`, with the patient's outline."""

    hu: Tensor
    grid: Grid
    midline_x: float  # the x index of the body's centroid
    body: Tensor  # the patient and any air inside, without table, mattress or clothing

    @classmethod
    def of(cls, volume: DeviceVolume) -> "CoarseChest":
        grid = volume.grid.with_spacing(VOXEL_MM)
        hu = resample_scan(volume.hu, volume.grid, grid, blur_mm=0.7, limits=(-1024, 1000))
        body = _body_mask(hu > AIR_BELOW_HU)
        columns = plane_counts(body, 2).cpu().numpy()
        return cls(hu, grid, float(columns @ np.arange(len(columns)) / max(columns.sum(), 1)), body)

    @cached_property
    def air(self) -> Tensor:
        """Lungs, airways, and any other gas inside the patient."""
        return self.body & (self.hu < AIR_BELOW_HU)

    @cached_property
    def leftward_mm(self) -> Tensor:
        """How far each x index lies to the patient's left of the midline."""
        return (torch.arange(self.hu.shape[2], device=self.hu.device) - self.midline_x) * VOXEL_MM

    @property
    def off_centre_mm(self) -> Tensor:
        return self.leftward_mm.abs()

    def crop(self, box: Box) -> "CoarseChest":
        hu, body = self.hu[box].contiguous(), self.body[box].contiguous()
        return CoarseChest(hu, self.grid.crop(box), self.midline_x - box.x.start, body)


def _body_mask(tissue: Tensor) -> Tensor:
    body = fill_holes_by_slice(largest_component(opened(tissue)))  # opening separates the table
    # It also breaks a chest wall that a tight field of view has thinned, so restore the lung behind that.
    holes = Components(fill_holes_by_slice(tissue) & ~tissue & ~body, by_slice=True)
    if len(holes.sizes):
        breached = holes.mask(holes.fraction_in(flanked(body, 1) | flanked(body, 2)) > 0.5)
        body |= breached | dilate(breached) & tissue
    return closed(body, 3)  # bridges the few slices in which a drain or a tracheostomy opens the skin
