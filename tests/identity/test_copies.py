"""A PACS moves a scan to another patient and gives it new UIDs, so only its pixels identify it."""

import pytest
from pydicom.uid import JPEGLSLossless, generate_uid

from node.ledger import admin_actions
from tests.dicom.resave import as_enhanced
from tests.identity.steps import (
    RIGHT,
    WRONG,
    choose,
    first_text,
    free,
    noisy_pair,
    patients_with_results,
    report_of,
    settle,
    with_new_uids,
)
from tests.node import tiny
from tests.notices.harness import WITHDRAWAL, descriptions, moved

WARNING = "do not use them"


def copy_to_right_patient(harness, images):
    copy = with_new_uids(images, **RIGHT)
    harness.receive(copy)
    return copy[0].StudyInstanceUID, settle(harness)


@pytest.fixture
def pair(harness, uid):
    """Its result has been delivered."""
    harness.receive(images := noisy_pair(uid))
    settle(harness)
    return images


@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
def test_the_new_patient_gets_one_result_that_names_the_copied_series(harness, uid, pair, is_freed):
    old = {f"{each.SeriesNumber} {each.SeriesDescription}" for each in harness.received["pacs"].values()}
    if is_freed:
        free(harness, uid)

    new_uid, sent = copy_to_right_patient(harness, pair)

    report = report_of(sent)
    assert {each.PatientID for each in sent} == {"RIGHT"}
    assert all(words in first_text(report) for words in (WARNING, *old))
    assert "PredecessorDocumentsSequence" not in report
    assert not any(WRONG.encode() in tiny.as_bytes(each) for each in sent)
    assert harness.versions(new_uid) == [("tiny_pair", 2, "current")]
    assert harness.stored_states() == {uid: "blocked", new_uid: "done"}


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
@pytest.mark.parametrize("was_moved", [True, False], ids=["moved", "anonymised"])
def test_a_person_says_whether_the_old_result_stands(harness, uid, pair, is_freed, was_moved):
    if is_freed:
        free(harness, uid)
    new_uid, _ = copy_to_right_patient(harness, pair)

    assert harness.act(admin_actions.decide_on_copies, uid, belong_here=not was_moved)

    assert descriptions(settle(harness)) == [WITHDRAWAL] * was_moved
    assert patients_with_results(harness) == ({"RIGHT"} if was_moved else {"RIGHT", WRONG})
    assert not harness.report(uid).state.needs_attention

    harness.act(admin_actions.reanalyse, new_uid, rerun=True)
    assert WARNING in first_text(report_of(settle(harness)))
    assert not harness.report(uid).state.needs_attention


@pytest.mark.slow
def test_a_stale_resend_after_the_person_said_moved_gives_the_old_patient_nothing(harness, uid, pair):
    copy_to_right_patient(harness, pair)
    harness.act(admin_actions.decide_on_copies, uid, belong_here=False)
    settle(harness)

    harness.receive(pair)

    assert settle(harness) == []
    assert patients_with_results(harness) == {"RIGHT"}


@pytest.mark.slow
def test_an_unsent_result_of_the_old_study_waits_and_nothing_is_warned_of(harness, uid):
    harness.analyse(pair := noisy_pair(uid))
    new_uid, sent = copy_to_right_patient(harness, pair)

    assert {each.PatientID for each in sent} == {"RIGHT"}
    assert WARNING not in first_text(report_of(sent))
    assert (harness.versions(new_uid), harness.report(uid).state) == (
        [("tiny_pair", 1, "current")],
        "blocked",
    )


@pytest.mark.slow
def test_a_copy_in_another_transfer_syntax_is_recognised(harness, uid, pair):
    for image in pair:
        image.compress(JPEGLSLossless)
    copy_to_right_patient(harness, pair)
    assert harness.report(uid).state == "blocked"


