"""One pass over a file: its header, where its pixels lie, and whether it is whole."""

import io
import os
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException
from pydicom.filereader import data_element_generator, read_dataset
from pydicom.valuerep import BYTES_VR

from analyzers.dicom.codestreams import describe_codestream
from analyzers.dicom.headers import PARSING_ERRORS, Element, Header, interned
from analyzers.dicom.paths import archive_of, display_path, file_message, is_archive
from analyzers.input_checks import MAX_HEADER_BYTES
from analyzers.volume_headers import format_of

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CUT_SHORT = "is cut short or damaged"

_PIXEL_DATA, _FIRST_PIXEL_TAG = 0x7FE00010, 0x7FE00008
_BITS_ALLOCATED, _END_OF_IMAGE_GROUP = 0x00280100, 0x0028FFFF
_DOCUMENT_TITLE = 0x0040A043
_ITEM, _SEQUENCE_END = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_PREAMBLE_BYTES = 128
_FIRST_READ_BYTES = 16 * 2**10  # holds most headers
_FIRST_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x20]\x00")  # of a file with no preamble
_DICOM_SUFFIX = re.compile(r"(\.(dcm|dicom|ima|\d+))?", re.IGNORECASE)


class UnreadableFileError(Exception):
    """A file cannot be placed in a study. The message names it and says why."""

    def __init__(self, message: str, is_damaged: bool = False) -> None:
        super().__init__(message)
        self.is_damaged = is_damaged  # it may be a lost image, rather than a stray file


@dataclass(frozen=True, slots=True)
class PixelLocation:
    """Where a file's pixels lie, so that its header is never parsed again."""

    transfer_syntax: str
    file_bytes: int
    offset: int  # in the file, or in the inflated data set
    length: int | None = None  # None where encapsulated
    deflated_from: int | None = None
    is_lossy: bool = False


@dataclass(frozen=True)
class ParsedFile:
    meta: Header
    header: Header
    pixel_data: PixelLocation | None = None
    fault: str | None = None  # if so, `header` holds what came before it


def parse_file(path: Path) -> ParsedFile:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise UnreadableFileError(file_message(path, "is not a regular file"))
        with path.open("rb") as file:
            file.seek(_start_of_elements(file.read(_PREAMBLE_BYTES + 4), path))
            return _read_data_set(file, _read_meta(file), status.st_size)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
        raise UnreadableFileError(file_message(path, fault), is_damaged=_is_named_as_dicom(path)) from error


def inflate(file: BinaryIO, start: int, max_bytes: int) -> bytearray:
    """Return the beginning of a deflated data set, as far as it is intact."""
    file.seek(start)
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
    with suppress(zlib.error):
        while len(inflated) < max_bytes and not inflater.eof and (chunk := file.read(4096)):
            inflated += inflater.decompress(chunk, max_bytes - len(inflated))
    return inflated


def _start_of_elements(beginning: bytes, path: Path) -> int:
    for start in (_PREAMBLE_BYTES, 0):
        if beginning.startswith(b"DICM", start):
            return start + 4
    if _FIRST_TAG.match(beginning):
        return 0
    if not any(beginning[:_PREAMBLE_BYTES]) and _is_named_as_dicom(path):
        raise UnreadableFileError(file_message(path, "is empty or cut short"), is_damaged=True)
    raise UnreadableFileError(file_message(path, _why_not_dicom(path)))


def _why_not_dicom(path: Path) -> str:
    if archive_of(path) and is_archive(display_path(path)):
        return "is an archive inside an archive. Unpack the outer one, and give its folder"
    if kind := format_of(display_path(path)):
        first_step = "unpack it and " if archive_of(path) else ""
        return f"is not DICOM. To analyse a {kind} scan, {first_step}give the path of the file itself"
    return "is not DICOM"


def _is_named_as_dicom(path: Path) -> bool:
    return _DICOM_SUFFIX.fullmatch(display_path(path).suffix) is not None


