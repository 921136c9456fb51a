"""The console's slice viewer, with ten full-size studies open: python -m benchmarks.viewer"""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import httpx
import numpy as np
from pydicom.uid import generate_uid

from analyzers.ct.registered_pair import MeasuredPair
from analyzers.protocol import installed_analyzers
from benchmarks.intake_peers import cpu_seconds, resident_mb
from benchmarks.runs import Scoreboard
from benchmarks.scans import simulated_pair
from node.slices import read_index
from node.workers import analysis
from tests.node import tiny
from tests.node.bench import Bench
from tests.peers import LOOPBACK, Serve, free_port

STUDIES, PLANES, TOKEN = 10, ("Axial", "Coronal", "Sagittal"), "benchmark"
SCAN, OVERLAY = 0, 2  # the layers that the viewer opens with


def timed(owner, name, durations_seconds):
    function = getattr(owner, name)

    def call(*arguments):
        began = time.process_time()
        answer = function(*arguments)
        durations_seconds.append(time.process_time() - began)
        return answer

    return patch.object(owner, name, call)


def prepare(bench, board):
    """Analyse the simulated pair, and give a copy of its slices to each of nine small studies."""
    pair, durations_seconds = simulated_pair("copd"), []
    for path in (*pair.inspiration.iterdir(), *pair.expiration.iterdir()):
        bench.intake.receive([path.read_bytes()], "PACS")
    began = time.process_time()
    with (
        timed(MeasuredPair, "aligned_expiration", durations_seconds),
        timed(analysis, "encode_slices", durations_seconds),
    ):
        bench.analyse()
    board.report(
        "CPU to keep the slices", f"{sum(durations_seconds):.1f} s of {time.process_time() - began:.1f} s"
    )
    (original,) = bench.config.data_dir.rglob("*.slices")
    shape = read_index(original)["shape_zyx"]
    board.report("Their file", f"{original.stat().st_size / 1e6:.0f} MB, for {shape} voxels")
    bench.analyzers = tiny.ANALYZERS
    for _ in range(STUDIES - 1):
        bench.analyse(tiny.make_pair(generate_uid()))
    for path in set(bench.config.data_dir.rglob("*.slices")) - {original}:
        shutil.copy(original, path)
    return shape


def measure(browser, pid, shape, board):
    def seconds_to_show(viewer, axis, position):
        began = time.perf_counter()
        for layer in (SCAN, OVERLAY):
            browser.get(f"{viewer}/{layer}/{axis}/{position}").raise_for_status()
        return time.perf_counter() - began

    def scroll(viewer, axis, count):
        return [seconds_to_show(viewer, axis, at) for at in np.linspace(0, shape[axis] - 1, count, dtype=int)]

    studies = re.findall(r'<tr id="study-([^"]+)"', browser.get("/").text)
    viewers = [
        re.search(r'href="(\S+/slices/\d+)"', browser.get(f"/studies/{uid}").text)[1] for uid in studies
    ]
    assert len(viewers) == STUDIES
    memory_mb = [resident_mb(pid)]
    for axis, plane in enumerate(PLANES):
        began = cpu_seconds(pid)
        ms = 1000 * np.concatenate([scroll(viewer, axis, 10) for viewer in viewers])
        details = f"median {np.median(ms):.0f}; CPU {1000 * (cpu_seconds(pid) - began) / len(ms):.0f}"
        board.at_most(
            f"{plane} slice with its overlay, 95th percentile, ms", np.percentile(ms, 95), 100, details
        )
    with ThreadPoolExecutor(STUDIES) as users:
        for _ in range(2):
            list(users.map(lambda viewer: [scroll(viewer, axis, 15) for axis in range(3)], viewers))
            memory_mb.append(resident_mb(pid))
    details = "before, then after each of two rounds: " + ", ".join(f"{mb:.0f}" for mb in memory_mb)
    board.at_most("The listener's growth, ten users at once, MB", memory_mb[-1] - memory_mb[0], 100, details)


def main(folder):
    web = {"port": free_port(), "tokens": {"admin": TOKEN}}
    bench = Bench(folder, analyzers=installed_analyzers(), delivery="hold", web=web)
    with Scoreboard() as board:
        with closing(bench.ledger):
            shape = prepare(bench, board)
        origin = f"http://{LOOPBACK}:{web['port']}"
        browser = httpx.Client(base_url=origin, headers={"Origin": origin}, trust_env=False, timeout=60)
        with Serve(bench.config_file) as node, browser:
            browser.post("/sign-in", data={"name": "admin", "token": TOKEN})
            measure(browser, node.process.pid, shape, board)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
