"""A small network that checks whether an image is a frontal chest radiograph, whatever its tags say.

It recognises only an upright chest with white bones. Running it on the four rotations of an image and on
their negatives therefore also shows whether a chest is rotated or inverted. `tools.frontal_check` trains it.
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

from analyzers.geometry import Floats
from analyzers.networks.contrast import contrast_channels

WEIGHTS = Path(__file__).with_name("frontal_check.safetensors")
INPUT_SIDE_PX = 64
_LATERAL_THRESHOLD = 0.5
_FRONTAL_THRESHOLD = 0.9  # high, to decline doubtful images; it rejects under 1 % of the NIH test chests
_MARGIN_RANGE = 0.02  # a row or column whose values span less than this is a blank margin


class ImageContent(IntEnum):
    FRONTAL = 0
    MIRRORED = 1  # frontal, with the heart on the viewer's left
    LATERAL = 2
    OTHER = 3


@dataclass(frozen=True)
class ImageClassification:
    content: ImageContent
    quarter_turns: int = 0  # the anticlockwise 90° rotations that would make the chest upright
    is_negative: bool = False  # bones are black

    @property
    def is_frontal(self) -> bool:
        return self.content in (ImageContent.FRONTAL, ImageContent.MIRRORED)


class FrontalCheckNetwork(nn.Sequential):
    """Maps (n, 1, 64, 64) thumbnails to a logit for each `ImageContent`."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((2, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 2)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 64), nn.ReLU()]
        super().__init__(*layers, *head, nn.Linear(64, len(ImageContent)))

    def forward(self, input: Tensor) -> Tensor:
        values = contrast_channels(input).contiguous(memory_format=torch.channels_last)
        for layer in self:
            values = layer(values)
        return values


def classify_image(picture: Floats) -> ImageClassification:
    """Classify a picture whose values run from 0 (black) to 1 (white)."""
    poses = [(turns, is_negative) for is_negative in (False, True) for turns in range(4)]
    small = thumbnail(picture, INPUT_SIDE_PX)
    batch = torch.stack([(1 - small if is_negative else small).rot90(turns) for turns, is_negative in poses])
    with torch.inference_mode():
        probabilities = _load_network()(batch[:, None]).softmax(1)
    mirrored = probabilities[:, ImageContent.MIRRORED]
    frontal = probabilities[:, ImageContent.FRONTAL] + mirrored
    best = int(frontal.argmax())
    if frontal[best] > _FRONTAL_THRESHOLD:
        is_mirrored = mirrored[best] > _FRONTAL_THRESHOLD * frontal[best]
        content = ImageContent.MIRRORED if is_mirrored else ImageContent.FRONTAL
        return ImageClassification(content, *poses[best])
    is_lateral = probabilities[0, ImageContent.LATERAL] > _LATERAL_THRESHOLD
    return ImageClassification(ImageContent.LATERAL if is_lateral else ImageContent.OTHER)


def thumbnail(picture: Floats, side_px: int) -> Tensor:
    """Crop blank margins, and resize the rest to a square."""
    small = _resize(picture, 256)
    rows, columns = (np.flatnonzero(np.ptp(small, axis=axis) > _MARGIN_RANGE) for axis in (1, 0))
    if rows.size and columns.size:
        small = small[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return torch.from_numpy(_resize(small, side_px))


def _resize(picture: Floats, side: int) -> Floats:
    return np.array(Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2))


@cache
def _load_network() -> FrontalCheckNetwork:
    network = FrontalCheckNetwork()
    network.load_state_dict(load_file(WEIGHTS))
    return network.eval()
