"""The modality LUT and the VOI LUT or window (PS3.3 C.11): from stored pixels to display values in 0..1.

Each step transforms a lookup table with an entry for each of the 65,536 possible pixel words, so its cost
does not depend on the size of the image.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import apply_windowing

from analyzers.dicom.decoding import PixelWords, stored_value_table
from analyzers.dicom.headers import Header
from analyzers.geometry import Floats

LookupTable = NDArray[np.float64]

FALLBACK_PERCENTILES = (0.1, 99.9)
_SAMPLED_SIDE_PX = 512
_MIN_CONTRAST = 0.2  # from the 1st to the 99th percentile of the display values
_MAX_CLIPPED_FRACTION = 0.8
_NON_DEFAULT_FUNCTIONS = ("SIGMOID", "LINEAR_EXACT")


def apply_luts(words: PixelWords, header: Header) -> tuple[Floats, bool]:
    """Return the display values, and whether the header's VOI LUT or window was ignored as unusable."""
    bits = min(header.binary("BitsStored") or 16, header.binary("BitsAllocated") or 16)
    high_bit = min(max(header.binary("HighBit") or 0, bits - 1), 15)
    is_signed = header.binary("PixelRepresentation") == 1
    stored = stored_value_table(bits, high_bit, is_signed).astype(np.float64)
    values, sample = _modality_table(stored, header), _without_padding(_subsample(words), stored, header)
    usable = (table for table in _voi_tables(values, header) if _has_usable_contrast(table[sample]))
    if (table := next(usable, None)) is not None:
        return table.astype(np.float32).take(words), False
    has_voi = bool(header.items("VOILUTSequence") or header.numbers("WindowWidth"))
    return _percentile_table(values, sample).take(words), has_voi


def stretch_contrast(words: PixelWords) -> Floats:
    """Return the display values of an image that has no window, by stretching between two percentiles."""
    return _percentile_table(np.arange(2.0**16), _subsample(words)).take(words)


def _percentile_table(values: LookupTable, sample: PixelWords) -> Floats:
    black, white = np.percentile(values[sample], FALLBACK_PERCENTILES)
    return np.asarray(((values - black) / (white - black or 1)).clip(0, 1), np.float32)


def _subsample(words: PixelWords) -> PixelWords:
    step = max(1, min(words.shape) // _SAMPLED_SIDE_PX)
    return words[::step, ::step].ravel()


def _without_padding(sample: PixelWords, stored: LookupTable, header: Header) -> PixelWords:
    limits = stored[[*header.words("PixelPaddingValue"), *header.words("PixelPaddingRangeLimit")]]
    if not limits.size:
        return sample
    unpadded = sample[(stored[sample] < limits.min()) | (stored[sample] > limits.max())]
    return unpadded if unpadded.size else sample


def _modality_table(stored: LookupTable, header: Header) -> LookupTable:
    for lut in header.items("ModalityLUTSequence")[:1]:
        if (values := _apply_lut(stored, lut)) is not None:
            return values
    return stored * (header.number("RescaleSlope") or 1) + (header.number("RescaleIntercept") or 0)


def _voi_tables(values: LookupTable, header: Header) -> Iterator[LookupTable]:
    """Yield the result of the first VOI LUT and then of the first window, skipping a malformed one."""
    for lut in header.items("VOILUTSequence")[:1]:
        if (output := _apply_lut(values, lut)) is not None:
            # LUT descriptors can state the wrong bit depth, so take it from the largest entry.
            yield output / (2 ** max(int(output.max()).bit_length(), 1) - 1)
    centre, width = header.number("WindowCenter"), header.number("WindowWidth")
    if (function := header.code("VOILUTFunction").upper()) not in _NON_DEFAULT_FUNCTIONS:
        function = "LINEAR"
    if centre is not None and width is not None and width > (1 if function == "LINEAR" else 0):
        yield _apply_window(values, centre, width, function)


def _apply_lut(values: LookupTable, lut: Header) -> LookupTable | None:
    """Used instead of pydicom's, which wraps around past an 8-bit table's end and refuses rescaled values."""
    descriptor, entries = lut.words("LUTDescriptor"), np.array(lut.words("LUTData"), "<u2")
    if len(descriptor) != 3:
        return None
    count, first, bits = descriptor[0] or 2**16, descriptor[1], descriptor[2]
    if bits == 8 and len(entries) == (count + 1) // 2:  # two entries are packed into each word
        entries = entries.view(np.uint8)
    if len(entries) < count:
        return None
    if first >= 2**15 and values.min() < 0:
        first -= 2**16
    return np.asarray(entries[np.rint(values - first).clip(0, count - 1).astype(int)], np.float64)


def _apply_window(values: LookupTable, centre: float, width: float, function: str) -> LookupTable:
    window = Dataset()
    window.PhotometricInterpretation, window.VOILUTFunction = "MONOCHROME2", function
    window.BitsStored, window.PixelRepresentation = 1, 0  # so that the output runs from 0 to 1
    window.WindowCenter, window.WindowWidth = centre, width
    with np.errstate(over="ignore"):  # a sigmoid's exponential overflows far from the centre
        return apply_windowing(values, window)


def _has_usable_contrast(display_values: LookupTable) -> bool:
    dark, bright = np.percentile(display_values, (1, 99))
    is_clipped = (display_values < 0.004) | (display_values > 0.996)
    return bool(bright - dark >= _MIN_CONTRAST and is_clipped.mean() <= _MAX_CLIPPED_FRACTION)
