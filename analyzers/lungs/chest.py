"""A coarse copy of a scan, with the patient's outline: what the lung finder works on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from analyzers.geometry import Box, Floats, Grid, Mask
from analyzers.lungs.morphology import (
    VOXEL_MM,
    closed,
    dilate,
    filled_by_slice,
    flanked,
    largest_piece,
    opened,
    pieces_of,
)
from analyzers.resampling import resample_scan
from analyzers.volumes import Volume

AIR_BELOW_HU = -400  # halfway between lung and chest wall


@dataclass(frozen=True)
class Chest:
    hu: Floats
    grid: Grid
    midline_x: float
    body: Mask  # the patient and all that they enclose, without table, mattress or clothing

    @classmethod
    def of(cls, volume: Volume, device: torch.device) -> "Chest":
        grid = volume.grid.with_spacing(VOXEL_MM)
        coarse = resample_scan(volume.hu, volume.grid, grid, blur_mm=0.7, limits=(-1024, 1000), device=device)
        hu = coarse.cpu().numpy()
        body = _outline(hu > AIR_BELOW_HU)
        columns = np.count_nonzero(body, (0, 1))
        return cls(hu, grid, float(columns @ np.arange(len(columns)) / max(columns.sum(), 1)), body)

    @cached_property
    def air(self) -> Mask:
        """Lungs, airways, and any other gas inside the patient."""
        return self.body & (self.hu < AIR_BELOW_HU)

    @property
    def off_centre_mm(self) -> NDArray[np.float64]:
        """For each x."""
        return np.asarray(np.abs(np.arange(self.hu.shape[2]) - self.midline_x) * VOXEL_MM)

    def crop(self, box: Box) -> "Chest":
        return Chest(self.hu[box], self.grid.crop(box), self.midline_x - box.x.start, self.body[box])


def _outline(tissue: Mask) -> Mask:
    """Opening parts the patient from the table, but also breaches a wall that a tight field has thinned."""
    body = filled_by_slice(largest_piece(opened(tissue)))
    holes, sizes = pieces_of(filled_by_slice(tissue) & ~tissue & ~body, by_slice=True)
    if sizes.any():
        within = np.bincount(holes[(holes > 0) & (flanked(body, 1) | flanked(body, 2))], minlength=len(sizes))
        breached = (2 * within > sizes)[holes]
        body |= breached | dilate(breached) & tissue
    return closed(body, 3)  # over the few slices that a drain or a tracheostomy opens
