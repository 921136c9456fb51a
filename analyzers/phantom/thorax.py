"""The shapes of the chest at full inspiration, as signed distances in millimetres."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from analyzers.phantom.lattice import Lattice, rounded_max, smoothstep
from analyzers.phantom.tubes import Tubes

DOME_Z_MM = -205.0  # between the tops of the two halves of the diaphragm
SPINE_DEPTH = 0.56  # of the vertebral bodies, from the middle of the cavity (0) to its back (1)

HEART = Tubes.along(
    [(-166, -16, 16, 38), (-180, -38, 40, 37), (-196, -58, 62, 25)],  # left ventricle
    [(-142, -52, 10, 20), (-178, -52, 4, 33), (-196, -66, 36, 22)],  # right ventricle
    [(-148, -26, -20, 20), (-172, -24, -20, 28), (-196, -16, -16, 22)],  # right atrium
    [(-142, 6, -12, 17), (-142, 6, 0, 21), (-142, 4, 26, 18)],  # left atrium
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
    [(-190, 0, -26, 12), (-260, 4, -26, 12), (-400, 4, -22, 11)],  # inferior vena cava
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
    *[(80, 30, -30, 20), (14, 36, -26, 30), (0, 62, -24, 44), (-16, 83, -33, 60), (-42, 104, -53, 76)],
    *[(-80, 121, -76, 88), (-130, 132, -93, 94), (-200, 140, -102, 93), (-270, 140, -100, 86)],
    (-420, 132, -94, 76),
)
SKIN = Outline(
    *[(80, 54, -48, 66), (42, 60, -46, 76), (30, 98, -46, 84), (16, 156, -50, 94), (-6, 180, -62, 106)],
    *[(-40, 182, -84, 117), (-90, 173, -109, 122), (-140, 168, -121, 123), (-220, 168, -124, 122)],
    (-420, 158, -118, 114),
)


def _superellipse(back: Tensor, left: Tensor, power: float) -> Tensor:
    radius: Tensor = (back.abs() ** power + left.abs() ** power) ** (1 / power)
    return radius


def cavity_level(z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Negative inside the chest wall. Every cross-section is one shape rescaled, so lungs can slide in it."""
    back, left = CAVITY.across(z, y, x)
    ribs = 125 * (_superellipse(back, left * (1 - 0.05 * back.clamp(-1, 1)), 2.4) - 1)
    spine = 22 - torch.hypot(135 * left, 96 * (SPINE_DEPTH - back).relu())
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


def shape_thorax(lattice: Lattice) -> Thorax:
    z, y, x = lattice.axes
    skin = lattice.to_distance(150 * (_superellipse(*SKIN.across(z, y, x), 2.7) - 1))
    cavity = lattice.to_distance(cavity_level(z, y, x))
    abdomen = lattice.to_distance(z - _diaphragm_z(y, x))
    apices = z + (x.abs() - 46) ** 2 / 60 * (x.abs() < 46)
    lungs = rounded_max(rounded_max(cavity, apices, 10), -_mediastinum(lattice), 8)
    return Thorax(lattice, skin, cavity, abdomen, rounded_max(lungs, -abdomen, 4))


def _diaphragm_z(y: Tensor, x: Tensor) -> Tensor:
    right = DOME_Z_MM + 9 - 62 * torch.hypot((x + 58) / 82, (y + 22) / 108) ** 2.6
    left = DOME_Z_MM - 9 - 56 * torch.hypot((x - 62) / 78, (y + 18) / 106) ** 2.6
    return rounded_max(right, left, 30)


def _mediastinum(lattice: Lattice) -> Tensor:
    z, y, x = lattice.axes
    organs = Tubes.joined(HEART, GREAT_VESSELS, TRACHEA, OESOPHAGUS).resized(plus_mm=4.5).cover(lattice)
    # The lungs almost meet behind the sternum, but part at the neck and over the heart.
    half_width = 2 + 15 * smoothstep(y, -72, -30) + 14 * smoothstep(z, -70, -10)
    sheet = x.abs() - half_width
    return torch.minimum(sheet, 13 * (0.45 - lattice.blur(organs.maximum(lattice.cover(sheet)), 5)))
