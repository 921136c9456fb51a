"""The weights that training starts from: random ones, ImageNet's, or those of another model."""

import re
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from analyzers.models.inference import build_network, load_network
from analyzers.models.store import read_card
from analyzers.networks.classifiers import Classifier
from parenchyma.training.fitting import layers_from
from parenchyma.training.model_folder import UNKNOWN_CASES, RosterEntry, lacks_roster, read_roster
from parenchyma.training.recipe import Recipe, TrainingError

IMAGENET = "timm/densenet121.ra_in1k"


@dataclass(frozen=True)
class InitialWeights:
    network: Classifier
    description: str
    credit: str = ""
    roster: tuple[RosterEntry, ...] = ()  # the cases that these weights were trained on


def initial_weights(recipe: Recipe, source: Path | None) -> InitialWeights:
    """`source` is the folder of a model to fine-tune."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        network = build_network(recipe.input)
    if not recipe.renew:
        return _load_pretrained(network, recipe, source)
    renewed = layers_from(network, recipe.renew)
    random_weights = deepcopy(renewed.state_dict())
    initial = _load_pretrained(network, recipe, source)
    renewed.load_state_dict(random_weights)
    return replace(initial, description=f"{initial.description} before the layer {recipe.renew}")


def _load_pretrained(network: Classifier, recipe: Recipe, source: Path | None) -> InitialWeights:
    if source:
        return _load_from_model(network, recipe, source)
    if not recipe.imagenet:
        return InitialWeights(network, "random weights")
    network.features.load_state_dict(_download_imagenet_features())
    return InitialWeights(network, f"ImageNet weights ({IMAGENET})")


def _load_from_model(network: Classifier, recipe: Recipe, source: Path) -> InitialWeights:
    card = read_card(source)
    try:
        network.load_state_dict(load_network(source, card).state_dict())
    except RuntimeError as error:
        raise TrainingError(
            f"The weights of {card.name}, for {card.input.kind} inputs of {card.input.shape}, do not fit "
            f"a network for {recipe.input.kind} inputs of {recipe.input.shape}."
        ) from error
    roster = read_roster(source) + ((UNKNOWN_CASES,) if lacks_roster(source) else ())
    return InitialWeights(network, f"the model {card.name} ({card.checksum[:12]})", card.credit, roster)


def _download_imagenet_features() -> dict[str, Tensor]:
    """Return timm's DenseNet121 weights, renamed to the keys of `DenseNetWildcat.features`."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(IMAGENET, "model.safetensors")
    except Exception as error:  # its HTTP client's errors, such as a proxy's refusal, are not OSErrors
        raise TrainingError(
            f"The ImageNet weights {IMAGENET} could not be downloaded from Hugging Face "
            f"({error.__cause__ or error}). Behind a proxy, check HTTPS_PROXY. "
            "Without internet access, use --from cf-ild-starter."
        ) from error
    return {
        re.sub(r"(denselayer\d+)\.", r"\1.layers.", name.removeprefix("features.")): weights
        for name, weights in load_file(path).items()
        if name.startswith("features.")
    }
