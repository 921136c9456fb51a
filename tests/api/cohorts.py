"""Cohorts of one-image studies, and an analyzer that takes no time over them, so that bookkeeping shows."""

import csv
import json
import os
import signal
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

from analyzers import protocol
from analyzers.ct import measures, segments
from analyzers.errors import UnfitInputError
from analyzers.results import Acquisition, Findings, Region, Result, Status
from parenchyma.output_folder import StudyFolder
from tests.node import tiny

ROOT = Path(__file__).parents[2]
INSTANT = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/api/instant"), str(ROOT)])}
REGIONS = (*segments.LUNGS, *segments.THIRDS)


class Instant:
    """Gives a table as large as a response map's. A patient's ID can tell it to behave otherwise."""

    name, version, fallback_for, series_needed = "instant", "1", None, 1
    takes, gives = "any image", "made-up figures"

    def accepts(self, instance):
        return True

    def run(self, case):
        patient = case.study.patient.id
        _log_and_wait(patient)
        if "crash" in patient:
            os.kill(os.getpid(), signal.SIGKILL)
        if "unfit" in patient:
            raise UnfitInputError("It is unfit.")
        if "threads" in patient:
            raise UnfitInputError(os.environ["OMP_NUM_THREADS"])
        known = measures.REPORT_ORDER[: None if "wide" in patient else -1]
        values = {each: zlib.crc32(f"{patient}{each.key}".encode()) / 2**26 for each in known}
        regions = tuple(Region(segment, (0, 0, 0), values) for segment in REGIONS)
        findings = Findings("Instant", "Done.", None, regions, (), notes=(repr(dict(case.options.series)),))
        scans = {"inspiration": Acquisition("=Maker", kernel="B30f"), "expiration": Acquisition(kvp=100)}
        return [Result(self.name, self.version, Status.DONE, findings, acquisitions=scans)]


def _log_and_wait(patient):
    """Note each analysis in the folder $INSTANT_LOG, and wait while that has a file `hold-PATIENT`."""
    if folder := os.environ.get("INSTANT_LOG"):
        with Path(folder, "log").open("a") as log:
            log.write(f"{patient} {os.getpid()}\n")
        while Path(folder, f"hold-{patient}").exists():
            time.sleep(0.05)


def use_instant_analyzer(patch):
    patch(protocol, "entry_points", lambda group: [SimpleNamespace(load=lambda: Instant)])
    patch(StudyFolder, "_write_files", lambda *_, **__: {"objects": [], "pages": [], "maps": {}})
    protocol.installed_analyzers.cache_clear()


def write_studies(folder, patients, **attributes):
    """Write each patient's study to a folder of its own, named by its position."""
    for number, patient in enumerate(patients):
        (image,) = tiny.make_series(f"1.2.1{number}", slices=1, PatientID=patient, **attributes)
        (folder / f"{number:04}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:04}" / "1.dcm").write_bytes(tiny.as_bytes(image))
    return folder


def rows_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert not any(None in row or None in row.values() for row in rows), "A row is torn."
    return rows


def tables_in(out):
    """Return all that the tables say, but for the timings."""
    whole = json.loads((out / "result.json").read_bytes())
    whole["results"] = [entry | {"seconds": None} for entry in whole["results"]]
    return whole, (out / "results.csv").read_bytes(), (out / "studies.csv").read_bytes()
