"""The chest as a scanner would show it in each phase."""

from dataclasses import dataclass

import torch
from torch import Tensor

from analyzers.phantom.body import AIR_HU, BLOOD_HU, table_hu
from analyzers.phantom.breathing import SLAB, Breath
from analyzers.phantom.lattice import Lattice
from analyzers.phantom.thorax import TRACHEA
from analyzers.phantom.trees import Trees

KERNEL_MM = 0.45  # the standard deviation of the scanner's blur
VESSEL_SHARE = 0.035  # of the lung's volume on inspiration
BLOOD = BLOOD_HU - AIR_HU


@dataclass(frozen=True)
class Chest:
    """The chest at full inspiration. Densities are HU above air, and so add up as mass does."""

    lattice: Lattice
    layers: Tensor  # (3, z, y, x): density of body, density of parenchyma, share of lung (right is negative)
    trees: Trees


@dataclass(frozen=True)
class Scan:
    lattice: Lattice
    hu: Tensor
    lungs: Tensor  # 1 right, 2 left
    airways: Tensor
    vessels: Tensor


def scan_inspiration(chest: Chest, lattice: Lattice, noise_hu: float, random: torch.Generator) -> Scan:
    body, parenchyma, lung = chest.layers[:, -lattice.shape[0] :]
    # Interpolation blurs the expiration with a mean variance of 1/6 voxel²; match it.
    layers = _soften(body.clone(), 1 / 12), _soften(parenchyma.clone(), 1 / 12), lung
    return _scan(lattice, layers, chest.trees, chest.trees.lumen.cover(lattice), noise_hu, random)


def scan_expiration(
    chest: Chest, breath: Breath, lattice: Lattice, noise_hu: float, random: torch.Generator
) -> Scan:
    warped = torch.empty(3, *lattice.shape)
    for slab, origins in zip(torch.split(warped, SLAB, 1), breath.origins(lattice), strict=True):
        slab.copy_(chest.lattice.sample(chest.layers, origins))
    body, parenchyma, lung = warped
    # Vessels keep their volume, so the parenchyma between them loses all that the lung loses.
    parenchyma /= breath.volume_left(lattice).sub_(VESSEL_SHARE).div_(1 - VESSEL_SHARE)
    trees = chest.trees.moved(breath.to_expiration)
    # The trachea's back wall has no cartilage, and bows into the lumen.
    bulge = TRACHEA.moved(lambda points: breath.to_expiration(points) + torch.tensor((0, 8.5, 0)))
    lumen = trees.lumen.cover(lattice).sub_(bulge.resized(0.7).cover(lattice)).relu_()
    return _scan(lattice, (body, parenchyma, lung), trees, lumen, noise_hu, random)


def _scan(
    lattice: Lattice,
    layers: tuple[Tensor, Tensor, Tensor],
    trees: Trees,
    lumen: Tensor,
    noise_hu: float,
    random: torch.Generator,
) -> Scan:
    """Draw the trees afresh in each phase, since they keep their volume as the lung shrinks."""
    body, parenchyma, lung = layers
    vessels = trees.vessels.cover(lattice)
    density = body.lerp_(torch.tensor(BLOOD), trees.walls.cover(lattice).clamp_(min=vessels))
    density += (BLOOD - density).relu_().clamp_(max=parenchyma)
    hu = density.addcmul_(density, lumen, value=-1).add_(AIR_HU).clamp_(min=table_hu(lattice))
    _soften(hu, min(0.25, (KERNEL_MM / lattice.spacing_mm[1]) ** 2 / 2))
    hu.add_(_noise(lattice, random), alpha=noise_hu).round_().clamp_(min=-1024)
    airways = lumen > 0.5
    lungs = ((lung < -0.5).byte() + 2 * (lung > 0.5).byte()) * ((trees.hila.cover(lattice) < 0.5) & ~airways)
    return Scan(lattice, hu.short(), lungs, airways, vessels > 0.5)


def _noise(lattice: Lattice, random: torch.Generator) -> Tensor:
    """Unit noise that neighbours in a slice share in part, as under a soft kernel."""
    noise = _soften(torch.randn(lattice.shape, generator=random), 0.14, axes=(1, 2))
    return noise.div_(noise[0].std())


def _soften(field: Tensor, share: float, axes: tuple[int, ...] = (0, 1, 2)) -> Tensor:
    """Give each voxel this share of its two neighbours, along each axis in turn, in place."""
    for axis in axes:
        flow = field.diff(dim=axis)
        field.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=share)
        field.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=share)
    return field
