"""What a model's roster and card record about its training data."""

from pathlib import Path

import pytest

from parenchyma.training.model_folder import content_digest, lacks_roster
from parenchyma.training.recipe import read_recipe
from tests.evaluation.toys import run, two_classes, write_toy

TINY_RECIPE = """
base = "copd"
input = { shape = [8, 8, 8] }
stages = [{ steps = 1, learning_rate = 0.001 }]
batch_size = 2
folds = 2
test_share = 0
"""


def test_a_folder_of_links_has_the_digest_of_the_linked_files():
    for name in "ab":
        Path(f"archive/{name}").mkdir(parents=True)
        Path(f"archive/{name}/slice").write_text(name)
        Path(name).mkdir()
        Path(name, "series").symlink_to(f"../archive/{name}")
        Path(name, "broken").symlink_to("nowhere")

    assert content_digest(Path("a")) == content_digest(Path("archive/a")) != content_digest(Path("b"))


def test_a_recipe_inherits_a_starters_settings_but_not_its_description_of_the_data():
    Path("ours.toml").write_text('base = "copd-starter"')

    ours, starters = read_recipe("ours.toml"), read_recipe("copd-starter")

    assert (ours.public_data, ours.basis, ours.caveats, ours.credit) == (False, "", (), "")
    assert ours.stages == starters.stages
    assert starters.public_data


@pytest.mark.parametrize(("recipe", "warns"), [("copd-starter", True), ("copd", False)])
def test_train_warns_about_public_data_before_reading_the_labels(recipe, warns):
    result = run("train", "absent.csv", "--task", recipe, "--out", "run")
    assert ("the roster will list no patient IDs" in result.output) == warns


@pytest.mark.slow
@pytest.mark.usefixtures("toy_cases")
@pytest.mark.parametrize(("source", "is_unknown"), [("imported", True), ("starters/copd", False)])
def test_a_missing_roster_is_inherited_unless_it_is_a_starters(tmp_path, monkeypatch, source, is_unknown):
    monkeypatch.setattr("analyzers.models.store.STARTERS", tmp_path / "starters")
    Path("tiny.toml").write_text(TINY_RECIPE)
    labels, first = two_classes("training", 4, 4, 2), write_toy(tmp_path / source)

    result = run("train", labels, "--recipe", "tiny.toml", "--from", first, "--out", "run")

    assert result.exit_code == 0, result.output
    assert lacks_roster(Path("run/model")) == is_unknown
