"""Intake and search with 100,000 studies, against 1,000: python -m benchmarks.ledger_size [--postgresql]"""

import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from pydicom.uid import generate_uid
from sqlalchemy import text

from benchmarks.runs import Scoreboard
from node.ledger import comparisons, results
from tests.cluster.servers import Postgresql
from tests.filled_ledger import fill
from tests.node import tiny
from tests.priors.visits import Scan
from tests.web.harness import WebHarness
from tests.web.searches import PAGE, searches_for

SIZES, ROUNDS, IMAGES = (1_000, 100_000), 31, 20
SHARED_ID = "SHARED"  # a quarter of the studies have it
COMMON_PARTS = {f"*{part}* of a name": f"/studies?PatientName=*{part}*&{PAGE}" for part in ("ll", "tanaka")}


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


def time_finding_priors(scan, web):
    """Time all that the ledger does to find a study's priors, and the studies that it is a prior for."""
    with web.ledger.write() as ledger:
        study, began = ledger.find_study(scan.uid), time.perf_counter()
        study.compared_digest = None
        comparisons.review(ledger, study, results.of_study(ledger, study))
        return time.perf_counter() - began


def compare(timed, servers, rounds=ROUNDS):
    """Alternate between the two ledgers, so that other load on the machine affects both equally."""
    small, large = map(median, zip(*([timed(web) for web in servers] for _ in range(rounds)), strict=True))
    return large / small, f"{1000 * large:.1f} ms against {1000 * small:.1f} ms"


def filled(running, harness, shared_id=None):
    """Start a node for each size, on PostgreSQL if the command line says so."""
    postgresql = running.enter_context(Postgresql()) if "--postgresql" in sys.argv else None
    nodes = []
    for studies in SIZES:
        settings = {"ledger": postgresql.new_ledger()} if postgresql else {}
        nodes.append(running.enter_context(harness(running.enter_context(TemporaryDirectory()), **settings)))
        fill(nodes[-1].ledger, studies, shared_id)
        if postgresql:  # as its autovacuum does, in time
            nodes[-1].do(lambda ledger: ledger.execute(text("ANALYZE")))
    return nodes


def main():
    with ExitStack() as running, Scoreboard() as board:
        servers = filled(running, WebHarness, SHARED_ID)
        paths = searches_for(servers[0]) | COMMON_PARTS
        searches = {name: partial(search, path) for name, path in paths.items()}
        for name, patient_id in (("Finding a prior", "P1"), ("Finding none under a shared ID", SHARED_ID)):
            for scan in (Scan(year, PatientID=patient_id) for year in (2020, 2024)):
                for web in servers:
                    web.analyse(scan.images)
            searches[name] = partial(time_finding_priors, scan)
        for name, timed in (searches | {"Intake of one image": time_intake}).items():
            ratio, times = compare(timed, servers)
            board.at_most(name, ratio, 2, times)


if __name__ == "__main__":
    main()
