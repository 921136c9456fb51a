"""Runs `parenchyma analyze` as a user does, and compares figures with their targets."""

import json
import os
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

PARENCHYMA = Path(sysconfig.get_path("scripts"), "parenchyma")


@dataclass(frozen=True)
class Run:
    out: Path
    exit_code: int
    seconds: float  # from the start of the process to its end
    peak_gb: float

    @property
    def results(self):
        return {
            each["analyzer"]: each for each in json.loads((self.out / "result.json").read_text())["results"]
        }

    def whole_lung(self, analyzer):
        return self.results[analyzer]["measurements"]["whole_lung"]

    def map_file(self, analyzer, key):
        return self.out / self.results[analyzer]["maps"][key]


def analyze(scratch, *arguments):
    out, start = Path(mkdtemp(dir=scratch)), time.perf_counter()
    with subprocess.Popen(
        [PARENCHYMA, "analyze", *arguments, "--out", out], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return Run(
        out, os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    )


class Scoreboard:
    """Prints a Markdown table as it goes, and exits 1 at the end if a target was missed."""

    def __enter__(self):
        self._missed = False
        print("| What | Figure | Target | Details |\n|---|---|---|---|", flush=True)
        return self

    def __exit__(self, error, *details):
        if self._missed and not error:
            raise SystemExit(1)

    def at_most(self, what, value, limit, details=""):
        self.check(what, f"{value:.2f}", f"≤ {limit:g}", value <= limit, details)

    def at_least(self, what, value, limit, details=""):
        self.check(what, f"{value:.3f}", f"≥ {limit:g}", value >= limit, details)

    def report(self, what, figure):
        """Print a figure that has no target."""
        print(f"| {what} | {figure} | | |", flush=True)

    def check(self, what, figure, target, is_met, details=""):
        self._missed |= not is_met
        print(f"| {what} | {figure} | {target}{'' if is_met else ' MISSED'} | {details} |", flush=True)
