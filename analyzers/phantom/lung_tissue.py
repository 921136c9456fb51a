"""The contents of the phantom's lungs: healthy and diseased parenchyma, bronchi, arteries and veins.

The trees grow by halving each lobe repeatedly (Tawhai et al. 2000).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from analyzers.phantom.anatomy import TRACHEA, Thorax
from analyzers.phantom.lattice import Course, Lattice, Tubes

HEALTHY_HU, TRAPPED_HU, EMPHYSEMA_HU = -874.0, -916.0, -990.0  # before small vessels are added
GRAVITY_HU_PER_MM = 0.16
LOBULES = 1600
# The share of the added disease that is still measured, since vessels and blurred edges hide the rest.
TRAPPED_YIELD, EMPHYSEMA_YIELD = 0.72, 0.75

TERMINALS = 5000  # terminal branches of each tree, in both lungs together
TERMINAL_MM = 0.44  # their radius
CLEARANCE_MM = (3.0, 8.0)  # branches end this far from a fissure
MURRAY_EXPONENT = 3  # a branch's radius to this power is the sum of its children's
SMALLEST_BRONCHUS_MM = 0.8
HILAR_VESSEL_MM, CENTRAL_AIRWAY_MM = 4.0, 1.5  # wider radii are not lung

# The stems of the five lobes, in the order of their labels.
BRONCHI: tuple[Course, ...] = (
    [(-92, 10, -3, 8), (-104, 12, -22, 6.5), (-104, 8, -44, 4.6)],
    [(-92, 10, -3, 8), (-110, 14, -24, 6), (-132, 10, -40, 4), (-141, -22, -58, 3)],
    [(-92, 10, -3, 8), (-110, 14, -24, 6), (-142, 26, -44, 4.6)],
    [(-92, 10, -3, 8), (-116, 16, 26, 6), (-118, -2, 58, 4.6)],
    [(-92, 10, -3, 8), (-116, 16, 26, 6), (-144, 30, 54, 4.6)],
)
BESIDE_BRONCHUS = torch.tensor((0.45, -0.75, 0.5))
ARTERIES: tuple[Course, ...] = (
    [(-108, -18, 16, 11), (-114, -8, -18, 10), (-100, -2, -38, 7)],
    [(-108, -18, 16, 11), (-118, -4, -26, 9), (-130, -12, -42, 4.6), (-138, -27, -55, 4)],
    [(-108, -18, 16, 11), (-118, -4, -26, 10), (-137, 17, -38, 7)],
    [(-104, -18, 22, 11), (-98, 0, 38, 10), (-113, -10, 63, 6)],
    [(-104, -18, 22, 11), (-102, 14, 46, 10), (-139, 21, 60, 7)],
)
VEINS: tuple[Course, ...] = (
    [(-142, 2, -10, 8), (-124, -12, -34, 7), (-104, -16, -50, 5.5)],
    [(-142, 2, -10, 7), (-148, -14, -40, 4.6), (-152, -32, -58, 4)],
    [(-146, 8, -10, 8), (-164, 26, -44, 6.5)],
    [(-140, 2, 24, 8), (-132, -10, 64, 6)],
    [(-146, 8, 24, 8), (-166, 28, 56, 6.5)],
)


def choose_lobules(thorax: Thorax, diseased_pct: float, random: torch.Generator) -> Tensor:
    """Return 1 in the lobules that trap air. They are clustered, mostly apical, and more on the right."""
    z, _, x = thorax.lattice.axes
    near_lung = thorax.lungs < 4
    points = thorax.lattice.to_mm(near_lung.nonzero())
    centres = torch.randperm(len(points), generator=random)[:LOBULES]
    lobule = torch.from_numpy(KDTree(points[centres].numpy()).query(points.numpy())[1])
    risk = (thorax.lattice.noise(30, random) + z / 110 - 0.3 * x.sign())[near_lung][centres]
    risk = (risk + 0.4 * torch.randn(LOBULES, generator=random))[lobule]
    chosen = risk > _cutoff(risk[thorax.lungs[near_lung] < 0], diseased_pct / 100 / TRAPPED_YIELD)
    return torch.zeros(near_lung.shape).masked_scatter_(near_lung, chosen.float())


def parenchyma_hu(
    lattice: Lattice, lung: Tensor, diseased: Tensor, emphysema_pct: float, random: torch.Generator
) -> Tensor:
    """Return the density of each voxel in the `lung` mask. `diseased` is each such voxel's diseased share."""
    z, y, x = lattice.to_mm(lung.nonzero()).T.contiguous()
    texture = lattice.noise(2.5, random)[lung]
    healthy: Tensor = HEALTHY_HU + GRAVITY_HU_PER_MM * y + 9 * texture
    hu = healthy.lerp(TRAPPED_HU + 0.03 * y + 5 * texture, diseased)
    # Emphysema is small holes at the edge of a patch, and confluent at its centre.
    risk = lattice.noise(4.5, random)[lung] + lattice.noise(24, random)[lung] + z / 45 - 0.25 * x.sign()
    risk -= 12 * (1 - diseased)
    holes = (3 * (risk - _cutoff(risk, emphysema_pct / 100 / EMPHYSEMA_YIELD)) + 0.5).clamp(0, 1)
    return hu.lerp(EMPHYSEMA_HU + 3 * texture, holes)


