"""An estimate of the lung that the mask leaves out because it is consolidated, collapsed or a mass.

A network, which `tools.dense_lung` trains, completes the shape of the aerated lungs. The scan then limits
that shape to soft tissue and fluid, which it cannot tell apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate, pad

from analyzers.geometry import Box, Grid, Labels
from analyzers.lungs.components import Components
from analyzers.lungs.segmentation import LEFT, RIGHT, box_on_grid
from analyzers.masks import (
    box_around,
    count,
    dilate,
    empty_labels,
    is_empty,
    opened,
)
from analyzers.networks.unet import UNet, blocks_to_channels, channels_to_blocks
from analyzers.resampling import DeviceVolume, resample, resample_labels, resample_scan

WEIGHTS = Path(__file__).with_name("dense_lung.safetensors")
NETWORK_VOXEL_MM, NETWORK_SHAPE_ZYX = 6.0, (64, 48, 56)
MIN_LIKELIHOOD = 0.3  # at 0.5, lesions that were planted in the training maps came out too small
MIN_TOTAL_ML = 100
MIN_COMPONENT_ML = 20  # smaller ones are mostly the vessels of a hilum
AIR_BELOW_HU, FAT_HU, BONE_ABOVE_HU = -500, (-160, -40), 200


@dataclass(frozen=True)
class DenseLung:
    """Soft tissue or fluid where the shape of the aerated lungs suggests more lung."""

    sides: Labels  # RIGHT, LEFT or 0, on the scan's own grid; never inside the lung mask
    volumes_ml: Mapping[int, float]  # for each side that has any


class CompletionNetwork(UNet):
    """Maps the aerated share of each voxel, (n, right and left, z, y, x), to logits that the rest is lung."""

    def __init__(self) -> None:
        super().__init__(24, 16, (16, 32, 40, 48))

    def forward(self, values: Tensor) -> Tensor:
        inputs = torch.cat([blocks_to_channels(values), _shape_hints(avg_pool3d(values, 2))], 1)
        return channels_to_blocks(super().forward(inputs))


def _shape_hints(lungs: Tensor) -> Tensor:
    """Return what convolutions are slow to learn: gaps along each axis, the mirror image, and position."""
    hulls = [
        torch.minimum(lungs.cummax(axis).values, lungs.flip(axis).cummax(axis).values.flip(axis))
        for axis in (2, 3, 4)
    ]
    both = lungs.sum(1)
    axes = [torch.linspace(-1, 1, size, device=lungs.device) for size in both.shape[1:]]
    z, y, x = torch.meshgrid(axes, indexing="ij")
    positions = [axis.expand_as(both) for axis in (z, y, x, x.abs())]
    return torch.stack([*(hull.sum(1) - both for hull in hulls), both.flip(3), *positions], 1)


def find_dense_lung(volume: DeviceVolume, sides: Tensor) -> DenseLung | None:
    """Return None unless more than `MIN_TOTAL_ML` is missing from the lung mask `sides`."""
    aerated, grid = _centred(sides, volume.grid)
    missing = _missing_lung(aerated, grid)
    if is_empty(_large_components(missing.bool() & ~aerated.bool(), grid)):
        return None
    hu = resample_scan(volume.hu, volume.grid, grid, blur_mm=1.5, limits=(-1024, 1000))
    # Partly aerated lung has the density of fat too, but is never so uniform.
    fat = opened((hu > FAT_HU[0]) & (hu < FAT_HU[1]))
    allowed = missing.bool() & ~fat & (hu < BONE_ABOVE_HU)
    if is_empty(dense := _large_components(allowed & ~aerated.bool() & (hu > AIR_BELOW_HU), grid)):
        return None
    labels = _at_full_resolution(missing * (dilate(dense) & allowed), grid, volume, sides)
    volumes_ml = {side: count(labels == side) * volume.grid.voxel_ml for side in (RIGHT, LEFT)}
    if sum(volumes_ml.values()) <= MIN_TOTAL_ML:
        return None
    return DenseLung(labels.cpu().numpy(), {side: ml for side, ml in volumes_ml.items() if ml})


def _centred(sides: Tensor, scan: Grid) -> tuple[Tensor, Grid]:
    """Return the mask on a grid that is centred on it, with the network's extent and half its spacing."""
    grid = scan.with_spacing(NETWORK_VOXEL_MM / 2)
    # The empty border is what repeats where the new grid reaches past the scan.
    small = pad(resample_labels(sides, scan, grid), [1] * 6)
    grid = grid.crop(Box(*(slice(-1, size + 1) for size in grid.shape_zyx)))
    middles = ((span.start + span.stop) // 2 for span in box_around(small))
    box = Box(*(slice(at - half, at + half) for at, half in zip(middles, NETWORK_SHAPE_ZYX, strict=True)))
    return resample_labels(small, grid, grid.crop(box)), grid.crop(box)


def _missing_lung(aerated: Tensor, grid: Grid) -> Tensor:
    """Return RIGHT or LEFT where tissue outside the mask is likely to be that lung."""
    shares = avg_pool3d(torch.stack([aerated == RIGHT, aerated == LEFT]).float(), 2)
    # A lung that has been removed leaves the same mask as one that has collapsed, so neither is restored.
    logits = _load_network(aerated.device)(shares[None])
    likelihood = logits.sigmoid() * (shares.sum((1, 2, 3), keepdim=True) > 0)
    right, left = interpolate(likelihood, grid.shape_zyx, mode="trilinear")[0]
    sides = torch.full_like(aerated, LEFT).masked_fill_(right > left, RIGHT)
    return sides.mul_(right + left > MIN_LIKELIHOOD)


def _large_components(mask: Tensor, grid: Grid) -> Tensor:
    components = Components(mask)
    return components.mask(components.sizes * grid.voxel_ml > MIN_COMPONENT_ML)


def _at_full_resolution(dense: Tensor, grid: Grid, volume: DeviceVolume, lungs: Tensor) -> Tensor:
    """Smooth the outline onto the scan's grid, where each voxel's density decides at the edges of air."""
    labels = empty_labels(lungs)
    for side in (RIGHT, LEFT):
        if not is_empty(in_side := dense == side):
            box = box_on_grid(volume.grid, grid, box_around(dilate(in_side)))
            share = resample(in_side.float(), grid, volume.grid.crop(box), blur_mm=2)
            labels[box].masked_fill_(
                (share > 0.5) & ~lungs[box].bool() & (volume.hu[box] > AIR_BELOW_HU), side
            )
    return labels


@cache
def _load_network(device: torch.device) -> CompletionNetwork:
    return CompletionNetwork().load(WEIGHTS, device)
