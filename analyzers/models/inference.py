"""Loads a model folder, and computes scores and Grad-CAM heat maps with it."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from analyzers.devices import choose_device
from analyzers.geometry import Floats
from analyzers.models.card import Card, Dinov2Spec, InputSpec
from analyzers.models.store import (
    WEIGHTS,
    ModelError,
    failed_validation,
    read_card,
    read_weights,
    without_foreign_validation,
)
from analyzers.models.tasks import TASKS
from analyzers.networks.classifiers import Classifier, Cprm, VoxResNet
from analyzers.networks.dinov2 import Dinov2
from analyzers.networks.forward_pass import compute_features, grad_cam, heat_map, is_mixed_precision_safe
from analyzers.networks.wildcat import WeightedFeatures, WeightedWildcatNetwork
from analyzers.results import Attention2d, Score, Verdict, VoxelMap


@dataclass(frozen=True)
class Model:
    card: Card
    network: Classifier
    device: torch.device
    mixed_precision: bool = False

    @torch.no_grad()
    def predict(self, batch: Tensor) -> Floats:
        """Return a score from 0 to 1 for each input of a (batch, channels, *shape) tensor."""
        return self._calibrated_scores(self.network.head(self._features(batch))).numpy()

    @torch.no_grad()
    def explain(self, input: Tensor) -> tuple[float, Floats]:
        """Return the score of a (channels, *shape) input, and a heat map whose maximum is that score."""
        features = self._features(input[None])
        logits, activations = grad_cam(self.network.head, features, self.network.typical_features(features))
        score = float(self._calibrated_scores(logits))
        return score, heat_map(activations[0], score, self.card.input.shape).cpu().numpy()

    @property
    def has_typical_features(self) -> bool:
        """Whether its heat maps show only what exceeds a typical training case."""
        features = self.network.features
        return isinstance(features, WeightedFeatures) and bool(features.typical.any())

    def lung_fields(self, input: Tensor) -> Floats | None:
        """Return the probability of lung field over a (1, *shape) input, if the model pools within it."""
        if (segmenter := getattr(self.network.features, "segmenter", None)) is None:
            return None
        probability: Tensor = segmenter(input[None].to(self.device))
        return probability[0, 0].cpu().numpy()

    def as_score(self, probability: float, attention: Attention2d | VoxelMap) -> Score:
        card, task, failure = self.card, TASKS[self.card.task], failed_validation(self.card)
        return Score(
            task=task.name,
            title=task.title,
            value=probability,
            model=card.name,
            checksum=card.checksum,
            evidence=card.evidence,
            basis=card.basis,
            attention=attention,
            caveats=(*filter(None, [failure]), *card.caveats, *task.caveats),
            has_failed_validation=bool(failure),
            verdict=self._verdict(probability),
        )

    def _verdict(self, probability: float) -> Verdict | None:
        if (validation := self.card.validation) is None:
            return None
        finding, cutoff = TASKS[self.card.task].finding, validation.cutoff
        is_present = probability >= cutoff
        return Verdict(finding, is_present, cutoff, validation.sensitivity_pct, validation.specificity_pct)

    def _features(self, batch: Tensor) -> Tensor:
        spec = self.card.input
        if batch.shape[1:] != (expected := (spec.channels, *spec.shape)):
            raise ValueError(f"{self.card.name} takes inputs of {expected}, not {tuple(batch.shape[1:])}.")
        batch = batch.to(self.device, torch.float32)
        return compute_features(self.network, batch, mixed=self.mixed_precision)

    def _calibrated_scores(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise ModelError(f"The model {self.card.name} gave a score that is not a number.")
        slope, offset = self.card.calibration
        return (slope * logits + offset).sigmoid().cpu()


def load_model(folder: Path, device: str | torch.device = "auto") -> Model:
    """Load a model on a device such as "auto" or "cuda:1". It is cached until its card changes.

    Its evidence level is `research`, whatever its card claims, unless this site validated it.
    """
    card = without_foreign_validation(read_card(folder))
    return _load_cached(folder.resolve(), card.model_dump_json(), choose_device(str(device)))


@lru_cache(maxsize=len(TASKS))
def _load_cached(folder: Path, card_json: str, device: torch.device) -> Model:
    card = Card.model_validate_json(card_json)
    network = load_network(folder, card).to(device).eval().requires_grad_(False)
    shape, (slope, _) = (card.input.channels, *card.input.shape), card.calibration
    mixed_precision = device.type == "cuda" and is_mixed_precision_safe(network, shape, slope)
    return Model(card, network, device, mixed_precision)


def load_network(folder: Path, card: Card) -> Classifier:
    content = read_weights(folder, card)
    network = build_network(card.input)
    try:
        network.load_state_dict(load(content))
    except (SafetensorError, RuntimeError) as error:
        message = f"{folder / WEIGHTS} does not contain the weights of a {card.network} network."
        raise ModelError(message) from error
    return network


def build_network(spec: InputSpec) -> Classifier:
    """Return the network for this kind of input, with random weights."""
    if spec.network == "cprm":
        return Cprm(spec.channels, spec.shape)
    if spec.network == "voxresnet":
        return VoxResNet()
    weighted = partial(WeightedWildcatNetwork, within_lung_fields=spec.within_lung_fields)
    if isinstance(spec.encoder, Dinov2Spec):
        return weighted({"dinov2": Dinov2(spec.shape, **spec.encoder.model_dump())}, spec.encoder.width)
    from analyzers.networks import densenet  # MONAI takes seconds to import

    if spec.encoder == "densenet121_early":
        return weighted(densenet.early_layers(), densenet.EARLY_CHANNELS)
    if spec.within_lung_fields:
        return weighted(densenet.all_layers(), densenet.CHANNELS)
    return densenet.DenseNetWildcat()
