"""The whole data set of a file that the node has stored, for the web server. Long values stay on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_dataset
from pydicom.valuerep import BYTES_VR

from analyzers.dicom.part10 import CHUNK_BYTES, PIXEL_TAGS, UNDEFINED_LENGTH, VALUE_ERRORS, Part10File
from analyzers.input_checks import MAX_HEADER_BYTES

_WORD_BYTES_BY_VR = {
    **dict.fromkeys(("US", "SS", "OW", "AT"), 2),
    **dict.fromkeys(("UL", "SL", "FL", "OF", "OL"), 4),
    **dict.fromkeys(("FD", "OD", "OV", "SV", "UV"), 8),
}


class FileGoneError(Exception):
    """A stored file was removed or replaced after it was looked up."""


class DamagedFileError(Exception):
    """A stored file does not contain what its header says, or its header is too long."""


@dataclass(frozen=True)
class BulkData:
    """Where a long binary value lies in `StoredFile.stream`."""

    vr: str
    offset: int
    length: int | None  # None if encapsulated
    swap_bytes: int  # see `StoredFile.swap_bytes`


class StoredFile(Part10File):
    @property
    def dataset(self) -> Dataset:
        """Every attribute that is not in `bulk`."""
        return self._dataset_and_bulk[0]

    @property
    def bulk(self) -> dict[int, BulkData]:
        """The pixel data and other long binary values, by tag. They stay on disk until `read`."""
        return self._dataset_and_bulk[1]

    def swap_bytes(self, vr: str) -> int:
        """Return the size of the words to reverse to make a value little endian, or 1 if it already is."""
        return 1 if self._is_little_endian else _WORD_BYTES_BY_VR.get(vr, 1)

    def read(self, bulk: BulkData, start: int, end: int) -> Iterator[bytes]:
        """Yield a range of a value's bytes, in little-endian order."""
        first, stop = start - start % bulk.swap_bytes, end + -end % bulk.swap_bytes  # whole words
        self.stream.seek(bulk.offset + first)
        for at in range(first, stop, CHUNK_BYTES):
            size = min(CHUNK_BYTES, stop - at)
            if len(chunk := self.stream.read(size)) < size:
                raise EOFError
            yield to_little_endian(chunk, bulk.swap_bytes)[max(start - at, 0) : end - at]

    @cached_property
    def _dataset_and_bulk(self) -> tuple[Dataset, dict[int, BulkData]]:
        stream = cast(BinaryIO, _LimitedStream(self.stream))
        stream.seek(0 if self._is_deflated else self._start)
        is_implicit = self.syntax == uid.ImplicitVRLittleEndian
        found = read_dataset(stream, is_implicit, self._is_little_endian, defer_size=2**16)
        elements, bulk = dict(found.items()), {}
        for tag, raw in list(elements.items()):
            if not isinstance(raw, RawDataElement) or not raw.length:
                continue
            if tag in PIXEL_TAGS or (raw.value is None and _vr(raw) in BYTES_VR):
                del elements[tag]
                bulk[int(tag)] = self._locate_bulk(raw, found)
            elif raw.value is None:  # deferred for its length, but not binary
                stream.seek(raw.value_tell)
                elements[tag] = raw._replace(value=stream.read(raw.length))
        dataset, was_implicit = Dataset(elements), found.original_encoding[0]
        dataset.set_original_encoding(was_implicit, self._is_little_endian, found.original_character_set)
        return dataset, bulk

    def _locate_bulk(self, raw: RawDataElement, dataset: Dataset) -> BulkData:
        swap_bytes = self.swap_bytes(_vr(raw))
        if raw.tag in PIXEL_TAGS and swap_bytes > 1:
            swap_bytes = max(swap_bytes, (dataset.get("BitsAllocated") or 0) // 8)
        length = None if raw.length == UNDEFINED_LENGTH else raw.length
        return BulkData(_vr(raw), raw.value_tell, length, swap_bytes)


@contextmanager
def open_stored_file(path: Path) -> Iterator[StoredFile]:
    """Open a file. Failures, also within the block, become `FileGoneError` or `DamagedFileError`."""
    try:
        with path.open("rb") as file:
            yield StoredFile(file)
    except FileNotFoundError:
        raise FileGoneError("The object has just been removed or replaced.") from None
    except VALUE_ERRORS as error:  # not chained, since their messages can quote patient data
        message = f"The stored file {path.name} cannot be read ({type(error).__name__})."
        raise DamagedFileError(message) from None


def to_little_endian(value: bytes, swap_bytes: int) -> bytes:
    if swap_bytes == 1 or len(value) % swap_bytes:
        return value
    return np.frombuffer(value, f"u{swap_bytes}").byteswap().tobytes()


def _vr(raw: RawDataElement) -> str:
    """If the dictionary offers a choice, such as "OB or OW", the last one applies to implicit VR."""
    try:
        return raw.VR or dictionary_VR(raw.tag)[-2:]
    except KeyError:
        return "UN"


class _LimitedStream:
    """Refuses to read more than MAX_HEADER_BYTES in total, since all that pydicom reads stays in memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._left_bytes = stream, MAX_HEADER_BYTES
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        self._left_bytes -= size
        if self._left_bytes < 0:
            raise DamagedFileError(f"An object's header is past the limit of {MAX_HEADER_BYTES >> 20} MiB.")
        return self._stream.read(size)
