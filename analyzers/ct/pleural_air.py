"""Distinguishes pleural air from subpleural emphysema and bullae, which can be just as dark.

Emphysema keeps its vessels and some tissue, and fades into the lung around it. A bulla bulges into the
lung. Pleural air has no vessels, lines the chest wall, and ends abruptly at the visceral pleura.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box
from analyzers.lungs.air_components import GAS_BELOW_HU
from analyzers.lungs.coarse import VOXEL_ML, VOXEL_MM, CoarseChest
from analyzers.lungs.components import Components
from analyzers.lungs.segmentation import Lungs
from analyzers.masks import (
    count,
    dilate,
    erode,
    is_empty,
    median_in,
    opened,
    plane_percentile,
    values_in,
    window_sums,
)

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
    dark_below_hu = -960 if is_empty(lumen) else min(max(median_in(hu, lumen) + 25, -960), -935)
    dark, pleura = opened(mask & (hu < dark_below_hu)), mask & ~erode(mask, 2)
    air = torch.zeros_like(mask)
    regions = Components(dark)
    for number in regions.largest_first(regions.sizes * VOXEL_ML > MIN_PART_ML):
        box = lungs.chest.grid.widen(regions.box(number), 10)
        component = regions.mask(number)[box]
        if count(dilate(component) & pleura[box]) * VOXEL_ML > 0.2 * MIN_PART_ML:
            air[box] |= _pleural_air_in(component, hu[box], mask[box])
    air = dilate(air) & mask | dilate(air, 2) & pleura  # the blurred rim
    if (air_ml := count(air) * VOXEL_ML + _unsegmented_gas_ml(whole, lungs)) < MIN_PLEURAL_AIR_ML:
        return lungs
    return replace(lungs, sides=lungs.sides * ~air, pleural_air_ml=air_ml)


def _unsegmented_gas_ml(whole: CoarseChest, lungs: Lungs) -> float:
    """Return the gas around a lung that has collapsed so far that segmentation left both out."""
    start = whole.grid.to_index_zyx(lungs.chest.grid.origin_lps_mm).round().astype(int)
    box = Box(*(slice(first, first + size) for first, size in zip(start, lungs.sides.shape, strict=True)))
    gas = whole.air & (whole.hu < GAS_BELOW_HU)
    gas[box] &= ~(lungs.mask | lungs.airways)
    # The gut lies lower, the oesophagus in the midline, and air between an arm and the chest further out.
    upper = slice(start[0] + plane_percentile(lungs.mask, 0, 60), start[0] + lungs.box.z.stop - 1)
    inner = (whole.off_centre_mm > 25) & (whole.off_centre_mm < 90)
    if count(opened(gas[upper]) & inner) * VOXEL_ML < MIN_PLEURAL_AIR_ML:
        return 0.0
    spaces, upper_chest = Components(opened(gas)), torch.zeros_like(gas)
    upper_chest[upper] = inner
    return (
        int((spaces.sizes * (spaces.voxels_in(upper_chest) * VOXEL_ML > MIN_PLEURAL_AIR_ML)).sum()) * VOXEL_ML
    )


def _pleural_air_in(dark: Tensor, hu: Tensor, mask: Tensor) -> Tensor:
    """Return the pleural air in a dark region. It may touch emphysema, so test each vessel-free part."""
    vessels_per_ml = _vessel_voxels_per_ml(dark, hu, mask)
    parts = Components(dark & (vessels_per_ml < FEW_VESSELS_PER_ML))
    candidates = [parts.mask(number) for number in parts.largest_first(parts.sizes * VOXEL_ML > MIN_PART_ML)]
    # No emphysema is this dark throughout, so the specks in such a space are adhesions or scars.
    if median_in(hu, erode(dark)) < PUREST_AIR_HU:
        candidates.append(dark)
    air, deep = torch.zeros_like(dark), erode(mask, 3)
    for part in candidates:
        surface, inside = dilate(part) & ~part, erode(part)
        wall_contact = count(surface & ~deep) / max(count(surface), 1)
        if is_empty(inside) or wall_contact < MIN_WALL_CONTACT or _bulges(part, surface & deep):
            continue
        # The outermost lung shows few vessels too, least of all on thick slices, so a further sign is needed.
        is_part_of_emphysema = 2 * count(part) < count(dark)
        median_hu = median_in(hu, inside)
        is_certain = median_hu < PUREST_AIR_HU or _ends_abruptly(part, hu, deep & ~dark)
        is_likely = float(values_in(vessels_per_ml, part).mean()) < NO_VESSELS_PER_ML or (
            not is_part_of_emphysema and (median_hu < PURE_AIR_HU or wall_contact > LARGE_WALL_CONTACT)
        )
        if is_certain or (is_likely and wall_contact > HALF_WALL_CONTACT):
            air |= part
    return air


def _vessel_voxels_per_ml(dark: Tensor, hu: Tensor, mask: Tensor) -> Tensor:
    """A vessel voxel is brighter than the dark voxels on both sides of it, along at least two axes."""
    rises_hu = [
        (hu - torch.maximum(hu.roll(2, axis), hu.roll(-2, axis))) * (dark.roll(2, axis) & dark.roll(-2, axis))
        for axis in range(3)
    ]
    both_dark = dark & dark.roll(2, 2)
    noise_hu = _local_mean((hu - hu.roll(2, 2)).abs() * both_dark, both_dark)
    min_rise_hu = (VESSEL_OVER_NOISE * noise_hu).clamp(min=FAINTEST_VESSEL_HU)
    z, y, x = (rise_hu > min_rise_hu for rise_hu in rises_hu)
    vessels = mask & (z & y | z & x | y & x)
    return _local_mean(vessels, erode(dark)) / VOXEL_ML


def _local_mean(values: Tensor, counted: Tensor) -> Tensor:
    return window_sums(values, _WINDOW_VOXELS) / window_sums(counted, _WINDOW_VOXELS).float().clamp(min=1 / 3)


def _ends_abruptly(part: Tensor, hu: Tensor, lung: Tensor) -> bool:
    """Whether lung 4 mm away is already as dense as lung 8 mm away."""
    near, far = (dilate(part, voxels) & ~dilate(part, voxels - 1) & lung for voxels in (2, 4))
    if is_empty(near) or is_empty(far):
        return False
    inside_hu, near_hu, far_hu = (median_in(hu, each) for each in (part, near, far))
    return bool(near_hu - inside_hu >= ABRUPT_FRACTION * (far_hu - inside_hu))


def _bulges(part: Tensor, lung_side: Tensor) -> bool:
    """Whether a space is compact, with a dome towards the lung. Pleural air is flat or concave there."""
    voxels, face = (each.nonzero().cpu().numpy() for each in (part, lung_side))
    ellipsoid = 4 / 3 * np.pi * np.sqrt(np.linalg.det(5 * np.cov(voxels.T)))  # with the same covariance
    if len(voxels) < 0.6 * ellipsoid or len(face) < 10:
        return False
    face_mm = (face - face.mean(0)) * VOXEL_MM
    normal = np.linalg.eigh(np.cov(face_mm.T)).eigenvectors[:, 0]
    heights_mm = face_mm @ normal * np.sign(normal @ (face.mean(0) - voxels.mean(0)))
    slope_per_mm, _ = np.polyfit(np.square(face_mm).sum(1) - heights_mm**2, heights_mm, 1)
    return bool(-2 * slope_per_mm > 1 / MAX_BULLA_RADIUS_MM)
