"""Voxels that are surely right lung, left lung or trachea: the starts of a flood."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Box, Mask
from analyzers.lungs.chest import Chest
from analyzers.lungs.morphology import VOXEL_ML, VOXEL_MM, dilate, pieces_of

TRACHEA_AREA_MM2 = (24, 900)
TRACHEA_OFF_CENTRE_MM = 45
LEAST_SIDE_ML = 5
SHORTEST_TRACHEA_MM = 16
# Above the apex. A held breath closes the glottis, and parts the throat from the trachea.
BELOW_LARYNX_MM = 24


def find_trachea(chest: Chest, lung_cores: Mask) -> Mask:
    """Return the fullest run of small, dark, central cross-sections above the middle of the lungs."""
    sections, sizes = pieces_of(chest.air & (chest.hu < -700), by_slice=True)
    area_mm2 = sizes * VOXEL_MM**2
    small = ((area_mm2 >= TRACHEA_AREA_MM2[0]) & (area_mm2 <= TRACHEA_AREA_MM2[1]))[sections]
    small[..., chest.off_centre_mm > TRACHEA_OFF_CENTRE_MM] = False
    small[: _median_slice(lung_cores)] = False
    small[Box.around(lung_cores).z.stop + round(BELOW_LARYNX_MM / VOXEL_MM) :] = False
    runs, _ = pieces_of(small & (chest.hu < -850))
    best, fullest = np.zeros_like(small), 0
    for label, box in enumerate(ndimage.find_objects(runs), 1):
        length_mm, *widths_mm = ((span.stop - span.start) * VOXEL_MM for span in box)
        size = int((runs[box] == label).sum())
        # The tip of a lung is small and dark too, but it is a cone, not a tube.
        if size > fullest and length_mm >= max(SHORTEST_TRACHEA_MM, 0.7 * min(widths_mm)):
            best, fullest = runs == label, size
    return best


def deep_lung(chest: Chest, cores: Mask, trachea: Mask) -> Mask:
    """Return lung that is wider than any airway."""
    aerated = ndimage.uniform_filter((chest.air & ~trachea).astype(np.float32), round(22 / VOXEL_MM))
    deep: Mask = cores & (aerated > 0.9) & ~dilate(trachea, 5)
    return deep


def split_sides(deep: Mask, chest: Chest) -> tuple[Mask, Mask]:
    """Return seeds of the right and the left lung. After a pneumonectomy one of them is empty."""
    on_left = np.broadcast_to(np.arange(deep.shape[2]) > chest.midline_x, deep.shape)
    pieces, sizes = pieces_of(deep)
    large = sizes > 0.05 * sizes.max()

    def voxels_in(mask: Mask) -> NDArray[np.int64]:
        return np.bincount(pieces[deep & mask], minlength=len(sizes))

    # Two lungs that touch make one piece, with a part on each side of the spine. A lone lung that has
    # crossed the midline lies in front of the heart. The flood finds the junction between two.
    lateral = np.broadcast_to(chest.off_centre_mm > 35, deep.shape)
    behind = lateral & (np.arange(deep.shape[1]) > np.median(np.nonzero(deep)[1]))[:, None]
    is_both = np.minimum(voxels_in(behind & on_left), voxels_in(behind & ~on_left)) * VOXEL_ML > LEAST_SIDE_ML
    is_left = 2 * voxels_in(on_left) > sizes
    touching = is_both[pieces] & lateral
    right, left = ((large & ~is_both & side)[pieces] for side in (~is_left, is_left))
    return right | touching & ~on_left, left | touching & on_left


def _median_slice(mask: Mask) -> int:
    below = np.cumsum(mask.sum((1, 2)))
    return int(np.searchsorted(below, below[-1] / 2))
