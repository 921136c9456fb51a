"""Reading lung lobes from another program's DICOM SEG. Import this late: highdicom is slow to load."""

import re
from pathlib import Path

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import generate_frames

from analyzers.dicom.codestreams import describe_codestream
from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import VALUE_ERRORS, Part10File, PixelLocation, UnreadableFileError, parse_file
from analyzers.dicom.stacks import Stack
from analyzers.errors import UnfitInputError
from analyzers.input_checks import MAX_DECODED_BYTES, why_too_large
from analyzers.volume_files import place_labels

_LEVELS = {"upper": "upper", "superior": "upper", "middle": "middle", "lower": "lower", "inferior": "lower"}
_ABBREVIATIONS = {"rul": "upper", "lul": "upper", "rml": "middle", "rll": "lower", "lll": "lower"}
_WRONG_SIZE = "its pixels do not match its matrix."


def read_lobe_seg(instance: Instance, stack: Stack) -> tuple[NDArray[np.uint16], dict[int, str]] | None:
    """Return labels on the stack's grid and each one's level, or None if the SEG has no lobes for it."""
    if instance.damage:
        raise UnfitInputError(instance.damage)
    try:
        with without_pydicom_warnings():
            header = parse_file(instance.path).header.as_dataset()
            segments = header.SegmentSequence
            levels = {item.SegmentNumber: level for item in segments if (level := _level_of(item))}
            if len(levels) < 2 or not _refers_to(header, stack):
                return None
            _add_pixels(header, instance.path, instance.pixel_data)
            lobes = _read_segments(header, list(levels))
    except (*VALUE_ERRORS, UnreadableFileError) as error:
        raise UnfitInputError(f"The study's SEG cannot be read: {error}") from error
    return place_labels(lobes.array, lobes.affine, stack.grid), dict(enumerate(levels.values(), 1))


def _add_pixels(header: Dataset, path: Path, pixels: PixelLocation | None) -> None:
    """Read the pixel data into `header`, unless they would take more memory than its matrix allows."""
    shape, frames = (header.Rows, header.Columns, 1), header.NumberOfFrames
    _check_size(1, header.Rows, header.Columns)
    size_bytes = header.Rows * header.Columns * frames * header.BitsAllocated // 8
    if size_bytes > MAX_DECODED_BYTES:
        raise UnfitInputError(f"The study's SEG is over the limit of {MAX_DECODED_BYTES >> 30} GiB.")
    # Spare bytes are ignored, but only as many as padding can explain.
    if pixels is None or (pixels.length or 0) > 2 * size_bytes + 2:
        raise ValueError(_WRONG_SIZE)
    with path.open("rb") as file:
        stream = Part10File(file).stream
        stream.seek(pixels.offset)
        header.add_new("PixelData", "OB", stream.read(pixels.length or pixels.file_bytes))
    header.file_meta = FileMetaDataset()
    header.file_meta.add_new("TransferSyntaxUID", "UI", pixels.transfer_syntax)
    if pixels.length is None:  # a codec allocates whatever size a frame claims
        codestreams = map(describe_codestream, generate_frames(header.PixelData, number_of_frames=frames))
        if any(codestream and codestream.shape != shape for codestream in codestreams):
            raise ValueError(_WRONG_SIZE)


def _check_size(slices: int, rows: int, columns: int) -> None:
    if reason := why_too_large(slices, rows, columns):
        raise UnfitInputError(f"The study's SEG is too large. {reason}")


def _read_segments(header: Dataset, numbers: list[int]) -> highdicom.Volume:
    seg = highdicom.seg.Segmentation.from_dataset(header, copy=False)
    if geometry := seg.get_volume_geometry():  # a few frames that lie far apart make a large volume
        _check_size(*geometry.spatial_shape)
    if header.Rows * header.Columns % 8:
        seg.convert_pixel_data()  # highdicom cannot read single frames that start within a byte
    return seg.get_volume(
        segment_numbers=numbers, combine_segments=True, relabel=True, skip_overlap_checks=True, dtype=np.uint8
    )


def _level_of(segment: Dataset) -> str | None:
    meanings = [code.get("CodeMeaning", "") for code in segment.get("SegmentedPropertyTypeCodeSequence", [])]
    for name in (*meanings, segment.get("SegmentLabel", "")):
        words = re.findall("[a-z]+", name.lower())
        known = _ABBREVIATIONS | (_LEVELS if "lobe" in words else {})
        if level := next((known[word] for word in words if word in known), None):
            return level
    return None


def _refers_to(header: Dataset, stack: Stack) -> bool:
    """A shared frame of reference is enough: the caller checks that the lobes overlap the lungs."""
    series = {item.get("SeriesInstanceUID") for item in header.get("ReferencedSeriesSequence", [])}
    return stack.source.uid in series or header.get("FrameOfReferenceUID") == stack.frame_of_reference_uid
