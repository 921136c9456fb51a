"""Everything around the lungs, painted in Hounsfield units."""

import torch
from torch import Tensor

from analyzers.phantom.lattice import Lattice, smoothstep
from analyzers.phantom.thorax import CAVITY, GREAT_VESSELS, HEART, OESOPHAGUS, SPINE_DEPTH, Thorax
from analyzers.phantom.tubes import Course, Tubes

AIR_HU, FAT_HU, FLUID_HU, BLOOD_HU, MUSCLE_HU, LIVER_HU = -1000.0, -105.0, 12.0, 45.0, 50.0, 60.0
CARTILAGE_HU, MARROW_HU, CORTEX_HU = 105.0, 170.0, 700.0
LEVEL_MM = 24.0  # from one vertebra or rib to the next

LIVER = Tubes.along([(-262, 8, -78, 84), (-250, -24, -52, 72), (-236, -56, 22, 30)])
SPLEEN = Tubes.along([(-258, 56, 78, 26), (-280, 44, 104, 34), (-320, 20, 116, 22)])
KIDNEYS = Tubes.along([(-322, 46, 58, 22), (-380, 36, 70, 26)], [(-356, 48, -58, 22), (-400, 36, -70, 26)])
STOMACH = Tubes.along([(-260, -2, 62, 36), (-290, -30, 62, 32), (-340, -56, 20, 20)])
LEFT_SHOULDER: tuple[Course, ...] = (
    [(-30, -50, 20, 9), (-18, -44, 62, 6.5), (-4, -12, 112, 6), (4, 14, 146, 6.5)],  # clavicle
    [(-22, 22, 148, 20), (-26, 22, 151, 20)],  # head of the humerus
    [(-30, 46, 124, 10), (-12, 66, 100, 5), (-14, 84, 66, 4)],  # spine of the scapula
)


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
    """One slice of the table: a curved carbon shell around foam, under a mattress."""
    _, y, x = lattice.axes
    depth_mm = y - 141 + x**2 / 1700
    shell, foam = (lattice.cover(torch.maximum(depth_mm.abs() - n, x.abs() - 176 - n)) for n in (8, 6))
    mattress = lattice.cover(torch.maximum((depth_mm + 13).abs() - 5, x.abs() - 176))
    return AIR_HU + 900 * shell - 850 * foam + 30 * mattress


def _paint(hu: Tensor, cover: Tensor, tissue_hu: float) -> None:
    hu.lerp_(torch.tensor(float(tissue_hu)), cover)


def _muscles(thorax: Thorax, random: torch.Generator) -> Tensor:
    """The sheets of the chest wall, parted by planes of fat, and the diaphragm."""
    z, y, x = thorax.lattice.axes
    waver = thorax.lattice.mottle(16, random)
    armpits = 21 * (((z + 75) / 62) ** 2 + ((y + 2) / 36) ** 2 + ((x.abs() - 146) / 32) ** 2).sqrt() - 21
    fat_mm = 8 + 3 * smoothstep(x.abs(), 40, 150) + 1.3 * waver
    outer = torch.maximum(thorax.skin + fat_mm, -armpits)
    planes = torch.minimum((thorax.cavity - 13 - waver).abs(), (thorax.cavity - 38 - 3 * waver).abs())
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


def _from_level(z: Tensor) -> Tensor:
    return (z + LEVEL_MM / 2) % LEVEL_MM - LEVEL_MM / 2


def _ribs(z: Tensor, y: Tensor, side: Tensor, depth: Tensor, behind_spine: Tensor) -> tuple[Tensor, Tensor]:
    """Ribs slope down from the spine; their cartilages climb back to the sternum."""
    past_tip_mm = torch.minimum(42 - 0.2 * z - side, -y)
    z_at_spine = z - 0.36 * behind_spine.clamp(max=0) + 0.2 * side - 0.5 * past_tip_mm.relu() - 8
    height_mm = 3.5 + 3 * smoothstep(z_at_spine, 30, -70)
    rods = 3.8 * (torch.hypot((depth - 6.8) / 3.8, _from_level(z_at_spine) / height_mm) - 1)
    rods = rods.maximum(z_at_spine - 36).maximum(-276 - z_at_spine)
    rods = rods.maximum(torch.minimum(18 - side, y + 20))
    rods = rods.maximum(torch.minimum(torch.minimum(6 - behind_spine, 45 - side), y + 20))
    return rods.maximum(past_tip_mm), rods.maximum(torch.minimum(-185 - z, -170 - z - side))


def _spine(z: Tensor, y: Tensor, side: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the vertebrae, discs and canal, with y counted from the middle of the vertebral bodies."""
    level = _from_level(z)
    radius_mm = 13 - z.clamp(-300, 0) / 80 + level**2 / 60
    column, canal = torch.hypot(side, 1.08 * y) - radius_mm, torch.hypot(side, y - 23) - 8
    arch = torch.maximum(canal - 5.5, _from_level(z + 0.45 * (y - 18)).abs() - 8)
    spinous = (side - 3).maximum((y - 44).abs() - 13).maximum(_from_level(z + 0.8 * (y - 22)).abs() - 6)
    transverse = (torch.hypot(y - 24 - 0.6 * side, level + 2) - 5).maximum(side - 27)
    vertebrae = column.maximum(level.abs() - 9.5).minimum(arch).minimum(spinous).minimum(transverse)
    return vertebrae.maximum(-canal), column, canal


def _flat_bones(z: Tensor, y: Tensor, side: Tensor, depth: Tensor) -> Tensor:
    half_width_mm = 14 + 11 * smoothstep(z, -80, -50) - 9 * smoothstep(z, -175, -205)
    sternum = (5.5 * (torch.hypot((depth - 9) / 5.5, (side / half_width_mm) ** 2) - 1)).maximum(y)
    scapulae = ((depth - 25).abs() - 2.2).maximum(68 - side).maximum(side - 142 - 0.3 * z).maximum(42 - y)
    return torch.minimum(sternum.maximum((z + 122).abs() - 86), scapulae.maximum((z + 80).abs() - 62))
