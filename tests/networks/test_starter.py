import numpy as np
import pytest
from PIL import Image

from analyzers.models.inference import load_model
from analyzers.models.store import STARTERS, WEIGHTS, read_card
from analyzers.radiograph.scoring import picture_input
from parenchyma.training.labels import read_labels
from parenchyma.training.model_folder import trained_on
from parenchyma.training.preprocessing import load_radiograph
from parenchyma.training.recipe import read_recipe
from parenchyma.training.splits import choose_test_patients, filter_rows

STARTER = STARTERS / "cf_ild"


def score(path):
    model = load_model(STARTER, "cpu")
    picture = load_radiograph(path, model.card.input)
    return float(model.predict(picture_input(picture, model.card.input)[0][None])[0])


def test_the_cf_ild_starters_card_matches_its_recipe_and_states_its_limits():
    card, recipe = read_card(STARTER), read_recipe("cf-ild-starter")
    settings = recipe.model_dump(mode="json") | {"only": list(recipe.only)}

    assert card.training.recipe.items() <= settings.items()
    assert (card.input, card.basis, card.evidence) == (recipe.input, recipe.basis, "research")
    assert "is not CF-ILD" in card.basis
    assert (STARTER / WEIGHTS).stat().st_size < 20e6


@pytest.mark.real_scans
def test_the_cf_ild_starter_reaches_its_cards_auc_on_patients_it_never_saw(shared):
    from sklearn.metrics import roc_auc_score

    rows, recipe = read_labels(shared / "data/cxr/nih/labels.csv"), read_recipe("cf-ild-starter")
    used, test_patients = filter_rows(rows, recipe), choose_test_patients(rows, recipe)
    test = [row for row in used if row.patient in test_patients]

    auc = roc_auc_score([row.label for row in test], [score(row.paths[0]) for row in test])

    assert trained_on(STARTER, used) == [row for row in used if row.patient not in test_patients]
    assert auc == pytest.approx(read_card(STARTER).figures[0].auc, abs=0.002)


@pytest.mark.real_scans
@pytest.mark.parametrize("name", ["chest-fuji", "chest-nih-jpeg", "chest-philips-jpeg2000"])
def test_a_dicom_and_a_256_pixel_picture_of_it_score_alike(shared, tmp_path, name):
    path = shared / f"data/cxr/dicom/{name}.dcm"
    picture = Image.fromarray(
        (255 * load_radiograph(path, read_card(STARTER).input)).round().astype(np.uint8)
    )
    picture.resize((256, 256), Image.Resampling.LANCZOS).save(tmp_path / "small.png")

    assert score(tmp_path / "small.png") == pytest.approx(score(path), abs=0.06)
