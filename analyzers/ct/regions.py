"""The regions of the lungs, and sums over each of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import density, measures, segments
from analyzers.ct.phases import Phase
from analyzers.geometry import Grid, Labels, Mask, most_central
from analyzers.lungs import parts
from analyzers.lungs.morphology import erode
from analyzers.resampling import nearest_indices, resample_labels
from analyzers.results import LabelMap, Measure, Region, Segment, VoxelMap

MOST_LABELS = 7
_CHUNK = 1 << 18  # bincount widens its input, so it is fed pieces that stay in cache

Values = Mapping[Measure, float]


@dataclass(frozen=True)
class Division:
    """One way to divide the lungs, on the inspiratory grid."""

    label_map: LabelMap
    parts_by_side: parts.PartsBySide


def divisions_of(inspiration: Phase, lobes: Labels | None) -> list[Division]:
    thirds = parts.divide_into_thirds(inspiration.sides)
    found = [Division(LabelMap("lungs", "Lungs", thirds, segments.LUNGS + segments.THIRDS), parts.THIRDS)]
    if lobes is not None:
        found.append(Division(LabelMap("lobes", "Lobes", lobes, segments.LOBES), parts.LOBES))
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
    return Tally.of(
        phase.lung_voxels(labels), density.bins_of(phase.lung_voxels(phase.volume.hu)), len(density.HU)
    )


def measure_regions(label_map: LabelMap, grid: Grid, values_of: Callable[[Segment], Values]) -> list[Region]:
    """Return a region for each segment that is not empty, with its measures in the order of reports."""
    coarse_grid = grid.with_spacing(max(4, *grid.spacing_zyx_mm))
    coarse, indices = resample_labels(label_map.labels, grid, coarse_grid), nearest_indices(grid, coarse_grid)
    regions = []
    for segment in label_map.segments:
        if (inside := np.isin(coarse, segment.labels)).any():
            values = values_of(segment)
            z, y, x = (int(along[index]) for along, index in zip(indices, _inner_voxel(inside), strict=True))
            ordered = sorted(values, key=measures.place_in_reports)
            regions.append(Region(segment, (z, y, x), {m: float(values[m]) for m in ordered}))
    return regions


def as_voxel_maps(label_maps: Sequence[LabelMap], grid: Grid) -> dict[str, VoxelMap]:
    return {label_map.key: VoxelMap(label_map.labels, grid) for label_map in label_maps}


def _inner_voxel(mask: Mask) -> NDArray[np.intp]:
    return most_central(inner if (inner := erode(mask, 2)).any() else mask)
