"""Segmentation of the left and the right lung, without the central airways.

Seeds are placed in each lung, the trachea and the gut. A watershed grows them through the air inside the
patient, darkest voxels first, so they meet on the thin walls that no single threshold shows reliably.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import PADDING_HU, Box, Grid
from analyzers.lungs.air_components import MIN_COMPONENT_ML, AirComponents
from analyzers.lungs.coarse import AIR_BELOW_HU, VOXEL_ML, VOXEL_MM, CoarseChest
from analyzers.lungs.components import Components, watershed
from analyzers.masks import (
    box_around,
    closed,
    count,
    dilate,
    empty_labels,
    erode,
    has_label,
    is_empty,
    opened,
    plane_counts,
    plane_percentile,
    window_sums,
)
from analyzers.resampling import SLAB_SLICES, DeviceVolume, nearest_indices

RIGHT, LEFT, _AIRWAY, _GUT = 1, 2, 3, 4
DENSE_LUNG_BELOW_HU = -200
LUMEN_BELOW_HU = -800
MARGIN_MM = 20
TRACHEA_AREA_MM2 = (24, 900)
TRACHEA_OFF_CENTRE_MM = 45
MIN_TRACHEA_LENGTH_MM = 16
# A breath-hold closes the glottis, so air further above the apex than this may be pharynx, not trachea.
TRACHEA_ABOVE_APEX_MM = 24
MIN_SIDE_ML = 5


@dataclass(frozen=True)
class Lungs:
    """The segmented lungs, on the coarse grid and cropped to them."""

    chest: CoarseChest
    sides: Tensor  # RIGHT, LEFT, or 0 outside the lungs
    airways: Tensor
    trachea: Tensor
    pleural_air_ml: float = 0.0  # the volume that was removed from `sides` as pleural air

    @cached_property
    def mask(self) -> Tensor:
        return self.sides.bool()

    @cached_property
    def box(self) -> Box:
        return box_around(self.sides)

    @cached_property
    def volume_l(self) -> float:
        return count(self.mask) * VOXEL_ML / 1000


def find_lungs(whole: CoarseChest) -> Lungs | None:
    """Return None if the scan shows no lung."""
    if is_empty(whole.air):
        return None
    chest = whole.crop(whole.grid.widen(box_around(whole.air), MARGIN_MM))
    air_components = AirComponents(chest)
    if is_empty(lung_air := air_components.lungs()):
        return None
    trachea = _find_trachea(chest, lung_air)
    if is_empty(deep := _deep_lung(chest, lung_air, trachea)):
        return None
    right, left = _split_sides(deep, chest)
    gut = air_components.gut(trachea)
    basins = _grow_seeds(chest, {_GUT: gut, RIGHT: right, LEFT: left, _AIRWAY: trachea})
    basins = _with_detached_lung(_without_airway_leaks(basins, chest, trachea), chest, lung_air)
    airways = basins == _AIRWAY
    sides = _close_vessels(basins, keep_out=dilate(airways) | (basins == _GUT))
    box = chest.grid.widen(box_around(sides), MARGIN_MM)
    sides, airways, trachea = (each[box].contiguous() for each in (sides, airways, trachea))
    return Lungs(chest.crop(box), sides, airways, trachea)


def sides_at_full_resolution(lungs: Lungs, volume: DeviceVolume) -> Tensor:
    """Return RIGHT and LEFT on the scan's own grid. At the pleura, each voxel is decided by its density."""
    chest, mask = lungs.chest, lungs.mask
    nearest_side = _painted(torch.full_like(lungs.sides, LEFT), dilate(lungs.sides == RIGHT), RIGHT)
    nearest_side = _painted(nearest_side, lungs.sides == LEFT, LEFT)
    # A voxel is lung if it is darker than the ceiling of the coarse voxel that it lies in.
    ceiling_hu = torch.full_like(mask, PADDING_HU, dtype=torch.int16)
    ceiling_hu.masked_fill_(dilate(mask) & ~dilate(lungs.airways) & (mask | ~chest.air), AIR_BELOW_HU)
    ceiling_hu.masked_fill_(mask & opened(chest.hu > -600), DENSE_LUNG_BELOW_HU)
    ceiling_hu.masked_fill_(erode(mask), torch.iinfo(torch.int16).max)

    box = box_on_grid(volume.grid, chest.grid, chest.grid.widen(lungs.box, 2 * VOXEL_MM))
    z, y, x = nearest_indices(chest.grid, volume.grid.crop(box), mask.device)
    rows = [coarse.index_select(2, x) for coarse in (nearest_side, ceiling_hu)]
    sides = empty_labels(volume.hu)
    for slab, hu, zs in zip(
        *(each.split(SLAB_SLICES) for each in (sides[box], volume.hu[box], z)), strict=True
    ):
        side, below_hu = (each.index_select(0, zs).index_select(1, y) for each in rows)
        torch.mul(side, ((hu < below_hu) & (hu > PADDING_HU)).view(torch.uint8), out=slab)
    return sides


def box_on_grid(target: Grid, source: Grid, box: Box) -> Box:
    corners = source.to_lps_mm([[span.start for span in box], [span.stop - 1 for span in box]])
    indices = np.clip(target.to_index_zyx(corners).round(), 0, np.array(target.shape_zyx) - 1)
    return Box.around_indices(indices.astype(int).T.tolist())


