"""Segmentation of the left and the right lung, without the central airways.

Seeds are placed in each lung, the trachea and the gut. A watershed grows them through the air inside the
patient, darkest voxels first, so they meet on the thin walls that no single threshold shows reliably.
"""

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
    label_components,
    opened,
)
from analyzers.resampling import nearest_indices

RIGHT, LEFT, _AIRWAY, _GUT = 1, 2, 3, 4
DENSE_LUNG_BELOW_HU = -200
LUMEN_BELOW_HU = -800
MARGIN_MM = 20
MIN_LUNG_ML = 50
MIN_COMPONENT_ML = 5
GAS_BELOW_HU, PURE_GAS_BELOW_HU = -930, -965
MAX_HERNIA_ML = 600
MIN_DIAPHRAGM_MM = 1.5  # including the wall of the gut
CENTRAL_MM = 15  # from the midline, where the oesophagus lies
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
    sides: Labels  # RIGHT, LEFT, or 0 outside the lungs
    airways: Mask
    trachea: Mask
    pleural_air_ml: float = 0.0  # the volume that was removed from `sides` as pleural air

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
    air_components = AirComponents(chest)
    if not (lung_air := air_components.lungs()).any():
        return None
    trachea = _find_trachea(chest, lung_air)
    if not (deep := _deep_lung(chest, lung_air, trachea)).any():
        return None
    right, left = _split_sides(deep, chest)
    gut = air_components.gut(trachea)
    basins = _grow_seeds(chest, {_GUT: gut, RIGHT: right, LEFT: left, _AIRWAY: trachea})
    _undo_airway_leaks(basins, chest, trachea)
    _add_detached_lung(basins, chest, lung_air)
    airways = basins == _AIRWAY
    sides = _close_vessels(basins, keep_out=dilate(airways) | (basins == _GUT))
    box = chest.grid.widen(Box.around(sides), MARGIN_MM)
    return Lungs(chest.crop(box), sides[box], airways[box], trachea[box])


def sides_at_full_resolution(lungs: Lungs, volume: Volume) -> Labels:
    """Return RIGHT and LEFT on the scan's own grid. At the pleura, each voxel is decided by its density."""
    chest, mask = lungs.chest, lungs.mask
    side_at_rim = np.where(dilate(lungs.sides == RIGHT), RIGHT, LEFT)
    nearest_side = np.where(mask, lungs.sides, side_at_rim).astype(np.uint8)
    # A voxel is lung if it is darker than the ceiling of the coarse voxel that it lies in.
    ceiling_hu = np.full(mask.shape, PADDING_HU, np.int16)
    ceiling_hu[dilate(mask) & ~dilate(lungs.airways) & (mask | ~chest.air)] = AIR_BELOW_HU
    ceiling_hu[mask & opened(chest.hu > -600)] = DENSE_LUNG_BELOW_HU
    ceiling_hu[erode(mask)] = np.iinfo(np.int16).max

    box = box_on_grid(volume.grid, chest.grid, Box.around(dilate(mask, 2)))
    z, y, x = nearest_indices(chest.grid, volume.grid.crop(box))
    sides = np.zeros(volume.grid.shape_zyx, np.uint8)
    for plane, hu, coarse_z in zip(sides[box], volume.hu[box], z, strict=True):
        side, below_hu = (coarse[coarse_z].take(x, 1).take(y, 0) for coarse in (nearest_side, ceiling_hu))
        np.multiply(side, (hu < below_hu) & (hu > PADDING_HU), out=plane)
    return sides


def box_on_grid(target: Grid, source: Grid, box: Box) -> Box:
    corners = source.to_lps_mm([[span.start for span in box], [span.stop - 1 for span in box]])
    indices = np.clip(target.to_index_zyx(corners).round(), 0, np.array(target.shape_zyx) - 1)
    return Box.around_indices(indices.astype(int).T.tolist())


