"""Decompresses lossless pixel data for WADO-RS, a frame at a time and in another process."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydicom.encaps import generate_frames
from pydicom.uid import JPEGTransferSyntaxes

from analyzers.dicom.decoding import FrameReader, PixelFormat, stored_value_table
from analyzers.dicom.stored_files import DamagedFileError, StoredFile, open_stored_file
from analyzers.errors import UnfitInputError
from node.intake.codec_process import CodecProcess

MAX_FRAME_BYTES = 64 * 2**20
MAX_VALUE_BYTES = 2**32 - 2  # the longest value that Explicit VR Little Endian can encode

codecs = CodecProcess()


@dataclass(frozen=True)
class LosslessPixels:
    """Compressed pixel data that the node can decompress."""

    reader: FrameReader
    signed_bits: int | None  # BitsStored, if the values are signed

    @property
    def size_bytes(self) -> int:
        return self.reader.format.frames * self.reader.format.frame_bytes

    def read_all(self, stored: StoredFile) -> Iterator[bytes]:
        count = self.reader.format.frames
        stored.file.seek(self.reader.pixels.offset)
        for _, frame in zip(range(count), generate_frames(stored.file, number_of_frames=count), strict=True):
            yield self.decompress(frame)

    def decompress(self, frame: bytes) -> bytes:
        """Return little-endian samples, with colours interleaved."""
        if decoded := codecs.call(_decode, self, frame):
            return decoded
        raise DamagedFileError(
            f"The stored file {self.reader.path.name} cannot be decompressed. Accept transfer-syntax=*."
        )


@lru_cache(maxsize=256)
def find_lossless_pixels(path: Path) -> LosslessPixels | None:
    """Return None if the pixels are uncompressed, lossy, or past the node's limits."""
    with open_stored_file(path) as stored:
        parsed = stored.parse_header(path.stat().st_size)
    header, location = parsed.header, parsed.pixel_data
    if location is None or location.length is not None or location.is_lossy:
        return None
    reader, bits = FrameReader(path, location, PixelFormat.of(header)), header.binary("BitsAllocated")
    if bits not in (8, 16) or reader.format.frame_bytes > MAX_FRAME_BYTES or reader.why_unreadable():
        return None
    is_ybr = header.code("PhotometricInterpretation").startswith("YBR")
    if is_ybr and location.transfer_syntax in JPEGTransferSyntaxes:  # the codec fails to convert it to RGB
        return None
    is_signed = header.binary("PixelRepresentation") == 1
    pixels = LosslessPixels(reader, min(header.binary("BitsStored") or bits, bits) if is_signed else None)
    return pixels if 0 < pixels.size_bytes <= MAX_VALUE_BYTES else None


def _decode(pixels: LosslessPixels, frame: bytes) -> bytes | None:
    try:
        words = pixels.reader.decode(frame)
    except UnfitInputError:
        return None
    # JPEG and JPEG-LS know no sign, and many viewers expect it to fill the unused bits.
    values = stored_value_table(bits, bits - 1, True)[words] if (bits := pixels.signed_bits) else words
    return values.astype(f"<u{pixels.reader.format.sample_bytes}").tobytes()
