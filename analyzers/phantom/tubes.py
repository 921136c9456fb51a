"""Vessels, airways and rounded organs, as chains of short cylinders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import pi, prod

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from analyzers.phantom.lattice import Lattice

Course = Sequence[tuple[float, float, float, float]]  # z, y, x and radius in millimetres


@dataclass(frozen=True)
class Tubes:
    start_mm: Tensor  # (n, 3)
    end_mm: Tensor
    radius_mm: Tensor

    @classmethod
    def along(cls, *courses: Course) -> "Tubes":
        return cls.joined(*(_spline(np.array(course)) for course in courses))

    @classmethod
    def joined(cls, *parts: "Tubes") -> "Tubes":
        columns = zip(*((part.start_mm, part.end_mm, part.radius_mm) for part in parts), strict=True)
        return cls(*map(torch.cat, columns))

    @property
    def length_mm(self) -> Tensor:
        return (self.end_mm - self.start_mm).square().sum(1).sqrt()

    def where(self, chosen: Tensor) -> "Tubes":
        return Tubes(self.start_mm[chosen], self.end_mm[chosen], self.radius_mm[chosen])

    def resized(self, scale: float = 1, plus_mm: float = 0) -> "Tubes":
        return Tubes(self.start_mm, self.end_mm, self.radius_mm * scale + plus_mm)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Tubes":
        """Blood does not compress, so a tube that shortens gets wider."""
        moved = Tubes(move(self.start_mm), move(self.end_mm), self.radius_mm)
        widening = ((self.length_mm + 1e-3) / (moved.length_mm + 1e-3)).sqrt()
        return Tubes(moved.start_mm, moved.end_mm, self.radius_mm * widening)

    def cover(self, lattice: Lattice) -> Tensor:
        """Return the share of each voxel that the tubes fill."""
        shares = torch.zeros(lattice.shape)
        thin = self.radius_mm < 0.7 * lattice.voxel_mm
        _deposit(self.where(thin), lattice, shares)
        reach = (self.radius_mm / lattice.voxel_mm + 0.5).ceil() * ~thin
        for voxels in set(reach[~thin].tolist()):
            _stamp(self.where(reach == voxels), lattice, shares)
        return shares.clamp_(max=1)


def _spline(knots: np.ndarray) -> Tubes:
    along_mm = np.r_[0, np.linalg.norm(np.diff(knots[:, :3], axis=0), axis=1).cumsum()]
    steps = np.linspace(0, along_mm[-1], 2 + int(along_mm[-1] / max(1, knots[:, 3].min() / 4)))
    curve = torch.tensor(make_interp_spline(along_mm, knots, k=min(2, len(knots) - 1))(steps)).float()
    return Tubes(curve[:-1, :3], curve[1:, :3], curve[:-1, 3])


def _deposit(tubes: Tubes, lattice: Lattice, shares: Tensor) -> None:
    """Spread the volume of each cylinder, finer than a voxel, over the eight voxels around it."""
    index = lattice.to_index((tubes.start_mm + tubes.end_mm) / 2)
    index = index.clamp(torch.zeros(3), torch.tensor(lattice.shape) - 1.001)
    voxels = pi * tubes.radius_mm**2 * tubes.length_mm / prod(lattice.spacing_mm)
    strides, fraction = torch.tensor(shares.stride()), index.frac().T.contiguous()
    first, weights = (index.long() * strides).sum(1), (1 - fraction, fraction)
    for z, y, x in product((0, 1), repeat=3):
        corner = first + strides @ torch.tensor((z, y, x))
        shares.view(-1).index_add_(0, corner, voxels * weights[z][0] * weights[y][1] * weights[x][2])


def _stamp(tubes: Tubes, lattice: Lattice, shares: Tensor) -> None:
    """Draw a ball at the start of each cylinder, all at once, each in its own block of voxels."""
    centres, flat, squared_mm = lattice.to_index(tubes.start_mm), torch.tensor(0), torch.tensor(0.0)
    for axis, (spacing_mm, count) in enumerate(zip(lattice.spacing_mm, lattice.shape, strict=True)):
        reach = int(tubes.radius_mm.max() / spacing_mm + 1)
        centre = centres[:, axis, None, None, None]
        offsets = torch.arange(-reach, reach + 1).view([-1 if n == axis else 1 for n in range(3)])
        index = (centre.round().long() + offsets).clamp(0, count - 1)
        flat, squared_mm = flat * count + index, squared_mm + ((index - centre) * spacing_mm) ** 2
    balls = lattice.cover(squared_mm.sqrt_().sub_(tubes.radius_mm[:, None, None, None]))
    shares.view(-1).scatter_reduce_(0, flat.flatten(), balls.flatten(), "amax")
