"""NIfTI files: scans and masks in, maps out."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from analyzers.dicom.hounsfield import HIGHEST_FILL_HU, why_implausible
from analyzers.errors import UnfitInputError
from analyzers.geometry import Grid
from analyzers.results import VoxelMap
from analyzers.volumes import PADDING_HU, Source, Volume

MOST_VOXELS = 2**31


def read_values(path: Path) -> tuple[NDArray[Any], Grid]:
    image = sitk.DICOMOrient(_read(path), "LPS")
    return sitk.GetArrayFromImage(image), _grid_of(image)


def read_scan(path: Path) -> Volume:
    values, grid = read_values(path)
    values = np.nan_to_num(values, copy=False, nan=PADDING_HU)
    hu = np.rint(values, dtype=np.float32).clip(PADDING_HU, 2**15 - 1).astype(np.int16)
    hu[hu <= HIGHEST_FILL_HU] = PADDING_HU
    if reason := why_implausible(hu):
        raise UnfitInputError(f"{path.name}: {reason}")
    return Volume(hu, grid, Source(str(path), path.name, f"{max(grid.spacing_zyx_mm):.3g} mm"))


def read_labels(path: Path, grid: Grid) -> NDArray[np.uint16]:
    """Return a mask's labels at the voxels of a scan, whatever grid the mask is on."""
    image = _read(path)
    values = sitk.GetArrayViewFromImage(image)
    if values.min() < 0 or values.max() >= 2**16 or (values.dtype.kind == "f" and (values % 1).any()):
        raise UnfitInputError(f"{path.name} is no mask: its values are not whole numbers from 0 to 65535.")
    return _labels_on(grid, image)


def place_labels(
    labels: NDArray[np.uint8], affine_lps: NDArray[np.float64], grid: Grid
) -> NDArray[np.uint16]:
    """Do the same for an array whose indices a 4×4 matrix takes to patient coordinates."""
    image = sitk.GetImageFromArray(labels)
    steps_mm = affine_lps[:3, 2::-1]
    spacing_mm = np.linalg.norm(steps_mm, axis=0)
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((steps_mm / spacing_mm).ravel().tolist())
    image.SetOrigin(affine_lps[:3, 3].tolist())
    return _labels_on(grid, image)


def write_map(voxel_map: VoxelMap, path: Path) -> None:
    image = sitk.GetImageFromArray(voxel_map.values, isVector=voxel_map.values.ndim == 4)
    origin, spacing, direction = _itk_geometry(voxel_map.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    sitk.WriteImage(image, path)


def _read(path: Path) -> sitk.Image:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NiftiImageIO")
    reader.SetFileName(str(path))
    with _naming_the_file(path):
        reader.ReadImageInformation()
        size = reader.GetSize()
        if len(size) != 3 or min(size) < 2 or reader.GetNumberOfComponents() != 1:
            raise UnfitInputError(f"{path.name} is not a single three-dimensional image.")
        if prod(size) > MOST_VOXELS:
            raise UnfitInputError(f"{path.name} has {prod(size):,} voxels; the limit is {MOST_VOXELS:,}.")
        if reader.GetMetaData("qform_code") == reader.GetMetaData("sform_code") == "0":
            raise UnfitInputError(f"{path.name} states no orientation, so left cannot be told from right.")
        return reader.Execute()


@contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UnfitInputError(
            f"{path.name} cannot be read as NIfTI: it is damaged, or of another kind."
        ) from error


def _labels_on(grid: Grid, image: sitk.Image) -> NDArray[np.uint16]:
    size = grid.shape_zyx[::-1]
    placed = sitk.Resample(
        image, size, sitk.Transform(), sitk.sitkNearestNeighbor, *_itk_geometry(grid), 0, sitk.sitkUInt16
    )
    labels: NDArray[np.uint16] = sitk.GetArrayFromImage(placed)
    return labels


def _itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    direction = np.array(grid.axes_lps[::-1]).T.ravel().tolist()
    return list(grid.origin_lps_mm), list(grid.spacing_zyx_mm[::-1]), direction


def _grid_of(image: sitk.Image) -> Grid:
    x, y, z = map(tuple, np.reshape(image.GetDirection(), (3, 3)).T.tolist())
    return Grid(image.GetSize()[::-1], image.GetSpacing()[::-1], image.GetOrigin(), (z, y, x))
