"""Kills a real node many times, and checks that no image is lost and no result is doubled.

    python -m benchmarks.soak [--kills 1000] [--seed 1]

It needs Debian's Orthanc. Each round is one run of tests/faults/kill_run.py.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

from tests.faults.kill_run import PHASES, find_faults, possible_scenarios, start_run

MAX_KILLS_PER_ROUND = 120  # every acknowledged image is checked after each kill, so long rounds get slow
FAULTS = "faults"


def run_round(folder: Path, scenario: str, kills: int, seed: str) -> Counter[str]:
    folder.mkdir()
    with start_run(folder, scenario, kills, seed) as run:
        if run.wait() != 0:
            print(f"{folder.name} ({scenario}) did not finish. See {folder / 'output'}.", flush=True)
            return Counter({"unfinished rounds": 1, FAULTS: 1})
    evidence = json.loads((folder / "evidence.json").read_text())
    faults = {kind: len(found) for kind, found in find_faults(evidence).items()}
    fault_count, hits = sum(faults.values()), Counter(evidence["kills"])
    print(f"{folder.name} ({scenario}): {hits.total()} kills, {fault_count} faults", flush=True)
    if not fault_count:
        shutil.rmtree(folder)
    return Counter(
        {
            "kills": hits.total(),
            **{f"kills while {phase}": hits[phase] for phase in PHASES},
            "studies": len(evidence["studies"]),
            "acknowledged images": evidence["acknowledged"],
            "result objects": len(evidence["objects"]),
            **faults,
            FAULTS: fault_count,
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000, help="how many kills must hit work in progress")
    parser.add_argument("--seed", default="1", help="decides the order and timing of the kills")
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error("--kills must be at least 1.")

    scenarios, started, totals = possible_scenarios(), time.monotonic(), Counter[str]()
    rounds = min(
        arguments.kills, len(scenarios) * ceil(arguments.kills / MAX_KILLS_PER_ROUND / len(scenarios))
    )
    root = Path(tempfile.mkdtemp(prefix="parenchyma-soak-"))
    print(f"{rounds} rounds in {root}. Scenarios: {', '.join(scenarios)}.", flush=True)

    def run_nth(n: int) -> Counter[str]:
        kills = len(range(n, arguments.kills, rounds))
        return run_round(
            root / f"round-{n + 1}", scenarios[n % len(scenarios)], kills, f"{arguments.seed} {n}"
        )

    with ThreadPoolExecutor(len(scenarios)) as pool:
        for counts in pool.map(run_nth, range(rounds)):
            totals.update(counts)
    for name, count in totals.items():
        print(f"{count:8,}  {name}")
    print(f"{time.monotonic() - started:8,.0f}  seconds")
    if totals[FAULTS]:
        print(f"The rounds with faults are kept in {root}.")
        return 1
    shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
