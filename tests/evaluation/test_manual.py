"""Runs the commands of the tutorial in docs/models.md."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from analyzers.models.store import read_card
from analyzers.models.tasks import TASKS
from analyzers.phantom.files import write_radiograph
from parenchyma.training.recipe import read_recipe
from tests.evaluation.toys import run
from tests.peers import Receiver, Serve, send, wait_for, write_config

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
PATIENTS_PER_CLASS = int(re.search(r"collect at least (\d+) of each", PAGE)[1])
TINY_RECIPE = """
base = "cf_ild"
input = { shape = [64, 64] }
stages = [{ trains = "head", steps = 30, learning_rate = 0.01 }]
optimizer = "adam"
batch_size = 8
folds = 2
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def write_studies(folder):
    """Write one smooth picture per patient, with a fine mesh over those that have the finding."""
    folder.mkdir()
    lines, random = blocks("csv")[0].splitlines()[:1], np.random.default_rng(0)
    for index in range(2 * PATIENTS_PER_CLASS):
        smooth = Image.fromarray(random.integers(0, 150, (4, 4), np.uint8)).resize((64, 64))
        mesh = np.uint8(60 * (index % 2)) * (np.indices((64, 64)) % 6 < 2).any(axis=0)
        Image.fromarray(np.asarray(smooth) + mesh).save(folder / f"{index}.png")
        lines.append(f"{index}.png,P{index},{index % 2},Room {index % 3}")
    (folder / "labels.csv").write_text("\n".join(lines))


def test_the_tutorials_recipe_is_valid():
    Path("recipe.toml").write_text(blocks("toml")[0])
    assert read_recipe("recipe.toml").stages == read_recipe("cf-ild-starter").stages


@pytest.mark.slow
def test_the_tutorial_ends_with_a_validated_finding_in_the_pacs(tmp_path, store, phantom, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_studies(tmp_path / "studies")
    Path("recipe.toml").write_text(TINY_RECIPE)
    *training, listing, serving = (shlex.split(line)[1:] for line in "".join(blocks("sh")).splitlines())

    for command in training:
        result = run(*command)
        assert result.exit_code == 0, result.output
    figures = json.loads(Path("evaluation/figures.json").read_text())
    assert (figures["evidence"], len(figures["groups"]["scanner"])) == ("validated", 3)
    assert run("evaluate", "our-ild", "run/out_of_fold.csv").exit_code == 2

    with Receiver() as pacs:
        config = write_config(tmp_path, pacs.port, **yaml.safe_load(blocks("yaml")[0]))
        assert re.search(r"our-ild +cf_ild +validated +installed +yes", run(*listing).output)
        assert serving == ["serve", "--config", config.name]
        with Serve(config) as node:
            send(node.port, [write_radiograph(phantom, tmp_path / "new")])
            (report,) = wait_for(lambda: [each for each in pacs.stored if each.Modality == "SR"], 120)

    values = " ".join(str(element.value) for element in report.iterall() if element.VR != "SQ")
    assert read_card(store / "our-ild").checksum in values
    assert TASKS["cf_ild"].finding.meaning in values