class AirComponents:
    """The connected air spaces in the patient, classified as lung or as gas in the gut.

    They are eroded first, to separate spaces that a blurred wall joins. The `_is_...` and `_fraction...`
    arrays have one value for each component.
    """

    def __init__(self, chest: CoarseChest) -> None:
        self._chest = chest
        without_walls = chest.air & (chest.hu < _wall_threshold_hu(chest))
        self._labels, self._sizes = label_components(erode(without_walls))
        self._voxels = np.flatnonzero(self._labels)

    def lungs(self) -> Mask:
        # A scar or the wall of a bulla can cut a component off from the rest of its lung.
        detached = (
            (self._sizes * VOXEL_ML > MIN_COMPONENT_ML)
            & (self._fraction_above_lung > 0.7)
            & ~self._is_central
            & (self._fraction_in(dilate(self._main_lung, 10)) > 0)
        )
        return self._main_lung | self._mask(detached | self._is_bulla)

    def gut(self, trachea: Mask) -> Mask:
        is_apart = (self._fraction_in(self._main_lung | trachea) == 0) & ~self._is_bulla
        return self._mask(self._is_gas & is_apart & ((self._fraction_above_lung < 0.1) | self._is_central))

    @cached_property
    def _main_lung(self) -> Mask:
        """The large components that contain vessels, lie level with the largest one, and are not gut."""
        main, hu = np.zeros(self._labels.shape, bool), self._chest.hu
        boxes, first = ndimage.find_objects(self._labels), None
        large = np.flatnonzero(self._sizes * VOXEL_ML > MIN_LUNG_ML)
        for label in large[np.argsort(-self._sizes[large])]:
            box = boxes[label - 1]
            component = self._labels[box] == label
            under_lung = (
                np.logical_or.accumulate(main[::-1, *box[1:]], 0)[::-1][box[0]][component].mean() > 0.6
            )
            density_hu, volume_ml = np.median(hu[box][component]), self._sizes[label] * VOXEL_ML
            # Haustra and the folds of a hernia look like vessels, so these are excluded by density.
            is_bowel = under_lung and density_hu < GAS_BELOW_HU
            is_hernia = density_hu < PURE_GAS_BELOW_HU and volume_ml < MAX_HERNIA_ML
            if (
                not (is_bowel or is_hernia)
                and _has_vessels(component, hu[box])
                and _overlaps_in_z_and_y(box, first or box)
            ):
                main[box] |= component
                first = first or box
        return main

    @cached_property
    def _is_gas(self) -> Mask:
        return self._fraction_in(self._chest.hu < GAS_BELOW_HU) > 0.4

    @cached_property
    def _is_bulla(self) -> Mask:
        """A basal bulla is gas below lung, behind a wall that is too thin to be the diaphragm."""
        is_bulla = (
            self._is_gas
            & (self._sizes * VOXEL_ML > MIN_COMPONENT_ML)
            & (self._fraction_in(self._main_lung) == 0)
        )
        boxes = ndimage.find_objects(self._labels)
        for label in np.flatnonzero(is_bulla):
            columns = (slice(None), *boxes[label - 1][1:])
            component, lung, hu = (
                self._labels[columns] == label,
                self._main_lung[columns],
                self._chest.hu[columns],
            )
            is_bulla[label] = _wall_above_mm(component, lung, hu) < MIN_DIAPHRAGM_MM
        return np.asarray(is_bulla)

    @cached_property
    def _fraction_above_lung(self) -> NDArray[np.float64]:
        return self._fraction_in(np.logical_or.accumulate(self._main_lung, 0))

    @cached_property
    def _is_central(self) -> Mask:
        return (
            self._fraction_in(np.broadcast_to(self._chest.off_centre_mm < CENTRAL_MM, self._labels.shape))
            > 0.3
        )

    def _fraction_in(self, mask: Mask) -> NDArray[np.float64]:
        """Return the fraction of each component that lies in a mask."""
        inside = self._voxels[mask.ravel()[self._voxels]]
        counts = np.bincount(self._labels.ravel()[inside], minlength=len(self._sizes))
        return np.asarray(counts / np.maximum(self._sizes, 1))

    def _mask(self, chosen: Mask) -> Mask:
        return np.asarray(chosen[self._labels])


