"""Decoding pixel data, and converting a CT's stored values to Hounsfield units.

The codecs come from imagecodecs and not from pydicom's plugins, because they release the GIL.
"""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import generate_frames

from analyzers.dicom.codestreams import END_OF_IMAGE, describe_codestream
from analyzers.dicom.headers import Header
from analyzers.dicom.instances import Encoding, Instance, Slice
from analyzers.dicom.part10 import VALUE_ERRORS, PixelLocation, inflating_stream, parse_file
from analyzers.dicom.paths import file_message
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Hounsfield, Mask
from analyzers.input_checks import MAX_PADDING_HU, why_too_large

PixelWords = NDArray[np.uint16]  # raw pixels, before the unused bits and the sign are interpreted
Shape = tuple[int, int, int]  # rows, columns, samples

_JPEG_CODECS: dict[str, Callable[[bytes], NDArray[np.generic]]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}
_COMPRESSED_SYNTAXES = {*_JPEG_CODECS, uid.RLELossless}
# Some tools decompress a file and leave its transfer syntax as it was.
_SYNTAXES = {*_COMPRESSED_SYNTAXES, *uid.UncompressedTransferSyntaxes}
_MAX_SAMPLES_PER_PIXEL = 4  # of the retired ARGB and CMYK
_MAX_HU = 2**15 - 1


