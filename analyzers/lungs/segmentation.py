"""Left and right lung, without the central airways.

Seeds in each lung, the trachea and the gut flood the air in the patient, darkest voxels first. The
floods meet on the thin walls between them, which no single threshold can be trusted to show.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from skimage.segmentation import watershed

from analyzers.geometry import Box, Grid, Labels, Mask
from analyzers.lungs import seeds
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.cores import SMALLEST_PIECE_ML, Cores
from analyzers.lungs.morphology import VOXEL_ML, closed, dilate, erode, opened, pieces_of
from analyzers.resampling import nearest_indices
from analyzers.volumes import PADDING_HU, Volume

RIGHT, LEFT, _AIRWAY, _GUT = 1, 2, 3, 4
DENSE_LUNG_BELOW_HU = -200
LUMEN_BELOW_HU = -800
MARGIN_MM = 20


@dataclass(frozen=True)
class Lungs:
    """The lungs on a coarse grid, cropped close."""

    chest: Chest
    sides: Labels  # RIGHT or LEFT
    airways: Mask
    trachea: Mask
    pleural_air_ml: float = 0.0  # which is no part of `sides`

    @property
    def mask(self) -> Mask:
        return self.sides > 0

    @cached_property
    def volume_l(self) -> float:
        return np.count_nonzero(self.sides) * VOXEL_ML / 1000


def find_lungs(whole: Chest) -> Lungs | None:
    """Return None if the scan shows no lung."""
    if not whole.air.any():
        return None
    chest = whole.crop(whole.grid.widen(Box.around(whole.air), MARGIN_MM))
    cores = Cores(chest)
    if not (lung_cores := cores.lungs()).any():
        return None
    trachea = seeds.find_trachea(chest, lung_cores)
    if not (deep := seeds.deep_lung(chest, lung_cores, trachea)).any():
        return None
    right, left = seeds.split_sides(deep, chest)
    basins = _flood(chest, {_GUT: cores.gut(trachea), RIGHT: right, LEFT: left, _AIRWAY: trachea})
    _return_leaked_lung(basins, chest, trachea)
    _add_detached_pieces(basins, chest, lung_cores)
    airways = basins == _AIRWAY
    sides = _with_vessels(basins, keep_out=dilate(airways) | (basins == _GUT))
    box = chest.grid.widen(Box.around(sides), MARGIN_MM)
    return Lungs(chest.crop(box), sides[box], airways[box], trachea[box])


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


def _return_leaked_lung(basins: Labels, chest: Chest, trachea: Mask) -> None:
    """Dense lung has few seeds, so the airways flood some of it first. They keep only their dark lumen."""
    pieces, sizes = pieces_of((basins == _AIRWAY) & (chest.hu < LUMEN_BELOW_HU))
    lumen = (np.bincount(pieces[trachea], minlength=len(sizes)) > 0)[pieces]
    leaked = (basins == _AIRWAY) & ~dilate(lumen)
    lungs = basins * ((basins == RIGHT) | (basins == LEFT)) * dilate(leaked)
    reclaimed = watershed(chest.hu, lungs, mask=leaked | (lungs > 0))
    np.copyto(basins, reclaimed, casting="unsafe", where=leaked & (reclaimed > 0))


def _add_detached_pieces(basins: Labels, chest: Chest, cores: Mask) -> None:
    """Add the cores that no lung's flood reached first."""
    basins[(basins == _GUT) & dilate(cores, 2)] = 0
    pieces, sizes = pieces_of(chest.air & (basins == 0))
    for label in np.unique(pieces[cores & (sizes * VOXEL_ML > SMALLEST_PIECE_ML)[pieces]]):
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
