import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from analyzers.models.inference import load_model
from analyzers.protocol import Options
from parenchyma.training.labels import read_labels
from parenchyma.training.preprocessing import cached_samples
from parenchyma.training.trainer import Trainer
from tests.training.lesions import quick_recipe, write_cohort

SLOW = pytest.mark.slow
NETWORKS = [
    pytest.param("copd", 25, {}),
    pytest.param("copd_ct", 25, {"batch_size": 4}, marks=SLOW),
    pytest.param("cf_ild", 25, {"batch_size": 4}, marks=SLOW),
]


def train_and_explain(request, folder, recipe, *, shuffled, unseen):
    """Train, and return the rows of other patients with their scores and heat maps."""
    if recipe.task != "cf_ild":
        request.getfixturevalue("load_arrays")
    labels = write_cohort(folder / "cohort", recipe.input.shape, 40, shuffled=shuffled)
    card = Trainer(recipe, folder / "run", "lesions").train(read_labels(labels))
    rows = read_labels(
        write_cohort(folder / "new", recipe.input.shape, unseen, shuffled=shuffled, prefix="N")
    )
    model = load_model(folder / "run/model", "cpu")
    found = [model.explain(case.load()) for case in cached_samples(rows, card.input, Options(), folder)]
    return card, rows, *map(np.array, zip(*found, strict=True))


@pytest.mark.parametrize(("task", "steps", "changes"), NETWORKS)
def test_a_network_detects_and_localises_planted_lesions_in_unseen_cases(
    request, tmp_path, task, steps, changes
):
    recipe = quick_recipe(task, steps, test_share=0, **changes)
    card, rows, scores, heats = train_and_explain(request, tmp_path, recipe, shuffled=False, unseen=20)
    labels = np.array([row.label for row in rows])

    assert roc_auc_score(labels, scores) >= 0.95
    assert card.figures[0].auc >= 0.9
    centres = np.array([row.extra["centre"].split() for row in rows], float)
    peaks = np.array([np.unravel_index(heat.argmax(), heat.shape) for heat in heats])
    misses = np.linalg.norm(peaks - centres, axis=1)[labels] / heats.shape[1]
    assert np.mean(misses < 0.2) >= 0.8  # the lesion's radius is 0.14, and a feature up to 0.25 wide
    assert heats[~labels].max() < np.median(scores[labels])


@SLOW
@pytest.mark.parametrize(("task", "steps", "changes"), NETWORKS)
def test_with_shuffled_labels_a_network_scores_at_chance(request, tmp_path, task, steps, changes):
    shape = [64, 64] if task == "cf_ild" else [16, 16, 16]
    recipe = quick_recipe(task, steps // 2, test_share=0, input={"shape": shape}, **changes)
    card, rows, scores, _ = train_and_explain(request, tmp_path, recipe, shuffled=True, unseen=60)

    assert roc_auc_score([row.label for row in rows], scores) == pytest.approx(0.5, abs=0.17)
    low, high = card.figures[0].auc_interval
    assert low < 0.5 < high
