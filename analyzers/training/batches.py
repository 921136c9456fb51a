"""Training batches. Each depends only on the seed and its step, so a resumed run draws the same ones."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Generator, Tensor

from analyzers.training.augmentation import augmented
from analyzers.training.cache import Prepared
from analyzers.training.labels import Row
from analyzers.training.recipe import Recipe, TrainingError
from analyzers.training.splits import cell


class Batches:
    def __init__(self, cases: Sequence[Prepared], recipe: Recipe, fold: int, device: torch.device) -> None:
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


def chances(rows: Sequence[Row], recipe: Recipe) -> list[float]:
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
