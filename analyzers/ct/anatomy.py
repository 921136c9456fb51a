"""Checks a CT volume's orientation and voxel size, as given in its header, against the anatomy.

Disease can mislead any one cue, so a scan is declined only when cues agree, or when no patient could have
its size. Vectors are in the order z, y, x. docs/ct.md describes the method and its limits.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from analyzers.geometry import Grid
from analyzers.lungs.coarse import AIR_BELOW_HU, VOXEL_MM, CoarseChest
from analyzers.lungs.components import Components, fill_holes_by_slice
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs
from analyzers.masks import (
    box_around,
    count,
    dilate,
    erode,
    flanked,
    is_empty,
    percentile,
    plane_counts,
    values_in,
)
from analyzers.resampling import resample_labels

Vector = NDArray[np.float64]
Orientation = tuple[int, int, int, int]  # the axis and sign that point to the head, then those to the back

STRIDE = 2  # shapes are judged on every second voxel of the chest
SPARSE = (slice(None, None, STRIDE),) * 3
SPARSE_MM = STRIDE * VOXEL_MM
SPARSE_ML = SPARSE_MM**3 / 1000
MIN_LUNG_ML, MIN_AIRWAY_ML = 250, 4
FEW_BONE_VOXELS = 30  # added to a ratio's denominator, so that a few voxels give a cue near zero
BONE_FROM_HU, WALL_FROM_HU, LUMEN_BELOW_HU = 200, -550, -800
MAX_CUT_FRACTION = 0.25  # of the lungs' largest cross-section
TWO_LUNGS_KURTOSIS = 1.85  # two lungs side by side give about 1.55, and one lung about 2.1
CUE_TISSUES = np.array(["lung"] * 3 + ["airway"] * 2 + ["bone"] * 3)
MIN_AGREEMENT = 0.6  # the mean score of the cues that are present; a normal chest has over 0.8
CLEAR_PREFERENCE = 0.6  # the difference between a cue's scores for two orientations

SCANNER_MATRICES = (512, 768, 1024)
MIN_SCAN_MM = 55
MAX_LUNGS_ZYX_MM = (700, 290, 365)  # gas in the colon can add to the height
MAX_SLICE_FOR_RIBS_MM = 10.5  # slices further apart alias the ribs


@dataclass(frozen=True)
class _Thorax:
    """A subsampled copy of the chest, segmented without any assumption about its orientation."""

    chest: CoarseChest  # at its full resolution
    hu: Tensor
    tissue: Tensor
    air: Tensor
    lungs: Tensor

    @classmethod
    def of(cls, whole: CoarseChest) -> "_Thorax":
        chest = whole.crop(box_around(whole.body))
        hu = chest.hu[SPARSE].contiguous()
        tissue = chest.body[SPARSE] & (hu > AIR_BELOW_HU)
        z, y, x = (fill_holes_by_slice(tissue.swapaxes(0, i)).swapaxes(0, i) for i in range(3))
        air = ((z | y | x) & ~tissue).contiguous()
        # Every second voxel alone would miss the thin wall between a lung and the stomach.
        spaces = Components(erode(air & erode(chest.hu < WALL_FROM_HU)[SPARSE]))
        if not len(sizes := spaces.sizes.clone()):
            return cls(chest, hu, tissue, air, torch.zeros_like(air))
        for number in spaces.largest_first(sizes > 0.1 * sizes.max()):
            inside_hu = values_in(hu, spaces.mask(number))
            if percentile(inside_hu, 95) - percentile(inside_hu, 50) <= 40:  # gas in the gut has no vessels
                sizes[number].zero_()
        return cls(chest, hu, tissue, air, dilate(spaces.mask(sizes > 0.1 * sizes.max()), 3) & air)

    def with_lungs(self, found: Lungs | None) -> "_Thorax":
        """Prefer what `find_lungs` found, which has more dense lung and less gut, unless it lost a lung."""
        if found is None or found.volume_l * 1000 < 0.62 * len(self.lung_voxels) * SPARSE_ML:
            return self
        sides = resample_labels(found.sides, found.chest.grid, self.chest.grid)
        return replace(self, lungs=sides[SPARSE] > 0)

    @cached_property
    def has_whole_lungs(self) -> bool:
        areas = [plane_counts(self.lungs, axis).tolist() for axis in range(3)]
        is_cut = any(max(each[0], each[-1]) > MAX_CUT_FRACTION * max(each) for each in areas)
        return len(self.lung_voxels) * SPARSE_ML > MIN_LUNG_ML and not is_cut

    @cached_property
    def lung_voxels(self) -> NDArray[np.intp]:
        return _voxels(self.lungs)

    @cached_property
    def lung_points(self) -> Vector:
        return self.standardized(self.lung_voxels[::5])

    @cached_property
    def kurtosis(self) -> Vector:
        return np.asarray(np.mean(np.square(self.lung_points**2), 0))

    def standardized(self, voxels: ArrayLike) -> Vector:
        """Return (n, 3) indices as distances from the lungs' centre, in the lungs' standard deviations."""
        return np.asarray((voxels - self.lung_voxels.mean(0)) / self.lung_voxels.std(0))


def why_header_is_wrong(chest: CoarseChest, lungs: Lungs | None, grid: Grid) -> str | None:
    """Return why the header contradicts the anatomy, or None if it does not or the scan cannot show it."""
    error = None
    if not is_empty(chest.body):
        thorax = _Thorax.of(chest)
        segmented = thorax.with_lungs(lungs)
        if turn := _orientation_error(thorax if thorax.has_whole_lungs else segmented):
            advice = "Check the patient position that was recorded, and any conversion of the file."
            return f"The anatomy is {turn} for the orientation in the header. {advice}"
        error = _scale_error(segmented, grid)
    voxel = " × ".join(f"{mm:.3g}" for mm in grid.spacing_zyx_mm[::-1])
    error = error or _header_error(grid)
    return error and f"The voxel size in the header, {voxel} mm, {error}. Check how the file was converted."


def looks_mirrored(lungs: Lungs) -> bool:
    """Whether both the heart and the descending aorta lie on the right."""
    sides = lungs.sides[lungs.box]
    right, left = sides == RIGHT, sides == LEFT
    # In a mirrored scan the right lung is slightly the smaller. A much smaller one pulls the heart across.
    if not 0.38 < count(right) / count(sides) < 0.52:
        return False
    # Along each row, how far the middle of the mediastinum lies to the left of the middle of the chest.
    right_mm, left_mm = (flanked(lung, 2).sum(2).cpu().numpy() * VOXEL_MM for lung in (right, left))
    offsets_mm = (right_mm - left_mm) / 2
    z, y = np.ogrid[0 : 1 : len(sides) * 1j, 0 : 1 : sides.shape[1] * 1j]
    heart, aorta = (
        offsets_mm[(right_mm > 0) & (left_mm > 0) & level]
        for level in (
            (z > 0.2) & (z < 0.55) & (y > 0.1) & (y < 0.45),
            (z > 0.3) & (z < 0.8) & (y > 0.6) & (y < 0.8),
        )
    )
    return bool(heart.size and aorta.size and np.median(heart) <= -4 and np.median(aorta) <= -2)


def _voxels(mask: Tensor) -> NDArray[np.intp]:
    return mask.nonzero().cpu().numpy()


def _orientation_error(thorax: _Thorax) -> str | None:
    """Describe how the anatomy is turned, if it is a normal chest in another orientation."""
    if not thorax.has_whole_lungs:
        return None
    agreement = _agreement_by_orientation(thorax)
    best = max(agreement, key=lambda orientation: agreement[orientation].sum())
    gain = agreement[best] - agreement[0, 1, 1, 1]
    votes = np.sign(gain) * (np.abs(gain) > CLEAR_PREFERENCE)
    is_normal_chest = agreement[best].sum() > max(4, MIN_AGREEMENT * np.count_nonzero(agreement[best]))
    # Cues from one tissue fail together: the lungs' in consolidation, and the bones' under contrast.
    if not is_normal_chest or votes.sum() < 2 or len(set(CUE_TISSUES[votes > 0])) < 2:
        return None
    up, up_sign, back, _ = best
    if up != 0:
        return "coronal or sagittal, not axial,"
    return "upside down" if up_sign < 0 else "back to front" if back == 1 else "on its side"


def _agreement_by_orientation(thorax: _Thorax) -> dict[Orientation, Vector]:
    """Score how well each cue, from -1 to 1, agrees with each possible orientation."""
    points, kurtosis = thorax.lung_points, thorax.kurtosis
    moments = points.T @ points**2 / len(points)  # [a, b] is the mean of a × b²
    trachea, direction = _trachea(thorax)
    bone = thorax.standardized(_voxels(thorax.tissue & (thorax.hu > BONE_FROM_HU)))
    bony_end = [_bony_end(bone, axis) for axis in range(3)]
    agreement = {}
    for up, back, across in permutations(range(3)):
        # A single lung has the spine at its side, so only two lungs can show another left-right axis.
        if across != 2 and kurtosis[across] > min(TWO_LUNGS_KURTOSIS, kurtosis[2]):
            continue
        spine = _spine_side(bone[:, [up, back, across]])
        for up_sign, back_sign in product((1, -1), repeat=2):
            cues = (  # each divisor is a little under the cue's usual value
                up_sign * -(moments[up, back] + moments[up, across]) / 0.25,  # lungs narrow to the apex
                back_sign * (moments[back, up] - moments[back, back]) / 0.3,  # are tallest at the back
                max(2 - kurtosis[across], 0) / 0.4,  # and lie side by side
                up_sign * trachea[up] / 1.3,  # the trachea is above them
                back_sign
                * -direction[back]
                * direction[up]
                * np.sign(trachea[up])
                / 0.2,  # and leans forwards
                up_sign * bony_end[up] / 0.4,  # the shoulders add bone at the top
                back_sign * bony_end[back] / 0.5,  # ribs and vertebral arches add it at the back
                back_sign * spine / 0.6,  # and the spine is behind
            )
            agreement[up, up_sign, back, back_sign] = np.clip(cues, -1, 1)
    return agreement


def _trachea(thorax: _Thorax) -> tuple[Vector, Vector]:
    """Return the centre and direction of the largest narrow air space that opens into the lungs, or zeros."""
    spaces = Components(thorax.air)
    connected = spaces.mask(spaces.voxels_in(thorax.lungs) > 0)
    narrow = Components(connected & (thorax.hu < LUMEN_BELOW_HU) & ~dilate(thorax.lungs, 2))
    for number in narrow.largest_first(narrow.sizes * SPARSE_ML > MIN_AIRWAY_ML):
        points = thorax.standardized(_voxels(narrow.mask(number)))
        centre, direction = points.mean(0), np.linalg.eigh(np.cov(points.T)).eigenvectors[:, -1]
        # Unlike a loop of gut, the trachea lies near an axis and points at the middle of the lungs.
        is_near_axis = np.all(np.sort(np.abs(centre))[:2] < (0.5, 1.3))
        if is_near_axis and abs(direction @ centre) > 0.75 * np.linalg.norm(centre):
            return centre, direction
    return np.zeros(3), np.zeros(3)


def _bony_end(bone: Vector, axis: int) -> float:
    """Return from -1 to 1 which end of an axis has more bone. In a chest these are the top and the back."""
    along, in_line = bone[:, axis], (np.abs(np.delete(bone, axis, 1)) < 1.5).all(1)
    ends = np.sign(along[in_line & (np.abs(along) > 1) & (np.abs(along) < 3)])
    return float(ends.sum() / (len(ends) + FEW_BONE_VOXELS))


def _spine_side(bone: Vector) -> float:
    """Return from -1 to 1 on which side of axis 1 a column of bone runs the whole length of axis 0.

    The sternum and an enhanced heart are as bright as the spine, but they are missing at some levels.
    """
    levels, sides = np.linspace(-2.1, 2.1, 15), np.array([-3.0, 0, 3])
    central = bone[np.abs(bone[:, 2]) < 0.7]
    counts = np.histogram2d(central[:, 0], central[:, 1], (levels, sides))[0]
    front, back = np.percentile(counts, 25, axis=0)
    return float((back - front) / (back + front + FEW_BONE_VOXELS))


def _scale_error(thorax: _Thorax, grid: Grid) -> str | None:
    """Describe an implausible lung size. Small lungs of normal proportions pass: they may be a child's."""
    if not thorax.has_whole_lungs:
        return None
    low, high = np.percentile(thorax.lung_voxels, (0.5, 99.5), axis=0)
    height_mm, depth_mm, width_mm = (high - low) * SPARSE_MM
    # The mean diameter of the chest. With only one lung, its depth stands in for the width.
    diameter_mm = np.sqrt(depth_mm * max(width_mm, 1.3 * depth_mm))
    slenderness = height_mm / diameter_mm  # 0.74 to 1.39 in 349 patients
    # Disease changes the height of the lungs, but not the spacing of the ribs: about 25 mm in adults.
    ribs_mm = _rib_spacing_mm(thorax.chest, low * STRIDE, high * STRIDE)
    signs = (
        np.any((high - low) * SPARSE_MM > MAX_LUNGS_ZYX_MM) or slenderness < 0.3,
        slenderness < 0.45 and not ribs_mm > 18,
        slenderness < 0.8 and ribs_mm < min(17, 0.078 * diameter_mm),
        slenderness > 1.35 and ribs_mm > 37 and grid.spacing_zyx_mm[0] < MAX_SLICE_FOR_RIBS_MM,
        height_mm > 1.5 * width_mm and ribs_mm > 0.15 * width_mm and thorax.kurtosis[2] < TWO_LUNGS_KURTOSIS,
        _default_header_signs(grid) > 0 and not (155 < diameter_mm < 280 and 0.7 < slenderness < 1.5),
    )
    size = f"{width_mm:.0f} mm wide, {depth_mm:.0f} mm deep and {height_mm:.0f} mm high"
    return f"makes the lungs {size}, which is not plausible" if any(signs) else None


