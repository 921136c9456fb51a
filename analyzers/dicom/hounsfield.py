"""Stored values to Hounsfield units, with the padding marked."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzers.dicom.decoding import Words, stored_values
from analyzers.dicom.slices import Encoding, Slice
from analyzers.geometry import Hounsfield, Mask
from analyzers.volumes import PADDING_HU

# Scanners fill the corners with −1500, −2000, −2048 or −3024 HU, and often do not say so.
HIGHEST_FILL_HU = -1400


def why_not_hounsfield(image: Slice) -> str | None:
    encoding, unit = image.encoding, image.encoding.unit.upper()
    if not encoding.slope or encoding.intercept is None:
        found = image.unreadable_value("RescaleSlope", "RescaleIntercept") or "no rescale slope and intercept"
        return f"Its images have {found}, so their densities in HU are unknown."
    # GDCM writes "unspecified" into each CT that it saves; an original image is in HU (PS3.3 C.8.2.1).
    if unit in ("", "HU") or unit.startswith("HOUN") or (unit == "US" and image.technique.is_original):
        return None
    return f'Its pixel values are not in HU (rescale type "{encoding.unit}").'


def to_hounsfield(words: Words, encoding: Encoding, out: Hounsfield | None = None) -> Hounsfield:
    """Convert one slice."""
    densities, ambiguous = _tables(encoding)
    hu = densities.take(words, out=out, mode="wrap")  # the default mode buffers `out`
    if ambiguous is not None:
        hu[_joined_to_edge(ambiguous.take(words))] = PADDING_HU
    return hu


@lru_cache(maxsize=16)
def _tables(encoding: Encoding) -> tuple[Hounsfield, Mask | None]:
    """Return, for each 16-bit word, its HU, and whether it is padding that could also be a density."""
    stored = stored_values(encoding.bits_stored, encoding.high_bit, encoding.is_signed)
    hu = np.rint(stored * (encoding.slope or 1.0) + (encoding.intercept or 0.0))
    is_fill = hu <= HIGHEST_FILL_HU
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


def why_implausible(hu: Hounsfield) -> str | None:
    """Catch a wrong intercept or sign, which moves every density by about 1000 HU or more."""
    sample = _sample(hu)
    real = sample[sample != PADDING_HU]
    lowest, highest = np.percentile(real, (1, 90)) if real.size else (PADDING_HU, PADDING_HU)
    is_too_high = lowest > -500 and highest > 800
    is_too_low = highest < -500 and real.size < 0.6 * sample.size  # the air has passed for padding
    if is_too_high or is_too_low:
        return "Its densities are not true HU: air is far from −1000. The rescale or pixel sign is wrong."
    return None


def has_hounsfield_scale(values: NDArray[Any]) -> bool:
    """Say whether a scan that states no unit holds air or lung, soft tissue, and little that is neither."""
    sample = _sample(values)
    is_fill = sample <= HIGHEST_FILL_HU
    if not (real := sample[~is_fill]).size:
        return False
    # Padding takes a few constant values. Many different ones are air and lung on a stretched scale.
    varied_fill = np.sort(np.unique_counts(sample[is_fill]).counts)[:-3].sum()
    return bool(
        np.mean(real < -500) > 0.01
        and np.mean((real > -200) & (real < 200)) > 0.01
        and np.mean(real > 800) < 0.1
        and varied_fill < 0.1 * sample.size
    )


def _sample(volume: NDArray[Any]) -> NDArray[Any]:
    return volume[tuple(slice(None, None, max(size // 32, 1)) for size in volume.shape)]
