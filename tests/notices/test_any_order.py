"""Whatever happens in whatever order, no destination is left with a wrong result that is not marked."""

import random
import re
from collections import Counter, deque
from contextlib import suppress

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import select

from node.errors import LeaseLostError
from node.ledger import admin_actions, jobs
from node.ledger.tables import NoticeRow
from node.retention import purge
from tests.node import tiny
from tests.notices.harness import DECLINED, DESTINATIONS, REJECTION, WITHDRAWAL, rejected_by, withdrawn_by

STEPS = 70
WEIGHTS = {
    "scan": 3, "finish_scan": 1, "correct": 3, "merge": 1, "move": 2, "resend": 1, "trickle": 8,
    "claim": 5, "commit": 5, "crash": 1, "review": 5, "send": 8, "work_normally": 8,
    "retract": 1, "rerun": 1, "release": 1, "purge": 2, "reload": 2,
}  # fmt: skip


class Hospital:
    """A simulated PACS that makes random changes. It knows the true tags of every image."""

    def __init__(self, harness, seed):
        self.harness, self.random = harness, random.Random(seed)
        self.patients = {generate_uid(): f"P{number}" for number in range(2)}
        self.series, self.unscanned, self.in_transit, self.running = [], [], deque(), []
        self.reruns, self.has_lost_an_answer = set(), False

    def step(self):
        (name,) = self.random.choices(list(WEIGHTS), WEIGHTS.values())
        getattr(self, name)()

    def open(self):
        for _ in range(2):
            self.scan()
        self.work_normally()

    def scan(self):
        uid = self.any_study()
        if len(self.of_study(uid)) < 3:
            *images, last = tiny.make_series(uid, len(self.series) + 1, PatientID=self.patients[uid])
            self.series.append(images)
            self.unscanned.append((images, last))
            self.in_transit.extend(tiny.changed(images))
            if self.random.random() < 0.6:
                self.finish_scan()

    def finish_scan(self):
        if self.unscanned:
            images, last = self.unscanned.pop()
            last.update({key: images[0].get(key) for key in ("StudyInstanceUID", "PatientID", "StudyID")})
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
        self.change(self.random.choice(self.series), StudyInstanceUID=uid, PatientID=self.patients[uid])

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

    def any_study(self):
        return self.random.choice(list(self.patients))

    def of_study(self, uid):
        return [images for images in self.series if images[0].StudyInstanceUID == uid]

    def change(self, images, **attributes):
        for image in images:
            image.update(attributes)
        self.in_transit.extend(tiny.changed(images))

    def act(self, action, *arguments, **options):
        def on_any(ledger):
            if study := ledger.find_study(self.any_study()):
                action(ledger, study, "admin", *arguments, **options)
            return study and study.id

        return self.harness.do(on_any)


def version_of(dataset):
    return (dataset.SeriesNumber - 9000) // 100 + 1


def part_of(dataset):
    return re.match(r"Research|Other|", dataset.SeriesDescription)[0]


def check(hospital, destination):
    """Return how many of the destination's results were found in each condition."""
    harness, received = hospital.harness, list(hospital.harness.received[destination].values())
    results = [d for d in received if d.SeriesDescription not in (WITHDRAWAL, DECLINED, REJECTION)]
    withdrawn = {uid for d in received if d.SeriesDescription == WITHDRAWAL for uid in withdrawn_by(d)}
    rejected = {uid for d in received if d.SeriesDescription == REJECTION for uid in rejected_by(d)}
    rows = harness.results_by_object()
    current = [d for d in results if rows[d.SOPInstanceUID].state == "current"]
    found = Counter()
    for dataset in results:
        row = rows[dataset.SOPInstanceUID]
        assert (dataset.SOPInstanceUID in rejected) == bool(row.rejection)
        later = [d for d in current if d.StudyInstanceUID == dataset.StudyInstanceUID]
        if row.state == "current":
            assert dataset.SeriesInstanceUID not in withdrawn
            check_matches_the_pacs(hospital, dataset, row)
            found["current"] += 1
        elif dataset.SeriesInstanceUID in withdrawn:
            found["withdrawn"] += 1
        else:
            assert any(part_of(d) == part_of(dataset) and version_of(d) > version_of(dataset) for d in later)
            found["replaced"] += 1
    assert rejected <= {dataset.SOPInstanceUID for dataset in received}
    copies = Counter(
        (d.StudyInstanceUID, rows[d.SOPInstanceUID].fingerprint, d.SeriesNumber) for d in results
    )
    assert set(copies.values()) <= {1}
    if not hospital.has_lost_an_answer:
        mentions = Counter(
            uid for d in received if d.SeriesDescription == WITHDRAWAL for uid in withdrawn_by(d)
        )
        assert set(mentions.values()) <= {1}
    return found


def check_none_was_made_twice(hospital):
    """The same images give a further version only if someone asks, or the last one was withdrawn."""
    rows = {row.id: row for row in hospital.harness.results_by_object().values()}
    withdrawals = (
        select(NoticeRow.study_id).filter_by(kind="withdrawal").where(NoticeRow.offered_at.is_not(None))
    )
    pages = hospital.harness.do(lambda ledger: set(ledger.scalars(withdrawals)))
    for row in rows.values():
        if row.replaces_id and row.study_id not in pages | hospital.reruns:
            assert row.fingerprint != rows[row.replaces_id].fingerprint


def check_matches_the_pacs(hospital, dataset, row):
    images = {i.SOPInstanceUID: i for series in hospital.of_study(dataset.StudyInstanceUID) for i in series}
    assert set(row.images) <= images.keys()
    assert dataset.PatientID == hospital.patients[dataset.StudyInstanceUID]
    assert {images[uid].get("StudyID") for uid in row.images}.isdisjoint(["UNFIT", "UNFIT2", "HEAD", "BUG"])


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_once_work_ends_every_result_that_a_destination_has_is_current_replaced_or_withdrawn(
    make_harness, seed
):
    hospital = Hospital(make_harness(send_to=DESTINATIONS, research_scores=True, notify_declined=True), seed)
    found = Counter()
    hospital.open()
    for _ in range(2):
        for _ in range(STEPS // 2):
            hospital.step()
        hospital.finish_all_work()
        for destination in DESTINATIONS:
            found += check(hospital, destination)

    check_none_was_made_twice(hospital)
    assert found
    assert all(hospital.harness.review_and_send(destination) == [] for destination in DESTINATIONS)
    for uid, state in hospital.harness.stored_states().items():
        assert state == hospital.harness.report(uid).state
        assert hospital.harness.report(uid).state.is_final
