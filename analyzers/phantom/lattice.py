"""The phantom's drawing tools: voxel lattices, and tubes for vessels, airways and rounded organs.

Coordinates are (z, y, x) in millimetres, from the midline at the level of the lung apices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import pi, prod
from typing import Self

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor
from torch.nn.functional import grid_sample

from analyzers.geometry import Grid, Triple

Course = Sequence[tuple[float, float, float, float]]  # points as z, y, x and radius


@dataclass(frozen=True)
class Lattice:
    """An axis-aligned grid of voxels, with operations on the fields that are sampled on it."""

    start_mm: Triple
    spacing_mm: Triple
    shape: tuple[int, int, int]

    @classmethod
    def spanning(cls, low_mm: Triple, high_mm: Triple, spacing_mm: Triple) -> Self:
        """Sizes are odd, which tests the case where a binary SEG's frames do not end on a byte."""
        z, y, x = (int(n) | 1 for n in np.ceil(np.subtract(high_mm, low_mm) / spacing_mm) + 1)
        return cls(low_mm, spacing_mm, (z, y, x))

    def respaced(self, spacing_mm: Triple) -> Self:
        z, y, x = (float(axis.max()) for axis in self.axes)
        return self.spanning(self.start_mm, (z, y, x), spacing_mm)

    @property
    def voxel_mm(self) -> float:
        return sum(self.spacing_mm) / 3

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, self.spacing_mm, self.start_mm[::-1])

    @property
    def axes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The z, y and x of every voxel, shaped to broadcast."""
        z, y, x = (
            self.start_mm[n] + self.spacing_mm[n] * torch.arange(float(self.shape[n])) for n in range(3)
        )
        return z[:, None, None], y[None, :, None], x[None, None, :]

    def slices(self, first: int, count: int) -> "Lattice":
        """Return consecutive slices, which may extend beyond this lattice."""
        z, y, x = self.start_mm
        return Lattice((z + first * self.spacing_mm[0], y, x), self.spacing_mm, (count, *self.shape[1:]))

    def points(self) -> Tensor:
        return torch.stack([axis.expand(self.shape) for axis in self.axes], -1)

    def to_mm(self, index: Tensor) -> Tensor:
        return index * torch.tensor(self.spacing_mm) + torch.tensor(self.start_mm)

    def to_index(self, points_mm: Tensor) -> Tensor:
        return (points_mm - torch.tensor(self.start_mm)) / torch.tensor(self.spacing_mm)

    def sample(self, fields: Tensor, points_mm: Tensor) -> Tensor:
        """Interpolate (channels, z, y, x) fields at (..., 3) points, giving (channels, ...)."""
        half_mm = (torch.tensor(self.shape) - 1) * torch.tensor(self.spacing_mm) / 2
        unit_xyz = (points_mm - (torch.tensor(self.start_mm) + half_mm)).div_(half_mm).flip(-1)
        batches = 2 - unit_xyz[..., 0].numel() % 2  # on the CPU, only batches run in parallel
        values = grid_sample(
            fields.expand(batches, *fields.shape),
            unit_xyz.reshape(batches, 1, 1, -1, 3),
            padding_mode="border",
            align_corners=True,
        )
        return values.transpose(0, 1).reshape(len(fields), *points_mm.shape[:-1])

    def resample(self, field: Tensor, onto: "Lattice") -> Tensor:
        weights = []
        for own, other, spacing_mm in zip(self.axes, onto.axes, self.spacing_mm, strict=True):
            apart_mm = other.reshape(-1, 1).clamp(own.min(), own.max()) - own.flatten()
            weights.append((1 - apart_mm.abs() / spacing_mm).relu())
        return _apply_separable(field, weights)

    def blur(self, field: Tensor, sigma_mm: float) -> Tensor:
        sigmas = [(axis.reshape(-1, 1) - axis.flatten()) / sigma_mm for axis in self.axes]
        return _apply_separable(field, [(-(apart**2) / 2).exp() * (apart.abs() < 4) for apart in sigmas])

    def noise(self, grain_mm: float, random: torch.Generator) -> Tensor:
        """Return a smooth random field of about unit variance, which does not depend on the spacing."""
        coarse = self.respaced((grain_mm, grain_mm, grain_mm))
        field = coarse.blur(torch.randn(coarse.shape, generator=random), 0.6 * grain_mm)
        return coarse.resample(field / (0.8 * field.std()), self)

    def to_distance(self, level: Tensor) -> Tensor:
        """Scale a level function so that, near its zero, it is the signed distance in millimetres."""
        dz, dy, dx = torch.gradient(level, spacing=self.spacing_mm)
        return level / (dz**2 + dy**2 + dx**2).sqrt().clamp(min=1)

    def cover(self, distance_mm: Tensor) -> Tensor:
        """Return the share of each voxel that lies where a signed distance is negative."""
        return (distance_mm / -self.voxel_mm).add_(0.5).clamp_(0, 1)


def _apply_separable(field: Tensor, weights: list[Tensor]) -> Tensor:
    along_z, along_y, along_x = (rows / rows.sum(1, keepdim=True) for rows in weights)
    return along_y @ (along_z @ field.flatten(1)).view(-1, *field.shape[1:]) @ along_x.T


def smoothstep(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    share = ((values - zero_at) / (one_at - zero_at)).clamp(0, 1)
    return share * share * (3 - 2 * share)


def rounded_max(first: Tensor, second: Tensor, radius_mm: float) -> Tensor:
    """Intersect two signed distances, rounding off the edge where they meet."""
    return torch.maximum(first, second) + (radius_mm - (first - second).abs()).relu() ** 2 / (4 * radius_mm)


@dataclass(frozen=True)
class Tubes:
    """Chains of short cylinders."""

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
        _draw_thin(self.where(thin), lattice, shares)
        reach = (self.radius_mm / lattice.voxel_mm + 0.5).ceil() * ~thin
        for voxels in set(reach[~thin].tolist()):
            _draw_thick(self.where(reach == voxels), lattice, shares)
        return shares.clamp_(max=1)


def _spline(knots: np.ndarray) -> Tubes:
    along_mm = np.r_[0, np.linalg.norm(np.diff(knots[:, :3], axis=0), axis=1).cumsum()]
    steps = np.linspace(0, along_mm[-1], 2 + int(along_mm[-1] / max(1, knots[:, 3].min() / 4)))
    curve = torch.tensor(make_interp_spline(along_mm, knots, k=min(2, len(knots) - 1))(steps)).float()
    return Tubes(curve[:-1, :3], curve[1:, :3], curve[:-1, 3])


def _draw_thin(tubes: Tubes, lattice: Lattice, shares: Tensor) -> None:
    """Spread the volume of each cylinder that is thinner than a voxel over the eight voxels around it."""
    index = lattice.to_index((tubes.start_mm + tubes.end_mm) / 2)
    index = index.clamp(torch.zeros(3), torch.tensor(lattice.shape) - 1.001)
    voxels = pi * tubes.radius_mm**2 * tubes.length_mm / prod(lattice.spacing_mm)
    strides, fraction = torch.tensor(shares.stride()), index.frac().T.contiguous()
    first, weights = (index.long() * strides).sum(1), (1 - fraction, fraction)
    for z, y, x in product((0, 1), repeat=3):
        corner = first + strides @ torch.tensor((z, y, x))
        shares.view(-1).index_add_(0, corner, voxels * weights[z][0] * weights[y][1] * weights[x][2])


def _draw_thick(tubes: Tubes, lattice: Lattice, shares: Tensor) -> None:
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
