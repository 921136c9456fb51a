"""Samples and augments training batches.

A batch depends only on the seed, the fold and the step, so a resumed run draws the same batches.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from io import BytesIO
from math import ceil

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from parenchyma.training.labels import LabelledCase
from parenchyma.training.preprocessing import CachedCase
from parenchyma.training.recipe import Augmentation, Recipe, TrainingError
from parenchyma.training.splits import column_value

_MAX_ENLARGEMENT, _MIN_JPEG_QUALITY = 0.3, 75
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


class Batches:
    def __init__(self, cases: Sequence[CachedCase], recipe: Recipe, fold: int, device: torch.device) -> None:
        self.cases, self.recipe, self.fold, self.device = cases, recipe, fold, device
        self.per_epoch = ceil(len(cases) / recipe.batch_size)

    def augmented(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the step's augmented inputs, and their labels."""
        random = self._generator(step)
        inputs, labels = self._sample(random)
        inputs = inputs.to(self.device)
        if not self.recipe.frozen:  # if it is, these are features, which already have an augmented copy
            inputs = augment(inputs, self.recipe.augmentation, random)
        return inputs, labels.to(self.device)

    def unaugmented_inputs(self, step: int) -> Tensor:
        return self._sample(self._generator(step))[0].to(self.device)

    def _sample(self, random: Generator) -> tuple[Tensor, Tensor]:
        indices = self._weights.multinomial(self.recipe.batch_size, replacement=True, generator=random)
        cases = [self.cases[index] for index in indices.tolist()]
        labels = torch.tensor([float(case.row.label) for case in cases])
        return torch.stack([case.load() for case in cases]), labels

    def _generator(self, step: int) -> Generator:
        [seed] = np.random.SeedSequence([self.recipe.seed, self.fold, step]).generate_state(1)
        return Generator().manual_seed(int(seed))

    @cached_property
    def _weights(self) -> Tensor:
        return torch.tensor(sampling_weights([case.row for case in self.cases], self.recipe))


def sampling_weights(rows: Sequence[LabelledCase], recipe: Recipe) -> list[float]:
    """With `balance`, the weights of each class in a group add up to the size of the group's rarer class."""
    if not recipe.balance:
        return [1.0] * len(rows)
    keys = [(tuple(column_value(row, name) for name in recipe.balance_within), row.label) for row in rows]
    counts = Counter(keys)
    weights = [min(counts[group, True], counts[group, False]) / counts[group, label] for group, label in keys]
    if not any(weights):
        columns = " and ".join(recipe.balance_within)
        raise TrainingError(f"No group of {columns} contains both classes, so they cannot be balanced.")
    return weights


def augment(batch: Tensor, limits: Augmentation, random: Generator) -> Tensor:
    """Apply a different random change to each input of a (batch, channels, *shape) tensor."""
    if limits.rotation_deg or limits.zoom or limits.shift or limits.flip:
        transforms = _random_affines(len(batch), batch.ndim - 2, limits, random).to(batch.device)
        grid = affine_grid(transforms, list(batch.shape), align_corners=False)
        batch = grid_sample(batch, grid, padding_mode="border", align_corners=False)
    if limits.sharpness:
        detail = batch - avg_pool2d(batch, 3, stride=1, padding=1, count_include_pad=False)
        batch = batch + detail * _uniform_per_input(batch, limits.sharpness, random)
    if limits.resampling:
        batch = torch.stack([_resampled(each[0].cpu(), random)[None] for each in batch]).to(batch.device)
    return batch * (1 + _uniform_per_input(batch, limits.contrast, random))


def _resampled(picture: Tensor, random: Generator) -> Tensor:
    """Imitate a copy of a picture at another size, in 8 bits and with the artefacts of JPEG."""
    scale, quality, method = torch.rand(3, generator=random).tolist()
    (rows, columns), file = picture.shape, BytesIO()
    size = round(columns * (1 + _MAX_ENLARGEMENT * scale)), round(rows * (1 + _MAX_ENLARGEMENT * scale))
    enlarged = Image.fromarray((picture.numpy() + 1) * 127.5 + 0.5).resize(size, Image.Resampling.LANCZOS)
    enlarged.convert("L").save(file, "JPEG", quality=100 - round(quality * (100 - _MIN_JPEG_QUALITY)))
    restored = Image.open(file).convert("F").resize((columns, rows), _FILTERS[int(method * len(_FILTERS))])
    return torch.from_numpy(np.array(restored)) / 127.5 - 1


def _random_affines(count: int, axes: int, limits: Augmentation, random: Generator) -> Tensor:
    """Return affine matrices whose first two axes are x and y, as `affine_grid` expects."""
    angle = _uniform(limits.rotation_deg, random, count).deg2rad()
    linear = torch.eye(axes).repeat(count, 1, 1)
    linear[:, :2, :2] = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    linear *= 1 + _uniform(limits.zoom, random, count, 1, 1)
    if limits.flip:
        linear[_uniform(1, random, count) < 0, :, 0] *= -1
    return torch.cat([linear, _uniform(2 * limits.shift, random, count, axes, 1)], 2)


def _uniform_per_input(batch: Tensor, limit: float, random: Generator) -> Tensor:
    return _uniform(limit, random, len(batch), *[1] * (batch.ndim - 1)).to(batch.device)


def _uniform(limit: float, random: Generator, *shape: int) -> Tensor:
    """Return random values from −limit to limit."""
    return (2 * torch.rand(shape, generator=random) - 1) * limit
