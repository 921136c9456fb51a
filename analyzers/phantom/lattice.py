"""Scalar fields in the phantom's frame: (z, y, x) millimetres, from the midline at the lung apices."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from analyzers.geometry import Grid, Triple


@dataclass(frozen=True)
class Lattice:
    start_mm: Triple
    spacing_mm: Triple
    shape: tuple[int, int, int]

    @classmethod
    def spanning(cls, low_mm: Triple, high_mm: Triple, spacing_mm: Triple) -> Self:
        """Counts are odd, so that a slice never fills a whole number of bytes in a binary SEG."""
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
        """Return a run of slices, which may reach past this lattice's own."""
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
        return _mix_axes(field, weights)

    def blur(self, field: Tensor, sigma_mm: float) -> Tensor:
        sigmas = [(axis.reshape(-1, 1) - axis.flatten()) / sigma_mm for axis in self.axes]
        return _mix_axes(field, [(-(apart**2) / 2).exp() * (apart.abs() < 4) for apart in sigmas])

    def mottle(self, grain_mm: float, random: torch.Generator) -> Tensor:
        """Return a smooth random field of about unit variance, the same at any spacing."""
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


def _mix_axes(field: Tensor, weights: list[Tensor]) -> Tensor:
    along_z, along_y, along_x = (rows / rows.sum(1, keepdim=True) for rows in weights)
    return along_y @ (along_z @ field.flatten(1)).view(-1, *field.shape[1:]) @ along_x.T


def smoothstep(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    share = ((values - zero_at) / (one_at - zero_at)).clamp(0, 1)
    return share * share * (3 - 2 * share)


def rounded_max(first: Tensor, second: Tensor, radius_mm: float) -> Tensor:
    """Intersect two signed distances, rounding off the edge where they meet."""
    return torch.maximum(first, second) + (radius_mm - (first - second).abs()).relu() ** 2 / (4 * radius_mm)
