"""A GPU that is missing, unusable or out of memory. Torch is patched, so these tests need no real GPU."""

import os
from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch
from pydicom.uid import generate_uid
from typer.testing import CliRunner

from analyzers.devices import WORKER_NUMBER, NoGpuError, choose_device, retest_device
from node.config import load_config
from node.errors import ConfigError
from node.service import Node
from node.workers import supervisor
from parenchyma import workers
from parenchyma.cli import app
from tests.faults.scripted import NO_KERNEL, FailingScore, NamesItsGpu, OnPatchedGpu, ct, patch_gpu
from tests.faults.test_workers import analysed, attempts
from tests.node import tiny
from tests.peers import LOOPBACK, send, wait_for, write_config

WEB = {"port": 0, "tokens": {"tester": "t" * 32}}


@pytest.fixture
def gpu_fault(tmp_path, monkeypatch):
    """Every kernel fails for as long as this file exists."""
    (path := tmp_path / "gpu-fault").touch()
    patch_gpu(path, monkeypatch.setattr)
    retest_device("cpu")
    yield path
    retest_device("cpu")


@pytest.fixture
def two_gpus(gpu_fault, monkeypatch):
    gpu_fault.unlink()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_SECONDS", 0.2)

    def start(analyzer, **settings):
        config = load_config(write_config(tmp_path, 1, quiet_seconds=0, web=WEB, **settings), [analyzer])
        return running.enter_context(Node(config, [analyzer]))

    with ExitStack() as running:
        yield start


def health(node):
    return httpx.get(f"http://{LOOPBACK}:{node.web_port}/healthz", trust_env=False)


def check(folder, **settings):
    return CliRunner().invoke(
        app, ["check", "--no-echo", "--config", str(write_config(folder, 1, **settings))]
    )


