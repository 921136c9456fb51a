"""Scoring with a model folder."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from analyzers.devices import choose_device
from analyzers.geometry import Floats
from analyzers.models.card import Card, InputSpec
from analyzers.models.store import WEIGHTS, ModelError, read_card, read_weights, without_foreign_validation
from analyzers.models.tasks import TASKS
from analyzers.networks.classifiers import Classifier, Cprm, VoxResNet
from analyzers.networks.forward_pass import features_of, grad_cam, heat_map, keeps_its_scores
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
        return self._scores(self.network.head(self._features(batch))).numpy()

    @torch.no_grad()
    def explain(self, input: Tensor) -> tuple[float, Floats]:
        """Return the score of a (channels, *shape) input, and its Grad-CAM, which peaks at the score."""
        logits, evidence = grad_cam(self.network.head, self._features(input[None]))
        score = float(self._scores(logits))
        return score, heat_map(evidence[0], score, self.card.input.shape).cpu().numpy()

    def as_score(self, probability: float, attention: Attention2d | VoxelMap) -> Score:
        card, task = self.card, TASKS[self.card.task]
        return Score(
            task=task.name,
            title=task.title,
            value=probability,
            model=card.name,
            checksum=card.checksum,
            evidence=card.evidence,
            basis=card.basis,
            attention=attention,
            caveats=(*card.caveats, *task.caveats),
            verdict=self._verdict(probability),
        )

    def _verdict(self, probability: float) -> Verdict | None:
        if (found := self.card.validation) is None:
            return None
        finding, is_present = TASKS[self.card.task].finding, probability >= found.cutoff
        return Verdict(finding, is_present, found.cutoff, found.sensitivity_pct, found.specificity_pct)

    def _features(self, batch: Tensor) -> Tensor:
        spec = self.card.input
        if batch.shape[1:] != (wanted := (spec.channels, *spec.shape)):
            raise ValueError(f"{self.card.name} takes inputs of {wanted}, not {tuple(batch.shape[1:])}.")
        return features_of(self.network, batch.to(self.device, torch.float32), mixed=self.mixed_precision)

    def _scores(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise ModelError(f"The model {self.card.name} gave a score that is not a number.")
        slope, offset = self.card.calibration
        return (slope * logits + offset).sigmoid().cpu()


def load_model(folder: Path, device: str | torch.device = "auto") -> Model:
    """Return a folder's model on "auto", "cpu" or "cuda". It stays loaded until its card changes.

    It is a research model, whatever its card claims, unless this site validated it.
    """
    card = without_foreign_validation(read_card(folder))
    return _load(folder.resolve(), card.model_dump_json(), choose_device(str(device)))


@lru_cache(maxsize=len(TASKS))
def _load(folder: Path, card_json: str, device: torch.device) -> Model:
    card = Card.model_validate_json(card_json)
    network = load_network(folder, card).to(device).eval().requires_grad_(False)
    shape, (slope, _) = (card.input.channels, *card.input.shape), card.calibration
    return Model(card, network, device, device.type == "cuda" and keeps_its_scores(network, shape, slope))


def load_network(folder: Path, card: Card) -> Classifier:
    content = read_weights(folder, card)
    network = build_network(card.input)
    try:
        network.load_state_dict(load(content))
    except (SafetensorError, RuntimeError) as error:
        raise ModelError(
            f"{folder / WEIGHTS} does not hold the weights of a {card.network} network."
        ) from error
    return network


# MERGED: The network that goes with each kind of input.


def build_network(spec: InputSpec) -> Classifier:
    """Return a network with random weights."""
    if spec.network == "cprm":
        return Cprm(spec.channels, spec.shape)
    if spec.network == "voxresnet":
        return VoxResNet()
    from analyzers.networks.densenet import DenseNetWildcat  # MONAI takes seconds to import

    return DenseNetWildcat()
