"""The reader of DICOM Part 10 files. It never loads pixel data, and only records where they lie.

Nothing else may inflate a received file: `dcmread` inflates all of it, even if asked for only a few tags.
`parse_file` is quick and tolerates damage: intake and analysis use it for every file.
"""

import io
import re
import stat
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException
from pydicom.filereader import data_element_generator
from pydicom.tag import BaseTag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16

from analyzers.dicom.codestreams import describe_codestream
from analyzers.dicom.headers import PARSING_ERRORS, Element, Header, interned
from analyzers.dicom.paths import archive_of, display_path, file_message, is_archive
from analyzers.input_checks import MAX_HEADER_BYTES

CUT_SHORT = "is cut short or damaged"
CHUNK_BYTES = 2**18
PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)  # Pixel Data, then its float and double forms
# What parsing a data set, or decoding one of its values, can raise.
VALUE_ERRORS = (*PARSING_ERRORS, AttributeError, OverflowError, BytesLengthException, zlib.error)

_PIXEL_DATA, _FIRST_PIXEL_TAG = PIXEL_TAGS[0], min(PIXEL_TAGS)
_BITS_ALLOCATED, _END_OF_IMAGE_GROUP, _EVIDENCE = 0x00280100, 0x0028FFFF, 0x0040A375
_ITEM, _SEQUENCE_END = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_BIG_ENDIAN_ITEM = b"\xff\xfe\xe0\x00"
_CHARACTER_SET = 0x00080005  # pydicom must see it, to decode the text of sequences
_ELEMENT_START = struct.Struct("<HHL")  # a tag, then a length, or an explicit VR and a short length
_SHORT_VRS = {int.from_bytes(vr.encode(), "little"): vr.value for vr in EXPLICIT_VR_LENGTH_16}
_MAX_HEADER_ITEMS = 500_000  # an empty item takes 8 bytes in a file, but about 700 once it is parsed
UNDEFINED_LENGTH = 0xFFFFFFFF
_PREAMBLE_BYTES = 128
_FIRST_READ_BYTES = 16 * 2**10  # enough for most headers
_FIRST_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x20]\x00")  # of a file with no preamble
_DICOM_SUFFIX = re.compile(r"(\.(dcm|dicom|ima|\d+))?", re.IGNORECASE)

StopWhen = Callable[[int, str | None, int], bool]  # takes an element's tag, VR and length


class UnreadableFileError(Exception):
    """A file cannot be assigned to a study. The message names the file and says why."""

    def __init__(self, message: str, is_damaged: bool = False) -> None:
        super().__init__(message)
        self.is_damaged = is_damaged  # true if it may be a lost image, and not just an unrelated file


class NotDicomError(UnreadableFileError):
    """A file is in some other format."""


@dataclass(frozen=True, slots=True)
class PixelLocation:
    """Where a file's pixel data lie, so that reading them needs no second parse of the header."""

    transfer_syntax: str
    file_bytes: int
    offset: int  # in the file, or in the inflated data set
    length: int | None = None  # None if encapsulated
    deflated_from: int | None = None  # the file offset of a deflated data set
    is_lossy: bool = False


@dataclass(frozen=True)
class ParsedFile:
    meta: Header
    header: Header
    pixel_data: PixelLocation | None = None
    problem: str | None = None  # such as CUT_SHORT; `header` then has the elements before the damage


