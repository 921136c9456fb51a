"""Telling lung from the other gas in a patient: stomach, bowel and gullet."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.segmentation import watershed

from analyzers.geometry import PADDING_HU, Box, Floats, Grid, Labels, Mask, Volume
from analyzers.lungs.coarse import (
    AIR_BELOW_HU,
    VOXEL_ML,
    VOXEL_MM,
    CoarseChest,
    closed,
    dilate,
    erode,
    opened,
    pieces_of,
)
from analyzers.resampling import nearest_indices

SMALLEST_LUNG_ML = 50
SMALLEST_PIECE_ML = 5
GAS_BELOW_HU, PURE_GAS_BELOW_HU = -930, -965
LARGEST_HERNIA_ML = 600
THINNEST_DIAPHRAGM_MM = 1.5  # with the wall of the gut
CENTRAL_MM = 15


class AirComponents:
    """The insides of the air spaces, numbered. Spaces that a blurred wall joins are apart here."""

    def __init__(self, chest: CoarseChest) -> None:
        self._chest = chest
        self._pieces, self._sizes = pieces_of(erode(chest.air & (chest.hu < _barrier_hu(chest))))
        self._voxels = np.flatnonzero(self._pieces)

    def lungs(self) -> Mask:
        # A scar or the wall of a bulla can part a piece from its lung.
        detached = (
            (self._sizes * VOXEL_ML > SMALLEST_PIECE_ML)
            & (self._share_over_lung > 0.7)
            & ~self._is_central
            & (self._share(dilate(self._main, 10)) > 0)
        )
        return self._main | self._mask(detached | self._is_bulla)

    def gut(self, trachea: Mask) -> Mask:
        is_apart = (self._share(self._main | trachea) == 0) & ~self._is_bulla
        return self._mask(self._is_gas & is_apart & ((self._share_over_lung < 0.1) | self._is_central))

    @cached_property
    def _main(self) -> Mask:
        """The large cores that have vessels and lie level with the largest, less the gut."""
        main, hu = np.zeros(self._pieces.shape, bool), self._chest.hu
        boxes, first = ndimage.find_objects(self._pieces), None
        large = np.flatnonzero(self._sizes * VOXEL_ML > SMALLEST_LUNG_ML)
        for label in large[np.argsort(-self._sizes[large])]:
            box = boxes[label - 1]
            core = self._pieces[box] == label
            under_lung = np.logical_or.accumulate(main[::-1, *box[1:]], 0)[::-1][box[0]][core].mean() > 0.6
            density_hu, volume_ml = np.median(hu[box][core]), self._sizes[label] * VOXEL_ML
            # Haustra and the folds of a hernia pass for vessels.
            is_bowel = under_lung and density_hu < GAS_BELOW_HU
            is_hernia = density_hu < PURE_GAS_BELOW_HU and volume_ml < LARGEST_HERNIA_ML
            if not (is_bowel or is_hernia) and _has_vessels(core, hu[box]) and _is_level(box, first or box):
                main[box] |= core
                first = first or box
        return main

    @cached_property
    def _is_gas(self) -> Mask:
        return self._share(self._chest.hu < GAS_BELOW_HU) > 0.4

    @cached_property
    def _is_bulla(self) -> Mask:
        """Gas beneath lung, under a wall too thin for the diaphragm."""
        is_bulla = (
            self._is_gas & (self._sizes * VOXEL_ML > SMALLEST_PIECE_ML) & (self._share(self._main) == 0)
        )
        boxes = ndimage.find_objects(self._pieces)
        for label in np.flatnonzero(is_bulla):
            columns = (slice(None), *boxes[label - 1][1:])
            core, lung, hu = self._pieces[columns] == label, self._main[columns], self._chest.hu[columns]
            is_bulla[label] = _roof_mm(core, lung, hu) < THINNEST_DIAPHRAGM_MM
        return np.asarray(is_bulla)

    @cached_property
    def _share_over_lung(self) -> NDArray[np.float64]:
        return self._share(np.logical_or.accumulate(self._main, 0))

    @cached_property
    def _is_central(self) -> Mask:
        return self._share(np.broadcast_to(self._chest.off_centre_mm < CENTRAL_MM, self._pieces.shape)) > 0.3

    def _share(self, mask: Mask) -> NDArray[np.float64]:
        """Return how much of each core lies in a mask."""
        inside = self._voxels[mask.ravel()[self._voxels]]
        counts = np.bincount(self._pieces.ravel()[inside], minlength=len(self._sizes))
        return np.asarray(counts / np.maximum(self._sizes, 1))

    def _mask(self, chosen: Mask) -> Mask:
        return np.asarray(chosen[self._pieces])


def _barrier_hu(chest: CoarseChest) -> Floats:
    """Return a density a little above that of the air nearby: one lung may be the denser by far."""
    sparse_air, sparse_hu = chest.air[::2, ::2, ::2], chest.hu[::2, ::2, ::2]
    total_hu, weight = (
        ndimage.uniform_filter(values, round(18 / VOXEL_MM), np.float32)
        for values in (sparse_hu * sparse_air, sparse_air.astype(np.float32))
    )
    barrier_hu = total_hu / np.maximum(weight, 1e-3) + 180
    return np.asarray(barrier_hu[np.ix_(*(np.arange(count) // 2 for count in chest.hu.shape))])


def _has_vessels(core: Mask, hu: Floats) -> bool:
    """Tell lung from what is uniform inside, however noisy: the stomach, a sinus, foam in the table."""
    inside = hu[erode(closed(np.pad(core, 3), 3)[3:-3, 3:-3, 3:-3])]
    return inside.size > 0 and bool(np.mean(inside > np.median(inside) + 200) > 0.002)


def _roof_mm(core: Mask, lung: Mask, hu: Floats) -> float:
    """Return the tissue between a core and the lung above it. Blur spreads a wall, but keeps its mass."""
    above_core = np.logical_or.accumulate(core, 0) & ~np.logical_or.accumulate(core[::-1], 0)[::-1]
    between = above_core & ~np.logical_or.accumulate(lung & above_core, 0)
    tissue_mm = np.sum(((hu + 850) / 900).clip(0, 1) * between, 0) * VOXEL_MM  # beyond that of lung
    # The thinner columns are those that cross the wall squarely.
    roofs_mm = np.where((lung & above_core).any(0), tissue_mm, np.inf)[core.any(0)]
    return float(np.percentile(roofs_mm, 33, method="nearest"))


def _is_level(box: tuple[slice, ...], other: tuple[slice, ...]) -> bool:
    return all(
        min(a.stop, b.stop) - max(a.start, b.start) > 0.5 * (a.stop - a.start)
        for a, b in zip(box[:2], other[:2], strict=True)
    )


# MERGED: Voxels that are surely right lung, left lung or trachea: the starts of a flood.


TRACHEA_AREA_MM2 = (24, 900)
TRACHEA_OFF_CENTRE_MM = 45
LEAST_SIDE_ML = 5
SHORTEST_TRACHEA_MM = 16
# Above the apex. A held breath closes the glottis, and parts the throat from the trachea.
BELOW_LARYNX_MM = 24


def find_trachea(chest: CoarseChest, lung_cores: Mask) -> Mask:
    """Return the fullest run of small, dark, central cross-sections above the middle of the lungs."""
    sections, sizes = pieces_of(chest.air & (chest.hu < -700), by_slice=True)
    area_mm2 = sizes * VOXEL_MM**2
    small = ((area_mm2 >= TRACHEA_AREA_MM2[0]) & (area_mm2 <= TRACHEA_AREA_MM2[1]))[sections]
    small[..., chest.off_centre_mm > TRACHEA_OFF_CENTRE_MM] = False
    small[: _median_slice(lung_cores)] = False
    small[Box.around(lung_cores).z.stop + round(BELOW_LARYNX_MM / VOXEL_MM) :] = False
    runs, _ = pieces_of(small & (chest.hu < -850))
    best, fullest = np.zeros_like(small), 0
    for label, box in enumerate(ndimage.find_objects(runs), 1):
        length_mm, *widths_mm = ((span.stop - span.start) * VOXEL_MM for span in box)
        size = int((runs[box] == label).sum())
        # The tip of a lung is small and dark too, but it is a cone, not a tube.
        if size > fullest and length_mm >= max(SHORTEST_TRACHEA_MM, 0.7 * min(widths_mm)):
            best, fullest = runs == label, size
    return best


def deep_lung(chest: CoarseChest, cores: Mask, trachea: Mask) -> Mask:
    """Return lung that is wider than any airway."""
    aerated = ndimage.uniform_filter((chest.air & ~trachea).astype(np.float32), round(22 / VOXEL_MM))
    deep: Mask = cores & (aerated > 0.9) & ~dilate(trachea, 5)
    return deep


def split_sides(deep: Mask, chest: CoarseChest) -> tuple[Mask, Mask]:
    """Return seeds of the right and the left lung. After a pneumonectomy one of them is empty."""
    on_left = np.broadcast_to(np.arange(deep.shape[2]) > chest.midline_x, deep.shape)
    pieces, sizes = pieces_of(deep)
    large = sizes > 0.05 * sizes.max()

    def voxels_in(mask: Mask) -> NDArray[np.int64]:
        return np.bincount(pieces[deep & mask], minlength=len(sizes))

    # Two lungs that touch make one piece, with a part on each side of the spine. A lone lung that has
    # crossed the midline lies in front of the heart. The flood finds the junction between two.
    lateral = np.broadcast_to(chest.off_centre_mm > 35, deep.shape)
    behind = lateral & (np.arange(deep.shape[1]) > np.median(np.nonzero(deep)[1]))[:, None]
    is_both = np.minimum(voxels_in(behind & on_left), voxels_in(behind & ~on_left)) * VOXEL_ML > LEAST_SIDE_ML
    is_left = 2 * voxels_in(on_left) > sizes
    touching = is_both[pieces] & lateral
    right, left = ((large & ~is_both & side)[pieces] for side in (~is_left, is_left))
    return right | touching & ~on_left, left | touching & on_left


def _median_slice(mask: Mask) -> int:
    below = np.cumsum(mask.sum((1, 2)))
    return int(np.searchsorted(below, below[-1] / 2))


# MERGED: Left and right lung, without the central airways.
#
# Seeds in each lung, the trachea and the gut flood the air in the patient, darkest voxels first. The
# floods meet on the thin walls between them, which no single threshold can be trusted to show.


RIGHT, LEFT, _AIRWAY, _GUT = 1, 2, 3, 4
DENSE_LUNG_BELOW_HU = -200
LUMEN_BELOW_HU = -800
MARGIN_MM = 20


@dataclass(frozen=True)
class Lungs:
    """The lungs on a coarse grid, cropped close."""

    chest: CoarseChest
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


def find_lungs(whole: CoarseChest) -> Lungs | None:
    """Return None if the scan shows no lung."""
    if not whole.air.any():
        return None
    chest = whole.crop(whole.grid.widen(Box.around(whole.air), MARGIN_MM))
    cores = AirComponents(chest)
    if not (lung_cores := cores.lungs()).any():
        return None
    trachea = find_trachea(chest, lung_cores)
    if not (deep := deep_lung(chest, lung_cores, trachea)).any():
        return None
    right, left = split_sides(deep, chest)
    basins = _flood(chest, {_GUT: cores.gut(trachea), RIGHT: right, LEFT: left, _AIRWAY: trachea})
    _return_leaked_lung(basins, chest, trachea)
    _add_detached_pieces(basins, chest, lung_cores)
    airways = basins == _AIRWAY
    sides = _with_vessels(basins, keep_out=dilate(airways) | (basins == _GUT))
    box = chest.grid.widen(Box.around(sides), MARGIN_MM)
    return Lungs(chest.crop(box), sides[box], airways[box], trachea[box])


def _flood(chest: CoarseChest, seeds_by_label: dict[int, Mask]) -> Labels:
    # Dense dependent lung is a thick layer; the blurred pleura has its density, but is thin.
    not_wall = chest.body & (chest.hu < DENSE_LUNG_BELOW_HU)
    dense = opened(not_wall & (chest.hu > -600))
    basins = np.zeros(chest.hu.shape, np.uint8)
    for label, seed in seeds_by_label.items():
        basins[seed] = label
    settled = erode(basins > 0)  # leaving these out of the flood halves its time
    flooded = watershed(chest.hu, basins, mask=(chest.air | dense) & ~settled)
    return np.where(settled, basins, flooded).astype(np.uint8)


def _return_leaked_lung(basins: Labels, chest: CoarseChest, trachea: Mask) -> None:
    """Dense lung has few seeds, so the airways flood some of it first. They keep only their dark lumen."""
    pieces, sizes = pieces_of((basins == _AIRWAY) & (chest.hu < LUMEN_BELOW_HU))
    lumen = (np.bincount(pieces[trachea], minlength=len(sizes)) > 0)[pieces]
    leaked = (basins == _AIRWAY) & ~dilate(lumen)
    lungs = basins * ((basins == RIGHT) | (basins == LEFT)) * dilate(leaked)
    reclaimed = watershed(chest.hu, lungs, mask=leaked | (lungs > 0))
    np.copyto(basins, reclaimed, casting="unsafe", where=leaked & (reclaimed > 0))


def _add_detached_pieces(basins: Labels, chest: CoarseChest, cores: Mask) -> None:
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


def sides_at_full_resolution(lungs: Lungs, volume: Volume) -> Labels:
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
