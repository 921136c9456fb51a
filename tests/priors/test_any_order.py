"""Whatever happens in whatever order, the standing comparisons are those that the standing results imply."""

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import select

from analyzers.follow_up import compare
from analyzers.visits import Visit
from node.ledger import outbox
from node.ledger.tables import ObjectRow, ResultRow, StudyRow
from node.retention import delete_study
from tests.node import tiny
from tests.notices.harness import DESTINATIONS
from tests.notices.hospital import SETTINGS, WEIGHTS, Hospital
from tests.notices.test_any_order import check, check_every_study_is_finished_or_needs_attention
from tests.priors.visits import latest_reports, review

STEPS, ROUNDS = 20, 3


class Clinic(Hospital):
    """Four studies of one patient, in different years."""

    weights = WEIGHTS | {"delete": 1, "scan": 4, "correct": 1, "release": 3, "restore": 0}

    def __init__(self, harness, seed):
        super().__init__(harness, seed)
        self.patients, self.years = {generate_uid(): "P" for _ in range(4)}, {}

    def open(self):
        for _ in range(6):
            self.scan()
        while self.unscanned:
            self.finish_scan()
        self.finish_all_work()

    def tags_of(self, uid):
        if uid not in self.years:
            self.years[uid] = self.random.choice(sorted({*range(2000, 2026)} - {*self.years.values()}))
        tags = {"StudyDate": f"{self.years[uid]}0301", "SeriesDescription": tiny.VISIT}
        return super().tags_of(uid) | tags

    def delete(self):
        """The study is deleted from the PACS too, so its own objects need no withdrawal."""
        self.finish_all_work()
        uid = self.any_study()
        kept = [images for images in self.series if images[0].StudyInstanceUID != uid]
        if kept and uid in self.harness.stored_states() and not self.abandoned and not self.unscanned:
            delete_study(self.harness.site, uid, "admin", force=True)
            self.series, self.stale_copies = kept, []
            self.patients[generate_uid()] = self.patients.pop(uid)
            for received in self.harness.received.values():
                for key in [key for key, each in received.items() if each.StudyInstanceUID == uid]:
                    del received[key]

    def catch_up(self):
        super().catch_up()
        review(self.harness)


def is_valid(row):
    return row.state == "current" and row.revision == row.study.revision and not row.study.conflict


def implied_and_current(ledger):
    """Return the visits of each study's comparison, as the valid results imply and as they are."""
    rows = ledger.scalars(select(ResultRow)).all()
    visits = {row: Visit.from_json(row.visit) for row in rows if row.visit and is_valid(row)}
    implied = {}
    for study in {row.study for row in visits}:
        own = [row for row in visits if row.study is study]
        is_held = all(row.is_held and not row.offered_at for row in own)
        usable = [visits[row] for row in visits if is_held or not row.is_held or row.offered_at]
        if result := compare([visits[row] for row in own], usable):
            implied[study.uid] = result.status, {each.series_uid for each in result.compared}
    current = [row for row in rows if row.is_comparison and is_valid(row)]
    assert len({row.study_id for row in current}) == len(current)
    assert all(source in visits for row in current for source in row.sources)
    found = {
        row.study.uid: (row.status, {visits[each].series_uid for each in row.sources}) for row in current
    }
    return implied, found


@pytest.fixture
def offers(monkeypatch):
    """Check each comparison's sources at the moment that it goes out."""
    offer, checked = outbox.offer, []

    def checking_offer(ledger, item):
        if is_offered := offer(ledger, item):
            row = ledger.scalars(select(ObjectRow).filter_by(path=item.path)).one().result
            checked.extend(
                is_valid(source) and bool(source.offered_at or not source.is_held)
                for source in (row.sources if row else ())
            )
        return is_offered

    monkeypatch.setattr(outbox, "offer", checking_offer)
    return checked


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2])
def test_once_work_ends_the_comparisons_are_those_that_the_results_imply(make_harness, offers, seed):
    clinic = Clinic(harness := make_harness(**SETTINGS), seed)
    clinic.open()
    for _ in range(ROUNDS):
        for _ in range(STEPS):
            clinic.step()
        clinic.finish_all_work()
        assert not all(clinic.answer() for _ in range(5)), "A study stays blocked."
        clinic.finish_all_work()

        implied, current = harness.do(implied_and_current)
        assert current == implied
        check_every_study_is_finished_or_needs_attention(harness)
        for destination in DESTINATIONS:
            check(clinic, destination)
            shown, rows = latest_reports(harness.received[destination].values()), harness.results_by_object()
            assert {rows[report.SOPInstanceUID].state for report in shown.values()} <= {"current"}
    assert set(offers) == {True}
    assert not harness.do(lambda ledger: any(ledger.scalars(select(StudyRow.changed_at))))
