"""Signs in the pixels that a scan is unfit, where tags are silent or wrong."""

import numpy as np
from scipy import ndimage

from analyzers.geometry import Box
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.morphology import (
    VOXEL_FACE_CM2,
    VOXEL_ML,
    VOXEL_MM,
    dilate,
    flanked,
    opened,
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
