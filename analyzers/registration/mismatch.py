"""The sum of tissue volume differences (SSTVD), on a sparse lattice that shifts at every step."""

from itertools import product

import torch
from torch import Tensor

from analyzers.registration.levels import Level
from analyzers.registration.spline import Deformation, determinant
from analyzers.registration.tissue import TissueImage, sample
from analyzers.resampling import apply_along, apply_per_axis, interpolation_matrix

ROBUST_FROM = 0.05  # about 50 HU: larger differences count linearly, so that a streak cannot dominate
SMALLEST_VOLUME_RATIO = 0.15
FOLDING_WEIGHT = 10.0
BLOOD_SHIFT_MM = 10.0


class Mismatch:
    """How far expiration is from the density that inspiration predicts for it, at one level."""

    def __init__(
        self, inspiration: TissueImage, expiration: TissueImage, start: Deformation, level: Level
    ) -> None:
        if level.is_rough:
            inspiration, expiration = inspiration.without_surroundings(), expiration.without_surroundings()
        self._level = level
        self._tissue = inspiration.coarsen(inspiration.tissue, level.voxel_mm)
        self._rigid = inspiration.coarsen(inspiration.rigid_tissue(), level.voxel_mm)
        # Only lung and the pleura pull, so the lungs are free to slide along the ribs.
        self._counted = inspiration.coarsen(inspiration.lung, level.voxel_mm) > 0.05
        self._expiration = expiration.coarsen(expiration.tissue, level.voxel_mm)
        self._expiratory_grid = expiration.grid.with_spacing(level.voxel_mm)
        self._bases = start.bases(inspiration.grid.with_spacing(level.voxel_mm))
        self._slopes = [
            torch.gradient(torch.eye(knots).to(self._tissue), spacing=start.spacing_mm, dim=0)[0]
            for knots in start.control_mm.shape[1:]
        ]
        shifts = list(product(range(level.stride), repeat=3))
        self._shifts = [
            shifts[i] for i in torch.randperm(len(shifts), generator=torch.Generator().manual_seed(0))
        ]
        blur = BLOOD_SHIFT_MM / (level.voxel_mm * level.stride)
        sizes = {
            len(range(shift, n, level.stride)) for n in self._tissue.shape for shift in range(level.stride)
        }
        self._blurs = {
            n: interpolation_matrix(torch.arange(float(n)), n, blur).to(self._tissue) for n in sizes
        }

    @property
    def volume_mm3(self) -> float:
        return int(self._counted.sum()) * self._level.voxel_mm**3

    def __call__(self, control_mm: Tensor, step: int) -> Tensor:
        lattice = tuple(
            slice(shift, None, self._level.stride) for shift in self._shifts[step % len(self._shifts)]
        )
        counted = self._counted[lattice]
        points = counted.flatten().nonzero()[:, 0]
        at_knots = determinant(
            [apply_along(control_mm, slope, axis) for axis, slope in enumerate(self._slopes)]
        )
        bases = [weights[planes] for weights, planes in zip(self._bases, lattice, strict=True)]
        on_lattice = apply_per_axis(torch.cat([control_mm, at_knots[None]]), bases)
        places_mm, volume_ratio = torch.split(on_lattice.flatten(1).index_select(1, points), 3)

        tissue, rigid = (image[lattice].flatten()[points] for image in (self._tissue, self._rigid))
        predicted = (rigid + (tissue - rigid) / volume_ratio[0].clamp(min=0.1)).clamp(max=1)
        difference = sample(self._expiration, self._expiratory_grid, places_mm) - predicted
        if not self._level.is_rough:
            difference = difference - self._regional_mean(difference.detach(), points, counted.shape)
        folding = (SMALLEST_VOLUME_RATIO - at_knots).relu().square().mean()
        return (difference.square() + ROBUST_FROM**2).sqrt().mean() + FOLDING_WEIGHT * folding

    def _regional_mean(self, difference: Tensor, points: Tensor, shape: torch.Size) -> Tensor:
        """Blood leaves and enters the lung with each breath, so mass is kept only up to a smooth offset."""
        sums = difference.new_zeros(2, shape.numel())
        sums[0].index_copy_(0, points, difference.clamp(-0.1, 0.1))
        sums[1].index_fill_(0, points, 1)
        blurred = apply_per_axis(sums.view(2, *shape), [self._blurs[n] for n in shape]).flatten(1)[:, points]
        return blurred[0] / blurred[1]
