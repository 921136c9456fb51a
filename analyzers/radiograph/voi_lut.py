"""Stored values to the greys that a viewer shows (PS3.3 C.11), from 0 to 1.

Each step works on a table of the 65,536 words, so its cost does not grow with the image.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import apply_windowing

from analyzers.dicom.decoding import PixelWords, stored_value_table
from analyzers.dicom.headers import Header
from analyzers.geometry import Floats

Table = NDArray[np.float64]  # a value for each word

FALLBACK_PERCENTILES = (0.1, 99.9)
_SAMPLED_SIDE = 512
_LEAST_CONTRAST = 0.2  # between the 1st and 99th percentiles, under a window that suits the image
_MOST_CLIPPED = 0.8
_OTHER_FUNCTIONS = ("SIGMOID", "LINEAR_EXACT")  # than LINEAR


def to_greys(words: PixelWords, header: Header) -> tuple[Floats, bool]:
    """Apply the modality and VOI steps. Also say whether a stated LUT or window was of no use."""
    bits = min(header.binary("BitsStored") or 16, header.binary("BitsAllocated") or 16)
    high_bit = min(max(header.binary("HighBit") or 0, bits - 1), 15)
    is_signed = header.binary("PixelRepresentation") == 1
    stored = stored_value_table(bits, high_bit, is_signed).astype(np.float64)
    values, sample = _modality_values(stored, header), _without_padding(_sample(words), stored, header)
    usable = (table for table in _voi_tables(values, header) if _shows_anatomy(table[sample]))
    if (table := next(usable, None)) is not None:
        return table.astype(np.float32).take(words), False
    is_stated = bool(header.items("VOILUTSequence") or header.numbers("WindowWidth"))
    return _fallback(values, sample).take(words), is_stated


def stretched(words: PixelWords) -> Floats:
    """Return the greys of an image that states no window."""
    return _fallback(np.arange(2.0**16), _sample(words)).take(words)


def _fallback(values: Table, sample: PixelWords) -> Floats:
    black, white = np.percentile(values[sample], FALLBACK_PERCENTILES)
    return np.asarray(((values - black) / (white - black or 1)).clip(0, 1), np.float32)


def _sample(words: PixelWords) -> PixelWords:
    step = max(1, min(words.shape) // _SAMPLED_SIDE)
    return words[::step, ::step].ravel()


def _without_padding(sample: PixelWords, stored: Table, header: Header) -> PixelWords:
    limits = stored[[*header.words("PixelPaddingValue"), *header.words("PixelPaddingRangeLimit")]]
    if not limits.size:
        return sample
    real = sample[(stored[sample] < limits.min()) | (stored[sample] > limits.max())]
    return real if real.size else sample


def _modality_values(stored: Table, header: Header) -> Table:
    for lut in header.items("ModalityLUTSequence")[:1]:
        if (values := _looked_up(stored, lut)) is not None:
            return values
    return stored * (header.number("RescaleSlope") or 1) + (header.number("RescaleIntercept") or 0)


def _voi_tables(values: Table, header: Header) -> Iterator[Table]:
    """Yield the first LUT and then the first window, where each is well formed."""
    for lut in header.items("VOILUTSequence")[:1]:
        if (greys := _looked_up(values, lut)) is not None:
            # Descriptors misstate the depth, so the entries give it.
            yield greys / (2 ** max(int(greys.max()).bit_length(), 1) - 1)
    centre, width = header.number("WindowCenter"), header.number("WindowWidth")
    function = header.code("VOILUTFunction").upper()
    if centre is not None and width is not None and width > (0 if function in _OTHER_FUNCTIONS else 1):
        yield _windowed(values, centre, width, function if function in _OTHER_FUNCTIONS else "LINEAR")


def _looked_up(values: Table, lut: Header) -> Table | None:
    """pydicom's version wraps around past the end of an 8-bit table, and refuses rescaled values."""
    descriptor, entries = lut.words("LUTDescriptor"), np.array(lut.words("LUTData"), "<u2")
    if len(descriptor) != 3:
        return None
    count, first, bits = descriptor[0] or 2**16, descriptor[1], descriptor[2]
    if bits == 8 and len(entries) == (count + 1) // 2:  # packed two to a word
        entries = entries.view(np.uint8)
    if len(entries) < count:
        return None
    if first >= 2**15 and values.min() < 0:
        first -= 2**16
    return np.asarray(entries[np.rint(values - first).clip(0, count - 1).astype(int)], np.float64)


def _windowed(values: Table, centre: float, width: float, function: str) -> Table:
    window = Dataset()
    window.PhotometricInterpretation, window.VOILUTFunction = "MONOCHROME2", function
    window.BitsStored, window.PixelRepresentation = 1, 0  # so that the output runs from 0 to 1
    window.WindowCenter, window.WindowWidth = centre, width
    with np.errstate(over="ignore"):  # far out on a sigmoid
        return apply_windowing(values, window)


def _shows_anatomy(greys: Table) -> bool:
    dark, bright = np.percentile(greys, (1, 99))
    is_clipped = (greys < 0.004) | (greys > 0.996)
    return bool(bright - dark >= _LEAST_CONTRAST and is_clipped.mean() <= _MOST_CLIPPED)
