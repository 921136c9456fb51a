"""Distinguishes pleural air from subpleural emphysema and bullae, which can be just as dark.

Emphysema keeps its vessels and some tissue, and fades into the lung around it. A bulla bulges into the
lung. Pleural air has no vessels, lines the chest wall, and ends abruptly at the visceral pleura.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from analyzers.geometry import Box, Floats, Mask
from analyzers.lungs.coarse import VOXEL_ML, VOXEL_MM, CoarseChest, dilate, erode, label_components, opened
from analyzers.lungs.segmentation import GAS_BELOW_HU, Lungs

MIN_PLEURAL_AIR_ML, MIN_PART_ML = 70, 25
PURE_AIR_HU, PUREST_AIR_HU = -995, -997
FAINTEST_VESSEL_HU, VESSEL_OVER_NOISE = 12, 2.5
FEW_VESSELS_PER_ML, NO_VESSELS_PER_ML = 1.0, 0.1  # vessel voxels in each millilitre
# The fraction of a space's surface that lies on the chest wall: half for a sheet, less on thick slices.
MIN_WALL_CONTACT, HALF_WALL_CONTACT, LARGE_WALL_CONTACT = 0.42, 0.5, 0.63
ABRUPT_FRACTION = 0.95
MAX_BULLA_RADIUS_MM = 120
_WINDOW_VOXELS = 15


def without_pleural_air(whole: CoarseChest, lungs: Lungs, offset_hu: int) -> Lungs:
    """Return the lungs with any pleural air taken out of the mask, and its volume recorded."""
    hu, mask = lungs.chest.hu + offset_hu, lungs.mask
    # Scatter raises air inside a large patient, and the trachea shows by how much.
    lumen = erode(lungs.trachea, 2)
    dark_below_hu = float(np.clip(np.median(hu[lumen]) + 25, -960, -935)) if lumen.any() else -960
    dark, pleura = opened(mask & (hu < dark_below_hu)), mask & ~erode(mask, 2)
    air = np.zeros_like(mask)
    for box, component in _large_components(dark, lungs):
        if np.count_nonzero(dilate(component) & pleura[box]) * VOXEL_ML > 0.2 * MIN_PART_ML:
            air[box] |= _pleural_air_in(component, hu[box], mask[box])
    air = dilate(air) & mask | dilate(air, 2) & pleura  # the blurred rim
    if (air_ml := np.count_nonzero(air) * VOXEL_ML + _unsegmented_gas_ml(whole, lungs)) < MIN_PLEURAL_AIR_ML:
        return lungs
    return replace(lungs, sides=lungs.sides * ~air, pleural_air_ml=air_ml)


def _unsegmented_gas_ml(whole: CoarseChest, lungs: Lungs) -> float:
    """Return the gas around a lung that has collapsed so far that segmentation left both out."""
    start = whole.grid.to_index_zyx(lungs.chest.grid.origin_lps_mm).round().astype(int)
    box = Box(*(slice(first, first + count) for first, count in zip(start, lungs.sides.shape, strict=True)))
    gas = whole.air & (whole.hu < GAS_BELOW_HU)
    gas[box] &= ~(lungs.mask | lungs.airways)
    heights = start[0] + np.nonzero(lungs.mask)[0]
    # The gut lies lower, the oesophagus in the midline, and air between an arm and the chest further out.
    upper = slice(int(np.percentile(heights, 60)), heights.max())
    inner = (whole.off_centre_mm > 25) & (whole.off_centre_mm < 90)
    if np.count_nonzero(opened(gas[upper]) & inner) * VOXEL_ML < MIN_PLEURAL_AIR_ML:
        return 0.0
    components, sizes = label_components(opened(gas))
    in_chest = np.bincount(components[upper][..., inner].ravel())[1:] * VOXEL_ML > MIN_PLEURAL_AIR_ML
    return float(sizes[1 : 1 + len(in_chest)][in_chest].sum() * VOXEL_ML)


def _large_components(mask: Mask, lungs: Lungs) -> list[tuple[Box, Mask]]:
    components, sizes = label_components(mask)
    labels = np.flatnonzero(sizes * VOXEL_ML > MIN_PART_ML)
    boxes = [lungs.chest.grid.widen(Box.around(components == label), 10) for label in labels]
    return [(box, components[box] == label) for box, label in zip(boxes, labels, strict=True)]


def _pleural_air_in(dark: Mask, hu: Floats, mask: Mask) -> Mask:
    """Return the pleural air in a dark region. It may touch emphysema, so test each vessel-free part."""
    vessels_per_ml = _vessel_voxels_per_ml(dark, hu, mask)
    parts, sizes = label_components(dark & (vessels_per_ml < FEW_VESSELS_PER_ML))
    candidates = [parts == label for label in np.flatnonzero(sizes * VOXEL_ML > MIN_PART_ML)]
    # No emphysema is this dark throughout, so the specks in such a space are adhesions or scars.
    if np.median(hu[erode(dark)]) < PUREST_AIR_HU:
        candidates.append(dark)
    air, deep = np.zeros_like(dark), erode(mask, 3)
    for part in candidates:
        surface, inside = dilate(part) & ~part, erode(part)
        wall_contact = np.mean(~deep[surface])
        if not inside.any() or wall_contact < MIN_WALL_CONTACT or _bulges(part, surface & deep):
            continue
        # The outermost lung shows few vessels too, least of all on thick slices, so a further sign is needed.
        is_part_of_emphysema = 2 * np.count_nonzero(part) < np.count_nonzero(dark)
        median_hu = np.median(hu[inside])
        is_certain = median_hu < PUREST_AIR_HU or _ends_abruptly(part, hu, deep & ~dark)
        is_likely = vessels_per_ml[part].mean() < NO_VESSELS_PER_ML or (
            not is_part_of_emphysema and (median_hu < PURE_AIR_HU or wall_contact > LARGE_WALL_CONTACT)
        )
        if is_certain or (is_likely and wall_contact > HALF_WALL_CONTACT):
            air |= part
    return air


def _vessel_voxels_per_ml(dark: Mask, hu: Floats, mask: Mask) -> Floats:
    """A vessel voxel is brighter than the dark voxels on both sides of it, along at least two axes."""
    rises_hu = [
        (hu - np.maximum(np.roll(hu, 2, axis), np.roll(hu, -2, axis)))
        * (np.roll(dark, 2, axis) & np.roll(dark, -2, axis))
        for axis in range(3)
    ]
    both_dark = dark & np.roll(dark, 2, 2)
    noise_hu = _local_mean(np.abs(hu - np.roll(hu, 2, 2)) * both_dark, both_dark)
    min_rise_hu = np.maximum(FAINTEST_VESSEL_HU, VESSEL_OVER_NOISE * noise_hu)
    vessels = mask & (np.sum([rise_hu > min_rise_hu for rise_hu in rises_hu], 0) >= 2)
    return _local_mean(vessels, erode(dark)) / np.float32(VOXEL_ML)


def _local_mean(values: Floats | Mask, counted: Mask) -> Floats:
    total, count = (
        ndimage.uniform_filter(each.astype(np.float32), _WINDOW_VOXELS) for each in (values, counted)
    )
    return np.asarray(total / np.maximum(count, 1e-4))


def _ends_abruptly(part: Mask, hu: Floats, lung: Mask) -> bool:
    """Whether lung 4 mm away is already as dense as lung 8 mm away."""
    near, far = (dilate(part, voxels) & ~dilate(part, voxels - 1) & lung for voxels in (2, 4))
    if not (near.any() and far.any()):
        return False
    inside_hu, near_hu, far_hu = (np.median(hu[each]) for each in (part, near, far))
    return bool(near_hu - inside_hu >= ABRUPT_FRACTION * (far_hu - inside_hu))


def _bulges(part: Mask, lung_side: Mask) -> bool:
    """Whether a space is compact, with a dome towards the lung. Pleural air is flat or concave there."""
    voxels, face = np.argwhere(part), np.argwhere(lung_side)
    ellipsoid = 4 / 3 * np.pi * np.sqrt(np.linalg.det(5 * np.cov(voxels.T)))  # with the same covariance
    if len(voxels) < 0.6 * ellipsoid or len(face) < 10:
        return False
    face_mm = (face - face.mean(0)) * VOXEL_MM
    normal = np.linalg.eigh(np.cov(face_mm.T)).eigenvectors[:, 0]
    heights_mm = face_mm @ normal * np.sign(normal @ (face.mean(0) - voxels.mean(0)))
    slope_per_mm, _ = np.polyfit(np.square(face_mm).sum(1) - heights_mm**2, heights_mm, 1)
    return bool(-2 * slope_per_mm > 1 / MAX_BULLA_RADIUS_MM)
