"""Placing the slices of one pass on an evenly spaced grid, and describing what does not fit on it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analyzers.dicom.image_kinds import Exclusion
from analyzers.dicom.instances import Plane
from analyzers.dicom.passes import MIN_SLICES, Pass, SliceImage, coinciding, find_difference, grid_axes
from analyzers.geometry import Frame, Grid, PlaneOrder, Triple
from analyzers.input_checks import MAX_SLICES, why_too_large

Millimetres = NDArray[np.float64]

_ROUNDING_MM = 0.11  # some scanners give positions to a tenth, so 0.625 mm reads as 0.6 and 0.7
_OUTLIER_GAP_MM = 50.0
_MAX_OFFSET_STEPS = 0.2  # how far a slice may lie from its grid position
_MAX_SIDEWAYS_MM = 0.5  # rounded cosines and positions cause less drift than this
_JOIN_MM = 10  # passes that overlap by more, or lie further apart, are separate scans


@dataclass(frozen=True)
class Steps:
    """Evenly spaced heights."""

    first_mm: float
    step_mm: float
    count: int

    def nearest(self, heights_mm: Millimetres) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return the index of the slice nearest to each step, and whether that slice lies on the step."""
        steps_mm = self.first_mm + self.step_mm * np.arange(self.count)
        midpoints_mm = (heights_mm[:-1] + heights_mm[1:]) / 2
        # The small shift breaks ties the same way, whatever the rounding error.
        nearest = np.searchsorted(midpoints_mm, steps_mm - 1e-3)
        return nearest, np.abs(heights_mm[nearest] - steps_mm) <= _tolerance_mm(self.step_mm)


@dataclass(frozen=True)
class Layout:
    grid: Grid
    images: tuple[SliceImage, ...]  # the image nearest to each z
    frames: tuple[Frame | None, ...]  # None where that image does not lie at z
    defect: str | None


@dataclass(frozen=True)
class ReconstructionChange:
    """A place where a stack ends because its series continues with different reconstruction settings."""

    z: int  # the stack's slice next to the change
    what: str  # "kernel", or "field of view (pixels of 0.879 and 0.977 mm)"


def lay_out(heights: Pass) -> Layout:
    duplicates = {second for _, second in coinciding(heights)}
    images = [image for image in heights if image not in duplicates]
    heights_mm = np.array([heights[image] for image in images])
    kept = _without_outliers(heights_mm)
    images, heights_mm = images[kept], heights_mm[kept]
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
        defect=too_large or _why_sheared(heights_mm, sideways_mm),
    )


def describe_omissions(
    label: str, layout: Layout, own: Pass, short_passes: Sequence[Pass], non_axial: Sequence[Exclusion]
) -> Iterator[str]:
    """Yield a sentence for each reason why images of a series are not in the stack of the pass `own`."""
    typical, placed = layout.images[0], set(layout.images)
    causes = Counter(exclusion.cause for exclusion in non_axial)
    causes["a position far from the other slices, or between them"] = len(own.keys() - placed)
    for other in short_passes:
        what = find_difference(typical.slice, next(iter(other)).slice)
        causes[f"a different {what or 'acquisition'}"] += len(other)
    for cause, count in (+causes).most_common():
        images, were = ("1 image", "was") if count == 1 else (f"{count} images", "were")
        yield f"{images} of {label} {were} left out: {cause}."


def find_changes(layout: Layout, passes: Sequence[Pass]) -> Iterator[ReconstructionChange]:
    """Find each end or gap of the stack where the series continues with a different reconstruction."""
    present = {z for z, frame in enumerate(layout.frames) if frame}
    ends = [(z, sign) for z in sorted(present) for sign in (-1, 1) if z + sign not in present]
    reach = math.ceil(_JOIN_MM / layout.grid.spacing_zyx_mm[0])
    for other in passes:
        if not (what := find_difference(layout.images[0].slice, next(iter(other)).slice)):
            continue
        indices = layout.grid.to_index_zyx([image.position_lps_mm for image in other])
        zs = set(map(round, indices[:, 0].tolist()))
        if len(zs & present) <= reach:
            adjacent = (z for z, sign in ends if any(0 < sign * (at - z) <= reach for at in zs))
            yield from (ReconstructionChange(z, what) for z in adjacent)


