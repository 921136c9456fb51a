"""Signs that a scan is an expiration, from its own pixels and description. docs/ct.md gives the rules."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from analyzers.lungs.coarse import VOXEL_MM
from analyzers.lungs.components import Components
from analyzers.lungs.parts import thirds_of
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs
from analyzers.masks import (
    erode,
    has_label,
    is_empty,
    percentile,
    plane_counts,
    values_in,
)

# Densities are upper quartiles unless they are named as medians. Spreads are interquartile ranges.
DENSE_HU = -780
MOSAIC_DENSE_HU, MOSAIC_SPREAD_HU = -790, 125
SPARED_HU, EVEN_SPREAD_HU = -790, 85
TRAPPED_MEDIAN_HU = -890
SUBPLEURAL_DEPTH_MM, SUBPLEURAL_HU, CLEARLY_SUBPLEURAL_HU = 20, 60, 170
FLAT_TRACHEA_ROUNDNESS = 0.75
_UPPER_THIRDS = (1, 4)

_EXPIRATION = re.compile(
    r"(?<![a-z])(exs?p(ir|(?![a-z]))|esp(ir|(?![a-z]))|exh|ausatm|uitadem|utand|wydech)|выдох|呼[気气氣]|호기"
)
_INSPIRATION = re.compile(r"(?<![a-z])(insp|inh|einatm|inadem|inand|wdech)|вдох|吸[気气氣]|흡기")


class _Quartiles(NamedTuple):
    lower_hu: float
    median_hu: float
    upper_hu: float

    @classmethod
    def of(cls, lungs: Lungs, region: Tensor) -> "_Quartiles":
        hu = values_in(lungs.chest.hu, region)
        return cls(*(percentile(hu, pct) for pct in (25, 50, 75)))

    @property
    def spread_hu(self) -> float:
        return self.upper_hu - self.lower_hu

    @property
    def is_normal(self) -> bool:
        """Whether these are the densities of healthy lung on inspiration."""
        is_even = self.spread_hu < EVEN_SPREAD_HU
        return is_even and self.median_hu > TRAPPED_MEDIAN_HU and self.upper_hu <= SPARED_HU


def says_expiration(description: str) -> bool:
    """A protocol name such as "Insp/Exp" says nothing about one series."""
    words = description.casefold()
    return bool(_EXPIRATION.search(words)) and not _INSPIRATION.search(words)


def says_inspiration(description: str) -> bool:
    words = description.casefold()
    return bool(_INSPIRATION.search(words)) and not _EXPIRATION.search(words)


def upper_quartile_hu(lungs: Lungs) -> float:
    """The densest lung is the part that empties most, so it shows the depth of the breath best."""
    return _Quartiles.of(lungs, _interior(lungs)).upper_hu


def sign_of_expiration(lungs: Lungs, description: str = "") -> str | None:
    """Describe what in the pixels suggests an expiration, if anything does that disease cannot explain."""
    interior, thirds = _interior(lungs), thirds_of(lungs.sides)
    zones = [
        _Quartiles.of(lungs, zone)
        for label in range(1, 7)
        if not is_empty(zone := interior & (thirds == label))
    ]
    sign = _sign_in_density(_Quartiles.of(lungs, interior), zones)
    if sign and not _is_disease(lungs, zones, interior & ~has_label(thirds, _UPPER_THIRDS), description):
        return sign
    # Obstructed lungs stay dark on expiration, so only a flat trachea shows it. Tracheomalacia flattens the
    # trachea too, so a description that says inspiration overrules it if the lungs show no sign.
    is_flat = (roundness := _trachea_roundness(lungs)) is not None and roundness < FLAT_TRACHEA_ROUNDNESS
    if is_flat and (sign or not says_inspiration(description)):
        return "the back wall of the trachea bows inwards, as it does on expiration"
    return None


def _sign_in_density(whole: _Quartiles, zones: Sequence[_Quartiles]) -> str | None:
    if whole.upper_hu > DENSE_HU:
        dense = f"a quarter of the lung is denser than −{-whole.upper_hu:.0f} HU"
        return f"{dense}, which widespread disease can also cause"
    # Patchy emphysema is a mosaic on inspiration too, but then no zone is dense.
    if whole.spread_hu > MOSAIC_SPREAD_HU and any(zone.upper_hu > MOSAIC_DENSE_HU for zone in zones):
        return "the lungs show mosaic attenuation, as in air trapping on expiration"
    return None


def _is_disease(lungs: Lungs, zones: Sequence[_Quartiles], lower_lungs: Tensor, description: str) -> bool:
    """Whether disease explains dense lung: a zone is spared, and the pattern is not that of an expiration.

    Trapped air stays aerated on expiration too, but it is patchy, and darker than normal lung.
    """
    if all(zone.upper_hu > SPARED_HU for zone in zones):
        return False
    subpleural_hu = _subpleural_excess_hu(lungs, lower_lungs)
    if not any(zone.is_normal for zone in zones):
        # Fibrosis with emphysema looks like fibrosis with air trapping, so the description must decide.
        return subpleural_hu > CLEARLY_SUBPLEURAL_HU and says_inspiration(description)
    sides = [
        side for label in (RIGHT, LEFT) if not is_empty(side := _interior(lungs) & (lungs.sides == label))
    ]
    spares_a_lung = any(_Quartiles.of(lungs, side).is_normal for side in sides)
    return subpleural_hu > SUBPLEURAL_HU or spares_a_lung or says_inspiration(description)


def _subpleural_excess_hu(lungs: Lungs, region: Tensor) -> float:
    """Return how much denser a region is under the pleura than deep inside, as it is in fibrosis."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and needed only for dense lungs

    depth_mm = distance_transform_edt(lungs.mask.cpu().numpy(), VOXEL_MM)
    deep = torch.from_numpy(depth_mm > SUBPLEURAL_DEPTH_MM).to(region)
    if is_empty(region & deep):
        return 0.0
    return _Quartiles.of(lungs, region & ~deep).median_hu - _Quartiles.of(lungs, region & deep).median_hu


def _trachea_roundness(lungs: Lungs) -> float | None:
    """Return the trachea's depth in the midline divided by its width, or None if too little of it is seen."""
    lumen = lungs.airways & (lungs.chest.hu < -600)
    lumen = lumen[(plane_counts(lungs.trachea, 0) > 0) & (plane_counts(lungs.mask, 0) > 0)]
    pieces = Components(lumen, by_slice=True).corners[0][:, 0].bincount(minlength=len(lumen))
    ratios = []
    for depths in lumen[pieces == 1].sum(1).cpu().numpy():
        columns = np.flatnonzero(depths)
        if 5 <= len(columns) <= 32 / VOXEL_MM:
            middle = columns[len(columns) // 2 - 1 : len(columns) // 2 + 1]
            ratios.append(depths[middle].mean() / len(columns))
    return float(np.median(ratios)) if len(ratios) >= 5 else None


def _interior(lungs: Lungs) -> Tensor:
    interior = erode(lungs.mask, 2)
    return lungs.mask if is_empty(interior) else interior
