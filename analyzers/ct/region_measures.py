"""The regions of the lungs, and the volume and density measures of each, computed from its histogram."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from analyzers import thresholds
from analyzers.ct import measures, segments
from analyzers.ct.phases import Phase
from analyzers.geometry import Floats, Grid, Hounsfield, Labels, Mask, voxel_nearest_centroid
from analyzers.lungs import parts
from analyzers.lungs.coarse import erode
from analyzers.resampling import nearest_indices, resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap

HU = np.arange(-2048, 3072)  # a bin for every value
_AIR_FRACTION = ((thresholds.TISSUE_HU - HU) / (thresholds.TISSUE_HU - thresholds.AIR_HU)).clip(0, 1)
LABEL_COUNT = 7  # the background and six thirds, or five lobes and a merged pair
_CHUNK = 1 << 18  # bincount copies its input as 64-bit integers, so give it chunks that fit the CPU cache

Counts = NDArray[np.float64]
Values = Mapping[Measure, float]


def bins_of(hu: Hounsfield) -> Hounsfield:
    return np.asarray(hu.clip(int(HU[0]), int(HU[-1])) - int(HU[0]))


def mean_hu(counts: Counts) -> float:
    return float(counts @ HU / counts.sum())


def _percent_at_or_below(counts: Counts, threshold_hu: int) -> float:
    return float(100 * counts[threshold_hu >= HU].sum() / counts.sum())


def inspiratory_measures(
    counts: Counts, voxel_ml: float, emphysema_hu: int = thresholds.EMPHYSEMA_HU
) -> Values:
    total, (lowest, highest) = counts.sum(), thresholds.HIGH_ATTENUATION_HU
    laa_hu = (emphysema_hu, thresholds.EMPHYSEMA_HU, thresholds.MILD_EMPHYSEMA_HU)
    return {
        measures.INSPIRATORY_VOLUME: total * voxel_ml / 1000,
        **{measures.low_attenuation(hu): _percent_at_or_below(counts, hu) for hu in laa_hu},
        measures.PERC15: HU[np.searchsorted(counts.cumsum(), 0.15 * total)],
        measures.MEAN_DENSITY: mean_hu(counts),
        measures.HAA: 100 * counts[(lowest <= HU) & (highest >= HU)].sum() / total,
        measures.TLC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }


def expiratory_measures(counts: Counts, voxel_ml: float) -> Values:
    if not (total := counts.sum()):  # the region empties completely
        return {measures.EXPIRATORY_VOLUME: 0, measures.FRC: 0}
    return {
        measures.EXPIRATORY_VOLUME: total * voxel_ml / 1000,
        measures.LAA856: _percent_at_or_below(counts, thresholds.TRAPPING_HU),
        measures.FRC: counts @ _AIR_FRACTION * voxel_ml / 1000,
    }


@dataclass(frozen=True)
class LungDivision:
    """The lungs divided into thirds or into lobes, on the inspiratory grid."""

    label_map: LabelMap
    parts_by_side: parts.PartsBySide


def divide_lungs(inspiration: Phase, lobes: LungDivision | None) -> list[LungDivision]:
    thirds = parts.divide_into_thirds(inspiration.sides)
    label_map = LabelMap("lungs", "Lungs", thirds, segments.LUNGS + segments.THIRDS)
    return [LungDivision(label_map, parts.THIRDS), *([lobes] if lobes else [])]


class RegionCounts:
    """A histogram for each region label. Index it by a segment to get the sum over that segment's labels."""

    def __init__(
        self, labels: Labels, bins: NDArray[np.integer], bin_count: int, weights: Floats | None = None
    ) -> None:
        table = np.zeros(LABEL_COUNT * bin_count)
        for start in range(0, len(labels), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            cells = labels[chunk].astype(np.intp) * bin_count + bins[chunk]
            table += np.bincount(cells, None if weights is None else weights[chunk], table.size)
        self._table = table.reshape(LABEL_COUNT, bin_count)

    def __getitem__(self, segment: Segment) -> Counts:
        return np.asarray(self._table[list(segment.labels)].sum(0))


def hu_counts(phase: Phase, labels: Labels) -> RegionCounts:
    return RegionCounts(phase.lung_voxels(labels), bins_of(phase.lung_voxels(phase.volume.hu)), len(HU))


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


def with_lobar_differences(regions: Sequence[Region], emphysema_hu: int) -> list[Region]:
    """Compare each lobe's low-attenuation area with that of the lobe across the oblique fissure.

    A lower lobe is compared with the upper lobe without the middle one (doi:10.2147/COPD.S133348).
    """
    laa, difference = measures.low_attenuation(emphysema_hu), measures.lobar_difference(emphysema_hu)
    lobes = [region for region in regions if segments.is_lobe(region.segment)]  # from the top down

    def with_difference(lobe: Region) -> Region:
        in_lung = [each for each in lobes if each.segment.laterality == lobe.segment.laterality]
        if (neighbour := in_lung[0 if lobe is in_lung[-1] else -1]) is lobe:
            return lobe
        return replace(lobe, values={**lobe.values, difference: lobe.values[laa] - neighbour.values[laa]})

    return [with_difference(region) if region in lobes else region for region in regions]


def as_voxel_maps(label_maps: Sequence[LabelMap], grid: Grid) -> dict[str, VoxelMap]:
    return {label_map.key: VoxelMap(label_map.labels, grid) for label_map in label_maps}


def _inner_voxel(mask: Mask) -> NDArray[np.intp]:
    return voxel_nearest_centroid(inner if (inner := erode(mask, 2)).any() else mask)
