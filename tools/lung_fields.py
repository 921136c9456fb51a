"""Trains the network of `analyzers.networks.lung_fields`, and writes its weights into that package.

An example is a (2, side, side) tensor: a picture and its mask.
"""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from analyzers.geometry import Floats
from analyzers.networks.contrast import box_blur, contrast_channels
from analyzers.networks.lung_fields import WEIGHTS, WIDTHS, LungFieldNetwork, resize
from analyzers.networks.unet import UNet
from tools.frontal_check.augmentation import (
    Framing,
    add_markers,
    random_contrast,
    random_crop,
    random_mask,
    smooth_noise,
    uniform,
)
from tools.frontal_check.synthetic_images import draw_limbs, draw_text, draw_trunk
from tools.frontal_check.training_data import read_chests, read_grey
from tools.unet_training import Batch, train_unet

CREDIT = (
    "Trained on radiographs from Hannover Medical School (CC BY 3.0) and Kermany et al. 2018 (CC BY 4.0), "
    "with masks by V7 Labs (CC BY 4.0), and on ChestX-ray14 (NIH Clinical Center, Wang et al. 2017)."
)
EXAMPLE_SIDE_PX = 96
WHOLE = Framing((-0.15, 0.15), (-0.15, 0.2), (0.75, 1.3), (0.7, 1.4), tilt_rad=0.2, warp=0.05)
PART = Framing((-0.65, 0.65), (-0.6, 0.7), (0.35, 0.7), (0.4, 1.1), tilt_rad=0.2)

Source = tuple[Tensor, Framing, int]  # examples, how they are cropped, and how many go into each batch


def main(data: Path, steps: int = 1800, start: Path | None = None, out: Path = WEIGHTS) -> None:
    """Train from DATA/cxr/fields. --start trains weights further, with NIH adults that they label first."""
    torch.manual_seed(0)
    network, random = UNet(2, 1, WIDTHS, is_2d=True), np.random.default_rng(0)
    adults, children = (stack_examples(read_masked(data, group)) for group in ("adults", "children"))
    drawings = [draw(random) for draw in 30 * [draw_limbs, draw_trunk, draw_text]]
    no_chests = stack_examples((each, np.zeros_like(each)) for each in drawings)
    sources = [
        (adults, WHOLE, 5),
        (children, WHOLE, 8),
        (torch.cat([adults, children]), PART, 2),
        (no_chests, WHOLE, 1),
    ]
    if start:
        chests = read_chests(data, set_aside=False)
        sources.append(
            (model_labelled(chests, LungFieldNetwork().load(start, torch.device("cpu"))), WHOLE, 8)
        )
        network.load(start, torch.device("cpu")).train().requires_grad_()
    train_unet(network, lambda: draw_batch(sources), steps, out, CREDIT)


def read_masked(data: Path, group: str) -> list[tuple[Floats, Floats]]:
    """Return the pictures and masks of "children", of "adults", or of the "test" adults who are set aside."""

    def group_of(row: dict[str, str]) -> str:
        if "(adult)" not in row["source"]:
            return "children"
        return "test" if int(row["patient"], 16) % 2 else "adults"

    folder = data / "cxr/fields"
    with (folder / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if group_of(row) == group]
    return [(read_grey(folder / row["path"]), read_grey(folder / row["mask"])) for row in rows]


def stack_examples(pairs: Iterable[tuple[Floats, Floats]]) -> Tensor:
    return torch.cat([resize(torch.from_numpy(np.array([pair])), EXAMPLE_SIDE_PX) for pair in pairs])


def model_labelled(chests: list[Floats], network: LungFieldNetwork) -> Tensor:
    """Return examples with the network's masks, without the fifth of which it is least sure."""
    pictures = torch.cat([resize(torch.from_numpy(each)[None, None], EXAMPLE_SIDE_PX) for each in chests])
    masks = resize(torch.cat([network(each) for each in pictures.split(32)]), EXAMPLE_SIDE_PX)
    masks = (2 * masks).sigmoid()  # sharpened, so that the network does not learn its own doubt
    doubt = (masks * (1 - masks)).sum((1, 2, 3)) / masks.sum((1, 2, 3))
    return torch.cat([pictures, masks], 1)[doubt < doubt.quantile(0.8)]


def draw_batch(sources: Iterable[Source]) -> Batch:
    examples = torch.cat(
        [random_crop(each[torch.randint(len(each), (count,))], framing) for each, framing, count in sources]
    )
    examples = torch.where(random_mask(len(examples), 0.25), examples.flip(3), examples)
    pictures, masks = examples.split(1, dim=1)
    pictures = add_markers(random_contrast(add_opacities(pictures, masks)))
    return contrast_channels(pictures), masks, torch.ones_like(masks)


def add_opacities(pictures: Tensor, masks: Tensor) -> Tensor:
    """Make parts of the lungs nearly as white as the mediastinum, so that dense lung stays in the fields."""
    count = len(pictures)
    patches = (
        smooth_noise(count, 1, 4) + 0.4 * smooth_noise(count, 1, 16) + uniform(count, (-0.7, 1))
    ).clamp(0, 1)
    strength = patches * box_blur(masks, 1) * uniform(count, (0.3, 1)) * random_mask(count, 0.5)
    white = pictures.flatten(1).quantile(0.85, dim=1).view(-1, 1, 1, 1)
    return pictures.lerp(white + 0.4 * (pictures - box_blur(pictures, 2)), strength)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    typer.run(main)