def test_auto_uses_the_cpu_and_says_why_once_if_the_gpu_runs_no_kernel(gpu_fault, caplog):
    assert [choose_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count(NO_KERNEL) == 1


def test_auto_is_silent_on_a_machine_with_no_gpu(gpu_fault, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (choose_device("auto").type, caplog.text) == ("cpu", "")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_that_runs_a_kernel_is_used(gpu_fault, name):
    gpu_fault.unlink()
    assert choose_device(name).type == "cuda"


@pytest.mark.parametrize(
    ("name", "worker", "chosen"),
    [
        ("cuda:1", None, "cuda:1"),
        ("cuda:0", "1", "cuda:0"),
        ("auto", "1", "cuda:1"),
        ("cuda", "2", "cuda:0"),
        ("cuda", None, "cuda"),
        ("cpu", "1", "cpu"),
    ],
)
def test_an_index_names_the_gpu_and_otherwise_workers_take_turns(two_gpus, monkeypatch, name, worker, chosen):
    if worker:
        monkeypatch.setenv(WORKER_NUMBER, worker)
    assert str(choose_device(name)) == chosen


@pytest.mark.parametrize("name", ["cuda:2", "cuda:256"])  # torch reads the second as cuda:0
def test_a_gpu_that_does_not_exist_is_an_error_that_lists_those_that_do(two_gpus, name):
    with pytest.raises(NoGpuError, match=f"{name}, which does not exist.*cuda:0, cuda:1"):
        choose_device(name)


def test_a_gpu_is_tested_once_until_a_new_test_is_asked_for(two_gpus, gpu_fault):
    assert choose_device("auto").type == "cuda"
    gpu_fault.touch()
    assert choose_device("auto").type == "cuda"
    retest_device("auto")
    assert choose_device("auto").type == "cpu"


def test_the_config_takes_an_index_and_check_tests_that_gpu(two_gpus, tmp_path):
    assert check(tmp_path, device="cuda:1").exit_code == 0
    run = check(tmp_path, device="cuda:2")
    assert (run.exit_code, "does not exist" in run.output) == (1, True)
    with pytest.raises(ConfigError, match="cuda:N"):
        load_config(write_config(tmp_path, 1, device="cuda:one"))


@pytest.mark.parametrize("command", ["analyze", "train", "evaluate"])
def test_each_command_refuses_a_name_that_is_no_device(command):
    run = CliRunner().invoke(app, [command, "--device", "cuda:-1"])
    assert (run.exit_code, "'cuda:-1' is not one of" in run.output) == (2, True)


@pytest.mark.slow
def test_a_cohorts_workers_are_numbered_and_a_new_one_takes_the_place_of_a_dead_one(monkeypatch):
    class NumberedFolder:  # local, so that it is pickled by value and the workers do not import torch
        def __init__(self, crashes=False):
            self._crashes = crashes

        def analyze(self):
            return os._exit(1) if self._crashes else os.environ[WORKER_NUMBER]

        def failed_record(self, reason):
            return "crashed"

    started, new_pool = [], workers._new_pool
    monkeypatch.setattr(workers, "available_cores", lambda: 2)
    monkeypatch.setattr(workers, "_new_pool", lambda env: started.append(env[WORKER_NUMBER]) or new_pool(env))
    monkeypatch.setattr(workers, "wait", lambda futures, return_when: wait(futures))
    folders = [NumberedFolder(), NumberedFolder(crashes=True), NumberedFolder(), NumberedFolder()]
    answers = sorted(answer for _, answer in workers.analyze_in_workers(folders, 2))
    assert (started, answers) == (["0", "1", "1"], ["0", "0", "1", "crashed"])


@pytest.mark.slow
def test_a_nodes_workers_are_spread_over_the_gpus(start, tmp_path):
    node = start(NamesItsGpu(tmp_path / "gpu-fault", gpus=2), workers=2)
    send(node.port, ct(generate_uid()) + ct(generate_uid()))
    wait_for(lambda: len(list(tmp_path.glob("device *"))) == 2, 120)
    assert {path.name.split()[1] for path in tmp_path.glob("device *")} == {"cuda:0", "cuda:1"}


def test_cuda_is_an_error_that_names_the_cause(gpu_fault):
    with pytest.raises(NoGpuError, match=NO_KERNEL):
        choose_device("cuda")


def test_analyze_refuses_a_gpu_that_runs_no_kernel(gpu_fault, tmp_path):
    run = CliRunner().invoke(
        app, ["analyze", str(tmp_path), "--out", str(tmp_path / "out"), "--device", "cuda"]
    )
    assert run.exit_code == 2
    assert NO_KERNEL in " ".join(run.output.replace("│", " ").split())


def test_check_fails_until_the_gpu_works(gpu_fault, tmp_path):
    run = check(tmp_path, device="cuda")
    assert (run.exit_code, NO_KERNEL in run.output) == (1, True)
    assert check(tmp_path, device="auto").exit_code == 0
    gpu_fault.unlink()
    assert check(tmp_path, device="cuda").exit_code == 0


@pytest.mark.slow
def test_studies_wait_and_healthz_fails_until_the_gpu_works(start, gpu_fault, uid, caplog):
    node = start(OnPatchedGpu(gpu_fault), device="cuda")
    assert send(node.port, ct(uid)) == [0]
    wait_for(lambda: health(node).status_code == 503, 30, 0.3)
    assert "A worker cannot start" in health(node).text
    assert NO_KERNEL in caplog.text
    assert (node.report(uid).state, attempts(node.report(uid))) == ("queued", [])

    gpu_fault.unlink()

    assert attempts(node.wait(uid, 60)) == ["1"]
    wait_for(lambda: health(node).status_code == 200, 30, 0.3)


@pytest.mark.slow
def test_a_gpu_that_breaks_under_an_idle_worker_costs_no_attempt(start, gpu_fault, uid):
    gpu_fault.unlink()
    node = start(OnPatchedGpu(gpu_fault), device="cuda", limits={"attempts": 1})
    assert analysed(node, ct).state == "declined"

    gpu_fault.touch()
    send(node.port, ct(uid))

    wait_for(lambda: health(node).status_code == 503, 30, 0.3)
    assert node.report(uid).state == "queued"


@pytest.mark.slow
def test_a_reload_that_changes_the_device_tests_it_before_any_study_arrives(start, gpu_fault):
    node = start(OnPatchedGpu(gpu_fault), device="cpu")
    assert analysed(node, ct).state == "declined"
    node.reload(node.site.config.model_copy(update={"device": "cuda"}))
    wait_for(lambda: health(node).status_code == 503, 30, 0.3)
    node.reload(node.site.config.model_copy(update={"device": "cpu"}))
    assert analysed(node, ct).state == "declined"


@pytest.mark.slow
def test_a_score_that_runs_out_of_memory_is_retried_and_the_last_attempt_keeps_the_measurements(
    start, tmp_path, uid
):
    node = start(FailingScore(tmp_path / "pids"), limits={"attempts": 2}, send_to=[], max_wait_seconds=0.1)
    send(node.port, tiny.make_series(uid))
    report = node.wait(uid, 60)

    assert (report.state, attempts(report)) == ("done", ["1", "2"])
    last_worker = Path("/proc", (tmp_path / "pids").read_text().split()[-1])
    wait_for(lambda: not last_worker.exists(), 10)  # its GPU context may be unusable
