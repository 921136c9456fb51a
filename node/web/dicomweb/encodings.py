"""How WADO-RS encodes a stored file: as single frames, or rewritten in Explicit VR Little Endian."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.encaps import get_frame
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_file_meta_info
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from analyzers.dicom.headers import Element
from analyzers.dicom.part10 import PIXEL_TAGS, VALUE_ERRORS
from analyzers.dicom.stored_files import BulkData, StoredFile, open_stored_file, to_little_endian
from node.web.dicomweb.accept import OCTET_STREAM, Representation
from node.web.dicomweb.decompression import LosslessPixels, find_lossless_pixels

CONVERTED_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian)
FRAME_MEDIA_TYPES = {  # PS3.18 Table 8.7.3-5
    "image/jpeg": tuple(uid.JPEGTransferSyntaxes),
    "image/jls": tuple(uid.JPEGLSTransferSyntaxes),
    "image/jp2": (uid.JPEG2000Lossless, uid.JPEG2000),
    "image/jpx": (uid.JPEG2000MCLossless, uid.JPEG2000MC),
    "image/jphc": (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
    "image/dicom-rle": (uid.RLELossless,),
}
UNCOMPRESSED = Representation(OCTET_STREAM, uid.ExplicitVRLittleEndian)
_ENCAPSULATION_KEYWORDS = (
    "ExtendedOffsetTable",
    "ExtendedOffsetTableLengths",
    "EncapsulatedPixelDataValueTotalLength",
)


@dataclass(frozen=True)
class StoredFrames:
    """Where a file's frames are, and the representations in which they can be sent."""

    pixels: BulkData
    syntax: str
    count: int
    frame_bits: int
    lossless: LosslessPixels | None

    @property
    def offers(self) -> list[Representation]:
        # A private transfer syntax may be big endian, as GE's is.
        if self.pixels.length is not None and not uid.UID(self.syntax).is_private:
            return [UNCOMPRESSED]
        names = [name for name, syntaxes in FRAME_MEDIA_TYPES.items() if self.syntax in syntaxes]
        # A client that names no transfer syntax would assume that an octet stream is uncompressed.
        octet_stream = Representation(OCTET_STREAM, self.syntax, is_implied=False)
        decompressed = [UNCOMPRESSED] if self.lossless else []
        return [*(Representation(name, self.syntax) for name in names), octet_stream, *decompressed]

    def read(self, stored: StoredFile, index: int, offer: Representation) -> Iterator[bytes]:
        if self.pixels.length is None:
            stored.stream.seek(self.pixels.offset)
            frame = get_frame(stored.stream, index, number_of_frames=self.count)
            return iter(
                [self.lossless.decompress(frame) if self.lossless and offer == UNCOMPRESSED else frame]
            )
        start, skipped_bits = divmod(index * self.frame_bits, 8)
        end = ((index + 1) * self.frame_bits + 7) // 8
        if end > self.pixels.length:
            raise EOFError
        chunks = stored.read(self.pixels, start, end)
        return iter([self._repacked(b"".join(chunks), skipped_bits)]) if self.frame_bits % 8 else chunks

    def _repacked(self, packed: bytes, skipped_bits: int) -> bytes:
        """One-bit frames are stored with no padding between them, but each is sent starting on a byte."""
        bits = (int.from_bytes(packed, "little") >> skipped_bits) & ((1 << self.frame_bits) - 1)
        return bits.to_bytes((self.frame_bits + 7) // 8, "little")


@lru_cache(maxsize=256)
def locate_frames(path: Path) -> StoredFrames | None:
    """Cached, since viewers fetch frames one by one, SEG headers are long, and stored files never change."""
    with open_stored_file(path) as stored:
        pixels, dataset = next(filter(None, map(stored.bulk.get, PIXEL_TAGS)), None), stored.dataset
        if pixels is None:
            return None
        is_video = stored.syntax in uid.MPEGTransferSyntaxes  # all its frames are one stream
        count = 1 if is_video else int(dataset.get("NumberOfFrames") or 1)
        return StoredFrames(pixels, stored.syntax, count, _frame_bits(dataset), find_lossless_pixels(path))


def _frame_bits(dataset: Dataset) -> int:
    is_subsampled = dataset.get("PhotometricInterpretation") == "YBR_FULL_422"
    samples = 2 if is_subsampled else dataset.get("SamplesPerPixel") or 1
    return int(dataset.Rows * dataset.Columns * samples * dataset.BitsAllocated)


def as_explicit_little_endian(stored: StoredFile, lossless: LosslessPixels | None) -> Iterator[bytes]:
    """Rewrite a file. Values are copied as bytes, so even malformed ones are preserved."""
    elements = _raw_elements(stored.dataset)
    changes = _changes_by_decompression(stored.dataset) if lossless else {}
    yield _encode_file_meta(stored)
    for tag in sorted({*elements, *stored.bulk, *changes}):
        if tag in changes:
            yield changes[tag]
        elif lossless and tag == keyword_dict["PixelData"]:
            padding = bytes(lossless.size_bytes % 2)
            yield _element_header(tag, "OW", lossless.size_bytes + len(padding))
            yield from lossless.read_all(stored)
            yield padding
        elif bulk := stored.bulk.get(tag):
            if bulk.length is None:
                raise ValueError("Encapsulated data in an uncompressed transfer syntax.")
            yield _element_header(tag, bulk.vr, bulk.length)
            yield from stored.read(bulk, 0, bulk.length)
        else:
            yield _encode_element(stored, stored.dataset, elements[tag])


def _changes_by_decompression(dataset: Dataset) -> dict[int, bytes]:
    """Return the encoded elements that replace stored ones, by tag. An empty one is left out."""
    changes = {keyword_dict[keyword]: b"" for keyword in _ENCAPSULATION_KEYWORDS}
    changes[keyword_dict["IconImageSequence"]] = b""  # it may be compressed too
    if dataset.get("SamplesPerPixel") == 3:
        tag = keyword_dict["PlanarConfiguration"]
        changes[tag] = _element_header(tag, "US", 2) + bytes(2)
    if dataset.get("PhotometricInterpretation") == "YBR_RCT":  # the JPEG 2000 codec reverses this transform
        tag = keyword_dict["PhotometricInterpretation"]
        changes[tag] = _element_header(tag, "CS", 4) + b"RGB "
    return changes


def _raw_elements(dataset: Dataset) -> Mapping[int, Element]:
    """Collect the elements before pydicom decodes any. Omit group lengths, which rewriting makes wrong."""
    return {int(tag): element for tag, element in sorted(dataset.items()) if tag.element}


def _encode_file_meta(stored: StoredFile) -> bytes:
    meta, written = FileMetaDataset({e.tag: e for e in stored.meta.elements.values()}), DicomBytesIO()
    meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for name in ("SOPClassUID", "SOPInstanceUID"):
        setattr(meta, f"MediaStorage{name}", stored.dataset.get(name) or meta.get(f"MediaStorage{name}"))
    write_file_meta_info(written, meta)
    return bytes(128) + b"DICM" + written.getvalue()


def _encode_element(stored: StoredFile, dataset: Dataset, element: Element) -> bytes:
    vr = element.VR or _implied_vr(dataset, element.tag)
    if vr == "SQ":
        value = b"".join(_encode_item(stored, item) for item in dataset[element.tag].value)
    else:
        assert isinstance(element, RawDataElement)
        value = to_little_endian(element.value or b"", stored.swap_bytes(vr))
    return _element_header(element.tag, vr, len(value)) + value


def _encode_item(stored: StoredFile, item: Dataset) -> bytes:
    value = b"".join(_encode_element(stored, item, element) for element in _raw_elements(item).values())
    return struct.pack("<HHL", 0xFFFE, 0xE000, len(value)) + value


def _implied_vr(dataset: Dataset, tag: int) -> str:
    try:
        return dataset[tag].VR[-2:]
    except VALUE_ERRORS:
        return "UN"


def _element_header(tag: int, vr: str, length: int) -> bytes:
    if vr not in EXPLICIT_VR_LENGTH_32 and length > 0xFFFF:
        vr = "UN"  # PS3.5 6.2.2
    layout = "<HH2s2xL" if vr in EXPLICIT_VR_LENGTH_32 else "<HH2sH"
    return struct.pack(layout, tag >> 16, tag & 0xFFFF, vr.encode(), length)
