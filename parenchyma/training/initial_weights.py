"""The weights that training starts from: random ones, ImageNet's, or those of another model."""

import re
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from torch import Tensor

from analyzers.models.card import Dinov2Spec, InputSpec
from analyzers.models.inference import build_network, load_network
from analyzers.models.store import describe_field_errors, read_card
from analyzers.networks import lung_fields
from analyzers.networks.classifiers import Classifier
from analyzers.networks.dinov2 import Dinov2
from parenchyma.training.backbone import download, load_backbone, read_backbone_spec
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


def with_encoder(recipe: Recipe, source: Path | None) -> Recipe:
    """Give a radiograph's recipe the encoder of its backbone, or of the model to fine-tune."""
    settings = recipe.input.model_dump()
    if recipe.backbone and source:
        raise TrainingError("The recipe's backbone and --from both give an encoder. Leave one of them out.")
    if recipe.backbone:
        settings["encoder"] = read_backbone_spec(recipe.backbone)
    elif source and (parent := read_card(source).input).kind == recipe.input.kind == "radiograph":
        settings["encoder"] = parent.encoder
    elif isinstance(recipe.input.encoder, Dinov2Spec):
        raise TrainingError("A DINOv2 encoder needs weights. Name it as the recipe's backbone.")
    try:
        return recipe.model_copy(update={"input": InputSpec.model_validate(settings)})
    except ValidationError as error:
        message = f"The recipe's input does not suit its encoder. {describe_field_errors(error)}"
        raise TrainingError(message) from error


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
    if recipe.input.within_lung_fields:  # a starting model's own segmenter replaces this one below
        network.features.get_submodule("segmenter").load_state_dict(load_file(lung_fields.WEIGHTS))
    if source:
        return _load_from_model(network, recipe, source)
    if recipe.backbone:
        load_backbone(cast(Dinov2, network.features.dinov2), recipe.backbone)
        return InitialWeights(network, f"the frozen encoder {recipe.backbone_name}")
    if not recipe.imagenet:
        return InitialWeights(network, "random weights")
    network.features.load_state_dict(_download_imagenet_features(), strict=False)  # it may have fewer layers
    return InitialWeights(network, f"ImageNet weights ({IMAGENET})")


def _load_from_model(network: Classifier, recipe: Recipe, source: Path) -> InitialWeights:
    card = read_card(source)
    weights = load_network(source, card).state_dict()
    weights.pop("features.typical", None)  # they would not be typical once the encoder is trained
    if not recipe.input.within_lung_fields:
        weights = {name: each for name, each in weights.items() if not name.startswith("features.segmenter.")}
    try:
        network.load_state_dict(network.state_dict() | weights)
    except RuntimeError as error:
        raise TrainingError(
            f"The weights of {card.name}, for {card.input.kind} inputs of {card.input.shape}, do not fit "
            f"a network for {recipe.input.kind} inputs of {recipe.input.shape}."
        ) from error
    roster = read_roster(source) + ((UNKNOWN_CASES,) if lacks_roster(source) else ())
    return InitialWeights(network, f"the model {card.name} ({card.checksum[:12]})", card.credit, roster)


def _download_imagenet_features() -> dict[str, Tensor]:
    """Return timm's DenseNet121 weights, renamed to the keys of `DenseNetWildcat.features`."""
    path = download(IMAGENET, "model.safetensors", "use --from cf-ild-starter")
    return {
        re.sub(r"(denselayer\d+)\.", r"\1.layers.", name.removeprefix("features.")): weights
        for name, weights in load_file(path).items()
        if name.startswith("features.")
    }
