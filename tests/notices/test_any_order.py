"""Whatever happens in whatever order, no destination is left with a wrong result that is not marked."""

import re
from collections import Counter

import pytest
from sqlalchemy import select

from node.ledger.tables import NoticeRow
from tests.notices.harness import DECLINED, DESTINATIONS, REJECTION, WITHDRAWAL, rejected_by, withdrawn_by
from tests.notices.hospital import SETTINGS, Hospital

STEPS = 90


def version_of(dataset):
    return (dataset.SeriesNumber - 9000) // 100 + 1


def part_of(dataset):
    return re.match(r"Research|Other|", dataset.SeriesDescription)[0]


def check(hospital, destination):
    """Return how many of the destination's results were found in each condition."""
    harness, received = hospital.harness, list(hospital.harness.received[destination].values())
    results = [d for d in received if d.SeriesDescription not in (WITHDRAWAL, DECLINED, REJECTION)]
    pages = [d for d in received if d.SeriesDescription == WITHDRAWAL]
    mentions = Counter((page.PatientID, uid) for page in pages for uid in withdrawn_by(page))
    withdrawn = {uid for _, uid in mentions}
    rejected = {uid for d in received if d.SeriesDescription == REJECTION for uid in rejected_by(d)}
    rows = harness.results_by_object()
    current = [d for d in results if rows[d.SOPInstanceUID].state == "current"]
    found = Counter()
    for dataset in results:
        row = rows[dataset.SOPInstanceUID]
        assert (dataset.SOPInstanceUID in rejected) == bool(row.rejection)
        later = [d for d in current if d.StudyInstanceUID == dataset.StudyInstanceUID]
        is_marked_here = (dataset.PatientID, dataset.SeriesInstanceUID) in mentions
        if dataset.StudyInstanceUID in hospital.abandoned and not is_marked_here:
            check_is_not_known_to_have_moved(hospital, row, rows.values())
            found["moved unnoticed"] += 1
        elif not is_marked_here and is_under_a_former_patient(hospital, dataset):
            pytest.fail(f"{dataset.SeriesDescription} stands under {dataset.PatientID}.")
        elif row.state == "current":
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
        assert set(mentions.values()) <= {1}
    return found


def is_under_a_former_patient(hospital, dataset):
    """The node cannot know of a merge in a study that has no images left to send."""
    uid = dataset.StudyInstanceUID
    return hospital.of_study(uid) and dataset.PatientID != hospital.patients[uid]


def check_is_not_known_to_have_moved(hospital, row, all_rows):
    """The node compares the pixels of the series that it analyses, so it may not notice that others moved."""
    measured = {source["uid"] for other in all_rows for source in other.inputs.values()}
    copies = {hospital.new_series_uids.get(source["uid"]) for source in row.inputs.values()}
    assert row.state != "current" or copies.isdisjoint(measured)


def check_every_study_is_finished_or_needs_attention(harness):
    harness.review()
    for uid, state in harness.stored_states().items():
        report = harness.report(uid)
        assert state == report.state
        assert report.state.is_final or report.state.needs_attention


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
    assert set(row.images) <= images.keys() - hospital.rejected
    assert dataset.PatientID == hospital.patients[dataset.StudyInstanceUID]
    assert {images[uid].get("StudyID") for uid in row.images}.isdisjoint(["UNFIT", "UNFIT2", "HEAD", "BUG"])


@pytest.mark.parametrize(
    "seed",
    [
        1,
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8)),
    ],
)
def test_once_work_ends_every_result_that_a_destination_has_is_current_replaced_or_withdrawn(
    make_harness, seed
):
    hospital = Hospital(make_harness(**SETTINGS), seed)
    found = Counter()
    hospital.open()
    for _ in range(2):
        for _ in range(STEPS // 2):
            hospital.step()
        hospital.finish_all_work()
        check_every_study_is_finished_or_needs_attention(hospital.harness)
        assert not all(hospital.answer() for _ in range(5)), "A study stays blocked."
        hospital.finish_all_work()
        for destination in DESTINATIONS:
            found += check(hospital, destination)

    check_none_was_made_twice(hospital)
    assert found
    assert all(hospital.harness.review_and_send(destination) == [] for destination in DESTINATIONS)
    check_every_study_is_finished_or_needs_attention(hospital.harness)
    hospital.harness.ledger.close()
