"""Draws training patches for the fissure network from synthesised lungs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box
from analyzers.lungs.lobe_networks import MARK_SIGMA_MM, fissure_input
from analyzers.resampling import apply_along, interpolation_matrix
from tools.lobes import synthesis
from tools.lobes.maps import read_map
from tools.lobes.synthesis import LEFT_LOBES, RIGHT_LOBES, Anatomy

PATCH_VOXELS = 56
SLICE_THICKNESSES_MM = (0.6, 1, 1.25, 1.5, 2, 2.5, 2.5, 2.5, 3, 3, 4, 5)


class FissureExamples:
    """Growing vessels is slow, so each lung is made once, and gets new disease and noise in every patch."""

    def __init__(self, maps: Sequence[Path], rng: np.random.Generator) -> None:
        self._rng = rng
        self._lungs: list[tuple[Tensor, Tensor]] = []
        for index, path in enumerate(maps):
            labels, lobes = read_map(path), RIGHT_LOBES if index % 3 else LEFT_LOBES
            labels = np.pad(labels[Box.around(np.isin(labels, lobes))], 6)
            anatomy = synthesis.make_anatomy(labels, lobes, rng)
            centres = torch.nonzero((anatomy.lung > 0.9) & (anatomy.boundary_mm < 2)).short()
            self._lungs.append((torch.stack(list(anatomy)).half(), centres))

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's input, its target, and the weight of each voxel in the loss."""
        rng, anatomy = self._rng, self._patch()
        if rng.random() < 0.1:  # a fissure that vessels cross, so that the line alone is learnt too
            anatomy = anatomy._replace(vessels=self._patch().vessels.flip(0))
        if rng.random() < 0.15:  # a plane between segments, which has few vessels but is no fissure
            gap = torch.exp(-(self._patch().boundary_mm / rng.uniform(2, 5)).square())
            gap *= synthesis.random_regions(gap.shape, 20, 0.5)
            anatomy = anatomy._replace(vessels=anatomy.vessels * (1 - gap))
        target, accessory = _mark(anatomy.boundary_mm), torch.zeros(())
        if rng.random() < 0.2:  # a patch cannot tell an accessory fissure from a main one, so it is marked
            other_lung, _, distance_mm, _ = self._patch()
            extent = other_lung * synthesis.random_regions(target.shape, 25, 0.4, sharpness=6)
            accessory = extent * synthesis.sheet(distance_mm, rng)
            target = torch.maximum(target, extent * _mark(distance_mm))
        hu = synthesis.lung_hu(anatomy, accessory, rng)
        slices, positions = synthesis.scanned(hu, rng.choice(SLICE_THICKNESSES_MM), rng)
        indices = (torch.arange(len(hu)) - positions[0]) / (positions[1] - positions[0])
        hu = apply_along(slices, interpolation_matrix(indices, len(slices)), 0)
        lung = anatomy.lung > rng.uniform(0.3, 0.7)
        return fissure_input(hu, lung), target, lung.float()

    def _patch(self) -> Anatomy:
        rng = self._rng
        volumes, centres = self._lungs[rng.integers(len(self._lungs))]
        centre = centres[rng.integers(len(centres))].numpy() + rng.normal(0, 14, 3)
        starts = np.clip(centre - PATCH_VOXELS / 2, 0, np.array(volumes.shape[1:]) - PATCH_VOXELS).astype(int)
        patch = volumes[:, *(slice(start, start + PATCH_VOXELS) for start in starts)].float()
        if patch.shape[1:] != (PATCH_VOXELS,) * 3 or patch[0].mean() < 0.1:
            return self._patch()
        patch = patch.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
        if rng.random() < 0.3:
            patch = patch.permute(0, *rng.permutation([1, 2, 3])).contiguous()
        return Anatomy(*patch)


def _mark(distance_mm: Tensor) -> Tensor:
    return torch.exp(-0.5 * (distance_mm / MARK_SIGMA_MM).square())
