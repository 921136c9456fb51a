"""Real worker processes under a real node."""

import multiprocessing
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import event

from node.config import load_config
from node.errors import StartError
from node.ledger import jobs, queues
from node.ledger.tables import FetchRow
from node.lifecycle import FetchState
from node.service import Node
from node.workers import supervisor
from tests.faults.scripted import Scripted, ct, radiograph
from tests.node import tiny
from tests.peers import send, wait_for, write_config

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "RENEW_SECONDS", 0.2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "wait").touch()

    def start(analyzers=None, **settings):
        analyzers = analyzers or [Scripted(tmp_path)]
        config = load_config(write_config(tmp_path, 1, **({"quiet_seconds": 0} | settings)), analyzers)
        return running.enter_context(Node(config, analyzers))

    with ExitStack() as running:
        yield start


def analysed(node, make, directive=""):
    uid = generate_uid()
    assert set(send(node.port, make(uid, directive))) == {0}
    return node.wait(uid, 60)


def start_endless_job(node, folder, uid):
    """Return the process that is busy with this study until told otherwise."""
    send(node.port, ct(uid, "wait"))
    return int(wait_for(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


def attempts(report):
    return [event.message[-3] for event in report.events if event.message.startswith("Analysing")]


def as_back_fill(node, uid):
    with node.site.ledger.write() as ledger:
        fetch = {"peer": "pacs", "send": False, "is_begun": True, "state": FetchState.RETRIEVED}
        ledger.add(FetchRow(study_uid=uid, due_at=ledger.now, **fetch))


def test_a_radiograph_passes_a_running_ct_in_a_worker_that_starts_only_then(start, tmp_path, uid):
    others, node = set(multiprocessing.active_children()), start()
    first = analysed(node, radiograph)
    busy = start_endless_job(node, tmp_path, uid)
    assert first.reason == f"{busy} None"
    assert len(set(multiprocessing.active_children()) - others) == 1

    quick, threads = analysed(node, radiograph).reason.split()

    assert node.report(uid).state == "analysing"
    assert int(quick) != busy
    assert 1 <= int(threads) <= max(1, os.cpu_count() // 4)


def test_a_running_back_fill_is_paused_for_a_new_ct_and_ends_later_at_no_cost(start, tmp_path, uid):
    node = start()
    as_back_fill(node, uid)
    start_endless_job(node, tmp_path, uid)

    assert analysed(node, ct).state == "declined"

    (tmp_path / "wait").unlink()
    assert attempts(node.wait(uid, 60)) == ["1", "1"]


@pytest.mark.parametrize(
    ("directive", "error"), [("allocate", "MemoryError"), ("lose GPU", "CUDA out of memory")]
)
def test_running_out_of_memory_in_an_analyzer_fails_one_study_after_its_attempts(start, directive, error):
    node = start(limits={"attempts": 2})
    failed = analysed(node, ct, directive)
    assert (failed.state, attempts(failed)) == ("failed", ["1", "2"])
    assert error in failed.reason
    assert analysed(node, ct).state == "declined"


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_worker_outlives_a_hangup_and_is_the_kernels_first_choice_when_memory_runs_out(
    start, tmp_path, uid
):
    node = start()
    worker = start_endless_job(node, tmp_path, uid)
    scores = [int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (os.getpid(), worker)]
    assert scores[1] == min(1000, scores[0] + 500)

    os.kill(worker, signal.SIGHUP)
    (tmp_path / "wait").unlink()

    assert node.wait(uid, 60).reason.split()[0] == str(worker)


def test_results_that_the_ledger_will_not_take_fail_their_study_and_leave_no_file(start, monkeypatch):
    monkeypatch.setattr(jobs, "commit", lambda *arguments: 1 / 0)
    node = start(tiny.ANALYZERS, limits={"attempts": 1}, quiet_seconds=1)
    failed = analysed(node, lambda uid, directive: tiny.make_pair(uid))
    assert "Recording its results raised ZeroDivisionError" in failed.reason
    wait_for(lambda: not list(node.site.data.root.glob("results/**/*.dcm")))


def test_a_running_node_frees_what_is_finished_and_not_what_is_under_way(start, tmp_path, uid):
    node = start(retention={"days": 0}, max_wait_seconds=0.1)
    finished = analysed(node, ct)
    start_endless_job(node, tmp_path, uid)
    wait_for(lambda: len(list(node.site.data.root.glob("images/*/*/*"))) == 1)
    assert [node.report(study).series[0].images for study in (finished.uid, uid)] == [0, 1]


def test_an_idle_node_takes_no_write_lock(start, monkeypatch):
    node, statements, polls = start(), [], []
    has_work = queues.has_work
    monkeypatch.setattr(queues, "has_work", lambda *a, **k: polls.append(1) or has_work(*a, **k))
    with node.site.ledger.read() as ledger:
        event.listen(ledger.get_bind(), "before_cursor_execute", lambda *call: statements.append(call[2]))
    wait_for(lambda: len(polls) >= 4)
    assert statements
    assert "BEGIN IMMEDIATE" not in statements


def test_a_second_node_is_kept_out_before_it_can_take_the_firsts_job_or_files(start, tmp_path, uid):
    node = start()
    start_endless_job(node, tmp_path, uid)
    markers = list(node.site.data.scratch.iterdir())

    with pytest.raises(StartError, match="Another node is using"):
        start()

    assert list(node.site.data.scratch.iterdir()) == markers != []
    (tmp_path / "wait").unlink()
    assert attempts(node.wait(uid, 60)) == ["1"]
