"""The gradient of the registration's loss at one level of the pyramid. All lengths are in its voxels.

The loss has two terms. One is the tissue volume difference (SSTVD): lung keeps its mass, so the inspiration
and the local volume ratio predict the expiration's density. The other is the difference in vessel contrast.

Each difference is divided by its squared sensitivity to the deformation, plus its own square. That bounds
the loss's curvature and every voxel's pull, so one step size suits any scan, and a streak cannot dominate.
The gradient is written out, which takes far fewer operations than autograd.
"""

from collections.abc import Sequence
from itertools import product
from math import ceil, prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from analyzers.masks import box_around
from analyzers.registration.images import Interpolator, TissueImage
from analyzers.registration.modes import AxisModes
from analyzers.resampling import apply_per_axis, interpolation_matrix

# Each of these has a value for tissue, and one for vessel contrast. Together they make the divisor.
MIN_SLOPE = (0.08, 0.5)  # an image that changes less than this per voxel says little about the position
SLOPE_WEIGHT = (1.0, 0.2)
DIFFERENCE_WEIGHT = (2.0, 0.5)
RATIO_WEIGHT = 0.015  # for tissue alone: the weight of its sensitivity to the volume ratio
RIGID_TISSUE = 0.65  # a voxel with this much tissue is all vessel; one with less is partly so
MIN_VOLUME_RATIO = 0.25  # stronger compression is penalised, which prevents folding
FOLDING_WEIGHT = 15.0
BLOOD_SHIFT_VOXELS = 7.0  # the scale of the smooth density offset that a change in blood volume causes


class Lattices:
    """Splits the voxels that count into stride³ interleaved lattices, of which each step uses one.

    Their voxels are indexed in advance, so that no step waits for the host.
    """

    def __init__(self, counted: Tensor, stride: int) -> None:
        self._box, self.stride = box_around(counted), stride
        # One more cell on each side gives every counted voxel its six neighbours.
        self.shape = [ceil((span.stop - span.start) / stride) + 2 for span in self._box]
        self.planes = [
            torch.arange(cells * stride, device=counted.device) + (span.start - stride)
            for cells, span in zip(self.shape, self._box, strict=True)
        ]
        by_lattice = self._by_lattice(counted)
        self._counts = by_lattice.sum(1).tolist()
        self._indices = by_lattice.flatten().nonzero()[:, 0]
        self.points = (self._indices % prod(self.shape)).split(self._counts)  # flat indices in each lattice
        self.shifts = list(product(range(stride), repeat=3))
        self.order = torch.randperm(stride**3, generator=torch.Generator().manual_seed(0)).tolist()

    def values_of(self, image: Tensor) -> Tensor:
        return self._by_lattice(image).flatten().index_select(0, self._indices)

    def split(self, values: Tensor) -> Sequence[Tensor]:
        return torch.split(values, self._counts, -1)

    def _by_lattice(self, image: Tensor) -> Tensor:
        inside, stride, (depth, height, width) = image[self._box], self.stride, self.shape
        ends = [(cells - 1) * stride - size for cells, size in zip(self.shape, inside.shape, strict=True)]
        padded = pad(inside, [margin for end in reversed(ends) for margin in (stride, end)])
        cells = padded.view(depth, stride, height, stride, width, stride)
        return cells.permute(1, 3, 5, 0, 2, 4).reshape(stride**3, -1)


