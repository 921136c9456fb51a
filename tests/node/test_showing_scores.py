"""What `analyze`, `init` and `serve` say of scores."""

import csv
import json
import re
from dataclasses import replace

import pytest
from pydicom import dcmread

from analyzers.cf_ild import CfIld
from analyzers.models.store import STARTERS, read_card
from node.config import Config, Models
from node.config.peers import DimsePeer
from parenchyma.cli.config_summary import summarize_config
from tests.node import tiny
from tests.node.bench import run


class TwoScoresAlone(tiny.TinyScoreAlone):
    def run(self, case):
        (result,) = super().run(case)
        return [result, replace(result, scores=(replace(result.scores[0], value=0.25),))]


@pytest.fixture
def analyze(tmp_path, uid, monkeypatch):
    for number, image in enumerate(tiny.make_pair(uid)):
        (tmp_path / f"{number}.dcm").write_bytes(tiny.as_bytes(image))

    def with_analyzer(analyzer):
        monkeypatch.setattr("analyzers.pipeline.installed_analyzers", lambda: [analyzer])
        done = run("analyze", *tmp_path.glob("*.dcm"), "--out", tmp_path / "out")
        assert done.exit_code == 0
        results = json.loads((tmp_path / "out" / "result.json").read_text())["results"]
        rows = list(csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines()))
        return " ".join(done.output.split()), results, rows

    return with_analyzer


def test_analyze_gives_scores_in_json_in_the_csv_and_on_the_terminal(analyze):
    said, (result,), (row,) = analyze(tiny.TinyScored())

    both = {"score": 0.625, "checksum": "ab" * 32}
    assert result["scores"] == [
        {"model": "trial", "task": "tiny", "evidence": "research", "finding": None, **both},
        {"model": "proven", "task": "other", "evidence": "validated", "finding": True, **both},
    ]
    cells = [row[f"{task}_{key}"] for task in ("tiny", "other") for key in ("score", "evidence", "finding")]
    assert cells == ["0.625", "research", "", "0.625", "validated", "True"]
    assert re.search(r"Tiny score 0\.62 .* research only.* Other score .* Positive", said)
    assert re.search(r"Report: \S+page-1.png Grad-CAM: \S+tiny-grad-cam.png Grad-CAM: \S+other-grad", said)


def test_results_with_scores_alone_each_get_their_own_page_and_objects(analyze, tmp_path):
    said, results, rows = analyze(TwoScoresAlone())

    assert [row["tiny_score"] for row in rows] == ["0.625", "0.25"]
    assert "Report:" not in said
    for result, figure in zip(results, ("0.62", "0.25"), strict=True):
        capture, sr = (dcmread(tmp_path / "out" / name) for name in result["objects"])
        assert (figure in capture.ImageComments, sr.Modality, result["measurements"]) == (True, "SR", {})
    pages = {(tmp_path / "out" / page).read_bytes() for result in results for page in result["pages"]}
    assert len(pages) == 2


def summary_for_a_radiograph(**settings):
    pacs = {"peers": {"pacs": DimsePeer(ae_title="PACS", host="127.0.0.1", port=1)}, "send_to": ["pacs"]}
    (line,) = [
        line for line in summarize_config(Config(**pacs | settings), [CfIld()]) if "radiograph" in line
    ]
    return line.partition(": ")[2]


def test_the_summary_says_that_a_model_failed_validation(starter_failure):
    assert summary_for_a_radiograph(research_scores=True).endswith(f"cf-ild-starter. {starter_failure}")


def test_the_summary_for_a_radiograph_follows_the_config():
    name = read_card(STARTERS / "cf_ild").name
    score = f"CF-ILD score, by the research model {name}."

    assert summary_for_a_radiograph() == f"no score is sent. Held back: {score}"
    assert summary_for_a_radiograph(research_scores=True) == score
    assert summary_for_a_radiograph(research_scores=[name]) == score
    assert summary_for_a_radiograph(models=Models(cf_ild="off"), research_scores=True).startswith("nothing")
