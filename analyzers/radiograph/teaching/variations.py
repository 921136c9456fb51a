"""Random changes of framing and tone. Pictures are (n, 1, side, side); places run from −1 to 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from analyzers.radiograph.check import SIDE, local_mean

Range = tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """Where the new picture's centre lies in the old, and how far it reaches to each side."""

    x: Range = (-0.1, 0.1)
    y: Range = (-0.18, 0.12)
    half_width: Range = (0.72, 1.15)
    half_height: Range = (0.68, 1.15)
    tilt_rad: float = 0.17
    warp: float = 0.03


def reframed(pictures: Tensor, framing: Framing) -> Tensor:
    count, tilts = len(pictures), (-framing.tilt_rad, framing.tilt_rad)
    ranges = (framing.x, framing.y, framing.half_width, framing.half_height, tilts)
    x, y, width, height, tilt = (_uniform(count, each).flatten() for each in ranges)
    rows = [width * tilt.cos(), -height * tilt.sin(), x, width * tilt.sin(), height * tilt.cos(), y]
    grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [count, 1, SIDE, SIDE], align_corners=False)
    grid += framing.warp * _waves(count, 2, 5).permute(0, 2, 3, 1)
    extended = grid_sample(pictures, grid, padding_mode="border", align_corners=False)
    return extended.masked_fill((grid.abs().amax(3) > 1)[:, None] & chosen(count, 0.5), 0)


def veiled(pictures: Tensor, veils: Tensor) -> Tensor:
    """Lay other shadows over each picture, as arms, breasts and disease do."""
    count = len(pictures)
    return pictures.lerp(veils, _uniform(count, (0, 0.5))) + _uniform(count, (0, 0.12)) * _waves(count, 1, 6)


def retoned(pictures: Tensor) -> Tensor:
    count = len(pictures)
    pictures = pictures.clamp(1e-4, 1) ** _uniform(count, (-0.7, 0.9)).exp()
    pictures = pictures.lerp(local_mean(pictures, 8), _uniform(count, (0, 0.75)) * chosen(count, 0.5))
    pictures = pictures.lerp(local_mean(pictures, 1), _uniform(count, (-1.2, 1)))
    pictures = pictures / (pictures.amax((2, 3), keepdim=True) + 1e-3)
    pictures += _uniform(count, (0, 0.07)) * _waves(count, 1, 4)
    pictures += _uniform(count, (0, 0.015)) * torch.randn_like(pictures)
    return pictures.clamp(_uniform(count, (-0.2, 0.15)), _uniform(count, (0.8, 1.3)))


def marked(pictures: Tensor) -> Tensor:
    """Add the patches and borders that labels, implants and collimators make."""
    count, places = len(pictures), torch.linspace(-1, 1, SIDE)
    for reach, share, is_border in (((0.02, 0.2), 0.5, False), ((0.8, 1.1), 0.25, True)):
        off_centre = (-0.1, 0.1) if is_border else (-1, 1)
        across, down = (
            (axis - _uniform(count, off_centre)).abs() < _uniform(count, reach)
            for axis in (places, places[:, None])
        )
        covered = ((across & down) ^ is_border) & chosen(count, share)
        pictures = torch.where(covered, _uniform(count, (-1, 2)).clamp(0, 1), pictures)
    return pictures


def misposed(pictures: Tensor) -> Tensor:
    """Turn each picture, or make it a negative, or both."""
    poses = torch.randint(1, 8, (len(pictures),)).tolist()
    return torch.stack(
        [
            (1 - each if pose > 3 else each).rot90(pose, (1, 2))
            for each, pose in zip(pictures, poses, strict=True)
        ]
    )


def chosen(count: int, share: float) -> Tensor:
    return _uniform(count, (0, 1)) < share


def _uniform(count: int, limits: Range) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(*limits)


def _waves(count: int, channels: int, knots: int) -> Tensor:
    field: Tensor = interpolate(torch.randn(count, channels, knots, knots), SIDE, mode="bilinear")
    return field
