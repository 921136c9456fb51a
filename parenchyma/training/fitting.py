"""A fit's state on disk, as safetensors: resuming unpickles nothing."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import cos, isfinite, pi
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from analyzers.networks.classifiers import Classifier
from analyzers.output import write_atomically
from parenchyma.training.batches import Batches
from parenchyma.training.recipe import Recipe, Stage, TrainingError

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    network: State
    losses: list[float] = field(default_factory=list)  # one for each step taken
    optimizer: dict[int, State] = field(default_factory=dict)  # by parameter; empty between stages


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {"losses": torch.tensor(checkpoint.losses, dtype=torch.float64)}
    for owner, state in [("network", checkpoint.network), *checkpoint.optimizer.items()]:
        tensors |= {f"{owner}/{name}": value.cpu().contiguous() for name, value in state.items()}
    write_atomically(path, save(tensors))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise TrainingError(f"{path} is damaged. Delete it, and that part is trained again.") from error
    losses, states = tensors.pop("losses").tolist(), dict[str, State]()
    for key, value in tensors.items():
        owner, name = key.split("/")
        states.setdefault(owner, {})[name] = value
    return Checkpoint(states.pop("network"), losses, {int(owner): state for owner, state in states.items()})


# MERGED: Fitting one network to one set of cases, stage by stage, from its last checkpoint.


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


# MERGED: A recipe's loss, optimizer and learning rate.


FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
PLATEAU_FACTOR = 0.9
SGD_MOMENTUM = 0.9
WARM_UP_SHARE = 0.1  # of a cosine schedule


def loss_of(logits: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    if recipe.loss == "focal":
        alpha = labels * FOCAL_ALPHA + (1 - labels) * (1 - FOCAL_ALPHA)
        losses = alpha * (1 - torch.exp(-losses)) ** FOCAL_GAMMA * losses
    return losses.mean()


def optimizer_for(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=SGD_MOMENTUM, weight_decay=recipe.l2)
    return torch.optim.Adam(parameters, weight_decay=recipe.l2)


def learning_rate(stage: Stage, losses: Sequence[float], steps_per_epoch: int) -> float:
    """Return the next step's rate from the stage's losses so far, which leaves no schedule to save."""
    step, steps = len(losses), stage.steps_for(steps_per_epoch)
    if stage.schedule == "cosine":
        warmth = min(1, (step + 1) / (WARM_UP_SHARE * steps))
        return stage.learning_rate * warmth * (1 + cos(pi * step / steps)) / 2
    if stage.schedule == "plateau":
        epochs = np.reshape(losses[: step - step % steps_per_epoch], (-1, steps_per_epoch)).mean(1)
        stalls = np.count_nonzero(epochs[1:] >= np.minimum.accumulate(epochs)[:-1])
        return stage.learning_rate * PLATEAU_FACTOR ** int(stalls)
    return stage.learning_rate
