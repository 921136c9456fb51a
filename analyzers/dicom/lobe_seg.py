"""Reading lung lobes from another program's DICOM SEG. Import this late: highdicom is slow to load."""

import re
from pathlib import Path

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import Stack
from analyzers.errors import UnfitInputError
from analyzers.input_checks import MAX_DECODED_BYTES
from analyzers.volume_files import place_labels

_LEVELS = {"upper": "upper", "superior": "upper", "middle": "middle", "lower": "lower", "inferior": "lower"}
_ABBREVIATIONS = {"rul": "upper", "lul": "upper", "rml": "middle", "rll": "lower", "lll": "lower"}


def read_lobe_seg(instance: Instance, stack: Stack) -> tuple[NDArray[np.uint16], dict[int, str]] | None:
    """Return labels on the stack's grid and each one's level, or None if the SEG has no lobes for it."""
    if instance.damage:
        raise UnfitInputError(instance.damage)
    try:
        with without_pydicom_warnings():
            header = dcmread(instance.path, stop_before_pixels=True, force=True)
            segments = header.SegmentSequence
            levels = {item.SegmentNumber: level for item in segments if (level := _level_of(item))}
            if len(levels) < 2 or not _refers_to(header, stack):
                return None
            lobes = _read_segments(instance.path, header, list(levels))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnfitInputError(f"The study's SEG cannot be read: {error}") from error
    return place_labels(lobes.array, lobes.affine, stack.grid), dict(enumerate(levels.values(), 1))


def _read_segments(path: Path, header: Dataset, numbers: list[int]) -> highdicom.Volume:
    if header.Rows * header.Columns * header.NumberOfFrames * header.BitsAllocated // 8 > MAX_DECODED_BYTES:
        raise UnfitInputError(f"The study's SEG is over the limit of {MAX_DECODED_BYTES >> 30} GiB.")
    seg = highdicom.seg.Segmentation.from_dataset(dcmread(path, force=True), copy=False)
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
