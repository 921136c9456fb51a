"""Contrast normalisation for the small networks that read (n, 1, side, side) thumbnails of radiographs."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d


def contrast_channels(pictures: Tensor) -> Tensor:
    """Normalise overall and local contrast separately, because vendors process the two very differently."""
    overall = (pictures - pictures.mean((2, 3), keepdim=True)) / (pictures.std((2, 3), keepdim=True) + 1e-3)
    local = overall - box_blur(overall, 3)
    return torch.cat([overall, (local / (2 * local.abs().mean((2, 3), keepdim=True) + 1e-3)).tanh()], 1)


def box_blur(pictures: Tensor, radius_px: int) -> Tensor:
    width = 2 * radius_px + 1
    for size, padding in (((width, 1), (radius_px, 0)), ((1, width), (0, radius_px))):
        pictures = avg_pool2d(pictures, size, 1, padding, count_include_pad=False)
    return pictures
