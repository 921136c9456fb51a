"""Registering a chosen pair, and judging whether the match can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from analyzers.ct import measures, prm, region_measures
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.ct.prm import local_mechanics
from analyzers.ct.region_measures import (
    LungDivision,
    Tally,
    Values,
    as_voxel_maps,
    density_tally,
    measure_regions,
)
from analyzers.ct.selection import ScanChoice
from analyzers.devices import choose_device
from analyzers.errors import UnfitInputError
from analyzers.geometry import Floats, Hounsfield, Labels, Mask
from analyzers.lungs.parts import fill_lungs
from analyzers.protocol import Case
from analyzers.registration.images import VOXEL_MM, AlignedPair, TissueImage
from analyzers.registration.optimizer import levels_for, register
from analyzers.resampling import resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap
from analyzers.thresholds import PARENCHYMAL_DISEASE_ABOVE_HU, STANDARD_THRESHOLDS, Thresholds

# Below its acceptable range, a vessel match first gets a warning. Two people's lungs reach about 0.35.
_LEAST_VESSEL_MATCH = replace(measures.VESSEL_MATCH, at_least=0.5)


class Alignment(NamedTuple):
    aligned: AlignedPair
    quality: dict[Measure, float]
    faults: list[ScanIssue]


def align(inspiration: Phase, expiration: Phase, choice: ScanChoice, case: Case) -> Alignment:
    with case.stage("register"):
        aligned = _register(inspiration, expiration, case.options.device)
        quality = {
            measures.LUNG_OVERLAP: aligned.lung_dice(),
            measures.VESSEL_MATCH: aligned.vessel_correlation(),
            measures.FOLDING: aligned.folded_pct(),
        }
    return Alignment(aligned, quality, _judge(quality, choice))


def _register(inspiration: Phase, expiration: Phase, device_name: str) -> AlignedPair:
    device = choose_device(device_name)
    fixed, moving = (TissueImage.of(phase.volume, phase.sides, device) for phase in (inspiration, expiration))
    levels = levels_for(inspiration.volume.grid, expiration.volume.grid)
    return AlignedPair.of(fixed, moving, register(fixed, moving, levels))


def _judge(quality: dict[Measure, float], choice: ScanChoice) -> list[ScanIssue]:
    """Return the warnings on a registration, or decline it."""
    for measure, value in quality.items():
        if limit := _broken_limit(
            _LEAST_VESSEL_MATCH if measure == measures.VESSEL_MATCH else measure, value
        ):
            raise UnfitInputError(
                f"The two phases could not be aligned: {measure.label.lower()} is {measure.format(value)}, "
                f"and must be {limit}. Check both for breathing motion, and that they show the same patient.",
                choice.passed_over,
            )
    if _broken_limit(measures.VESSEL_MATCH, correlation := quality[measures.VESSEL_MATCH]):
        fair = f"the vessels of the two phases match only fairly ({correlation:.2f})"
        return [ScanIssue(Severity.WARNING, fair, "Check for motion.")]
    return []


def _broken_limit(measure: Measure, value: float) -> str | None:
    if measure.at_least is not None and value < measure.at_least:
        return f"at least {measure.format(measure.at_least)}"
    if measure.at_most is not None and value > measure.at_most:
        return f"at most {measure.format(measure.at_most)}"
    return None


# MERGED: Every measure of a registered pair, by region and as maps.


@dataclass(frozen=True)
class MeasuredPair:
    inspiration: Phase
    expiration: Phase
    aligned: AlignedPair
    response: prm.ResponseMap
    mechanics: Mapping[Measure, Floats]  # at the voxels of `_coarse_lung`

    @classmethod
    def of(
        cls,
        inspiration: Phase,
        expiration: Phase,
        aligned: AlignedPair,
        thresholds: Thresholds = STANDARD_THRESHOLDS,
    ) -> "MeasuredPair":
        response = prm.map_response(
            inspiration.cropped, inspiration.in_lung, expiration.cropped, aligned, thresholds
        )
        mechanics = {measure: values.cpu().numpy() for measure, values in local_mechanics(aligned).items()}
        return cls(inspiration, expiration, aligned, response, mechanics)

    def regions(self, division: LungDivision) -> list[Region]:
        labels, response = division.label_map.labels, self.response
        grid, expiratory_grid = self.inspiration.volume.grid, self.expiration.volume.grid
        coarse = resample_labels(labels, grid, self.aligned.grid)[self._coarse_lung]
        inhaled = density_tally(self.inspiration, labels)
        exhaled = density_tally(self.expiration, self._carried_to_expiration(coarse, division))
        of_voxels = self.inspiration.lung_voxels(labels)
        classes = Tally.of(of_voxels, response.classes, prm.CLASS_COUNT)
        exhaled_classes = Tally.of(of_voxels, response.classes, prm.CLASS_COUNT, response.volume_ratio)
        is_dense = response.inspiration_hu > PARENCHYMAL_DISEASE_ABOVE_HU
        dense_classes = Tally.of(of_voxels, response.classes * is_dense, prm.CLASS_COUNT)

        def values_of(segment: Segment) -> Values:
            inside = np.isin(coarse, segment.labels)
            return {
                **region_measures.inspiratory_measures(
                    inhaled[segment], grid.voxel_ml, response.thresholds.emphysema_hu
                ),
                **region_measures.expiratory_measures(exhaled[segment], expiratory_grid.voxel_ml),
                **class_percentages(classes[segment], measures.PRM_SHARES),
                **class_percentages(exhaled_classes[segment], measures.PRM_SHARES_OF_EXPIRATION),
                **_parenchymal_disease(dense_classes[segment], classes[segment]),
                **_density_ratio(exhaled[segment], inhaled[segment]),
                measures.EXCLUDED: 100 * classes[segment][prm.EXCLUDED] / classes[segment].sum(),
                **{
                    measure: local[inside].mean() for measure, local in self.mechanics.items() if inside.any()
                },
            }

        return measure_regions(division.label_map, grid, values_of)

    def maps(self, label_maps: Sequence[LabelMap]) -> dict[str, VoxelMap]:
        grid = self.inspiration.volume.grid
        whole = grid.with_spacing(VOXEL_MM)
        return {
            **as_voxel_maps(label_maps, grid),
            "expiratory_lungs": VoxelMap(self.expiration.sides, self.expiration.volume.grid),
            "warped_expiration": VoxelMap(self._warped_expiration(), grid),
            "displacement": VoxelMap(self.aligned.deformation.displacement_lps_mm(whole), whole),
            **{measure.key: self._as_map(local) for measure, local in self.mechanics.items()},
        }

    @cached_property
    def _coarse_lung(self) -> Mask:
        return self.aligned.in_lung.cpu().numpy()

    def _warped_expiration(self) -> Hounsfield:
        """Beyond the box around the lungs the registration says nothing, so the map holds air there."""
        hu = np.full(self.inspiration.sides.shape, -1024, np.int16)
        hu[self.inspiration.box] = prm.warp_expiration(
            self.expiration.volume, self.inspiration.cropped.grid, self.aligned
        )
        return hu

    def _as_map(self, local: Floats) -> VoxelMap:
        values = np.zeros(self._coarse_lung.shape, np.float32)
        values[self._coarse_lung] = local
        return VoxelMap(values, self.aligned.grid)

    def _carried_to_expiration(self, coarse: Labels, division: LungDivision) -> Labels:
        """Move the regions, not the densities: interpolation would smooth the expiration's histogram."""
        deformation = self.aligned.deformation
        target = deformation.expiratory_grid.with_spacing(VOXEL_MM)
        places_mm = deformation.places_mm(self.aligned.grid).cpu().numpy()[:, self._coarse_lung]
        voxels = (places_mm / VOXEL_MM).round().astype(int).clip(0, np.array(target.shape_zyx)[:, None] - 1)
        hints = np.zeros(target.shape_zyx, np.uint8)
        # Several points land in one voxel. Shuffled, no direction's points always come last and win.
        order = np.random.default_rng(0).permutation(np.flatnonzero(coarse))
        hints[tuple(voxels[:, order])] = coarse[order]
        return fill_lungs(
            hints, target, division.parts_by_side, self.expiration.sides, self.expiration.volume.grid
        )


def class_percentages(by_class: region_measures.Counts, shares: Sequence[Measure]) -> Values:
    classified = by_class[prm.NORMAL :]
    return dict(zip(shares, 100 * classified / classified.sum(), strict=True)) if classified.any() else {}


def _parenchymal_disease(dense_by_class: region_measures.Counts, by_class: region_measures.Counts) -> Values:
    dense, classified = (counts[prm.NORMAL :].sum() for counts in (dense_by_class, by_class))
    return {measures.PARENCHYMAL_DISEASE: 100 * dense / classified} if classified else {}


def _density_ratio(exhaled: region_measures.Counts, inhaled: region_measures.Counts) -> Values:
    return (
        {measures.DENSITY_RATIO: region_measures.mean_hu(exhaled) / region_measures.mean_hu(inhaled)}
        if exhaled.any()
        else {}
    )
