import json
import shlex

import pytest
from typer.testing import CliRunner

from parenchyma.cli import app
from parenchyma.display import progress_bars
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
    assert trained.output.index("cannot validate the model") < trained.output.index("Preprocessing")
    assert "Training: 6 of 6" in trained.output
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
        (["--column", "label"], "Give each --column once"),
        (["--column", "label=ILD"], "from 'ILD', and no columns have that title"),
        (["--from", "nowhere"], "No model is named 'nowhere'"),
    ],
)
def test_bad_usage_exits_with_2_and_an_explanation(command, words, message):
    result = parenchyma(*command, *words)

    assert (result.exit_code, message in result.stderr) == (2, True), result.output


@pytest.mark.slow
def test_train_and_evaluate_take_a_files_own_column_titles(tmp_path, command):
    labels = command[1]
    labels.write_text(labels.read_text().replace("path,patient,label", "File,Patient ID,ILD"))
    columns = "--column", "path=File", "--column", "label=ild"

    refused = parenchyma(*command).stderr

    assert "--column path=TITLE --column label=TITLE. Its columns are 'File', 'Patient ID', 'ILD'" in refused
    assert parenchyma(*command, *columns).exit_code == 0
    assert (
        "was trained on 9 of these" in parenchyma("evaluate", command[-1] / "model", labels, *columns).stderr
    )


def test_piped_progress_gives_the_time_left_in_a_few_lines(monkeypatch, capsys):
    now_s = 0
    monkeypatch.setattr("rich.console.monotonic", lambda: now_s)

    with progress_bars() as advance:
        for step in range(1, 61):
            now_s = 60 * step
            advance("Training", step, 60)

    lines = capsys.readouterr().err.splitlines()
    assert lines[:2] == ["Training: 1 of 60", "Training: 3 of 60, about 0:57:00 left"]
    assert lines[-1] == "Training: 60 of 60"
    assert len(lines) < 16
