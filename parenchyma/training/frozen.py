"""Training a head alone, on features that a frozen encoder computes once and that are cached on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from safetensors.torch import save
from torch import Generator, nn

from analyzers.devices import mixed_precision
from analyzers.networks.classifiers import Classifier
from analyzers.networks.wildcat import WeightedFeatures
from analyzers.output import write_atomically
from parenchyma.training.batches import augment
from parenchyma.training.fitting import training_features
from parenchyma.training.preprocessing import CachedCase
from parenchyma.training.recipe import Recipe

STANDARDISING_CASES = 100


class HeadOnly(Classifier):
    """Takes the (n, copies, channels, *grid) output of `cached_features`. Each copy gets a logit."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Flatten(0, 1)), head


@torch.no_grad()
def cached_features(
    network: Classifier, cases: Sequence[CachedCase], recipe: Recipe, device: torch.device
) -> Iterator[CachedCase]:
    """Standardise the network's features on these cases, which uses no label, and yield their features.

    Each file has the features of the case's input, and then those of one augmented copy.
    """
    encoder = network.to(device).eval().features
    if isinstance(encoder, WeightedFeatures):
        sample = sorted(cases, key=lambda case: case.file.name)[:STANDARDISING_CASES]  # names are hashes
        with mixed_precision(device, is_wanted=recipe.bfloat16):
            encoder.standardise([case.load().to(device) for case in sample])
    settings = hashlib.sha256(save({k: v.cpu().contiguous() for k, v in encoder.state_dict().items()}))
    settings.update(repr((recipe.input, recipe.augmentation, recipe.bfloat16)).encode())
    for case in cases:
        key = hashlib.sha256(settings.digest() + case.file.name.encode()).hexdigest()
        if not (file := case.file.with_stem(key)).exists():
            input, random = case.load()[None].to(device), Generator().manual_seed(int(case.file.stem[:8], 16))
            copies = torch.cat([input, augment(input, recipe.augmentation, random)])
            features = training_features(network, copies, recipe)
            write_atomically(file, save({"input": features.half().cpu().contiguous()}))
        yield replace(case, file=file)
