"""A cohort's tables, and runs that are resumed, have workers or are split into shards."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import parenchyma
from analyzers.cores import available_cores
from analyzers.product import VERSION
from parenchyma.cli import app
from parenchyma.tables import Tables
from tests.api.cohorts import REGIONS, ROOT, Instant, rows_in, tables_in, write_studies
from tests.peers import PARENCHYMA

pytestmark = pytest.mark.usefixtures("instant")

PATIENTS = [*(f"P{number}" for number in range(14)), "unfit", "wide", "P14", "P15"]


@pytest.fixture
def scans(tmp_path):
    return write_studies(tmp_path / "scans", PATIENTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def command(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_both_tables_have_the_facts_of_the_study_and_of_each_phase_as_text(tmp_path, out):
    scans = write_studies(tmp_path / "scans", ["P"], AccessionNumber="+1", PatientSex="F")
    parenchyma.analyze(scans, out=out)
    expected = {
        "study_date": "2024-01-02",
        "accession_number": "'+1",
        "age_years": "64",
        "sex": "F",
        "source_path": str(scans / "0000/1.dcm"),
        "manufacturer": "'=Maker",
        "kernel": "B30f",
        "kvp": "",
        "expiration_kvp": "100",
        "release": VERSION,
    }
    rows = rows_in(out / "results.csv") + rows_in(out / "studies.csv")
    assert [{key: row[key] for key in expected} for row in rows] == [expected] * (len(REGIONS) + 1)


def test_every_input_has_one_outcome_and_a_stray_file_has_none(tmp_path, out):
    scans = write_studies(tmp_path / "scans", ["P", "unfit"])
    (scans / "damaged").mkdir()
    for name in ("damaged/1.dcm", "damaged/2.dcm", "cut.zip", "ct.nii.gz", "notes.txt", "0000/notes.txt"):
        (scans / name).write_text("" if name.endswith(".dcm") else "text")

    results = parenchyma.analyze(scans, out=out)

    rows = rows_in(out / "studies.csv")
    assert [(str(Path(row["source_path"]).relative_to(scans)), row["outcome"]) for row in rows] == [
        ("0000/1.dcm", "done"),
        ("0001/1.dcm", "declined"),
        *((name, "unreadable") for name in ("ct.nii.gz", "cut.zip", "damaged")),
    ]
    assert [bool(row["reason"]) for row in rows] == [False, True, True, True, True]
    assert results.outcomes == Counter(row["outcome"] for row in rows)
    assert [{k: "" if v is None else str(v) for k, v in row.items()} for row in results.studies()][
        1:
    ] == rows[1:]


def test_a_map_from_an_earlier_run_among_the_scans_is_not_an_unreadable_scan(scans):
    first = parenchyma.analyze(scans, out=scans / "out")
    (scans / "out" / first.studies()[0]["folder"] / "lungs.nii.gz").touch()
    assert parenchyma.analyze(scans, out=scans / "out").outcomes == first.outcomes


def test_a_folder_of_nifti_files_gets_advice(tmp_path, out):
    (tmp_path / "a.nii.gz").write_text("voxels")
    run = command(tmp_path, "--out", out)
    assert (run.exit_code, "CSV file with the columns id,inspiration,expiration" in run.output) == (3, True)


def test_rows_are_appended_and_the_tables_are_written_anew_only_for_a_new_column(scans, out, monkeypatch):
    run, write, seen, written = Instant.run, Tables.write, [], []

    def look_and_run(self, case):
        seen.append([{row["patient_id"] for row in rows_in(path)} for path in out.glob("*.csv")])
        return run(self, case)

    monkeypatch.setattr(Instant, "run", look_and_run)
    monkeypatch.setattr(
        Tables, "write", lambda self, out: written.append(len(self.records)) or write(self, out)
    )
    parenchyma.analyze(scans, out=out)
    assert seen == [[set(PATIENTS[:count])] * 2 for count in range(len(PATIENTS))]
    assert written == [0, 1, PATIENTS.index("wide") + 1, len(PATIENTS)]


def test_a_restart_repairs_torn_doubled_and_missing_rows_and_analyses_nothing_again(scans, out, instant):
    parenchyma.analyze(scans, out=out)
    whole = tables_in(out)
    for path in out.glob("*.csv"):
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join([*lines[:3], *lines[2:-2], lines[-2][:20]]))
    parenchyma.analyze(scans, out=out)
    assert (tables_in(out), len(instant())) == (whole, len(PATIENTS))


def test_scans_that_were_moved_keep_their_results_and_get_their_new_path(scans, out, instant):
    parenchyma.analyze(scans, out=out)
    moved = scans.rename(scans.with_name("moved"))
    assert parenchyma.analyze(moved, out=out).studies()[0]["source_path"] == str(moved / "0000/1.dcm")
    assert len(instant()) == len(PATIENTS)


def test_a_folder_of_version_0_1_0_is_resumed_in_place_and_its_old_files_are_removed(tmp_path, out):
    (folder := out / "P-b7ab32f1b6").mkdir(parents=True)  # as that version named this study's folder
    (folder / "page-1.png").touch()
    entry = {"status": "done", "objects": [], "pages": [f"{folder.name}/page-1.png"], "maps": {}}
    record = {"fingerprint": "0f", "study": "1.2.10", "patient_id": "P", "reason": None, "results": [entry]}
    (folder / "study.json").write_text(json.dumps(record))
    (out / "results.csv").write_text("patient_id,study,analyzer,status,region\nP,1.2.10,copd_prm,done,\n")

    parenchyma.analyze(write_studies(tmp_path / "scans", ["P"]), out=out)

    assert [path.relative_to(out) for path in out.glob("*/*")] == [Path(folder.name, "study.json")]
    assert {row["analyzer"] for row in rows_in(out / "results.csv")} == {"instant"}


def test_a_shard_leaves_out_what_another_made_with_other_settings_and_says_so(scans, out):
    first = parenchyma.analyze(scans, out=out, shard="1/2", emphysema_hu=-910)
    second = command(scans, "--out", out, "--shard", "2/2")
    left = len(first.studies())
    assert f"Studies left for other shards: {left}." in second.output
    assert (len(rows_in(out / "studies.csv")), tables_in(out)[0]["unfinished_studies"]) == (
        first.unfinished,
        left,
    )


def test_a_shard_with_no_study_exits_0(tmp_path, out):
    scans = write_studies(tmp_path / "scans", ["P"])
    assert [command(scans, "--out", out, "--shard", part).exit_code for part in ("1/2", "2/2")] == [0, 0]


@pytest.mark.parametrize("flag", ["--shard=0/4", "--shard=5/4", "--shard=1", "--shard=a/b", "--workers=0"])
def test_an_impossible_shard_or_number_of_workers_is_bad_usage(tmp_path, out, flag):
    run = command(tmp_path, "--out", out, flag)
    assert (run.exit_code, flag.split("=")[0] in run.output, out.exists()) == (2, True, False)


@pytest.mark.slow
def test_workers_share_the_cores_and_one_that_crashes_fails_only_its_study(
    tmp_path, out, instant, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1000")
    patients = ["A", "crash", "B", "threads", *(f"P{number}" for number in range(available_cores()))]
    archive = shutil.make_archive(tmp_path / "scans", "zip", write_studies(tmp_path / "scans", patients))

    run = command(archive, "--out", out, "--workers", 1000)

    rows = {row["patient_id"]: row for row in rows_in(out / "studies.csv")}
    assert (run.exit_code, list(rows)) == (1, patients)
    assert [row["outcome"] for row in rows.values()][:4] == ["done", "failed", "done", "declined"]
    assert (rows["threads"]["reason"], "died" in rows["crash"]["reason"]) == ("1", True)
    assert rows["A"]["source_path"] == f"{archive}/0000/1.dcm"
    assert sorted(patient for patient, _ in instant()) == sorted(patients)
    assert len({pid for _, pid in instant()}) <= available_cores() + 1


def is_running(pid):
    """A killed process stays listed, in the state Z, until something reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_four_slurm_tasks_with_one_killed_and_restarted_give_the_tables_of_one_run(
    scans, out, tmp_path, instant
):
    lines = [f"{patient},scans/{number:04}" for number, patient in enumerate(PATIENTS)]
    (manifest := tmp_path / "my cohort.csv").write_text("\n".join(["id,path", *lines, "lost,nowhere"]))
    parenchyma.analyze(manifest, out=tmp_path / "one")
    second_shard = parenchyma.analyze(manifest, out=tmp_path / "one", shard="2/4").studies()
    held = [row["patient_id"] for row in second_shard if row["outcome"] != "unreadable"][1]
    (tmp_path / "log").write_text("")
    (hold := tmp_path / f"hold-{held}").touch()

    def start(task, count):
        array = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": count, "SLURM_CPUS_PER_TASK": "2"}
        path = {"PATH": f"{Path(PARENCHYMA).parent}{os.pathsep}{os.environ['PATH']}"}
        script = ["bash", ROOT / "deploy/slurm/analyze.sbatch", "4", manifest, out]
        return subprocess.Popen(script, env=os.environ | array | path, stdout=subprocess.DEVNULL)

    tasks = {task: start(task, "4") for task in "1234"}
    try:
        wait_until(lambda: held in dict(instant()))
        tasks["2"].kill()
        assert [task.wait(120) for task in tasks.values()] == [0, -9, 0, 0]
        wait_until(lambda: not is_running(dict(instant())[held]))
    finally:
        hold.unlink()
    so_far = [row["patient_id"] for row in rows_in(out / "studies.csv")]
    assert (len(so_far), held in so_far) == (len(set(so_far)), False)

    assert start("2", "1").wait(120) == 0
    assert tables_in(out) == tables_in(tmp_path / "one")
    assert Counter(patient for patient, _ in instant()) == Counter([*PATIENTS, held])


@pytest.mark.slow
def test_a_run_that_is_told_to_stop_ends_its_worker_and_brings_result_json_up_to_date(
    scans, out, tmp_path, instant
):
    (hold := tmp_path / "hold-P3").touch()
    arguments = [PARENCHYMA, "analyze", scans, "--out", out, "--workers", "1"]
    run = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: "P3" in dict(instant()))
        run.terminate()
        assert (run.wait(120), is_running(dict(instant())["P3"])) == (143, False)
    finally:
        hold.unlink()
    whole = tables_in(out)[0]
    assert (len(whole["results"]), whole["unfinished_studies"]) == (3, len(PATIENTS) - 3)
