"""A recipe's loss, optimizer and learning rate."""

from collections.abc import Sequence
from math import cos, pi

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from analyzers.training.recipe import Recipe, Stage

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
