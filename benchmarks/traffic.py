"""A real node between DCMTK's storescu and storescp, and copies of template studies to send to it."""

import os
import re
import shutil
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path

from pydicom import dcmread
from sqlalchemy import func, select

from benchmarks.intake_peers import resident_mb
from node.config import load_config
from node.ledger.database import Ledger
from node.ledger.tables import EventRow, JobRow, StudyRow
from tests.node import tiny
from tests.peers import LOOPBACK, Serve, free_port, system_program, write_config

ROOT = "2.25.1"
TEMPLATE_PREFIX = f"{ROOT}00000000"  # the prefix of a template's UIDs; each copy replaces it with its own
NO_DELAY = os.environ | {"TCP_NODELAY": "1"}
_numbers = count(1)


class Template:
    """A study that can be copied many times, each time with new UIDs, a new patient ID and other pixels."""

    def __init__(self, paths, **attributes):
        uids = {}
        self._files = []
        for image in map(dcmread, paths):
            image.update({"PatientID": TEMPLATE_PREFIX, **attributes})
            if image.file_meta.TransferSyntaxUID.is_compressed:
                image.decompress()
            # The same pixels under two patients would block a study, so each copy differs in one corner.
            image.PixelData = TEMPLATE_PREFIX.encode() + image.PixelData[len(TEMPLATE_PREFIX) :]
            for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
                image[keyword].value = uids.setdefault(image[keyword].value, f"{TEMPLATE_PREFIX}.{len(uids)}")
            self._files.append(tiny.as_bytes(image))

    def copy_to(self, folder):
        """Write a copy, and return its study's UID."""
        prefix = f"{ROOT}{next(_numbers):08}"
        for index, file in enumerate(self._files):
            Path(folder, f"{prefix}-{index:04}.dcm").write_bytes(
                file.replace(TEMPLATE_PREFIX.encode(), prefix.encode())
            )
        return f"{prefix}.0"


@dataclass(frozen=True)
class Job:
    study_uid: str
    is_quick: bool
    ready_at: datetime
    began_at: datetime
    ended_at: datetime


@dataclass(frozen=True)
class Department:
    folder: Path
    node: Serve
    ledger: Ledger

    def send(self, templates):
        """Send a copy of each, and return their UIDs."""
        (outgoing := self.folder / "outgoing").mkdir()
        uids = [template.copy_to(outgoing) for template in templates]
        command = [system_program("storescu"), "-R", "-aet", "PACS", "-aec", "PARENCHYMA", LOOPBACK]
        subprocess.run([*command, str(self.node.port), *sorted(outgoing.iterdir())], env=NO_DELAY, check=True)
        shutil.rmtree(outgoing)
        return uids

    def unfinished_jobs(self, *, quick):
        with self.ledger.read() as ledger:
            live = JobRow.state.in_(("settling", "queued", "running"))
            return ledger.scalar(select(func.count()).where(live, JobRow.is_quick == quick))

    def states(self):
        with self.ledger.read() as ledger:
            return dict(ledger.execute(select(StudyRow.uid, StudyRow.state)).all())

    def is_idle(self):
        return not {None, "settling", "queued", "analysing", "sending"} & set(self.states().values())

    def jobs(self):
        """Return the jobs in order of their start, which is a study's first event after it became ready."""
        later = (EventRow.study_id == JobRow.study_id) & (EventRow.at >= JobRow.ready_at)
        began_at = func.min(EventRow.at)
        times = select(StudyRow.uid, JobRow.is_quick, JobRow.ready_at, began_at, JobRow.ended_at)
        with self.ledger.read() as ledger:
            found = (
                times.join_from(JobRow, StudyRow).join(EventRow, later).group_by(JobRow.id).order_by(began_at)
            )
            return [Job(*row) for row in ledger.execute(found)]

    def received_by_the_pacs(self):
        return re.findall(r"Affected SOP Instance UID +: (\S+)\n.*Data Set +: present", self._pacs_log())

    def memory_mb(self):
        """Return the resident memory of the listener and of each of its children, by process ID."""
        pid = self.node.process.pid
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return {each: resident_mb(each) for each in (pid, *map(int, children.split()))}

    def _pacs_log(self):
        return (self.folder / "pacs.log").read_text("latin-1")


@contextmanager
def department(folder, **settings):
    """Start a node, and a PACS that logs every object and stores none."""
    port, folder = free_port(), Path(folder)
    command = [system_program("storescp"), "--debug", "--ignore", "--max-pdu", "131072", str(port)]
    config_file = write_config(folder, port, research_scores=True, **settings)
    with (
        (folder / "pacs.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=NO_DELAY) as pacs,
    ):
        try:
            with Serve(config_file) as node, closing(Ledger(load_config(config_file).data_dir)) as ledger:
                yield Department(folder, node, ledger)
        finally:
            pacs.terminate()
