"""A test bench: the node's parts without threads, and a clock that the test moves."""

from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

from pydicom import dcmread
from typer.testing import CliRunner

from node.config import load_config
from node.delivery.worker import DeliveryWorker
from node.dicom_status import SendOutcome, SendStatus
from node.errors import UnreachableError
from node.intake.receiving import Intake
from node.ledger import jobs, outbox, reports
from node.ledger.database import Ledger
from node.site import Site
from node.storage import DataDirectory
from node.workers.analysis import run_job
from parenchyma.cli import app
from tests.node import tiny
from tests.peers import write_config


class FakePeer:
    """A `Sender` whose connection drops after `most` objects, or before its first answer."""

    def __init__(self, most, is_answered):
        self.stored, self._most, self._is_answered = [], most, is_answered

    def connected(self, sop_class_uids, images):
        return nullcontext()

    def store(self, sop_class_uid, sop_instance_uid, path):
        self.stored.append(dcmread(path))
        if not self._is_answered:
            raise UnreachableError("The connection was lost before the peer answered.")
        return SendOutcome(SendStatus.STORED)

    @property
    def is_disconnected(self):
        return len(self.stored) == self._most


class Bench:
    def __init__(self, folder, pacs_port=1, analyzers=tiny.ANALYZERS, **settings):
        self.config_file = write_config(folder, pacs_port, **({"quiet_seconds": 30} | settings))
        self.config, self.analyzers = load_config(self.config_file, analyzers), analyzers
        self.now = datetime.now(UTC)
        self.ledger = Ledger(self.config.data_dir, lambda: self.now, url=self.config.ledger)
        with DataDirectory(self.config.data_dir).locked():
            self.ledger.upgrade()
        self.site = Site(self.config, analyzers, self.ledger)
        self.intake, self.stopping = Intake(self.site), self.site.stopping
        self.delivery_worker = DeliveryWorker("pacs", self.site)

    def do(self, action, *arguments, **options):
        with self.ledger.write() as ledger:
            return action(ledger, *arguments, **options)

    def pass_time(self, **span):
        self.now += timedelta(**span)

    def receive(self, images):
        for image in images:
            self.intake.receive([tiny.as_bytes(image)], "PACS")

    def claim(self, after_seconds=300, worker="test"):
        self.now += timedelta(seconds=after_seconds)
        self.do(jobs.advance, self.config.limits.attempts)
        return self.do(jobs.claim, worker)

    def finish(self, assignment, **settings):
        config = self.config.model_copy(update=settings)
        self.do(jobs.commit, assignment, run_job(assignment, config, self.analyzers), config)

    def analyse(self, images=(), **settings):
        self.receive(images)
        self.finish(self.claim(), **settings)

    def due(self):
        return self.do(outbox.next_items, "pacs")

    def deliver(self, destination="pacs", *, most=None, is_answered=True):
        """Run the real delivery worker against a peer in memory. Return the objects that the peer got."""
        peer = FakePeer(most, is_answered)
        worker = DeliveryWorker(destination, self.site, lambda *_: peer)
        while not peer.is_disconnected and worker.deliver_next():
            pass
        return peer.stored

    def report(self, study_uid):
        return self.do(lambda ledger: reports.report(ledger, reports.find(ledger, study_uid)))

    def versions(self, study_uid):
        results = self.report(study_uid).results
        return [(r.analyzer, r.version, r.state) for r in results if r.status == "done"]

    def stored_files(self):
        return sorted(self.config.data_dir.glob("images/*/*/*"))


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def report_of(objects):
    (report,) = [dataset for dataset in objects if dataset.Modality == "SR"]
    return report
