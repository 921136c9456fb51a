"""Fitting one network to one set of cases, stage by stage, from its last checkpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor, nn

from analyzers.networks.classifier import Classifier
from analyzers.training.batches import Batches
from analyzers.training.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from analyzers.training.descent import learning_rate, loss_of, optimizer_for
from analyzers.training.recipe import Stage, TrainingError

CHECKPOINT_SECONDS = 60.0
SETTLING_BATCHES = 20


def fit(network: Classifier, batches: Batches, path: Path, on_step: Callable[[int, int], None]) -> None:
    """Train the network in place, keeping its state at `path`, and report (steps taken, steps in all)."""
    stages = batches.recipe.stages
    bounds = [0, *accumulate(stage.steps_for(batches.per_epoch) for stage in stages)]
    saved = read_checkpoint(path) if path.exists() else Checkpoint(network.state_dict())
    network.load_state_dict(saved.network)
    for stage, first, end in zip(stages, bounds, bounds[1:], strict=False):
        if len(saved.losses) >= end:
            continue
        for taken in _steps(network, batches, stage, range(first, end), saved, path):
            on_step(taken, bounds[-1])
        if end == bounds[-1]:
            settle_norms(network, batches)
        saved = Checkpoint(network.state_dict(), saved.losses)
        write_checkpoint(path, saved)


def _steps(
    network: Classifier, batches: Batches, stage: Stage, span: range, saved: Checkpoint, path: Path
) -> Iterator[int]:
    train_only(network, stage.trains)
    optimizer, losses, saved_at = optimizer_for(network, batches.recipe), saved.losses, time.monotonic()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.optimizer})
    for step in range(len(losses), span.stop):
        if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            write_checkpoint(path, Checkpoint(network.state_dict(), losses, optimizer.state_dict()["state"]))
            saved_at = time.monotonic()
        optimizer.param_groups[0]["lr"] = learning_rate(stage, losses[span.start :], batches.per_epoch)
        losses.append(_step(network, optimizer, batches, step))
        yield step + 1


def _step(network: Classifier, optimizer: torch.optim.Optimizer, batches: Batches, step: int) -> float:
    inputs, labels = batches.training(step)
    loss = loss_of(network.head(_features(network, inputs, batches)), labels, batches.recipe)
    if not isfinite(loss.item()):
        raise TrainingError(f"The loss is not a number at step {step + 1}. Lower the learning rate.")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def _features(network: Classifier, inputs: Tensor, batches: Batches) -> Tensor:
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=batches.recipe.bfloat16):
        features: Tensor = network.features(inputs)
    return features.float()


def train_only(network: Classifier, first_layer: str) -> None:
    """Freeze what lies before a layer, its batch statistics included."""
    network.eval().requires_grad_(False)
    layers_from(network, first_layer).train().requires_grad_(True)


def layers_from(network: Classifier, first: str) -> nn.Module:
    layers = {"all": network, **dict(network.features.named_children()), "head": network.head}
    if first not in layers:
        raise TrainingError(f"The recipe names a layer {first!r}, which is not one of {', '.join(layers)}.")
    return nn.ModuleList(list(layers.values())[list(layers).index(first) :])


@torch.no_grad()
def settle_norms(network: Classifier, batches: Batches) -> None:
    """Measure the last stage's batch statistics afresh: running ones lag the weights, and do not average."""
    last = batches.recipe.stages[-1]
    train_only(network, last.trains)
    norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d | nn.BatchNorm3d)]
    for step in range(min(SETTLING_BATCHES, batches.per_epoch)):
        for norm in norms:
            norm.momentum = 1 / (step + 1)  # which makes a plain mean
        _features(network, batches.plain(step), batches)


def mean_state(paths: Sequence[Path]) -> dict[str, Tensor]:
    """Average fits that began from the same weights."""
    states = [read_checkpoint(path).network for path in paths]
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if first.is_floating_point() else first
        for name, first in states[0].items()
    }