def _read_meta(file: BinaryIO) -> Header:
    """Read group 2, if there is one, and leave the file at the data set."""
    start, stream = file.tell(), BytesIO(file.read(_FIRST_READ_BYTES))
    elements: dict[int, Element] = {}
    _parse(stream, elements, True, lambda tag, vr, length: tag >> 16 != 2)
    file.seek(start + stream.tell())
    return Header(elements)


def _parse(
    stream: BytesIO,
    elements: dict[int, Element],
    is_little_endian: bool,
    stop_when: Callable[[int, str | None, int], bool],
) -> None:
    """Collect whole elements until told to stop, or until the bytes end or make no sense."""
    # Files misstate whether their VRs are explicit, so look.
    is_implicit = not re.fullmatch(rb"[A-Z]{2}", stream.getvalue()[4:6])
    with suppress(*PARSING_ERRORS):
        for element in data_element_generator(stream, is_implicit, is_little_endian, stop_when):
            if not _is_cut(element):
                elements[int(element.tag)] = element


def _is_cut(element: Element) -> bool:
    return isinstance(element, RawDataElement) and len(element.value or b"") != element.length


class _HeaderPass:
    """The elements before the pixels, from the first bytes of a data set."""

    def __init__(self, beginning: bytes, is_little_endian: bool) -> None:
        self.elements: dict[int, Element] = {}
        self.is_finished = False
        self.bytes_read = len(beginning)
        self.pixels: tuple[int, int] | None = None  # offset and length
        self._stream = BytesIO(beginning)
        _parse(self._stream, self.elements, is_little_endian, self._stop_when)

    def _stop_when(self, base_tag: int, vr: str | None, length: int) -> bool:
        tag = int(base_tag)  # pydicom's tags compare slowly
        if tag <= _END_OF_IMAGE_GROUP:
            return tag == length == 0  # zeros, where an interrupted copy never wrote
        if tag == _PIXEL_DATA:
            self.pixels = (self._stream.tell(), length)
        self.is_finished = tag >= _FIRST_PIXEL_TAG or not (
            _BITS_ALLOCATED in self.elements or self._wants(tag)
        )
        return self.is_finished

    def _wants(self, tag: int) -> bool:
        """A report or a structure set may be long, and has no pixels. A key object is known by its title."""
        return tag <= _DOCUMENT_TITLE and Header(self.elements).code("Modality") == "KO"


def _read_data_set(file: BinaryIO, meta: Header, file_bytes: int) -> ParsedFile:
    syntax, start = interned(meta.code("TransferSyntaxUID") or uid.ImplicitVRLittleEndian), file.tell()
    found = _read_header(file, start, syntax)
    header = Header(found.elements)
    if found.pixels is not None:
        pixel_data = _locate_pixels(file, start, syntax, file_bytes, *found.pixels)
        return ParsedFile(meta, header, pixel_data, None if _is_whole(file, pixel_data) else CUT_SHORT)
    if found.is_finished:
        return ParsedFile(meta, header)
    if found.bytes_read == MAX_HEADER_BYTES:
        return ParsedFile(meta, header, fault=f"has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB")
    return ParsedFile(meta, header, fault=CUT_SHORT if _needs_pixels(header) else None)


def _needs_pixels(header: Header) -> bool:
    name = uid.UID(header.code("SOPClassUID")).name
    return "BitsAllocated" in header or "Image Storage" in name or name == "Segmentation Storage"


def _locate_pixels(
    file: BinaryIO, start: int, syntax: str, file_bytes: int, offset: int, length: int
) -> PixelLocation:
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return PixelLocation(syntax, file_bytes, offset, length, deflated_from=start)
    if length != _UNDEFINED_LENGTH:
        return PixelLocation(syntax, file_bytes, start + offset, length)
    return PixelLocation(syntax, file_bytes, start + offset, is_lossy=_is_lossy(file, start + offset, syntax))


def _is_whole(file: BinaryIO, stored: PixelLocation) -> bool:
    if stored.length is None:
        return _has_all_fragments(file, stored.offset)
    if stored.deflated_from is None:
        return stored.offset + stored.length <= stored.file_bytes
    end = min(stored.offset + stored.length, MAX_HEADER_BYTES)  # a later cut shows when pixels are read
    return len(inflate(file, stored.deflated_from, end)) == end