def _find_trachea(chest: CoarseChest, lung_air: Tensor) -> Tensor:
    """Return the largest stack of small, dark, central cross-sections above the middle of the lungs."""
    top = box_around(lung_air).z.stop + round(TRACHEA_ABOVE_APEX_MM / VOXEL_MM)
    upper = slice(plane_percentile(lung_air, 0, 50), top)
    sections = Components(chest.air[upper] & (chest.hu[upper] < -700), by_slice=True)
    area_mm2 = sections.sizes * VOXEL_MM**2
    small = sections.mask((area_mm2 >= TRACHEA_AREA_MM2[0]) & (area_mm2 <= TRACHEA_AREA_MM2[1]))
    stacks = Components(small & (chest.off_centre_mm <= TRACHEA_OFF_CENTRE_MM) & (chest.hu[upper] < -850))
    lows, highs = stacks.corners
    extents_mm = (highs - lows) * VOXEL_MM
    # The tip of a lung is small and dark too, but it is a cone, not a tube.
    is_tube = extents_mm[:, 0] >= (0.7 * extents_mm[:, 1:].amin(1)).clamp(min=MIN_TRACHEA_LENGTH_MM)
    trachea = torch.zeros_like(lung_air)
    if tubes := stacks.largest_first(is_tube):
        trachea[upper] = stacks.mask(tubes[0])
    return trachea


def _deep_lung(chest: CoarseChest, lung_air: Tensor, trachea: Tensor) -> Tensor:
    """Return lung that is wider than any airway."""
    width = round(22 / VOXEL_MM)
    return lung_air & (window_sums(chest.air & ~trachea, width) > int(0.9 * width**3)) & ~dilate(trachea, 5)


def _split_sides(deep: Tensor, chest: CoarseChest) -> tuple[Tensor, Tensor]:
    """Return seeds of the right and the left lung. After a pneumonectomy one of them is empty."""
    parts, on_left, lateral = Components(deep), chest.leftward_mm > 0, chest.off_centre_mm > 35
    # Two lungs that touch make one component, with a part on each side of the spine. A lone lung that has
    # crossed the midline lies in front of the heart. The watershed finds the junction between two.
    behind = (
        lateral & (torch.arange(deep.shape[1], device=deep.device) > plane_percentile(deep, 1, 50))[:, None]
    )
    is_both = (
        parts.voxels_in(behind & on_left).minimum(parts.voxels_in(behind & ~on_left)) * VOXEL_ML > MIN_SIDE_ML
    )
    is_one, is_left = ~is_both & (parts.sizes > 0.05 * parts.sizes.max()), parts.fraction_in(on_left) > 0.5
    touching = parts.mask(is_both) & lateral
    return parts.mask(is_one & ~is_left) | touching & ~on_left, parts.mask(
        is_one & is_left
    ) | touching & on_left


def _grow_seeds(chest: CoarseChest, seeds_by_label: dict[int, Tensor]) -> Tensor:
    # Dense dependent lung is a thick layer; the blurred pleura has its density, but is thin.
    dense = opened(chest.body & (chest.hu < DENSE_LUNG_BELOW_HU) & (chest.hu > -600))
    seeds = torch.zeros_like(dense, dtype=torch.uint8)
    for label, seed in seeds_by_label.items():
        seeds = _painted(seeds, seed, label)
    return watershed(chest.hu, seeds, chest.air | dense)


def _without_airway_leaks(basins: Tensor, chest: CoarseChest, trachea: Tensor) -> Tensor:
    """Dense lung has few seeds, so the airway label leaks into it. Keep only the dark lumen as airway."""
    airway = basins == _AIRWAY
    dark = Components(airway & (chest.hu < LUMEN_BELOW_HU))
    if is_empty(leaked := airway & ~dilate(dark.mask(dark.voxels_in(trachea) > 0))):
        return basins
    box = chest.grid.widen(box_around(leaked), VOXEL_MM)
    lungs, basins = has_label(basins[box], (RIGHT, LEFT)), basins.clone()
    reclaimed = watershed(chest.hu[box], basins[box] * lungs, leaked[box] | lungs)
    basins[box] = torch.where(reclaimed.bool(), reclaimed, basins[box])
    return basins


def _with_detached_lung(basins: Tensor, chest: CoarseChest, lung_air: Tensor) -> Tensor:
    """Add the lung components that the watershed left unlabelled, or labelled as gut."""
    basins = _painted(basins, (basins == _GUT) & dilate(lung_air, 2), 0)
    parts = Components(chest.air & ~basins.bool())
    for part in parts.largest_first(
        (parts.voxels_in(lung_air) > 0) & (parts.sizes * VOXEL_ML > MIN_COMPONENT_ML)
    ):
        component = parts.mask(part)
        is_left = (plane_counts(component, 2) * chest.leftward_mm).sum() > 0
        basins = _painted(basins, component, LEFT if is_left else RIGHT)
    return basins


def _close_vessels(basins: Tensor, keep_out: Tensor) -> Tensor:
    """Close over the vessels of each lung separately, so that the mediastinum between them stays out."""
    sides = torch.zeros_like(basins)
    for side in (RIGHT, LEFT):
        sides = _painted(sides, closed(basins == side, 2) & ~keep_out, side)
    return sides


def _painted(labels: Tensor, mask: Tensor, label: int) -> Tensor:
    """Return `labels.masked_fill(mask, label)`, which takes several times as long on the CPU."""
    return (labels * ~mask).add_(mask.view(torch.uint8), alpha=label)
