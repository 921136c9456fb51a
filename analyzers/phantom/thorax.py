"""The shapes of the chest at full inspiration, as signed distances in millimetres."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from analyzers.phantom.lattice import Lattice, rounded_max, smoothstep
from analyzers.phantom.tubes import Tubes

DOME_Z_MM = -210.0  # between the tops of the two halves of the diaphragm
SPINE_DEPTH = 0.56  # of the vertebral bodies, from the middle of the cavity (0) to its back (1)

HEART = Tubes.along(
    [(-178, -14, 20, 38), (-192, -36, 46, 38), (-204, -58, 68, 26)],  # left ventricle
    [(-144, -52, 14, 20), (-188, -54, 10, 35), (-202, -68, 42, 24)],  # right ventricle
    [(-150, -26, -18, 18), (-178, -28, -16, 28), (-202, -18, -12, 26)],  # right atrium
    [(-146, 4, -10, 16), (-148, 4, 4, 20), (-148, 0, 28, 20)],  # left atrium
)
GREAT_VESSELS = Tubes.along(
    [
        *[(-150, -24, 2, 16), (-112, -36, -9, 16), (-78, -26, -2, 15), (-63, 0, 19, 13.5)],  # aorta
        *[(-78, 32, 29, 12.5), (-120, 44, 30, 12), (-200, 36, 24, 11.5), (-280, 14, 10, 11)],
        (-400, 8, 6, 10),
    ],
    [(-140, -50, 14, 14), (-112, -36, 22, 13.5), (-100, -12, 22, 12)],  # pulmonary trunk
    [(-150, -22, -27, 10), (-100, -20, -29, 9), (-50, -22, -23, 8), (0, -16, -26, 6), (60, -12, -30, 6)],
    [(-56, -26, -20, 6), (-40, -32, 4, 6), (-14, -22, 25, 6), (60, -12, 30, 5)],  # left brachiocephalic
    [(-70, -22, 0, 6), (-30, -18, -10, 5.5), (0, -10, -18, 4), (60, -6, -20, 3.5)],  # carotids
    [(-62, -10, 12, 4), (-10, -10, 17, 3.5), (60, -6, 20, 3.5)],
    [(-180, -4, -16, 13), (-260, 4, -24, 12), (-400, 4, -22, 11)],  # inferior vena cava
)
TRACHEA = Tubes.along([(70, -20, 0, 8.5), (0, -10, 0, 9), (-50, 1, -3, 9), (-92, 10, -3, 9)])
OESOPHAGUS = Tubes.along([(70, -4, 3, 5), (-50, 17, 5, 5), (-140, 28, 6, 5), (-225, 12, 14, 6)])


class Outline:
    """A stack of rounded cross-sections, given as rows of z, half-width, front and back."""

    def __init__(self, *rows: tuple[float, float, float, float]) -> None:
        z, half_width, front, back = np.array(rows[::-1]).T
        curve = PchipInterpolator(z, np.c_[half_width, (back - front) / 2, (back + front) / 2])
        self._low_mm = z[0]
        self._each_mm = torch.tensor(curve(np.arange(z[0], z[-1]))).float().T.contiguous()

    def at(self, z: Tensor) -> Tensor:
        """Return the half-width, half-depth and middle y."""
        row = (z - self._low_mm).clamp(0, self._each_mm.shape[1] - 2)
        return self._each_mm[:, row.long()].lerp(self._each_mm[:, row.long() + 1], row.frac())

    def across(self, z: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far back and left points lie, where the outline spans -1 to 1."""
        half_width, half_depth, middle = self.at(z)
        return (y - middle) / half_depth, x / half_width


CAVITY = Outline(
    *[(80, 30, -30, 20), (14, 36, -26, 30), (0, 64, -24, 44), (-16, 88, -34, 60), (-42, 109, -55, 76)],
    *[(-80, 122, -76, 88), (-130, 129, -92, 94), (-200, 134, -102, 94), (-270, 136, -100, 86)],
    (-420, 132, -94, 76),
)
SKIN = Outline(
    *[(80, 54, -48, 66), (42, 60, -46, 76), (30, 98, -46, 84), (16, 156, -50, 94), (-6, 180, -62, 106)],
    *[(-40, 183, -88, 119), (-90, 177, -114, 124), (-140, 170, -125, 125), (-220, 166, -125, 123)],
    (-420, 158, -118, 114),
)


