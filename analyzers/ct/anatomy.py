"""Checks from the anatomy that a CT volume is oriented and scaled as its header says.

Disease can mislead any one cue, so a scan is declined only when cues agree, or when no patient could have
its size. Vectors are in the order z, y, x. docs/ct.md gives the method and its limits.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analyzers.geometry import Box, Floats, Grid, Mask
from analyzers.lungs.chest import AIR_BELOW_HU, Chest
from analyzers.lungs.morphology import VOXEL_MM, dilate, erode, filled_by_slice, pieces_of
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs

Vector = NDArray[np.float64]

STRIDE = 2  # shapes are judged on every second voxel of the chest
SPARSE_MM = STRIDE * VOXEL_MM
SPARSE_ML = SPARSE_MM**3 / 1000
LEAST_LUNG_ML, LEAST_AIRWAY_ML = 250, 4
FEW_BONE_VOXELS = 30  # added to a count, so that a few voxels give no direction
BONE_FROM_HU, LUMEN_BELOW_HU = 200, -800
LARGEST_CUT_SHARE = 0.25  # of the lungs' largest cross-section
TWO_LUNGS_KURTOSIS = 1.85  # two lungs side by side give about 1.55, and one lung about 2.1
CUE_TISSUES = np.array(["lung", "airway", "bone", "lung", "bone", "bone", "lung"])
LEAST_AGREEMENT = 4.5  # of 7; an ordinary chest scores over 5
CLEAR_PREFERENCE = 0.6  # the difference between a cue's scores for two orientations

SCANNER_MATRICES = (512, 768, 1024)
SMALLEST_SCAN_MM = 60
LARGEST_DEPTH_MM, LARGEST_WIDTH_MM = 290, 365
THICKEST_FOR_RIBS_MM = 10.5  # slices further apart alias the ribs
ADVICE = "Check how the file was converted."


@dataclass(frozen=True)
class _Thorax:
    """A sparse copy of the chest, with lungs that were found without assuming an orientation."""

    chest: Chest  # at its full resolution
    hu: Floats
    tissue: Mask
    air: Mask
    lungs: Mask

    @cached_property
    def lung_voxels(self) -> NDArray[np.intp]:
        return np.argwhere(self.lungs)

    def standardized(self, voxels: ArrayLike) -> Vector:
        """Return (n, 3) indices as distances from the lungs' centre, in the lungs' standard deviations."""
        return np.asarray((voxels - self.lung_voxels.mean(0)) / self.lung_voxels.std(0))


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
        error = _scale_error(thorax, grid)
    return error and f"the voxel size in the header, {voxel} mm, {error}. {ADVICE}"


def mirror_warning(chest: Chest, lungs: Lungs | None) -> str | None:
    """Return a warning if both the heart and the descending aorta lie on the right."""
    if lungs is None:
        return None
    sides = lungs.sides[Box.around(lungs.sides)]
    right, left = sides == RIGHT, sides == LEFT
    # A mirror makes the right lung a little the smaller. One that is much smaller pulls the heart across.
    if not 0.38 < np.count_nonzero(right) / np.count_nonzero(sides) < 0.52:
        return None
    # Along each row, how far the middle of the mediastinum lies to the left of the middle of the chest.
    offsets_mm = (_span(right) - _span(left)) * VOXEL_MM / 2
    z, y = np.ogrid[0 : 1 : len(sides) * 1j, 0 : 1 : sides.shape[1] * 1j]
    heart, aorta = (
        offsets_mm[right.any(2) & left.any(2) & level]
        for level in (
            (z > 0.2) & (z < 0.55) & (y > 0.1) & (y < 0.45),
            (z > 0.3) & (z < 0.8) & (y > 0.6) & (y < 0.8),
        )
    )
    if heart.size and aorta.size and np.median(heart) <= -4 and np.median(aorta) <= -2:
        return (
            "the heart and the aorta lie on the right. Unless the patient's anatomy is reversed, "
            "the orientation in the header swaps left and right."
        )
    return None


def _span(lung: Mask) -> NDArray[np.intp]:
    """Return the voxels from the first to the last of a lung, along each row."""
    return np.asarray(lung.shape[2] - lung[..., ::-1].argmax(2) - lung.argmax(2))


def _whole_thorax(chest: Chest) -> _Thorax | None:
    """Return None unless the scan shows lungs that are nearly whole."""
    if not chest.body.any():
        return None
    chest = chest.crop(Box.around(chest.body))
    hu = chest.hu[::STRIDE, ::STRIDE, ::STRIDE].copy()
    tissue = chest.body[::STRIDE, ::STRIDE, ::STRIDE] & (hu > AIR_BELOW_HU)
    enclosed = [filled_by_slice(tissue.swapaxes(0, axis)).swapaxes(0, axis) for axis in range(3)]
    air = np.any(enclosed, 0) & ~tissue
    # Every second voxel would miss the thin wall between a lung and the stomach.
    is_open = erode(chest.hu < AIR_BELOW_HU)[::STRIDE, ::STRIDE, ::STRIDE]
    cores, sizes = pieces_of(erode(air & is_open))
    for label in np.flatnonzero(sizes > 0.1 * sizes.max()):
        median_hu, bright_hu = np.percentile(hu[cores == label], (50, 95))
        sizes[label] *= bright_hu - median_hu > 40  # gas in the gut has no vessels
    lungs = dilate((sizes > 0.1 * sizes.max())[cores], 3) & air
    if np.count_nonzero(lungs) * SPARSE_ML < LEAST_LUNG_ML:
        return None
    for others in ((1, 2), (0, 2), (0, 1)):
        areas = lungs.sum(others)
        if max(areas[0], areas[-1]) > LARGEST_CUT_SHARE * areas.max():
            return None
    return _Thorax(chest, hu, tissue, air, lungs)


def _orientation_error(thorax: _Thorax) -> str | None:
    """Say how the anatomy is turned, if it is an ordinary chest in another orientation."""
    agreement = _agreement_by_orientation(thorax)
    best = max(agreement, key=lambda orientation: agreement[orientation].sum())
    gain = agreement[best] - agreement[0, 1, 1, 1]
    votes = np.sign(gain) * (np.abs(gain) > CLEAR_PREFERENCE)
    # Cues from one tissue fail together: the lungs' in consolidation, and the bones' under contrast.
    if agreement[best].sum() < LEAST_AGREEMENT or votes.sum() < 2 or len(set(CUE_TISSUES[votes > 0])) < 2:
        return None
    up, up_sign, back, _ = best
    if up != 0:
        return "coronal or sagittal, not axial,"
    return "upside down" if up_sign < 0 else "back to front" if back == 1 else "on its side"


def _agreement_by_orientation(thorax: _Thorax) -> dict[tuple[int, int, int, int], Vector]:
    """Score each cue from -1 to 1, for each axis and sign that may point to the head and to the back."""
    points = thorax.standardized(thorax.lung_voxels[::5])
    moments = points.T @ points**2 / len(points)  # [a, b] is the mean of a × b²
    kurtosis = np.mean(np.square(points**2), 0)
    trachea = _trachea_position(thorax)
    bone = thorax.standardized(np.argwhere(thorax.tissue & (thorax.hu > BONE_FROM_HU)))
    bony_end = [_bony_end(bone, axis) for axis in range(3)]
    agreement = {}
    for up, back, across in permutations(range(3)):
        # A lone lung has the spine at its side, so only two lungs can move the left-right axis.
        if across != 2 and kurtosis[across] > min(TWO_LUNGS_KURTOSIS, kurtosis[2]):
            continue
        # Each divisor is a little under the cue's usual value.
        narrow_apex = -(moments[up, back] + moments[up, across]) / 0.25
        tall_at_the_back = (moments[back, up] - moments[back, back]) / 0.3
        side_by_side = (2 - kurtosis[across]) / 0.4
        upwards = np.array([narrow_apex, trachea[up] / 1.3, bony_end[up] / 0.4])
        backwards = np.array(
            [tall_at_the_back, _spine_side(bone[:, [up, back, across]]) / 0.6, bony_end[back] / 0.5]
        )
        for up_sign, back_sign in product((1, -1), repeat=2):
            cues = np.r_[up_sign * upwards, back_sign * backwards, max(side_by_side, 0)]
            agreement[up, up_sign, back, back_sign] = cues.clip(-1, 1)
    return agreement


def _trachea_position(thorax: _Thorax) -> Vector:
    """Return where the largest narrow air space that opens into the lungs lies: the trachea."""
    spaces, sizes = pieces_of(thorax.air)
    connected = (np.bincount(spaces[thorax.lungs], minlength=len(sizes)) > 0)[spaces]
    narrow, sizes = pieces_of(connected & (thorax.hu < LUMEN_BELOW_HU) & ~dilate(thorax.lungs, 2))
    for label in sorted(np.flatnonzero(sizes * SPARSE_ML > LEAST_AIRWAY_ML), key=lambda label: -sizes[label]):
        centre = thorax.standardized(np.argwhere(narrow == label).mean(0))
        if np.all(np.sort(np.abs(centre))[:2] < (0.4, 1.1)):  # gas in the gut is seldom so near an axis
            return centre
    return np.zeros(3)


def _bony_end(bone: Vector, axis: int) -> float:
    """Return from -1 to 1 which end of an axis has more bone. In a chest these are the top and the back."""
    along, in_line = bone[:, axis], (np.abs(np.delete(bone, axis, 1)) < 1.5).all(1)
    ends = np.sign(along[in_line & (np.abs(along) > 1) & (np.abs(along) < 3)])
    return float(ends.sum() / (len(ends) + FEW_BONE_VOXELS))


def _spine_side(bone: Vector) -> float:
    """Return from -1 to 1 on which side of axis 1 a column of bone runs the whole length of axis 0.

    The sternum and an enhanced heart are as bright as the spine, but they are missing at some levels.
    """
    levels, sides = np.linspace(-2.1, 2.1, 15), (-3, 0, 3)
    counts = np.histogram2d(*bone[np.abs(bone[:, 2]) < 0.7, :2].T, (levels, sides))[0]
    front, back = np.percentile(counts, 25, axis=0)
    return float((back - front) / (back + front + FEW_BONE_VOXELS))


def _scale_error(thorax: _Thorax, grid: Grid) -> str | None:
    low, high = np.percentile(thorax.lung_voxels, (0.5, 99.5), axis=0)
    height_mm, depth_mm, width_mm = (high - low) * SPARSE_MM
    # The mean diameter of the chest. With only one lung, its depth stands in for the width.
    diameter_mm = np.sqrt(depth_mm * max(width_mm, 1.3 * depth_mm))
    slenderness = height_mm / diameter_mm
    is_wrong = depth_mm > LARGEST_DEPTH_MM or width_mm > LARGEST_WIDTH_MM or not 0.45 < slenderness < 2.2
    if not 0.8 < slenderness < 1.35 and grid.spacing_zyx_mm[0] < THICKEST_FOR_RIBS_MM:
        # Disease changes the height of the lungs, but not the spacing of the ribs.
        ribs_mm = _rib_spacing_mm(thorax.chest, low * STRIDE, high * STRIDE)
        is_wrong |= ribs_mm < min(17, 0.078 * diameter_mm) if slenderness < 1 else ribs_mm > 37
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
