"""A fine net of lines drawn over the lungs of a radiograph: more positives than a small cohort has."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import interpolate


def with_reticulation(picture: Tensor, random: Generator) -> Tensor:
    """Draw on a (1, rows, columns) picture from −1 to 1, in patches that favour the lower lungs."""
    shape = picture.shape[1:]
    fineness, strength, extent = torch.rand(3, generator=random).tolist()
    mesh = torch.exp(-((_noise(round(40 + 50 * fineness), shape, random) / 0.7) ** 2))
    depth = torch.linspace(-1, 1, shape[0])[:, None]
    patches = (2 * (_noise(6, shape, random) + depth + 1.5 * extent)).sigmoid()
    return torch.clamp(picture + (0.05 + 0.1 * strength) * mesh * patches * _lungs(picture), -1, 1)


def _noise(cells: int, shape: torch.Size, random: Generator) -> Tensor:
    noise: Tensor = interpolate(torch.randn(1, 1, cells, cells, generator=random), shape, mode="bicubic")
    return noise[0]


def _lungs(picture: Tensor) -> Tensor:
    """Weigh from 0 to 1 what is dark, and lies between brighter walls: room air does not."""
    coarse = interpolate(picture[None], (32, 32), mode="area")
    walls = torch.minimum(coarse.cummax(3).values, coarse.flip(3).cummax(3).values.flip(3))
    lungs = (8 * (walls - coarse - 0.05)).clamp(0, 1) * (6 * (0.15 - coarse)).clamp(0, 1)
    weights: Tensor = interpolate(lungs, picture.shape[1:], mode="bilinear")
    return weights[0]
