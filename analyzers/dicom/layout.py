"""The even steps that best fit a stack's slice positions."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analyzers.dicom.instances import Plane
from analyzers.dicom.passes import MIN_SLICES, Heights, SliceImage, coinciding, find_difference, grid_axes
from analyzers.geometry import Frame, Grid, PlaneOrder, Triple
from analyzers.input_checks import MAX_SLICES, why_too_large

Millimetres = NDArray[np.float64]

_ROUNDING_MM = 0.11  # some scanners give positions to a tenth, so 0.625 mm reads as 0.6 and 0.7
_STRAY_MM = 50.0
_MAX_OFFSET_STEPS = 0.2


@dataclass(frozen=True)
class Steps:
    first_mm: float
    step_mm: float
    count: int

    def nearest(self, heights_mm: Millimetres) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return for each step its nearest slice, and whether that slice lies on it."""
        steps_mm = self.first_mm + self.step_mm * np.arange(self.count)
        midpoints_mm = (heights_mm[:-1] + heights_mm[1:]) / 2
        # The nudge keeps a tie from turning on rounding.
        nearest = np.searchsorted(midpoints_mm, steps_mm - 1e-3)
        return nearest, np.abs(heights_mm[nearest] - steps_mm) <= _tolerance_mm(self.step_mm)


def without_strays(heights_mm: Millimetres) -> slice:
    """Leave out a few slices far beyond either end. `heights_mm` ascend."""
    gaps_mm = np.diff(heights_mm)
    is_far = gaps_mm > max(_STRAY_MM, 5 * float(np.median(gaps_mm)))
    runs = np.split(np.arange(len(heights_mm)), np.flatnonzero(is_far) + 1)
    solid = [run for run in runs if len(run) >= MIN_SLICES] or runs
    return slice(solid[0][0], solid[-1][-1] + 1)


def fit_steps(heights_mm: Millimetres) -> Steps:
    """Fit the longest run at the commonest step, then all slices that agree with it."""
    run_mm = _longest_even_run(heights_mm)
    step_mm, zero_mm = np.polyfit(np.arange(len(run_mm)), run_mm, 1)
    for _ in range(3):  # each fit reaches further, where positions are rounded
        indices = np.rint((heights_mm - zero_mm) / step_mm)
        agree = np.abs(zero_mm + indices * step_mm - heights_mm) <= _tolerance_mm(step_mm)
        if len(set(indices[agree])) > 1:
            step_mm, zero_mm = np.polyfit(indices[agree], heights_mm[agree], 1)
    first, last = np.rint((heights_mm[[0, -1]] - zero_mm) / step_mm).tolist()
    return Steps(float(zero_mm + first * step_mm), round(float(step_mm), 6), int(last - first) + 1)


def _tolerance_mm(step_mm: float) -> float:
    return max(_MAX_OFFSET_STEPS * step_mm, 0.6 * _ROUNDING_MM)


def _longest_even_run(heights_mm: Millimetres) -> Millimetres:
    gaps_mm = np.diff(heights_mm)
    ordered_mm = np.sort(gaps_mm)
    reach_mm = ordered_mm + np.minimum(_ROUNDING_MM, 0.6 * ordered_mm)  # never as far as a doubled step
    commonest = (np.searchsorted(ordered_mm, reach_mm) - np.arange(len(gaps_mm))).argmax()
    is_uneven = (gaps_mm < ordered_mm[commonest]) | (gaps_mm > reach_mm[commonest])
    return max(np.split(heights_mm, np.flatnonzero(is_uneven) + 1), key=len)


# MERGED: One pass of slices laid on a canonical grid.


_MAX_SIDEWAYS_MM = 0.5  # rounded cosines and positions account for less


@dataclass(frozen=True)
class Layout:
    grid: Grid
    images: tuple[SliceImage, ...]  # the nearest to each z
    frames: tuple[Frame | None, ...]  # None where that image does not lie at z
    defect: str | None


def lay_out(heights: Heights) -> Layout:
    images, heights_mm = _distinct_and_near(heights)
    plane = images[0].slice.plane
    steps = fit_steps(heights_mm)
    too_large = why_too_large(steps.count, plane.rows, plane.columns)
    steps = replace(steps, count=min(steps.count, MAX_SLICES))
    nearest, is_present = steps.nearest(heights_mm)
    placed = tuple(images[index] for index in nearest)
    sideways_mm = np.array([image.position_lps_mm for image in images]) @ grid_axes(plane)[1:].T
    return Layout(
        grid=_make_grid(plane, steps, np.median(sideways_mm, axis=0)),
        images=placed,
        frames=tuple(image.frame if here else None for image, here in zip(placed, is_present, strict=True)),
        defect=too_large or _why_not_upright(heights_mm, sideways_mm),
    )


