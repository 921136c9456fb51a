"""Telling lung from the other gas in a patient: stomach, bowel and gullet."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Floats, Mask
from analyzers.lungs.chest import Chest
from analyzers.lungs.morphology import VOXEL_ML, VOXEL_MM, closed, dilate, erode, pieces_of

SMALLEST_LUNG_ML = 50
SMALLEST_PIECE_ML = 5
GAS_BELOW_HU, PURE_GAS_BELOW_HU = -930, -965
LARGEST_HERNIA_ML = 600
THINNEST_DIAPHRAGM_MM = 1.5  # with the wall of the gut
CENTRAL_MM = 15


class Cores:
    """The insides of the air spaces, numbered. Spaces that a blurred wall joins are apart here."""

    def __init__(self, chest: Chest) -> None:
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


def _barrier_hu(chest: Chest) -> Floats:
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
