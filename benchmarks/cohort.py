"""The bookkeeping of `analyze` for 5,000 studies, against 500: python -m benchmarks.cohort

The analysis takes no time and draws no page, so what is left is the search, the records and the tables.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import parenchyma
from benchmarks.runs import Scoreboard
from tests.api.cohorts import use_instant_analyzer, write_studies

SMALL, LARGE = 500, 5_000
MAX_RATIO = 1.2  # allows for timing noise; a cost that grew with the cohort would give up to 10


def cpu_ms_per_study(scans, out, studies):
    """Return the processor time of a first run, and of one that only resumes."""
    times_ms = []
    for _ in range(2):
        start = time.process_time()
        assert parenchyma.analyze(scans, out=out).outcomes == {"done": studies}
        times_ms.append(1000 * (time.process_time() - start) / studies)
    return times_ms


def main():
    use_instant_analyzer(setattr)
    with TemporaryDirectory() as folder, Scoreboard() as board:
        scans = sorted(write_studies(Path(folder, "scans"), map(str, range(1, LARGE + 1))).iterdir())
        cpu_ms_per_study(scans[:10], Path(folder, "warm-up"), 10)
        small, large = (cpu_ms_per_study(scans[:n], Path(folder, str(n)), n) for n in (SMALL, LARGE))
        for what, small_ms, large_ms in zip(("A first run", "A resumed run"), small, large, strict=True):
            details = f"{large_ms:.2f} ms for each study, against {small_ms:.2f} ms"
            board.at_most(what, large_ms / small_ms, MAX_RATIO, details)


if __name__ == "__main__":
    main()