@dataclass(frozen=True)
class PixelFormat:
    rows: int
    columns: int
    frames: int = 1
    sample_bytes: int = 2
    samples: int = 1  # per pixel
    is_planar: bool = False  # uncompressed colour, stored a plane at a time

    @classmethod
    def of(cls, header: Header) -> "PixelFormat":
        rows, columns, bits = (header.binary(key) or 0 for key in ("Rows", "Columns", "BitsAllocated"))
        frames, samples = header.integer("NumberOfFrames") or 1, header.binary("SamplesPerPixel") or 1
        return cls(rows, columns, frames, bits // 8, samples, header.binary("PlanarConfiguration") == 1)

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.columns * self.samples * self.sample_bytes


@dataclass(frozen=True)
class FrameReader:
    path: Path
    pixels: PixelLocation
    format: PixelFormat

    def why_unreadable(self) -> str | None:
        """Check the transfer syntax, and the length of uncompressed data, without opening the file."""
        syntax, length = self.pixels.transfer_syntax, self.pixels.length
        if syntax not in (_COMPRESSED_SYNTAXES if length is None else _SYNTAXES):
            problem = f"has pixels in a form that cannot be read (transfer syntax {uid.UID(syntax).name})"
            return file_message(self.path, problem)
        if length is None:
            return None
        spare_bytes = length - self.format.frames * self.format.frame_bytes
        if not 0 <= spare_bytes < self.format.frame_bytes // self.format.rows:  # padding is under one row
            return file_message(self.path, "is damaged: its pixels do not match its matrix")
        return None

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Yield the index and undecoded bytes of these frames. The indices must ascend."""
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != self.pixels.file_bytes:
                    raise UnfitInputError(file_message(self.path, "changed while the study was being read"))
                read = self._read_encapsulated if self.pixels.length is None else self._read_native
                yield from read(file, indices)
        except VALUE_ERRORS as error:
            why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "has damaged pixels"
            raise UnfitInputError(file_message(self.path, why)) from error

    def decode(self, frame: bytes) -> PixelWords:
        shape = self.format.rows, self.format.columns, self.format.samples
        syntax, dtype = self.pixels.transfer_syntax, f"u{self.format.sample_bytes}"
        try:
            if self.pixels.length is not None:
                byte_order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
                values = _interleaved(np.frombuffer(frame, byte_order + dtype), shape, self.format.is_planar)
            elif syntax == uid.RLELossless:
                planes = imagecodecs.dicomrle_decode(frame, f"<{dtype}")
                values = _interleaved(np.frombuffer(planes, f"<{dtype}"), shape, is_planar=True)
            else:
                _check_codestream(frame, shape)
                values = _JPEG_CODECS[syntax](frame).reshape(shape)
        except (RuntimeError, ValueError) as error:
            raise UnfitInputError(file_message(self.path, "has pixels that cannot be decoded")) from error
        return values.astype(np.uint16, copy=False)

    def decode_ct_slice(self, frame: bytes) -> PixelWords:
        # `is_lossy` comes from the first frame alone, so check each of the others here.
        is_jpeg = self.pixels.length is None and self.pixels.transfer_syntax in _JPEG_CODECS
        if is_jpeg and not self.pixels.is_lossy and (found := describe_codestream(frame)) and found.is_lossy:
            raise UnfitInputError(file_message(self.path, "has frames with lossy compression"))
        return self.decode(frame)[..., 0]

    def _read_native(self, file: BinaryIO, indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        offset, size = self.pixels.offset, self.format.frame_bytes
        if self.pixels.deflated_from is not None:
            file = inflating_stream(file, self.pixels.deflated_from)
        for index in indices:
            file.seek(offset + index * size)
            yield index, file.read(size)

    def _read_encapsulated(self, file: BinaryIO, indices: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        file.seek(self.pixels.offset)
        wanted, count = set(indices), self.format.frames
        frames = zip(range(count), generate_frames(file, number_of_frames=count), strict=True)
        return ((index, frame) for index, frame in frames if index in wanted)


def why_undecodable(instance: Instance) -> str | None:
    """Return any problem with a CT file's pixels that its header reveals."""
    if instance.damage or instance.pixel_data is None:
        return instance.damage
    first = instance.slices[0]
    if reason := why_too_large(len(instance.slices), first.plane.rows, first.plane.columns):
        return reason
    if first.encoding.bits_allocated != 16 or first.encoding.high_bit > 15:
        return file_message(instance.path, "does not hold the 16-bit pixels of a CT image")
    return _ct_reader(instance).why_unreadable()


def read_ct_frames(instance: Instance, indices: Collection[int]) -> Iterator[tuple[int, PixelWords]]:
    """Read a CT file once, and yield the index and the pixels of each of these frames."""
    if reason := why_undecodable(instance):
        raise UnfitInputError(reason)
    reader = _ct_reader(instance)
    for index, frame in reader.read(sorted(indices)):
        yield index, reader.decode_ct_slice(frame)


def read_single_frame(path: Path, pixels: PixelLocation, pixel_format: PixelFormat) -> PixelWords:
    """Return (rows, columns, samples). The caller must have checked the size against its own limits."""
    reader = FrameReader(path, pixels, pixel_format)
    if reason := reader.why_unreadable():
        raise UnfitInputError(reason)
    [(_, frame)] = reader.read([0])
    return reader.decode(frame)


def read_all_frames(
    path: Path, pixels: PixelLocation, pixel_format: PixelFormat, indices: Sequence[int] = ()
) -> Iterator[PixelWords]:
    """Yield (rows, columns, samples) for each frame of any image of 8 or 16 bits, or for the given ones."""
    reader, frames = FrameReader(path, pixels, pixel_format), pixel_format.frames
    is_supported = pixel_format.sample_bytes in (1, 2) and pixel_format.samples <= _MAX_SAMPLES_PER_PIXEL
    if not is_supported or frames * pixel_format.frame_bytes <= 0:
        raise UnfitInputError(file_message(path, "has pixels in a form that cannot be read"))
    if reason := why_too_large(frames, pixel_format.rows, pixel_format.columns) or reader.why_unreadable():
        raise UnfitInputError(reason)
    yield from (reader.decode(frame) for _, frame in reader.read(indices or range(frames)))


def read_used_bits(instance: Instance, indices: Sequence[int] = ()) -> Iterator[PixelWords]:
    """Yield frames that are equal however the image is encoded. Codecs fill the unused bits differently."""
    assert instance.pixel_data
    header = parse_file(instance.path).header
    used_bits = 2 ** min(header.binary("BitsStored") or 16, 16) - 1
    for frame in read_all_frames(instance.path, instance.pixel_data, PixelFormat.of(header), indices):
        yield frame & used_bits


def stored_value_table(bits_stored: int, high_bit: int, is_signed: bool) -> NDArray[np.int32]:
    """Return the stored value of each 16-bit word."""
    return _stored_values(np.arange(2**16, dtype=np.uint16), bits_stored, high_bit, is_signed).astype(
        np.int32
    )


def _stored_values(words: PixelWords, bits_stored: int, high_bit: int, is_signed: bool) -> NDArray[Any]:
    """The shifts drop the unused bits and extend the sign."""
    return (words << (15 - high_bit)).view(np.int16 if is_signed else np.uint16) >> (16 - bits_stored)


def why_not_hounsfield(image: Slice) -> str | None:
    encoding, unit = image.encoding, image.encoding.unit.upper()
    if not encoding.slope or encoding.intercept is None:
        found = image.unreadable_value("RescaleSlope", "RescaleIntercept") or "no rescale slope and intercept"
        return f"Its images have {found}, so their densities in HU are unknown."
    # GDCM writes "US" (unspecified) into every CT, but an original image is always in HU (PS3.3 C.8.2.1).
    if unit in ("", "HU") or unit.startswith("HOUN") or (unit == "US" and image.technique.is_original):
        return None
    return f'Its pixel values are not in HU (rescale type "{encoding.unit}").'


def to_hounsfield(words: PixelWords, encoding: Encoding, out: Hounsfield | None = None) -> Hounsfield:
    """Convert one slice, with its padding set to PADDING_HU."""
    densities, ambiguous = _lookup_tables(encoding)
    if (hu := _add_intercept(words, encoding, out)) is None:
        hu = densities.take(words, out=out, mode="wrap")  # the default mode buffers `out`
    if ambiguous is not None:
        hu[_connected_to_edge(ambiguous.take(words))] = PADDING_HU
    return hu


def _ct_reader(instance: Instance) -> FrameReader:
    assert instance.pixel_data is not None
    plane, frames = instance.slices[0].plane, len(instance.slices)
    return FrameReader(instance.path, instance.pixel_data, PixelFormat(plane.rows, plane.columns, frames))


def _interleaved(values: NDArray[np.generic], shape: Shape, is_planar: bool) -> NDArray[np.generic]:
    return values.reshape(shape[2], *shape[:2]).transpose(1, 2, 0) if is_planar else values.reshape(shape)


def _check_codestream(frame: bytes, shape: Shape) -> None:
    """A codec allocates whatever size the frame claims, and may invent pixels if the frame is cut short."""
    codestream = describe_codestream(frame)
    if codestream is None or codestream.shape != shape or END_OF_IMAGE not in frame[-256:]:
        raise ValueError("The frame is cut short, or its size differs from that in the header.")


@lru_cache(maxsize=16)
def _lookup_tables(encoding: Encoding) -> tuple[Hounsfield, Mask | None]:
    """Return the HU of each 16-bit word, and which words are declared padding but also possible densities."""
    stored = stored_value_table(encoding.bits_stored, encoding.high_bit, encoding.is_signed)
    hu = np.rint(stored * (encoding.slope or 1.0) + (encoding.intercept or 0.0))
    is_padding = hu <= MAX_PADDING_HU
    densities = np.where(is_padding, PADDING_HU, hu.clip(max=_MAX_HU)).astype(np.int16)
    if not encoding.padding:
        return densities, None
    limits = stored[list(encoding.padding)]
    ambiguous = (stored >= limits.min()) & (stored <= limits.max()) & ~is_padding
    return densities, ambiguous if ambiguous.any() else None


def _add_intercept(words: PixelWords, encoding: Encoding, out: Hounsfield | None) -> Hounsfield | None:
    """Return what the lookup table would, in less time, or None if 16-bit arithmetic would not be exact."""
    intercept = int(encoding.intercept or 0)
    if encoding.slope != 1 or encoding.intercept != intercept or abs(intercept) > _MAX_HU:
        return None
    stored = _stored_values(words, encoding.bits_stored, encoding.high_bit, encoding.is_signed)
    if int(stored.max()) + intercept > _MAX_HU:
        return None
    hu: Hounsfield = np.add(stored.view(np.int16), intercept, out=out)
    np.copyto(hu, PADDING_HU, where=stored <= MAX_PADDING_HU - intercept)
    return hu


def _connected_to_edge(mask: Mask) -> Mask:
    """Keep the regions that touch the edge. Bullae can have the padding's value, but lie inside the body."""
    from scipy import ndimage  # slow to import, and seldom needed

    labels, count = ndimage.label(mask)
    is_outside = np.zeros(count + 1, bool)
    is_outside[labels[[0, -1]]] = is_outside[labels[:, [0, -1]]] = True
    is_outside[0] = False
    return np.asarray(is_outside.take(labels))
