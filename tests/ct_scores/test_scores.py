from dataclasses import replace

import numpy as np
import pytest
import torch

from analyzers.ct import prm
from analyzers.ct.registered_pair import MeasuredPair
from analyzers.ct.scores import pair_inputs, with_scores
from analyzers.dicom.instances import Patient
from analyzers.dicom.studies import Study, find_studies
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.models.card import Card, InputSpec
from analyzers.models.inference import Model, build_network, load_model
from analyzers.models.store import STARTERS, WEIGHTS, read_card
from analyzers.pipeline import analyze
from analyzers.protocol import Case, Options
from analyzers.results import Evidence, Result, Status
from analyzers.volume_files import write_map
from parenchyma.training.model_folder import write_model
from parenchyma.training.preprocessing import load_pair, load_volume
from parenchyma.training.recipe import read_recipe
from tests.chests import phase_of

MEASURED = Result("copd_prm", "1", Status.DONE, warnings=("Earlier.",))


@pytest.fixture(scope="module")
def pair(phantom):
    """The phantom's true PRM, which avoids a slow registration."""
    inspiration = phase_of(phantom.inspiration, phantom.lungs)
    hu, classes = inspiration.lung_hu, inspiration.lung_voxels(torch.from_numpy(phantom.prm))
    return MeasuredPair(inspiration, None, None, prm.ResponseMap(hu, hu, None, classes), {})


@pytest.fixture
def write_untrained_model(tmp_path):
    """Write a small model with random weights, and return its folder."""

    def write(task, kind):
        torch.manual_seed(0)
        card = Card(name=task, task=task, input=InputSpec(kind=kind, shape=(16, 24, 24)), basis="Nothing.")
        write_model(tmp_path / task, card, build_network(card.input).state_dict())
        return tmp_path / task

    return write


def scored(pair, **models):
    case = Case(Study("1.2.3", Patient(), ()), Options(models=models), lambda stage: None)
    return with_scores(MEASURED, pair_inputs(pair), case)


def with_emphysema(pair, lesion):
    """Return the pair with emphysema where `lesion` is true, and normal lung elsewhere."""
    classes = torch.where(torch.as_tensor(lesion), prm.EMPHYSEMA, prm.NORMAL) * (
        pair.response.classes != prm.EXCLUDED
    )
    return replace(pair, response=replace(pair.response, classes=classes.byte()))


def test_the_starters_score_and_heat_map_are_high_with_disease_and_low_without(pair):
    (diseased,), (healthy,) = scored(pair).scores, scored(with_emphysema(pair, False)).scores

    assert healthy.value < 0.2 < 0.7 < diseased.value
    assert healthy.attention.values.max() < 0.2 < 0.7 < diseased.attention.values.max()


def test_the_starter_is_small_and_says_that_it_was_trained_on_simulated_lungs():
    card = read_card(STARTERS / "copd")

    assert card.evidence is Evidence.RESEARCH
    assert "only simulated lungs" in card.basis
    assert sum(path.stat().st_size for path in (STARTERS / "copd").iterdir()) < 5e6


def test_the_starters_card_matches_its_recipe():
    card = read_card(STARTERS / "copd")
    recipe = read_recipe("copd-starter")

    assert (card.input, card.basis) == (recipe.input, recipe.basis)
    assert card.training.recipe["stages"] == recipe.model_dump(mode="json")["stages"]


@pytest.mark.parametrize(("side", "height"), [(RIGHT, 0.92), (LEFT, 0.92), (RIGHT, 0.3)])
def test_the_heat_map_peaks_on_a_planted_lesion_in_patient_coordinates(pair, side, height):
    inspiration = pair.inspiration
    places_mm = inspiration.cropped.grid.to_lps_mm(inspiration.in_lung.nonzero())
    in_side_mm = places_mm[inspiration.lung_voxels(inspiration.lungs).numpy() == side]
    level = np.abs(in_side_mm[:, 2] - np.quantile(in_side_mm[:, 2], height)) < 3
    centre_mm, radius_mm = in_side_mm[level].mean(0), 35

    (score,) = scored(with_emphysema(pair, np.linalg.norm(places_mm - centre_mm, axis=1) < radius_mm)).scores

    heat, grid = score.attention.values, score.attention.grid
    peak_mm = grid.to_lps_mm(np.unravel_index(heat.argmax(), heat.shape))
    assert np.linalg.norm(peak_mm - centre_mm) < radius_mm
    assert (peak_mm[0] < 0) == (side == RIGHT)


