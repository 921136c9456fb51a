"""Voxels that are surely right lung, left lung, trachea or gut: the starts of a flood."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Floats, Mask
from analyzers.lungs.chest import Chest
from analyzers.lungs.morphology import (
    VOXEL_ML,
    VOXEL_MM,
    Pieces,
    dilate,
    erode,
    largest_piece,
    pieces_of,
)

TRACHEA_AREA_MM2 = (24, 900)
TRACHEA_OFF_CENTRE_MM = 45
SHORTEST_TRACHEA_MM = 16
SMALLEST_LUNG_ML = 50
SMALLEST_PIECE_ML = 5
GAS_BELOW_HU = -900


def find_trachea(chest: Chest) -> Mask:
    """Return the fullest run of small, dark, central cross-sections above the middle of the lungs."""
    sections, sizes = pieces_of(chest.air & (chest.hu < -700), by_slice=True)
    area_mm2 = sizes * VOXEL_MM**2
    small = ((area_mm2 >= TRACHEA_AREA_MM2[0]) & (area_mm2 <= TRACHEA_AREA_MM2[1]))[sections]
    small[..., np.abs(np.arange(small.shape[2]) - chest.midline_x) * VOXEL_MM > TRACHEA_OFF_CENTRE_MM] = False
    small[: _median_slice(largest_piece(chest.air))] = False
    runs, _ = pieces_of(small & (chest.hu < -850))
    best, fullest = np.zeros_like(small), 0
    for label, box in enumerate(ndimage.find_objects(runs), 1):
        length_mm, *widths_mm = ((span.stop - span.start) * VOXEL_MM for span in box)
        size = int((runs[box] == label).sum())
        # The tip of a lung is small and dark too, but it is a cone, not a tube.
        if size > fullest and length_mm >= max(SHORTEST_TRACHEA_MM, 0.7 * min(widths_mm)):
            best, fullest = runs == label, size
    return best


def split_lung_from_gut(chest: Chest) -> tuple[Mask, Mask]:
    """Return the cores of the lungs and of the gas beneath them.

    Thick slices blur the diaphragm, so gut and lung may join at the threshold for air. They part
    at one that is only a little above the lung's own density.
    """
    barrier_hu = min(float(np.median(chest.hu[chest.air])) + 200, -500)
    cores, sizes = pieces_of(erode(chest.air & (chest.hu < barrier_hu)))
    large = np.flatnonzero(sizes * VOXEL_ML > SMALLEST_LUNG_ML)
    is_lung = np.zeros(len(sizes), bool)
    is_lung[_lungs_among(cores, large[np.argsort(-sizes[large])].tolist(), chest)] = True
    lungs = is_lung[cores]

    others = (cores > 0) & ~lungs

    def share(of: Mask) -> NDArray[np.float64]:
        counts = np.bincount(cores[others & of], minlength=len(sizes))
        return counts / np.maximum(sizes, 1)

    over_lung = share(np.logical_or.accumulate(lungs, 0))
    is_gut = (over_lung < 0.1) & (share(chest.hu < GAS_BELOW_HU) > 0.5)
    # A scar or the wall of a bulla can part a piece from its lung. Gullet and larynx are central.
    lateral = np.abs(np.arange(cores.shape[2]) - chest.midline_x) * VOXEL_MM > 15
    is_lung |= (
        (sizes * VOXEL_ML > SMALLEST_PIECE_ML)
        & (over_lung > 0.7)
        & (share(lateral) > 0.7)
        & (share(dilate(lungs, 10)) > 0)
    )
    return is_lung[cores], is_gut[cores]


def _lungs_among(cores: Pieces, largest_first: list[int], chest: Chest) -> list[int]:
    """Keep the cores that have vessels, and lie level with the largest such core."""
    kept: list[int] = []
    boxes = ndimage.find_objects(cores)
    for label in largest_first:
        box = boxes[label - 1]
        if _has_vessels(cores[box] == label, chest.hu[box]) and (
            not kept or _beside(box, boxes[kept[0] - 1])
        ):
            kept.append(label)
    return kept


def _has_vessels(core: Mask, hu: Floats) -> bool:
    """Tell lung from what is uniform inside: gas in the gut or a sinus, and foam in the table."""
    inside = hu[erode(core)]
    return inside.size > 0 and bool(np.percentile(inside, 97) - np.median(inside) > 45)


def _beside(box: tuple[slice, ...], other: tuple[slice, ...]) -> bool:
    return all(
        min(a.stop, b.stop) - max(a.start, b.start) > 0.6 * (a.stop - a.start)
        for a, b in zip(box[:2], other[:2], strict=True)
    )


def deep_lung(chest: Chest, cores: Mask, trachea: Mask) -> Mask:
    """Return lung that is wider than any airway."""
    aerated = ndimage.uniform_filter((chest.air & ~trachea).astype(np.float32), round(22 / VOXEL_MM))
    deep: Mask = cores & (aerated > 0.9) & ~dilate(trachea, 5)
    return deep


def split_sides(deep: Mask, midline_x: float) -> tuple[Mask, Mask]:
    """Return seeds of the right and the left lung. After a pneumonectomy one of them is empty."""
    on_left = np.arange(deep.shape[2]) > midline_x
    pieces, sizes = pieces_of(deep)
    left_share = np.bincount(pieces[deep & on_left], minlength=len(sizes)) / np.maximum(sizes, 1)
    large = sizes > 0.05 * sizes.max()
    right, left = (large & (left_share < 0.3))[pieces], (large & (left_share > 0.7))[pieces]
    # What straddles the midline is two lungs that touch. The flood finds the junction between them.
    lateral = np.abs(np.arange(deep.shape[2]) - midline_x) * VOXEL_MM > 35
    touching = large[pieces] & lateral & ~(right | left)
    return right | touching & ~on_left, left | touching & on_left


def _median_slice(mask: Mask) -> int:
    below = np.cumsum(mask.sum((1, 2)))
    return int(np.searchsorted(below, below[-1] / 2))
