"""An uncompressed file rewritten in Explicit VR Little Endian, with no value decoded on the way."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import get_frame
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_file_meta_info
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from analyzers.dicom.headers import Element
from analyzers.dicom.part10 import (
    PIXEL_TAGS,
    VALUE_ERRORS,
    BulkData,
    Part10File,
    open_stored_file,
    to_little_endian,
)
from node.web.dicomweb.accept import OCTET_STREAM, Representation

CONVERTED_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian)


def as_explicit_little_endian(stored: Part10File) -> Iterator[bytes]:
    elements = _undecoded(stored.dataset)
    yield _file_meta(stored)
    for tag in sorted({*elements, *stored.bulk}):
        if bulk := stored.bulk.get(tag):
            if bulk.length is None:
                raise ValueError("Encapsulated data in an uncompressed transfer syntax.")
            yield _head(tag, bulk.vr, bulk.length)
            yield from stored.read(bulk, 0, bulk.length)
        else:
            yield _encoded(stored, stored.dataset, elements[tag])


def _undecoded(dataset: Dataset) -> Mapping[int, Element]:
    """Take these before pydicom decodes any. The lengths of groups would no longer be true."""
    return {int(tag): element for tag, element in sorted(dataset.items()) if tag.element}


def _file_meta(stored: Part10File) -> bytes:
    meta, written = FileMetaDataset(stored.meta), DicomBytesIO()
    meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for name in ("SOPClassUID", "SOPInstanceUID"):
        setattr(meta, f"MediaStorage{name}", stored.dataset.get(name) or meta.get(f"MediaStorage{name}"))
    write_file_meta_info(written, meta)
    return bytes(128) + b"DICM" + written.getvalue()


def _encoded(stored: Part10File, dataset: Dataset, element: Element) -> bytes:
    vr = element.VR or _implied_vr(dataset, element.tag)
    if vr == "SQ":
        value = b"".join(_item(stored, item) for item in dataset[element.tag].value)
    else:
        assert isinstance(element, RawDataElement)
        value = to_little_endian(element.value or b"", stored.swap_bytes(vr))
    return _head(element.tag, vr, len(value)) + value


def _item(stored: Part10File, item: Dataset) -> bytes:
    value = b"".join(_encoded(stored, item, element) for element in _undecoded(item).values())
    return struct.pack("<HHL", 0xFFFE, 0xE000, len(value)) + value


def _implied_vr(dataset: Dataset, tag: int) -> str:
    try:
        return dataset[tag].VR[-2:]
    except VALUE_ERRORS:
        return "UN"


def _head(tag: int, vr: str, length: int) -> bytes:
    if vr not in EXPLICIT_VR_LENGTH_32 and length > 0xFFFF:
        vr = "UN"  # PS3.5 6.2.2
    layout = "<HH2s2xL" if vr in EXPLICIT_VR_LENGTH_32 else "<HH2sH"
    return struct.pack(layout, tag >> 16, tag & 0xFFFF, vr.encode(), length)


# MERGED: The frames of a stored image, as they are stored. No codec runs here, where a crash would stop the node.  # noqa: E501


FRAME_MEDIA_TYPES = {  # PS3.18 Table 8.7.3-5
    "image/jpeg": tuple(uid.JPEGTransferSyntaxes),
    "image/jls": tuple(uid.JPEGLSTransferSyntaxes),
    "image/jp2": (uid.JPEG2000Lossless, uid.JPEG2000),
    "image/jpx": (uid.JPEG2000MCLossless, uid.JPEG2000MC),
    "image/jphc": (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
    "image/dicom-rle": (uid.RLELossless,),
}
UNCOMPRESSED = Representation(OCTET_STREAM, uid.ExplicitVRLittleEndian)


@dataclass(frozen=True)
class StoredFrames:
    pixels: BulkData
    syntax: str
    count: int
    frame_bits: int

    @property
    def forms(self) -> list[Representation]:
        # A private syntax may order its bytes otherwise, as GE's does.
        if self.pixels.length is not None and not uid.UID(self.syntax).is_private:
            return [UNCOMPRESSED]
        names = [name for name, syntaxes in FRAME_MEDIA_TYPES.items() if self.syntax in syntaxes]
        # A client that names no transfer syntax takes an octet stream for plain pixels.
        return [
            *(Representation(name, self.syntax) for name in names),
            Representation(OCTET_STREAM, self.syntax, is_implied=False),
        ]

    def read(self, stored: Part10File, index: int) -> Iterator[bytes]:
        if self.pixels.length is None:
            stored.stream.seek(self.pixels.offset)
            return iter([get_frame(stored.stream, index, number_of_frames=self.count)])
        start, skipped_bits = divmod(index * self.frame_bits, 8)
        end = _whole_bytes((index + 1) * self.frame_bits)
        if end > self.pixels.length:
            raise EOFError
        chunks = stored.read(self.pixels, start, end)
        return iter([self._repacked(b"".join(chunks), skipped_bits)]) if self.frame_bits % 8 else chunks

    def _repacked(self, packed: bytes, skipped_bits: int) -> bytes:
        """One-bit frames are stored with no padding between them, but each is sent from a new byte."""
        bits = (int.from_bytes(packed, "little") >> skipped_bits) & ((1 << self.frame_bits) - 1)
        return bits.to_bytes(_whole_bytes(self.frame_bits), "little")


@lru_cache(maxsize=256)
def locate_frames(path: Path) -> StoredFrames | None:
    """A viewer asks for one frame at a time, a SEG's header is long, and stored files never change."""
    with open_stored_file(path) as stored:
        pixels, dataset = next(filter(None, map(stored.bulk.get, PIXEL_TAGS)), None), stored.dataset
        if pixels is None:
            return None
        is_video = stored.syntax in uid.MPEGTransferSyntaxes  # which is one stream
        count = 1 if is_video else int(dataset.get("NumberOfFrames") or 1)
        return StoredFrames(pixels, stored.syntax, count, _frame_bits(dataset))


def _frame_bits(dataset: Dataset) -> int:
    is_subsampled = dataset.get("PhotometricInterpretation") == "YBR_FULL_422"
    samples = 2 if is_subsampled else dataset.get("SamplesPerPixel") or 1
    return int(dataset.Rows * dataset.Columns * samples * dataset.BitsAllocated)


def _whole_bytes(bits: int) -> int:
    return (bits + 7) // 8
