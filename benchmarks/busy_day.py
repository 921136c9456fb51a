"""A department's day of phantom studies, sent as fast as possible: python -m benchmarks.busy_day"""

import random
import sys
import time
from collections import Counter
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from pydicom.uid import MRImageStorage
from sqlalchemy import select

from analyzers.phantom.files import write_radiograph, write_study
from analyzers.phantom.pair import SMALL, make_pair
from benchmarks.runs import Scoreboard
from benchmarks.traffic import Template, department
from node.ledger.tables import ObjectRow, ResultRow, StudyRow
from tests.peers import wait_for

EACH_HOUR = {"radiograph": 100, "single CT": 5, "pair": 1, "MR": 15, "knee": 10}
ANALYZERS = {"radiograph": ["cf_ild"], "single CT": ["lung_density"], "pair": ["copd_prm"]}
CT_BACKLOG = 12  # the next hour's studies are sent when only this many CTs are still queued
TICK = timedelta(seconds=0.5)  # the longest that the node takes to notice that a study is ready
RULES = [{"name": "chest", "match": {"BodyPartExamined": "CHEST"}}]


def make_templates(folder):
    phantom = make_pair(SMALL)
    slices, radiograph = write_study(phantom, folder / "ct"), [write_radiograph(phantom, folder / "dx")]
    inspiration = [path for path in slices if path.parent.name == "inspiration"]
    return {
        "radiograph": Template(radiograph),
        "single CT": Template(inspiration),
        "pair": Template(slices),
        "MR": Template(inspiration[:10], SOPClassUID=MRImageStorage, Modality="MR"),
        "knee": Template(radiograph, BodyPartExamined="KNEE"),
    }


def replay(site, templates, hours):
    """Return each study's kind, and each hour's peak memory by process."""
    kinds, peaks, shuffler = {}, [], random.Random(1)

    def has_caught_up(ct_backlog):
        for pid, megabytes in site.memory_mb().items():
            peaks[-1][pid] = max(peaks[-1].get(pid, 0), megabytes)
        return not site.unfinished_jobs(quick=True) and site.unfinished_jobs(quick=False) <= ct_backlog

    for _ in range(hours):
        shuffler.shuffle(hour := list(Counter(EACH_HOUR).elements()))
        kinds |= zip(site.send(templates[kind] for kind in hour), hour, strict=True)
        peaks.append({})
        wait_for(lambda: has_caught_up(CT_BACKLOG), 3600, 0.25)
    wait_for(lambda: has_caught_up(0) and site.is_idle(), 3600, 0.5)
    return kinds, peaks


def check_outcomes(board, site, kinds):
    with site.ledger.read() as ledger:
        done = select(StudyRow.uid, ResultRow.analyzer).join(ResultRow).where(ResultRow.version.is_not(None))
        results, objects = (
            ledger.execute(done).all(),
            ledger.scalars(select(ObjectRow.sop_instance_uid)).all(),
        )
    states, analyzers = site.states(), {uid: [] for uid in kinds}
    for uid, analyzer in results:
        analyzers[uid].append(analyzer)
    for kind, total in Counter(kinds.values()).items():
        expected = ("done" if kind in ANALYZERS else "ignored", ANALYZERS.get(kind, []))
        wrong = [uid for uid in kinds if kinds[uid] == kind and (states[uid], analyzers[uid]) != expected]
        board.check(f"{kind}: {expected[0]}", total - len(wrong), total, not wrong)
        for uid in wrong[:3]:
            print(site.node.studies("show", uid), file=sys.stderr)
    received = site.received_by_the_pacs()
    board.check(
        "Objects at the PACS, once each", len(received), len(objects), sorted(received) == sorted(objects)
    )


def check_waits(board, jobs):
    radiographs, cts = [job for job in jobs if job.is_quick], [job for job in jobs if not job.is_quick]
    overtaken = sum(r.ready_at + TICK < ct.began_at < r.began_at for ct in cts for r in radiographs)
    passing = sum(any(ct.ready_at < r.began_at < ct.began_at for ct in cts) for r in radiographs)
    board.at_most(
        "CTs begun while a radiograph waited", overtaken, 0, f"{passing} radiographs passed a queued CT"
    )
    # Counted from when it is ready or the previous one ends. The longest includes a worker's start-up.
    idle = [
        (job.began_at - max(job.ready_at, last.ended_at)).total_seconds()
        for last, job in pairwise(radiographs)
    ]
    board.report("Longest wait of the first radiograph in line, s", f"{max(idle):.1f}")


def check_memory(board, peaks):
    """Compare with the first half, because memory still grows early on, as models load and caches fill."""
    quarter = max(1, len(peaks) // 4)
    listener, *children = peaks[-1]
    for pid in (listener, *children):
        early, late = (
            max(hour.get(pid, 0) for hour in part) for part in (peaks[: 2 * quarter], peaks[-quarter:])
        )
        if late > 50:  # skips multiprocessing's small resource tracker
            name = "listener" if pid == listener else "worker"
            board.at_most(
                f"Peak memory of a {name}, last quarter / first half", late / early, 1.1, f"{late:.0f} MB"
            )


def main(hours: int = 20):
    with TemporaryDirectory() as scratch:
        templates, began = make_templates(Path(scratch)), time.monotonic()
        settings = {"quiet_seconds": 2, "rules": RULES, "retention": {"days": 0.0005}}
        with department(scratch, **settings) as site, Scoreboard() as board:
            kinds, peaks = replay(site, templates, hours)
            board.report("Minutes for the day", f"{(time.monotonic() - began) / 60:.1f}")
            check_outcomes(board, site, kinds)
            check_waits(board, site.jobs())
            check_memory(board, peaks)


if __name__ == "__main__":
    typer.run(main)
