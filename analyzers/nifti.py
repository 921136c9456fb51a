"""Image files: scans and masks in, as NIfTI, NRRD or MetaImage, and maps out, as NIfTI."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from analyzers import image_headers
from analyzers.errors import UnfitInputError
from analyzers.geometry import Grid
from analyzers.image_headers import Affine
from analyzers.input_checks import MAX_PADDING_HU, has_hounsfield_scale
from analyzers.nifti_reader import read_nifti
from analyzers.results import VoxelMap
from analyzers.volumes import PADDING_HU, Source, Volume

_ITK_READERS = {image_headers.NRRD: "NrrdImageIO", image_headers.METAIMAGE: "MetaImageIO"}


def read_values(path: Path, in_place_of_nan: int = 0) -> tuple[NDArray[Any], Grid]:
    image = sitk.DICOMOrient(_read(path, in_place_of_nan), "LPS")
    return sitk.GetArrayFromImage(image), _grid_of(image)


def read_scan(path: Path) -> Volume:
    values, grid = read_values(path, in_place_of_nan=PADDING_HU)
    if not has_hounsfield_scale(values):
        raise UnfitInputError(
            f"{path.name} is not in HU: its values run from {values.min():.5g} to {values.max():.5g}, and "
            "do not have air near −1000 and soft tissue near 0. Export it with no window, offset or scaling."
        )
    hu = np.rint(values, dtype=np.float32).clip(PADDING_HU, 2**15 - 1).astype(np.int16)
    hu[hu <= MAX_PADDING_HU] = PADDING_HU
    return Volume(hu, grid, Source(str(path), path.name, f"{max(grid.spacing_zyx_mm):.3g} mm"))


def read_labels(path: Path, grid: Grid) -> NDArray[np.uint16]:
    """Return a mask's labels at the voxels of a scan, whatever grid the mask is on."""
    image = _read(path, in_place_of_nan=0)
    values = sitk.GetArrayViewFromImage(image)
    if values.min() < 0 or values.max() >= 2**16 or (values.dtype.kind == "f" and (values % 1).any()):
        raise UnfitInputError(f"{path.name} is no mask: its values are not whole numbers from 0 to 65535.")
    return _labels_on(grid, image)


def place_labels(
    labels: NDArray[np.uint8], affine_lps: NDArray[np.float64], grid: Grid
) -> NDArray[np.uint16]:
    """Do the same for an array whose indices a 4×4 matrix takes to patient coordinates."""
    return _labels_on(grid, _as_image(labels, affine_lps[:3, [2, 1, 0, 3]]))


def write_map(voxel_map: VoxelMap, path: Path) -> None:
    image = sitk.GetImageFromArray(voxel_map.values, isVector=voxel_map.values.ndim == 4)
    origin, spacing, direction = _itk_geometry(voxel_map.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    sitk.WriteImage(image, path)


def _read(path: Path, in_place_of_nan: int) -> sitk.Image:
    itk_reader = _ITK_READERS.get(image_headers.format_of(path) or "")
    values, affine = _read_with_itk(path, itk_reader) if itk_reader else read_nifti(path)
    if values.dtype.kind == "f":
        values[~np.isfinite(values)] = in_place_of_nan
    return _as_image(values, affine)


def _read_with_itk(path: Path, itk_reader: str) -> tuple[NDArray[Any], Affine]:
    header = image_headers.read_text_header(path)
    image_headers.check_geometry_is_stated(path, header)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(itk_reader)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        image_headers.check_size(path, reader.GetSize(), reader.GetNumberOfComponents() == 1)
        image_headers.check_compressed_data(path, header, prod(reader.GetSize()))
        image = reader.Execute()
    except RuntimeError as error:
        raise image_headers.unreadable_error(path) from error
    steps_mm = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine = np.column_stack([steps_mm, image.GetOrigin()])
    return sitk.GetArrayFromImage(image), image_headers.with_square_axes(path, affine)


def _as_image(values: NDArray[Any], affine: Affine) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    spacing_mm = np.linalg.norm(affine[:, :3], axis=0)
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((affine[:, :3] / spacing_mm).ravel().tolist())
    image.SetOrigin(affine[:, 3].tolist())
    return image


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
