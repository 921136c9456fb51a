"""`analyze` takes its thresholds from its flags, then from the config."""

import pytest
from typer.testing import CliRunner

from analyzers.thresholds import Thresholds
from parenchyma.cli import app


@pytest.fixture
def analyze(tmp_path, monkeypatch):
    """Return the command's outcome, and the thresholds that it would have analysed with."""
    used = []
    monkeypatch.setattr(
        "parenchyma.api.run_cohort", lambda _, __, options, ___: used.append(options.thresholds) or []
    )
    (config := tmp_path / "node.yaml").write_text("emphysema_hu: -960\ntrapping_hu: -900\n")

    def run(flags):
        arguments = [str(config) if each == "FILE" else each for each in flags.split()]
        return CliRunner().invoke(app, ["analyze", str(tmp_path), "--out", str(tmp_path), *arguments]), used

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (-950, -856)),
        ("--emphysema-hu -910 --trapping-hu -850", (-910, -850)),
        ("--config FILE", (-960, -900)),
        ("--config FILE --emphysema-hu -950", (-950, -900)),
    ],
)
def test_a_flag_wins_over_the_config(analyze, flags, expected):
    assert analyze(flags)[1] == [Thresholds(*expected)]


@pytest.mark.parametrize(
    "flags", ["--emphysema-hu 950", "--trapping-hu 0", "--config FILE --emphysema-hu -890"]
)
def test_an_impossible_threshold_is_bad_usage(analyze, flags):
    outcome, used = analyze(flags)
    assert (outcome.exit_code, "threshold" in outcome.output, used) == (2, True, [])
