"""How much of a warm worker's work on the COPD pair a GPU could take over: python -m benchmarks.device

It needs no GPU. The work runs on the CPU, with its tensors marked as being on a device.
"""

import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does, before torch is imported

from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from benchmarks.runs import Scoreboard
from benchmarks.scans import simulated_pair
from node.assignments import write_object
from node.storage import DataDirectory
from sr_templates.render import render
from sr_templates.types import Policy
from tests.marked_device import on_marked_device

ROUNDS = 3


def job_seconds(pair):
    """Do what the worker of a node without a console does, from stored images to synced objects."""
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        (study,) = find_studies([pair.inspiration, pair.expiration])
        (result,) = analyze(study).results
        for each in render(result, Policy()).objects:
            write_object(each, DataDirectory(Path(folder)), f"results/{each.name}.dcm")
        return time.perf_counter() - started


def main():
    pair, plain_s, shares_pct = simulated_pair("copd"), [], []
    for _ in range(1 + ROUNDS):  # the first round loads the networks
        plain_s.append(job_seconds(pair))
        with on_marked_device() as device:
            job_seconds(pair)
        shares_pct.append(100 * (1 - device.device_seconds / plain_s[-1]))
    with Scoreboard() as board:
        details = f"of {median(plain_s[1:]):.1f} s; {min(shares_pct[1:]):.0f} to {max(shares_pct[1:]):.0f} %"
        board.at_most("Time outside the device's operations, %", median(shares_pct[1:]), 30, details)
        board.report("Operations on the device", f"{device.operations:,}")
        board.report("Waits for the device", f"{device.syncs.total():,}")
        board.report(
            "Copies to it", f"{device.uploads.total():,}, {device.uploaded_bytes.total() / 1e6:.0f} MB"
        )
        board.report("Copied back, MB", f"{device.downloaded_bytes.total() / 1e6:.0f}")


if __name__ == "__main__":
    main()
