"""What the pixels show, whatever the tags say and whichever model will score them.

A small network knows an upright frontal chest with white bones. Shown a picture each way up and in
negative, it also tells how a chest is turned.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from analyzers.geometry import Floats

WEIGHTS = Path(__file__).with_name("frontal_check.safetensors")
SIDE = 64
_LIKELY = 0.5
_SURE = 0.9  # in doubt, decline; this costs under 1 % of the NIH chests set aside
_FLAT = 0.02  # a line of pixels that varies by less is a margin


class ImageContent(IntEnum):
    FRONTAL = 0
    MIRRORED = 1  # frontal, with the heart on the viewer's left
    LATERAL = 2
    OTHER = 3


@dataclass(frozen=True)
class ImageClassification:
    subject: ImageContent
    quarter_turns: int = 0  # anticlockwise, that would set it upright
    is_negative: bool = False

    @property
    def is_frontal(self) -> bool:
        return self.subject in (ImageContent.FRONTAL, ImageContent.MIRRORED)


class FrontalCheckNetwork(nn.Sequential):
    """Thumbnails (n, 1, SIDE, SIDE) to a logit for each `ImageContent`."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for given, made, stride in ((2, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 2)):
            layers += [nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made), nn.ReLU()]
        head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 64), nn.ReLU()]
        super().__init__(*layers, *head, nn.Linear(64, len(ImageContent)))

    def forward(self, input: Tensor) -> Tensor:
        values = _contrasts(input).contiguous(memory_format=torch.channels_last)
        for layer in self:
            values = layer(values)
        return values


def classify_image(picture: Floats) -> ImageClassification:
    """Judge a picture that runs from 0 for black to 1 for white."""
    poses = [(turns, is_negative) for is_negative in (False, True) for turns in range(4)]
    small = thumbnail(picture, SIDE)
    posed = torch.stack([(1 - small if is_negative else small).rot90(turns) for turns, is_negative in poses])
    with torch.inference_mode():
        chances = _network()(posed[:, None]).softmax(1)
    frontal = chances[:, ImageContent.FRONTAL] + chances[:, ImageContent.MIRRORED]
    best = int(frontal.argmax())
    if frontal[best] > _SURE:
        is_mirrored = chances[best, ImageContent.MIRRORED] > _SURE * frontal[best]
        return ImageClassification(
            ImageContent.MIRRORED if is_mirrored else ImageContent.FRONTAL, *poses[best]
        )
    return ImageClassification(
        ImageContent.LATERAL if chances[0, ImageContent.LATERAL] > _LIKELY else ImageContent.OTHER
    )


def thumbnail(picture: Floats, side: int) -> Tensor:
    """Cut off blank margins, and squeeze the rest into a square."""
    small = _resized(picture, 256)
    rows, columns = (np.flatnonzero(np.ptp(small, axis=axis) > _FLAT) for axis in (1, 0))
    if rows.size and columns.size:
        small = small[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return torch.from_numpy(_resized(small, side))


def local_mean(pictures: Tensor, reach: int) -> Tensor:
    for size, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
        pictures = avg_pool2d(pictures, size, 1, padding, count_include_pad=False)
    return pictures


def _resized(picture: Floats, side: int) -> Floats:
    return np.array(Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2))


def _contrasts(pictures: Tensor) -> Tensor:
    """Overall and local contrast, each to one scale: vendors process the two very differently."""
    overall = (pictures - pictures.mean((2, 3), keepdim=True)) / (pictures.std((2, 3), keepdim=True) + 1e-3)
    local = overall - local_mean(overall, 3)
    return torch.cat([overall, (local / (2 * local.abs().mean((2, 3), keepdim=True) + 1e-3)).tanh()], 1)


@cache
def _network() -> FrontalCheckNetwork:
    network = FrontalCheckNetwork()
    network.load_state_dict(load_file(WEIGHTS))
    return network.eval()