def _read_header(file: BinaryIO, start: int, syntax: str) -> _HeaderPass:
    """Parse ever more of the data set, until it holds the header."""
    size = _FIRST_READ_BYTES
    while True:
        file.seek(start)
        is_deflated = syntax == uid.DeflatedExplicitVRLittleEndian
        beginning = bytes(inflate(file, start, size)) if is_deflated else file.read(size)
        found = _HeaderPass(beginning, syntax != uid.ExplicitVRBigEndian)
        if found.is_finished or len(beginning) < size or size == MAX_HEADER_BYTES:
            return found
        size = min(16 * size, MAX_HEADER_BYTES)


def _has_all_fragments(file: BinaryIO, offset: int) -> bool:
    file.seek(offset)
    while (tag := _skip_item(file)) == _ITEM:
        pass
    return tag == _SEQUENCE_END


def _skip_item(file: BinaryIO) -> bytes | None:
    """Step over an item of encapsulated pixel data, and return its tag."""
    if len(item := file.read(8)) < 8:
        return None
    file.seek(struct.unpack_from("<L", item, 4)[0], os.SEEK_CUR)
    return item[:4]


def _is_lossy(file: BinaryIO, offset: int, syntax: str) -> bool:
    """Ask the first frame, since several transfer syntaxes allow both kinds of compression."""
    file.seek(offset)
    _skip_item(file)  # the table of offsets
    if codestream := describe_codestream(file.read(4096)[8:]):
        return codestream.is_lossy
    return "Lossless" not in uid.UID(syntax).name or syntax == uid.JPEGLSNearLossless


# MERGED: A stored file, opened for reading. Its pixels and other bulk data stay on the disk.


CHUNK_BYTES = 2**18
PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)  # integers, floats and doubles
VALUE_ERRORS = (*PARSING_ERRORS, AttributeError, OverflowError, BytesLengthException, zlib.error)

_NO_LENGTH = 0xFFFFFFFF
_WORD_BYTES = {
    **dict.fromkeys(("US", "SS", "OW", "AT"), 2),
    **dict.fromkeys(("UL", "SL", "FL", "OF", "OL"), 4),
    **dict.fromkeys(("FD", "OD", "OV", "SV", "UV"), 8),
}


class FileGoneError(Exception):
    """A file was removed or replaced after the ledger named it."""


class DamagedFileError(Exception):
    """A stored file does not hold what its header says, or has too long a header."""


@dataclass(frozen=True)
class BulkData:
    """Where a binary value lies in a data set."""

    vr: str
    offset: int
    length: int | None  # None where encapsulated
    swap_bytes: int  # the size of the words whose bytes must be reversed to be little endian; else 1


def read_meta(file: BinaryIO) -> Dataset:
    """Read group 2, if there is one, and leave the file at the data set."""
    beginning = file.read(132)
    file.seek(next((start + 4 for start in (128, 0) if beginning.startswith(b"DICM", start)), 0))
    return read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)


def to_little_endian(value: bytes, swap_bytes: int) -> bytes:
    if swap_bytes == 1 or len(value) % swap_bytes:
        return value
    return np.frombuffer(value, f"u{swap_bytes}").byteswap().tobytes()


