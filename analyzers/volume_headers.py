"""Recognising NIfTI, NRRD and MetaImage files, and checking their headers, without importing SimpleITK.

ITK reads NRRD and MetaImage, but assumes an orientation where none is stated, and opens any file that a
header names. So their text headers are read here first.
"""

import mmap
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import asin, degrees, prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from analyzers.errors import UnfitInputError
from analyzers.input_checks import printable

Affine = NDArray[np.float64]  # 3×4: the steps along the file's three axes, then the first voxel, in LPS mm

NIFTI, NRRD, METAIMAGE = "NIfTI", "NRRD", "MetaImage"
MAX_VOXELS = 2**31
MAX_TEXT_HEADER_BYTES = 2**20
MAX_SKEW_DEG = 0.3  # rounding accounts for less, and a gantry tilts in steps of 0.5°

_SUFFIXES = {NIFTI: (".nii", ".nii.gz"), NRRD: (".nrrd", ".nhdr"), METAIMAGE: (".mha", ".mhd")}
# ITK converts these to LPS, and reads any other space as if it were LPS.
_NRRD_SPACES = (
    "lps", "ras", "las", "left-posterior-superior", "right-anterior-superior", "left-anterior-superior"
)  # fmt: skip
_METAIMAGE_MATRICES = {"transformmatrix", "orientation", "rotation"}


@dataclass(frozen=True)
class TextHeader:
    fields: dict[str, str]  # by lower-case name, without spaces
    data_file: Path  # the header's own file, unless the voxels are detached
    data_offset: int


def format_of(path: Path | str) -> str | None:
    return next((name for name, suffixes in _SUFFIXES.items() if str(path).lower().endswith(suffixes)), None)


def with_data_file(path: Path) -> list[Path]:
    """Return the file, followed by its data file if it is a detached header."""
    if format_of(path) not in (NRRD, METAIMAGE):
        return [path]
    try:
        return list(dict.fromkeys([path, read_text_header(path).data_file]))
    except UnfitInputError:  # the analysis will report it
        return [path]


def unreadable_error(path: Path) -> UnfitInputError:
    kind = format_of(path) or "NIfTI, NRRD or MetaImage"
    return UnfitInputError(
        f"{path.name} cannot be read as {kind}: it is cut short, damaged, or in another format."
    )


def check_size(path: Path, size: Sequence[int], is_scalar: bool) -> None:
    if len(size) != 3 or min(size) < 2 or not is_scalar:
        raise UnfitInputError(f"{path.name} is not a single three-dimensional image.")
    if prod(size) > MAX_VOXELS:
        raise UnfitInputError(f"{path.name} has {prod(size):,} voxels; the limit is {MAX_VOXELS:,}.")


def with_orthogonal_axes(path: Path, affine: Affine) -> Affine:
    """Correct the small skew that comes from rounding in a header, and refuse a real shear."""
    spacing_mm = np.linalg.norm(affine[:, :3], axis=0)
    if not (np.isfinite(affine).all() and spacing_mm.all()):
        raise UnfitInputError(f"{path.name} states no valid voxel size and position.")
    axes = affine[:, :3] / spacing_mm
    if (skew_deg := degrees(asin(min(np.abs(axes.T @ axes - np.eye(3)).max(), 1)))) > MAX_SKEW_DEG:
        raise UnfitInputError(
            f"{path.name} is sheared: its axes are {skew_deg:.1f}° from perpendicular, as after a gantry "
            "tilt. Reconstruct it without tilt."
        )
    left, _, right = np.linalg.svd(axes)  # their product is the nearest orthogonal matrix
    return np.column_stack([left @ right * spacing_mm, affine[:, 3]])


