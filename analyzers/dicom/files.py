"""One pass over a file: its header, where its pixels lie, and whether it is whole."""

import os
import re
import stat
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator

from analyzers.dicom.archives import archive_of, is_archive, path_for_users
from analyzers.dicom.codestreams import describe_codestream
from analyzers.dicom.headers import PARSING_ERRORS, Element, Header, interned, printable
from analyzers.dicom.limits import MAX_HEADER_BYTES
from analyzers.image_headers import format_of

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
class PixelData:
    """Where a file's pixels lie, so that its header is never parsed again."""

    transfer_syntax: str
    file_bytes: int
    offset: int  # in the file, or in the inflated data set
    length: int | None = None  # None where encapsulated
    deflated_from: int | None = None
    is_lossy: bool = False


@dataclass(frozen=True)
class Contents:
    meta: Header
    header: Header
    pixel_data: PixelData | None = None
    fault: str | None = None  # if so, `header` holds what came before it


def about(path: Path, fault: str) -> str:
    """Name a file without its folders, which are often named after the patient."""
    place = f' in "{printable(archive.name)}"' if (archive := archive_of(path)) else ""
    return f'File "{printable(path_for_users(path).name)}"{place} {fault}.'


def read_contents(path: Path) -> Contents:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise UnreadableFileError(about(path, "is not a regular file"))
        with path.open("rb") as file:
            file.seek(_start_of_elements(file.read(_PREAMBLE_BYTES + 4), path))
            return _read_data_set(file, _read_meta(file), status.st_size)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
        raise UnreadableFileError(about(path, fault), is_damaged=_is_named_as_dicom(path)) from error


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
        raise UnreadableFileError(about(path, "is empty or cut short"), is_damaged=True)
    raise UnreadableFileError(about(path, _why_not_dicom(path)))


def _why_not_dicom(path: Path) -> str:
    if archive_of(path) and is_archive(path_for_users(path)):
        return "is an archive inside an archive. Unpack the outer one, and give its folder"
    if kind := format_of(path_for_users(path)):
        first_step = "unpack it and " if archive_of(path) else ""
        return f"is not DICOM. To analyse a {kind} scan, {first_step}give the path of the file itself"
    return "is not DICOM"


def _is_named_as_dicom(path: Path) -> bool:
    return _DICOM_SUFFIX.fullmatch(path_for_users(path).suffix) is not None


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


def _read_data_set(file: BinaryIO, meta: Header, file_bytes: int) -> Contents:
    syntax, start = interned(meta.code("TransferSyntaxUID") or uid.ImplicitVRLittleEndian), file.tell()
    found = _read_header(file, start, syntax)
    header = Header(found.elements)
    if found.pixels is not None:
        pixel_data = _locate_pixels(file, start, syntax, file_bytes, *found.pixels)
        return Contents(meta, header, pixel_data, None if _is_whole(file, pixel_data) else CUT_SHORT)
    if found.is_finished:
        return Contents(meta, header)
    if found.bytes_read == MAX_HEADER_BYTES:
        return Contents(meta, header, fault=f"has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB")
    return Contents(meta, header, fault=CUT_SHORT if _needs_pixels(header) else None)


def _needs_pixels(header: Header) -> bool:
    name = uid.UID(header.code("SOPClassUID")).name
    return "BitsAllocated" in header or "Image Storage" in name or name == "Segmentation Storage"


def _locate_pixels(
    file: BinaryIO, start: int, syntax: str, file_bytes: int, offset: int, length: int
) -> PixelData:
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return PixelData(syntax, file_bytes, offset, length, deflated_from=start)
    if length != _UNDEFINED_LENGTH:
        return PixelData(syntax, file_bytes, start + offset, length)
    return PixelData(syntax, file_bytes, start + offset, is_lossy=_is_lossy(file, start + offset, syntax))


def _is_whole(file: BinaryIO, stored: PixelData) -> bool:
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
