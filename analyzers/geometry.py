"""Where voxels lie in the patient."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike, NDArray

Triple = tuple[float, float, float]
Mask = NDArray[np.bool_]
Labels = NDArray[np.uint8]
Hounsfield = NDArray[np.int16]
Floats = NDArray[np.float32]

AXIAL: tuple[Triple, Triple, Triple] = ((0.0, 0.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 0.0))


@dataclass(frozen=True)
class Grid:
    """An evenly spaced, right-angled block of voxels.

    However a scan was stored, z runs towards the head, y to the back and x to the patient's left.
    """

    shape_zyx: tuple[int, int, int]
    spacing_zyx_mm: Triple
    origin_lps_mm: Triple  # the centre of voxel (0, 0, 0)
    axes_lps: tuple[Triple, Triple, Triple] = AXIAL  # unit vectors along z, y and x

    @property
    def voxel_ml(self) -> float:
        return prod(self.spacing_zyx_mm) / 1000

    def to_lps_mm(self, index_zyx: ArrayLike) -> NDArray[np.float64]:
        """Return the patient coordinates of (..., 3) voxel indices, which may be fractional."""
        along_axes_mm = np.asarray(index_zyx, np.float64) * self.spacing_zyx_mm
        return along_axes_mm @ np.array(self.axes_lps) + np.array(self.origin_lps_mm)

    def to_index_zyx(self, points_lps_mm: ArrayLike) -> NDArray[np.float64]:
        """Return the fractional voxel indices of (..., 3) patient coordinates."""
        from_origin_mm = np.asarray(points_lps_mm, np.float64) - self.origin_lps_mm
        return from_origin_mm @ np.array(self.axes_lps).T / np.array(self.spacing_zyx_mm)


@dataclass(frozen=True)
class PlaneOrder:
    """The turn and flips between slices as stored (rows, columns) and as on a Grid (y, x)."""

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
