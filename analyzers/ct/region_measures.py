"""The regions of the lungs, and the volume and density measures of each, computed from its histogram."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers import thresholds
from analyzers.ct import measures, segments
from analyzers.ct.phases import Phase
from analyzers.geometry import Grid
from analyzers.lungs import parts
from analyzers.masks import (
    erode,
    has_label,
    is_empty,
)
from analyzers.resampling import nearest_indices, resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap

HU = np.arange(-2048, 3072)  # a bin for every value
_AIR_FRACTION = ((thresholds.TISSUE_HU - HU) / (thresholds.TISSUE_HU - thresholds.AIR_HU)).clip(0, 1)
LABEL_COUNT = 7  # the background and six thirds, or five lobes and a merged pair
_CHUNK = 1 << 20  # voxels; their copies in wider types then fit the CPU cache

Counts = NDArray[np.float64]
Values = Mapping[Measure, float]


def bins_of(hu: Tensor) -> Tensor:
    return hu.clamp(int(HU[0]), int(HU[-1])).sub_(int(HU[0]))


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
    labels: Tensor  # those of `label_map`, on the device


def divide_lungs(inspiration: Phase, lobes: LungDivision | None) -> list[LungDivision]:
    thirds = parts.thirds_of(inspiration.lungs)
    label_map = LabelMap("lungs", "Lungs", thirds.cpu().numpy(), segments.LUNGS + segments.THIRDS)
    return [LungDivision(label_map, parts.THIRDS, thirds), *([lobes] if lobes else [])]


def joint_counts(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], weights: Tensor | None = None
) -> Counts:
    """Count the voxels, or add up their weights, for each pair of a row and a column index."""
    table = torch.zeros(shape[0] * shape[1], dtype=torch.float64, device=rows.device)
    for start in range(0, len(rows), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        cells = columns[chunk].to(torch.int32, copy=True).add_(rows[chunk], alpha=shape[1])
        table += cells.bincount(None if weights is None else weights[chunk].double(), len(table))
    return table.view(shape).cpu().numpy()


class RegionCounts:
    """A histogram for each region label. Index it by a segment to get the sum over that segment's labels."""

    def __init__(self, labels: Tensor, bins: Tensor, bin_count: int, weights: Tensor | None = None) -> None:
        self._table = joint_counts(labels, bins, (LABEL_COUNT, bin_count), weights)

    def __getitem__(self, segment: Segment) -> Counts:
        return np.asarray(self._table[list(segment.labels)].sum(0))


def hu_counts(phase: Phase, voxel_labels: Tensor) -> RegionCounts:
    """Return the density histograms, given one label for each lung voxel."""
    return RegionCounts(voxel_labels, bins_of(phase.lung_hu), len(HU))


def measure_regions(
    division: LungDivision, grid: Grid, values_of: Callable[[Segment], Values]
) -> list[Region]:
    """Return a region for each segment that is not empty, with its measures in the order of reports."""
    coarse_grid = grid.with_spacing(max(4, *grid.spacing_zyx_mm))
    coarse, indices = resample_labels(division.labels, grid, coarse_grid), nearest_indices(grid, coarse_grid)
    regions = []
    for segment in division.label_map.segments:
        if not is_empty(inside := has_label(coarse, segment.labels)):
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


def _inner_voxel(mask: Tensor) -> list[int]:
    """Return the voxel nearest to the centroid, away from the surface if possible."""
    voxels = (mask if is_empty(inner := erode(mask, 2)) else inner).nonzero().double()
    return voxels[(voxels - voxels.mean(0)).square().sum(1).argmin(keepdim=True)][0].long().tolist()
