"""How much of a warm worker's work on the COPD pair a GPU could take over: python -m benchmarks.device

It needs no GPU. Torch's profiler times the operations of a job on the CPU. One more job, whose tensors are
marked as being on a device, counts the transfers and times the few operations that stay on the host.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from benchmarks.runs import Scoreboard
from node.assignments import write_object
from node.storage import DataDirectory
from node.tuning import release_memory, set_environment, tune_process
from node.workers.analysis import WRITING_THREADS
from sr_templates.render import render
from sr_templates.types import Policy

ROUNDS = 3


def job_seconds(pair):
    """Do what the worker of a node without a console does, from stored images to synced objects."""
    release_memory()
    with TemporaryDirectory() as folder:
        started, data = time.perf_counter(), DataDirectory(Path(folder))
        (study,) = find_studies([pair.inspiration, pair.expiration])
        (result,) = analyze(study).results
        objects = render(result, Policy()).objects
        with ThreadPoolExecutor(WRITING_THREADS) as pool:
            list(pool.map(lambda each: write_object(each, data, f"results/{each.name}.dcm"), objects))
        return time.perf_counter() - started


def profiled_seconds(pair):
    """Return a job's duration, and how much of it lies in torch's operations."""
    from torch.profiler import ProfilerActivity, profile

    # With one thread reported, steps are taken in turn, as on a GPU.
    with patch("torch.get_num_threads", lambda: 1), profile(activities=[ProfilerActivity.CPU]) as run:
        whole_s = job_seconds(pair)
    inside_ns = until_ns = 0
    events = [each for each in run.profiler.kineto_results.events() if each.name().startswith("aten::")]
    for start_ns, end_ns in sorted((each.start_ns(), each.end_ns()) for each in events):
        inside_ns += max(end_ns - max(start_ns, until_ns), 0)  # operations call each other
        until_ns = max(until_ns, end_ns)
    return whole_s, inside_ns / 1e9


def main():
    set_environment(may_restart=True)
    tune_process()
    from benchmarks.scans import simulated_pair  # these import torch, which must follow the tuning
    from tests.marked_device import on_marked_device

    pair = simulated_pair("copd")
    _, *runs = (profiled_seconds(pair) for _ in range(1 + ROUNDS))  # the first one loads the networks
    for _ in range(2):
        with on_marked_device() as device:
            job_seconds(pair)
    shares_pct = sorted(100 * (1 - (inside_s - device.host_seconds) / whole_s) for whole_s, inside_s in runs)
    with Scoreboard() as board:
        details = f"{shares_pct[0]:.0f} to {shares_pct[-1]:.0f} % of {median(run[0] for run in runs):.1f} s"
        board.at_most("Time outside the device's operations, %", median(shares_pct), 30, details)
        board.report("Operations on the device", f"{device.operations:,}")
        board.report("Waits for the device", f"{device.syncs.total():,}")
        board.report(
            "Copies to it", f"{device.uploads.total():,}, {device.uploaded_bytes.total() / 1e6:.0f} MB"
        )
        board.report("Copied back, MB", f"{device.downloaded_bytes.total() / 1e6:.0f}")


if __name__ == "__main__":
    main()
