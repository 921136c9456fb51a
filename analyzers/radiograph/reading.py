"""A DICOM radiograph as a radiologist sees it: head up, bones white, the patient's left on the right."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from analyzers.dicom.headers import Header
from analyzers.dicom.instances import Instance
from analyzers.errors import UnfitInputError
from analyzers.geometry import Floats
from analyzers.radiograph.check import Sight, look_at
from analyzers.radiograph.greys import stretched, to_greys
from analyzers.radiograph.samples import MONOCHROME, read_samples

_SQUEEZES = (0.25, 0.99)  # a pixel's shorter side over its longer: less is a mistake, and more is square


@dataclass(frozen=True)
class Radiograph:
    picture: Floats  # (rows, columns) of square pixels, from 0 for black to 1 for white
    sight: Sight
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
    sight = look_at(picture)
    if header.code("PresentationLUTShape") == ("IDENTITY" if is_inverse else "INVERSE"):
        warnings.append("The image's tags disagree on whether bone is white, so its pixels decided.")
        if sight.is_negative:
            picture, sight = 1 - picture, Sight(sight.subject, sight.quarter_turns)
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
