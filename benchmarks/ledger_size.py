"""Intake and search times with 100,000 studies, against 1,000: python -m benchmarks.ledger_size"""

import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from pydicom.uid import generate_uid

from benchmarks.runs import Scoreboard
from tests.filled_ledger import fill
from tests.node import tiny
from tests.web.harness import WebHarness
from tests.web.searches import PAGE, searches_for

SIZES, ROUNDS, IMAGES = (1_000, 100_000), 31, 20
UNINDEXED = {  # they stop at a full page, and otherwise read every study
    "Part of a name, common": f"/studies?PatientName=*ll*&{PAGE}",
    "Part of a name, absent": "/studies?PatientName=*nobody*",
}


def search(path, web):
    began = time.perf_counter()
    web.http.get(path).raise_for_status()
    return time.perf_counter() - began


def time_intake(web):
    files = [tiny.as_bytes(image) for image in tiny.make_series(generate_uid(), slices=IMAGES, size=512)]
    began = time.perf_counter()
    for file in files:
        web.intake.receive([file], "PACS")
    return (time.perf_counter() - began) / IMAGES


def compare(timed, servers, rounds=ROUNDS):
    """Alternate between the two ledgers, so that other load on the machine affects both equally."""
    small, large = map(median, zip(*([timed(web) for web in servers] for _ in range(rounds)), strict=True))
    return large / small, f"{1000 * large:.1f} ms against {1000 * small:.1f} ms"


def main():
    with ExitStack() as running, Scoreboard() as board:
        servers = [
            running.enter_context(WebHarness(running.enter_context(TemporaryDirectory()))) for _ in SIZES
        ]
        for web, studies in zip(servers, SIZES, strict=True):
            fill(web.ledger, studies)
        searches = {name: partial(search, path) for name, path in searches_for(servers[0]).items()}
        for name, timed in (searches | {"Intake of one image": time_intake}).items():
            ratio, times = compare(timed, servers)
            board.at_most(name, ratio, 2, times)
        for name, path in UNINDEXED.items():
            print(
                "{}, with no index: {:.1f} times, {}".format(
                    name, *compare(partial(search, path), servers, 5)
                )
            )


if __name__ == "__main__":
    main()
