"""Reading scans and masks from NIfTI, NRRD and MetaImage files, and writing maps as NIfTI.

NIfTI is parsed here, because ITK's reader fills a truncated file with zeros, and silently picks one of two
conflicting orientations.
"""

import gzip
import zlib
from io import BufferedIOBase
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from analyzers import volume_headers
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Grid, Source, Volume
from analyzers.input_checks import MAX_PADDING_HU, has_hounsfield_scale
from analyzers.results import VoxelMap
from analyzers.thresholds import AIR_HU
from analyzers.volume_headers import Affine, check_size, unreadable_error, with_orthogonal_axes

_ITK_READERS = {volume_headers.NRRD: "NrrdImageIO", volume_headers.METAIMAGE: "MetaImageIO"}
_HEADER_BYTES = 348  # of NIfTI-1
_FIELDS = {  # type and offset, from nifti1.h
    "sizeof_hdr": ("i4", 0),
    "dim": ("8i2", 40),
    "datatype": ("i2", 70),
    "pixdim": ("8f4", 76),
    "vox_offset": ("f4", 108),
    "scl_slope": ("f4", 112),
    "scl_inter": ("f4", 116),
    "xyzt_units": ("u1", 123),
    "qform_code": ("i2", 252),
    "sform_code": ("i2", 254),
    "quatern": ("3f4", 256),
    "qoffset": ("3f4", 268),
    "srow": ("(3,4)f4", 280),
    "magic": ("S4", 344),
}
_DATATYPES = {
    2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"
}  # fmt: skip
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and micrometres
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0])
_ALIGNED_ANAT = 2  # a lower form code means the scanner's coordinates, and a higher one a template's
_DIRECTIONS = ("left and right", "front and back", "head and feet")
_CHUNK_BYTES = 2**24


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
    _blank_filled_ends(hu)
    return Volume(hu, grid, Source(str(path), path.name, f"{max(grid.spacing_zyx_mm):.3g} mm"))


def _blank_filled_ends(hu: NDArray[np.int16]) -> None:
    """Turn end slices of one solid value into padding, so that a lung that they cut is seen to be cut.

    ITK fills the rest of a truncated file with zeros, which would otherwise pass for soft tissue.
    """
    for slices in (np.moveaxis(hu, axis, 0)[::step] for axis in range(3) for step in (1, -1)):
        if filled := len(list(takewhile(lambda plane: plane.min() == plane.max() > AIR_HU / 2, slices))):
            slices[: filled + 1] = PADDING_HU  # the next slice is partly filled


def check_itk_metadata(image: sitk.Image, name: str) -> None:
    """Refuse an image that ITK read from a NIfTI file with no orientation, or with two that disagree."""

    def numbers(*keys: str) -> NDArray[np.float64]:
        return np.array([image.GetMetaData(key).split() for key in keys], float).squeeze()

    if image.HasMetaDataKey("qform_code"):
        header: dict[str, Any] = {"xyzt_units": 0}
        header |= {key: numbers(key) for key in ("qform_code", "sform_code")}
        header["pixdim"] = numbers(*(f"pixdim[{index}]" for index in range(4)))
        for key, suffixes in (("quatern", "bcd"), ("qoffset", "xyz"), ("srow", "xyz")):
            header[key] = numbers(*(f"{key}_{suffix}" for suffix in suffixes))
        # ITK does not pass on the qform's handedness, so take the sform's.
        header["pixdim"][0] = np.linalg.det(header["srow"][:, :3])
        _choose_affine(Path(name), header)


def read_labels(path: Path, grid: Grid) -> NDArray[np.uint16]:
    """Return a mask file's labels, resampled to a scan's grid."""
    image = _read(path, in_place_of_nan=0)
    values = sitk.GetArrayViewFromImage(image)
    if values.min() < 0 or values.max() >= 2**16 or (values.dtype.kind == "f" and (values % 1).any()):
        raise UnfitInputError(f"{path.name} is not a mask: its values are not whole numbers from 0 to 65535.")
    return _resample_labels(grid, image)


def place_labels(
    labels: NDArray[np.uint8], affine_lps: NDArray[np.float64], grid: Grid
) -> NDArray[np.uint16]:
    """Resample labels to a scan's grid. `affine_lps` is the 4×4 matrix from their indices to LPS mm."""
    return _resample_labels(grid, _as_image(labels, affine_lps[:3, [2, 1, 0, 3]]))


