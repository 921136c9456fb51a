import numpy as np
import pytest

from analyzers.models.store import STARTERS, WEIGHTS, read_card
from benchmarks.cf_ild_resampling import COPIES, FILMS, MAX_CHANGE, score_changes
from parenchyma.training.model_folder import trained_on
from parenchyma.training.recipe import read_recipe
from tools.cf_ild_starter import RUN_SETTINGS, auc_figures, is_test_patient, read_films, score_films

STARTER = STARTERS / "cf_ild"


def test_the_cf_ild_starters_card_matches_its_recipe_and_states_its_limits():
    card, recipe = read_card(STARTER), read_recipe("cf-ild-starter", **RUN_SETTINGS)
    settings = recipe.model_dump(mode="json") | {"only": list(recipe.only)}

    assert card.training.recipe.items() <= settings.items()
    assert (card.input, card.basis, card.evidence) == (recipe.input, recipe.basis, "research")
    assert "is not CF-ILD" in card.basis
    assert (STARTER / WEIGHTS).stat().st_size < 6e6


@pytest.mark.real_scans
def test_the_cf_ild_starter_reaches_a_cards_auc_on_patients_it_never_saw(shared):
    test = [film for film in read_films(shared / "data") if is_test_patient(film.patient)]

    scored = score_films(STARTER, [film for film in test if film.extra["radiologists"]])

    [figure] = auc_figures([(each.film, each.score) for each in scored], (), "NIH test patients")
    [on_card] = [each for each in read_card(STARTER).figures if each.measured_on == figure.measured_on]
    assert trained_on(STARTER, test) == []
    assert figure.auc == pytest.approx(on_card.auc, abs=0.005)


@pytest.mark.real_scans
@pytest.mark.parametrize("name", FILMS)
def test_a_dicom_and_its_256_pixel_copies_score_alike(shared, name):
    changes = score_changes(STARTER, shared / f"data/cxr/dicom/{name}.dcm", COPIES)

    assert np.abs(changes).max() <= MAX_CHANGE
