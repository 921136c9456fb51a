import json
import shlex

import pytest
from typer.testing import CliRunner

from parenchyma.cli import app
from tests.training.lesions import write_cohort

pytestmark = pytest.mark.usefixtures("load_arrays")


def parenchyma(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def command(tmp_path):
    labels = write_cohort(tmp_path / "cohort", (8, 8, 8), patients=12)
    (tmp_path / "small.toml").write_text('base = "copd"\nbatch_size = 4\ninput.shape = [8, 8, 8]')
    recipe = ["--recipe", tmp_path / "small.toml", "--steps", 2, "--folds", 2]
    return ["train", labels, *recipe, "--out", tmp_path / "my runs/first"]


def test_train_ends_with_the_command_that_evaluates_its_test_patients(tmp_path, command):
    (tmp_path / "cohort/MRN3-0.npy").write_text("unfit")

    trained = parenchyma(*command)

    assert trained.exit_code == 0, trained.output
    assert "Cases declined: 1 with the finding, 0 without" in trained.output
    assert "MRN" not in trained.output
    card = json.loads((tmp_path / "my runs/first/model/card.json").read_text())
    assert (card["name"], card["training"]["recipe"]["stages"][0]["steps"]) == ("first", 2)
    evaluated = parenchyma(*shlex.split(trained.stdout.splitlines()[-1])[1:])
    assert evaluated.exit_code == 0, evaluated.output
    assert "already contains a finished model" in parenchyma(*command).output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--task", "asthma"], "There is no recipe asthma"),
        (["--input", "ct"], "the input of copd must be prm or"),
        (["--name", "a b"], "cannot be named 'a b'"),
        (["--name", "off"], "cannot be named 'off'"),
        (["--from", "nowhere"], "No model is named 'nowhere'"),
    ],
)
def test_bad_usage_exits_with_2_and_an_explanation(command, words, message):
    result = parenchyma(*command, *words)

    assert (result.exit_code, message in result.stderr) == (2, True), result.output
