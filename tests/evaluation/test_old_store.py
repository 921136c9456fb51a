"""store_0_1_0 is a model store that version 0.1.0 wrote, with one validated copy of the COPD starter."""

import shutil
from pathlib import Path

import pytest
import torch

from analyzers.models.inference import load_model
from analyzers.models.store import (
    STARTERS,
    WEIGHTS,
    find_model,
    read_card,
    require_usable_model,
    validation_record,
)
from parenchyma.training.labels import LabelledCase
from parenchyma.training.model_folder import trained_on


@pytest.fixture
def old_model(store):
    shutil.copytree(Path(__file__).with_name("store_0_1_0"), store)
    shutil.copy(STARTERS / "copd" / WEIGHTS, store / "site-copd")  # so that the repository has them only once
    return find_model("site-copd")


def case(patient, content):
    (path := Path(f"{patient}.dcm")).write_text(content)
    return LabelledCase(2, (path,), patient, True)


def test_an_old_model_is_still_validated_and_gives_the_same_score(old_model):
    batch = torch.full((1, 1, 32, 32, 32), 0.125)
    batch[:, :, 24:] = 0.5

    model = load_model(require_usable_model(old_model, "copd"), "cpu")

    assert model.card.evidence == "validated"
    assert model.predict(batch) == pytest.approx([0.408014], abs=1e-4)


def test_old_rosters_still_recognise_their_patients_by_id_and_by_file_content(old_model):
    by_id, by_content = case("Training-1", "other"), case("renamed", "training-1")
    tuning, new = case("tuning-1", "other"), case("new", "other")
    rows = [by_id, by_content, tuning, new]

    assert trained_on(old_model, rows) == [by_id, by_content]
    assert trained_on(validation_record(read_card(old_model)), rows) == [tuning]
