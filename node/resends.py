"""Whether two files with one SOP Instance UID hold the same image, however each is encoded."""

import filecmp

import numpy as np
from pydicom import dcmread
from pydicom.pixels.utils import iter_pixels

from analyzers.dicom.headers import PARSING_ERRORS
from analyzers.dicom.instances import Instance


def is_same_image(first: Instance, second: Instance) -> bool:
    """Compare geometry and pixels. Pixels that cannot be decoded are not known to be the same."""
    if filecmp.cmp(first.path, second.path, shallow=False):
        return True
    if _geometry(first) != _geometry(second):
        return False
    try:
        return _same_pixels(first, second)
    except (*PARSING_ERRORS, AttributeError):
        return False


def _geometry(instance: Instance) -> list[object]:
    return [(s.position_lps_mm, s.plane, s.encoding.slope, s.encoding.intercept) for s in instance.slices]


def _same_pixels(first: Instance, second: Instance) -> bool:
    if first.pixel_data is None or second.pixel_data is None:
        return first.pixel_data == second.pixel_data
    one, other = dcmread(first.path), dcmread(second.path)
    if all(one.get(key) == other.get(key) for key in ("Rows", "Columns", "PixelRepresentation", "PixelData")):
        return True
    return all(np.array_equal(a, b) for a, b in zip(iter_pixels(one), iter_pixels(other), strict=True))
