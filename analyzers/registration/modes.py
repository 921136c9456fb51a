"""A spline's bending modes: the coordinates in which the optimizer works.

Along each axis they are the shapes in which a free beam vibrates. They are orthonormal, and the bending
energy is a weighted sum of their squares, so the penalty and the preconditioner are both one multiplication.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from analyzers.registration.spline import Deformation, basis


@dataclass(frozen=True)
class AxisModes:
    """The modes along one axis. Lengths are in voxels of a pyramid level."""

    to_knots: Tensor  # (knots, modes)
    from_knots: Tensor
    slope: Tensor  # each mode's mean squared first derivative
    curvature: Tensor  # and its mean squared second derivative
    extent: float
    knot_spacing: float

    @classmethod
    def of(cls, deformation: Deformation, axis: int, voxel_mm: float) -> "AxisModes":
        extent, spacing = deformation.domain.extent_zyx_mm[axis] / voxel_mm, deformation.spacing_mm / voxel_mm
        knots = deformation.control_mm.shape[1 + axis]
        # These matrices are tiny. Solving them on the host gives every device the same modes.
        along = torch.linspace(0, extent, 4 * knots, dtype=torch.float64)
        values, slopes = (basis(along, spacing, knots, derivative=each) for each in (False, True))
        curvatures = slopes.diff(dim=0) / along[1]
        # The small diagonal fixes the last knot, which the domain may barely cover.
        overlap = values.T @ values / len(values) + 1e-9 * torch.eye(knots)
        orthonormal = torch.linalg.cholesky(overlap).inverse().T
        # Neither a shift nor a stretch bends. The small first-order term keeps those two modes apart.
        energy = curvatures.T @ curvatures + 1e-7 * slopes.T @ slopes
        modes = orthonormal @ torch.linalg.eigh(orthonormal.T @ energy @ orthonormal).eigenvectors
        mean_squares = ((each @ modes).square().mean(0) for each in (slopes, curvatures))
        rows = torch.vstack([modes, modes.inverse(), *mean_squares]).to(deformation.control_mm)
        return cls(rows[:knots], rows[knots:-2], rows[-2], rows[-1], extent, spacing)

    def at(self, along: Tensor) -> Tensor:
        """Return the (positions, modes) values. Beyond the domain, each mode goes on in a straight line."""
        inside, knots = along.float().clamp(0, self.extent), len(self.to_knots)
        values, slopes = (basis(inside, self.knot_spacing, knots, derivative=each) for each in (False, True))
        return (values + slopes * (along - inside)[:, None]) @ self.to_knots


def mean_squared_gradient(modes: Sequence[AxisModes]) -> Tensor:
    """Return the mean squared gradient of each (z, y, x) mode."""
    z, y, x = (axis.slope for axis in modes)
    return z[:, None, None] + y[:, None] + x


def bending_energy(modes: Sequence[AxisModes], weights_zyx: Sequence[float]) -> Tensor:
    """Return the thin-plate energy of each (z, y, x) mode, with a weight for each axis."""
    z, y, x = (axis.slope * weight for axis, weight in zip(modes, weights_zyx, strict=True))
    twist = z[:, None, None] * (y[:, None] + x) + y[:, None] * x
    z, y, x = (axis.curvature * weight**2 for axis, weight in zip(modes, weights_zyx, strict=True))
    return z[:, None, None] + y[:, None] + x + 2 * twist
