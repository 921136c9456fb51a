"""Checks from the anatomy that a CT volume is oriented and scaled as its header says.

Disease can mislead any one cue, so a scan is declined only when cues agree, or when no patient could have
its size. Vectors are in the order z, y, x. docs/ct.md gives the method and its limits.
"""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Box, Floats, Grid, Mask
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.morphology import VOXEL_MM, dilate, erode, filled_by_slice, pieces_of
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs

Vector = NDArray[np.float64]

STRIDE = 2  # shapes are judged on every second voxel of the chest
SPARSE_MM = STRIDE * VOXEL_MM
SPARSE_ML = SPARSE_MM**3 / 1000
LEAST_LUNG_ML, LEAST_AIRWAY_ML, LEAST_BONE_ML = 250, 4, 20
BONE_FROM_HU, LUMEN_BELOW_HU = 200, -800
LARGEST_CUT_SHARE = 0.25  # of the lungs' largest cross-section
TWO_LUNGS_KURTOSIS = 1.85  # two lungs side by side give about 1.55, and one lung about 2.1

# Where each cue points in a correctly oriented chest.
TAPER, FULLNESS, AIRWAY, SKELETON = (0.92, -0.39, 0), (0, 1, 0), (0.98, -0.2, 0), (0.6, 0.8, 0)
CLEAR_PREFERENCE = 0.4  # a difference between two cosines

SCANNER_MATRICES = (512, 768, 1024)
SMALLEST_SCAN_MM = 60
LARGEST_DEPTH_MM, LARGEST_WIDTH_MM = 290, 365
THICKEST_FOR_RIBS_MM = 10.5  # slices further apart alias the ribs
ADVICE = "Check how the file was converted."


@dataclass(frozen=True)
class _Thorax:
    """A sparse copy of the chest, with lungs that were found without assuming an orientation."""

    hu: Floats
    tissue: Mask
    air: Mask
    lungs: Mask

    def standardized(self, mask: Mask) -> Vector:
        """Return the (n, 3) positions of a mask from the lungs' centre, in their standard deviations."""
        voxels = np.argwhere(self.lungs)
        return np.asarray((np.argwhere(mask) - voxels.mean(0)) / voxels.std(0))


def why_misread(chest: Chest, lungs: Lungs | None, grid: Grid) -> str | None:
    """Return why the header contradicts the anatomy, or None if it does not or the scan cannot show it."""
    voxel = " × ".join(f"{mm:.3g}" for mm in grid.spacing_zyx_mm[::-1])
    if max(grid.extent_zyx_mm) < SMALLEST_SCAN_MM:
        error: str | None = f"makes the whole scan only {max(grid.extent_zyx_mm):.2g} mm across"
    elif (thorax := _whole_thorax(chest)) is None:
        return None
    elif turn := _orientation_error(thorax):
        return f"the anatomy is {turn} for the orientation in the header. {ADVICE}"
    else:
        error = _scale_error(chest, thorax, grid)
    return error and f"the voxel size in the header, {voxel} mm, {error}. {ADVICE}"


def mirror_warning(chest: Chest, lungs: Lungs | None) -> str | None:
    return None


def _whole_thorax(chest: Chest) -> _Thorax | None:
    """Return None unless the scan shows lungs that are nearly whole."""
    hu = chest.hu[::STRIDE, ::STRIDE, ::STRIDE].copy()
    tissue = chest.body[::STRIDE, ::STRIDE, ::STRIDE] & (hu > AIR_BELOW_HU)
    enclosed = [filled_by_slice(tissue.swapaxes(0, axis)).swapaxes(0, axis) for axis in range(3)]
    air = np.any(enclosed, 0) & ~tissue
    cores, sizes = pieces_of(erode(air, 2))
    for label in np.flatnonzero(sizes > 0.1 * sizes.max()):
        median_hu, bright_hu = np.percentile(hu[cores == label], (50, 95))
        sizes[label] *= bright_hu - median_hu > 40  # gas in the gut has no vessels
    lungs = dilate((sizes > 0.1 * sizes.max())[cores], 4) & air
    if np.count_nonzero(lungs) * SPARSE_ML < LEAST_LUNG_ML:
        return None
    for others in ((1, 2), (0, 2), (0, 1)):
        areas = lungs.sum(others)
        if max(areas[0], areas[-1]) > LARGEST_CUT_SHARE * areas.max():
            return None
    return _Thorax(hu, tissue, air, lungs)


