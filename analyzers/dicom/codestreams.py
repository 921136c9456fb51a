"""The size and lossiness of a JPEG, JPEG-LS or JPEG 2000 frame, read from its markers."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

END_OF_IMAGE = b"\xff\xd9"

# Markers of ITU-T T.81 (JPEG), T.87 (JPEG-LS) and T.800 (JPEG 2000).
_JPEG_START, _JPEG_2000_START = b"\xff\xd8", b"\xff\x4f\xff\x51"
_SOF_DCT, _SOF_LOSSLESS, _SOF_LS, _SOS = (0xC0, 0xC1, 0xC2), 0xC3, 0xF7, 0xDA
_SIZ, _COD, _SOT = 0x51, 0x52, 0x90


@dataclass(frozen=True)
class Codestream:
    shape: tuple[int, int, int]  # rows, columns, components
    is_lossy: bool


def describe_codestream(frame: bytes) -> Codestream | None:
    """Return None if the frame is in another format, or its markers are damaged."""
    try:
        if frame.startswith(_JPEG_START):
            return _describe_jpeg(dict(_segments(frame, 2)))
        return _describe_jpeg_2000(dict(_segments(frame, frame.index(_JPEG_2000_START) + 2)))
    except (LookupError, ValueError, struct.error):
        return None


def _describe_jpeg(segments: dict[int, bytes]) -> Codestream:
    [process] = segments.keys() & {*_SOF_DCT, _SOF_LOSSLESS, _SOF_LS}
    scan = segments[_SOS]
    near, point_transform = scan[-3] if process == _SOF_LS else 0, scan[-1] & 0x0F
    is_lossy = process in _SOF_DCT or near > 0 or point_transform > 0
    return Codestream(struct.unpack_from(">xHHB", segments[process]), is_lossy)


def _describe_jpeg_2000(segments: dict[int, bytes]) -> Codestream:
    right, bottom, left, top, components = struct.unpack_from(">2x4L16xH", segments[_SIZ])
    is_irreversible = segments[_COD][9] == 0
    return Codestream((bottom - top, right - left, components), is_irreversible)


def _segments(frame: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """Yield each marker and its parameters, up to the start of the compressed data."""
    marker = None
    while marker not in (_SOS, _SOT) and frame[at] == 0xFF:
        marker, length = struct.unpack_from(">xBH", frame, at)
        if marker == 0xFF:  # a fill byte
            at += 1
        else:
            yield marker, frame[at + 4 : at + 2 + length]
            at += 2 + length