class Part10File:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.meta = file, read_meta(file)
        self.syntax = uid.UID(self.meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
        is_deflated = self.syntax == uid.DeflatedExplicitVRLittleEndian
        self.stream: BinaryIO = io.BufferedReader(_Inflated(file), CHUNK_BYTES) if is_deflated else file

    @cached_property
    def _contents(self) -> tuple[Dataset, dict[int, BulkData]]:
        is_implicit = self.syntax == uid.ImplicitVRLittleEndian
        is_big = self.syntax == uid.ExplicitVRBigEndian
        stream = cast(BinaryIO, _Rationed(self.stream))
        found = read_dataset(stream, is_implicit, not is_big, defer_size=2**16)
        elements, bulk = dict(found.items()), {}
        for tag, raw in list(elements.items()):
            if not isinstance(raw, RawDataElement) or not raw.length:
                continue
            if tag in PIXEL_TAGS or (raw.value is None and _vr(raw) in BYTES_VR):
                del elements[tag]
                bulk[int(tag)] = self._locate(raw, found)
            elif raw.value is None:
                stream.seek(raw.value_tell)
                elements[tag] = raw._replace(value=stream.read(raw.length))
        dataset = Dataset(elements)
        dataset.set_original_encoding(found.original_encoding[0], not is_big, found.original_character_set)
        return dataset, bulk

    @property
    def dataset(self) -> Dataset:
        """Every attribute that is not in `bulk`."""
        return self._contents[0]

    @property
    def bulk(self) -> dict[int, BulkData]:
        return self._contents[1]

    def swap_bytes(self, vr: str) -> int:
        return _WORD_BYTES.get(vr, 1) if self.syntax == uid.ExplicitVRBigEndian else 1

    def read(self, bulk: BulkData, start: int, end: int) -> Iterator[bytes]:
        """Yield a range of a value's bytes, in little-endian order."""
        at, stop = start - start % bulk.swap_bytes, end + -end % bulk.swap_bytes  # whole words
        self.stream.seek(bulk.offset + at)
        while at < stop:
            size = min(CHUNK_BYTES, stop - at)
            if len(chunk := self.stream.read(size)) < size:
                raise EOFError
            yield to_little_endian(chunk, bulk.swap_bytes)[max(start - at, 0) : end - at]
            at += size

    def _locate(self, raw: RawDataElement, dataset: Dataset) -> BulkData:
        swap_bytes = self.swap_bytes(_vr(raw))
        if raw.tag in PIXEL_TAGS and swap_bytes > 1:
            swap_bytes = max(swap_bytes, (dataset.get("BitsAllocated") or 0) // 8)
        length = None if raw.length == _NO_LENGTH else raw.length
        return BulkData(_vr(raw), raw.value_tell, length, swap_bytes)


@contextmanager
def open_stored_file(path: Path) -> Iterator[Part10File]:
    try:
        with path.open("rb") as file:
            yield Part10File(file)
    except FileNotFoundError:
        raise FileGoneError("The object has just been removed or replaced.") from None
    except VALUE_ERRORS as error:  # whose messages quote values
        raise DamagedFileError(
            f"The stored file {path.name} cannot be read ({type(error).__name__})."
        ) from None


def _vr(raw: RawDataElement) -> str:
    """Where the dictionary gives a choice, its last is that of implicit VR."""
    try:
        return raw.VR or dictionary_VR(raw.tag)[-2:]
    except KeyError:
        return "UN"


class _Rationed:
    """A stream that gives only so much in all, since what a parser reads stays in memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._left_bytes = stream, MAX_HEADER_BYTES
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        self._left_bytes -= size
        if self._left_bytes < 0:
            raise DamagedFileError(
                f"An object has more than {MAX_HEADER_BYTES >> 20} MiB besides its bulk data."
            )
        return self._stream.read(size)


class _Inflated(io.RawIOBase):
    """A deflated data set, which may be a thousand times its file, and so is never held whole."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start = file, file.tell()
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        chunk = self._inflate(len(view))
        view[: len(chunk)] = chunk
        return len(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._at if whence == io.SEEK_CUR else 0)
        if target < self._at:
            self._rewind()
        while self._at < target and self._inflate(min(CHUNK_BYTES, target - self._at)):
            pass
        return self._at

    def _rewind(self) -> None:
        self._file.seek(self._start)
        self._inflater, self._at = zlib.decompressobj(-zlib.MAX_WBITS), 0

    def _inflate(self, max_bytes: int) -> bytes:
        while not self._inflater.eof:
            deflated = self._inflater.unconsumed_tail or self._file.read(2**14)
            if (chunk := self._inflater.decompress(deflated, max_bytes)) or not deflated:
                self._at += len(chunk)
                return chunk
        return b""