class Part10File:
    """An open file. Only its file meta information is read until more is asked for."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        file.seek(meta_start := _end_of_prefix(file.read(_PREAMBLE_BYTES + 4)))
        beginning = io.BytesIO(file.read(_FIRST_READ_BYTES))
        elements: dict[int, Element] = {}
        _parse_elements(beginning, elements, True, lambda tag, vr, length: tag >> 16 != 2)
        self.file, self.meta = file, Header(elements)
        self._start = meta_start + beginning.tell()  # of the data set
        self.syntax = interned(self.meta.code("TransferSyntaxUID") or str(uid.ImplicitVRLittleEndian))
        self._is_deflated = self.syntax == uid.DeflatedExplicitVRLittleEndian
        self._is_little_endian = self.syntax != uid.ExplicitVRBigEndian

    def parse_header(self, file_bytes: int) -> ParsedFile:
        """Parse the elements before the pixel data, and check that the file is complete."""
        size, item_tag = _FIRST_READ_BYTES, _ITEM if self._is_little_endian else _BIG_ENDIAN_ITEM
        elements: dict[int, Element] = {}  # from the longest beginning that has been parsed
        while True:
            self.file.seek(self._start)
            data = inflate(self.file, self._start, size) if self._is_deflated else self.file.read(size)
            if len(data) > 8 * _MAX_HEADER_ITEMS and data.count(item_tag) > _MAX_HEADER_ITEMS:
                too_many = f"has a header past the limit of {_MAX_HEADER_ITEMS:,} sequence items"
                return ParsedFile(self.meta, Header(elements), None, too_many)
            parser = _HeaderParser(data, self._is_little_endian)
            if parser.is_finished or len(data) < size or size == MAX_HEADER_BYTES:
                break
            size, elements = min(16 * size, MAX_HEADER_BYTES), parser.elements
        header, pixels, problem = Header(parser.elements), None, None
        if parser.pixels is not None:
            pixels = self._locate_pixels(file_bytes, *parser.pixels)
            problem = None if _has_all_pixels(self.file, pixels) else CUT_SHORT
        elif not parser.is_finished and len(data) == MAX_HEADER_BYTES:
            problem = f"has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB"
        elif not parser.is_finished and _needs_pixels(header):
            problem = CUT_SHORT
        return ParsedFile(self.meta, header, pixels, problem)

    @cached_property
    def stream(self) -> BinaryIO:
        """The file, or its inflated data set if it is deflated."""
        return inflating_stream(self.file, self._start) if self._is_deflated else self.file

    def _locate_pixels(self, file_bytes: int, offset: int, length: int) -> PixelLocation:
        if self._is_deflated:
            return PixelLocation(self.syntax, file_bytes, offset, length, deflated_from=self._start)
        offset += self._start
        if length != UNDEFINED_LENGTH:
            return PixelLocation(self.syntax, file_bytes, offset, length)
        is_lossy = _is_lossy(self.file, offset, self.syntax)
        return PixelLocation(self.syntax, file_bytes, offset, is_lossy=is_lossy)


def parse_file(path: Path) -> ParsedFile:
    """Parse a file's header, or raise `UnreadableFileError`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise UnreadableFileError(file_message(path, "is not a regular file"))
        with path.open("rb") as file:
            _require_dicom(file.read(_PREAMBLE_BYTES + 4), path)
            return Part10File(file).parse_header(status.st_size)
    except OSError as error:
        message = file_message(path, f"cannot be read: {error.strerror}")
        raise UnreadableFileError(message, is_damaged=_has_dicom_suffix(path)) from error


def inflating_stream(file: BinaryIO, start: int) -> BinaryIO:
    """Return a deflated data set as a stream that holds little in memory. Seeking backwards is slow."""
    return io.BufferedReader(_InflatingStream(file, start), CHUNK_BYTES)


def inflate(file: BinaryIO, start: int, max_bytes: int) -> bytes:
    """Return the first bytes of a deflated data set, up to any damage."""
    stream, inflated = _InflatingStream(file, start), io.BytesIO()
    with suppress(zlib.error):
        while inflated.tell() < max_bytes and (chunk := stream.inflate(max_bytes - inflated.tell())):
            inflated.write(chunk)
    return inflated.getvalue()


def _end_of_prefix(beginning: bytes) -> int:
    """Return the offset after "DICM", with or without a preamble, or 0 if the file has no such prefix."""
    return next((start + 4 for start in (_PREAMBLE_BYTES, 0) if beginning.startswith(b"DICM", start)), 0)


def _require_dicom(beginning: bytes, path: Path) -> None:
    if _end_of_prefix(beginning) or _FIRST_TAG.match(beginning):
        return
    if not any(beginning[:_PREAMBLE_BYTES]) and _has_dicom_suffix(path):
        raise UnreadableFileError(file_message(path, "is empty or cut short"), is_damaged=True)
    if archive_of(path) and is_archive(display_path(path)):
        problem = "is an archive inside an archive. Unpack the outer one, and give its folder"
        raise UnreadableFileError(file_message(path, problem))
    raise NotDicomError(file_message(path, "is not DICOM"))


def _has_dicom_suffix(path: Path) -> bool:
    return _DICOM_SUFFIX.fullmatch(display_path(path).suffix) is not None


def _parse_elements(
    stream: io.BytesIO, elements: dict[int, Element], is_little_endian: bool, stop_when: StopWhen
) -> None:
    """Add complete elements to `elements` until `stop_when`, the end of the bytes, or a parsing error."""
    # The transfer syntax is often wrong about whether VRs are explicit, so look at the first element.
    is_implicit = not re.fullmatch(rb"[A-Z]{2}", stream.getvalue()[4:6])
    with suppress(*PARSING_ERRORS):
        for element in data_element_generator(stream, is_implicit, is_little_endian, stop_when):
            if not isinstance(element, RawDataElement) or len(element.value or b"") == element.length:
                elements[int(element.tag)] = element
            if is_little_endian:
                _parse_plain_elements(stream, elements, is_implicit, stop_when)


