"""The deformation: a cubic B-spline from inspiratory points to their expiratory positions.

A position is in millimetres along z, y and x from the origin of its own scan's grid. The spline is
evaluated only on regular grids, as one matrix product per axis. That is fast, and its gradient needs
none of the scatter-add operations that make CUDA results differ from run to run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Floats, Grid
from analyzers.resampling import apply_per_axis, positions_in


@dataclass(frozen=True)
class Deformation:
    control_mm: Tensor  # (3, z, y, x) expiratory positions; the first knot lies one step before the domain
    spacing_mm: float
    domain: Grid  # the inspiratory lungs, with a margin
    expiratory_grid: Grid  # the positions are measured from its origin

    def bases(self, grid: Grid, *, derivative: bool = False) -> list[Tensor]:
        """Return the (planes, knots) weights of each axis. Beyond the domain, its edge repeats."""
        return [
            basis(along_mm, self.spacing_mm, knots, derivative=derivative)
            for along_mm, knots in zip(self._clamped_mm(grid), self.control_mm.shape[1:], strict=True)
        ]

    def positions_mm(self, grid: Grid) -> Tensor:
        """Return the (3, z, y, x) expiratory positions of an inspiratory grid within the domain."""
        return apply_per_axis(self.control_mm, self.bases(grid))

    def gradient(self, grid: Grid) -> Tensor:
        """Return the (3, 3, z, y, x) derivatives of the positions: [i, j] is that of component j along i."""
        values, slopes = self.bases(grid), self.bases(grid, derivative=True)
        per_axis = ([slopes[a] if a == along else values[a] for a in range(3)] for along in range(3))
        return torch.stack([apply_per_axis(self.control_mm, matrices) for matrices in per_axis])

    def displacement_lps_mm(self, grid: Grid) -> Floats:
        """Return (z, y, x, 3) vectors from inspiratory points to their expiratory positions."""
        starts_mm = np.stack(
            np.meshgrid(*(each.cpu().numpy() for each in self._clamped_mm(grid)), indexing="ij"), -1
        )
        ends_mm = self.positions_mm(grid).movedim(0, -1).cpu().numpy()
        starts = self.domain.to_lps_mm(starts_mm / self.domain.spacing_zyx_mm)
        ends = self.expiratory_grid.to_lps_mm(ends_mm / self.expiratory_grid.spacing_zyx_mm)
        return (ends - starts).astype(np.float32)

    def relative_to(self, expiratory_grid: Grid) -> "Deformation":
        """Return the same deformation, with positions measured from another grid on the same axes."""
        shift_mm = (
            expiratory_grid.to_index_zyx(self.expiratory_grid.origin_lps_mm) * expiratory_grid.spacing_zyx_mm
        )
        control_mm = self.control_mm + self.control_mm.new_tensor(shift_mm).view(3, 1, 1, 1)
        return replace(self, control_mm=control_mm, expiratory_grid=expiratory_grid)

    def refined(self, spacing_mm: float) -> "Deformation":
        """Return the best approximation of this deformation with another knot spacing."""
        matrices = [
            _refit_matrix(extent_mm, self.spacing_mm, spacing_mm).to(self.control_mm.device)
            for extent_mm in self.domain.extent_zyx_mm
        ]
        return replace(self, control_mm=apply_per_axis(self.control_mm, matrices), spacing_mm=spacing_mm)

    def _clamped_mm(self, grid: Grid) -> list[Tensor]:
        axes = zip(
            positions_in(self.domain, grid, self.control_mm.device),
            self.domain.spacing_zyx_mm,
            self.domain.extent_zyx_mm,
            strict=True,
        )
        return [(index * step_mm).clamp(0, extent_mm) for index, step_mm, extent_mm in axes]


def knots_mm(extent_mm: float, spacing_mm: float) -> Tensor:
    return (torch.arange(ceil(extent_mm / spacing_mm) + 3) - 1.0) * spacing_mm


def basis(along_mm: Tensor, spacing_mm: float, knots: int, *, derivative: bool = False) -> Tensor:
    offset = (along_mm / spacing_mm + 1)[:, None] - torch.arange(knots, device=along_mm.device)
    outer, inner = (2 - offset.abs()).clamp(min=0), (1 - offset.abs()).clamp(min=0)
    if derivative:
        return offset.sign() * (2 * inner**2 - outer**2 / 2) / spacing_mm
    return (outer**3 - 4 * inner**3) / 6


def determinant(gradient: Sequence[Tensor] | Tensor) -> Tensor:
    """Return the expiratory volume of each unit of inspiratory volume, from (3, 3, ...) derivatives."""
    (a, b, c), (d, e, f), (g, h, i) = (row.unbind() for row in gradient)
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def _refit_matrix(extent_mm: float, from_mm: float, to_mm: float) -> Tensor:
    """Fit by least squares. A small curvature penalty fixes the end knots, which the domain barely covers."""
    old_knots, new_knots = (len(knots_mm(extent_mm, spacing_mm)) for spacing_mm in (from_mm, to_mm))
    along_mm = torch.linspace(0, extent_mm, 4 * new_knots, dtype=torch.float64)
    old, new = basis(along_mm, from_mm, old_knots), basis(along_mm, to_mm, new_knots)
    curvature = torch.eye(new_knots, dtype=torch.float64).diff(2, dim=0)
    fitted: Tensor = torch.linalg.solve(new.T @ new + 1e-3 * curvature.T @ curvature, new.T @ old)
    return fitted.float()
