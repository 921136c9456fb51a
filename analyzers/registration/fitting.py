"""Finding the deformation, coarse to fine."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

import torch
from torch import Tensor

from analyzers.registration.levels import Level
from analyzers.registration.mismatch import Mismatch
from analyzers.registration.spline import Deformation, knots_mm
from analyzers.registration.tissue import TissueImage
from analyzers.resampling import apply_along, apply_per_axis, interpolation_matrix

RATE = 0.15
MOMENTUM, MEMORY = 0.9, 0.99


def register(inspiration: TissueImage, expiration: TissueImage, levels: Sequence[Level]) -> Deformation:
    deformation = _match_centres_and_spreads(inspiration, expiration, levels[0].knot_spacing_mm)
    for level in levels:
        deformation = deformation.refined(level.knot_spacing_mm)
        mismatch = Mismatch(inspiration, expiration, deformation, level)
        deformation = replace(deformation, control_mm=_descend(deformation.control_mm, mismatch, level))
    return deformation


def _match_centres_and_spreads(
    inspiration: TissueImage, expiration: TissueImage, spacing_mm: float
) -> Deformation:
    places_mm = []
    for axis, extent_mm in enumerate(inspiration.grid.extent_zyx_mm):
        (centre_mm, spread_mm), (to_centre_mm, to_spread_mm) = (
            _moments_mm(each, axis) for each in (inspiration, expiration)
        )
        places_mm.append(
            (knots_mm(extent_mm, spacing_mm) - centre_mm) * to_spread_mm / spread_mm + to_centre_mm
        )
    control_mm = torch.stack(torch.meshgrid(*places_mm, indexing="ij")).to(inspiration.tissue)
    return Deformation(control_mm, spacing_mm, inspiration.grid, expiration.grid)


def _moments_mm(image: TissueImage, axis: int) -> tuple[float, float]:
    profile = image.lung.sum([other for other in range(3) if other != axis]).cpu()
    share, along_mm = profile / profile.sum(), torch.arange(len(profile)) * image.grid.spacing_zyx_mm[axis]
    centre_mm = float(share @ along_mm)
    return centre_mm, sqrt(share @ (along_mm - centre_mm).square())


def _descend(start_mm: Tensor, mismatch: Mismatch, level: Level) -> Tensor:
    """Adam on smoothed gradients. It is written out because importing torch.optim takes a second."""
    control_mm = start_mm.clone().requires_grad_()
    knots = start_mm.shape[1:]
    bending = _Bending(start_mm, level.knot_spacing_mm)
    stiffness = level.stiffness * level.knot_spacing_mm**3 / mismatch.volume_mm3
    smoothing = [interpolation_matrix(torch.arange(float(n)), n, blur=1).to(start_mm) for n in knots]
    mean, mean_square = torch.zeros_like(start_mm), torch.zeros_like(start_mm)
    for step in range(level.steps):
        (gradient,) = torch.autograd.grad(mismatch(control_mm, step), control_mm)
        with torch.no_grad():
            gradient = apply_per_axis(gradient.add_(bending.gradient(control_mm), alpha=stiffness), smoothing)
            mean.lerp_(gradient, 1 - MOMENTUM)
            mean_square.lerp_(gradient.square(), 1 - MEMORY)
            scale = (mean_square / (1 - MEMORY ** (step + 1))).sqrt_()
            scale += 0.3 * scale.mean()  # or knots that hardly touch lung would stride as far as the rest
            control_mm.addcdiv_(mean, scale, value=-_stride_mm(level, step) / (1 - MOMENTUM ** (step + 1)))
    return control_mm.detach()


def _stride_mm(level: Level, step: int) -> float:
    warm_up, cool_down = (step + 1) / 4, 2 * (1 - step / level.steps)
    return RATE * sqrt(level.knot_spacing_mm * level.voxel_mm) * min(1, warm_up, cool_down)


class _Bending:
    """The thin-plate energy of the knots: a quadratic form, so its gradient needs no autograd."""

    def __init__(self, control_mm: Tensor, spacing_mm: float) -> None:
        identities = [torch.eye(knots).to(control_mm) for knots in control_mm.shape[1:]]
        slopes = [identity.diff(dim=0) / spacing_mm for identity in identities]
        curvatures = [slope.diff(dim=0) / spacing_mm for slope in slopes]
        self._twist = [slope.T @ slope for slope in slopes]
        self._curve = [curvature.T @ curvature for curvature in curvatures]

    def gradient(self, control_mm: Tensor) -> Tensor:
        along_z, along_y = (apply_along(control_mm, self._twist[axis], axis) for axis in (0, 1))
        total = 2 * (
            apply_along(along_z, self._twist[1], 1) + apply_along(along_z + along_y, self._twist[2], 2)
        )
        for axis, matrix in enumerate(self._curve):
            total += apply_along(control_mm, matrix, axis)
        return 2 * total
