"""The whole node, with real worker processes and real peers."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pydicom.uid import generate_uid

from node.config import load_config
from node.service import Node
from node.storage import DataDirectory
from tests.node import tiny
from tests.node.bench import report_of
from tests.peers import LOOPBACK, Serve, free_port, orthanc_and_node, send, wait_for, write_config


def hung_worker(environment):
    pid_file = Path(environment["TINY_PID_FILE"])
    pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text()))
    pid_file.unlink()
    return pid


def is_running(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip() not in ("", "Z")


def test_one_loaded_worker_serves_study_after_study_and_a_dead_destination_delays_no_other(tmp_path, pacs):
    peers = {
        "dead": {"ae_title": "DEAD", "host": LOOPBACK, "port": free_port()},
        "pacs": {"ae_title": "PACS", "host": LOOPBACK, "port": pacs.port},
    }
    config = load_config(write_config(tmp_path, pacs.port, peers=peers, send_to=["dead", "pacs"]))
    studies = [generate_uid(), generate_uid()]
    with Node(config, tiny.ANALYZERS) as node:
        for uid in studies:
            send(node.port, tiny.make_pair(uid))
        wait_for(lambda: {d.StudyInstanceUID for d in pacs.stored if d.Modality == "SR"} == set(studies))
        with pytest.raises(TimeoutError, match=r"still sending"):
            node.wait(studies[0], 0)
        (warning,) = {node.report(uid).results[-1].warnings[0] for uid in studies}

    worker = int(re.search(r"\d+", warning)[0])
    assert worker != os.getpid()
    assert not is_running(worker)


@pytest.mark.parametrize(("order", "reason"), [("crash", "died with exit code -9"), ("hang", "took longer")])
def test_a_worker_that_dies_or_hangs_fails_one_study_and_is_replaced(
    tmp_path, pacs, uid, monkeypatch, order, reason
):
    monkeypatch.setenv("TINY_PID_FILE", str(tmp_path / "worker.pid"))
    limits = {"attempts": 2} if order == "crash" else {"attempts": 1, "analysis_seconds": 3}
    with Node(load_config(write_config(tmp_path, pacs.port, limits=limits)), tiny.ANALYZERS) as node:
        send(node.port, tiny.make_pair(uid, SeriesDescription=order))
        failed = node.wait(uid, 60)
        next_study = generate_uid()
        send(node.port, tiny.make_series(next_study, 2, slices=1) + tiny.make_series(next_study, 3, slices=1))
        assert node.wait(next_study, 60).reason == "There is no CT volume."

    assert failed.state == "failed"
    assert reason in failed.reason
    assert sum("Analysing" in event.message for event in failed.events) == limits["attempts"]


def test_work_survives_a_stop_and_a_kill_at_no_cost(tmp_path, pacs, uid):
    environment, config_file = tiny.installed(tmp_path), write_config(tmp_path, pacs.port)
    with Serve(config_file, environment) as terminated:
        assert set(send(terminated.port, tiny.make_pair(uid, SeriesDescription="hang"))) == {0}
        worker = hung_worker(environment)
        os.killpg(terminated.process.pid, signal.SIGTERM)  # as systemd does
        assert terminated.process.wait(30) == 0
        assert not is_running(worker)

    with Serve(config_file, environment) as killed:
        worker = hung_worker(environment)
        killed.stop(signal.SIGKILL)
        wait_for(lambda: not is_running(worker))
    assert "(attempt 1)" in killed.log

    with Serve(config_file, environment | {"TINY_IS_MENDED": "1"}) as interrupted:
        interrupted.wait_for_log(r"objects sent", 45)  # sooner than the dead node's lease would end
        os.killpg(interrupted.process.pid, signal.SIGINT)  # as a terminal does
        assert interrupted.process.wait(30) == 0
    assert "The node was killed." in interrupted.log
    assert "(attempt 1)" in interrupted.log
    assert report_of(pacs.stored).StudyInstanceUID == uid
    assert "Traceback" not in terminated.log + killed.log + interrupted.log


def test_a_start_sweeps_what_a_crash_left_unrecorded_and_nothing_else(bench, uid):
    bench.receive(tiny.make_series(uid))
    kept, data = bench.stored_files(), DataDirectory(bench.config.data_dir)
    crash = """
import os, sys
from pathlib import Path
from node.storage import DataDirectory
data, (recorded, stray) = DataDirectory(Path(sys.argv[1])), sys.argv[2:]
with data.tentative(recorded, bool), data.tentative(stray, bool), data.create(stray):
    os._exit(0)
"""
    recorded = kept[0].relative_to(data.root)
    subprocess.run(
        [sys.executable, "-c", crash, data.root, recorded, recorded.with_name("x.dcm")], check=True
    )
    assert len(bench.stored_files()) == len(kept) + 1

    with Node(bench.config, tiny.ANALYZERS):
        assert bench.stored_files() == kept
        assert list(data.scratch.iterdir()) == []


def test_the_listening_process_never_imports_torch_with_the_installed_analyzers(tmp_path, uid):
    script = """
import sys
from parenchyma.cli import app
from node.config import load_config
from node.service import Node
from tests.peers import send
with Node(load_config(sys.argv[1])) as node:
    assert send(node.port, sys.argv[2:]) == [0, 0]
    assert any(analyzer.name == "copd_prm" for analyzer in node.site.analyzers)
assert "torch" not in sys.modules
"""
    image = tmp_path / "image.dcm"
    image.write_bytes(tiny.as_bytes(tiny.make_series(uid)[0]))
    command = [sys.executable, "-c", script, write_config(tmp_path, 1, quiet_seconds=60), image, image]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def test_orthanc_gets_held_results_once_released_and_can_send_them_back_without_a_loop(tmp_path, uid):
    files = []
    for index, image in enumerate([*tiny.make_pair(uid), tiny.dose_screen(uid)]):
        files.append(tmp_path / f"{index}.dcm")
        files[-1].write_bytes(tiny.as_bytes(image))
    settings = {"delivery": "hold", "quiet_seconds": 1, "web": {"port": 0, "tokens": {"admin": "hunter2"}}}

    with orthanc_and_node(tmp_path, tiny.installed(tmp_path), **settings) as (orthanc, node):
        orthanc.upload(files)
        orthanc.forward(uid)
        node.wait_for_log("tiny_pair: done")
        assert len(orthanc.series(uid)) == 3
        node.studies("release", uid)
        node.wait_for_log("objects sent")
        (sr,) = [series for series in orthanc.series(uid) if series["Modality"] == "SR"]
        assert orthanc.download(sr["Instances"][0]).PatientName == tiny.PATIENT["PatientName"]
        assert orthanc.study_uids() == [uid]
        orthanc.forward(uid)
        assert re.search(r"State +done", node.studies("show", uid))

    assert len(list(tmp_path.glob("data/images/*/*/*"))) == len(files)
    assert "For two tiny series: their mean density" in node.log
    assert not re.search("Müller|Zoë|SECRET-4711|hunter2", node.log)
