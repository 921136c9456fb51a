"""Left and right lung, without the central airways.

Seeds in each lung, the trachea and the gut flood the air in the patient, darkest voxels first. The
floods meet on the thin walls between them, which no single threshold can be trusted to show.
"""

from dataclasses import dataclass

import numpy as np
from skimage.segmentation import watershed

from analyzers.geometry import Box, Grid, Labels, Mask
from analyzers.lungs import seeds
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.morphology import VOXEL_ML, closed, dilate, erode, opened, pieces_of
from analyzers.resampling import nearest_indices
from analyzers.volumes import PADDING_HU, Volume

RIGHT, LEFT, _AIRWAY, _GUT = 1, 2, 3, 4
DENSE_LUNG_BELOW_HU = -200
MARGIN_MM = 48  # thin and dense lung reaches this far beyond the cores


@dataclass(frozen=True)
class Lungs:
    """The lungs on a coarse grid, cropped close."""

    chest: Chest
    sides: Labels  # RIGHT or LEFT
    airways: Mask
    trachea: Mask

    @property
    def mask(self) -> Mask:
        return self.sides > 0

    @property
    def volume_l(self) -> float:
        return np.count_nonzero(self.sides) * VOXEL_ML / 1000


def find_lungs(whole: Chest) -> Lungs | None:
    """Return None if the scan shows no lung."""
    if not whole.air.any():
        return None
    cores, gut = seeds.split_lung_from_gut(whole)
    if not cores.any():
        return None
    box = whole.grid.widen(Box.around(cores), MARGIN_MM)
    chest = whole.crop(box)
    trachea = seeds.find_trachea(chest)
    deep = seeds.deep_lung(chest, cores[box], trachea)
    right, left = seeds.split_sides(deep, chest.midline_x)
    if not (right.any() or left.any()):
        return None
    basins = _flood(chest, {_GUT: gut[box], RIGHT: right, LEFT: left, _AIRWAY: trachea})
    _add_detached_pieces(basins, chest, cores[box])
    airways = basins == _AIRWAY
    sides = _with_vessels(basins, keep_out=dilate(airways) | (basins == _GUT))
    return Lungs(chest, sides, airways, trachea)


def _flood(chest: Chest, seeds_by_label: dict[int, Mask]) -> Labels:
    # Dense dependent lung is a thick layer; the blurred pleura has its density, but is thin.
    not_wall = chest.body & (chest.hu < DENSE_LUNG_BELOW_HU)
    dense = opened(not_wall & (chest.hu > -600))
    basins = np.zeros(chest.hu.shape, np.uint8)
    for label, seed in seeds_by_label.items():
        basins[seed] = label
    settled = erode(basins > 0)  # leaving these out of the flood halves its time
    flooded = watershed(chest.hu, basins, mask=(chest.air | dense) & ~settled)
    return np.where(settled, basins, flooded).astype(np.uint8)


def _add_detached_pieces(basins: Labels, chest: Chest, cores: Mask) -> None:
    pieces, _ = pieces_of(chest.air & (basins == 0))
    for label in np.unique(pieces[cores & (pieces > 0)]):
        piece = pieces == label
        basins[piece] = LEFT if np.nonzero(piece)[2].mean() > chest.midline_x else RIGHT


def _with_vessels(basins: Labels, keep_out: Mask) -> Labels:
    """Close each lung on its own, so that the mediastinum between them stays out."""
    sides = np.zeros_like(basins)
    for side in (RIGHT, LEFT):
        sides[closed(basins == side, 2) & ~keep_out] = side
    return sides


def sides_at_full_size(lungs: Lungs, volume: Volume) -> Labels:
    """Return RIGHT and LEFT on the scan's own grid, with the pleura placed by its own voxels."""
    chest, mask = lungs.chest, lungs.mask
    reach = np.where(mask, lungs.sides, np.where(dilate(lungs.sides == RIGHT), RIGHT, LEFT)).astype(np.uint8)
    ceiling_hu = np.full(mask.shape, PADDING_HU, np.int16)
    ceiling_hu[dilate(mask) & ~dilate(lungs.airways) & (mask | ~chest.air)] = AIR_BELOW_HU
    ceiling_hu[mask & opened(chest.hu > -600)] = DENSE_LUNG_BELOW_HU
    ceiling_hu[erode(mask)] = np.iinfo(np.int16).max

    box = _box_on(volume.grid, chest.grid, Box.around(dilate(mask, 2)))
    z, y, x = nearest_indices(chest.grid, volume.grid.crop(box))
    sides = np.zeros(volume.grid.shape_zyx, np.uint8)
    for plane, hu, coarse_z in zip(sides[box], volume.hu[box], z, strict=True):
        side, below_hu = (coarse[coarse_z].take(x, 1).take(y, 0) for coarse in (reach, ceiling_hu))
        np.multiply(side, (hu < below_hu) & (hu > PADDING_HU), out=plane)
    return sides


def _box_on(target: Grid, source: Grid, box: Box) -> Box:
    corners = source.to_lps_mm([[span.start for span in box], [span.stop - 1 for span in box]])
    indices = np.clip(target.to_index_zyx(corners).round(), 0, np.array(target.shape_zyx) - 1)
    return Box.around_indices(indices.astype(int).T.tolist())
