"""Fifty kills of a real node in each of three fault scenarios, with Orthanc as the PACS. See kill_run.py."""

import json
import os
import re
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.faults.kill_run import (
    FULL_DISK,
    PACS_DOWN,
    PHASES,
    SCENARIOS,
    find_faults,
    possible_scenarios,
    start_run,
)
from tests.node.tiny import SLICES
from tests.peers import system_program

pytestmark = pytest.mark.slow

KILLS, SEED = 50, 20240102


@pytest.fixture(scope="module")
def evidence_of(tmp_path_factory):
    """The runs run side by side, since each mostly keeps one core busy with starting Python."""
    system_program("Orthanc")
    folders, runs = {scenario: tmp_path_factory.mktemp("kills") for scenario in SCENARIOS}, {}

    def evidence_of(scenario):
        if scenario not in runs:
            (pytest.fail if "CI" in os.environ else pytest.skip)("This user cannot make a mount namespace.")
        assert runs[scenario].wait(3600) == 0, (folders[scenario] / "output").read_text()
        return json.loads((folders[scenario] / "evidence.json").read_text())

    with ExitStack() as running:
        for scenario in possible_scenarios():
            runs[scenario] = running.enter_context(start_run(folders[scenario], scenario, KILLS, SEED))
            running.callback(runs[scenario].terminate)
        yield evidence_of


@pytest.fixture(params=SCENARIOS)
def evidence(request, evidence_of):
    return evidence_of(request.param)


def test_fifty_kills_each_found_the_node_receiving_analysing_or_delivering(evidence):
    hits = Counter(evidence["kills"])
    assert [hits[phase] for phase in PHASES] == [17, 17, 16]


def test_no_acknowledged_image_is_lost(evidence):
    assert evidence["acknowledged"] == 2 * SLICES * len(evidence["studies"])
    assert find_faults(evidence)["lost images"] == []


def test_the_pacs_ends_with_exactly_one_result_set_a_study(evidence):
    faults = find_faults(evidence)
    assert faults["doubled result objects"] == faults["missing result objects"] == []
    assert faults["objects in only one of the ledger and the PACS"] == []


def test_no_study_loses_an_attempt_when_the_node_is_killed(evidence):
    assert any("The node was killed." in event for event in evidence["events"])
    assert [event for event in evidence["events"] if re.search(r"failed|abandoned|attempt [^1]", event)] == []


def test_every_file_has_its_row_and_every_row_its_file(evidence):
    assert find_faults(evidence)["stray or missing files"] == []


def test_the_data_directory_is_private_under_a_umask_that_hides_nothing(evidence):
    assert "data/ledger.sqlite-wal" in evidence["modes"]
    assert {name for name, mode in evidence["modes"].items() if mode & 0o077} == set()


def test_the_logs_of_a_whole_run_name_no_patient(evidence):
    assert all(uid in evidence["log"] for uid in evidence["studies"])
    assert not re.search(r"ller\^|Müller|Zoë|SECRET-4711", evidence["log"], re.IGNORECASE)


@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if scenario != PACS_DOWN])
def test_some_kills_fell_between_the_pacs_storing_an_object_and_the_node_noting_it(evidence_of, scenario):
    assert evidence_of(scenario)["stores"] > len(evidence_of(scenario)["objects"])


def test_the_full_disk_stopped_intake_the_ledger_and_a_worker(evidence_of):
    evidence = evidence_of(FULL_DISK)
    assert set(evidence["statuses"]) == {0x0000, 0xA700}
    assert "down to limits.reserve_mb" in evidence["log"]
    assert "database or disk is full" in evidence["log"]
    assert "No space left on device" in evidence["log"]
