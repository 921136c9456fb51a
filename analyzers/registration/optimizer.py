"""Fits the deformation from coarse to fine: Adam on the SSTVD loss, with a bending penalty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import sqrt

import torch
from torch import Tensor

from analyzers.geometry import Grid
from analyzers.registration.images import TissueImage, sample
from analyzers.registration.spline import Deformation, determinant, knots_mm
from analyzers.resampling import apply_along, apply_per_axis, interpolation_matrix

ROBUST_FROM = 0.05  # about 50 HU: larger differences count linearly, so that a streak cannot dominate
MIN_VOLUME_RATIO = 0.15  # stronger compression is penalised, which prevents folding
FOLDING_WEIGHT = 10.0
BLOOD_SHIFT_MM = 10.0  # the scale of the smooth density offset that a change in blood volume causes
LEARNING_RATE, ADAM_BETA1, ADAM_BETA2 = 0.15, 0.9, 0.99


@dataclass(frozen=True)
class PyramidLevel:
    knot_spacing_mm: float
    voxel_mm: float
    stride: int  # each step looks at every stride-th voxel along each axis
    steps: int
    stiffness: float  # the weight of the bending penalty

    @property
    def is_coarse(self) -> bool:
        """Whether it is too coarse to show vessels, and matches only outlines and bulk density."""
        return self.voxel_mm > 4


LEVELS = (
    PyramidLevel(knot_spacing_mm=40, voxel_mm=10, stride=1, steps=40, stiffness=1.0),
    PyramidLevel(knot_spacing_mm=24, voxel_mm=6, stride=2, steps=50, stiffness=1.0),
    PyramidLevel(knot_spacing_mm=14, voxel_mm=3, stride=2, steps=60, stiffness=2.0),
    PyramidLevel(knot_spacing_mm=8, voxel_mm=1.5, stride=3, steps=64, stiffness=0.5),
)


def levels_for(*scans: Grid) -> list[PyramidLevel]:
    """Leave out the levels that are much finer than the scans' pixels: they would fit interpolation."""
    pixel_mm = max(min(grid.spacing_zyx_mm) for grid in scans)
    return [level for level in LEVELS if level.is_coarse or level.voxel_mm >= pixel_mm / 2]


def register(
    inspiration: TissueImage, expiration: TissueImage, levels: Sequence[PyramidLevel]
) -> Deformation:
    deformation = _match_centres_and_spreads(inspiration, expiration, levels[0].knot_spacing_mm)
    for level in levels:
        deformation = deformation.refined(level.knot_spacing_mm)
        loss = SstvdLoss(inspiration, expiration, deformation, level)
        deformation = replace(deformation, control_mm=_optimize(deformation.control_mm, loss, level))
    return deformation


@dataclass(frozen=True)
class _Lattice:
    """The voxels that one step uses. They are indexed in advance, so no step synchronises with the GPU."""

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


class SstvdLoss:
    """The sum of tissue volume differences (SSTVD) at one level of the pyramid.

    Lung keeps its mass, so the inspiration and the local volume ratio predict the expiration's density.
    Each step compares the two on a different sparse lattice of voxels.
    """

    def __init__(
        self, inspiration: TissueImage, expiration: TissueImage, start: Deformation, level: PyramidLevel
    ) -> None:
        if level.is_coarse:
            inspiration, expiration = inspiration.without_surroundings(), expiration.without_surroundings()
        self._level = level
        tissue = inspiration.coarsen(inspiration.tissue, level.voxel_mm)
        rigid = inspiration.coarsen(inspiration.rigid_tissue(), level.voxel_mm)
        # Only lung and pleura count towards the loss, so the lungs are free to slide along the ribs.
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
        positions_mm, volume_ratio = torch.split(on_lattice.flatten(1).index_select(1, points), 3)

        predicted = (rigid + (tissue - rigid) / volume_ratio[0].clamp(min=0.1)).clamp(max=1)
        difference = sample(self._expiration, self._expiratory_grid, positions_mm) - predicted
        if not self._level.is_coarse:
            difference = difference - self._regional_mean(difference.detach(), points, lattice.shape)
        folding = (MIN_VOLUME_RATIO - at_knots).relu().square().mean()
        return (difference.square() + ROBUST_FROM**2).sqrt().mean() + FOLDING_WEIGHT * folding

    def _regional_mean(self, difference: Tensor, points: Tensor, shape: torch.Size) -> Tensor:
        """Blood leaves and enters the lung with each breath, which adds a smooth offset to its density."""
        sums = difference.new_zeros(2, shape.numel())
        sums[0].index_copy_(0, points, difference.clamp(-0.1, 0.1))
        sums[1].index_fill_(0, points, 1)
        blurred = apply_per_axis(sums.view(2, *shape), [self._blurs[n] for n in shape]).flatten(1)[:, points]
        return blurred[0] / blurred[1]


