"""A small network that finds the two lung fields of a frontal radiograph. `tools.lung_fields` trains it."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from analyzers.networks.contrast import contrast_channels
from analyzers.networks.unet import UNet

WEIGHTS = Path(__file__).with_name("lung_fields.safetensors")
WIDTHS = (16, 32, 48, 64, 64)
_THUMBNAIL_SIDE_PX, _MAP_SIDE_PX = 64, 128
_MARGIN_RANGE = 0.02  # a row or column that spans less than this part of the picture's range is blank
_MARGIN_LOGIT = -10.0


class LungFieldNetwork(UNet):
    """Maps upright (n, 1, rows, columns) pictures, on any scale of brightness, to (n, 1, 128, 128) logits.

    Each map covers its whole picture. A field includes dense lung, and the lung behind the heart.
    """

    def __init__(self) -> None:
        super().__init__(2, 1, WIDTHS, is_2d=True)

    def forward(self, values: Tensor) -> Tensor:
        pictures = resize(values.float(), _MAP_SIDE_PX)
        boxes = [(slice(n, n + 1), slice(None), *_inside_margins(each[0])) for n, each in enumerate(pictures)]
        thumbnails = torch.cat([resize(pictures[box], _THUMBNAIL_SIDE_PX) for box in boxes])
        logits = torch.full_like(pictures, _MARGIN_LOGIT)
        for box, each in zip(boxes, super().forward(contrast_channels(thumbnails)).split(1), strict=True):
            logits[box] = interpolate(each, logits[box].shape[2:], mode="bilinear")
        return logits


def resize(pictures: Tensor, side_px: int) -> Tensor:
    resized: Tensor = interpolate(pictures, (side_px, side_px), mode="bilinear", antialias=True)
    return resized


def _inside_margins(picture: Tensor) -> list[slice]:
    """Return the rows and columns inside any blank margins, which a collimator or a viewer may leave."""
    least = _MARGIN_RANGE * (picture.max() - picture.min())
    lines = ((picture.amax(axis) - picture.amin(axis) > least).nonzero() for axis in (1, 0))
    return [slice(int(each[0]), int(each[-1]) + 1) if len(each) else slice(None) for each in lines]
