"""Stored values out of files: a CT's as 16-bit words, and the one frame of any other image.

The codecs are those of imagecodecs rather than pydicom's plugins: they release the interpreter lock.
"""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import generate_frames

from analyzers.dicom.codestreams import END_OF_IMAGE, describe_codestream
from analyzers.dicom.headers import PARSING_ERRORS, Header
from analyzers.dicom.instances import Encoding, Instance, Slice
from analyzers.dicom.part10 import PixelLocation, inflate
from analyzers.dicom.paths import file_message
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Hounsfield, Mask
from analyzers.input_checks import MAX_PADDING_HU, why_too_large

PixelWords = NDArray[np.uint16]
Shape = tuple[int, int, int]  # rows, columns, samples

_JPEG_CODECS: dict[str, Callable[[bytes], NDArray[np.generic]]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}
_COMPRESSED_SYNTAXES = {*_JPEG_CODECS, uid.RLELossless}
# Some tools decompress a file and leave its transfer syntax as it was.
_SYNTAXES = {*_COMPRESSED_SYNTAXES, *uid.UncompressedTransferSyntaxes}


@dataclass(frozen=True)
class PixelFormat:
    """How a file's frames are laid out."""

    rows: int
    columns: int
    frames: int = 1
    sample_bytes: int = 2
    samples: int = 1  # in a pixel
    is_planar: bool = False  # uncompressed colour, stored a plane at a time

    @classmethod
    def of(cls, header: Header) -> "PixelFormat":
        rows, columns, bits = (
            header.binary(keyword) or 0 for keyword in ("Rows", "Columns", "BitsAllocated")
        )
        frames, samples = header.integer("NumberOfFrames") or 1, header.binary("SamplesPerPixel") or 1
        return cls(rows, columns, frames, bits // 8, samples, header.binary("PlanarConfiguration") == 1)

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.columns * self.samples * self.sample_bytes


def why_undecodable(instance: Instance) -> str | None:
    """Say what the header shows to be wrong with a CT file's pixels."""
    if instance.damage or (stored := instance.pixel_data) is None:
        return instance.damage
    first, frames = instance.slices[0], len(instance.slices)
    if reason := why_too_large(frames, first.plane.rows, first.plane.columns):
        return reason
    if first.encoding.bits_allocated != 16 or first.encoding.high_bit > 15:
        return file_message(instance.path, "does not hold the 16-bit pixels of a CT image")
    return _why_not_as_stated(instance.path, stored, _ct_matrix(instance))


def read_ct_frames(
    instance: Instance, indices: Collection[int]
) -> Iterator[tuple[int, Callable[[], PixelWords]]]:
    """Read a CT file once, and yield for each wanted frame its index and a call that decodes it."""
    if reason := why_undecodable(instance):
        raise UnfitInputError(reason)
    path, stored, matrix = instance.path, instance.pixel_data, _ct_matrix(instance)
    assert stored is not None
    for index, frame in _read(path, stored, matrix, sorted(indices)):
        yield index, partial(_decode_slice, frame, path, stored, matrix)


def read_single_frame(path: Path, stored: PixelLocation, matrix: PixelFormat) -> PixelWords:
    """Return (rows, columns, samples). The caller has held the matrix to its own limits."""
    if reason := _why_not_as_stated(path, stored, matrix):
        raise UnfitInputError(reason)
    [(_, frame)] = _read(path, stored, matrix, [0])
    return _decode(frame, path, stored, matrix)


def read_all_frames(path: Path, stored: PixelLocation, matrix: PixelFormat) -> Iterator[PixelWords]:
    """Yield (rows, columns, samples) for each frame of any image of 8 or 16 bits."""
    if matrix.sample_bytes not in (1, 2) or matrix.frames * matrix.frame_bytes <= 0:
        raise UnfitInputError(file_message(path, "has pixels in a form that cannot be read"))
    size = matrix.frames, matrix.rows, matrix.columns
    if reason := why_too_large(*size) or _why_not_as_stated(path, stored, matrix):
        raise UnfitInputError(reason)
    for _, frame in _read(path, stored, matrix, list(range(matrix.frames))):
        yield _decode(frame, path, stored, matrix)


def stored_value_table(bits_stored: int, high_bit: int, is_signed: bool) -> NDArray[np.int32]:
    """Return the value of each word. Shifting it up and down drops the unused bits and extends the sign."""
    words = np.arange(2**16, dtype=np.uint16) << (15 - high_bit)
    return (words.view(np.int16 if is_signed else np.uint16) >> (16 - bits_stored)).astype(np.int32)


def _ct_matrix(instance: Instance) -> PixelFormat:
    plane = instance.slices[0].plane
    return PixelFormat(plane.rows, plane.columns, len(instance.slices))


def _why_not_as_stated(path: Path, stored: PixelLocation, matrix: PixelFormat) -> str | None:
    if stored.transfer_syntax not in (_COMPRESSED_SYNTAXES if stored.length is None else _SYNTAXES):
        syntax = uid.UID(stored.transfer_syntax).name
        return file_message(path, f"has pixels in a form that cannot be read (transfer syntax {syntax})")
    if stored.length is None:
        return None
    spare_bytes = stored.length - matrix.frames * matrix.frame_bytes
    if not 0 <= spare_bytes < matrix.frame_bytes // matrix.rows:  # some writers pad, but not by a whole row
        return file_message(path, "is damaged: its pixels do not match its matrix")
    return None


def _read(
    path: Path, stored: PixelLocation, matrix: PixelFormat, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != stored.file_bytes:
                raise UnfitInputError(file_message(path, "changed while the study was being read"))
            read = _read_encapsulated if stored.length is None else _read_native
            yield from read(file, stored, matrix, indices)
    except PARSING_ERRORS as error:
        fault = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "has damaged pixels"
        raise UnfitInputError(file_message(path, fault)) from error


def _read_native(
    file: BinaryIO, stored: PixelLocation, matrix: PixelFormat, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    size = matrix.frame_bytes
    if stored.deflated_from is not None:
        file = BytesIO(inflate(file, stored.deflated_from, stored.offset + (indices[-1] + 1) * size))
    for index in indices:
        file.seek(stored.offset + index * size)
        yield index, file.read(size)


def _read_encapsulated(
    file: BinaryIO, stored: PixelLocation, matrix: PixelFormat, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    file.seek(stored.offset)
    wanted, frames = set(indices), generate_frames(file, number_of_frames=matrix.frames)
    for index, frame in zip(range(matrix.frames), frames, strict=True):
        if index in wanted:
            yield index, frame


def _decode_slice(frame: bytes, path: Path, stored: PixelLocation, matrix: PixelFormat) -> PixelWords:
    is_unsuspected = stored.length is None and stored.transfer_syntax in _JPEG_CODECS and not stored.is_lossy
    if is_unsuspected and (codestream := describe_codestream(frame)) and codestream.is_lossy:
        raise UnfitInputError(file_message(path, "has frames with lossy compression"))
    return _decode(frame, path, stored, matrix)[..., 0]


def _decode(frame: bytes, path: Path, stored: PixelLocation, matrix: PixelFormat) -> PixelWords:
    shape, kind = (matrix.rows, matrix.columns, matrix.samples), f"u{matrix.sample_bytes}"
    try:
        if stored.length is not None:
            byte_order = ">" if stored.transfer_syntax == uid.ExplicitVRBigEndian else "<"
            values = _interleaved(np.frombuffer(frame, byte_order + kind), shape, matrix.is_planar)
        elif stored.transfer_syntax == uid.RLELossless:
            planes = imagecodecs.dicomrle_decode(frame, f"<{kind}")
            values = _interleaved(np.frombuffer(planes, f"<{kind}"), shape, is_planar=True)
        else:
            _check_codestream(frame, shape)
            values = _JPEG_CODECS[stored.transfer_syntax](frame).reshape(shape)
    except (RuntimeError, ValueError) as error:
        raise UnfitInputError(file_message(path, "has pixels that cannot be decoded")) from error
    return values.astype(np.uint16, copy=False)


def _interleaved(values: NDArray[np.generic], shape: Shape, is_planar: bool) -> NDArray[np.generic]:
    return values.reshape(shape[2], *shape[:2]).transpose(1, 2, 0) if is_planar else values.reshape(shape)


def _check_codestream(frame: bytes, shape: Shape) -> None:
    """A codec allocates what the frame asks for, and may make up the pixels of a short one."""
    codestream = describe_codestream(frame)
    if codestream is None or codestream.shape != shape or END_OF_IMAGE not in frame[-256:]:
        raise ValueError("The frame is cut short or is not of the header's size.")


# MERGED: Stored values to Hounsfield units, with the padding marked.


def why_not_hounsfield(image: Slice) -> str | None:
    encoding, unit = image.encoding, image.encoding.unit.upper()
    if not encoding.slope or encoding.intercept is None:
        found = image.unreadable_value("RescaleSlope", "RescaleIntercept") or "no rescale slope and intercept"
        return f"Its images have {found}, so their densities in HU are unknown."
    # GDCM writes "unspecified" into each CT that it saves; an original image is in HU (PS3.3 C.8.2.1).
    if unit in ("", "HU") or unit.startswith("HOUN") or (unit == "US" and image.technique.is_original):
        return None
    return f'Its pixel values are not in HU (rescale type "{encoding.unit}").'


def to_hounsfield(words: PixelWords, encoding: Encoding, out: Hounsfield | None = None) -> Hounsfield:
    """Convert one slice."""
    densities, ambiguous = _tables(encoding)
    hu = densities.take(words, out=out, mode="wrap")  # the default mode buffers `out`
    if ambiguous is not None:
        hu[_joined_to_edge(ambiguous.take(words))] = PADDING_HU
    return hu


@lru_cache(maxsize=16)
def _tables(encoding: Encoding) -> tuple[Hounsfield, Mask | None]:
    """Return, for each 16-bit word, its HU, and whether it is padding that could also be a density."""
    stored = stored_value_table(encoding.bits_stored, encoding.high_bit, encoding.is_signed)
    hu = np.rint(stored * (encoding.slope or 1.0) + (encoding.intercept or 0.0))
    is_fill = hu <= MAX_PADDING_HU
    densities = np.where(is_fill, PADDING_HU, hu.clip(max=np.iinfo(np.int16).max)).astype(np.int16)
    if not encoding.padding:
        return densities, None
    limits = stored[list(encoding.padding)]
    ambiguous = (stored >= limits.min()) & (stored <= limits.max()) & ~is_fill
    return densities, ambiguous if ambiguous.any() else None


def _joined_to_edge(mask: Mask) -> Mask:
    """Padding declared as −1024 HU is also the density of bullae, but those lie inside the patient."""
    from scipy import ndimage  # slow to import, and seldom needed

    labels, count = ndimage.label(mask)
    is_outside = np.zeros(count + 1, bool)
    is_outside[labels[[0, -1]]] = is_outside[labels[:, [0, -1]]] = True
    is_outside[0] = False
    return np.asarray(is_outside.take(labels))
