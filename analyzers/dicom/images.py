"""A slice together with the file that holds it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyzers.dicom.instances import Instance
from analyzers.dicom.slices import Plane, Slice
from analyzers.geometry import PlaneOrder, Triple
from analyzers.volumes import Frame


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    instance: Instance
    slice: Slice
    position_lps_mm: Triple

    @property
    def index(self) -> int:
        """Its place among the file's frames."""
        return (self.slice.number or 1) - 1

    @property
    def frame(self) -> Frame:
        file = self.instance
        return Frame(
            file.path, file.sop_class_uid, file.sop_instance_uid, self.slice.number, self.position_lps_mm
        )


def grid_axes(plane: Plane) -> NDArray[np.float64]:
    """Return the z, y and x of a Grid as rows, made square again after the header's rounding."""
    along_row, along_column = np.reshape(plane.orientation, (2, 3))
    transposed = PlaneOrder.of(plane.orientation).transposed
    x, y = (along_column, along_row) if transposed else (along_row, along_column)
    x, y = x * np.sign(x[0]), y * np.sign(y[1])
    z = np.cross(x, y)
    axes = np.array([z, np.cross(z, x), x])
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True) + 0.0)  # adding 0 clears −0


def are_alike(a: Slice, b: Slice) -> bool:
    """Say whether two slices could lie in one volume, allowing for rounding."""
    return find_difference(a, b) is None


def find_difference(a: Slice, b: Slice) -> str | None:
    """Name what keeps two slices out of one volume."""
    if not _are_close(a.plane.pixel_spacing_mm, b.plane.pixel_spacing_mm):
        sizes = (" × ".join(dict.fromkeys(f"{mm:.3f}" for mm in s.plane.pixel_spacing_mm)) for s in (a, b))
        return f"field of view (pixels of {' and '.join(sorted(sizes))} mm)"
    differences = {
        "matrix": (a.plane.rows, a.plane.columns) != (b.plane.rows, b.plane.columns),
        "orientation": not _are_close(a.plane.orientation, b.plane.orientation),
        "kernel": a.technique.kernel != b.technique.kernel,
        "image type": a.technique.is_original != b.technique.is_original,
        "patient position": a.technique.patient_position != b.technique.patient_position,
    }
    return next((name for name, differs in differences.items() if differs), None)


def _are_close(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    return a == b or all(abs(x - y) < 1e-3 for x, y in zip(a, b, strict=True))
