"""Judging a scan's breath with no second scan to compare it with."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from analyzers.geometry import Mask
from analyzers.lungs.coarse import VOXEL_MM, erode
from analyzers.lungs.parts import divide_into_thirds
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs

# Densities are upper quartiles, and spreads are interquartile ranges.
DENSE_HU = -780
MOSAIC_DENSE_HU, MOSAIC_SPREAD_HU = -790, 125
SPARED_HU, EVEN_SPREAD_HU = -790, 85
TRAPPED_MEDIAN_HU = -890
SUBPLEURAL_DEPTH_MM, SUBPLEURAL_HU, CLEARLY_SUBPLEURAL_HU = 20, 60, 170
FLAT_TRACHEA = 0.75
_UPPER_THIRDS = (1, 4)

_EXPIRATION = re.compile(
    r"(?<![a-z])(exs?p(ir|(?![a-z]))|esp(ir|(?![a-z]))|exh|ausatm|uitadem|utand|wydech)|выдох|呼[気气氣]|호기"
)
_INSPIRATION = re.compile(r"(?<![a-z])(insp|inh|einatm|inadem|inand|wdech)|вдох|吸[気气氣]|흡기")


class _Density(NamedTuple):
    """The quartiles of a region's density."""

    darker_hu: float
    median_hu: float
    denser_hu: float

    @classmethod
    def of(cls, lungs: Lungs, region: Mask) -> "_Density":
        return cls(*np.percentile(lungs.chest.hu[region], [25, 50, 75]).tolist())

    @property
    def spread_hu(self) -> float:
        return self.denser_hu - self.darker_hu

    @property
    def is_normal(self) -> bool:
        """Whether it is that of healthy lung on inspiration."""
        is_even = self.spread_hu < EVEN_SPREAD_HU
        return is_even and self.median_hu > TRAPPED_MEDIAN_HU and self.denser_hu <= SPARED_HU


def says_expiration(description: str) -> bool:
    """A protocol name such as "Insp/Exp" says nothing about one series."""
    words = description.casefold()
    return bool(_EXPIRATION.search(words)) and not _INSPIRATION.search(words)


def says_inspiration(description: str) -> bool:
    words = description.casefold()
    return bool(_INSPIRATION.search(words)) and not _EXPIRATION.search(words)


def denser_quarter_hu(lungs: Lungs) -> float:
    """The part of a lung that empties best shows its breath best."""
    return _Density.of(lungs, _core(lungs)).denser_hu


def sign_of_expiration(lungs: Lungs, description: str = "") -> str | None:
    """Return what in the pixels suggests an expiration, unless disease explains it."""
    core, thirds = _core(lungs), divide_into_thirds(lungs.sides)
    zones = [_Density.of(lungs, zone) for label in range(1, 7) if (zone := core & (thirds == label)).any()]
    sign = _sign_in_density(_Density.of(lungs, core), zones)
    if sign and not _is_disease(lungs, zones, core & ~np.isin(thirds, _UPPER_THIRDS), description):
        return sign
    # Obstructed lungs stay dark on expiration, and then only the trachea shows it. It is also flat in
    # tracheomalacia, so a description can overrule it where the lungs show nothing.
    is_flat = (roundness := trachea_roundness(lungs)) is not None and roundness < FLAT_TRACHEA
    if is_flat and (sign or not says_inspiration(description)):
        return "the back wall of the trachea bows inwards"
    return None


def _sign_in_density(whole: _Density, zones: Sequence[_Density]) -> str | None:
    if whole.denser_hu > DENSE_HU:
        dense = f"a quarter of the lung is denser than −{-whole.denser_hu:.0f} HU"
        return f"{dense}, which widespread disease can also cause"
    # Patchy emphysema is a mosaic on inspiration too, but then no zone is dense.
    if whole.spread_hu > MOSAIC_SPREAD_HU and any(zone.denser_hu > MOSAIC_DENSE_HU for zone in zones):
        return "the lungs show a mosaic of densities, as in air trapping"
    return None


def _is_disease(lungs: Lungs, zones: Sequence[_Density], lower_lungs: Mask, description: str) -> bool:
    """Whether the least affected zone is aerated, and the dense lung lies where a breath would not put it.

    Trapped air stays aerated on expiration too, but it is patchy, and darker than normal lung.
    """
    if all(zone.denser_hu > SPARED_HU for zone in zones):
        return False
    subpleural_hu = _subpleural_excess_hu(lungs, lower_lungs)
    if not any(zone.is_normal for zone in zones):
        # Fibrosis with emphysema looks like fibrosis with air trapping, but for its description.
        return subpleural_hu > CLEARLY_SUBPLEURAL_HU and says_inspiration(description)
    sides = [side for label in (RIGHT, LEFT) if (side := _core(lungs) & (lungs.sides == label)).any()]
    spares_a_lung = any(_Density.of(lungs, side).is_normal for side in sides)
    return subpleural_hu > SUBPLEURAL_HU or spares_a_lung or says_inspiration(description)


def _subpleural_excess_hu(lungs: Lungs, region: Mask) -> float:
    """Return how much denser a region is under the pleura than deep inside, as it is in fibrosis."""
    deep = ndimage.distance_transform_edt(lungs.mask, VOXEL_MM) > SUBPLEURAL_DEPTH_MM
    if not (region & deep).any():
        return 0.0
    return _Density.of(lungs, region & ~deep).median_hu - _Density.of(lungs, region & deep).median_hu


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


def _core(lungs: Lungs) -> Mask:
    core = erode(lungs.mask, 2)
    return core if core.any() else lungs.mask
