"""The phantom's chest at full inspiration: shapes as signed distances in mm, and the body in HU."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from analyzers.phantom.lattice import Course, Lattice, Tubes, rounded_max, smoothstep
from analyzers.phantom.lobes import MIDDLE_LOBE, Lobes

DOME_Z_MM = -210.0  # between the tops of the two halves of the diaphragm
SPINE_DEPTH = 0.56  # where the vertebral bodies lie, from the cavity's middle (0) to its back (1)

AIR_HU, FAT_HU, FLUID_HU, BLOOD_HU, MUSCLE_HU, LIVER_HU = -1000.0, -105.0, 12.0, 45.0, 50.0, 60.0
CARTILAGE_HU, MARROW_HU, CORTEX_HU = 105.0, 170.0, 700.0
VERTEBRA_MM = 24.0  # from one vertebra or rib to the next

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
LIVER = Tubes.along([(-262, 8, -78, 84), (-250, -24, -52, 72), (-236, -56, 22, 30)])
SPLEEN = Tubes.along([(-258, 56, 78, 26), (-280, 44, 104, 34), (-320, 20, 116, 22)])
KIDNEYS = Tubes.along([(-322, 46, 58, 22), (-380, 36, 70, 26)], [(-356, 48, -58, 22), (-400, 36, -70, 26)])
STOMACH = Tubes.along([(-260, -2, 62, 36), (-290, -30, 62, 32), (-340, -56, 20, 20)])
LEFT_SHOULDER: tuple[Course, ...] = (
    [(-30, -50, 20, 9), (-18, -44, 62, 6.5), (-4, -12, 112, 6), (4, 14, 146, 6.5)],  # clavicle
    [(-22, 22, 148, 20), (-26, 22, 151, 20)],  # head of the humerus
    [(-30, 46, 124, 10), (-12, 66, 100, 5), (-14, 84, 66, 4)],  # spine of the scapula
)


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
    """Return a level that is negative inside the chest wall. All sections have one shape, so lungs slide."""
    back, left = CAVITY.across(z, y, x)
    angle = torch.atan2(left, back)
    facets = 0.012 * torch.cos(6 * angle + 2.6) + 0.01 * torch.sin(2 * angle) + 0.025 * torch.cos(3 * angle)
    ribs = 125 * (_superellipse(back, left, 2.4) - 1 + facets)
    spine = 20 - torch.hypot(135 * left, 96 * (SPINE_DEPTH - back).relu()) + 14 * smoothstep(back, 0.6, 1.1)
    return rounded_max(ribs, spine, 30)


@dataclass(frozen=True)
class Thorax:
    """Signed distances in mm, which are negative inside each shape."""

    lattice: Lattice
    skin: Tensor
    cavity: Tensor
    abdomen: Tensor
    lungs: Tensor
    leftward: Tensor  # from the surface between the lungs, positive to the left
    lobes: Lobes

    def cover(self, distance_mm: Tensor, lattice: Lattice) -> Tensor:
        """Return the share of each voxel of another lattice that lies inside one of these shapes."""
        return self.lattice.resample(0.5 - distance_mm / lattice.voxel_mm, lattice).clamp_(0, 1)


def shape_thorax(lattice: Lattice, random: torch.Generator, lobes: Lobes) -> Thorax:
    """After a lobectomy the diaphragm is higher on that side, and the other lung crosses the midline."""
    z, y, x = lattice.axes
    wobble = lattice.noise(28, random)
    skin = lattice.to_distance(150 * (_superellipse(*SKIN.across(z, y, x), 2.7) - 1)) + 0.8 * wobble
    cavity = lattice.to_distance(cavity_level(z, y, x))
    operated = (0, -1, -1, -1, 1, 1)[lobes.removed]  # the sign of x on that side
    raised_mm = (12 if lobes.removed == MIDDLE_LOBE else 28) * smoothstep(operated * x, 0, 50)
    abdomen = lattice.to_distance(z - _diaphragm_z(y, x) - raised_mm) + wobble
    apices = z + (48 - x.abs()).relu() ** 2 / 45
    midline_mm = 5 + wobble + 12 * smoothstep(z, -150, -210) * smoothstep(y, -20, -60)
    midline_mm += 14 * operated * smoothstep(y, -20, -60)
    leftward = x - midline_mm * smoothstep(z, 0, -60)
    lungs = rounded_max(rounded_max(cavity, apices, 10), -_mediastinum(lattice, leftward), 10)
    return Thorax(lattice, skin, cavity, abdomen, rounded_max(lungs, -abdomen, 4), leftward, lobes)


def _diaphragm_z(y: Tensor, x: Tensor) -> Tensor:
    right = DOME_Z_MM + 7 - 58 * torch.hypot((x + 54) / 84, (y + 34) / 118) ** 2.6
    left = DOME_Z_MM - 7 - 52 * torch.hypot((x - 54) / 84, (y + 28) / 116) ** 2.6
    return rounded_max(right, left, 44)


def _mediastinum(lattice: Lattice, leftward: Tensor) -> Tensor:
    z, y, _ = lattice.axes
    organs = Tubes.joined(HEART, GREAT_VESSELS, TRACHEA, OESOPHAGUS).resized(plus_mm=2.5).cover(lattice)
    # The lungs almost meet behind the sternum, but separate at the neck and under the heart.
    front = smoothstep(y, -20, -60)
    half_width = 2 + 9 * (1 - front) + 9 * smoothstep(z, -70, 0) + 34 * smoothstep(z, -165, -215) * front
    half_width = half_width + 20 * torch.exp(-(((z + 118) / 34) ** 2) - ((y - 4) / 20) ** 2)  # the hila
    sheet = leftward.abs() - half_width
    blended = lattice.blur(organs.maximum(lattice.cover(sheet)), 5)
    return torch.minimum(sheet, 13 * (0.42 - blended))


def paint_body(thorax: Thorax, lattice: Lattice, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the chest with soft tissue in place of lungs, and the mask of its heart and great vessels."""
    hu = thorax.cover(_muscles(thorax, random), lattice).mul_(MUSCLE_HU - FAT_HU).add_(FAT_HU)
    _paint_abdomen(hu, thorax, lattice)
    blood = Tubes.joined(HEART, GREAT_VESSELS).cover(lattice)
    _paint(hu, blood, BLOOD_HU)
    _paint_skeleton(hu, thorax, lattice)
    _paint(hu, thorax.cover(-thorax.skin - 1.6, lattice), 20)
    _paint(hu, thorax.cover(-thorax.skin, lattice), AIR_HU)
    return hu, blood > 0.5


