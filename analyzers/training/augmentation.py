"""Random changes to a training batch that leave its labels true."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from analyzers.training.recipe import Augmentation


def augmented(batch: Tensor, limits: Augmentation, random: Generator) -> Tensor:
    """Change each input of a (batch, channels, *shape) tensor in its own way."""
    if limits.rotation_deg or limits.zoom or limits.shift or limits.flip:
        transforms = _transforms(len(batch), batch.ndim - 2, limits, random).to(batch.device)
        grid = affine_grid(transforms, list(batch.shape), align_corners=False)
        batch = grid_sample(batch, grid, padding_mode="border", align_corners=False)
    if limits.sharpness:
        detail = batch - avg_pool2d(batch, 3, stride=1, padding=1, count_include_pad=False)
        batch = batch + detail * _for_each(batch, limits.sharpness, random)
    return batch * (1 + _for_each(batch, limits.contrast, random))


def _transforms(count: int, axes: int, limits: Augmentation, random: Generator) -> Tensor:
    """Return affine matrices whose first two axes are x and y, as torch's grids have them."""
    angle = _within(limits.rotation_deg, random, count).deg2rad()
    linear = torch.eye(axes).repeat(count, 1, 1)
    linear[:, :2, :2] = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    linear *= 1 + _within(limits.zoom, random, count, 1, 1)
    if limits.flip:
        linear[_within(1, random, count) < 0, :, 0] *= -1
    return torch.cat([linear, _within(2 * limits.shift, random, count, axes, 1)], 2)


def _for_each(batch: Tensor, limit: float, random: Generator) -> Tensor:
    return _within(limit, random, len(batch), *[1] * (batch.ndim - 1)).to(batch.device)


def _within(limit: float, random: Generator, *shape: int) -> Tensor:
    return (2 * torch.rand(shape, generator=random) - 1) * limit
