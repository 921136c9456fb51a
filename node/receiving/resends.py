"""Whether two files with one SOP Instance UID hold the same image, however each is encoded."""

import filecmp
import hashlib
from pathlib import Path

from analyzers.dicom.instances import Instance, read_instance
from analyzers.dicom.part10 import PixelLocation, UnreadableFileError
from node.ledger.arrivals import Likeness
from node.receiving.corrections import tags_digest
from node.receiving.decoder_process import decode_alike


def likeness(stored: Path, resent: Instance, *, in_same_study: bool) -> Likeness:
    """The stored file may be freed at any moment."""
    try:
        if in_same_study:
            return _within_a_study(stored, resent)
        # Only its pixels prove that a file of another study is this image. Its UID may have been reused.
        is_moved = resent.pixel_data and is_same_image(_read_whole(stored), resent)
    except (FileNotFoundError, UnreadableFileError):
        return Likeness.LOST if in_same_study else Likeness.UNRELATED
    return Likeness.MOVED if is_moved else Likeness.UNRELATED


def is_same_image(first: Instance, second: Instance) -> bool:
    """Compare geometry and pixels. Pixels that cannot be decoded are not known to be the same."""
    if _geometry(first) != _geometry(second):
        return False
    if first.pixel_data is None or second.pixel_data is None:
        return first.pixel_data == second.pixel_data
    # After a patient merge only the header differs, and the pixels may be of a kind that we never decode.
    if _from_pixels_on(first.path, first.pixel_data) == _from_pixels_on(second.path, second.pixel_data):
        return True
    return decode_alike(first, second)


def _within_a_study(path: Path, resent: Instance) -> Likeness:
    if filecmp.cmp(path, resent.path, shallow=False):
        return Likeness.SAME
    if not is_same_image(stored := _read_whole(path), resent):
        return Likeness.UNRELATED
    if stored.patient != resent.patient:
        return Likeness.OTHER_IDENTITY
    return Likeness.SAME if tags_digest(stored) == tags_digest(resent) else Likeness.OTHER_TAGS


def _read_whole(path: Path) -> Instance:
    if (instance := read_instance(path)).damage:
        raise UnreadableFileError(instance.damage)
    return instance


def _geometry(instance: Instance) -> list[object]:
    return [(s.position_lps_mm, s.plane, s.encoding.slope, s.encoding.intercept) for s in instance.slices]


def _from_pixels_on(path: Path, stored: PixelLocation) -> bytes:
    with path.open("rb") as file:
        file.seek(stored.offset if stored.deflated_from is None else 0)
        return hashlib.file_digest(file, "sha256").digest()