def _header_error(grid: Grid) -> str | None:
    """Find the errors that need no anatomy: a default header, or one in centimetres or metres."""
    if _default_header_signs(grid) == 2:
        return "looks like a file converter's default, as does its origin of zero"
    if max(grid.extent_zyx_mm) < MIN_SCAN_MM and min(grid.shape_zyx[1:]) >= 128:
        return f"makes the whole scan only {max(grid.extent_zyx_mm):.2g} mm across"
    return None


def _rib_spacing_mm(chest: CoarseChest, low: Vector, high: Vector) -> float:
    """Return the main period along z of the bone behind the lungs, given their corners. NaN if none."""
    z, y, x = (low + (high - low) * np.array([(0, 0.65, 0.25), (1, 1, 0.75)])).astype(int).T
    edges = chest.hu[z[0] : z[1], y[0] :: 2, x[0] : x[1] : 2].clamp(50, 300).diff(dim=0)
    if not edges.numel():
        return np.nan
    cycles = int(torch.view_as_real(torch.fft.rfft(edges, 512, 0)).square().sum((1, 2, 3)).argmax())
    return 512 * VOXEL_MM / cycles if cycles >= 8 else np.nan


def _default_header_signs(grid: Grid) -> int:
    """Count the signs that voxels of 1 mm are a default. A scan that was resampled to 1 mm seldom has one."""
    if not np.allclose(grid.spacing_zyx_mm, 1, rtol=0, atol=1e-6):
        return 0
    origin, (_, rows, columns) = grid.to_index_zyx((0, 0, 0)), grid.shape_zyx
    starts_at_zero = np.all(np.isclose(origin, 0) | np.isclose(origin + 1, grid.shape_zyx))
    return int(starts_at_zero) + int(rows == columns and rows in SCANNER_MATRICES)
