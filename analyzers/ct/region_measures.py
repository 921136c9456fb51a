"""Volume and density measures of one phase, from the histogram of a region."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import measures, segments
from analyzers.ct.phases import Phase
from analyzers.geometry import Grid, Hounsfield, Labels, Mask, voxel_nearest_centroid
from analyzers.lungs import parts
from analyzers.lungs.coarse import erode
from analyzers.registration.images import AIR_HU, TISSUE_HU
from analyzers.resampling import nearest_indices, resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap
from analyzers.thresholds import EMPHYSEMA_HU, HIGH_ATTENUATION_HU, MILD_EMPHYSEMA_HU, TRAPPING_HU

HU = np.arange(-2048, 3072)  # a bin for every value
_AIR_FRACTION = ((TISSUE_HU - HU) / (TISSUE_HU - AIR_HU)).clip(0, 1)

Counts = NDArray[np.float64]


def bins_of(hu: Hounsfield) -> Hounsfield:
    return np.asarray(hu.clip(int(HU[0]), int(HU[-1])) - int(HU[0]))


def mean_hu(counts: Counts) -> float:
    return float(counts @ HU / counts.sum())


def percent_at_or_below(counts: Counts, threshold_hu: int) -> float:
    return float(100 * counts[threshold_hu >= HU].sum() / counts.sum())


def inspiratory_measures(
    counts: Counts, voxel_ml: float, emphysema_hu: int = EMPHYSEMA_HU
) -> dict[Measure, float]:
    total, (lowest, highest) = counts.sum(), HIGH_ATTENUATION_HU
    return {
        measures.INSPIRATORY_VOLUME: total * voxel_ml / 1000,
        **{
            measures.low_attenuation(threshold_hu): percent_at_or_below(counts, threshold_hu)
            for threshold_hu in (emphysema_hu, EMPHYSEMA_HU, MILD_EMPHYSEMA_HU)
        },
        measures.PERC15: HU[np.searchsorted(counts.cumsum(), 0.15 * total)],
        measures.MEAN_DENSITY: mean_hu(counts),
        measures.HAA: 100 * counts[(lowest <= HU) & (highest >= HU)].sum() / total,
        measures.TLC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }


def expiratory_measures(counts: Counts, voxel_ml: float) -> dict[Measure, float]:
    if not (total := counts.sum()):  # the region empties wholly
        return {measures.EXPIRATORY_VOLUME: 0, measures.FRC: 0}
    return {
        measures.EXPIRATORY_VOLUME: total * voxel_ml / 1000,
        measures.LAA856: percent_at_or_below(counts, TRAPPING_HU),
        measures.FRC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }


# MERGED: The regions of the lungs, and sums over each of them.


MOST_LABELS = 7
_CHUNK = 1 << 18  # bincount widens its input, so it is fed pieces that stay in cache

Values = Mapping[Measure, float]


@dataclass(frozen=True)
class LungDivision:
    """One way to divide the lungs, on the inspiratory grid."""

    label_map: LabelMap
    parts_by_side: parts.PartsBySide


def divisions_of(inspiration: Phase, lobes: Labels | None) -> list[LungDivision]:
    thirds = parts.divide_into_thirds(inspiration.sides)
    found = [LungDivision(LabelMap("lungs", "Lungs", thirds, segments.LUNGS + segments.THIRDS), parts.THIRDS)]
    if lobes is not None:
        found.append(LungDivision(LabelMap("lobes", "Lobes", lobes, segments.LOBES), parts.LOBES))
    return found


@dataclass(frozen=True)
class Tally:
    """Voxels counted, or their weights summed, by region label and by bin."""

    table: NDArray[np.float64]

    @classmethod
    def of(
        cls,
        labels: Labels,
        bins: NDArray[np.integer],
        count: int,
        weights: NDArray[np.floating] | None = None,
    ) -> "Tally":
        table = np.zeros(MOST_LABELS * count)
        for start in range(0, len(labels), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            cells = labels[chunk].astype(np.intp) * count + bins[chunk]
            table += np.bincount(cells, None if weights is None else weights[chunk], table.size)
        return cls(table.reshape(MOST_LABELS, count))

    def __getitem__(self, segment: Segment) -> NDArray[np.float64]:
        return np.asarray(self.table[list(segment.labels)].sum(0))


def density_tally(phase: Phase, labels: Labels) -> Tally:
    return Tally.of(phase.lung_voxels(labels), bins_of(phase.lung_voxels(phase.volume.hu)), len(HU))


def measure_regions(label_map: LabelMap, grid: Grid, values_of: Callable[[Segment], Values]) -> list[Region]:
    """Return a region for each segment that is not empty, with its measures in the order of reports."""
    coarse_grid = grid.with_spacing(max(4, *grid.spacing_zyx_mm))
    coarse, indices = resample_labels(label_map.labels, grid, coarse_grid), nearest_indices(grid, coarse_grid)
    regions = []
    for segment in label_map.segments:
        if (inside := np.isin(coarse, segment.labels)).any():
            values = values_of(segment)
            z, y, x = (int(along[index]) for along, index in zip(indices, _inner_voxel(inside), strict=True))
            ordered = sorted(values, key=measures.report_position)
            regions.append(Region(segment, (z, y, x), {m: float(values[m]) for m in ordered}))
    return regions


def as_voxel_maps(label_maps: Sequence[LabelMap], grid: Grid) -> dict[str, VoxelMap]:
    return {label_map.key: VoxelMap(label_map.labels, grid) for label_map in label_maps}


def _inner_voxel(mask: Mask) -> NDArray[np.intp]:
    return voxel_nearest_centroid(inner if (inner := erode(mask, 2)).any() else mask)