def _paint_abdomen(hu: Tensor, thorax: Thorax, lattice: Lattice) -> None:
    under_diaphragm = thorax.cover(torch.maximum(thorax.abdomen + 3, thorax.cavity + 1), lattice)
    _paint(hu, Tubes.joined(LIVER, SPLEEN).cover(lattice).mul_(under_diaphragm), LIVER_HU)
    _paint(hu, Tubes.joined(KIDNEYS, OESOPHAGUS, STOMACH).cover(lattice), 34)
    stomach = STOMACH.resized(plus_mm=-4).cover(lattice)
    hu.lerp_(FLUID_HU + (AIR_HU - FLUID_HU) * lattice.cover(lattice.axes[1] - 2), stomach)


def table_hu(lattice: Lattice) -> Tensor:
    """Return one slice of the scanner's table: a curved carbon shell around foam, under a mattress."""
    _, y, x = lattice.axes
    depth_mm = y - 141 + x**2 / 1700
    shell, foam = (lattice.cover(torch.maximum(depth_mm.abs() - n, x.abs() - 176 - n)) for n in (8, 6))
    mattress = lattice.cover(torch.maximum((depth_mm + 13).abs() - 5, x.abs() - 176))
    return AIR_HU + 900 * shell - 850 * foam + 30 * mattress


def _paint(hu: Tensor, cover: Tensor, tissue_hu: float) -> None:
    hu.lerp_(torch.tensor(float(tissue_hu)), cover)


def _muscles(thorax: Thorax, random: torch.Generator) -> Tensor:
    """Return the signed distance to the diaphragm and the chest wall's muscles, which fat planes divide."""
    z, y, x = thorax.lattice.axes
    wobble = thorax.lattice.noise(16, random)
    armpits = 21 * (((z + 75) / 62) ** 2 + ((y + 2) / 36) ** 2 + ((x.abs() - 146) / 32) ** 2).sqrt() - 21
    fat_mm = 8 + 3 * smoothstep(x.abs(), 40, 150) + 1.3 * wobble
    outer = torch.maximum(thorax.skin + fat_mm, -armpits)
    planes = torch.minimum((thorax.cavity - 13 - wobble).abs(), (thorax.cavity - 38 - 3 * wobble).abs())
    beside_spine = 4 * smoothstep(x.abs(), 60, 35) * smoothstep(y, 20, 50)
    outer = torch.maximum(outer, 1.5 - planes - beside_spine)
    wall = torch.maximum(torch.minimum(outer, thorax.cavity - 10), -thorax.cavity - 1)
    return torch.minimum(wall, torch.maximum((thorax.abdomen + 1.5).abs() - 2.5, thorax.cavity))


