"""Every measure of a registered pair, by region and as maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analyzers.ct import density, measures, prm
from analyzers.ct.mechanics import local_mechanics
from analyzers.ct.phases import Phase
from analyzers.ct.regions import Division, Tally, Values, as_voxel_maps, density_tally, measure_regions
from analyzers.ct.thresholds import PARENCHYMAL_DISEASE_ABOVE_HU, STANDARD_THRESHOLDS, Thresholds
from analyzers.geometry import Floats, Hounsfield, Labels, Mask
from analyzers.lungs.parts import fill_lungs
from analyzers.registration.aligned import VOXEL_MM, AlignedPair
from analyzers.resampling import resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap


@dataclass(frozen=True)
class MeasuredPair:
    inspiration: Phase
    expiration: Phase
    aligned: AlignedPair
    response: prm.Response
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

    def regions(self, division: Division) -> list[Region]:
        labels, response = division.label_map.labels, self.response
        grid, expiratory_grid = self.inspiration.volume.grid, self.expiration.volume.grid
        coarse = resample_labels(labels, grid, self.aligned.grid)[self._coarse_lung]
        inhaled = density_tally(self.inspiration, labels)
        exhaled = density_tally(self.expiration, self._carried_to_expiration(coarse, division))
        of_voxels = self.inspiration.lung_voxels(labels)
        classes = Tally.of(of_voxels, response.classes, prm.CLASSES)
        exhaled_classes = Tally.of(of_voxels, response.classes, prm.CLASSES, response.volume_ratio)
        is_dense = response.inspiration_hu > PARENCHYMAL_DISEASE_ABOVE_HU
        dense_classes = Tally.of(of_voxels, response.classes * is_dense, prm.CLASSES)

        def values_of(segment: Segment) -> Values:
            inside = np.isin(coarse, segment.labels)
            return {
                **density.inspiratory_measures(
                    inhaled[segment], grid.voxel_ml, response.thresholds.emphysema_hu
                ),
                **density.expiratory_measures(exhaled[segment], expiratory_grid.voxel_ml),
                **class_shares(classes[segment], measures.PRM_SHARES),
                **class_shares(exhaled_classes[segment], measures.PRM_SHARES_OF_EXPIRATION),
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

    def _carried_to_expiration(self, coarse: Labels, division: Division) -> Labels:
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


def class_shares(by_class: density.Counts, shares: Sequence[Measure]) -> Values:
    classified = by_class[prm.NORMAL :]
    return dict(zip(shares, 100 * classified / classified.sum(), strict=True)) if classified.any() else {}


def _parenchymal_disease(dense_by_class: density.Counts, by_class: density.Counts) -> Values:
    dense, classified = (counts[prm.NORMAL :].sum() for counts in (dense_by_class, by_class))
    return {measures.PARENCHYMAL_DISEASE: 100 * dense / classified} if classified else {}


def _density_ratio(exhaled: density.Counts, inhaled: density.Counts) -> Values:
    return (
        {measures.DENSITY_RATIO: density.mean_hu(exhaled) / density.mean_hu(inhaled)} if exhaled.any() else {}
    )
