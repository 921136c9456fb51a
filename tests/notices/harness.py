"""A test bench with two destinations that keep what they are sent, and an analyzer that tests can script."""

from dataclasses import replace
from datetime import timedelta

from pydicom import dcmread
from pydicom.uid import generate_uid
from sqlalchemy import select
from sqlalchemy.orm import undefer

from analyzers.errors import NotApplicableError, UnfitInputError
from node.delivery.notice_worker import NoticeWorker
from node.ledger.tables import ObjectRow, ResultRow, StudyRow
from tests.node import tiny
from tests.node.bench import Bench, run
from tests.peers import LOOPBACK

DESTINATIONS = ("pacs", "archive")
WITHDRAWAL, DECLINED, REJECTION = (
    "WITHDRAWN: lung analysis result",
    "Not analysed: lung analysis",
    "Rejection Note",
)


class ScriptedPair(tiny.TinyScored):
    """A directive in the Study ID tag tells it what to do, so that one corrected image changes its result."""

    def run(self, case):
        latest = {instance.series_uid: instance.path for instance in case.study.instances}
        directives = {dcmread(path, specific_tags=["StudyID"]).get("StudyID") for path in latest.values()}
        if unfit := sorted(
            directive for directive in directives if directive and directive.startswith("UNFIT")
        ):
            raise UnfitInputError(f"The scan is {unfit[0]}.")
        if "HEAD" in directives:
            raise NotApplicableError("There is no chest.")
        if "BUG" in directives:
            raise ZeroDivisionError("secret detail")
        (result,) = super().run(case)
        warnings = tuple(f"It was told {directive}." for directive in sorted(filter(None, directives)))
        return [replace(result, warnings=warnings, scores=() if "NOSCORE" in directives else result.scores)]


class ScriptedSingle(ScriptedPair):
    name, fallback_for, series_needed = "tiny_single", "tiny_pair", 1


class NoticeHarness(Bench):
    def __init__(self, folder, **settings):
        peers = {name: {"ae_title": name.upper(), "host": LOOPBACK, "port": 1} for name in DESTINATIONS}
        usual = {
            "analyzers": (ScriptedPair(), ScriptedSingle()),
            "peers": peers,
            "retention": {"held_back_days": 0},
        }
        super().__init__(folder, **(usual | settings))
        self.notice_worker = NoticeWorker(self.site)
        self.received = {name: {} for name in DESTINATIONS}

    def reload(self, **settings):
        self.config = self.site.config = self.config.model_copy(update=settings)

    def review(self, after_seconds=60):
        self.now += timedelta(seconds=after_seconds)
        self.notice_worker.review()

    def send(self, destination="pacs", **failure):
        sent = self.deliver(destination, **failure)
        self.received[destination] |= {dataset.SOPInstanceUID: dataset for dataset in sent}
        return sent

    def review_and_send(self, destination="pacs"):
        """Let the notice worker catch up, and return what then arrives."""
        self.review()
        return self.send(destination)

    def delivered_pair(self, uid, **attributes):
        """Return a pair's images, and the objects that the PACS got for it."""
        pair = tiny.make_pair(uid, **attributes)
        self.analyse(pair)
        return pair, self.review_and_send()

    def correct(self, images, directive=None):
        """Send the last image again, with a directive or as it first was, and analyse the study."""
        self.analyse(with_directive(images[-1:], directive))

    def results_by_object(self):
        with self.ledger.read() as ledger:
            rows = select(ObjectRow.sop_instance_uid, ResultRow).join(ObjectRow.result)
            return dict(ledger.execute(rows.options(undefer(ResultRow.images))).all())

    def stored_states(self):
        with self.ledger.read() as ledger:
            return dict(ledger.execute(select(StudyRow.uid, StudyRow.state)).all())

    def act(self, action, uid, *arguments, **options):
        return self.do(lambda ledger: action(ledger, ledger.find_study(uid), "admin", *arguments, **options))

    def studies(self, *arguments):
        outcome = run("studies", *arguments, "--config", self.config_file)
        self.now += timedelta(minutes=1)  # the command has the real clock
        return outcome


def with_directive(images, directive):
    return tiny.changed(images, StudyID=directive)


def moved(images):
    return tiny.changed(images, StudyInstanceUID=generate_uid(), PatientID="RIGHT", PatientName="Right^One")


def descriptions(objects):
    return [dataset.SeriesDescription for dataset in objects]


def series_uids(objects):
    return {dataset.SeriesInstanceUID for dataset in objects}


def withdrawn_by(page):
    return {
        line.rpartition(", ")[2] for line in page.ImageComments.splitlines() if line.startswith("Withdrawn:")
    }


def rejected_by(note):
    (study,) = note.CurrentRequestedProcedureEvidenceSequence
    return {
        i.ReferencedSOPInstanceUID for s in study.ReferencedSeriesSequence for i in s.ReferencedSOPSequence
    }