def _distinct_and_near(heights: Heights) -> tuple[list[SliceImage], Millimetres]:
    repeats = {second for _, second in coinciding(heights)}
    images = [image for image in heights if image not in repeats]
    heights_mm = np.array([heights[image] for image in images])
    near = without_strays(heights_mm)
    return images[near], heights_mm[near]


def _make_grid(plane: Plane, steps: Steps, first_pixel_yx_mm: Millimetres) -> Grid:
    order = PlaneOrder.of(plane.orientation)
    turn = -1 if order.transposed else 1
    (height, width), (y_mm, x_mm) = (plane.rows, plane.columns)[::turn], plane.pixel_spacing_mm[::turn]
    corner_mm = np.array([steps.first_mm, *first_pixel_yx_mm])
    for axis in order.flipped_axes:
        corner_mm[axis] -= ((height - 1) * y_mm, (width - 1) * x_mm)[axis]
    z, y, x = axes = grid_axes(plane)
    return Grid(
        shape_zyx=(steps.count, height, width),
        spacing_zyx_mm=(steps.step_mm, y_mm, x_mm),
        origin_lps_mm=_triple((corner_mm @ axes).round(6)),
        axes_lps=(_triple(z), _triple(y), _triple(x)),
    )


def _triple(vector: ArrayLike) -> Triple:
    a, b, c = np.asarray(vector).tolist()
    return a, b, c


def _why_not_upright(heights_mm: Millimetres, sideways_mm: Millimetres) -> str | None:
    """Find shear from the positions: GantryDetectorTilt is often wrong, or stale after a correction."""
    if (drift_mm := np.ptp(sideways_mm, axis=0).max()) <= _MAX_SIDEWAYS_MM:
        return None
    slopes, offsets_mm = np.polyfit(heights_mm, sideways_mm, 1)
    if np.abs(np.outer(heights_mm, slopes) + offsets_mm - sideways_mm).max() > _MAX_SIDEWAYS_MM:
        return f"Its slices are shifted sideways against each other, by up to {drift_mm:.1f} mm."
    tilt_deg = math.degrees(math.atan(math.hypot(*slopes)))
    return f"It was scanned with a gantry tilt of {tilt_deg:.1f}°. Reconstruct it without tilt."


# MERGED: The images of a series that one of its stacks leaves out, and what that means for the stack.


_JOIN_MM = 10  # passes that overlap by more, or lie further apart, are separate scans


@dataclass(frozen=True)
class ReconstructionChange:
    """A place where a series goes on with another reconstruction, so that no stack spans it."""

    z: int  # the stack's slice beside it
    what: str  # "pixel size (0.977 mm and 0.879 mm)"


def describe_omissions(
    label: str, layout: Layout, own: Heights, strays: Sequence[Heights], non_axial: Sequence[str]
) -> Iterator[str]:
    """Yield a sentence for each cause.

    `strays` are the passes too short for a volume. `non_axial` has a reason for each image that is no slice.
    """
    usual, placed = layout.images[0], set(layout.images)
    causes = Counter(reason.removeprefix("It is ").removeprefix("Its images have ") for reason in non_axial)
    causes["a position far from the other slices, or between them."] = len(own.keys() - placed)
    for other in strays:
        what = find_difference(usual.slice, next(iter(other)).slice)
        causes[f"a different {what}." if what else "a different acquisition."] += len(other)
    for cause, count in (+causes).most_common():
        images, were = ("1 image", "was") if count == 1 else (f"{count} images", "were")
        yield f"{images} of {label} {were} left out: {cause}"


def find_changes(layout: Layout, passes: Sequence[Heights]) -> Iterator[ReconstructionChange]:
    """Find the slices beyond which the stack has nothing, and the series has a different reconstruction."""
    present = {z for z, frame in enumerate(layout.frames) if frame}
    ends = [(z, way) for z in sorted(present) for way in (-1, 1) if z + way not in present]
    reach = ceil(_JOIN_MM / layout.grid.spacing_zyx_mm[0])
    for other in passes:
        if not (what := find_difference(layout.images[0].slice, next(iter(other)).slice)):
            continue
        indices = layout.grid.to_index_zyx([image.position_lps_mm for image in other])
        zs = set(map(round, indices[:, 0].tolist()))
        if len(zs & present) <= reach:
            yield from (
                ReconstructionChange(z, what)
                for z, way in ends
                if any(0 < way * (at - z) <= reach for at in zs)
            )