def _paint_skeleton(hu: Tensor, thorax: Thorax, lattice: Lattice) -> None:
    z, y, x = lattice.axes
    depth = thorax.lattice.resample(thorax.cavity, lattice)
    near_spine, near_scapulae = (y > 10) & (x.abs() < 32), (y > 40) & (z > -145) & (depth < 30)
    index = ((depth > 1) & ((depth < 16) | near_spine | near_scapulae)).nonzero()
    for chunk in torch.split(index, 200_000):
        voxels = chunk.unbind(1)
        hu[voxels] = _bone_hu(hu[voxels], lattice.to_mm(chunk), depth[voxels], lattice)
    shoulders = Tubes.along(*([(z, y, s * x, r) for z, y, x, r in b] for b in LEFT_SHOULDER for s in (-1, 1)))
    _paint(hu, shoulders.cover(lattice), CORTEX_HU)
    _paint(hu, shoulders.resized(plus_mm=-1.6).cover(lattice), MARROW_HU)


def _bone_hu(hu: Tensor, points_mm: Tensor, depth: Tensor, lattice: Lattice) -> Tensor:
    """Paint the bones at points that lie `depth` millimetres outside the pleura."""
    z, y, x = points_mm.T.contiguous()
    _, half_depth, middle = CAVITY.at(z)
    behind_spine = y - middle - SPINE_DEPTH * half_depth
    ribs, cartilage = _ribs(z, y, x.abs(), depth, behind_spine)
    vertebrae, discs, canal = _spine(z, behind_spine, x.abs())
    bone = ribs.minimum(vertebrae).minimum(_flat_bones(z, y, x.abs(), depth))
    _paint(hu, lattice.cover(canal), 25)
    _paint(hu, lattice.cover(cartilage.minimum(discs)), CARTILAGE_HU)
    _paint(hu, lattice.cover(bone), CORTEX_HU)
    _paint(hu, lattice.cover(bone + 1.3), MARROW_HU)
    return hu


def _level_offset(z: Tensor) -> Tensor:
    """Return the height above the nearest vertebral level."""
    return (z + VERTEBRA_MM / 2) % VERTEBRA_MM - VERTEBRA_MM / 2


def _ribs(z: Tensor, y: Tensor, side: Tensor, depth: Tensor, behind_spine: Tensor) -> tuple[Tensor, Tensor]:
    """Ribs slope down from the spine; their cartilages climb back to the sternum."""
    past_tip_mm = torch.minimum(42 - 0.2 * z - side, -y)
    z_at_spine = z - 0.36 * behind_spine.clamp(max=0) + 0.2 * side - 0.5 * past_tip_mm.relu() - 8
    height_mm = 3.5 + 3 * smoothstep(z_at_spine, 30, -70)
    rods = 3.8 * (torch.hypot((depth - 6.8) / 3.8, _level_offset(z_at_spine) / height_mm) - 1)
    rods = rods.maximum(z_at_spine - 36).maximum(-276 - z_at_spine)
    rods = rods.maximum(torch.minimum(18 - side, y + 20))
    rods = rods.maximum(torch.minimum(torch.minimum(6 - behind_spine, 45 - side), y + 20))
    return rods.maximum(past_tip_mm), rods.maximum(torch.minimum(-185 - z, -170 - z - side))


def _spine(z: Tensor, y: Tensor, side: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the vertebrae, discs and canal, with y counted from the middle of the vertebral bodies."""
    level = _level_offset(z)
    radius_mm = 13 - z.clamp(-300, 0) / 80 + level**2 / 60
    column, canal = torch.hypot(side, 1.08 * y) - radius_mm, torch.hypot(side, y - 23) - 8
    arch = torch.maximum(canal - 5.5, _level_offset(z + 0.45 * (y - 18)).abs() - 8)
    spinous = (side - 3).maximum((y - 44).abs() - 13).maximum(_level_offset(z + 0.8 * (y - 22)).abs() - 6)
    transverse = (torch.hypot(y - 24 - 0.6 * side, level + 2) - 5).maximum(side - 27)
    vertebrae = column.maximum(level.abs() - 9.5).minimum(arch).minimum(spinous).minimum(transverse)
    return vertebrae.maximum(-canal), column, canal


def _flat_bones(z: Tensor, y: Tensor, side: Tensor, depth: Tensor) -> Tensor:
    half_width_mm = 14 + 11 * smoothstep(z, -80, -50) - 9 * smoothstep(z, -175, -205)
    sternum = (5.5 * (torch.hypot((depth - 9) / 5.5, (side / half_width_mm) ** 2) - 1)).maximum(y)
    scapulae = ((depth - 25).abs() - 2.2).maximum(68 - side).maximum(side - 142 - 0.3 * z).maximum(42 - y)
    return torch.minimum(sternum.maximum((z + 122).abs() - 86), scapulae.maximum((z + 80).abs() - 62))
