"""Grows a vessel tree in a lobe by halving its volume again and again (after Tawhai et al. 2000)."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tools.lobes.maps import MAP_VOXEL_MM

Points = NDArray[np.float64]  # (n, 3), in millimetres along z, y and x
SAMPLE_MM3 = 0.5  # the most tissue that one drawn point stands for


class Branches(NamedTuple):
    starts: Points
    ends: Points
    radii_mm: NDArray[np.float64]


def grow_tree(root: Points, tips: Points, tip_radius_mm: float, rng: np.random.Generator) -> Branches:
    """Each branch runs part of the way to the centre of the tips that it feeds, and divides them in two."""
    nodes, group = root.reshape(1, 3), np.zeros(len(tips), np.intp)
    murray_exponent, reach = rng.uniform(3, 3.7), rng.uniform(0.25, 0.48)
    levels = []
    while len(tips):
        counts = np.bincount(group)
        centres = _mean_by_group(tips, group)
        share = np.where(counts > 1, reach * rng.uniform(0.6, 1.3, len(counts)), 1)
        ends = nodes + share[:, None] * (centres - nodes)
        levels.append(Branches(nodes, ends, tip_radius_mm * counts ** (1 / murray_exponent)))
        beyond = _is_beyond_cut(tips - centres[group], group, centres - nodes, rng)
        divides = counts[group] > 1
        children, group = np.unique((2 * group + beyond)[divides], return_inverse=True)
        nodes, tips = ends[children // 2], tips[divides]
    return Branches(*map(np.concatenate, zip(*levels, strict=True)))


def _mean_by_group(values: Points, group: NDArray[np.intp]) -> Points:
    return np.stack([np.bincount(group, column) for column in values.T], 1) / np.bincount(group)[:, None]


def _is_beyond_cut(
    offsets: Points, group: NDArray[np.intp], heading: Points, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Cut each group off-centre across its widest spread, preferring cuts that run along the branch."""
    heading = _unit(heading)[group]
    offsets = offsets - rng.uniform(0.5, 0.85) * heading * (offsets * heading).sum(1, keepdims=True)
    normal = rng.normal(size=(group.max() + 1, 3))
    for _ in range(2):  # power iteration, stopped early so that some chance remains
        normal = _unit(_mean_by_group(offsets * (offsets * normal[group]).sum(1, keepdims=True), group))
    across = (offsets * normal[group]).sum(1, keepdims=True)
    cut = np.sqrt(_mean_by_group(across**2, group)) * rng.uniform(0, 0.9, (len(normal), 1))
    return np.asarray((across > cut[group])[:, 0])


def _unit(vectors: Points) -> Points:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12))


def bronchi_beside(arteries: Branches, rng: np.random.Generator) -> Branches:
    visible = arteries.radii_mm > rng.uniform(0.9, 1.4)
    starts, ends, radii_mm = (values[visible] for values in arteries)
    aside = _unit(np.cross(ends - starts, rng.normal(size=3))) * 2 * radii_mm[:, None]
    return Branches(starts + aside, ends + aside, radii_mm)


def draw(
    branches: Branches, shape: tuple[int, ...], rng: np.random.Generator, *, hollow: bool = False
) -> Tensor:
    """Return the fraction of each voxel that the branches fill, by scattering points of tissue along them."""
    starts, ends, radii_mm = branches
    lengths_mm = np.linalg.norm(ends - starts, axis=1)
    volumes_mm3 = np.pi * radii_mm**2 * lengths_mm * (0.5 if hollow else 1)
    counts = np.ceil(np.maximum(volumes_mm3 / SAMPLE_MM3, lengths_mm / 1.2)).clip(1).astype(np.intp)
    branch = np.repeat(np.arange(len(counts)), counts)
    along = ((np.arange(len(branch)) - (counts.cumsum() - counts)[branch] + 0.5) / counts[branch])[:, None]
    first = _unit(np.cross(ends - starts, rng.normal(size=starts.shape)))
    second = _unit(np.cross(ends - starts, first))
    # The golden angle spreads the points evenly over the cross-section, where chance would leave holes.
    order = np.arange(len(branch))[:, None]
    angle, radius_mm = (
        2.39996 * order,
        radii_mm[branch, None] * (1 if hollow else np.sqrt(order * 0.7549 % 1)),
    )
    bend_mm = np.sin(np.pi * along) * (lengths_mm * rng.uniform(0, 0.1, len(counts)))[branch, None]
    points = starts[branch] + along * (ends - starts)[branch]
    points += (radius_mm * np.cos(angle) + bend_mm) * first[branch] + radius_mm * np.sin(angle) * second[
        branch
    ]
    return _scatter(points / MAP_VOXEL_MM, (volumes_mm3 / counts)[branch] / MAP_VOXEL_MM**3, shape)


def _scatter(indices: Points, weights: NDArray[np.float64], shape: tuple[int, ...]) -> Tensor:
    """Share each weight among its eight voxels: the gradient of trilinear sampling does just that."""
    volume = torch.zeros(1, 1, *shape, requires_grad=True)
    grid = torch.from_numpy(indices / (np.array(shape) - 1) * 2 - 1).float().flip(1).view(1, 1, 1, -1, 3)
    sampled = torch.nn.functional.grid_sample(volume, grid, align_corners=True)
    return torch.autograd.grad(sampled.flatten(), volume, torch.from_numpy(weights).float())[0][0, 0]
