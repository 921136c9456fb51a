"""Reads a DICOM radiograph as a viewer shows it: head up, bones white, the patient's left on the right."""

from dataclasses import dataclass, replace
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
from analyzers.radiograph.voi_lut import apply_luts, stretch_contrast

MAX_SIDE_PX = 8192  # a 43 cm detector with 0.1 mm pixels has 4,300

_MONOCHROME = ("MONOCHROME1", "MONOCHROME2")
_SAMPLES_PER_PIXEL = dict.fromkeys((*_MONOCHROME, "PALETTE COLOR"), 1) | dict.fromkeys(
    ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"), 3
)
_DECODED_AS_RGB = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
# Lossy compression makes a grey pixel's channels differ a little. This is a fraction of the brightest value.
_MAX_GREY_CHANNEL_SPREAD = 0.08
_MAX_COLOURED_FRACTION = 1e-4
# A pixel's shorter side over its longer. A lower ratio is taken as a wrong tag, and a higher one as square.
_RESAMPLED_ASPECT_RATIOS = (0.25, 0.99)


@dataclass(frozen=True)
class Radiograph:
    picture: Floats  # (rows, columns) of square pixels, from 0 (black) to 1 (white)
    classification: ImageClassification
    warnings: tuple[str, ...]


def read_radiograph(instance: Instance, header: Header) -> Radiograph:
    if instance.damage:
        raise UnfitInputError(instance.damage)
    words, warnings = _read_grey_pixels(instance.path, header, instance.pixel_data), []
    photometric = header.code("PhotometricInterpretation")
    picture, is_window_unusable = (
        apply_luts(words, header) if photometric in _MONOCHROME else (stretch_contrast(words), False)
    )
    if is_window_unusable:
        warnings.append("The image's window hides the anatomy, so its whole range of values was used.")
    if is_inverse := photometric == "MONOCHROME1":
        picture = 1 - picture
    picture = np.ascontiguousarray(_apply_orientation(_with_square_pixels(picture, header), header))
    classification = classify_image(picture)
    if header.code("PresentationLUTShape") == ("IDENTITY" if is_inverse else "INVERSE"):
        warnings.append("The tags disagree on whether bone is white, so this was judged from the image.")
        if classification.is_negative:
            picture, classification = 1 - picture, replace(classification, is_negative=False)
    return Radiograph(picture, classification, tuple(warnings))


def describe_pixel_size(header: Header) -> str:
    """The size applies at the detector, unless PixelSpacing was calibrated to the patient (PS3.3 10.7)."""
    spacing, at_detector = (
        _positive_pair(header, "PixelSpacing"),
        _positive_pair(header, "ImagerPixelSpacing"),
    )
    if not (sizes_mm := spacing or at_detector):
        return ""
    size = " × ".join(dict.fromkeys(f"{size_mm:.3g}" for size_mm in sizes_mm))
    return f"{size} mm pixels{' at the detector' if sizes_mm == at_detector else ''}"


