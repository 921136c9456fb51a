"""Compares two files with the same SOP Instance UID, however each is encoded."""

import filecmp
import hashlib
import logging
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from analyzers.dicom.correction_tags import tags_digest
from analyzers.dicom.decoding import read_used_bits
from analyzers.dicom.instances import Instance, read_instance
from analyzers.dicom.part10 import PixelLocation, UnreadableFileError
from analyzers.errors import UnfitInputError
from analyzers.protocol import Analyzer, correction_tags_of
from node.intake.codec_process import CodecProcess
from node.ledger.images import DuplicateKind
from node.patients import is_clerical_change

log = logging.getLogger(__name__)

CODECS = CodecProcess()


def compare(
    stored: Path, resent: Instance, analyzers: Sequence[Analyzer], *, in_same_study: bool
) -> DuplicateKind:
    """Compare a received image with a stored file, which retention may free at any moment."""
    try:
        if in_same_study:
            return _compare_in_study(stored, resent, analyzers)
        # A UID may have been reused, so only the pixels prove that a file in another study is this image.
        is_moved = resent.pixel_data and is_same_image(_read_whole(stored), resent)
    except (FileNotFoundError, UnreadableFileError):
        return DuplicateKind.COPY_UNREADABLE if in_same_study else DuplicateKind.UNRELATED
    return DuplicateKind.MOVED if is_moved else DuplicateKind.UNRELATED


def is_same_image(first: Instance, second: Instance) -> bool:
    """Compare geometry and pixels. Pixels that cannot be decoded are not known to be the same."""
    if _geometry(first) != _geometry(second):
        return False
    if first.pixel_data is None or second.pixel_data is None:
        return first.pixel_data == second.pixel_data
    # After a patient merge only the header differs, and the pixels may be of a kind that we never decode.
    if _digest_from_pixels(first.path, first.pixel_data) == _digest_from_pixels(
        second.path, second.pixel_data
    ):
        return True
    return _decode_alike(first, second)


def _compare_in_study(path: Path, resent: Instance, analyzers: Sequence[Analyzer]) -> DuplicateKind:
    if filecmp.cmp(path, resent.path, shallow=False):
        return DuplicateKind.SAME
    if not is_same_image(stored := _read_whole(path), resent):
        return DuplicateKind.UNRELATED
    if stored.patient != resent.patient:
        is_clerical = is_clerical_change(stored.patient, resent.patient)
        return DuplicateKind.OTHER_TAGS if is_clerical else DuplicateKind.OTHER_PATIENT
    keywords = [keyword for analyzer in analyzers for keyword in correction_tags_of(analyzer, resent)]
    is_same = tags_digest(stored, keywords) == tags_digest(resent, keywords)
    return DuplicateKind.SAME if is_same else DuplicateKind.OTHER_TAGS


def _read_whole(path: Path) -> Instance:
    if (instance := read_instance(path)).damage:
        raise UnreadableFileError(instance.damage)
    return instance


def _geometry(instance: Instance) -> list[object]:
    return [(s.position_lps_mm, s.plane, s.encoding.slope, s.encoding.intercept) for s in instance.slices]


def _digest_from_pixels(path: Path, stored: PixelLocation) -> bytes:
    with path.open("rb") as file:
        file.seek(stored.offset if stored.deflated_from is None else 0)
        return hashlib.file_digest(file, "sha256").digest()


def _decode_alike(first: Instance, second: Instance) -> bool:
    if (answer := CODECS.call(_are_alike, first, second)) is None:
        log.warning(
            "The codec crashed or hung on image %s, so both copies are kept.", second.sop_instance_uid
        )
    return bool(answer)


def _are_alike(first: Instance, second: Instance) -> bool:
    pairs = zip_longest(read_used_bits(first), read_used_bits(second), fillvalue=np.empty(0, np.uint16))
    try:
        return all(np.array_equal(one, other) for one, other in pairs)
    except (UnfitInputError, UnreadableFileError):
        return False