def _cutoff(values: Tensor, share: float) -> float:
    """Return the value that this share of the values exceed."""
    return float(np.quantile(values.numpy(), max(0, 1 - share))) if share else np.inf


@dataclass(frozen=True)
class Trees:
    vessels: Tubes
    lumen: Tubes
    walls: Tubes  # of the airways, lumen included
    hila: Tubes  # the vessels and airways that are too wide to count as lung

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Trees":
        """Airways narrow as the lung empties; vessels do not."""
        lumen, walls = self.lumen.moved(move).resized(0.82), self.walls.moved(move).resized(0.92)
        return Trees(self.vessels.moved(move), lumen, walls, self.hila.moved(move))


def grow_trees(thorax: Thorax, random: torch.Generator) -> Trees:
    """Grow a bronchial, an arterial and a venous tree in each lobe."""
    bronchial, venous = (_grow(stems, thorax, random) for stems in (BRONCHI, VEINS))
    bronchi, arteries, veins = (
        Tubes.along(*(stem for lobe, stem in enumerate(stems, 1) if lobe in thorax.lobes.labels))
        for stems in (BRONCHI, ARTERIES, VEINS)
    )
    aside_mm = 1.8 * bronchial.radius_mm[:, None] * BESIDE_BRONCHUS
    arterial = Tubes(bronchial.start_mm + aside_mm, bronchial.end_mm + aside_mm, bronchial.radius_mm)
    vessels = Tubes.joined(arteries, veins, arterial, venous)
    lumen = Tubes.joined(TRACHEA, bronchi, _visible(bronchial.resized(0.75), thorax))
    walls = lumen.resized(1.2, 0.5)
    hilar_vessels = vessels.where(vessels.radius_mm > HILAR_VESSEL_MM)
    central_airways = walls.where(lumen.radius_mm > CENTRAL_AIRWAY_MM)
    return Trees(vessels, lumen, walls, Tubes.joined(hilar_vessels, central_airways))


def _visible(bronchi: Tubes, thorax: Thorax) -> Tubes:
    """Leave out bronchi too fine to see, and any that cut a corner through the heart."""
    in_lung = thorax.lattice.sample(thorax.lungs[None], bronchi.start_mm)[0] < 0
    return bronchi.where(bronchi.radius_mm > torch.where(in_lung, SMALLEST_BRONCHUS_MM, 2.5))


