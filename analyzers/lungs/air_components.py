"""Tells the lungs from the other air in a patient: gas in the gut, a hernia or the oesophagus."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from analyzers.geometry import Box
from analyzers.lungs.coarse import VOXEL_ML, VOXEL_MM, CoarseChest
from analyzers.lungs.components import Components
from analyzers.masks import (
    closed,
    count,
    dilate,
    erode,
    from_first,
    median_in,
    percentile,
    up_to_last,
    values_in,
    window_sums,
)

MIN_LUNG_ML = 50
MIN_COMPONENT_ML = 5
GAS_BELOW_HU, PURE_GAS_BELOW_HU = -930, -965
MAX_HERNIA_ML = 600
MIN_DIAPHRAGM_MM = 1.5  # including the wall of the gut
CENTRAL_MM = 15  # from the midline, where the oesophagus lies


class AirComponents:
    """The connected air spaces in the patient, classified as lung or as gas in the gut.

    They are eroded first, to separate spaces that a blurred wall joins. The `_is_...` and `_fraction...`
    tensors have one value for each component.
    """

    def __init__(self, chest: CoarseChest) -> None:
        self._chest = chest
        self._spaces = spaces = Components(erode(chest.air & (chest.hu < _wall_threshold_hu(chest))))
        self._volumes_ml = spaces.sizes * VOXEL_ML
        self._main_lung = self._find_main_lung()
        self._is_gas = spaces.fraction_in(chest.hu < GAS_BELOW_HU) > 0.4
        self._is_central = spaces.fraction_in(chest.off_centre_mm < CENTRAL_MM) > 0.3
        self._fraction_above_lung = spaces.fraction_in(from_first(self._main_lung, 0))

    def lungs(self) -> Tensor:
        # A scar or the wall of a bulla can cut a component off from the rest of its lung.
        detached = (
            (self._volumes_ml > MIN_COMPONENT_ML)
            & (self._fraction_above_lung > 0.7)
            & ~self._is_central
            & (self._spaces.voxels_in(dilate(self._main_lung, 10)) > 0)
        )
        return self._main_lung | self._spaces.mask(detached | self._is_bulla)

    def gut(self, trachea: Tensor) -> Tensor:
        is_apart = (self._spaces.voxels_in(self._main_lung | trachea) == 0) & ~self._is_bulla
        return self._spaces.mask(
            self._is_gas & is_apart & ((self._fraction_above_lung < 0.1) | self._is_central)
        )

    def _find_main_lung(self) -> Tensor:
        """Return the large components that have vessels, lie level with the largest, and are not gut."""
        main, first = torch.zeros_like(self._chest.air), None
        for number in self._spaces.largest_first(self._volumes_ml > MIN_LUNG_ML):
            box = self._spaces.box(number)
            component, hu = self._spaces.mask(number)[box], self._chest.hu[box].contiguous()
            density_hu, size = median_in(hu, component), count(component)
            # Haustra and the folds of a hernia look like vessels, so these are excluded by density.
            is_bowel = (
                density_hu < GAS_BELOW_HU
                and count(up_to_last(main[:, box.y, box.x], 0)[box.z] & component) > 0.6 * size
            )
            is_hernia = density_hu < PURE_GAS_BELOW_HU and size * VOXEL_ML < MAX_HERNIA_ML
            if (
                not (is_bowel or is_hernia)
                and _overlaps_in_z_and_y(box, first or box)
                and _has_vessels(component, hu)
            ):
                main[box] |= component
                first = first or box
        return main

    @cached_property
    def _is_bulla(self) -> Tensor:
        """A basal bulla is gas below lung, behind a wall that is too thin to be the diaphragm."""
        is_bulla = (
            self._is_gas
            & (self._volumes_ml > MIN_COMPONENT_ML)
            & (self._spaces.voxels_in(self._main_lung) == 0)
        )
        for number in self._spaces.largest_first(is_bulla):
            _, y, x = self._spaces.box(number)
            columns = (each[:, y, x] for each in (self._spaces.mask(number), self._main_lung, self._chest.hu))
            is_bulla[number].fill_(_wall_above_mm(*columns) < MIN_DIAPHRAGM_MM)
        return is_bulla


def _wall_threshold_hu(chest: CoarseChest) -> Tensor:
    """Return a local threshold for walls, a little above the nearby air: one lung may be much denser."""
    sparse_air, sparse_hu = chest.air[::2, ::2, ::2], chest.hu[::2, ::2, ::2]
    total_hu, weight = (
        window_sums(each, round(18 / VOXEL_MM)) for each in (sparse_hu * sparse_air, sparse_air)
    )
    threshold_hu = total_hu / weight.clamp(min=1) + 180
    for axis in (2, 1, 0):
        doubled = torch.stack([threshold_hu] * 2, axis + 1).flatten(axis, axis + 1)
        threshold_hu = doubled.narrow(axis, 0, chest.hu.shape[axis])
    return threshold_hu


def _has_vessels(component: Tensor, hu: Tensor) -> bool:
    """Tell lung from spaces that are uniform apart from noise: the stomach, a sinus, foam in the table."""
    inside = values_in(hu, erode(closed(pad(component, [3] * 6), 3)[3:-3, 3:-3, 3:-3]))
    return count(inside > percentile(inside, 50) + 200) > 0.002 * len(inside)


def _wall_above_mm(component: Tensor, lung: Tensor, hu: Tensor) -> float:
    """Return the thickness of the wall between a component and the lung above it."""
    above = from_first(component, 0) & ~up_to_last(component, 0)
    between = above & ~from_first(lung & above, 0)
    # Blur widens a wall but keeps its mass, so add up the density in excess of lung.
    tissue_mm = (((hu + 850) / 900).clamp(0, 1) * between).sum(0) * VOXEL_MM
    # The thinner columns are those that cross the wall at a right angle.
    return percentile(
        values_in(tissue_mm.masked_fill(~(lung & above).any(0), torch.inf), component.any(0)), 33
    )


def _overlaps_in_z_and_y(box: Box, other: Box) -> bool:
    return all(
        min(a.stop, b.stop) - max(a.start, b.start) > 0.5 * (a.stop - a.start)
        for a, b in zip(box[:2], other[:2], strict=True)
    )
