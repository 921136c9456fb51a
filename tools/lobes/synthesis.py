"""Synthesises CT from a lobe label map: vessels, fissures, disease, and a scanner's blur and noise."""

from math import log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Labels, Mask
from analyzers.resampling import apply_along, apply_per_axis, blur, interpolation_matrix
from tools.lobes import vessels
from tools.lobes.maps import MAP_VOXEL_MM

RIGHT_LOBES, LEFT_LOBES = (1, 2, 3), (4, 5)
TISSUE_HU = 40
FAR_MM = 12.0  # distances to a boundary are cut off here


class Anatomy(NamedTuple):
    """One lung, or a patch of one, on the map's grid."""

    lung: Tensor  # the fraction of each voxel
    vessels: Tensor  # likewise
    boundary_mm: Tensor  # the distance to the nearest boundary between lobes
    lobe: Tensor  # 0, 1 or 2


def smooth_noise(shape: tuple[int, ...], knot_voxels: float) -> Tensor:
    """Return a random field with a standard deviation of about 1."""
    counts = [int(size / knot_voxels) + 4 for size in shape]
    matrices = [
        interpolation_matrix(1 + torch.rand(()) + torch.arange(size) / knot_voxels, count, 0.55)
        for size, count in zip(shape, counts, strict=True)
    ]
    return 3.3 * apply_per_axis(torch.randn(counts), matrices)


def random_regions(shape: tuple[int, ...], knot_voxels: float, share: float, sharpness: float = 3) -> Tensor:
    """Return a soft mask that covers about `share` of the volume."""
    level = float(torch.special.ndtri(torch.tensor(share)))
    return torch.sigmoid(sharpness * (smooth_noise(shape, knot_voxels) + level))


def signed_distance_mm(inside: Tensor, outside: Tensor, voxel_mm: float, sigma_mm: float) -> Tensor:
    """Return the distance to the smoothed boundary between two masks, continued beyond both of them."""
    masks = torch.stack([inside, outside]).float()
    near = blur(masks, sigma_mm / voxel_mm) + 1e-3 * blur(masks, 25 / voxel_mm) + 1e-20
    # A flat boundary, blurred by a Gaussian, has the profile of the normal distribution function.
    return torch.clamp(sigma_mm * torch.special.ndtri(near[0] / near.sum(0)), -FAR_MM, FAR_MM)


def make_anatomy(labels: Labels, lobes: tuple[int, ...], rng: np.random.Generator) -> Anatomy:
    """Give each of these lobes, the lower one last, an artery, a vein and a bronchus that stay within it."""
    masks = [torch.from_numpy(labels == lobe) for lobe in lobes]
    lung = torch.stack(masks).any(0)
    oblique_mm = signed_distance_mm(masks[-1], lung & ~masks[-1], MAP_VOXEL_MM, 3.5)
    boundary_mm, parts = oblique_mm.abs(), [oblique_mm <= 0, oblique_mm > 0]
    if len(lobes) == 3:
        horizontal_mm = signed_distance_mm(masks[1], masks[0], MAP_VOXEL_MM, 3.5)
        boundary_mm = torch.minimum(boundary_mm, torch.hypot(horizontal_mm, oblique_mm.clamp(min=0)))
        parts = [parts[0] & (horizontal_mm <= 0), parts[0] & (horizontal_mm > 0), parts[1]]
    margin_mm = rng.uniform(0, 3) + rng.uniform(0.5, 1.5) * smooth_noise(labels.shape, 10)
    perfused = (boundary_mm > margin_mm) & (blur(lung.float(), 1.5) > 0.75)
    perfused &= smooth_noise(labels.shape, 7) > rng.uniform(-3.5, -1)
    hilum = np.argwhere(lung.numpy()[::2, ::2, ::2]).mean(0) * 2
    hilum[2] += (25 if lobes == RIGHT_LOBES else -25) / MAP_VOXEL_MM
    hilum[0] += 10 / MAP_VOXEL_MM
    tip_spacing_mm = rng.uniform(5.5, 9)
    tip_radius_mm = rng.uniform(0.26, 0.45) * (tip_spacing_mm / 7) ** 0.7
    tissue = torch.zeros(labels.shape)
    for part in parts:
        for has_bronchus in (True, False):
            if not len(tips := _even_points((part & perfused).numpy(), tip_spacing_mm, rng)):
                continue
            root = tips[np.square(tips - hilum * MAP_VOXEL_MM - rng.normal(0, 10, 3)).sum(1).argmin()]
            tree = vessels.grow_tree(root, tips, tip_radius_mm, rng)
            tissue += part * vessels.draw(tree, labels.shape, rng)
            if has_bronchus:
                tissue += part * vessels.draw(
                    vessels.bronchi_beside(tree, rng), labels.shape, rng, hollow=True
                )
    lobe = torch.stack(parts).byte().argmax(0).float()
    return Anatomy(blur(lung.float(), 0.6), tissue.clamp(max=1), boundary_mm, lobe)


def _even_points(mask: Mask, spacing_mm: float, rng: np.random.Generator) -> vessels.Points:
    """Return one random point from each cell of a lattice, where it lies in the mask."""
    counts = (np.array(mask.shape) - 1) * MAP_VOXEL_MM // spacing_mm
    cells = np.indices(counts.astype(int).tolist()).reshape(3, -1).T
    points = (cells + rng.random(cells.shape)) * spacing_mm
    return np.asarray(points[mask[tuple((points / MAP_VOXEL_MM).round().astype(int).T)]])


