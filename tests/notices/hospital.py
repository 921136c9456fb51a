"""A simulated hospital that changes its studies at random, and knows the true tags of every image."""

import random
from collections import deque
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from pydicom.uid import generate_uid

from node.backup import back_up
from node.errors import LeaseLostError
from node.ledger import admin_actions, jobs
from node.retention import purge
from node.workers.scheduler import Scheduler
from tests.node import tiny
from tests.notices.harness import DESTINATIONS, NoticeHarness

SETTINGS = {"send_to": DESTINATIONS, "research_scores": True, "notify_declined": True}
WEIGHTS = {
    "scan": 3, "finish_scan": 1, "correct": 3, "merge": 1, "move": 2, "resend": 1, "trickle": 8,
    "claim": 5, "commit": 5, "crash": 1, "review": 5, "send": 8, "work_normally": 8,
    "retract": 1, "rerun": 1, "release": 1, "purge": 2, "reload": 2,
    "reject": 2, "move_with_new_uids": 1, "resend_stale_copy": 2, "restore": 1, "set_clock_back": 1,
    "edit_description": 1, "answer": 3,
}  # fmt: skip


class Hospital:
    weights = WEIGHTS

    def __init__(self, harness, seed):
        self.harness, self.random = harness, random.Random(seed)
        self.patients = {generate_uid(): f"P{number}" for number in range(2)}
        self.series, self.unscanned, self.in_transit, self.running = [], [], deque(), []
        self.reruns, self.has_lost_an_answer = set(), False
        self.scans, self.rejected, self.stale_copies = 0, set(), []
        self.abandoned = {}  # the patient of each study whose images were given new UIDs
        self.new_series_uids = {}  # by the series' former UID
        self.scheduler = None

    def step(self):
        (name,) = self.random.choices(list(self.weights), self.weights.values())
        getattr(self, name)()

    def open(self):
        for _ in range(2):
            self.scan()
        self.work_normally()

    def scan(self):
        uid = self.any_study()
        if len(self.of_study(uid)) < 3:
            self.scans += 1
            series = tiny.make_series(uid, self.scans, **self.tags_of(uid))
            *images, last = tiny.with_noise(series, self.scans)
            self.series.append(images)
            self.unscanned.append((images, last))
            self.in_transit.extend(tiny.changed(images))
            if self.random.random() < 0.6:
                self.finish_scan()

    def finish_scan(self):
        if self.unscanned:
            images, last = self.unscanned.pop()
            shared = ("StudyInstanceUID", "SeriesInstanceUID", "PatientID", "StudyID", "StudyDate")
            last.update({key: images[0].get(key) for key in shared})
            images.append(last)
            self.in_transit.extend(tiny.changed([last]))

    def correct(self):
        directive = self.random.choice(
            ["STANDARD", "STANDARD", "SOFT", "NOSCORE", "UNFIT", "UNFIT2", "HEAD", "BUG"]
        )
        self.change(self.random.choice(self.series), StudyID=directive)

    def merge(self):
        uid = self.any_study()
        self.patients[uid] += "M"
        for images in self.of_study(uid):
            self.change(images, PatientID=self.patients[uid])

    def move(self):
        uid = self.any_study()
        self.change(self.random.choice(self.series), StudyInstanceUID=uid, **self.tags_of(uid))

    def edit_description(self):
        self.change(self.random.choice(self.series), StudyDescription=f"Chest {self.random.randrange(9)}")

    def move_with_new_uids(self):
        """As Orthanc does when a patient is modified."""
        old_uid, new_uid = self.any_study(), generate_uid()
        self.abandoned[old_uid] = self.patients.pop(old_uid)
        self.patients[new_uid] = f"{self.abandoned[old_uid]}N"
        for images in self.of_study(old_uid):
            series_uid = self.new_series_uids[images[0].SeriesInstanceUID] = generate_uid()
            for image in images:
                image.SOPInstanceUID = generate_uid()
            tags = {"StudyInstanceUID": new_uid, "SeriesInstanceUID": series_uid}
            for image in images:
                image.update(tags | {"PatientID": self.patients[new_uid]})
            self.change(images)

    def reject(self):
        images = self.random.choice(self.series)
        is_whole = len(self.series) > 1 and (self.random.random() < 0.5 or len(images) < 3)
        named = images[:] if is_whole else images[1:][-1:]
        if is_whole:
            self.series = [other for other in self.series if other is not images]
            self.unscanned = [entry for entry in self.unscanned if entry[0] is not images]
        else:
            del images[max(1, len(images) - 1) :]
        if named:
            self.rejected.update(image.SOPInstanceUID for image in named)
            self.in_transit.append(
                tiny.rejection_note(named, self.random.choice(["113001", "113037", "113038"]))
            )
            self.in_transit.extend(tiny.changed(named[:1]))  # a scanner that sends it again changes nothing

    def resend_stale_copy(self):
        """A scanner still has the series as it was before its patient was corrected."""
        true = {image.SOPInstanceUID: image for images in self.series for image in images}
        if self.stale_copies:
            copies = (
                image for image in self.random.choice(self.stale_copies) if image.SOPInstanceUID in true
            )
            self.in_transit.extend(i for i in copies if i.PatientID != true[i.SOPInstanceUID].PatientID)

    def resend(self):
        self.change(self.random.choice(self.series))

    def trickle(self):
        for _ in range(min(len(self.in_transit), self.random.choice([1, tiny.SLICES, 99]))):
            self.harness.receive([self.in_transit.popleft()])

    def claim(self):
        self.running += filter(None, [self.harness.claim(self.random.choice([31, 301]))])

    def commit(self):
        if self.running:
            with suppress(LeaseLostError, FileNotFoundError):  # a correction took the job, or its files
                self.harness.finish(self.running.pop())

    def crash(self):
        if self.running:
            with suppress(LeaseLostError):
                self.harness.do(jobs.fail, self.running.pop(), "The worker died.", self.random.choice([1, 3]))

    def review(self):
        self.harness.review(self.random.choice([0, 31]))

    def send(self):
        most, is_answered = self.random.choice([1, 3, None]), self.random.random() < 0.9
        self.has_lost_an_answer |= not is_answered
        self.harness.send(self.random.choice(DESTINATIONS), most=most, is_answered=is_answered)

    def work_normally(self):
        """Analyse and deliver with no fault, so that later changes have delivered results to affect."""
        self.catch_up()
        self.harness.send(self.random.choice(DESTINATIONS))

    def retract(self):
        self.act(admin_actions.retract)

    def rerun(self):
        self.reruns.add(self.act(admin_actions.reanalyse, rerun=True))

    def release(self):
        self.act(admin_actions.release)
        self.act(admin_actions.release_research, self.harness.config)

    def purge(self):
        purge(self.harness.site, self.any_study())

    def reload(self):
        choose = self.random.choice
        self.harness.reload(
            send_to=choose([DESTINATIONS, DESTINATIONS[:1], DESTINATIONS[1:]]),
            delivery=choose(["auto", "auto", "hold"]),
            research_scores=choose([True, False]),
        )

    def restore(self):
        """The disk is lost after a correction, while the backup has results that are about to be sent."""
        self.catch_up()
        old, folder = self.harness, Path(mkdtemp(dir=self.harness.config_file.parent))
        back_up(old.site, folder / "data")
        self.random.choice([self.merge, self.move])()
        since_backup = list(self.in_transit)
        old.receive(since_backup)
        old.ledger.close()

        self.harness, self.scheduler = NoticeHarness(folder, **SETTINGS), None
        self.harness.now, self.harness.received = old.now, old.received
        assert [self.harness.review_and_send(destination) for destination in DESTINATIONS] == [[], []]
        self.catch_up()  # the PACS sends again what changed
        assert self.harness.do(admin_actions.resume_delivery, self.harness.site.data, "admin")

    def set_clock_back(self):
        self.scheduler = self.scheduler or Scheduler(self.harness.site)
        self.scheduler.advance()
        self.harness.pass_time(hours=-2)
        self.scheduler.advance()

    def answer(self):
        """An administrator looks in the PACS, and says truly whose each blocked study is."""
        self.catch_up()
        reports = map(self.harness.report, self.harness.stored_states())
        blocked = [report for report in reports if report.state == "blocked"]
        for report in blocked:
            true_id = (self.abandoned | self.patients)[report.uid]
            true = next((patient for patient in report.patients if patient.details.id == true_id), None)
            if true is None or self.harness.act(admin_actions.choose_patient, report.uid, true.key) is None:
                here = {images[0].SeriesInstanceUID for images in self.of_study(report.uid)}
                copied = {series.uid for series in report.series if series.copied_to}
                self.harness.act(admin_actions.decide_on_copies, report.uid, belong_here=copied <= here)
        return len(blocked)

    def finish_all_work(self):
        for _ in range(2):
            self.catch_up()
            for destination in DESTINATIONS:
                self.harness.send(destination)

    def catch_up(self):
        while self.in_transit:
            self.trickle()
        while self.running:
            self.commit()
        while assignment := self.harness.claim(301):
            self.harness.finish(assignment)
        self.harness.review()

    def tags_of(self, uid):
        return {"PatientID": self.patients[uid]}

    def any_study(self):
        return self.random.choice(list(self.patients))

    def of_study(self, uid):
        return [images for images in self.series if images[0].StudyInstanceUID == uid]

    def change(self, images, **attributes):
        if "PatientID" in attributes:
            self.stale_copies.append(tiny.changed(images))
        for image in images:
            image.update(attributes)
        self.in_transit.extend(tiny.changed(images))

    def act(self, action, *arguments, **options):
        def on_any(ledger):
            if study := ledger.find_study(self.any_study()):
                action(ledger, study, "admin", *arguments, **options)
            return study and study.id

        return self.harness.do(on_any)