def check_matrix_size(path: Path, rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_SIDE_PX:
        problem = f"has a matrix of {rows} × {columns}, over the limit of {MAX_SIDE_PX} × {MAX_SIDE_PX}"
        raise UnfitInputError(file_message(path, problem))


def rgb_to_grey(path: Path, rgb: PixelWords) -> PixelWords:
    """Return one channel of a grey image that is stored as RGB. Decline an image with real colour."""
    red, green, blue = np.moveaxis(rgb, 2, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    if np.mean(spread > _MAX_GREY_CHANNEL_SPREAD * rgb.max()) > _MAX_COLOURED_FRACTION:
        problem = "is in colour, or has a colour overlay: send the plain radiograph"
        raise UnfitInputError(file_message(path, problem))
    return np.asarray(green, np.uint16)


def _read_grey_pixels(path: Path, header: Header, location: PixelLocation | None) -> PixelWords:
    if location is None:
        raise UnfitInputError(file_message(path, CUT_SHORT))
    pixel_format, photometric = _checked_format(path, header), header.code("PhotometricInterpretation")
    if photometric == "YBR_FULL_422" and location.length is not None:
        samples = _read_ybr_422(path, location, pixel_format)
    else:
        samples = read_single_frame(path, location, pixel_format)
    if photometric in _MONOCHROME:
        return samples[..., 0]
    if photometric == "PALETTE COLOR":
        samples = _apply_palette(path, header, samples[..., 0])
    elif photometric.startswith("YBR_FULL") and location.transfer_syntax not in _DECODED_AS_RGB:
        samples = convert_color_space(samples.astype(np.uint8), "YBR_FULL", "RGB")
    return rgb_to_grey(path, samples)


def _checked_format(path: Path, header: Header) -> PixelFormat:
    pixel_format = PixelFormat.of(header)
    check_matrix_size(path, pixel_format.rows, pixel_format.columns)
    if pixel_format.frames != 1:
        raise UnfitInputError(
            file_message(path, f"has {pixel_format.frames} frames, and a radiograph has one")
        )
    if (
        not pixel_format.rows * pixel_format.columns
        or header.binary("BitsAllocated") not in (8, 16)
        or _SAMPLES_PER_PIXEL.get(header.code("PhotometricInterpretation")) != pixel_format.samples
    ):
        raise UnfitInputError(file_message(path, "has a pixel format that is not supported for radiographs"))
    return pixel_format


def _read_ybr_422(path: Path, location: PixelLocation, pixel_format: PixelFormat) -> PixelWords:
    """Each two pixels are stored as Y, Y, Cb, Cr (PS3.3 C.7.6.3.1.2)."""
    as_pairs = PixelFormat(pixel_format.rows, (pixel_format.columns + 1) // 2, 1, 1, samples=4)
    pairs = read_single_frame(path, location, as_pairs)
    return pairs[..., [0, 2, 3, 1, 2, 3]].reshape(pixel_format.rows, -1, 3)


def _apply_palette(path: Path, header: Header, indices: PixelWords) -> PixelWords:
    tables = [header.words(f"{colour}PaletteColorLookupTableData") for colour in ("Red", "Green", "Blue")]
    descriptor = header.words("RedPaletteColorLookupTableDescriptor")
    if len(descriptor) != 3 or set(map(len, tables)) != {descriptor[0] or 2**16}:
        raise UnfitInputError(file_message(path, "has a colour palette that cannot be read"))
    return np.array(tables, np.uint16).T.take(indices.astype(np.int32) - descriptor[1], axis=0, mode="clip")


def _positive_pair(header: Header, keyword: str) -> tuple[float, ...]:
    values = header.numbers(keyword)
    return values if len(values) == 2 and min(values) > 0 else ()


def _with_square_pixels(picture: Floats, header: Header) -> Floats:
    keywords = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
    sides = next(filter(None, (_positive_pair(header, keyword) for keyword in keywords)), (1, 1))
    if not _RESAMPLED_ASPECT_RATIOS[0] <= min(sides) / max(sides) <= _RESAMPLED_ASPECT_RATIOS[1]:
        return picture
    rows, columns = np.ceil(np.multiply(picture.shape, sides) / max(sides)).astype(int).tolist()
    return np.array(Image.fromarray(picture).resize((columns, rows), Image.Resampling.BILINEAR))


def _apply_orientation(picture: Floats, header: Header) -> Floats:
    """PatientOrientation gives the anatomical direction of the rows and of the columns. Make it L, F."""
    directions = "".join(each.strip()[:1] for each in header.code("PatientOrientation").upper().split("\\"))
    if directions in ("FL", "FR", "HL", "HR"):
        picture, directions = picture.T, directions[::-1]
    if directions in ("LH", "RH"):
        picture = picture[::-1]
    return picture[:, ::-1] if directions in ("RF", "RH") else picture
