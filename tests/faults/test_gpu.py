"""A GPU that is missing, unusable or out of memory. Torch is patched, so these tests need no real GPU."""

from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch
from typer.testing import CliRunner

from analyzers.devices import NoGpuError, choose_device
from node.config import load_config
from node.service import Node
from node.workers import supervisor
from parenchyma.cli import app
from tests.faults.scripted import NO_KERNEL, FailingScore, OnPatchedGpu, ct, patch_gpu
from tests.faults.test_workers import analysed, attempts
from tests.node import tiny
from tests.peers import LOOPBACK, send, wait_for, write_config

WEB = {"port": 0, "tokens": {"tester": "t" * 32}}


@pytest.fixture
def gpu_fault(tmp_path, monkeypatch):
    """Every kernel fails for as long as this file exists."""
    (path := tmp_path / "gpu-fault").touch()
    patch_gpu(path, monkeypatch.setattr)
    return path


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


def test_auto_is_silent_on_a_machine_with_no_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (choose_device("auto").type, caplog.text) == ("cpu", "")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_that_runs_a_kernel_is_used(gpu_fault, name):
    gpu_fault.unlink()
    assert choose_device(name).type == "cuda"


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