def write_map(voxel_map: VoxelMap, path: Path) -> None:
    image = sitk.GetImageFromArray(voxel_map.values, isVector=voxel_map.values.ndim == 4)
    origin, spacing, direction = _itk_geometry(voxel_map.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    sitk.WriteImage(image, path)


def _read(path: Path, in_place_of_nan: int) -> sitk.Image:
    itk_reader = _ITK_READERS.get(volume_headers.format_of(path) or "")
    values, affine = _read_with_itk(path, itk_reader) if itk_reader else _read_nifti(path)
    if values.dtype.kind == "f":
        values[~np.isfinite(values)] = in_place_of_nan
    return _as_image(values, affine)


def _read_with_itk(path: Path, itk_reader: str) -> tuple[NDArray[Any], Affine]:
    header = volume_headers.read_text_header(path)
    volume_headers.check_geometry_is_stated(path, header)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(itk_reader)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        check_size(path, reader.GetSize(), reader.GetNumberOfComponents() == 1)
        volume_headers.check_compressed_data(path, header, prod(reader.GetSize()))
        image = reader.Execute()
    except RuntimeError as error:
        raise unreadable_error(path) from error
    steps_mm = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine = np.column_stack([steps_mm, image.GetOrigin()])
    return sitk.GetArrayFromImage(image), with_orthogonal_axes(path, affine)


def _as_image(values: NDArray[Any], affine: Affine) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    spacing_mm = np.linalg.norm(affine[:, :3], axis=0)
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((affine[:, :3] / spacing_mm).ravel().tolist())
    image.SetOrigin(affine[:, 3].tolist())
    return image


def _resample_labels(grid: Grid, image: sitk.Image) -> NDArray[np.uint16]:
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


def _read_nifti(path: Path) -> tuple[NDArray[Any], Affine]:
    """Return the scaled values, with the file's first axis last, and their affine."""
    try:
        with _open_nifti(path) as file:
            header, byte_order = _read_header(file)
            size = header["dim"][1 : header["dim"][0] + 1].tolist()
            check_size(path, size[:3] if prod(size[3:]) == 1 else size, header["datatype"] in _DATATYPES)
            affine = _choose_affine(path, header)
            file.seek(max(int(header["vox_offset"]), _HEADER_BYTES + 4))
            values = _read_voxels(file, np.dtype(byte_order + _DATATYPES[header["datatype"]]), size[2::-1])
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise unreadable_error(path) from error
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0)
    if slope and (slope, intercept) != (1, 0):
        values = values.astype(np.float32) * slope + intercept
    return values, affine


def _open_nifti(path: Path) -> BufferedIOBase:
    """Detect gzip from the contents, since a download is often unpacked without being renamed."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")


def _read_header(file: BufferedIOBase) -> tuple[Any, str]:
    stored = file.read(_HEADER_BYTES)
    for byte_order in "<>":
        header = np.frombuffer(stored, np.dtype(_FIELDS).newbyteorder(byte_order), 1)[0]  # type: ignore[call-overload]
        if header["sizeof_hdr"] == _HEADER_BYTES and header["magic"] == b"n+1":
            return header, byte_order
    raise ValueError("The file has no NIfTI-1 header.")


def _read_voxels(file: BufferedIOBase, dtype: np.dtype[Any], shape: list[int]) -> NDArray[Any]:
    """Read in chunks, so that a header that overstates the size cannot exhaust memory."""
    stored, size_bytes = bytearray(), prod(shape) * dtype.itemsize
    while chunk := file.read(min(_CHUNK_BYTES, size_bytes - len(stored))):
        stored += chunk
    file.read(1)  # gzip verifies the checksum only at the end of the file
    return np.frombuffer(stored, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _choose_affine(path: Path, header: Any) -> Affine:
    """Choose the qform or sform that is in scanner coordinates. Refuse a header that contradicts itself."""
    qform = _qform(header) if header["qform_code"] > 0 else None
    sform = header["srow"].astype(float) if header["sform_code"] > 0 else None
    if qform is not None and sform is not None:
        _check_same_directions(path, qform, sform)
        is_moved = not np.allclose(qform[:, 3], sform[:, 3], atol=0.01)
        # Many libraries label every sform as "aligned". A real alignment also moves the origin.
        if header["sform_code"] > _ALIGNED_ANAT or (header["sform_code"] == _ALIGNED_ANAT and is_moved):
            sform = None
    if (affine := qform if sform is None else sform) is None:
        raise UnfitInputError(f"{path.name} states no orientation, so left cannot be told from right.")
    affine = with_orthogonal_axes(path, affine)
    sizes, stated = np.linalg.norm(affine[:, :3], axis=0), np.abs(header["pixdim"][1:4])
    if not np.allclose(sizes, stated, rtol=0.005):
        in_sform, in_pixdim = (" × ".join(f"{size:.4g}" for size in each) for each in (sizes, stated))
        raise UnfitInputError(
            f"{path.name} states two voxel sizes: {in_sform} in its sform and {in_pixdim} in its pixdim. "
            "Convert it again from the DICOM images."
        )
    return _RAS_TO_LPS @ affine * _MM_PER_UNIT.get(header["xyzt_units"] & 7, 1.0)


def _qform(header: Any) -> NDArray[np.float64]:
    quaternion = header["quatern"].astype(float)
    # As nifti1_io.c does, take a real part that is only rounding error as zero.
    real_part = np.sqrt(rest) if (rest := 1 - quaternion @ quaternion) > 1e-7 else 0.0
    steps = np.abs(header["pixdim"][1:4]) * (1, 1, -1 if header["pixdim"][0] < 0 else 1)
    rotation = Rotation.from_quat([*quaternion, real_part]).as_matrix()
    return np.column_stack([rotation * steps, header["qoffset"]])


def _check_same_directions(path: Path, qform: NDArray[np.float64], sform: NDArray[np.float64]) -> None:
    """Refuse axes that differ by 45° or more. An alignment to a template rotates them by less."""
    conflicting = {
        int(np.abs(one).argmax())
        for one, other in zip(qform.T[:3], sform.T[:3], strict=True)
        if one @ other < np.sqrt(0.5) * np.linalg.norm(one) * np.linalg.norm(other)
    }
    if conflicting:
        directions = ", and on ".join(_DIRECTIONS[axis] for axis in sorted(conflicting))
        raise UnfitInputError(
            f"{path.name} states two orientations, a qform and an sform, which disagree on {directions}. "
            "Convert it again from the DICOM images, or set the code of the wrong form to 0."
        )
