from collections import Counter
from math import log
from types import SimpleNamespace

import pytest
import torch

from analyzers.models.tasks import TASKS
from parenchyma.training.batches import augment, sampling_weights
from parenchyma.training.fitting import compute_loss, learning_rate, training_features
from parenchyma.training.labels import LabelledCase
from parenchyma.training.recipe import Augmentation, Stage, TrainingError, built_in_recipes, read_recipe


def test_each_task_has_its_papers_recipe_and_every_built_in_recipe_reads():
    recipes = {name: read_recipe(name) for name in built_in_recipes()}

    assert all(recipes[task].task == task for task in TASKS)
    assert [recipes[task].input.shape for task in TASKS] == [(32,) * 3, (876, 876), *[(110, 200, 200)] * 2]
    assert [stage.trains for stage in recipes["cf_ild"].stages] == ["head", "all"]


def test_a_recipe_file_gives_only_what_differs_from_its_base(tmp_path):
    (tmp_path / "mine.toml").write_text('\ufeffbase = "cf_ild"\n[input]\nshape = [512, 512]\n')

    recipe = read_recipe(tmp_path / "mine.toml", folds=3)

    assert (recipe.input.shape, recipe.input.accepted_views) == ((512, 512), ("PA",))
    assert (recipe.loss, recipe.folds) == ("focal", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "copd"\nbatchsize = 4', "batchsize: Extra inputs"),
        ('base = "copd"\nimagenet = true', "for radiographs"),
        ('base = "copd"\nstages = [{ learning_rate = 1 }]', "either steps or epochs"),
        ('base = "cf_ild"\nbackbone = "lab/encoder"', "need frozen = true"),
        ('base = "cf_ild"\nfrozen = true', "only the head can be trained"),
        ('base = "cf-ild-starter"\ninput.margins = [0.1, 0, 0, 0]', "takes no margins"),
        ('base = "asthma"', "must be one of"),
        ("base = ", "not valid TOML"),
    ],
)
def test_a_wrong_recipe_names_its_mistake(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)

    with pytest.raises(TrainingError, match=message):
        read_recipe(tmp_path / "mine.toml")


def test_balancing_within_a_column_makes_it_independent_of_the_label():
    cases = [("PA", True)] * 6 + [("pa", False)] * 3 + [("AP", True)] + [("AP", False)] * 9 + [("LL", False)]
    rows = [LabelledCase(0, (), "", label, {"view": view}) for view, label in cases]
    drawn = Counter()

    weights = sampling_weights(rows, read_recipe("cf_ild", balance=True, balance_within=["View"]))

    for (view, label), weight in zip(cases, weights, strict=True):
        drawn[view.upper(), label] += weight
    assert list(drawn.values()) == pytest.approx([3, 3, 1, 1, 0])


@pytest.mark.parametrize(
    ("label", "expected"), [(1, 0.25 * 0.2**2 * -log(0.8)), (0, 0.75 * 0.8**2 * -log(0.2))]
)
def test_focal_loss_is_the_published_one(label, expected):
    loss = compute_loss(torch.tensor([0.8]).logit(), torch.tensor([float(label)]), read_recipe("cf_ild"))

    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_the_plateau_schedule_lowers_the_rate_after_each_epoch_without_a_new_best():
    stage, losses = Stage(epochs=9, learning_rate=1, schedule="plateau"), [5, 5, 3, 3, 4, 4, 4, 3, 2, 2, 9]

    rates = [learning_rate(stage, losses[:step], steps_per_epoch=2) for step in (0, 4, 6, 8, 11)]

    assert rates == pytest.approx([1, 1, 0.9, 0.81, 0.81])


@pytest.mark.parametrize("shape", [(8, 10), (6, 8, 10)])
def test_a_flip_swaps_left_and_right_and_nothing_else(shape):
    one = torch.rand(1, *shape)

    batch = augment(torch.stack([one] * 12), Augmentation(flip=True), torch.Generator().manual_seed(0))

    kept, flipped = ([torch.allclose(each, it, atol=1e-5) for each in batch] for it in (one, one.flip(-1)))
    assert 0 < sum(flipped) == 12 - sum(kept) < 12


@pytest.mark.parametrize(
    ("recipe", "cpu_has_it", "expected"),
    [
        ("copd-starter", True, torch.bfloat16),
        ("copd-starter", False, torch.float32),
        ("copd", True, torch.float32),
    ],
)
def test_bfloat16_is_used_only_if_the_recipe_asks_and_the_cpu_has_it(
    monkeypatch, recipe, cpu_has_it, expected
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_has_it)
    layer, used = torch.nn.Linear(2, 2), []
    layer.register_forward_hook(lambda _layer, _inputs, output: used.append(output.dtype))

    training_features(SimpleNamespace(features=layer), torch.ones(1, 2), read_recipe(recipe))

    assert used == [expected]
