"""The soak command must notice each kind of fault. test_kills.py runs the rounds themselves."""

import json
import subprocess
import sys

import pytest

from benchmarks import soak
from tests.faults.kill_run import RESULT_SET

OBJECTS = [[*kind, f"2.{n}"] for n, kind in enumerate(RESULT_SET)]
GOOD = {
    "kills": ["receiving"],
    "studies": ["1.1"],
    "acknowledged": 18,
    "lost": [],
    "strays": [],
    "objects": [uid for *_, uid in OBJECTS],
    "pacs": {"1.1": OBJECTS},
}


@pytest.mark.parametrize(
    ("change", "round_ends_with", "exit_code", "line"),
    [
        ({}, "true", 0, " 0  faults"),
        ({}, "false", 1, " 1  unfinished rounds"),
        ({"lost": ["3.1"]}, "true", 1, " 1  lost images"),
        ({"pacs": {"1.1": [*OBJECTS, ["SR", "Tiny SR", "2.9"]]}}, "true", 1, " 1  doubled result objects"),
        ({"pacs": {}}, "true", 1, " 4  missing result objects"),
        ({"objects": GOOD["objects"][1:]}, "true", 1, " 1  objects in only one of"),
        ({"strays": ["images/a.dcm"]}, "true", 1, " 1  stray or missing files"),
    ],
)
def test_the_soak_counts_each_fault_and_exits_1(
    tmp_path, monkeypatch, capsys, change, round_ends_with, exit_code, line
):
    def start_run(folder, *arguments):
        (folder / "evidence.json").write_text(json.dumps(GOOD | change))
        return subprocess.Popen([round_ends_with])

    monkeypatch.setattr(soak, "start_run", start_run)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["soak", "--kills", "1"])

    assert soak.main() == exit_code
    assert line in capsys.readouterr().out
