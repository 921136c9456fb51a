"""Stored values out of files, as 16-bit words.

The codecs are those of imagecodecs rather than pydicom's plugins: they release the interpreter lock.
"""

import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from io import BytesIO
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import generate_frames

from analyzers.dicom.codestreams import END_OF_IMAGE, describe_codestream
from analyzers.dicom.files import PixelData, about, inflate
from analyzers.dicom.headers import PARSING_ERRORS
from analyzers.dicom.instances import Instance
from analyzers.dicom.limits import why_too_large
from analyzers.dicom.slices import Slice
from analyzers.errors import UnfitInputError

Words = NDArray[np.uint16]

_JPEG_CODECS: dict[str, Callable[[bytes], NDArray[np.generic]]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}
_COMPRESSED_SYNTAXES = {*_JPEG_CODECS, uid.RLELossless}
# Some tools decompress a file and leave its transfer syntax as it was.
_SYNTAXES = {*_COMPRESSED_SYNTAXES, *uid.UncompressedTransferSyntaxes}


def why_undecodable(instance: Instance) -> str | None:
    """Say what the header shows to be wrong with a CT file's pixels."""
    if instance.damage or (stored := instance.pixel_data) is None:
        return instance.damage
    first, frames = instance.slices[0], len(instance.slices)
    if reason := why_too_large(frames, first.plane.rows, first.plane.columns):
        return reason
    if first.encoding.bits_allocated != 16 or first.encoding.high_bit > 15:
        return about(instance.path, "does not hold the 16-bit pixels of a CT image")
    if stored.transfer_syntax not in (_COMPRESSED_SYNTAXES if stored.length is None else _SYNTAXES):
        syntax = uid.UID(stored.transfer_syntax).name
        return about(instance.path, f"has pixels in a form that cannot be read (transfer syntax {syntax})")
    if stored.length is None:
        return None
    spare_bytes = stored.length - frames * _frame_bytes(first)
    if not 0 <= spare_bytes < 2 * first.plane.columns:  # some writers pad, but not by a whole row
        return about(instance.path, "is damaged: its pixels do not match its matrix")
    return None


def read_frames(instance: Instance, indices: Collection[int]) -> Iterator[tuple[int, Callable[[], Words]]]:
    """Read a file once, and yield for each wanted frame its index and a call that decodes it."""
    if reason := why_undecodable(instance):
        raise UnfitInputError(reason)
    stored = instance.pixel_data
    assert stored is not None
    try:
        with instance.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != stored.file_bytes:
                raise UnfitInputError(about(instance.path, "changed while the study was being read"))
            read = _read_encapsulated if stored.length is None else _read_native
            for index, frame in read(file, stored, instance, sorted(indices)):
                yield index, partial(_decode, frame, stored, instance)
    except PARSING_ERRORS as error:
        fault = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "has damaged pixels"
        raise UnfitInputError(about(instance.path, fault)) from error


def _frame_bytes(image: Slice) -> int:
    return 2 * image.plane.rows * image.plane.columns


def _read_native(
    file: BinaryIO, stored: PixelData, instance: Instance, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    size = _frame_bytes(instance.slices[0])
    if stored.deflated_from is not None:
        file = BytesIO(inflate(file, stored.deflated_from, stored.offset + (indices[-1] + 1) * size))
    for index in indices:
        file.seek(stored.offset + index * size)
        yield index, file.read(size)


def _read_encapsulated(
    file: BinaryIO, stored: PixelData, instance: Instance, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    file.seek(stored.offset)
    wanted, count = set(indices), len(instance.slices)
    frames = generate_frames(file, number_of_frames=count)
    for index, frame in zip(range(count), frames, strict=True):
        if index in wanted:
            yield index, frame


def _decode(frame: bytes, stored: PixelData, instance: Instance) -> Words:
    shape = (instance.slices[0].plane.rows, instance.slices[0].plane.columns)
    try:
        if stored.length is not None:
            byte_order = ">" if stored.transfer_syntax == uid.ExplicitVRBigEndian else "<"
            return np.frombuffer(frame, f"{byte_order}u2").reshape(shape)
        if stored.transfer_syntax == uid.RLELossless:
            return np.frombuffer(imagecodecs.dicomrle_decode(frame, "<u2"), "<u2").reshape(shape)
        _check_codestream(frame, shape, stored, instance)
        return _JPEG_CODECS[stored.transfer_syntax](frame).astype(np.uint16, copy=False)
    except (RuntimeError, ValueError) as error:
        raise UnfitInputError(about(instance.path, "has pixels that cannot be decoded")) from error


def _check_codestream(frame: bytes, shape: tuple[int, int], stored: PixelData, instance: Instance) -> None:
    """A codec allocates what the frame asks for, and may make up the pixels of a short one."""
    codestream = describe_codestream(frame)
    if codestream is None or codestream.shape != (*shape, 1) or END_OF_IMAGE not in frame[-256:]:
        raise ValueError("The frame is cut short or is not of the header's size.")
    if codestream.is_lossy and not stored.is_lossy:
        raise UnfitInputError(about(instance.path, "has frames with lossy compression"))
