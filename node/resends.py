"""Whether two files with one SOP Instance UID hold the same image, however each is encoded."""

import filecmp
import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np

from analyzers.dicom.decoding import Matrix, Words, read_every_frame
from analyzers.dicom.files import PixelData, read_contents
from analyzers.dicom.instances import Instance
from analyzers.errors import UnfitInputError


def is_same_image(first: Instance, second: Instance) -> bool:
    """Compare geometry and pixels. Pixels that cannot be decoded are not known to be the same."""
    if filecmp.cmp(first.path, second.path, shallow=False):
        return True
    if _geometry(first) != _geometry(second):
        return False
    try:
        return _same_pixels(first, second)
    except UnfitInputError:
        return False


def _geometry(instance: Instance) -> list[object]:
    return [(s.position_lps_mm, s.plane, s.encoding.slope, s.encoding.intercept) for s in instance.slices]


def _same_pixels(first: Instance, second: Instance) -> bool:
    if first.pixel_data is None or second.pixel_data is None:
        return first.pixel_data == second.pixel_data
    # After a patient merge only the header differs, and the pixels may be of a kind that we never decode.
    if _from_pixels_on(first.path, first.pixel_data) == _from_pixels_on(second.path, second.pixel_data):
        return True
    pairs = zip_longest(_frames(first), _frames(second), fillvalue=np.empty(0, np.uint16))
    return all(np.array_equal(one, other) for one, other in pairs)


def _from_pixels_on(path: Path, stored: PixelData) -> bytes:
    with path.open("rb") as file:
        file.seek(stored.offset if stored.deflated_from is None else 0)
        return hashlib.file_digest(file, "sha256").digest()


def _frames(instance: Instance) -> Iterator[Words]:
    """Codecs differ in what they leave in the bits that are not stored."""
    assert instance.pixel_data
    header = read_contents(instance.path).header
    used_bits = 2 ** min(header.binary("BitsStored") or 16, 16) - 1
    for frame in read_every_frame(instance.path, instance.pixel_data, Matrix.of(header)):
        yield frame & used_bits