def read_text_header(path: Path) -> TextHeader:
    is_nrrd = format_of(path) == NRRD
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            text = contents[:MAX_TEXT_HEADER_BYTES].decode("latin-1")
            # MetaIO does not parse strictly by line, so it might use a second ElementDataFile anywhere.
            has_one_data_file = is_nrrd or len(re.findall(b"ElementDataFile", contents)) == 1
    except (OSError, ValueError) as error:
        raise unreadable_error(path) from error
    # NRRD's header ends at an empty line or with the file, and MetaImage's with the name of the data file.
    end = re.search(r"\n\r?\n|\Z" if is_nrrd else r"(?m)^[ \t]*ElementDataFile[ \t]*=.*\n?", text)
    has_expected_format = has_one_data_file and is_nrrd == text.startswith("NRRD")
    if end is None or end.end() == MAX_TEXT_HEADER_BYTES or not has_expected_format:
        raise unreadable_error(path)
    lines = (line.partition(": " if is_nrrd else "=") for line in re.split("[\r\n]", text[: end.end()]))
    pairs = [("".join(name.lower().split()), value.strip()) for name, _, value in lines]
    names = [value for name, value in pairs if name == ("datafile" if is_nrrd else "elementdatafile")]
    if not names or (not is_nrrd and names[0] in ("LOCAL", "Local", "local")):
        return TextHeader(dict(pairs), path, end.end())
    return TextHeader(dict(pairs), _data_file_beside(path, names), 0)


def _data_file_beside(path: Path, names: Sequence[str]) -> Path:
    name = names[0].encode("latin-1").decode(errors="replace").removeprefix("./")
    data_file = path.parent / name
    # Both formats read "LIST" and names with % as several files, and "-" as the standard input.
    if len(names) > 1 or not re.fullmatch(r"(?!LIST|-$|[~=])[^/\\:%\0]{1,255}", name):
        problem = "which is not one file in the header's own folder"
    elif not data_file.is_file():
        problem = "which is missing"
    elif data_file.resolve().parent not in (path.parent.resolve(), path.resolve().parent):
        problem = "which is a link to another folder"
    else:
        return data_file
    raise UnfitInputError(f'{path.name} keeps its voxels in "{printable(name)[:100]}", {problem}.')


def check_geometry_is_stated(path: Path, header: TextHeader) -> None:
    fields = header.fields
    if format_of(path) == NRRD:
        space = fields.get("space", "").lower().replace(" ", "-")
        is_oriented, has_voxel_size = space in _NRRD_SPACES and "spacedirections" in fields, True
    else:
        # "RAI" is MetaImage's name for the identity matrix.
        is_oriented = (
            bool(_METAIMAGE_MATRICES & fields.keys()) or fields.get("anatomicalorientation") == "RAI"
        )
        has_voxel_size = "elementspacing" in fields or "elementsize" in fields
    if not is_oriented:
        raise UnfitInputError(f"{path.name} states no orientation, so left cannot be told from right.")
    if not has_voxel_size:
        raise UnfitInputError(f"{path.name} states no voxel size.")
    units = re.findall('[^" ]+', fields.get("spaceunits", fields.get("distanceunits", "")).lower())
    if unit := next((each for each in units if each not in ("mm", "?") and "millimet" not in each), None):
        raise UnfitInputError(f'{path.name} gives lengths in "{printable(unit)[:20]}"; they must be in mm.')


def check_compressed_data(path: Path, header: TextHeader, voxels: int) -> None:
    """Verify a compressed MetaImage's checksum: ITK only prints a warning, and returns wrong voxels."""
    if not header.fields.get("compresseddata", "").startswith(("T", "t", "1")):
        return
    inflater, bytes_left = zlib.decompressobj(32 + zlib.MAX_WBITS), 8 * voxels  # zlib or gzip
    try:
        with header.data_file.open("rb") as file:
            file.seek(header.data_offset)
            while bytes_left >= 0 and not inflater.eof and (chunk := file.read(2**14)):
                bytes_left -= len(inflater.decompress(chunk))
    except (OSError, zlib.error) as error:
        raise unreadable_error(path) from error
    if not inflater.eof:
        raise unreadable_error(path)