def _superellipse(back: Tensor, left: Tensor, power: float) -> Tensor:
    radius: Tensor = (back.abs() ** power + left.abs() ** power) ** (1 / power)
    return radius


def cavity_level(z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Negative inside the chest wall. Every cross-section is one shape rescaled, so lungs can slide in it."""
    back, left = CAVITY.across(z, y, x)
    angle = torch.atan2(left, back)
    facets = 0.012 * torch.cos(6 * angle + 2.6) + 0.01 * torch.sin(2 * angle) + 0.025 * torch.cos(3 * angle)
    ribs = 125 * (_superellipse(back, left, 2.4) - 1 + facets)
    spine = 20 - torch.hypot(135 * left, 96 * (SPINE_DEPTH - back).relu()) + 14 * smoothstep(back, 0.6, 1.1)
    return rounded_max(ribs, spine, 30)


def fissure_mm(z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The oblique fissures: negative in the lower lobes."""
    return 0.62 * (z + 152) - 0.78 * y + (x.abs() - 75) ** 2 / 420 - 0.03 * x + 4 * torch.sin(z / 35)


@dataclass(frozen=True)
class Thorax:
    lattice: Lattice
    skin: Tensor
    cavity: Tensor
    abdomen: Tensor
    lungs: Tensor
    leftward: Tensor  # from the plane that parts the lungs

    def cover(self, distance_mm: Tensor, lattice: Lattice) -> Tensor:
        """Return the share of each voxel of another lattice that lies inside one of these shapes."""
        return self.lattice.resample(0.5 - distance_mm / lattice.voxel_mm, lattice).clamp_(0, 1)


def shape_thorax(lattice: Lattice, random: torch.Generator) -> Thorax:
    z, y, x = lattice.axes
    waver = lattice.mottle(28, random)
    skin = lattice.to_distance(150 * (_superellipse(*SKIN.across(z, y, x), 2.7) - 1)) + 0.8 * waver
    cavity = lattice.to_distance(cavity_level(z, y, x))
    abdomen = lattice.to_distance(z - _diaphragm_z(y, x)) + waver
    apices = z + (48 - x.abs()).relu() ** 2 / 45
    leftward = x - (5 + waver + 12 * smoothstep(z, -150, -210) * smoothstep(y, -20, -60)) * smoothstep(
        z, 0, -60
    )
    lungs = rounded_max(rounded_max(cavity, apices, 10), -_mediastinum(lattice, leftward), 10)
    return Thorax(lattice, skin, cavity, abdomen, rounded_max(lungs, -abdomen, 4), leftward)


def _diaphragm_z(y: Tensor, x: Tensor) -> Tensor:
    right = DOME_Z_MM + 7 - 58 * torch.hypot((x + 54) / 84, (y + 34) / 118) ** 2.6
    left = DOME_Z_MM - 7 - 52 * torch.hypot((x - 54) / 84, (y + 28) / 116) ** 2.6
    return rounded_max(right, left, 44)


def _mediastinum(lattice: Lattice, leftward: Tensor) -> Tensor:
    z, y, _ = lattice.axes
    organs = Tubes.joined(HEART, GREAT_VESSELS, TRACHEA, OESOPHAGUS).resized(plus_mm=2.5).cover(lattice)
    # The lungs almost meet behind the sternum, but part at the neck and under the heart.
    front = smoothstep(y, -20, -60)
    half_width = 2 + 9 * (1 - front) + 9 * smoothstep(z, -70, 0) + 34 * smoothstep(z, -165, -215) * front
    half_width = half_width + 20 * torch.exp(-(((z + 118) / 34) ** 2) - ((y - 4) / 20) ** 2)  # the hila
    sheet = leftward.abs() - half_width
    blended = lattice.blur(organs.maximum(lattice.cover(sheet)), 5)
    return torch.minimum(sheet, 13 * (0.42 - blended))
