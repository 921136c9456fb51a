"""Trains the two networks of `analyzers.lungs.lobe_networks`, and writes their weights into that package."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from safetensors.torch import load_file
from torch import Tensor

from analyzers.lungs.lobe_networks import FISSURE_WEIGHTS, SHAPE_WEIGHTS, FissureNetwork, ShapeNetwork
from analyzers.networks.unet import UNet
from tools.lobes.fissure_examples import FissureExamples
from tools.lobes.maps import CREDIT, TUNING_MAPS, split_maps
from tools.lobes.shape_examples import ShapeExamples
from tools.unet_training import Batch, train_unet

BATCH_SIZE = 4

app = typer.Typer()


@app.command()
def fissures(data: Path, steps: int = 9000, start: Path | None = None, out: Path = FISSURE_WEIGHTS) -> None:
    """Train the fissure network from DATA/ct/lobes. --start trains weights further, on other maps."""
    torch.manual_seed(0)
    network = FissureNetwork()
    assert network.head.bias is not None
    torch.nn.init.constant_(network.head.bias, -3)  # few voxels are on a fissure
    if start:
        network.load_state_dict(load_file(start))
    maps = split_maps(data)[0][bool(start) : -TUNING_MAPS : 2]  # half of them fit in memory
    train(network, FissureExamples(maps, np.random.default_rng(0)).draw, steps, out)


@app.command()
def shape(data: Path, steps: int = 2750, out: Path = SHAPE_WEIGHTS) -> None:
    """Train the shape network from DATA/ct/lobes."""
    torch.manual_seed(0)
    maps = split_maps(data)[0][:-TUNING_MAPS]
    train(ShapeNetwork(), ShapeExamples(maps, np.random.default_rng(0)).draw, steps, out)


def train(network: UNet, draw: Callable[[], tuple[Tensor, Tensor, Tensor]], steps: int, out: Path) -> None:
    def draw_batch() -> Batch:
        return map(torch.stack, zip(*(draw() for _ in range(BATCH_SIZE)), strict=True))

    train_unet(network, draw_batch, steps, out, CREDIT)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # the tails of Gaussians are slow otherwise
    app()