def _wall_threshold_hu(chest: CoarseChest) -> Floats:
    """Return a local threshold for walls, a little above the nearby air: one lung may be much denser."""
    sparse_air, sparse_hu = chest.air[::2, ::2, ::2], chest.hu[::2, ::2, ::2]
    total_hu, weight = (
        ndimage.uniform_filter(values, round(18 / VOXEL_MM), np.float32)
        for values in (sparse_hu * sparse_air, sparse_air.astype(np.float32))
    )
    threshold_hu = total_hu / np.maximum(weight, 1e-3) + 180
    return np.asarray(threshold_hu[np.ix_(*(np.arange(count) // 2 for count in chest.hu.shape))])


def _has_vessels(component: Mask, hu: Floats) -> bool:
    """Tell lung from spaces that are uniform apart from noise: the stomach, a sinus, foam in the table."""
    inside = hu[erode(closed(np.pad(component, 3), 3)[3:-3, 3:-3, 3:-3])]
    return inside.size > 0 and bool(np.mean(inside > np.median(inside) + 200) > 0.002)


def _wall_above_mm(component: Mask, lung: Mask, hu: Floats) -> float:
    """Return the thickness of the wall between a component and the lung above it."""
    above = np.logical_or.accumulate(component, 0) & ~np.logical_or.accumulate(component[::-1], 0)[::-1]
    between = above & ~np.logical_or.accumulate(lung & above, 0)
    # Blur widens a wall but keeps its mass, so add up the density in excess of lung.
    tissue_mm = np.sum(((hu + 850) / 900).clip(0, 1) * between, 0) * VOXEL_MM
    # The thinner columns are those that cross the wall at a right angle.
    walls_mm = np.where((lung & above).any(0), tissue_mm, np.inf)[component.any(0)]
    return float(np.percentile(walls_mm, 33, method="nearest"))


def _overlaps_in_z_and_y(box: tuple[slice, ...], other: tuple[slice, ...]) -> bool:
    return all(
        min(a.stop, b.stop) - max(a.start, b.start) > 0.5 * (a.stop - a.start)
        for a, b in zip(box[:2], other[:2], strict=True)
    )


def _find_trachea(chest: CoarseChest, lung_air: Mask) -> Mask:
    """Return the largest stack of small, dark, central cross-sections above the middle of the lungs."""
    sections, sizes = label_components(chest.air & (chest.hu < -700), by_slice=True)
    area_mm2 = sizes * VOXEL_MM**2
    small = ((area_mm2 >= TRACHEA_AREA_MM2[0]) & (area_mm2 <= TRACHEA_AREA_MM2[1]))[sections]
    small[..., chest.off_centre_mm > TRACHEA_OFF_CENTRE_MM] = False
    small[: _median_slice(lung_air)] = False
    small[Box.around(lung_air).z.stop + round(TRACHEA_ABOVE_APEX_MM / VOXEL_MM) :] = False
    runs, _ = label_components(small & (chest.hu < -850))
    best, best_size = np.zeros_like(small), 0
    for label, box in enumerate(ndimage.find_objects(runs), 1):
        length_mm, *widths_mm = ((span.stop - span.start) * VOXEL_MM for span in box)
        size = int((runs[box] == label).sum())
        # The tip of a lung is small and dark too, but it is a cone, not a tube.
        if size > best_size and length_mm >= max(MIN_TRACHEA_LENGTH_MM, 0.7 * min(widths_mm)):
            best, best_size = runs == label, size
    return best


def _deep_lung(chest: CoarseChest, lung_air: Mask, trachea: Mask) -> Mask:
    """Return lung that is wider than any airway."""
    aerated = ndimage.uniform_filter((chest.air & ~trachea).astype(np.float32), round(22 / VOXEL_MM))
    return np.asarray(lung_air & (aerated > 0.9) & ~dilate(trachea, 5))


def _split_sides(deep: Mask, chest: CoarseChest) -> tuple[Mask, Mask]:
    """Return seeds of the right and the left lung. After a pneumonectomy one of them is empty."""
    on_left = np.broadcast_to(np.arange(deep.shape[2]) > chest.midline_x, deep.shape)
    components, sizes = label_components(deep)
    large = sizes > 0.05 * sizes.max()

    def voxels_in(mask: Mask) -> NDArray[np.int64]:
        return np.bincount(components[deep & mask], minlength=len(sizes))

    # Two lungs that touch make one component, with a part on each side of the spine. A lone lung that has
    # crossed the midline lies in front of the heart. The watershed finds the junction between two.
    lateral = np.broadcast_to(chest.off_centre_mm > 35, deep.shape)
    behind = lateral & (np.arange(deep.shape[1]) > np.median(np.nonzero(deep)[1]))[:, None]
    is_both = np.minimum(voxels_in(behind & on_left), voxels_in(behind & ~on_left)) * VOXEL_ML > MIN_SIDE_ML
    is_left = 2 * voxels_in(on_left) > sizes
    touching = is_both[components] & lateral
    right, left = ((large & ~is_both & side)[components] for side in (~is_left, is_left))
    return right | touching & ~on_left, left | touching & on_left


def _median_slice(mask: Mask) -> int:
    below = np.cumsum(mask.sum((1, 2)))
    return int(np.searchsorted(below, below[-1] / 2))


def _grow_seeds(chest: CoarseChest, seeds_by_label: dict[int, Mask]) -> Labels:
    # Dense dependent lung is a thick layer; the blurred pleura has its density, but is thin.
    not_wall = chest.body & (chest.hu < DENSE_LUNG_BELOW_HU)
    dense = opened(not_wall & (chest.hu > -600))
    basins = np.zeros(chest.hu.shape, np.uint8)
    for label, seed in seeds_by_label.items():
        basins[seed] = label
    seed_interior = erode(basins > 0)  # leaving these out halves the watershed's time
    flooded = watershed(chest.hu, basins, mask=(chest.air | dense) & ~seed_interior)
    return np.where(seed_interior, basins, flooded).astype(np.uint8)


def _undo_airway_leaks(basins: Labels, chest: CoarseChest, trachea: Mask) -> None:
    """Dense lung has few seeds, so the airway label leaks into it. Keep only the dark lumen as airway."""
    components, sizes = label_components((basins == _AIRWAY) & (chest.hu < LUMEN_BELOW_HU))
    lumen = (np.bincount(components[trachea], minlength=len(sizes)) > 0)[components]
    leaked = (basins == _AIRWAY) & ~dilate(lumen)
    lungs = basins * ((basins == RIGHT) | (basins == LEFT)) * dilate(leaked)
    reclaimed = watershed(chest.hu, lungs, mask=leaked | (lungs > 0))
    np.copyto(basins, reclaimed, casting="unsafe", where=leaked & (reclaimed > 0))


def _add_detached_lung(basins: Labels, chest: CoarseChest, lung_air: Mask) -> None:
    """Add the lung components that the watershed left unlabelled, or labelled as gut."""
    basins[(basins == _GUT) & dilate(lung_air, 2)] = 0
    components, sizes = label_components(chest.air & (basins == 0))
    for label in np.unique(components[lung_air & (sizes * VOXEL_ML > MIN_COMPONENT_ML)[components]]):
        component = components == label
        basins[component] = LEFT if np.nonzero(component)[2].mean() > chest.midline_x else RIGHT


def _close_vessels(basins: Labels, keep_out: Mask) -> Labels:
    """Close over the vessels of each lung separately, so that the mediastinum between them stays out."""
    sides = np.zeros_like(basins)
    for side in (RIGHT, LEFT):
        sides[closed(basins == side, 2) & ~keep_out] = side
    return sides
