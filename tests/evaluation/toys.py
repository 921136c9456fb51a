"""A real 3D-cPRM whose weights pass its input through as the logit, and cases that are one logit each."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from analyzers.errors import UnfitInputError
from analyzers.models.card import Card, InputSpec
from analyzers.models.inference import build_network
from parenchyma.cli import app
from parenchyma.training.model_folder import write_model
from parenchyma.training.preprocessing import Sample

SPEC = InputSpec(kind="prm", shape=(8, 8, 8))
OFFSET = 20  # keeps the input above the ReLUs
FOREIGN_VALIDATION = {
    "on": "2026-01-01",
    "figure": {
        "measured_on": "another hospital's patients",
        "patients": {"positive": 500, "negative": 500},
        "auc": 0.99,
        "auc_interval": [0.98, 1],
    },
    "cutoff": 0.5,
    "sensitivity_pct": 99,
    "specificity_pct": 99,
}


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def write_toy(folder, **fields):
    card = Card(**{"name": folder.name, "task": "copd", "input": SPEC, "basis": "Made by hand.", **fields})
    write_model(folder, card, _weights(card.input))
    return folder


def edit_card(folder, **changes):
    path = folder / "card.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def _weights(spec):
    network = build_network(spec).requires_grad_(False)
    if spec.network == "cprm":
        layers = [m for m in network.modules() if isinstance(m, torch.nn.Conv3d | torch.nn.Linear)]
        for parameter in (each for layer in layers for each in layer.parameters()):
            parameter.zero_()
        for layer in layers[:-1]:
            layer.weight[(0, 0, 1, 1, 1)[: layer.weight.ndim]] = 1
        layers[-1].weight[1, 0], layers[-1].bias[0] = 1, OFFSET
    return network.state_dict()


def load_sample(paths, spec, options):
    case = json.loads(paths[0].read_text())
    if case["logit"] is None:
        raise UnfitInputError("The lungs are cut by the scan range.")
    return Sample(torch.full((1, 8, 8, 8), OFFSET + case["logit"]), case["measurements"])


def write_cohort(name, logits, labels, patients=None, **columns):
    """Write the cases, whose measurements are noise, and return their CSV."""
    folder, random = Path(name), np.random.default_rng(0)
    folder.mkdir()
    lines = [",".join(["path", "patient", "label", *columns])]
    for index, (logit, label) in enumerate(zip(logits, labels, strict=True)):
        measurements = {"fsad_pct": random.uniform(0, 40), "emphysema_pct": random.uniform(0, 9)}
        (folder / str(index)).write_text(json.dumps({"logit": logit, "measurements": measurements}))
        patient = patients[index] if patients else f"MRN-{name}-{index}"
        lines.append(",".join([str(index), patient, str(int(label)), *(c[index] for c in columns.values())]))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def two_classes(name, present, absent, separation, **more):
    labels = [1] * present + [0] * absent
    logits = np.random.default_rng(list(name.encode())).normal(separation * (np.array(labels) - 0.5))
    return write_cohort(name, logits.tolist(), labels, **more)
