"""The training loop that the segmenters share."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from analyzers.networks.unet import UNet

Batch = Iterable[Tensor]  # inputs, targets, and each target's weight in the loss

LEARNING_RATE = 3e-3
REPORT_STEPS = 250


def train_unet(network: UNet, draw_batch: Callable[[], Batch], steps: int, out: Path, credit: str) -> None:
    # Muon learns in fewer steps than Adam, but takes only matrices, so it gets flat views of the kernels.
    kernels = {each: each.detach().flatten(1) for each in network.parameters() if each.shape[2:3] == (3,)}
    optimizers: tuple[torch.optim.Optimizer, ...] = (
        torch.optim.Muon(kernels.values(), LEARNING_RATE, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([each for each in network.parameters() if each not in kernels], LEARNING_RATE),
    )
    losses = []
    for step in range(1, steps + 1):
        inputs, targets, weights = draw_batch()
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
            network.save(out, credit)
