"""Pixels are compared in a process of their own, so that a codec's crash or hang cannot stop the node."""

import logging
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from multiprocessing.connection import Connection

import numpy as np

from analyzers.dicom.decoding import PixelFormat, PixelWords, read_all_frames
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.errors import UnfitInputError
from node.logs import log_to_stderr

log = logging.getLogger(__name__)

LONGEST_SECONDS = 120.0
TRIES = 2  # it may have died of something else


class Decoder:
    """Starts when it is first needed, and ends with this process."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def decode_alike(self, first: Instance, second: Instance) -> bool:
        """Say whether two files are known to decode to the same pixels."""
        with self._turn:
            for _ in range(TRIES):
                if (answer := self._ask(first, second)) is not None:
                    return answer
        log.warning(
            "The codec crashed or hung on image %s, so both copies are kept.", second.sop_instance_uid
        )
        return False

    def _ask(self, first: Instance, second: Instance) -> bool | None:
        process, pipe = self._running = self._running or _start()
        with suppress(EOFError, OSError):
            pipe.send((first, second))
            if pipe.poll(LONGEST_SECONDS):
                return bool(pipe.recv())
        process.kill()
        process.join()
        pipe.close()
        self._running = None
        return None


decode_alike = Decoder().decode_alike


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(far_end,), name="decoder", daemon=True)
    with far_end:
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
    """Codecs differ in what they leave in the bits that are not stored."""
    assert instance.pixel_data
    header = parse_file(instance.path).header
    used_bits = 2 ** min(header.binary("BitsStored") or 16, 16) - 1
    for frame in read_all_frames(instance.path, instance.pixel_data, PixelFormat.of(header)):
        yield frame & used_bits
