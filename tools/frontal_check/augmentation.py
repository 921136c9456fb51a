"""Random changes of framing and contrast. Pictures are (n, 1, side, side), with coordinates from −1 to 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from analyzers.networks.contrast import box_blur
from analyzers.radiograph.frontal_check import INPUT_SIDE_PX

Range = tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """The ranges of a random crop's centre, size, tilt and warp."""

    x: Range = (-0.1, 0.1)
    y: Range = (-0.18, 0.12)
    half_width: Range = (0.72, 1.15)
    half_height: Range = (0.68, 1.15)
    tilt_rad: float = 0.17
    warp: float = 0.03


def random_crop(pictures: Tensor, framing: Framing) -> Tensor:
    count, tilts = len(pictures), (-framing.tilt_rad, framing.tilt_rad)
    ranges = (framing.x, framing.y, framing.half_width, framing.half_height, tilts)
    x, y, width, height, tilt = (uniform(count, each).flatten() for each in ranges)
    rows = [width * tilt.cos(), -height * tilt.sin(), x, width * tilt.sin(), height * tilt.cos(), y]
    grid = affine_grid(
        torch.stack(rows, 1).view(-1, 2, 3), [count, 1, INPUT_SIDE_PX, INPUT_SIDE_PX], align_corners=False
    )
    grid += framing.warp * smooth_noise(count, 2, 5).permute(0, 2, 3, 1)
    extended = grid_sample(pictures, grid, padding_mode="border", align_corners=False)
    return extended.masked_fill((grid.abs().amax(3) > 1)[:, None] & random_mask(count, 0.5), 0)


def overlay(pictures: Tensor, others: Tensor) -> Tensor:
    """Blend another picture and smooth noise into each, to imitate arms, breasts and disease."""
    count = len(pictures)
    return pictures.lerp(others, uniform(count, (0, 0.5))) + uniform(count, (0, 0.12)) * smooth_noise(
        count, 1, 6
    )


def random_contrast(pictures: Tensor) -> Tensor:
    count = len(pictures)
    pictures = pictures.clamp(1e-4, 1) ** uniform(count, (-0.7, 0.9)).exp()
    pictures = pictures.lerp(box_blur(pictures, 8), uniform(count, (0, 0.75)) * random_mask(count, 0.5))
    pictures = pictures.lerp(box_blur(pictures, 1), uniform(count, (-1.2, 1)))
    pictures = pictures / (pictures.amax((2, 3), keepdim=True) + 1e-3)
    pictures += uniform(count, (0, 0.07)) * smooth_noise(count, 1, 4)
    pictures += uniform(count, (0, 0.015)) * torch.randn_like(pictures)
    return pictures.clamp(uniform(count, (-0.2, 0.15)), uniform(count, (0.8, 1.3)))


def add_markers(pictures: Tensor) -> Tensor:
    """Add patches and borders, to imitate labels, implants and collimators."""
    count, coordinates = len(pictures), torch.linspace(-1, 1, INPUT_SIDE_PX)
    for half_size, probability, is_border in (((0.02, 0.2), 0.5, False), ((0.8, 1.1), 0.25, True)):
        off_centre = (-0.1, 0.1) if is_border else (-1, 1)
        across, down = (
            (axis - uniform(count, off_centre)).abs() < uniform(count, half_size)
            for axis in (coordinates, coordinates[:, None])
        )
        covered = ((across & down) ^ is_border) & random_mask(count, probability)
        pictures = torch.where(covered, uniform(count, (-1, 2)).clamp(0, 1), pictures)
    return pictures


def rotate_or_invert(pictures: Tensor) -> Tensor:
    """Rotate each picture by a multiple of 90°, or invert it, or both."""
    poses = torch.randint(1, 8, (len(pictures),)).tolist()
    return torch.stack(
        [
            (1 - each if pose > 3 else each).rot90(pose, (1, 2))
            for each, pose in zip(pictures, poses, strict=True)
        ]
    )


def random_mask(count: int, probability: float) -> Tensor:
    return uniform(count, (0, 1)) < probability


def uniform(count: int, limits: Range) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(*limits)


def smooth_noise(count: int, channels: int, knots: int) -> Tensor:
    field: Tensor = interpolate(torch.randn(count, channels, knots, knots), INPUT_SIDE_PX, mode="bilinear")
    return field
