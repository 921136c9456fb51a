"""Registers a chosen pair, checks the registration's quality, and measures the pair by region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from analyzers.ct import measures, prm, region_measures
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.ct.region_measures import (
    LABEL_COUNT,
    Counts,
    LungDivision,
    RegionCounts,
    Values,
    hu_counts,
    mean_hu,
)
from analyzers.ct.selection import ScanChoice
from analyzers.errors import UnfitInputError
from analyzers.geometry import Hounsfield, Volume
from analyzers.lungs.parts import fill_lungs
from analyzers.masks import (
    values_in,
)
from analyzers.overlap import overlapped_map
from analyzers.protocol import Case
from analyzers.registration.images import ALIGNED_VOXEL_MM, AlignedPair, TissueImage
from analyzers.registration.optimizer import levels_for, register
from analyzers.resampling import resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap
from analyzers.thresholds import PARENCHYMAL_DISEASE_ABOVE_HU, STANDARD_THRESHOLDS, Thresholds

# Between this and its acceptable range, a vessel match gets a warning. Two patients' lungs reach about 0.35.
_REQUIRED_VESSEL_MATCH = replace(measures.VESSEL_MATCH, at_least=0.5)


class Alignment(NamedTuple):
    aligned: AlignedPair
    quality: dict[Measure, float]
    issues: list[ScanIssue]


def align(inspiration: Phase, expiration: Phase, choice: ScanChoice, case: Case) -> Alignment:
    """Register the expiration to the inspiration. Raise UnfitInputError if they do not match."""
    with case.stage("register"):
        fixed, moving = overlapped_map(
            inspiration.lungs.device,
            lambda phase: TissueImage.of(phase.ct, phase.lungs),
            (inspiration, expiration),
        )
        levels = levels_for(inspiration.ct.grid, expiration.ct.grid)
        aligned = AlignedPair.of(fixed, moving, register(fixed, moving, levels))
        quality = {
            measures.LUNG_OVERLAP: aligned.lung_dice(),
            measures.VESSEL_MATCH: aligned.vessel_correlation(),
            measures.FOLDING: aligned.folded_pct(),
        }
    return Alignment(aligned, quality, _check_quality(quality, choice))


def _check_quality(quality: dict[Measure, float], choice: ScanChoice) -> list[ScanIssue]:
    """Return the warnings about a registration, or decline the pair."""
    for measure, value in quality.items():
        required = _REQUIRED_VESSEL_MATCH if measure == measures.VESSEL_MATCH else measure
        if limit := _broken_limit(required, value):
            raise UnfitInputError(
                f"The inspiratory and expiratory scans could not be aligned: {measure.label.lower()} is "
                f"{measure.format(value)}, and must be {limit}. Check both scans for breathing motion, and "
                "that they show the same patient.",
                choice.passed_over,
            )
    if _broken_limit(measures.VESSEL_MATCH, match := quality[measures.VESSEL_MATCH]):
        imprecise = f"the inspiratory and expiratory scans are not closely aligned (vessel match {match:.2f})"
        return [ScanIssue(Severity.WARNING, imprecise, "Check both scans for breathing motion.")]
    return []


def _broken_limit(measure: Measure, value: float) -> str | None:
    if measure.at_least is not None and value < measure.at_least:
        return f"at least {measure.format(measure.at_least)}"
    if measure.at_most is not None and value > measure.at_most:
        return f"at most {measure.format(measure.at_most)}"
    return None


@dataclass(frozen=True)
class MeasuredPair:
    """A registered pair with its voxel-wise results, from which regional figures and maps are made."""

    inspiration: Phase
    expiration: Phase
    aligned: AlignedPair
    response: prm.ResponseMap
    mechanics: Mapping[Measure, Tensor]  # at the voxels of `aligned.in_lung`

    @classmethod
    def of(
        cls,
        inspiration: Phase,
        expiration: Phase,
        aligned: AlignedPair,
        thresholds: Thresholds = STANDARD_THRESHOLDS,
    ) -> "MeasuredPair":
        response = prm.map_response(
            inspiration.cropped, inspiration.lung_indices, expiration.cropped, aligned, thresholds
        )
        return cls(inspiration, expiration, aligned, response, prm.local_mechanics(aligned))

    def regions(self, division: LungDivision) -> list[Region]:
        labels, response = division.labels, self.response
        grid, emphysema_hu = self.inspiration.ct.grid, response.thresholds.emphysema_hu
        coarse = values_in(resample_labels(labels, grid, self.aligned.grid), self.aligned.in_lung)
        voxel_labels = self.inspiration.lung_voxels(labels)
        inhaled = hu_counts(self.inspiration, voxel_labels)
        exhaled = hu_counts(self.expiration, self._labels_on_expiration(coarse, division))
        classes = RegionCounts(voxel_labels, response.classes, prm.CLASS_COUNT)
        exhaled_classes = RegionCounts(voxel_labels, response.classes, prm.CLASS_COUNT, response.volume_ratio)
        is_dense = response.inspiration_hu > PARENCHYMAL_DISEASE_ABOVE_HU
        dense_classes = RegionCounts(voxel_labels, response.classes * is_dense, prm.CLASS_COUNT)
        one_bin = torch.zeros_like(coarse)
        coarse_voxels = RegionCounts(coarse, one_bin, 1)
        sums = {measure: RegionCounts(coarse, one_bin, 1, local) for measure, local in self.mechanics.items()}

        def values_of(segment: Segment) -> Values:
            values = {
                **region_measures.inspiratory_measures(inhaled[segment], grid.voxel_ml, emphysema_hu),
                **region_measures.expiratory_measures(exhaled[segment], self.expiration.ct.grid.voxel_ml),
                **class_percentages(classes[segment], measures.PRM_SHARES),
                **class_percentages(exhaled_classes[segment], measures.PRM_SHARES_OF_EXPIRATION),
                measures.EXCLUDED: 100 * classes[segment][prm.EXCLUDED] / classes[segment].sum(),
            }
            values[measures.COLLAPSE] = 100 * (
                1 - values[measures.EXPIRATORY_VOLUME] / values[measures.INSPIRATORY_VOLUME]
            )
            if classified := classes[segment][prm.NORMAL :].sum():
                dense = dense_classes[segment][prm.NORMAL :].sum()
                values[measures.PARENCHYMAL_DISEASE] = 100 * dense / classified
            if exhaled[segment].any():
                values[measures.DENSITY_RATIO] = mean_hu(exhaled[segment]) / mean_hu(inhaled[segment])
            if voxels := coarse_voxels[segment][0]:
                values |= {measure: total[segment][0] / voxels for measure, total in sums.items()}
            return values

        regions = region_measures.measure_regions(division, grid, values_of)
        return region_measures.with_lobar_differences(regions, emphysema_hu)

    def maps(self, label_maps: Sequence[LabelMap]) -> dict[str, VoxelMap]:
        grid = self.inspiration.ct.grid
        whole = grid.with_spacing(ALIGNED_VOXEL_MM)
        return {
            **region_measures.as_voxel_maps(label_maps, grid),
            "expiratory_lungs": VoxelMap(self.expiration.sides, self.expiration.ct.grid),
            "warped_expiration": VoxelMap(self._warped_expiration(), grid),
            "displacement": VoxelMap(self.aligned.deformation.displacement_lps_mm(whole), whole),
            **{
                each.key: VoxelMap(self.on_aligned_grid(each).cpu().numpy(), self.aligned.grid)
                for each in self.mechanics
            },
        }

    def aligned_expiration(self) -> Volume:
        """Warp the expiration onto the box around the inspiratory lungs, where the registration is valid."""
        expiration, grid = self.expiration.ct, self.inspiration.cropped.grid
        return Volume(prm.warp_expiration(expiration, grid, self.aligned), grid, expiration.source)

    def on_aligned_grid(self, measure: Measure) -> Tensor:
        """Return one of the mechanics as a volume, with 0 outside the lungs."""
        in_lung, local = self.aligned.in_lung, self.mechanics[measure]
        return local.new_zeros(in_lung.shape).masked_scatter_(in_lung, local)

    def _warped_expiration(self) -> Hounsfield:
        """Fill the map with air beyond the box around the lungs."""
        hu = np.full(self.inspiration.lungs.shape, -1024, np.int16)
        hu[self.inspiration.box] = self.aligned_expiration().hu
        return hu

    def _labels_on_expiration(self, coarse: Tensor, division: LungDivision) -> Tensor:
        """Return each expiratory lung voxel's region. Warping densities would smooth their histogram."""
        deformation, expiration = self.aligned.deformation, self.expiration
        target = deformation.expiratory_grid.with_spacing(ALIGNED_VOXEL_MM)
        voxels = torch.zeros_like(coarse, dtype=torch.int64)
        for along_mm, size in zip(deformation.positions_mm(self.aligned.grid), target.shape_zyx, strict=True):
            index = (values_in(along_mm, self.aligned.in_lung) / ALIGNED_VOXEL_MM).round_().long()
            voxels = voxels * size + index.clamp_(0, size - 1)
        votes = torch.zeros(LABEL_COUNT, prod(target.shape_zyx), device=coarse.device)
        votes.index_put_((coarse.long(), voxels), votes.new_ones(1), accumulate=True)
        sides, grid = expiration.lungs[expiration.box], expiration.cropped.grid
        filled = fill_lungs(votes.view(-1, *target.shape_zyx), target, division.parts_by_side, sides, grid)
        return filled.flatten().index_select(0, expiration.lung_indices)


def class_percentages(by_class: Counts, shares: Sequence[Measure]) -> Values:
    """Return each PRM class as a percentage of the classified voxels, keyed by the measures in `shares`."""
    classified = by_class[prm.NORMAL :]
    return dict(zip(shares, 100 * classified / classified.sum(), strict=True)) if classified.any() else {}
