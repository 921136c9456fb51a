"""Training batches. Each depends only on the seed and its step, so a resumed run draws the same ones."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from parenchyma.training.labels import LabelledCase
from parenchyma.training.preprocessing import CachedCase
from parenchyma.training.recipe import Augmentation, Recipe, TrainingError
from parenchyma.training.splits import cell


class Batches:
    def __init__(self, cases: Sequence[CachedCase], recipe: Recipe, fold: int, device: torch.device) -> None:
        self.cases, self.recipe, self.fold, self.device = cases, recipe, fold, device
        self.per_epoch = ceil(len(cases) / recipe.batch_size)

    def training(self, step: int) -> tuple[Tensor, Tensor]:
        """Return augmented inputs and their labels."""
        random = self._random(step)
        inputs, labels = self._drawn(random)
        return augmented(inputs.to(self.device), self.recipe.augmentation, random), labels.to(self.device)

    def plain(self, step: int) -> Tensor:
        return self._drawn(self._random(step))[0].to(self.device)

    def _drawn(self, random: Generator) -> tuple[Tensor, Tensor]:
        indices = self._chances.multinomial(self.recipe.batch_size, replacement=True, generator=random)
        cases = [self.cases[index] for index in indices.tolist()]
        labels = torch.tensor([float(case.row.label) for case in cases])
        return torch.stack([case.load() for case in cases]), labels

    def _random(self, step: int) -> Generator:
        [seed] = np.random.SeedSequence([self.recipe.seed, self.fold, step]).generate_state(1)
        return Generator().manual_seed(int(seed))

    @cached_property
    def _chances(self) -> Tensor:
        return torch.tensor(chances([case.row for case in self.cases], self.recipe))


def chances(rows: Sequence[LabelledCase], recipe: Recipe) -> list[float]:
    """Weigh the rows. When balancing, both classes of a group weigh as much as its rarer one."""
    if not recipe.balance:
        return [1.0] * len(rows)
    keys = [(tuple(cell(row, column) for column in recipe.balance_within), row.label) for row in rows]
    counts = Counter(keys)
    weights = [min(counts[group, True], counts[group, False]) / counts[group, label] for group, label in keys]
    if not any(weights):
        columns = " and ".join(recipe.balance_within)
        raise TrainingError(f"No group of {columns} holds both classes, so they cannot be balanced.")
    return weights


# MERGED: Random changes to a training batch that leave its labels true.


def augmented(batch: Tensor, limits: Augmentation, random: Generator) -> Tensor:
    """Change each input of a (batch, channels, *shape) tensor in its own way."""
    if limits.rotation_deg or limits.zoom or limits.shift or limits.flip:
        transforms = _transforms(len(batch), batch.ndim - 2, limits, random).to(batch.device)
        grid = affine_grid(transforms, list(batch.shape), align_corners=False)
        batch = grid_sample(batch, grid, padding_mode="border", align_corners=False)
    if limits.sharpness:
        detail = batch - avg_pool2d(batch, 3, stride=1, padding=1, count_include_pad=False)
        batch = batch + detail * _for_each(batch, limits.sharpness, random)
    return batch * (1 + _for_each(batch, limits.contrast, random))


def _transforms(count: int, axes: int, limits: Augmentation, random: Generator) -> Tensor:
    """Return affine matrices whose first two axes are x and y, as torch's grids have them."""
    angle = _within(limits.rotation_deg, random, count).deg2rad()
    linear = torch.eye(axes).repeat(count, 1, 1)
    linear[:, :2, :2] = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    linear *= 1 + _within(limits.zoom, random, count, 1, 1)
    if limits.flip:
        linear[_within(1, random, count) < 0, :, 0] *= -1
    return torch.cat([linear, _within(2 * limits.shift, random, count, axes, 1)], 2)


def _for_each(batch: Tensor, limit: float, random: Generator) -> Tensor:
    return _within(limit, random, len(batch), *[1] * (batch.ndim - 1)).to(batch.device)


def _within(limit: float, random: Generator, *shape: int) -> Tensor:
    return (2 * torch.rand(shape, generator=random) - 1) * limit
