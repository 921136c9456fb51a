"""One grey value for each pixel of a radiograph, however it is stored."""

from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.pixels.processing import convert_color_space

from analyzers.dicom.decoding import PixelFormat, PixelWords, read_single_frame
from analyzers.dicom.headers import Header
from analyzers.dicom.part10 import CUT_SHORT, PixelLocation
from analyzers.dicom.paths import file_message
from analyzers.errors import UnfitInputError

MAX_SIDE = 8192  # a 43 cm detector with 0.1 mm pixels has 4,300
MONOCHROME = ("MONOCHROME1", "MONOCHROME2")

_SAMPLES = dict.fromkeys((*MONOCHROME, "PALETTE COLOR"), 1) | dict.fromkeys(
    ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"), 3
)
_DECODED_AS_RGB = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_GREY_SPREAD = 0.08  # between a grey pixel's channels, of the brightest value; compression makes some
_STRAY_COLOUR_SHARE = 1e-4


def read_samples(path: Path, header: Header, stored: PixelLocation | None) -> PixelWords:
    if stored is None:
        raise UnfitInputError(file_message(path, CUT_SHORT))
    matrix, photometric = _matrix(path, header), header.code("PhotometricInterpretation")
    if photometric == "YBR_FULL_422" and stored.length is not None:
        samples = _read_subsampled(path, stored, matrix)
    else:
        samples = read_single_frame(path, stored, matrix)
    if photometric in MONOCHROME:
        return samples[..., 0]
    if photometric == "PALETTE COLOR":
        samples = _from_palette(path, header, samples[..., 0])
    elif photometric.startswith("YBR_FULL") and stored.transfer_syntax not in _DECODED_AS_RGB:
        samples = convert_color_space(samples.astype(np.uint8), "YBR_FULL", "RGB")
    return to_grey(path, samples)


def check_size(path: Path, rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_SIDE:
        fault = f"has a matrix of {rows} × {columns}, past the limit of {MAX_SIDE} × {MAX_SIDE}"
        raise UnfitInputError(file_message(path, fault))


def to_grey(path: Path, rgb: PixelWords) -> PixelWords:
    red, green, blue = np.moveaxis(rgb, 2, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    if np.mean(spread > _GREY_SPREAD * rgb.max()) > _STRAY_COLOUR_SHARE:
        raise UnfitInputError(
            file_message(path, "is in colour, or has a colour overlay: send the plain radiograph")
        )
    return np.asarray(green, np.uint16)


def _matrix(path: Path, header: Header) -> PixelFormat:
    matrix = PixelFormat.of(header)
    check_size(path, matrix.rows, matrix.columns)
    if matrix.frames != 1:
        raise UnfitInputError(file_message(path, f"has {matrix.frames} frames, and a radiograph has one"))
    if (
        not matrix.rows * matrix.columns
        or header.binary("BitsAllocated") not in (8, 16)
        or _SAMPLES.get(header.code("PhotometricInterpretation")) != matrix.samples
    ):
        raise UnfitInputError(file_message(path, "does not describe its pixels as those of a radiograph"))
    return matrix


def _read_subsampled(path: Path, stored: PixelLocation, matrix: PixelFormat) -> PixelWords:
    """Two pixels are stored as Y, Y, Cb, Cr (PS3.3 C.7.6.3.1.2)."""
    pairs = read_single_frame(
        path, stored, PixelFormat(matrix.rows, (matrix.columns + 1) // 2, 1, 1, samples=4)
    )
    return pairs[..., [0, 2, 3, 1, 2, 3]].reshape(matrix.rows, -1, 3)


def _from_palette(path: Path, header: Header, indices: PixelWords) -> PixelWords:
    tables = [header.words(f"{colour}PaletteColorLookupTableData") for colour in ("Red", "Green", "Blue")]
    descriptor = header.words("RedPaletteColorLookupTableDescriptor")
    if len(descriptor) != 3 or set(map(len, tables)) != {descriptor[0] or 2**16}:
        raise UnfitInputError(file_message(path, "has a colour palette that cannot be read"))
    return np.array(tables, np.uint16).T.take(indices.astype(np.int32) - descriptor[1], axis=0, mode="clip")
