"""Lung tissue at full inspiration: healthy, trapping air, or destroyed by emphysema."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from analyzers.phantom.lattice import Lattice
from analyzers.phantom.thorax import Thorax, fissure_mm

HEALTHY_HU, TRAPPED_HU, EMPHYSEMA_HU = -874.0, -916.0, -990.0  # before the vessels' twigs are added
GRAVITY_HU_PER_MM = 0.16
LOBULES = 1600
# Vessels and blurred edges hide some of what is planted, so plant more.
TRAPPED_YIELD, EMPHYSEMA_YIELD = 0.72, 0.75


def choose_lobules(thorax: Thorax, diseased_pct: float, random: torch.Generator) -> Tensor:
    """Return 1 in the lobules that do not empty: in clusters, mostly high up, and more on the right."""
    z, _, x = thorax.lattice.axes
    near_lung = thorax.lungs < 4
    points = thorax.lattice.to_mm(near_lung.nonzero())
    centres = torch.randperm(len(points), generator=random)[:LOBULES]
    lobule = torch.from_numpy(KDTree(points[centres].numpy()).query(points.numpy())[1])
    risk = (thorax.lattice.mottle(30, random) + z / 110 - 0.3 * x.sign())[near_lung][centres]
    risk = (risk + 0.4 * torch.randn(LOBULES, generator=random))[lobule]
    chosen = risk > _top(risk[thorax.lungs[near_lung] < 0], diseased_pct / 100 / TRAPPED_YIELD)
    return torch.zeros(near_lung.shape).masked_scatter_(near_lung, chosen.float())


def parenchyma_hu(
    lattice: Lattice, lung: Tensor, diseased: Tensor, emphysema_pct: float, random: torch.Generator
) -> Tensor:
    """Return the density of each voxel of the `lung` mask, of which `diseased` gives the share."""
    z, y, x = lattice.to_mm(lung.nonzero()).T.contiguous()
    texture = lattice.mottle(2.5, random)[lung]
    healthy: Tensor = HEALTHY_HU + GRAVITY_HU_PER_MM * y + 9 * texture
    hu = healthy.lerp(TRAPPED_HU + 0.03 * y + 5 * texture, diseased)
    # Small holes at the edge of a patch run together at its heart.
    risk = lattice.mottle(4.5, random)[lung] + lattice.mottle(24, random)[lung] + z / 45 - 0.25 * x.sign()
    risk -= 12 * (1 - diseased)
    holes = (3 * (risk - _top(risk, emphysema_pct / 100 / EMPHYSEMA_YIELD)) + 0.5).clamp(0, 1)
    return hu.lerp(EMPHYSEMA_HU + 3 * texture, holes) + 75 * lattice.cover(fissure_mm(z, y, x).abs() - 0.4)


def _top(values: Tensor, share: float) -> float:
    """Return the value that this share of the values exceed."""
    return float(np.quantile(values.numpy(), max(0, 1 - share))) if share else np.inf
