"""The boundaries between lobes, and how much of each the image supports."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from analyzers.geometry import Labels


class Fissure(Enum):
    RIGHT_OBLIQUE = "right oblique fissure"
    HORIZONTAL = "horizontal fissure"
    LEFT_OBLIQUE = "left oblique fissure"


LOBES_ON_EITHER_SIDE = {
    Fissure.RIGHT_OBLIQUE: ([1, 2], [3]),
    Fissure.HORIZONTAL: ([1], [2]),
    Fissure.LEFT_OBLIQUE: ([4], [5]),
}


@dataclass(frozen=True)
class FoundLobes:
    """The segmenter's best estimate of the lobes. Only a boundary in `supported` may be reported."""

    labels: Labels  # 1 to 5 on the scan's own grid, filling the lung mask exactly
    support: Mapping[Fissure, float]  # the share of each boundary, from 0 to 1; none for a missing lung
    supported: frozenset[Fissure]
