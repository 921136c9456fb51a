"""The weights that training begins from: random ones, ImageNet's, or another model's."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from analyzers.models.inference import build_network, load_network
from analyzers.models.store import read_card
from analyzers.networks.classifiers import Classifier
from parenchyma.training.fitting import layers_from
from parenchyma.training.model_folder import RosterEntry, read_roster
from parenchyma.training.recipe import Recipe, TrainingError

IMAGENET = "timm/densenet121.ra_in1k"


@dataclass(frozen=True)
class InitialWeights:
    network: Classifier
    description: str
    credit: str = ""
    roster: tuple[RosterEntry, ...] = ()


def initial_weights(recipe: Recipe, source: Path | None) -> InitialWeights:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        network = build_network(recipe.input)
    if not recipe.renew:
        return _loaded(network, recipe, source)
    renewed = layers_from(network, recipe.renew)
    random_weights = deepcopy(renewed.state_dict())
    start = _loaded(network, recipe, source)
    renewed.load_state_dict(random_weights)
    return replace(start, description=f"{start.description} before the layer {recipe.renew}")


def _loaded(network: Classifier, recipe: Recipe, source: Path | None) -> InitialWeights:
    if source:
        return _transferred(network, recipe, source)
    if not recipe.imagenet:
        return InitialWeights(network, "random weights")
    from analyzers.networks.densenet import imagenet_features  # MONAI takes seconds to import

    network.features.load_state_dict(imagenet_features(load_file(_download_imagenet())))
    return InitialWeights(network, f"ImageNet weights ({IMAGENET})")


def _transferred(network: Classifier, recipe: Recipe, source: Path) -> InitialWeights:
    card = read_card(source)
    try:
        network.load_state_dict(load_network(source, card).state_dict())
    except RuntimeError as error:
        raise TrainingError(
            f"The weights of {card.name}, for {card.input.kind} inputs of {card.input.shape}, do not fit "
            f"a network for {recipe.input.kind} inputs of {recipe.input.shape}."
        ) from error
    return InitialWeights(
        network, f"the model {card.name} ({card.checksum[:12]})", card.credit, read_roster(source)
    )


def _download_imagenet() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(IMAGENET, "model.safetensors")
    except OSError as error:
        raise TrainingError(
            f"The ImageNet weights {IMAGENET} did not come from Hugging Face ({type(error).__name__}). "
            "With no internet, start from the starter model: --from cf-ild-starter."
        ) from error
