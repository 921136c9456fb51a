"""Draws training lungs for the shape network: real shapes, bent at random, with imperfect fissure marks."""

from collections.abc import Sequence
from math import hypot
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from analyzers.geometry import Box, Labels
from analyzers.lungs.lobe_networks import MARK_SIGMA_MM, SHAPE_BLUR_MM, SHAPE_GRID, shape_input
from analyzers.resampling import blur
from tools.lobes.maps import MAP_VOXEL_MM, read_map
from tools.lobes.synthesis import LEFT_LOBES, RIGHT_LOBES, random_regions, signed_distance_mm, smooth_noise

SOFTNESS_MM = 1.5  # of the targets, so that the logits tell where between two voxels a boundary lies


class ShapeExamples:
    def __init__(self, maps: Sequence[Path], rng: np.random.Generator) -> None:
        self._rng = rng
        labels = (read_map(path)[::2, ::2, ::2] for path in maps)
        self._lungs = [(_fields(each, RIGHT_LOBES), _fields(each[..., ::-1], LEFT_LOBES)) for each in labels]

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's input, its target, and the weight of each voxel in the loss."""
        rng, is_left = self._rng, self._rng.random() < 0.35
        lung, oblique_mm, horizontal_mm = self._bent_lung(is_left)
        marks = self._marks(oblique_mm, rng.choice([0, rng.uniform(0.2, 0.95), 0.99], p=[0.05, 0.65, 0.3]))
        if not is_left:
            share = rng.choice([0, rng.uniform(0.1, 0.9), 0.99], p=[0.1, 0.7, 0.2])
            marks = marks.maximum(self._marks(horizontal_mm, share) * torch.sigmoid(-oblique_mm))
        for _ in range(rng.integers(4)):  # accessory fissures, scars, and planes between segments
            false_marks = self._marks(self._false_fissure_mm(), rng.uniform(0.02, 0.3))
            marks = marks.maximum(false_marks * rng.uniform(0.4, 1))
        if rng.random() < 0.2:  # motion or streaks in one slice
            off_slice_mm = 5 * (torch.arange(SHAPE_GRID[0]) - rng.uniform(0, SHAPE_GRID[0]))
            marks = marks.maximum(self._marks(off_slice_mm.view(-1, 1, 1), rng.uniform(0.05, 0.3)))
        marks += rng.uniform(0, 0.1) * random_regions(SHAPE_GRID, rng.uniform(1.2, 3), rng.uniform(0.02, 0.2))
        seen = lung
        if rng.random() < 0.4:  # consolidation, or a hilum that our mask draws differently
            seen = lung * random_regions(
                SHAPE_GRID, rng.uniform(3, 12), rng.uniform(0.75, 0.99), sharpness=10
            )
        if rng.random() < 0.15:  # consolidation that stops at the fissure, which becomes the mask's edge
            lobe = torch.sigmoid(oblique_mm * rng.choice([-1, 1]))
            seen = seen * (1 - lobe * random_regions(SHAPE_GRID, 18, rng.uniform(0.2, 0.6), sharpness=10))
        target = torch.sigmoid(torch.stack([oblique_mm, horizontal_mm]) / SOFTNESS_MM)
        # A little weight outside the lung keeps each boundary one smooth surface up to the pleura.
        weight = (lung + 0.03) * torch.stack(
            [torch.ones_like(lung), (oblique_mm < 6).float() * (not is_left)]
        )
        return shape_input(seen, marks * seen, is_left=is_left), target, weight

    def _bent_lung(self, is_left: bool) -> Tensor:
        rng = self._rng
        fields = self._lungs[rng.integers(len(self._lungs))][is_left][None]
        grid = _random_grid(0.04) + 0.025 * torch.stack([smooth_noise(SHAPE_GRID, 14) for _ in "xyz"], -1)
        # Emphysema and collapse move the fissures within a lung of ordinary shape.
        moved = grid + rng.exponential(0.045) * torch.stack([smooth_noise(SHAPE_GRID, 30) for _ in "xyz"], -1)
        lung = grid_sample(fields[:, :1], grid, align_corners=True)
        return torch.cat([lung, grid_sample(fields[:, 1:], moved, "bilinear", "border", True)], 1)[0]

    def _false_fissure_mm(self) -> Tensor:
        fields = self._lungs[self._rng.integers(len(self._lungs))][0][None, self._rng.integers(1, 3), None]
        return grid_sample(fields, _random_grid(0.35), "bilinear", "border", True)[0, 0]

    def _marks(self, distance_mm: Tensor, share: float) -> Tensor:
        """Where only the vessel-free sheet shows, the marks are weak, wide and off centre."""
        rng = self._rng
        if not share:
            return torch.zeros(SHAPE_GRID)
        doubt = random_regions(SHAPE_GRID, 8, rng.uniform(0.02, 0.98))
        sigma_mm = hypot(MARK_SIGMA_MM, SHAPE_BLUR_MM) + rng.uniform(0, 1.5) * doubt
        offset_mm = 1.3 * doubt * smooth_noise(SHAPE_GRID, 5)
        ridge = MARK_SIGMA_MM / sigma_mm * torch.exp(-0.5 * ((distance_mm + offset_mm) / sigma_mm).square())
        strength = (1 - rng.uniform(0.2, 0.8) * doubt) * rng.uniform(0.5, 1)
        return ridge * strength * random_regions(SHAPE_GRID, rng.uniform(3, 14), share)


def _fields(labels: Labels, lobes: tuple[int, ...]) -> Tensor:
    """Return a lung in its box, and the signed distances to its oblique and its horizontal fissure."""
    labels = labels[Box.around(np.isin(labels, lobes))]
    masks, voxel_mm = [torch.from_numpy(labels == lobe) for lobe in lobes], 2 * MAP_VOXEL_MM
    lung = torch.stack(masks).any(0)
    oblique_mm = signed_distance_mm(masks[-1], lung & ~masks[-1], voxel_mm, 4.5)
    horizontal_mm = signed_distance_mm(masks[1], masks[0], voxel_mm, 4.5)
    return torch.stack([blur(lung.float(), 0.7), oblique_mm, horizontal_mm])


def _random_grid(spread: float) -> Tensor:
    return affine_grid(torch.eye(3, 4)[None] + spread * torch.randn(1, 3, 4), [1, 1, *SHAPE_GRID], True)
