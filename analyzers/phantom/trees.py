"""Bronchi, arteries and veins, grown by halving each lobe again and again (Tawhai et al. 2000)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from analyzers.phantom.thorax import TRACHEA, Thorax, fissure_mm
from analyzers.phantom.tubes import Course, Tubes

TWIGS = 20_000  # of each tree, in both lungs together
TWIG_RADIUS_MM = 0.24
MURRAY_EXPONENT = 2.6  # a branch's radius to this power is the sum of its children's
SMALLEST_BRONCHUS_MM = 0.8

# The stems of the right upper, right lower, left upper and left lower lobes.
BRONCHI: tuple[Course, ...] = (
    [(-92, 10, -3, 8), (-104, 12, -22, 6.5), (-104, 8, -44, 4.6)],
    [(-92, 10, -3, 8), (-110, 14, -24, 6), (-142, 26, -44, 4.6)],
    [(-92, 10, -3, 8), (-116, 16, 26, 6), (-118, 8, 52, 4.6)],
    [(-92, 10, -3, 8), (-116, 16, 26, 6), (-144, 30, 54, 4.6)],
)
BESIDE_BRONCHUS = torch.tensor((0.45, -0.75, 0.5))
ARTERIES: tuple[Course, ...] = (
    [(-108, -18, 16, 11), (-114, -8, -18, 10), (-100, -2, -38, 7)],
    [(-108, -18, 16, 11), (-118, -4, -26, 10), (-137, 17, -38, 7)],
    [(-104, -18, 22, 11), (-98, 0, 38, 10), (-113, 0, 58, 7)],
    [(-104, -18, 22, 11), (-102, 14, 46, 10), (-139, 21, 60, 7)],
)
VEINS: tuple[Course, ...] = (
    [(-142, 2, -10, 8), (-130, -12, -46, 6.5)],
    [(-146, 8, -10, 8), (-164, 26, -44, 6.5)],
    [(-140, 2, 24, 8), (-132, -8, 56, 6.5)],
    [(-146, 8, 24, 8), (-166, 28, 56, 6.5)],
)


@dataclass(frozen=True)
class Trees:
    vessels: Tubes
    airways: Tubes  # the lumen


def grow_trees(thorax: Thorax, random: torch.Generator) -> Trees:
    bronchial, venous = (_grow(stems, _scatter(thorax, random), random) for stems in (BRONCHI, VEINS))
    aside_mm = 1.8 * bronchial.radius_mm[:, None] * BESIDE_BRONCHUS
    arterial = Tubes(bronchial.start_mm + aside_mm, bronchial.end_mm + aside_mm, bronchial.radius_mm)
    lumen = bronchial.resized(0.7)
    return Trees(
        Tubes.joined(Tubes.along(*ARTERIES, *VEINS), arterial, venous),
        Tubes.joined(TRACHEA, Tubes.along(*BRONCHI), lumen.where(lumen.radius_mm > SMALLEST_BRONCHUS_MM)),
    )


def _scatter(thorax: Thorax, random: torch.Generator) -> Tensor:
    lung = (thorax.lungs < -2).nonzero()
    index = lung[torch.randint(len(lung), (TWIGS,), generator=random)]
    return thorax.lattice.to_mm(index + torch.rand(TWIGS, 3, generator=random) - 0.5)


def _grow(stems: tuple[Course, ...], targets: Tensor, random: torch.Generator) -> Tubes:
    """Each generation splits every tip's targets in two and sends a branch part of the way to each half."""
    tips = torch.tensor([stem[-1][:3] for stem in stems]).float()
    headings = normalize(tips - torch.tensor([stem[-2][:3] for stem in stems]))
    owner = 2 * (targets[:, 2] > 0) + (fissure_mm(*targets.T) < 0)
    radii, generations = TWIG_RADIUS_MM * owner.bincount() ** (1 / MURRAY_EXPONENT), []
    while len(targets):
        halves = 2 * owner + _far_half(targets, owner, tips, random)
        halves, owner, counts = halves.unique(return_inverse=True, return_counts=True)
        parent, child_radii = halves // 2, TWIG_RADIUS_MM * counts ** (1 / MURRAY_EXPONENT)
        reach = torch.where(counts > 1, 0.32 + 0.2 * torch.rand(len(counts), generator=random), 1)
        ends = tips[parent].lerp(_means(targets, owner, len(counts)), reach[:, None])
        bends = tips[parent] + 0.3 * (ends - tips[parent]).norm(dim=1, keepdim=True) * headings[parent]
        generations.append(
            _curves(tips[parent], bends, ends, child_radii.lerp(radii[parent], 0.4), child_radii)
        )
        tips, headings, radii = ends, normalize(ends - bends), child_radii
        targets, owner = targets[counts[owner] > 1], owner[counts[owner] > 1]
    return Tubes.joined(*generations)


def _means(values: Tensor, owner: Tensor, groups: int) -> Tensor:
    sums = torch.zeros(groups, 3).index_add_(0, owner, values)
    return sums / owner.bincount(minlength=groups).clamp(min=1)[:, None]


def _far_half(targets: Tensor, owner: Tensor, tips: Tensor, random: torch.Generator) -> Tensor:
    """Cut each tip's targets across their longest axis, found by power iteration, sideways by preference."""
    centres = _means(targets, owner, len(tips))
    spread, ahead = targets - centres[owner], normalize(centres - tips)
    axes = torch.randn(tips.shape, generator=random)
    for _ in range(3):
        axes = _means(spread * (spread * axes[owner]).sum(1, keepdim=True), owner, len(tips))
        axes = normalize(axes - 0.6 * ahead * (axes * ahead).sum(1, keepdim=True))
    return (spread * axes[owner]).sum(1) > 0


def _curves(starts: Tensor, bends: Tensor, ends: Tensor, first_mm: Tensor, last_mm: Tensor) -> Tubes:
    """Cut tapering Bézier curves into cylinders about a millimetre long."""
    steps = (ends - starts).norm(dim=1).ceil().long().clamp(min=1)
    branch = torch.repeat_interleave(steps)
    step = torch.arange(len(branch)) - (steps.cumsum(0) - steps)[branch]
    along = torch.stack([step, step + 1])[..., None] / steps[branch, None]
    points = starts[branch].lerp(bends[branch], along).lerp(bends[branch].lerp(ends[branch], along), along)
    return Tubes(points[0], points[1], first_mm[branch].lerp(last_mm[branch], along[0, :, 0].sqrt()))