def fit_steps(heights_mm: Millimetres) -> Steps:
    """Fit a line to the longest run at the most common spacing, then to all slices that agree with it."""
    # Positions that end in 5 may be rounded up or down, which doubles the spread of the gaps.
    run_mm = _longest_even_run(heights_mm, 2 * _ROUNDING_MM)
    if np.ptp(run_mm - np.linspace(run_mm[0], run_mm[-1], len(run_mm))) > 2 * _ROUNDING_MM:
        run_mm = _longest_even_run(heights_mm, _ROUNDING_MM)  # that run joined two true spacings
    step_mm, zero_mm = np.polyfit(np.arange(len(run_mm)), run_mm, 1)
    for _ in range(3):  # if positions are rounded, each fit takes in slices further from the run
        indices = np.rint((heights_mm - zero_mm) / step_mm)
        agree = np.abs(zero_mm + indices * step_mm - heights_mm) <= _tolerance_mm(step_mm)
        if len(set(indices[agree])) > 1:
            step_mm, zero_mm = np.polyfit(indices[agree], heights_mm[agree], 1)
    first, last = np.rint((heights_mm[[0, -1]] - zero_mm) / step_mm).tolist()
    return Steps(float(zero_mm + first * step_mm), round(float(step_mm), 6), int(last - first) + 1)


def _without_outliers(heights_mm: Millimetres) -> slice:
    """Return the range that omits small groups of slices far beyond either end. `heights_mm` ascend."""
    gaps_mm = np.diff(heights_mm)
    is_far = gaps_mm > max(_OUTLIER_GAP_MM, 5 * float(np.median(gaps_mm)))
    runs = np.split(np.arange(len(heights_mm)), np.flatnonzero(is_far) + 1)
    long_runs = [run for run in runs if len(run) >= MIN_SLICES] or runs
    return slice(long_runs[0][0], long_runs[-1][-1] + 1)


def _tolerance_mm(step_mm: float) -> float:
    return max(_MAX_OFFSET_STEPS * step_mm, min(_ROUNDING_MM, 0.45 * step_mm))


def _longest_even_run(heights_mm: Millimetres, spread_mm: float) -> Millimetres:
    gaps_mm = np.diff(heights_mm)
    ordered_mm = np.sort(gaps_mm)
    reach_mm = ordered_mm + np.minimum(spread_mm, 0.6 * ordered_mm)  # never up to twice the step
    commonest = (np.searchsorted(ordered_mm, reach_mm) - np.arange(len(gaps_mm))).argmax()
    is_uneven = (gaps_mm < ordered_mm[commonest]) | (gaps_mm > reach_mm[commonest])
    return max(np.split(heights_mm, np.flatnonzero(is_uneven) + 1), key=len)


def _make_grid(plane: Plane, steps: Steps, first_pixel_yx_mm: Millimetres) -> Grid:
    order = PlaneOrder.of(plane.orientation)
    axis_order = -1 if order.transposed else 1
    (height, width), (y_mm, x_mm) = (
        (plane.rows, plane.columns)[::axis_order],
        plane.pixel_spacing_mm[::axis_order],
    )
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


def _why_sheared(heights_mm: Millimetres, sideways_mm: Millimetres) -> str | None:
    """Detect shear from the positions, since GantryDetectorTilt is often wrong or out of date."""
    if (drift_mm := np.ptp(sideways_mm, axis=0).max()) <= _MAX_SIDEWAYS_MM:
        return None
    slopes, offsets_mm = np.polyfit(heights_mm, sideways_mm, 1)
    if np.abs(np.outer(heights_mm, slopes) + offsets_mm - sideways_mm).max() > _MAX_SIDEWAYS_MM:
        return f"Its slices are shifted sideways against each other, by up to {drift_mm:.1f} mm."
    tilt_deg = math.degrees(math.atan(math.hypot(*slopes)))
    return f"It was scanned with a gantry tilt of {tilt_deg:.1f}°. Reconstruct it without tilt."
