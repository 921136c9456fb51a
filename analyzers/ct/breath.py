"""Judging a scan's breath with no second scan to compare it with."""

import re

import numpy as np
from scipy import ndimage

from analyzers.geometry import Floats
from analyzers.lungs.morphology import VOXEL_MM, erode
from analyzers.lungs.segmentation import Lungs

_EXPIRATION = re.compile(
    r"(?<![a-z])(exs?p(ir|(?![a-z]))|esp(ir|(?![a-z]))|exh|ausatm|uitadem|utand|wydech)|выдох|呼[気气氣]|호기"
)
_INSPIRATION = re.compile(r"(?<![a-z])(insp|inh|einatm|inadem|inand|wdech)|вдох|吸[気气氣]|흡기")


def says_expiration(description: str) -> bool:
    """A protocol name such as "Insp/Exp" says nothing about one series."""
    words = description.casefold()
    return bool(_EXPIRATION.search(words)) and not _INSPIRATION.search(words)


def says_inspiration(description: str) -> bool:
    words = description.casefold()
    return bool(_INSPIRATION.search(words)) and not _EXPIRATION.search(words)


def denser_quarter_hu(lungs: Lungs) -> float:
    """The part of a lung that empties best shows its breath best."""
    return float(np.percentile(_core_hu(lungs), 75))


def sign_of_expiration(lungs: Lungs) -> str | None:
    """Return what in the pixels suggests an expiration, if anything does."""
    darker_hu, denser_hu = np.percentile(_core_hu(lungs), [25, 75])
    if denser_hu > -780:
        return f"a quarter of the lung is denser than {denser_hu:.0f} HU"
    if denser_hu > -845 and denser_hu - darker_hu > 125:
        return "its lungs show the mosaic of air trapping"
    if (roundness := trachea_roundness(lungs)) is not None and roundness < 0.75:
        return "the back wall of the trachea bows inwards"
    return None


def trachea_roundness(lungs: Lungs) -> float | None:
    """Return the depth of the trachea down its middle over its width. The back wall bows in on expiration."""
    lumen = lungs.airways & (lungs.chest.hu < -600)
    ratios = []
    for section in lumen[lungs.trachea.any((1, 2)) & lungs.mask.any((1, 2))]:
        columns = np.flatnonzero(section.any(0))
        if 5 <= len(columns) <= 32 / VOXEL_MM and ndimage.label(section)[1] == 1:
            middle = columns[len(columns) // 2 - 1 : len(columns) // 2 + 1]
            ratios.append(section[:, middle].sum(0).mean() / len(columns))
    return float(np.median(ratios)) if len(ratios) >= 5 else None


def _core_hu(lungs: Lungs) -> Floats:
    core = erode(lungs.mask, 2)
    return lungs.chest.hu[core if core.any() else lungs.mask]
