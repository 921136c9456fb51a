"""Compares two files with the same SOP Instance UID, however each is encoded."""

import filecmp
import hashlib
import logging
import multiprocessing
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from analyzers.dicom.correction_tags import tags_digest
from analyzers.dicom.decoding import PixelFormat, PixelWords, read_all_frames
from analyzers.dicom.instances import Instance, read_instance
from analyzers.dicom.part10 import PixelLocation, UnreadableFileError, parse_file
from analyzers.errors import UnfitInputError
from analyzers.protocol import Analyzer, correction_tags_of
from node.ledger.images import DuplicateKind
from node.monitoring import log_to_stderr

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 120.0
TRIES = 2  # the process may have died for another reason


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
    return decode_alike(first, second)


def _compare_in_study(path: Path, resent: Instance, analyzers: Sequence[Analyzer]) -> DuplicateKind:
    if filecmp.cmp(path, resent.path, shallow=False):
        return DuplicateKind.SAME
    if not is_same_image(stored := _read_whole(path), resent):
        return DuplicateKind.UNRELATED
    if stored.patient != resent.patient:
        return DuplicateKind.OTHER_PATIENT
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


class Decoder:
    """Decodes pixels in a child process, so that a codec that crashes or hangs cannot stop the node.

    The process starts when it is first needed, and ends with this one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def decode_alike(self, first: Instance, second: Instance) -> bool:
        """Say whether two files are known to decode to the same pixels."""
        with self._lock:
            for _ in range(TRIES):
                if (answer := self._try_once(first, second)) is not None:
                    return answer
        log.warning(
            "The codec crashed or hung on image %s, so both copies are kept.", second.sop_instance_uid
        )
        return False

    def _try_once(self, first: Instance, second: Instance) -> bool | None:
        process, pipe = self._running = self._running or _start()
        with suppress(EOFError, OSError):
            pipe.send((first, second))
            if pipe.poll(TIMEOUT_SECONDS):
                return bool(pipe.recv())
        process.kill()
        process.join()
        pipe.close()
        self._running = None
        return None


decode_alike = Decoder().decode_alike


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    pipe, child_end = context.Pipe()
    process = context.Process(target=_serve, args=(child_end,), name="decoder", daemon=True)
    with child_end:
        process.start()
    return process, pipe


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal signals the whole group
    log_to_stderr(logging.WARNING)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_are_alike(*pipe.recv()))


def _are_alike(first: Instance, second: Instance) -> bool:
    pairs = zip_longest(_frames(first), _frames(second), fillvalue=np.empty(0, np.uint16))
    try:
        return all(np.array_equal(one, other) for one, other in pairs)
    except (UnfitInputError, UnreadableFileError):
        return False


def _frames(instance: Instance) -> Iterator[PixelWords]:
    """Mask the bits above BitsStored, which codecs fill differently."""
    assert instance.pixel_data
    header = parse_file(instance.path).header
    used_bits = 2 ** min(header.binary("BitsStored") or 16, 16) - 1
    for frame in read_all_frames(instance.path, instance.pixel_data, PixelFormat.of(header)):
        yield frame & used_bits