def _match_centres_and_spreads(
    inspiration: TissueImage, expiration: TissueImage, spacing_mm: float
) -> Deformation:
    positions_mm = []
    for axis, extent_mm in enumerate(inspiration.grid.extent_zyx_mm):
        (centre_mm, spread_mm), (to_centre_mm, to_spread_mm) = (
            _moments_mm(each, axis) for each in (inspiration, expiration)
        )
        positions_mm.append(
            (knots_mm(extent_mm, spacing_mm) - centre_mm) * to_spread_mm / spread_mm + to_centre_mm
        )
    control_mm = torch.stack(torch.meshgrid(*positions_mm, indexing="ij")).to(inspiration.tissue)
    return Deformation(control_mm, spacing_mm, inspiration.grid, expiration.grid)


def _moments_mm(image: TissueImage, axis: int) -> tuple[float, float]:
    profile = image.lung.sum([other for other in range(3) if other != axis]).cpu()
    share, along_mm = profile / profile.sum(), torch.arange(len(profile)) * image.grid.spacing_zyx_mm[axis]
    centre_mm = float(share @ along_mm)
    return centre_mm, sqrt(share @ (along_mm - centre_mm).square())


def _optimize(start_mm: Tensor, loss: SstvdLoss, level: PyramidLevel) -> Tensor:
    """Adam on smoothed gradients. It is written out because importing torch.optim takes a second."""
    control_mm = start_mm.clone().requires_grad_()
    knots = start_mm.shape[1:]
    bending = _BendingEnergy(start_mm, level.knot_spacing_mm)
    stiffness = level.stiffness * level.knot_spacing_mm**3 / loss.volume_mm3
    smoothing = [interpolation_matrix(torch.arange(float(n)), n, blur=1).to(start_mm) for n in knots]
    mean, mean_square = torch.zeros_like(start_mm), torch.zeros_like(start_mm)
    for step in range(level.steps):
        (gradient,) = torch.autograd.grad(loss(control_mm, step), control_mm)
        with torch.no_grad():
            gradient = apply_per_axis(gradient.add_(bending.gradient(control_mm), alpha=stiffness), smoothing)
            mean.lerp_(gradient, 1 - ADAM_BETA1)
            mean_square.lerp_(gradient.square(), 1 - ADAM_BETA2)
            scale = (mean_square / (1 - ADAM_BETA2 ** (step + 1))).sqrt_()
            scale += 0.3 * scale.mean()  # or knots that hardly touch lung would move as far as the rest
            control_mm.addcdiv_(
                mean, scale, value=-_step_size_mm(level, step) / (1 - ADAM_BETA1 ** (step + 1))
            )
    return control_mm.detach()


def _step_size_mm(level: PyramidLevel, step: int) -> float:
    warm_up, cool_down = (step + 1) / 4, 2 * (1 - step / level.steps)
    return LEARNING_RATE * sqrt(level.knot_spacing_mm * level.voxel_mm) * min(1, warm_up, cool_down)


class _BendingEnergy:
    """The thin-plate energy of the knots: a quadratic form, so its gradient needs no autograd."""

    def __init__(self, control_mm: Tensor, spacing_mm: float) -> None:
        identities = [torch.eye(knots).to(control_mm) for knots in control_mm.shape[1:]]
        slopes = [identity.diff(dim=0) / spacing_mm for identity in identities]
        curvatures = [slope.diff(dim=0) / spacing_mm for slope in slopes]
        self._first_order = [slope.T @ slope for slope in slopes]
        self._second_order = [curvature.T @ curvature for curvature in curvatures]

    def gradient(self, control_mm: Tensor) -> Tensor:
        along_z, along_y = (apply_along(control_mm, self._first_order[axis], axis) for axis in (0, 1))
        total = 2 * (
            apply_along(along_z, self._first_order[1], 1)
            + apply_along(along_z + along_y, self._first_order[2], 2)
        )
        for axis, matrix in enumerate(self._second_order):
            total += apply_along(control_mm, matrix, axis)
        return 2 * total
