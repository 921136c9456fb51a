"""The sum of tissue volume differences (SSTVD), on a sparse lattice that shifts at every step."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Lattice:
    """The voxels that one step uses. They are found in advance, so that no step has to wait for a GPU."""

    planes: tuple[slice, ...]
    shape: torch.Size
    points: Tensor  # the flat indices of the voxels that count
    tissue: Tensor  # at the points
    rigid: Tensor

    @classmethod
    def of(cls, planes: tuple[slice, ...], counted: Tensor, tissue: Tensor, rigid: Tensor) -> "_Lattice":
        points = counted[planes].flatten().nonzero()[:, 0]
        tissue, rigid = (image[planes].flatten()[points] for image in (tissue, rigid))
        return cls(planes, counted[planes].shape, points, tissue, rigid)


class Mismatch:
    """How far expiration is from the density that inspiration predicts for it, at one level."""

    def __init__(
        self, inspiration: TissueImage, expiration: TissueImage, start: Deformation, level: Level
    ) -> None:
        if level.is_rough:
            inspiration, expiration = inspiration.without_surroundings(), expiration.without_surroundings()
        self._level = level
        tissue = inspiration.coarsen(inspiration.tissue, level.voxel_mm)
        rigid = inspiration.coarsen(inspiration.rigid_tissue(), level.voxel_mm)
        # Only lung and the pleura pull, so the lungs are free to slide along the ribs.
        counted = inspiration.coarsen(inspiration.lung, level.voxel_mm) > 0.05
        self._expiration = expiration.coarsen(expiration.tissue, level.voxel_mm)
        self._expiratory_grid = expiration.grid.with_spacing(level.voxel_mm)
        self._bases = start.bases(inspiration.grid.with_spacing(level.voxel_mm))
        self._slopes = [
            torch.gradient(torch.eye(knots).to(tissue), spacing=start.spacing_mm, dim=0)[0]
            for knots in start.control_mm.shape[1:]
        ]
        planes = list(product((slice(shift, None, level.stride) for shift in range(level.stride)), repeat=3))
        order = torch.randperm(len(planes), generator=torch.Generator().manual_seed(0))
        self._lattices = [_Lattice.of(planes[i], counted, tissue, rigid) for i in order]
        blur = BLOOD_SHIFT_MM / (level.voxel_mm * level.stride)
        sizes = {n for lattice in self._lattices for n in lattice.shape}
        self._blurs = {n: interpolation_matrix(torch.arange(float(n)), n, blur).to(tissue) for n in sizes}

    @property
    def volume_mm3(self) -> float:
        return sum(len(lattice.points) for lattice in self._lattices) * self._level.voxel_mm**3

    def __call__(self, control_mm: Tensor, step: int) -> Tensor:
        lattice = self._lattices[step % len(self._lattices)]
        points, tissue, rigid = lattice.points, lattice.tissue, lattice.rigid
        at_knots = determinant(
            [apply_along(control_mm, slope, axis) for axis, slope in enumerate(self._slopes)]
        )
        bases = [weights[planes] for weights, planes in zip(self._bases, lattice.planes, strict=True)]
        on_lattice = apply_per_axis(torch.cat([control_mm, at_knots[None]]), bases)
        places_mm, volume_ratio = torch.split(on_lattice.flatten(1).index_select(1, points), 3)

        predicted = (rigid + (tissue - rigid) / volume_ratio[0].clamp(min=0.1)).clamp(max=1)
        difference = sample(self._expiration, self._expiratory_grid, places_mm) - predicted
        if not self._level.is_rough:
            difference = difference - self._regional_mean(difference.detach(), points, lattice.shape)
        folding = (SMALLEST_VOLUME_RATIO - at_knots).relu().square().mean()
        return (difference.square() + ROBUST_FROM**2).sqrt().mean() + FOLDING_WEIGHT * folding

    def _regional_mean(self, difference: Tensor, points: Tensor, shape: torch.Size) -> Tensor:
        """Blood leaves and enters the lung with each breath, so mass is kept only up to a smooth offset."""
        sums = difference.new_zeros(2, shape.numel())
        sums[0].index_copy_(0, points, difference.clamp(-0.1, 0.1))
        sums[1].index_fill_(0, points, 1)
        blurred = apply_per_axis(sums.view(2, *shape), [self._blurs[n] for n in shape]).flatten(1)[:, points]
        return blurred[0] / blurred[1]
