"""Training a head on a frozen encoder: the starter's, or a DINOv2 backbone."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from analyzers.models.inference import load_model
from analyzers.models.store import STARTERS, WEIGHTS
from analyzers.networks import lung_fields
from analyzers.networks.dinov2 import Dinov2
from analyzers.phantom.files import project_radiograph
from analyzers.protocol import Options
from parenchyma.training import backbone, frozen
from parenchyma.training.initial_weights import initial_weights, with_encoder
from parenchyma.training.labels import read_labels
from parenchyma.training.preprocessing import load_sample
from parenchyma.training.recipe import TrainingError, read_recipe
from parenchyma.training.trainer import Trainer

DINOV2 = "facebook/dinov2-small"
CONFIG = {"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG |= {"patch_size": 14}


@pytest.fixture(scope="module")
def rows(phantom, tmp_path_factory):
    """Chests with a site's three columns. The positives have a coarse mesh, and the last lacks the bases."""
    folder, random = tmp_path_factory.mktemp("site"), np.random.default_rng(0)
    chest = np.asarray(Image.fromarray(project_radiograph(phantom)).resize((112, 112)))
    mesh = (np.indices(chest.shape) % 7 < 2).any(axis=0)
    for index in range(13):
        picture = chest + 0.08 * mesh * (index % 2) + random.normal(0, 0.005, chest.shape)
        Image.fromarray((200 * picture[: 112 if index < 12 else 75] + 10).astype(np.uint8)).save(
            folder / f"{index}.png"
        )
    lines = [f"{index}.png,P{index},{index % 2}" for index in range(13)]
    (folder / "labels.csv").write_text("\n".join(["path,patient,label", *lines]))
    return read_labels(folder / "labels.csv")


@pytest.fixture(scope="module")
def published():
    for name in (backbone.CONFIG, backbone.WEIGHTS):
        path = backbone.download(DINOV2, name, "skip the slow tests")
    return path.parent


def site_recipe(folder, text="", side_px=84):
    (folder / "recipe.toml").write_text(f'base = "cf-ild-starter"\n{text}')
    changes = {"input": {"shape": [side_px] * 2}, "folds": 2, "batch_size": 8, "test_share": 0.3}
    return read_recipe(folder / "recipe.toml", **changes).with_steps(40)


def assert_separates_the_test_patients(run):
    model, test = load_model(run / "model", "cpu"), read_labels(run / "test.csv")
    test = [row for row in test if row.patient != "P12"]
    scores = model.predict(
        torch.stack([load_sample(row.paths, model.card.input, Options()).input for row in test])
    )
    labels = np.array([row.label for row in test])
    assert scores[labels].min() > 0.5 > scores[~labels].max()


@pytest.mark.slow
def test_the_starters_recipe_trains_on_a_sites_own_columns_and_resumes_without_new_features(
    tmp_path, rows, monkeypatch
):
    def stop(part, done, total):
        if (part, done) == ("Training", 45):
            raise KeyboardInterrupt

    recipe, run, starter = site_recipe(tmp_path), tmp_path / "run", STARTERS / "cf_ild"
    with pytest.raises(KeyboardInterrupt):
        Trainer(recipe, run, "ours", starter, on_progress=stop).train(rows)
    monkeypatch.delattr(frozen, "training_features")
    Trainer(recipe, run, "ours", starter).train(rows)

    assert_separates_the_test_patients(run)
    assert [row.patient for row in read_labels(run / "declined.csv")] == ["P12"]
    ours, starters = load_file(run / "model" / WEIGHTS), load_file(starter / WEIGHTS)
    changed = {name for name in starters if not torch.equal(ours[name], starters[name])}
    assert changed == {f"features.{name}" for name in ("mean", "spread", "typical")} | {
        "head.maps.weight",
        "head.maps.bias",
    }


@pytest.mark.slow
def test_a_model_on_a_backbone_needs_nothing_outside_its_folder(tmp_path, rows, published, monkeypatch):
    shutil.copytree(published, tmp_path / "encoder")
    recipe, run = site_recipe(tmp_path, 'backbone = "encoder"'), tmp_path / "run"

    card = Trainer(recipe, run, "ours").train(rows)

    shutil.rmtree(tmp_path / "encoder")
    monkeypatch.setattr(lung_fields, "WEIGHTS", tmp_path / "absent")
    monkeypatch.delattr(socket, "socket")
    assert_separates_the_test_patients(run)
    assert {path.name for path in (run / "model").iterdir()} == {"card.json", "roster.json", WEIGHTS}
    assert (card.network, card.training.started_from) == ("dinov2_wildcat", "the frozen encoder encoder")
    assert str(tmp_path) not in card.model_dump_json()


@pytest.mark.slow
@torch.no_grad()
def test_a_backbone_from_hugging_face_gives_the_features_that_transformers_does():
    encoder = Dinov2((70, 84), **backbone.read_backbone_spec(DINOV2).model_dump()).eval()
    backbone.load_backbone(encoder, DINOV2)

    [features] = encoder((torch.arange(70 * 84.0).view(1, 1, 70, 84) * 0.37).sin() / 3)

    # From the last hidden state of `Dinov2Model`, in transformers 5.27.1.
    expected = [0.0233, 2.8369, 0.7642, 0.8921, 1.9811, 0.1284]
    assert [*features[:3, 1, 4].tolist(), *features[-3:, 4, 0].tolist()] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "file", "message"),
    [
        ({}, "pytorch_model.bin", "has no model.safetensors"),
        ({}, "model.safetensors", "does not contain the encoder"),
        ({"model_type": "custom", "auto_map": {}}, "model.py", "its model_type is 'custom', not 'dinov2'"),
        ({"use_swiglu_ffn": True}, "model.safetensors", "its use_swiglu_ffn is True"),
        ({"num_hidden_layers": 10**6}, "model.safetensors", "layers: Input should be less than"),
        ({"patch_size": 16}, "model.safetensors", "multiple of the patch, 16 pixels"),
    ],
)
def test_an_unsuitable_backbone_is_refused_with_the_cause(tmp_path, config, file, message):
    Path(tmp_path, "config.json").write_text(json.dumps(CONFIG | config))
    Path(tmp_path, file).write_text("Not weights.")

    with pytest.raises(TrainingError, match=message):
        initial_weights(with_encoder(site_recipe(tmp_path, 'backbone = "."'), None), None)