def _targets(thorax: Thorax, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the points where branches end, and the index of the stem that supplies each."""
    lung = (thorax.lungs < -2).nonzero()
    index = lung[torch.randint(len(lung), (TERMINALS,), generator=random)]
    points = thorax.lattice.to_mm(index + torch.rand(TERMINALS, 3, generator=random) - 0.5)
    lobe, fissure_mm, _ = thorax.lobes.locate(points, thorax.leftward[index.unbind(1)] > 0)
    clear = fissure_mm > torch.empty(TERMINALS).uniform_(*CLEARANCE_MM, generator=random)
    return points[clear], lobe[clear].long() - 1


def _grow(stems: tuple[Course, ...], thorax: Thorax, random: torch.Generator) -> Tubes:
    """Each generation splits every tip's targets in two and sends a branch part of the way to each half."""
    tips = torch.tensor([stem[-1][:3] for stem in stems]).float()
    headings = normalize(tips - torch.tensor([stem[-2][:3] for stem in stems]))
    targets, owner = _targets(thorax, random)
    radii, generations = TERMINAL_MM * owner.bincount() ** (1 / MURRAY_EXPONENT), []
    while len(targets):
        halves = 2 * owner + _far_half(targets, owner, tips, random)
        halves, owner, counts = torch.unique(halves, return_inverse=True, return_counts=True)
        parent, child_radii = halves // 2, TERMINAL_MM * counts ** (1 / MURRAY_EXPONENT)
        reach = torch.where(counts > 1, 0.35 + 0.25 * torch.rand(len(counts), generator=random), 1)
        ends = tips[parent].lerp(_means(targets, owner, len(counts)), reach[:, None])
        bends = tips[parent] + 0.15 * (ends - tips[parent]).norm(dim=1, keepdim=True) * headings[parent]
        start_radii = child_radii.lerp(radii[parent], 0.4)
        generations.append(_curves(tips[parent], bends, ends, start_radii, child_radii))
        tips, headings, radii = ends, normalize(ends - bends), child_radii
        targets, owner = targets[counts[owner] > 1], owner[counts[owner] > 1]
    return Tubes.joined(*generations)


def _hilum(points: Tensor) -> Tensor:
    return torch.tensor((-120.0, 10.0, 0.0)) + torch.tensor((0, 0, 25)) * points.sign()


def _means(values: Tensor, owner: Tensor, groups: int) -> Tensor:
    sums = torch.zeros(groups, 3).index_add_(0, owner, values)
    return sums / owner.bincount(minlength=groups).clamp(min=1)[:, None]


def _far_half(targets: Tensor, owner: Tensor, tips: Tensor, random: torch.Generator) -> Tensor:
    """Cut each tip's targets across their widest axis as seen from the hilum, so that branches fan out."""
    centres = _means(targets, owner, len(tips))
    spread, ahead = targets - centres[owner], normalize(centres - _hilum(centres))
    axes = torch.randn(tips.shape, generator=random)
    for _ in range(3):  # power iteration
        axes = _means(spread * (spread * axes[owner]).sum(1, keepdim=True), owner, len(tips))
        axes = normalize(axes - 0.85 * ahead * (axes * ahead).sum(1, keepdim=True))
    return (spread * axes[owner]).sum(1) > 0


def _curves(starts: Tensor, bends: Tensor, ends: Tensor, first_mm: Tensor, last_mm: Tensor) -> Tubes:
    """Cut tapering Bézier curves into cylinders about a millimetre long."""
    steps = (ends - starts).norm(dim=1).ceil().long().clamp(min=1)
    branch = torch.repeat_interleave(steps)
    step = torch.arange(len(branch)) - (steps.cumsum(0) - steps)[branch]
    along = torch.stack([step, step + 1])[..., None] / steps[branch, None]
    points = starts[branch].lerp(bends[branch], along).lerp(bends[branch].lerp(ends[branch], along), along)
    return Tubes(points[0], points[1], first_mm[branch].lerp(last_mm[branch], along[0, :, 0].sqrt()))
