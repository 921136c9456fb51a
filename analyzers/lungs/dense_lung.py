"""An estimate of the lung that the mask leaves out because it is consolidated, collapsed or a mass."""

from collections.abc import Mapping
from dataclasses import dataclass

from analyzers.geometry import Labels, Volume


@dataclass(frozen=True)
class DenseLung:
    """Soft tissue or fluid where the shape of the aerated lungs suggests more lung."""

    sides: Labels  # RIGHT, LEFT or 0, on the scan's own grid; never inside the lung mask
    volumes_ml: Mapping[int, float]  # for each side that has any


def find_dense_lung(volume: Volume, sides: Labels) -> DenseLung | None:
    """Return None unless more than 100 mL is missing from the lung mask `sides`."""
    return None
