"""Time and memory on the COPD pair, compared with elastix. Run it alone: python -m benchmarks.speed"""

import argparse
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.runs import Scoreboard, analyze
from benchmarks.scans import elastix, simulated_pair


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    arguments, pair = parser.parse_args(), simulated_pair("copd")
    elastix_runs_s, runs = [], []
    with TemporaryDirectory() as scratch, Scoreboard() as board:
        for _ in range(arguments.rounds):
            elastix_runs_s.append(elastix(pair)["seconds"])
            runs.append(analyze(scratch, pair.inspiration, pair.expiration, "--device", arguments.device))
        assert all(run.results["copd_prm"]["objects"] for run in runs)
        stages = {
            stage: median(run.results["copd_prm"]["seconds"][stage] for run in runs)
            for stage in runs[0].results["copd_prm"]["seconds"]
        }
        elastix_s, whole_s = median(elastix_runs_s), median(run.seconds for run in runs)
        board.at_most(
            "Registration time, ratio to elastix",
            stages["register"] / elastix_s,
            0.12,
            f"{stages['register']:.1f} s; elastix {elastix_s:.1f} s",
        )
        board.at_most(
            "Whole `analyze`, ratio to elastix's registration", whole_s / elastix_s, 0.4, f"{whole_s:.1f} s"
        )
        board.at_most("Peak memory, GB", max(run.peak_gb for run in runs), 1.4)
        print("\nSeconds by stage:", ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items()))


if __name__ == "__main__":
    main()