class Similarity:
    def __init__(
        self,
        inspiration: TissueImage,
        contrast: Tensor,
        expiration: Tensor,
        lattices: Lattices,
        modes: Sequence[AxisModes],
        vessel_weight: float,
    ) -> None:
        """`contrast` is the inspiration's. `expiration` is (2, z, y, x): tissue, and vessel contrast."""
        self._lattices, device = lattices, contrast.device
        tissue, lung, contrast = map(lattices.values_of, (inspiration.tissue, inspiration.lung, contrast))
        # The chest wall and the vessels do not get denser on expiration.
        vessel = (tissue / RIGID_TISSUE).clamp_(0, 1).mul_(tissue)
        rigid = torch.maximum(vessel, 1 - lung).minimum(tissue)
        self._inspiration = lattices.split(torch.stack([rigid, tissue - rigid, contrast]))
        self._expiration = Interpolator(expiration)
        self._bases = [axis.at(planes) for axis, planes in zip(modes, lattices.planes, strict=True)]
        self._cell_share = prod(lattices.stride / axis.extent for axis in modes)
        _, height, width = lattices.shape
        steps = torch.tensor([[height * width], [width], [1]])
        self._stencil = torch.cat([0 * steps[:1], steps, -steps]).to(device)
        weights = torch.tensor([MIN_SLOPE, SLOPE_WEIGHT, DIFFERENCE_WEIGHT, (1, vessel_weight)]).to(device)
        min_slope, self._slope_weight, self._difference_weight, self._weight = weights[..., None]
        self._min_divisor = min_slope.square()
        self._regional_mean = _RegionalMean(lattices.shape, BLOOD_SHIFT_VOXELS / lattices.stride, device)

    def gradient(self, amplitudes: Tensor, step: int) -> Tensor:
        """Estimate the gradient for the (3, z, y, x) amplitudes of the modes, from this step's lattice."""
        lattices, stride = self._lattices, self._lattices.stride
        index = lattices.order[step % stride**3]
        bases = [each[shift::stride] for each, shift in zip(self._bases, lattices.shifts[index], strict=True)]
        stencil = (lattices.points[index] + self._stencil).expand(3, -1, -1)
        positions = apply_per_axis(amplitudes, bases).view(3, 1, -1).expand(-1, 7, -1)
        centre, after, before = positions.gather(2, stencil).split([1, 3, 3], 1)

        by_position, by_slope = self._derivatives(index, centre[:, 0], (after - before).div_(2 * stride))

        by_after = by_slope.div_(2 * stride)
        total = by_after.new_zeros(3, prod(lattices.shape))
        by_stencil = (by_position, *by_after.unbind(1), *by_after.neg().unbind(1))
        # One neighbour at a time adds to no element twice, which a GPU would do in no fixed order.
        for points, values in zip(stencil.unbind(1), by_stencil, strict=True):
            total.scatter_add_(1, points, values)
        gradient = apply_per_axis(total.view(3, *lattices.shape), [each.T for each in bases])
        return gradient.mul_(self._cell_share)

    def _derivatives(self, index: int, positions: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's derivatives by a lattice's (3, n) positions, and by their (3, 3, n) slopes."""
        rigid, compressible, contrast = self._inspiration[index]
        # The volume ratio is the determinant of the slopes, and the cofactors are its derivatives.
        tiled = slopes.repeat(2, 2, 1)
        cofactors = (tiled[1:4, 1:4] * tiled[2:5, 2:5]).addcmul_(tiled[1:4, 2:5], tiled[2:5, 1:4], value=-1)
        ratio, ratio_sensitivity = (slopes[0] * cofactors[0]).sum(0), cofactors.square().sum((0, 1))
        safe_ratio = ratio.clamp(min=0.15)
        compressed = compressible / safe_ratio
        predicted = rigid + compressed
        by_ratio = compressed.div_(safe_ratio).mul_(predicted < 1)

        difference, by_position = self._expiration.with_gradient(positions)
        difference[0].sub_(predicted.clamp_(max=1))
        difference[0].sub_(self._regional_mean(difference[0].clamp(-0.1, 0.1), self._lattices.points[index]))
        difference[1].sub_(contrast)

        divisor = torch.addcmul(self._min_divisor, by_position.square().sum(0), self._slope_weight)
        divisor.addcmul_(difference.square(), self._difference_weight)
        divisor[0].addcmul_(by_ratio.square(), ratio_sensitivity, value=RATIO_WEIGHT)
        pull = difference.mul_(self._weight).div_(divisor)
        folding = (MIN_VOLUME_RATIO - ratio).relu_().div_(ratio_sensitivity.add_(0.1))
        by_ratio.mul_(pull[0]).sub_(folding, alpha=FOLDING_WEIGHT)
        return by_position.mul_(pull).sum(1), cofactors.mul_(by_ratio)


class _RegionalMean:
    """Blood leaves and enters the lung with each breath, which adds a smooth offset to its density."""

    def __init__(self, shape: Sequence[int], sigma: float, device: torch.device) -> None:
        self._shape, self._down, self._up = shape, [], []
        for count in shape:
            coarse = torch.arange(ceil(count / sigma) + 1, device=device)
            self._down.append(interpolation_matrix(coarse * sigma, count, 0.8 * sigma))
            self._up.append(interpolation_matrix(torch.arange(count, device=device) / sigma, len(coarse)))

    def __call__(self, values: Tensor, points: Tensor) -> Tensor:
        sums = values.new_zeros(2, prod(self._shape))
        sums.scatter_(1, points.expand(2, -1), pad(values[None], (0, 0, 0, 1), value=1))
        total, count = apply_per_axis(sums.view(2, *self._shape), self._down)
        return apply_per_axis(total.div_(count.add_(1e-6)), self._up).flatten().index_select(0, points)
