import hashlib
import json
import pickle
import subprocess
import sys
from datetime import date

import numpy as np
import pytest
import torch

from analyzers.models.card import AucFigure, Card, Counts, InputSpec, Validation
from analyzers.models.inference import build_network, load_model
from analyzers.models.store import ModelError, chosen_model_folder, validation_record
from analyzers.radiograph.scoring import picture_input
from analyzers.results import Evidence
from parenchyma.training.model_folder import write_card, write_model

SPEC = InputSpec(kind="prm", shape=(8, 8, 8))
CARD = Card(name="made", task="copd", input=SPEC, basis="Random weights.")


@pytest.fixture
def card(tmp_path):
    return write_model(tmp_path, CARD, build_network(SPEC).state_dict())


def edit_card(folder, **changes):
    path = folder / "card.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_model_gives_its_networks_calibrated_score_with_or_without_grad_cam(tmp_path):
    network, batch = build_network(SPEC).eval(), torch.rand(2, 1, 8, 8, 8)
    write_model(tmp_path, CARD.model_copy(update={"calibration": (3, -1)}), network.state_dict())
    model = load_model(tmp_path, "cpu")

    score, heat = model.explain(batch[1])

    expected = (3 * network(batch) - 1).sigmoid().tolist()
    assert model.predict(batch) == pytest.approx(expected)
    assert score == pytest.approx(expected[1])
    assert heat.shape == SPEC.shape
    assert not model.mixed_precision


def test_a_loaded_model_gains_a_verdict_once_its_card_is_validated(tmp_path, card):
    research = load_model(tmp_path, "cpu")
    assert load_model(tmp_path, "cpu") is research
    assert research.as_score(0.9, None).verdict is None
    figure = AucFigure(
        measured_on="a", patients=Counts(positive=50, negative=50), auc=0.9, auc_interval=(0.8, 1)
    )
    found = Validation(on=date.today(), figure=figure, cutoff=0.3, sensitivity_pct=80, specificity_pct=90)

    validated = card.model_copy(update={"validation": found})
    validation_record(validated).mkdir(parents=True)
    write_card(tmp_path, validated)

    low, high = (load_model(tmp_path, "cpu").as_score(value, None) for value in (0.29, 0.3))
    assert (low.verdict.is_present, high.verdict.is_present) == (False, True)
    assert (high.evidence, high.checksum) == (Evidence.VALIDATED, card.checksum)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2, "novelty": 1}, "has format 2, and this version reads 1"),
        ({"checksum": "0" * 64}, "does not match its card's checksum"),
        ({"task": "cf_ild"}, "the input of cf_ild must be radiograph"),
        ({"name": "../up"}, "name: String should match"),
        ({"input": {"kind": "prm", "shape": [16, 16, 16]}}, "does not contain the weights of a cprm"),
        ({"input": {"kind": "prm", "shape": [2048, 2048, 2048]}}, "too large"),
    ],
)
def test_an_invalid_card_raises_a_model_error(tmp_path, card, changes, message):
    edit_card(tmp_path, **changes)

    with pytest.raises(ModelError, match=message):
        load_model(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("name", "message"), [("card.json", "not valid JSON"), ("weights.safetensors", "damaged")]
)
def test_a_truncated_or_missing_file_raises_a_model_error(tmp_path, card, name, message):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path, "cpu")
    (tmp_path / name).unlink()
    with pytest.raises(ModelError, match=f"{name} cannot be read"):
        load_model(tmp_path, "cpu")


def test_pickled_weights_are_refused_even_with_the_right_checksum(tmp_path, card):
    content = pickle.dumps(build_network(SPEC).state_dict())
    (tmp_path / "weights.safetensors").write_bytes(content)
    edit_card(tmp_path, checksum=hashlib.sha256(content).hexdigest())

    with pytest.raises(ModelError, match="does not contain the weights"):
        load_model(tmp_path, "cpu")


def test_a_task_takes_its_starter_unless_another_model_or_none_is_chosen(tmp_path, card):
    assert chosen_model_folder("cf_ild", {}).parent.name == "starters"
    assert chosen_model_folder("copd", {"copd": tmp_path}) == tmp_path
    assert chosen_model_folder("cf_ild", {"cf_ild": None}) is chosen_model_folder("copd_ct", {}) is None
    with pytest.raises(ModelError, match="is for copd, and was chosen for cf_ild"):
        chosen_model_folder("cf_ild", {"cf_ild": tmp_path})


def test_a_pictures_input_ignores_brightness_contrast_and_what_lies_in_its_margins():
    spec = InputSpec(kind="radiograph", shape=(64, 64), accepted_views=["PA"], margins=(0.1, 0.2, 0, 0.25))
    picture = np.random.default_rng(0).random((100, 80), np.float32)
    duller = 0.2 + picture / 2
    duller[:10] = 1

    (ours, crop), (theirs, _) = picture_input(picture, spec), picture_input(duller, spec)

    assert crop == (slice(10, 80), slice(0, 60))
    assert ours.shape == (1, 64, 64)
    assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_a_card_needs_no_torch_and_a_copd_score_neither_monai_nor_scikit_learn(tmp_path, card):
    script = """
import sys, pathlib
from analyzers.models.store import chosen_model_folder
folder = chosen_model_folder("copd", {"copd": pathlib.Path(sys.argv[1])})
assert "torch" not in sys.modules
import torch, analyzers.ct.scores
from analyzers.models.inference import load_model
load_model(folder, "cpu").explain(torch.rand(1, 8, 8, 8))
assert not {"monai", "sklearn", "huggingface_hub", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA GPU.")
@pytest.mark.parametrize("task", ["copd", "cf_ild"])
def test_a_starter_scores_the_same_on_cuda_to_two_decimals(task):
    on_cpu, on_cuda = (load_model(chosen_model_folder(task, {}), device) for device in ("cpu", "cuda"))
    batch = torch.rand(8, 1, *on_cpu.card.input.shape, generator=torch.Generator().manual_seed(0))

    assert on_cuda.predict(batch) == pytest.approx(on_cpu.predict(batch), abs=0.005)
    assert on_cuda.explain(batch[0])[0] == pytest.approx(on_cpu.explain(batch[0])[0], abs=0.005)
