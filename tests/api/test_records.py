"""A study's record: what the terminal and the tables show of it, and when a resumed run reuses it."""

import csv
import json

import pytest

from analyzers.dicom.studies import find_studies
from analyzers.protocol import Options
from analyzers.thresholds import Thresholds
from parenchyma import output_folder
from parenchyma.display import show_record
from parenchyma.output_folder import StudyFolder, StudyRecord
from parenchyma.tables import Tables
from sr_templates.types import Policy
from tests.node import tiny


def entry(analyzer, status, **values):
    """As version 0.1.0 wrote it, with no `parameters`."""
    lists = ("warnings", "notes", "lifted_limits", "scores", "score_summaries", "pages")
    empty = {key: [] for key in lists} | {key: {} for key in ("measurements", "quality", "inputs")}
    return {"analyzer": analyzer, "status": status, "reason": None, "summary": None} | empty | values


NO_PAIR = entry("copd_prm", "declined", reason="No expiration.")


@pytest.fixture
def shown(tmp_path, capsys):
    def show(*results):
        record = StudyRecord("", "1.2", "P", None, list(results))
        Tables([record]).write(tmp_path)
        show_record(record, tmp_path, Thresholds(emphysema_hu=-930), in_full=True)
        assert json.loads((tmp_path / "result.json").read_text())["results"] == list(results)
        with (tmp_path / "results.csv").open(encoding="utf-8") as file:
            rows = [(row["analyzer"], row["status"]) for row in csv.DictReader(file)]
        return " ".join(capsys.readouterr().out.split()), rows

    return show


@pytest.mark.parametrize("status", ["done", "declined", "failed"])
def test_a_decline_followed_by_a_fallbacks_result_is_only_in_result_json(shown, status):
    radiograph = entry("cf_ild", "declined", reason="It is lateral.")
    output, rows = shown(radiograph, NO_PAIR, entry("lung_density", status))
    assert rows == [("cf_ild", "declined"), ("lung_density", status)]
    assert output == f"Patient P, study 1.2 cf_ild: declined It is lateral. lung_density: {status}"


def test_the_table_names_a_custom_threshold_and_shows_a_figure_that_only_the_whole_lung_has(shown):
    side = {"haa_pct": 3.0, "laa930_pct": 7.25, "laa950_pct": 2.0, "jacobian": 1.5}
    whole = side | {"sample_laa856_pct": 20.0, "dense_lung_ml": 220.0}
    measurements = {"whole_lung": whole, "right_lung": side}
    details = {"parameters": ["Emphysema is −930 HU."], "lifted_limits": ["The slices are thick."]}

    output, _ = shown(entry("lung_density", "done", measurements=measurements, **details))

    for words in (
        "LAA-930 7.2 % 7.2 %",
        "LAA-856, sample 20.0 % –",
        "Dense, not counted 220 mL –",
        "HAA: high-attenuation area",
        "Emphysema is −930 HU.",
        "Caveat: analysed with --force, outside the usual limits. The slices are thick.",
    ):
        assert words in output
    assert "jacobian" not in output


def test_a_record_is_reused_only_for_the_same_thresholds_and_analyzers(tmp_path, monkeypatch):
    (tmp_path / "dose.dcm").write_bytes(tiny.as_bytes(tiny.dose_screen("1.2")))
    (study,) = find_studies([tmp_path])

    def folder(**options):
        return StudyFolder(study, tmp_path / "out", Options(**options), Policy())

    folder().save(record := folder().analyze())
    assert folder().current_record() == record
    assert folder(thresholds=Thresholds(emphysema_hu=-910)).current_record() is None
    one_more = (*output_folder.installed_analyzers(), tiny.TinyPair())
    monkeypatch.setattr(output_folder, "installed_analyzers", lambda: one_more)
    assert folder().current_record() is None
