"""One pass of slices laid on a canonical grid."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from analyzers.dicom.images import Image, grid_axes
from analyzers.dicom.limits import MAX_SLICES, why_too_large
from analyzers.dicom.passes import Heights, coinciding
from analyzers.dicom.slices import Plane
from analyzers.dicom.spacing import Millimetres, Steps, fit_steps, without_strays
from analyzers.geometry import Grid, PlaneOrder, Triple
from analyzers.volumes import Frame

_MAX_SIDEWAYS_MM = 0.5  # rounded cosines and positions account for less


@dataclass(frozen=True)
class Layout:
    grid: Grid
    images: tuple[Image, ...]  # the nearest to each z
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


def _distinct_and_near(heights: Heights) -> tuple[list[Image], Millimetres]:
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