def _orientation_error(thorax: _Thorax) -> str | None:
    """Say how the anatomy is turned, if two cues clearly prefer another orientation and none the header's."""
    points = thorax.standardized(thorax.lungs)
    moments = points.T @ points**2 / len(points)  # [a, b] is the mean of a × b²
    skew, kurtosis = np.diag(moments), np.mean((points**2) ** 2, 0)
    airway, skeleton = _airway_direction(thorax), _skeleton_direction(thorax)
    agreement = {}
    for up, back, across in permutations(range(3)):
        if across != 2 and kurtosis[across] > min(TWO_LUNGS_KURTOSIS, kurtosis[2]):
            continue
        cues = {
            TAPER: skew - moments.sum(1),  # lungs narrow towards the apex
            FULLNESS: np.where(np.arange(3) == up, 0, moments[:, up] - skew),  # and are tallest at the back
            AIRWAY: airway,
            SKELETON: skeleton,
        }
        for up_sign, back_sign in product((1, -1), repeat=2):
            agreement[up, up_sign, back, back_sign] = np.array(
                [
                    _cosine(cue[[up, back, across]] * (up_sign, back_sign, 1), expected)
                    for expected, cue in cues.items()
                ]
            )
    best = max(agreement, key=lambda orientation: agreement[orientation].sum())
    gain = agreement[best] - agreement[0, 1, 1, 1]
    if np.count_nonzero(gain > CLEAR_PREFERENCE) < 2 or gain.min() < -CLEAR_PREFERENCE:
        return None
    up, up_sign, back, _ = best
    if up != 0:
        return "coronal or sagittal, not axial,"
    return "upside down" if up_sign < 0 else "back to front" if back == 1 else "on its side"


def _airway_direction(thorax: _Thorax) -> Vector:
    """Return where the largest narrow air space that opens into the lungs lies: the trachea."""
    spaces, sizes = pieces_of(thorax.air)
    connected = (np.bincount(spaces[thorax.lungs], minlength=len(sizes)) > 0)[spaces]
    narrow, sizes = pieces_of(connected & (thorax.hu < LUMEN_BELOW_HU) & ~dilate(thorax.lungs, 2))
    if sizes.max() * SPARSE_ML < LEAST_AIRWAY_ML:
        return np.zeros(3)
    return np.asarray(thorax.standardized(narrow == sizes.argmax()).mean(0))


def _skeleton_direction(thorax: _Thorax) -> Vector:
    """Return which end of each axis has more bone: the spine's at the back, and the shoulders' at the top."""
    bone = thorax.standardized(thorax.tissue & (thorax.hu > BONE_FROM_HU))
    direction = np.zeros(3)
    for axis in range(3):
        # The middle is left out, because contrast in the heart is as bright as bone.
        at_an_end = (np.abs(bone[:, axis]) > 1) & (np.abs(bone[:, axis]) < 3)
        ends = np.sign(bone[at_an_end & (np.abs(np.delete(bone, axis, 1)) < 1.5).all(1), axis])
        direction[axis] = ends.mean() if len(ends) * SPARSE_ML > LEAST_BONE_ML else 0
    return direction


def _cosine(vector: Vector, unit: tuple[float, float, float]) -> float:
    """A short vector has no reliable direction, so it counts for less."""
    return float(vector @ unit / max(float(np.linalg.norm(vector)), 0.2))


def _scale_error(chest: Chest, thorax: _Thorax, grid: Grid) -> str | None:
    low, high = np.percentile(np.argwhere(thorax.lungs), (0.5, 99.5), axis=0)
    height_mm, depth_mm, width_mm = (high - low) * SPARSE_MM
    # The mean diameter of the chest. With only one lung, its depth stands in for the width.
    diameter_mm = np.sqrt(depth_mm * max(width_mm, 1.3 * depth_mm))
    slenderness = height_mm / diameter_mm
    is_wrong = depth_mm > LARGEST_DEPTH_MM or width_mm > LARGEST_WIDTH_MM or not 0.45 < slenderness < 2
    if not 0.8 < slenderness < 1.35 and grid.spacing_zyx_mm[0] < THICKEST_FOR_RIBS_MM:
        # Disease changes the height of the lungs, but not the spacing of the ribs.
        rib_share = _rib_spacing_mm(chest, low * STRIDE, high * STRIDE) / diameter_mm
        is_wrong |= rib_share < 0.078 if slenderness < 1 else rib_share > 0.17
    signs = _default_header_signs(grid)
    if signs:
        is_wrong |= not (155 < diameter_mm < 280 and 0.7 < slenderness < 1.5)
    if is_wrong:
        size = f"{width_mm:.0f} mm wide, {depth_mm:.0f} mm deep and {height_mm:.0f} mm high"
        return f"makes the lungs {size}, which is not plausible"
    return "and its origin of zero are a converter's defaults, not a scanner's values" if signs == 2 else None


def _rib_spacing_mm(chest: Chest, low: Vector, high: Vector) -> float:
    """Return the main period along z of the bone beside the spine, given the corners of the lungs."""
    z, y, x = (low + (high - low) * np.array([(0, 0.65, 0.25), (1, 1.15, 0.75)])).astype(int).T
    edges = np.diff(chest.hu[z[0] : z[1], y[0] : y[1] : 2, x[0] : x[1] : 2].clip(50, 300), axis=0)
    power = np.square(np.abs(np.fft.rfft(edges, 512, axis=0))).sum((1, 2))
    return float(512 * VOXEL_MM / max(int(power.argmax()), 1))


def _default_header_signs(grid: Grid) -> int:
    """Count the signs that voxels of 1 mm are a default. A scan that was resampled to 1 mm has neither."""
    if not np.allclose(grid.spacing_zyx_mm, 1, rtol=0, atol=1e-6):
        return 0
    origin, (_, rows, columns) = grid.to_index_zyx((0, 0, 0)), grid.shape_zyx
    starts_at_zero = np.all(np.isclose(origin, 0) | np.isclose(origin + 1, grid.shape_zyx))
    return int(starts_at_zero) + int(rows == columns and rows in SCANNER_MATRICES)
