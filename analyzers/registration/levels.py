"""The coarse-to-fine schedule."""

from dataclasses import dataclass

from analyzers.geometry import Grid


@dataclass(frozen=True)
class Level:
    knot_spacing_mm: float
    voxel_mm: float
    stride: int  # each step looks at every stride-th voxel along each axis
    steps: int
    stiffness: float

    @property
    def is_rough(self) -> bool:
        """Whether it matches the lungs' outline and bulk density, being too coarse for vessels."""
        return self.voxel_mm > 4


LEVELS = (
    Level(knot_spacing_mm=40, voxel_mm=10, stride=1, steps=40, stiffness=1.0),
    Level(knot_spacing_mm=24, voxel_mm=6, stride=2, steps=50, stiffness=1.0),
    Level(knot_spacing_mm=14, voxel_mm=3, stride=2, steps=60, stiffness=2.0),
    Level(knot_spacing_mm=8, voxel_mm=1.5, stride=3, steps=64, stiffness=0.5),
)


def levels_for(*scans: Grid) -> list[Level]:
    """Stop where the scans' pixels do: a finer level would fit interpolation, not anatomy."""
    pixel_mm = max(min(grid.spacing_zyx_mm) for grid in scans)
    return [level for level in LEVELS if level.is_rough or level.voxel_mm >= pixel_mm / 2]
