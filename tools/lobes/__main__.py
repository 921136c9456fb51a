"""Trains the two networks of `analyzers.lungs.lobe_networks`, and writes their weights into that package."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from analyzers.lungs.lobe_networks import FISSURE_WEIGHTS, SHAPE_WEIGHTS, FissureNetwork, ShapeNetwork
from analyzers.networks.unet import UNet
from tools.lobes.fissure_examples import FissureExamples
from tools.lobes.maps import CREDIT, TUNING_MAPS, split_maps
from tools.lobes.shape_examples import ShapeExamples

BATCH_SIZE = 4
LEARNING_RATE = 3e-3
REPORT_STEPS = 250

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
    # Muon learns in fewer steps than Adam, but takes only matrices, so it gets flat views of the kernels.
    kernels = {each: each.detach().flatten(1) for each in network.parameters() if each.shape[2:] == (3, 3, 3)}
    optimizers: tuple[torch.optim.Optimizer, ...] = (
        torch.optim.Muon(kernels.values(), LEARNING_RATE, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([each for each in network.parameters() if each not in kernels], LEARNING_RATE),
    )
    losses = []
    for step in range(1, steps + 1):
        inputs, targets, weights = map(torch.stack, zip(*(draw() for _ in range(BATCH_SIZE)), strict=True))
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(inputs)
        loss = (
            binary_cross_entropy_with_logits(logits.float(), targets, weights, reduction="sum")
            / weights.sum()
        )
        network.zero_grad()
        loss.backward()
        for kernel, matrix in kernels.items():
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 50, 1, 1.5 * (1 - step / steps))
            optimizer.step()
        losses.append(loss.item())
        if step % REPORT_STEPS == 0 or step == steps:
            typer.echo(f"Step {step} of {steps}: loss {np.mean(losses[-REPORT_STEPS:]):.4f}")
            network.save(out, CREDIT)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # the tails of Gaussians are slow otherwise
    app()