def _log_uniform(rng: np.random.Generator, lowest: float, highest: float) -> float:
    return float(np.exp(rng.uniform(log(lowest), log(highest))))


def sheet(distance_mm: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the tissue fraction of a fissure. It is faint or thickened, and may be blurred by motion."""
    thickness_mm = _log_uniform(rng, 0.05, 0.3) if rng.random() < 0.88 else _log_uniform(rng, 0.3, 2)
    sigma_mm = 0.65 + rng.exponential(0.08 + min(thickness_mm, 0.5) / 2) + thickness_mm / 4
    uneven = torch.exp(rng.uniform(0.1, 0.4) * smooth_noise(distance_mm.shape, rng.uniform(3, 15)))
    return (
        uneven
        * torch.exp(-0.5 * (distance_mm / sigma_mm).square().clamp(max=40))
        * (0.4 * thickness_mm / sigma_mm)
    )


def lung_hu(anatomy: Anatomy, accessory: Tensor, rng: np.random.Generator) -> Tensor:
    """Add parenchyma, disease and a fissure that may be incomplete. `accessory` is more tissue fraction."""
    shape = anatomy.lung.shape
    complete = 1 if rng.random() < 0.4 else random_regions(shape, rng.uniform(12, 35), rng.uniform(0.3, 0.95))
    fraction = _log_uniform(rng, 0.07, 0.22) if rng.random() < 0.85 else rng.uniform(0.2, 0.4)
    texture = sum(_log_uniform(rng, 0.015, 0.12) * smooth_noise(shape, knot) for knot in (1.3, 3, 25))
    lobes = torch.stack([anatomy.lobe == lobe for lobe in range(3)]).float()

    def by_lobe(values: Tensor) -> Tensor:
        """Disease and trapped air often stop at a fissure."""
        return blur(torch.tensordot(values, lobes, 1), 0.6) if rng.random() < 0.4 else torch.ones(())

    parenchyma = fraction * torch.exp(torch.as_tensor(texture)) * by_lobe(torch.exp(0.2 * torch.randn(3)))
    tissue = anatomy.vessels ** rng.uniform(0.85, 1.15) * rng.uniform(0.65, 1.2)
    if rng.random() < 0.3:  # emphysema
        holes = random_regions(shape, _log_uniform(rng, 1.5, 8), rng.uniform(0.1, 0.8))
        holes *= random_regions(shape, 25, 0.8) * rng.uniform(0.5, 1) * by_lobe(torch.rand(3).sqrt())
        parenchyma, tissue = parenchyma * (1 - holes), tissue * (1 - rng.uniform(0, 0.7) * holes)
    if rng.random() < 0.3:  # ground glass or consolidation
        opacity = random_regions(shape, _log_uniform(rng, 3, 20), rng.uniform(0.02, 0.5), rng.uniform(2, 8))
        opacity *= by_lobe(torch.rand(3).round())
        parenchyma += opacity * _log_uniform(rng, 0.08, 0.7) * (1 + 0.25 * smooth_noise(shape, 2))
    if rng.random() < 0.25:  # thickened septa, or the walls of bullae
        walls = torch.exp(-(smooth_noise(shape, knot := rng.uniform(3, 7)) * knot).square().clamp(max=20))
        tissue += walls * random_regions(shape, 15, rng.uniform(0.05, 0.4)) * _log_uniform(rng, 0.03, 0.2)
    tissue = (tissue + complete * sheet(anatomy.boundary_mm, rng) + accessory).clamp(max=1)
    air = (1 - parenchyma.clamp(0, 1)) * (1 - tissue) * anatomy.lung
    return TISSUE_HU - (1000 + TISSUE_HU) * air


def scanned(hu: Tensor, thickness_mm: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return noisy slices of this thickness, and the position of each as an index into `hu`."""
    depth, step = len(hu), thickness_mm / MAP_VOXEL_MM
    positions = torch.arange(rng.uniform(0, step), depth - 1, step)
    # The anatomy is drawn with the blur of a thin slice, so add only the rest of the slice profile.
    profile_mm = np.sqrt(max((thickness_mm * rng.uniform(0.3, 0.45)) ** 2 - 0.5, 0))
    if rng.random() < 0.4:
        hu = blur(hu, rng.uniform(0.3, 0.55))  # a soft kernel
    hu = apply_along(hu, interpolation_matrix(positions, depth, profile_mm / MAP_VOXEL_MM), 0)
    noise_hu = _log_uniform(rng, 4, 35) / max(thickness_mm, 1) ** 0.5
    noise = torch.randn(hu.shape)
    if rng.random() < 0.4:  # streaks from the shoulders or the spine
        streaks = interpolation_matrix(torch.arange(hu.shape[2]), hu.shape[2], 6)
        noise += rng.uniform(1, 4) * torch.randn(hu.shape) @ streaks.T
    if rng.random() < 0.5:  # motion and bone brighten parts of single slices, like a horizontal fissure
        in_plane = [
            interpolation_matrix(torch.arange(count), count, rng.uniform(3, 14)) for count in hu.shape[1:]
        ]
        bands = in_plane[0] @ torch.randn(hu.shape) @ in_plane[1].T
        hu = hu + bands / bands.std() * _log_uniform(rng, 2, 12) * torch.randn(len(hu), 1, 1)
    return hu + noise_hu * noise, positions