def _parse_plain_elements(
    stream: io.BytesIO, elements: dict[int, Element], is_implicit: bool, stop_when: StopWhen
) -> None:
    """Parse as pydicom does, but faster, up to an element that is empty, long, nested or damaged."""
    data, at, vr = stream.getvalue(), stream.tell(), None
    while (start := at + 8) <= len(data):
        group, number, length = _ELEMENT_START.unpack_from(data, at)
        if not is_implicit:
            vr, length = _SHORT_VRS.get(length & 0xFFFF), length >> 16
        tag, end = group << 16 | number, start + length
        is_plain = (
            (vr or is_implicit) and start < end <= len(data) and _CHARACTER_SET < tag < _FIRST_PIXEL_TAG
        )
        if not is_plain or stop_when(tag, vr, length):
            break
        elements[tag] = RawDataElement(BaseTag(tag), vr, length, data[start:end], start, is_implicit, True)
        at = end
    stream.seek(at)


class _HeaderParser:
    """Parses the elements before the pixel data, from the first bytes of a data set."""

    def __init__(self, beginning: bytes, is_little_endian: bool) -> None:
        self.elements: dict[int, Element] = {}
        self.is_finished = False
        self.pixels: tuple[int, int] | None = None  # offset and length
        self._stream = io.BytesIO(beginning)
        _parse_elements(self._stream, self.elements, is_little_endian, self._stop_when)

    def _stop_when(self, base_tag: int, vr: str | None, length: int) -> bool:
        tag = int(base_tag)  # pydicom's tags compare slowly
        if tag <= _END_OF_IMAGE_GROUP:
            return tag == length == 0  # the zeros that an interrupted copy leaves
        if tag == _PIXEL_DATA:
            self.pixels = (self._stream.tell(), length)
        # Stop early in an object without pixels, since a report or a structure set can be long.
        # A key object selection is read as far as its title and the objects that it names.
        is_needed = _BITS_ALLOCATED in self.elements or (
            tag <= _EVIDENCE and Header(self.elements).code("Modality") == "KO"
        )
        self.is_finished = tag >= _FIRST_PIXEL_TAG or not is_needed
        return self.is_finished


def _needs_pixels(header: Header) -> bool:
    name = uid.UID(header.code("SOPClassUID")).name
    return "BitsAllocated" in header or "Image Storage" in name or name == "Segmentation Storage"


def _has_all_pixels(file: BinaryIO, pixels: PixelLocation) -> bool:
    if pixels.length is None:
        file.seek(pixels.offset)
        while (tag := _skip_item(file)) == _ITEM:
            pass
        return tag == _SEQUENCE_END
    if pixels.deflated_from is None:
        return pixels.offset + pixels.length <= pixels.file_bytes
    end = min(pixels.offset + pixels.length, MAX_HEADER_BYTES)  # a later cut is found when pixels are read
    return len(inflate(file, pixels.deflated_from, end)) == end


def _skip_item(file: BinaryIO) -> bytes | None:
    """Step over an item of encapsulated pixel data, and return its tag."""
    if len(item := file.read(8)) < 8:
        return None
    file.seek(struct.unpack_from("<L", item, 4)[0], io.SEEK_CUR)
    return item[:4]


def _is_lossy(file: BinaryIO, offset: int, syntax: str) -> bool:
    """Inspect the first frame, since several transfer syntaxes allow both lossy and lossless data."""
    file.seek(offset)
    _skip_item(file)  # the Basic Offset Table
    if codestream := describe_codestream(file.read(4096)[8:]):
        return codestream.is_lossy
    return "Lossless" not in uid.UID(syntax).name or syntax == uid.JPEGLSNearLossless


class _InflatingStream(io.RawIOBase):
    """Inflates a data set piece by piece, since it can be a thousand times as large as its file."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file, self._start = file, start
        self._rewind()

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        chunk = self.inflate(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._at if whence == io.SEEK_CUR else 0)
        if target < self._at:
            self._rewind()
        while self._at < target and self.inflate(min(CHUNK_BYTES, target - self._at)):
            pass
        return self._at

    def inflate(self, max_bytes: int) -> bytes:
        """Return the next bytes, or none at the end."""
        while not self._inflater.eof:
            deflated = self._inflater.unconsumed_tail or self._file.read(4096)
            if (chunk := self._inflater.decompress(deflated, max_bytes)) or not deflated:
                self._at += len(chunk)
                return chunk
        return b""

    def _rewind(self) -> None:
        self._file.seek(self._start)
        self._inflater, self._at = zlib.decompressobj(-zlib.MAX_WBITS), 0
