"""A DICOM radiograph as a radiologist sees it: head up, bones white, the patient's left on the right."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.pixels.processing import convert_color_space

from analyzers.dicom.decoding import PixelFormat, PixelWords, read_single_frame
from analyzers.dicom.headers import Header
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import CUT_SHORT, PixelLocation
from analyzers.dicom.paths import file_message
from analyzers.errors import UnfitInputError
from analyzers.geometry import Floats
from analyzers.radiograph.frontal_check import ImageClassification, classify_image
from analyzers.radiograph.voi_lut import stretched, to_greys

_SQUEEZES = (0.25, 0.99)  # a pixel's shorter side over its longer: less is a mistake, and more is square


@dataclass(frozen=True)
class Radiograph:
    picture: Floats  # (rows, columns) of square pixels, from 0 for black to 1 for white
    sight: ImageClassification
    warnings: tuple[str, ...]


def read_radiograph(instance: Instance, header: Header) -> Radiograph:
    if instance.damage:
        raise UnfitInputError(instance.damage)
    words, warnings = read_samples(instance.path, header, instance.pixel_data), []
    photometric = header.code("PhotometricInterpretation")
    picture, is_window_unusable = (
        to_greys(words, header) if photometric in MONOCHROME else (stretched(words), False)
    )
    if is_window_unusable:
        warnings.append("The image's window hides the anatomy, so its whole range of values was used.")
    if is_inverse := photometric == "MONOCHROME1":
        picture = 1 - picture
    picture = np.ascontiguousarray(_upright(_with_square_pixels(picture, header), header))
    sight = classify_image(picture)
    if header.code("PresentationLUTShape") == ("IDENTITY" if is_inverse else "INVERSE"):
        warnings.append("The image's tags disagree on whether bone is white, so its pixels decided.")
        if sight.is_negative:
            picture, sight = 1 - picture, ImageClassification(sight.subject, sight.quarter_turns)
    return Radiograph(picture, sight, tuple(warnings))


def describe_pixels(header: Header) -> str:
    """Lengths hold in the patient only where PixelSpacing was calibrated (PS3.3 10.7)."""
    spacing, at_detector = _pair(header, "PixelSpacing"), _pair(header, "ImagerPixelSpacing")
    if not (sizes_mm := spacing or at_detector):
        return ""
    size = " × ".join(dict.fromkeys(f"{size_mm:.3g}" for size_mm in sizes_mm))
    return f"{size} mm pixels{' at the detector' if sizes_mm == at_detector else ''}"


def _pair(header: Header, keyword: str) -> tuple[float, ...]:
    values = header.numbers(keyword)
    return values if len(values) == 2 and min(values) > 0 else ()


def _with_square_pixels(picture: Floats, header: Header) -> Floats:
    keywords = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
    sides = next(filter(None, (_pair(header, keyword) for keyword in keywords)), (1, 1))
    if not _SQUEEZES[0] <= min(sides) / max(sides) <= _SQUEEZES[1]:
        return picture
    rows, columns = np.ceil(np.multiply(picture.shape, sides) / max(sides)).astype(int).tolist()
    return np.array(Image.fromarray(picture).resize((columns, rows), Image.Resampling.BILINEAR))


def _upright(picture: Floats, header: Header) -> Floats:
    """PatientOrientation names the side of the patient towards which rows, and then columns, run."""
    directions = "".join(each.strip()[:1] for each in header.code("PatientOrientation").upper().split("\\"))
    if directions in ("FL", "FR", "HL", "HR"):
        picture, directions = picture.T, directions[::-1]
    if directions in ("LH", "RH"):
        picture = picture[::-1]
    return picture[:, ::-1] if directions in ("RF", "RH") else picture


# MERGED: One grey value for each pixel of a radiograph, however it is stored.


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