def test_the_chosen_models_are_the_ones_that_score(pair, write_untrained_model):
    models = {
        "copd": write_untrained_model("copd", "in_ex"),
        "emphysema_ct": write_untrained_model("emphysema_ct", "ct"),
    }

    assert [score.model for score in scored(pair, **models).scores] == ["copd", "emphysema_ct"]
    assert scored(pair, copd=None) == MEASURED


def test_a_damaged_model_loses_only_its_own_score_and_logs_the_cause(pair, write_untrained_model, caplog):
    models = {"copd": write_untrained_model("copd", "prm"), "copd_ct": write_untrained_model("copd_ct", "ct")}
    (models["copd"] / WEIGHTS).write_bytes(b"cut short")

    result = scored(pair, **models)

    assert result.status is Status.DONE
    assert [score.task for score in result.scores] == ["copd_ct"]
    earlier, warning = result.warnings
    assert earlier == "Earlier."
    assert warning == "COPD score: not computed, but the measurements are unaffected."
    assert "checksum" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(  # torch reports a cuDNN error as a plain RuntimeError
    ("error", "is_worth_retrying"), [(MemoryError, True), (RuntimeError, True), (ValueError, False)]
)
def test_the_measurements_are_kept_when_a_network_fails_and_the_errors_type_decides_on_a_retry(
    phantom_folder, write_untrained_model, monkeypatch, caplog, error, is_worth_retrying
):
    def explain(self, values):
        raise error("out of memory")

    monkeypatch.setattr(Model, "explain", explain)
    (study,) = find_studies([phantom_folder / "inspiration"])
    analysis = analyze(study, Options(models={"copd_ct": write_untrained_model("copd_ct", "ct")}))
    result = analysis.results[-1]

    assert analysis.is_worth_retrying is is_worth_retrying
    assert (result.status, result.scores) == (Status.DONE, ())
    assert result.measurements["whole_lung"]["laa950_pct"] > 0
    assert result.warnings[-1].endswith(": not computed, but the measurements are unaffected.")
    assert f"{error.__name__}: out of memory" in caplog.text


@pytest.mark.slow
def test_a_pair_is_scored_on_the_inputs_that_training_reads(phantom_folder, write_untrained_model, tmp_path):
    options = Options(maps=True, models={"copd_ct": write_untrained_model("copd_ct", "ct")})
    (result,) = analyze(find_studies([phantom_folder])[0], options).results
    write_map(result.findings.maps["prm"], tmp_path / "prm.nii.gz")

    assert [score.task for score in result.scores] == ["copd", "copd_ct"]
    copd, copd_ct = result.scores
    for score, folder, load, path in [
        (copd, STARTERS / "copd", load_pair, tmp_path / "prm.nii.gz"),
        (copd_ct, options.models["copd_ct"], load_volume, phantom_folder),
    ]:
        model = load_model(folder)
        value, heat = model.explain(load([path], model.card.input, Options()).input)
        assert value == pytest.approx(score.value, abs=1e-5)
        assert result.findings.maps[f"{score.task}_attention"].values == pytest.approx(heat, abs=1e-4)


@pytest.mark.slow
def test_a_single_inspiration_gets_the_voxresnet_scores(phantom_folder, write_untrained_model):
    models = {task: write_untrained_model(task, "ct") for task in ("copd_ct", "emphysema_ct")}
    result = analyze(find_studies([phantom_folder / "inspiration"])[0], Options(models=models)).results[-1]

    assert result.analyzer == "lung_density"
    assert [score.task for score in result.scores] == ["copd_ct", "emphysema_ct"]
    assert not result.findings.maps