@pytest.mark.slow
def test_a_copy_as_multi_frame_images_is_recognised(harness, uid, pair):
    copy_to_right_patient(harness, as_enhanced(pair[: tiny.SLICES]) + as_enhanced(pair[tiny.SLICES :]))
    assert harness.report(uid).state == "blocked"


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", [slice(tiny.SLICES), slice(1, tiny.SLICES)], ids=["a series", "less a slice"]
)
def test_a_copy_of_part_of_the_scan_is_recognised(harness, uid, pair, part):
    copy_to_right_patient(harness, pair[part])
    assert harness.report(uid).state == "blocked"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["same patient", "other pixels", "blank frames"])
def test_other_studies_raise_no_doubt(harness, uid, case):
    first = tiny.make_pair(uid) if case == "blank frames" else noisy_pair(uid)
    second = noisy_pair(uid, seed=1) if case == "other pixels" else first
    for images in (first, with_new_uids(second, **({} if case == "same patient" else RIGHT))):
        harness.receive(images)
        assert WARNING not in first_text(report_of(settle(harness)))
    assert set(harness.stored_states().values()) == {"done"}


@pytest.mark.slow
def test_a_second_move_puts_the_first_copy_in_doubt_too(harness, uid, pair):
    second_uid, _ = copy_to_right_patient(harness, pair)
    harness.receive(third := with_new_uids(pair, PatientID="THIRD"))
    settle(harness)

    third_uid = third[0].StudyInstanceUID
    assert harness.stored_states() == {uid: "blocked", second_uid: "blocked", third_uid: "done"}
    assert harness.versions(third_uid) == [("tiny_pair", 3, "current")]


@pytest.mark.slow
def test_a_move_that_keeps_the_study_uid_leaves_no_result_with_the_wrong_patient(harness, uid, pair):
    harness.receive(tiny.changed(with_new_uids(pair, **RIGHT), StudyInstanceUID=uid))
    assert (settle(harness), harness.report(uid).state) == ([], "blocked")

    choose(harness, uid, RIGHT["PatientName"])

    settle(harness)
    assert patients_with_results(harness) == {"RIGHT"}


@pytest.mark.slow
def test_a_scan_that_moves_into_an_older_study_puts_the_study_that_it_left_in_doubt(harness, uid):
    harness.receive([tiny.dose_screen(older := generate_uid(), **RIGHT), *(images := noisy_pair(uid))])
    settle(harness)
    harness.receive(tiny.changed(with_new_uids(images, **RIGHT), StudyInstanceUID=older))

    assert WARNING in first_text(report_of(settle(harness)))
    assert harness.stored_states() == {uid: "blocked", older: "done"}


@pytest.mark.slow
@pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])
def test_a_move_that_keeps_the_images_uids_warns_of_the_copied_series_too(harness, uid, pair, is_freed):
    if is_freed:
        free(harness, uid)
    harness.receive(images := moved(pair))

    assert WARNING in first_text(report_of(settle(harness)))
    assert harness.stored_states() == {uid: "withdrawn", images[0].StudyInstanceUID: "done"}
    assert harness.report(uid).series == ()


@pytest.mark.slow
def test_correcting_the_old_study_to_the_copys_patient_unblocks_it(harness, uid, pair):
    copy_to_right_patient(harness, pair)
    harness.receive(tiny.changed(pair, **RIGHT))
    settle(harness)
    assert (harness.report(uid).state, patients_with_results(harness)) == ("done", {"RIGHT"})


def test_a_series_that_moved_back_is_not_put_in_doubt_by_the_study_that_it_left(harness, uid):
    series = tiny.with_noise(tiny.make_series(uid, 3), 1)
    other = tiny.with_noise(tiny.make_series(other_uid := generate_uid(), **RIGHT), 2)
    for images in (series, [*other, *tiny.changed(series, StudyInstanceUID=other_uid, **RIGHT)], series):
        harness.receive(images)
        settle(harness)

    harness.act(admin_actions.decide_on_copies, uid, belong_here=True)
    settle(harness)

    assert harness.report(uid).state == "done"
