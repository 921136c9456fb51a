"""A network's view of a scan: the box around the lungs, cut into equal cells that each hold a mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box, Floats, Grid, Hounsfield, Labels, Mask
from analyzers.models.card import InputSpec
from analyzers.resampling import SLAB_SLICES, apply_along
from analyzers.results import VoxelMap

Layer = Hounsfield | Labels | Floats

# For a card that states no window. Models depend on these, so they never change.
_LUNG_HU = (-1100.0, -100.0)  # air is above 0, so that a bulla differs from what lies outside the lungs
WINDOWS = {
    **dict.fromkeys(("ct", "in", "ex", "in_ex"), _LUNG_HU),
    "prm": (0, 64),
    "jacobian": (0, 4),
    "adi": (0, 1.5),
    "sri": (0, 1),
    "air_change": (-0.2, 0.8),
}


@dataclass(frozen=True)
class PlacedInput:
    values: Tensor  # (channels, z, y, x)
    spans: Grid  # the voxels of the scan that the values cover, edge to edge

    def place(self, heat: Floats) -> VoxelMap:
        """Put a map of any size that spans the input back in the patient."""
        return VoxelMap(heat, _cells_of(self.spans, heat.shape))


def _cells_of(grid: Grid, shape_zyx: Sequence[int]) -> Grid:
    """Return a grid of another shape with the same outer faces."""
    voxels_per_cell = np.divide(grid.shape_zyx, shape_zyx)
    return replace(
        grid,
        shape_zyx=(shape_zyx[0], shape_zyx[1], shape_zyx[2]),
        spacing_zyx_mm=tuple((voxels_per_cell * grid.spacing_zyx_mm).tolist()),
        origin_lps_mm=tuple(grid.to_lps_mm((voxels_per_cell - 1) / 2).tolist()),
    )


def lung_input(layers: Sequence[Layer], in_lung: Mask, grid: Grid, spec: InputSpec) -> PlacedInput:
    """Make a channel of each layer: windowed to 0..1, with 0 outside the lungs, and averaged over cells."""
    box, (low, high) = Box.around(in_lung), spec.window or WINDOWS[spec.kind]
    spans = grid.crop(box)
    inside = torch.from_numpy(in_lung[box].view(np.uint8)).split(SLAB_SLICES)  # bytes multiply faster
    along_z, along_y, along_x = map(_overlaps, spans.shape_zyx, spec.shape)

    def averaged(layer: Layer) -> Tensor:
        planes = [
            along_y @ slab.to(torch.float32, copy=True).clamp_(low, high).sub_(low).mul_(mask) @ along_x.T
            for slab, mask in zip(torch.from_numpy(layer[box]).split(SLAB_SLICES), inside, strict=True)
        ]
        return apply_along(torch.cat(planes), along_z / (high - low), 0).clamp_(max=1)

    return PlacedInput(torch.stack([averaged(layer) for layer in layers]), spans)


def _overlaps(voxels: int, cells: int) -> Tensor:
    """Return the (cells, voxels) share of each cell that each voxel fills."""
    edges = torch.linspace(0, voxels, cells + 1, dtype=torch.float64)
    below = (edges[:, None] - torch.arange(voxels)).clamp(0, 1)
    return (below.diff(dim=0) * cells / voxels).float()
