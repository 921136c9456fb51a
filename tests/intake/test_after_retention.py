"""A resend does to a study what it would have done before retention freed its images."""

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid
from sqlalchemy import select

from node.intake import duplicates
from node.ledger.tables import PatientRow, SeriesRow, StudyRow
from node.retention import delete_study, purge
from tests.node.bench import report_of
from tests.node.tiny import PATIENT, SLICES, changed, dose_screen, make_pair, make_series

MERGED = {"PatientID": "RIGHT", "PatientName": "Right^One"}
CURRENT, FLAGGED = [("tiny_pair", 1, "current")], [("tiny_pair", 1, "flagged")]


@pytest.fixture
def pair(bench, uid):
    """Its result has been delivered."""
    bench.analyse(images := make_pair(uid))
    bench.deliver()
    return images


@pytest.fixture
def freed(bench, uid, pair):
    assert purge(bench.site, uid)
    return pair


def column(bench, uid, wanted):
    values = select(wanted).join(StudyRow).where(StudyRow.uid == uid)
    return bench.do(lambda ledger: sorted(ledger.scalars(values)))


def test_a_partial_resend_replaces_nothing_and_a_full_one_makes_no_new_objects(bench, uid, freed):
    for part in (freed[:SLICES], freed[SLICES:-1], freed):
        bench.analyse(part)
        assert bench.deliver() == []
    assert bench.versions(uid) == CURRENT
    assert [series.images for series in bench.report(uid).series] == [SLICES, SLICES]
    assert not bench.do(lambda ledger: ledger.find_study(uid).purged_at)


def test_a_late_object_with_fewer_details_is_no_merge_and_nor_is_the_resend_after_it(bench, uid, freed):
    bench.receive([dose_screen(uid, PatientName=""), *freed])
    assert bench.versions(uid) == CURRENT
    assert len(column(bench, uid, PatientRow.name)) == 2


@pytest.mark.parametrize(
    "details", [MERGED, {"PatientSex": "F", "PatientID": PATIENT["PatientID"]}], ids=["ID", "sex"]
)
def test_a_merge_flags_the_result_at_its_first_image_and_replaces_it_at_its_last(bench, uid, freed, details):
    first, *rest = changed(freed, **details)
    bench.receive([first])
    assert bench.versions(uid) == FLAGGED
    assert column(bench, uid, PatientRow.patient_id) == [details["PatientID"]]

    bench.analyse(rest)
    report = report_of(bench.deliver())
    assert (report.PatientID, "PredecessorDocumentsSequence" in report) == (details["PatientID"], True)
    assert bench.versions(uid) == [("tiny_pair", 1, "replaced"), ("tiny_pair", 2, "current")]


def test_another_patients_new_series_blocks_the_study_until_the_old_ones_come_again(bench, uid, freed):
    bench.receive(make_series(uid, 4, **MERGED))
    assert (bench.report(uid).state, bench.versions(uid), bench.claim()) == ("blocked", CURRENT, None)

    bench.receive(changed(freed[:1], **MERGED))
    assert (bench.report(uid).state, bench.versions(uid)) == ("settling", FLAGGED)


def test_corrected_tags_replace_the_result_and_the_rows(bench, uid, freed):
    bench.analyse(changed(freed, AccessionNumber="NEW", SeriesDescription="Mended"))
    assert {dataset.AccessionNumber for dataset in bench.deliver()} == {"NEW"}
    assert [series.description for series in bench.report("NEW").series] == ["Mended"] * 2


@pytest.mark.parametrize("resent_first", [0, 1])
def test_a_move_flags_the_result_and_takes_the_series_away(bench, uid, freed, resent_first):
    bench.receive(freed[:resent_first])
    bench.receive(changed(freed[1:2], StudyInstanceUID=generate_uid(), **MERGED))
    assert bench.versions(uid) == FLAGGED
    assert len(column(bench, uid, SeriesRow.uid)) == 1 + resent_first
    assert column(bench, uid, PatientRow.patient_id) == [PATIENT["PatientID"]]


def test_a_study_that_only_reuses_a_series_uid_moves_nothing(bench, uid, freed):
    bench.receive(make_series(generate_uid(), SeriesInstanceUID=freed[0].SeriesInstanceUID, **MERGED))
    assert (bench.versions(uid), len(column(bench, uid, SeriesRow.uid))) == (CURRENT, 2)


def test_a_duplicate_keeps_retention_from_a_study_in_the_middle_of_its_resend(bench, uid, pair):
    chosen_at = bench.now
    assert bench.claim() is None  # time passes
    bench.receive(pair[:1])
    assert not purge(bench.site, uid, received_by=chosen_at)


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.slow), "after"])
@pytest.mark.parametrize(
    "free", [purge, lambda site, uid: delete_study(site, uid, "admin")], ids=["purge", "delete"]
)
@pytest.mark.parametrize("is_moved", [False, True], ids=["duplicate", "moved"])
def test_a_resend_is_kept_if_its_copy_goes_during_the_comparison(
    bench, uid, pair, monkeypatch, moment, free, is_moved
):
    def compare_and_lose(*arguments, compare=duplicates.compare, **options):
        found = compare(*arguments, **options)
        free(bench.site, uid)
        return found if moment == "after" else compare(*arguments, **options)

    monkeypatch.setattr(duplicates, "compare", compare_and_lose)
    (resent,) = changed(pair[:1], StudyInstanceUID=generate_uid() if is_moved else uid)
    bench.receive([resent])
    assert [dcmread(path).SOPInstanceUID for path in bench.stored_files()] == [resent.SOPInstanceUID]
    assert sum(series.images for series in bench.report(resent.StudyInstanceUID).series) == 1
