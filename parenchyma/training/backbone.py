"""Reads a DINOv2 encoder in Hugging Face's format. Only its settings and safetensors weights are opened."""

import json
from math import isqrt
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import interpolate

from analyzers.models.card import Dinov2Spec
from analyzers.models.store import describe_field_errors
from analyzers.networks.dinov2 import LAYER_NORM_EPSILON, MLP_RATIO, Dinov2
from parenchyma.training.recipe import TrainingError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
# Other values would need other layers. A setting that the config leaves out has the value given here.
_SUPPORTED = {
    "hidden_act": "gelu",
    "layer_norm_eps": LAYER_NORM_EPSILON,
    "mlp_ratio": MLP_RATIO,
    "use_swiglu_ffn": False,
}


def download(repository: str, name: str, offline_advice: str) -> Path:
    """Fetch a file of OWNER/NAME[@REVISION] into Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # its HTTP client's errors, such as a proxy's refusal, are not OSErrors
        raise TrainingError(
            f"{name} of {repository} could not be downloaded from Hugging Face ({error.__cause__ or error}). "
            f"Behind a proxy, check HTTPS_PROXY. Without internet access, {offline_advice}."
        ) from error


def read_backbone_spec(backbone: str) -> Dinov2Spec:
    path = _find(backbone, CONFIG)
    try:
        config = _SUPPORTED | json.loads(path.read_bytes())
        for key, value in {"model_type": "dinov2", **_SUPPORTED}.items():
            if (found := config.get(key)) != value:
                raise TrainingError(
                    f"{backbone} cannot be a backbone: its {key} is {found!r}, not {value!r}."
                )
        return Dinov2Spec(
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            patch_px=config["patch_size"],
        )
    except ValidationError as error:
        raise TrainingError(f"{backbone} cannot be a backbone. {describe_field_errors(error)}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise TrainingError(f"{path} is not the configuration of a DINOv2 encoder ({error!r}).") from error


def load_backbone(encoder: Dinov2, backbone: str) -> None:
    path = _find(backbone, WEIGHTS)
    try:
        published = {name.removeprefix("dinov2."): each.float() for name, each in load_file(path).items()}
        encoder.load_state_dict(_converted(published, encoder))
    except (KeyError, RuntimeError, SafetensorError) as error:
        raise TrainingError(f"{path} does not contain the encoder that its {CONFIG} describes.") from error


def _find(backbone: str, name: str) -> Path:
    if not Path(backbone).is_absolute():  # `read_recipe` makes a folder's path absolute
        return download(backbone, name, f"name a folder that has its {CONFIG} and {WEIGHTS}")
    if not (path := Path(backbone, name)).is_file():
        raise TrainingError(f"The backbone {backbone} has no {name}. It needs {CONFIG} and {WEIGHTS}.")
    return path


def _converted(published: dict[str, Tensor], encoder: Dinov2) -> dict[str, Tensor]:
    """Rename the weights, and fold in what is constant: grey input, its size, and each layer's scales."""
    positions, patches = published["embeddings.position_embeddings"], "embeddings.patch_embeddings.projection"
    square = torch.unflatten(positions[:, 1:].mT, 2, (isqrt(positions.shape[1] - 1), -1))
    weights = {
        "patches.weight": published[f"{patches}.weight"].sum(1, keepdim=True),
        "patches.bias": published[f"{patches}.bias"],
        "class_token": published["embeddings.cls_token"] + positions[:, :1],
        "positions": interpolate(square, encoder.grid, mode="bicubic").flatten(2).mT,
    }
    for kind in ("weight", "bias"):
        weights[f"norm.{kind}"] = published[f"layernorm.{kind}"]
        for index in range(len(encoder.layers)):
            layer = _converted_layer(published, f"encoder.layer.{index}", kind)
            weights |= {f"layers.{index}.{name}{kind}": each for name, each in layer.items()}
    return weights


def _converted_layer(published: dict[str, Tensor], layer: str, kind: str) -> dict[str, Tensor]:
    def read(name: str) -> Tensor:
        return published[f"{layer}.{name}.{kind}"]

    def scaled(name: str, scale: str) -> Tensor:
        return (read(name).t() * published[f"{layer}.{scale}.lambda1"]).t()

    projections = [read(f"attention.attention.{name}") for name in ("query", "key", "value")]
    return {
        "norm1.": read("norm1"),
        "self_attn.in_proj_": torch.cat(projections),
        "self_attn.out_proj.": scaled("attention.output.dense", "layer_scale1"),
        "norm2.": read("norm2"),
        "linear1.": read("mlp.fc1"),
        "linear2.": scaled("mlp.fc2", "layer_scale2"),
    }
