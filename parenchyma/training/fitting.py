"""The training loop for one network: the loss, the optimizer, the learning rate and the checkpoints."""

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

from analyzers.devices import mixed_precision
from analyzers.networks.classifiers import Classifier
from analyzers.output import write_atomically
from parenchyma.training.batches import Batches
from parenchyma.training.recipe import Recipe, Stage, TrainingError

CHECKPOINT_SECONDS = 60.0
BATCH_NORM_BATCHES = 20
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
PLATEAU_FACTOR = 0.9
SGD_MOMENTUM = 0.9
WARM_UP_FRACTION = 0.1  # of a cosine schedule

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    network: StateDict
    losses: list[float] = field(default_factory=list)  # one for each step taken
    optimizer: dict[int, StateDict] = field(default_factory=dict)  # by parameter; empty between stages


def fit(network: Classifier, batches: Batches, path: Path, on_step: Callable[[int, int], None]) -> None:
    """Train a network in place, resuming from the checkpoint at `path`. `on_step` gets (done, total)."""
    stages = batches.recipe.stages
    bounds = [0, *accumulate(stage.steps_for(batches.per_epoch) for stage in stages)]
    saved = read_checkpoint(path) if path.exists() else Checkpoint(network.state_dict())
    network.load_state_dict(saved.network)
    for stage, first, end in zip(stages, bounds, bounds[1:], strict=False):
        if len(saved.losses) >= end:
            continue
        for done in _run_stage(network, batches, stage, range(first, end), saved, path):
            on_step(done, bounds[-1])
        if end == bounds[-1]:
            recompute_batch_norms(network, batches)
        saved = Checkpoint(network.state_dict(), saved.losses)
        write_checkpoint(path, saved)


def _run_stage(
    network: Classifier, batches: Batches, stage: Stage, steps: range, saved: Checkpoint, path: Path
) -> Iterator[int]:
    freeze_before(network, stage.trains)
    optimizer, losses, saved_at = _make_optimizer(network, batches.recipe), saved.losses, time.monotonic()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.optimizer})
    for step in range(len(losses), steps.stop):
        if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            write_checkpoint(path, Checkpoint(network.state_dict(), losses, optimizer.state_dict()["state"]))
            saved_at = time.monotonic()
        optimizer.param_groups[0]["lr"] = learning_rate(stage, losses[steps.start :], batches.per_epoch)
        losses.append(_run_step(network, optimizer, batches, step))
        yield step + 1


def _run_step(network: Classifier, optimizer: torch.optim.Optimizer, batches: Batches, step: int) -> float:
    inputs, labels = batches.augmented(step)
    recipe = batches.recipe
    # A row for each case. With a frozen encoder, its second logit is that of the augmented copy.
    logits = network.head(training_features(network, inputs, recipe)).view(len(labels), -1)
    inconsistency = logits.var(1, correction=0).mean()
    loss = compute_loss(logits.mean(1), labels, recipe) + recipe.consistency * inconsistency
    if not isfinite(loss.item()):
        raise TrainingError(f"The loss is not a number at step {step + 1}. Lower the learning rate.")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


def training_features(network: Classifier, inputs: Tensor, recipe: Recipe) -> Tensor:
    with mixed_precision(inputs.device, is_wanted=recipe.bfloat16):
        features: Tensor = network.features(inputs)
    return features.float()


def compute_loss(logits: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    if recipe.loss == "focal":
        alpha = labels * FOCAL_ALPHA + (1 - labels) * (1 - FOCAL_ALPHA)
        losses = alpha * (1 - torch.exp(-losses)) ** FOCAL_GAMMA * losses
    return losses.mean()


def _make_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=SGD_MOMENTUM, weight_decay=recipe.l2)
    return torch.optim.Adam(parameters, weight_decay=recipe.l2)


def learning_rate(stage: Stage, losses: Sequence[float], steps_per_epoch: int) -> float:
    """Compute the next step's rate from the stage's losses so far, so that no scheduler state is saved."""
    step, steps = len(losses), stage.steps_for(steps_per_epoch)
    if stage.schedule == "cosine":
        warm_up = min(1, (step + 1) / (WARM_UP_FRACTION * steps))
        return stage.learning_rate * warm_up * (1 + cos(pi * step / steps)) / 2
    if stage.schedule == "plateau":
        epoch_losses = np.reshape(losses[: step - step % steps_per_epoch], (-1, steps_per_epoch)).mean(1)
        plateaus = np.count_nonzero(epoch_losses[1:] >= np.minimum.accumulate(epoch_losses)[:-1])
        return stage.learning_rate * PLATEAU_FACTOR ** int(plateaus)
    return stage.learning_rate


def freeze_before(network: Classifier, layer: str) -> None:
    """Freeze the weights and batch-norm statistics before a layer, and make the rest trainable."""
    network.eval().requires_grad_(False)
    layers_from(network, layer).train().requires_grad_(True)


def layers_from(network: Classifier, first: str) -> nn.Module:
    layers = {"all": network, **dict(network.features.named_children()), "head": network.head}
    if first not in layers:
        raise TrainingError(f"The recipe names a layer {first!r}, which is not one of {', '.join(layers)}.")
    return nn.ModuleList(list(layers.values())[list(layers).index(first) :])


@torch.no_grad()
def recompute_batch_norms(network: Classifier, batches: Batches) -> None:
    """Running statistics lag behind the weights and cannot be averaged over folds, so measure them again."""
    freeze_before(network, batches.recipe.stages[-1].trains)
    norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d | nn.BatchNorm3d)]
    for step in range(min(BATCH_NORM_BATCHES, batches.per_epoch) if norms else 0):
        for norm in norms:
            norm.momentum = 1 / (step + 1)  # gives each batch the same weight
        training_features(network, batches.unaugmented_inputs(step), batches.recipe)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Checkpoints are safetensors files, so resuming unpickles nothing."""
    tensors = {"losses": torch.tensor(checkpoint.losses, dtype=torch.float64)}
    for prefix, state in [("network", checkpoint.network), *checkpoint.optimizer.items()]:
        tensors |= {f"{prefix}/{name}": value.cpu().contiguous() for name, value in state.items()}
    write_atomically(path, save(tensors))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise TrainingError(f"{path} is damaged. Delete it, and that network is trained again.") from error
    losses, states = tensors.pop("losses").tolist(), dict[str, StateDict]()
    for key, value in tensors.items():
        prefix, name = key.split("/")
        states.setdefault(prefix, {})[name] = value
    return Checkpoint(states.pop("network"), losses, {int(index): state for index, state in states.items()})


def average_checkpoints(paths: Sequence[Path]) -> StateDict:
    """Average the weights of networks that were trained from the same initial weights."""
    states = [read_checkpoint(path).network for path in paths]
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if first.is_floating_point() else first
        for name, first in states[0].items()
    }
