"""Voxel grids in patient coordinates, and CT volumes with the files that they were read from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Triple = tuple[float, float, float]
Mask = NDArray[np.bool_]
Labels = NDArray[np.uint8]
Hounsfield = NDArray[np.int16]
Floats = NDArray[np.float32]

AXIAL: tuple[Triple, Triple, Triple] = ((0.0, 0.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 0.0))
# Marks voxels outside the reconstructed field. It is below any real value, and must never count as lung.
PADDING_HU = -2048


class Box(NamedTuple):
    """A bounding box in voxel indices. `array[box]` crops an array to it."""

    z: slice
    y: slice
    x: slice

    @classmethod
    def around_indices(cls, indices_zyx: Sequence[Sequence[int]]) -> "Box":
        return cls(*(slice(min(indices), max(indices) + 1) for indices in indices_zyx))

    @classmethod
    def around(cls, mask: Mask | Labels) -> "Box":
        """Return the smallest box that contains a mask, which must not be empty."""
        projection = np.asarray(mask.any(0))
        profiles = (mask.any((1, 2)), projection.any(1), projection.any(0))
        return cls.around_indices([np.flatnonzero(profile).tolist() for profile in profiles])


def voxel_nearest_centroid(mask: Mask) -> NDArray[np.intp]:
    voxels = np.argwhere(mask)
    return np.asarray(voxels[np.square(voxels - voxels.mean(0)).sum(1).argmin()])


@dataclass(frozen=True)
class Grid:
    """A regular, orthogonal grid of voxels in patient (LPS) coordinates.

    However a scan was stored, z runs towards the head, y to the back and x to the patient's left.
    """

    shape_zyx: tuple[int, int, int]
    spacing_zyx_mm: Triple
    origin_lps_mm: Triple  # the centre of voxel (0, 0, 0)
    axes_lps: tuple[Triple, Triple, Triple] = AXIAL  # unit vectors along z, y and x

    @property
    def voxel_ml(self) -> float:
        return prod(self.spacing_zyx_mm) / 1000

    @property
    def extent_zyx_mm(self) -> list[float]:
        """From the first voxel's centre to the last one's."""
        return [(count - 1) * step for count, step in zip(self.shape_zyx, self.spacing_zyx_mm, strict=True)]

    def to_lps_mm(self, index_zyx: ArrayLike) -> NDArray[np.float64]:
        """Return the patient coordinates of (..., 3) voxel indices, which may be fractional."""
        along_axes_mm = np.asarray(index_zyx, np.float64) * self.spacing_zyx_mm
        return np.asarray(along_axes_mm @ self.axes_lps + self.origin_lps_mm)

    def to_index_zyx(self, points_lps_mm: ArrayLike) -> NDArray[np.float64]:
        """Return the fractional voxel indices of (..., 3) patient coordinates."""
        from_origin_mm = np.asarray(points_lps_mm, np.float64) - self.origin_lps_mm
        return np.asarray(from_origin_mm @ np.transpose(self.axes_lps) / self.spacing_zyx_mm)

    def widen(self, box: Box, margin_mm: float) -> Box:
        """Add a margin to a box, as far as the grid reaches."""
        margins = np.ceil(margin_mm / np.array(self.spacing_zyx_mm)).astype(int).tolist()
        spans = zip(box, margins, self.shape_zyx, strict=True)
        return Box(*(slice(max(span.start - by, 0), min(span.stop + by, count)) for span, by, count in spans))

    def crop(self, box: Box) -> "Grid":
        depth, height, width = (span.stop - span.start for span in box)
        x, y, z = self.to_lps_mm([span.start for span in box]).tolist()
        return replace(self, shape_zyx=(depth, height, width), origin_lps_mm=(x, y, z))

    def with_spacing(self, spacing_mm: float) -> "Grid":
        """Return a grid of cubic voxels that has the same origin and covers at least the same extent."""
        depth, height, width = (ceil(extent_mm / spacing_mm - 1e-3) + 1 for extent_mm in self.extent_zyx_mm)
        return replace(self, shape_zyx=(depth, height, width), spacing_zyx_mm=(spacing_mm,) * 3)


@dataclass(frozen=True)
class PlaneOrder:
    """The transpose and flips between slices as stored (rows, columns) and as on a Grid (y, x)."""

    transposed: bool = False
    flipped_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, image_orientation: ArrayLike) -> "PlaneOrder":
        """Read the six cosines of ImageOrientationPatient, for a slice that is near axial."""
        along_row, along_column = np.reshape(image_orientation, (2, 3))
        transposed = bool(abs(along_row[1]) > abs(along_row[0]))
        along_x, along_y = (along_column, along_row) if transposed else (along_row, along_column)
        return cls(transposed, tuple(axis for axis, sign in ((-2, along_y[1]), (-1, along_x[0])) if sign < 0))

    def to_grid(self, planes: NDArray[np.generic]) -> NDArray[np.generic]:
        return np.flip(planes.swapaxes(-1, -2) if self.transposed else planes, self.flipped_axes)

    def to_stored(self, planes: NDArray[np.generic]) -> NDArray[np.generic]:
        unflipped = np.flip(planes, self.flipped_axes)
        return unflipped.swapaxes(-1, -2) if self.transposed else unflipped


@dataclass(frozen=True, slots=True)
class Frame:
    """One stored slice: a whole file, or a frame of an enhanced one."""

    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    number: int | None  # from 1, in a multi-frame file
    position_lps_mm: Triple  # ImagePositionPatient


@dataclass(frozen=True)
class Source:
    """A series or file that a result was made from. A volume file has its name as `uid`, and no frames."""

    uid: str
    label: str  # 'series 2 "Thorax"'
    acquisition: str = ""  # "1.25 mm, STANDARD"
    frames: tuple[Frame | None, ...] = ()  # one for each z of the grid; None where a slice is missing
    image_orientation: tuple[float, ...] = (1, 0, 0, 0, 1, 0)  # ImageOrientationPatient


@dataclass(frozen=True)
class Volume:
    hu: Hounsfield
    grid: Grid
    source: Source
