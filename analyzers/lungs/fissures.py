"""The boundaries between lobes, and how much of each the image supports."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from analyzers.lungs.parts import SIDE_OF_LOBE


class Fissure(Enum):
    RIGHT_OBLIQUE = "right oblique fissure"
    HORIZONTAL = "horizontal fissure"
    LEFT_OBLIQUE = "left oblique fissure"


LOBES_ON_EITHER_SIDE = {
    Fissure.RIGHT_OBLIQUE: ([1, 2], [3]),
    Fissure.HORIZONTAL: ([1], [2]),
    Fissure.LEFT_OBLIQUE: ([4], [5]),
}
# A boundary that is drawn through real lung with no fissure gets up to about 0.3 from false marks.
# A horizontal fissure is often incomplete, so it needs less than an oblique one.
MIN_SUPPORT = {Fissure.RIGHT_OBLIQUE: 0.6, Fissure.HORIZONTAL: 0.4, Fissure.LEFT_OBLIQUE: 0.6}
MIN_LOBE_SHARE = 0.05  # of its lung


@dataclass(frozen=True)
class FoundLobes:
    """The segmenter's best estimate of the lobes. Only a boundary in `supported` may be reported."""

    labels: Tensor  # 1 to 5 on the scan's own grid, filling the lung mask exactly
    support: Mapping[Fissure, float]  # the share of each boundary, from 0 to 1; none for a missing lung
    supported: frozenset[Fissure]


def supported_fissures(support: Mapping[Fissure, float], sizes_by_label: ArrayLike) -> frozenset[Fissure]:
    """Return the boundaries that have enough support, and more than a strip of lung on each side.

    If a whole lobe is dense, its fissure is the mask's surface, and the strip along it is another lobe's.
    """
    shares = sizes_by_label / np.bincount(SIDE_OF_LOBE, sizes_by_label)[SIDE_OF_LOBE].clip(min=1)
    return frozenset(
        fissure
        for fissure, share in support.items()
        if share >= MIN_SUPPORT[fissure]
        and min(shares[labels].sum() for labels in LOBES_ON_EITHER_SIDE[fissure]) >= MIN_LOBE_SHARE
    )
