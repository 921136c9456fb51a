"""Checks that DICOM files and image files share: size limits, plausible densities and printable text."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzers.geometry import PADDING_HU, Hounsfield

# Each limit is well above real scans, and is checked before memory is allocated.
MAX_HEADER_BYTES = 64 * 2**20
MAX_MATRIX = 4096
MAX_SLICES = 10_000
MAX_DECODED_BYTES = 8 * 2**30

# Scanners pad the corners with −1500, −2000, −2048 or −3024 HU, and often do not declare it.
MAX_PADDING_HU = -1400


def why_too_large(slices: int, rows: int, columns: int) -> str | None:
    if max(rows, columns) > MAX_MATRIX:
        return f"Its matrix of {rows} × {columns} is past the limit of {MAX_MATRIX} × {MAX_MATRIX}."
    if slices > MAX_SLICES:
        return f"It spans {slices:,} slices, past the limit of {MAX_SLICES:,}."
    if (size := 2 * slices * rows * columns) > MAX_DECODED_BYTES:
        return f"Its pixels take {size / 2**30:.1f} GiB, past the limit of {MAX_DECODED_BYTES >> 30} GiB."
    return None


def printable(text: str) -> str:
    """Replace null padding and control characters, which a terminal would act on, with spaces."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in "\u3000\u200c\u200d" else " " for each in text)


def has_hounsfield_scale(values: NDArray[Any]) -> bool:
    """Return whether values with no stated unit look like HU: some air, some soft tissue, little bone."""
    sample = _sample(values)
    is_padding = sample <= MAX_PADDING_HU
    if not (real := sample[~is_padding]).size:
        return False
    # Padding has only a few distinct values. Many low values mean air and lung on a stretched scale.
    varied_padding = np.sort(np.unique_counts(sample[is_padding]).counts)[:-3].sum()
    return bool(
        np.mean(real < -500) > 0.01
        and np.mean((real > -200) & (real < 200)) > 0.01
        and np.mean(real > 800) < 0.1
        and varied_padding < 0.1 * sample.size
    )


def why_densities_are_implausible(hu: Hounsfield) -> str | None:
    """Detect a wrong rescale intercept or pixel sign, which shifts every density by about 1000 HU or more."""
    sample = _sample(hu)
    real = sample[sample != PADDING_HU]
    lowest, highest = np.percentile(real, (1, 90)) if real.size else (PADDING_HU, PADDING_HU)
    is_too_high = lowest > -500 and highest > 800
    is_too_low = highest < -500 and real.size < 0.6 * sample.size  # air was mistaken for padding
    if is_too_high or is_too_low:
        return "Its densities are not true HU: air is far from −1000. The rescale or pixel sign is wrong."
    return None


def _sample(volume: NDArray[Any]) -> NDArray[Any]:
    return volume[tuple(slice(None, None, max(size // 32, 1)) for size in volume.shape)]
