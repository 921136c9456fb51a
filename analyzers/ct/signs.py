"""Signs in the pixels that a scan is unfit, where tags are silent or wrong."""

import numpy as np
from scipy import ndimage

from analyzers.geometry import Box, Mask
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.morphology import (
    VOXEL_FACE_CM2,
    VOXEL_ML,
    VOXEL_MM,
    closed,
    dilate,
    erode,
    flanked,
    opened,
    pieces_of,
)
from analyzers.lungs.segmentation import Lungs

BLOOD_POOL_ML = 8
FIELD_EDGE = "edge of the field of view"


def cut_areas_cm2(lungs: Lungs) -> dict[str, float]:
    """Return the area of lung that lies open at each edge of the scan."""
    chest, mask = lungs.chest, lungs.mask
    # A slice in which lung reaches the edge of the image has lost that lung to the air outside.
    beyond = ~chest.body & (chest.hu < AIR_BELOW_HU)
    faces = {
        "top of the scan range": mask[-1],
        "bottom of the scan range": mask[0],
        FIELD_EDGE: mask & chest.air & dilate(beyond),
    }
    return {edge: np.count_nonzero(face) * VOXEL_FACE_CM2 for edge, face in faces.items()}


def unenclosed_lung_ml(chest: Chest) -> float:
    """Return the volume of lung that the field of view has cut open in every slice, as in a cardiac CT."""
    lung_like = ~chest.body & (chest.hu > -965) & (chest.hu < -600)
    return (
        np.count_nonzero(opened(lung_like & (flanked(chest.body, 1) | flanked(chest.body, 2)), 3)) * VOXEL_ML
    )


def blood_pool_hu(lungs: Lungs) -> float:
    """Return the density of the brightest wide vessel or chamber in front of the spine."""
    chest, rows = lungs.chest, np.any(lungs.mask, 2)
    lowest, highest = np.flatnonzero(rows.any(1))[[0, -1]]
    mediastinum = np.zeros_like(lungs.mask)
    central = chest.off_centre_mm < 60
    for z in range(round(lowest + 0.35 * (highest - lowest)), round(lowest + 0.75 * (highest - lowest))):
        if rows[z].any():
            front, back = np.flatnonzero(rows[z])[[0, -1]]
            first, stop = (round(front + share * (back - front)) for share in (0.12, 0.56))
            mediastinum[z, first:stop] = central
    if not mediastinum.any():
        return 0.0
    box = Box.around(mediastinum)
    hu = ndimage.uniform_filter(chest.hu[box], 3)
    # Calcium, wires and bone are bright too, but none of them here is this wide.
    wide = ndimage.grey_opening(hu, round(12 / VOXEL_MM) | 1)[mediastinum[box]]
    return float(np.sort(wide)[-min(round(BLOOD_POOL_ML / VOXEL_ML), wide.size)])


def pleural_air_ml(lungs: Lungs) -> float:
    """Return the volume of pure air that lines the chest wall as a sheet: a pneumothorax.

    A bulla is as dark, but it is round; emphysema has vessels running through it.
    """
    hu, mask = lungs.chest.hu, lungs.mask
    # Scatter raises air inside a large patient, and the trachea shows by how much.
    lumen = erode(lungs.trachea, 2)
    air_hu = float(np.clip(np.median(hu[lumen]) + 10, -975, -950)) if lumen.any() else -975
    voids, sizes = pieces_of(opened(mask & (hu < air_hu + 20)))
    pleura = mask & ~erode(mask, 2)
    large = (voids == label for label in np.flatnonzero(sizes * VOXEL_ML > 30))
    return (
        sum(np.count_nonzero(void) for void in large if _is_pleural(void, pleura, lungs, air_hu)) * VOXEL_ML
    )


def _is_pleural(void: Mask, pleura: Mask, lungs: Lungs, air_hu: float) -> bool:
    hu, with_rim = lungs.chest.hu, dilate(void)
    return bool(
        np.count_nonzero(with_rim & pleura) > 0.7 * np.count_nonzero(with_rim & ~void)
        and _fullness(void) < 0.8
        and np.median(hu[void]) < air_hu
        and np.mean(hu[closed(void, 4) & lungs.mask & ~pleura] > -900) < 0.05
    )


def _fullness(piece: Mask) -> float:
    """Return a piece's volume over that of the ellipsoid with its spread: 1 for a ball, less for a shell."""
    voxels = np.argwhere(piece)
    return float(len(voxels) / (4 / 3 * np.pi * np.sqrt(np.linalg.det(5 * np.cov(voxels.T)))))
