"""Merges, stale resends, mistyped objects, uploads and restores: results stay with the right patient."""

import pytest

from node.intake.receiving import Origin
from node.ledger import admin_actions
from tests.identity.steps import (
    RIGHT,
    WRONG,
    choose,
    free,
    noisy_pair,
    pages,
    patients_with_results,
    report_of,
    settle,
)
from tests.node import tiny
from tests.node.bench import run
from tests.notices.harness import (
    REJECTION,
    WITHDRAWAL,
    NoticeHarness,
    descriptions,
    moved,
    series_uids,
    withdrawn_by,
)

NAME, MISTYPED = tiny.PATIENT["PatientName"], "Mueller^Zoe"
before_and_after_retention = pytest.mark.parametrize("is_freed", [False, True], ids=["stored", "freed"])


def corrected(harness, uid, correct, is_freed):
    """Deliver a result to the wrong patient and then to the right one. Return both copies of the images."""
    harness.receive(stale := noisy_pair(uid))
    settle(harness)
    harness.receive(right := correct(stale))
    settle(harness)
    assert patients_with_results(harness) == {"RIGHT"}
    for each in {uid, right[0].StudyInstanceUID} if is_freed else ():
        free(harness, each)
    return stale, right


def merged(images):
    return tiny.changed(images, **RIGHT)


@pytest.mark.slow
@before_and_after_retention
@pytest.mark.parametrize("count", [1, None], ids=["one image", "all"])
@pytest.mark.parametrize("correct", [merged, moved])
def test_a_stale_resend_sends_nothing_and_asks_a_person(harness, uid, correct, count, is_freed):
    stale, _ = corrected(harness, uid, correct, is_freed)

    harness.receive(stale[:count])

    assert settle(harness) == []
    assert harness.stored_states()[uid] == "blocked"

    if correct is merged:
        assert choose(harness, uid, RIGHT["PatientName"]) == len(stale[:count])
    else:
        assert harness.act(admin_actions.decide_on_copies, uid, belong_here=False)
    assert settle(harness) == []
    assert not any(harness.report(each).state.needs_attention for each in harness.stored_states())

    harness.receive(stale[:count])
    assert settle(harness) == []


@pytest.mark.slow
@before_and_after_retention
@pytest.mark.parametrize("correct", [merged, moved])
def test_a_person_can_say_that_the_correction_was_the_mistake(harness, uid, correct, is_freed):
    first, second = corrected(harness, uid, correct, is_freed)
    harness.receive(first)

    if correct is merged:
        choose(harness, uid, NAME)
    else:
        harness.act(admin_actions.decide_on_copies, uid, belong_here=True)

    assert report_of(settle(harness)).PatientID == WRONG
    assert patients_with_results(harness) == {WRONG}
    assert not any(harness.report(each).state.needs_attention for each in harness.stored_states())

    harness.receive(second)
    assert settle(harness) == []


def test_stale_images_in_the_middle_of_a_correction_lose_no_image(harness, uid):
    stale, _ = harness.delivered_pair(uid)
    right = merged(stale)
    harness.receive([*right[:5], *stale, *right[5:]])
    assert (settle(harness), harness.report(uid).state) == ([], "blocked")

    choose(harness, uid, RIGHT["PatientName"])

    assert report_of(settle(harness)).PatientID == "RIGHT"
    assert [series.images for series in harness.report(uid).series] == [tiny.SLICES] * 2


@before_and_after_retention
def test_a_merge_withdraws_the_result_under_the_former_patient(harness, uid, is_freed):
    pair, first = harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    harness.receive(merged(pair))

    sent = settle(harness)

    (page,) = pages(sent)
    assert (page.PatientID, withdrawn_by(page)) == (WRONG, series_uids(first))
    assert report_of(sent).PatientID == "RIGHT"

    harness.act(admin_actions.retract, uid)
    assert {page.PatientID for page in pages(settle(harness))} == {"RIGHT"}
    assert patients_with_results(harness) == set()


def test_a_retraction_of_a_blocked_study_goes_at_once_under_the_results_own_patient(harness, uid):
    _, first = harness.delivered_pair(uid)
    harness.receive(tiny.make_series(uid, 4, **RIGHT, IssuerOfPatientID="A longer record"))
    harness.act(admin_actions.retract, uid)

    harness.review(after_seconds=0)
    sent = harness.send()

    assert sorted(descriptions(sent)) == [REJECTION, WITHDRAWAL]
    assert {(each.PatientID, str(each.PatientName)) for each in sent} == {(WRONG, NAME)}
    assert withdrawn_by(*pages(sent)) == series_uids(first)
    assert harness.report(uid).state == "blocked"


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["unsent", "sent", "freed"])
def test_a_person_drops_a_dose_report_with_a_mistyped_name(harness, uid, stage):
    harness.analyse(tiny.make_pair(uid))
    if stage != "unsent":
        settle(harness)
    if stage == "freed":
        free(harness, uid)
    harness.receive([tiny.dose_screen(uid, PatientName=MISTYPED)])
    assert (settle(harness), harness.report(uid).state) == ([], "blocked")

    assert choose(harness, uid, NAME) == 1

    assert bool(settle(harness)) is (stage == "unsent")
    assert {str(each.PatientName) for each in harness.received["pacs"].values()} == {NAME}
    assert (harness.versions(uid), harness.report(uid).state) == ([("tiny_pair", 1, "current")], "done")


@pytest.mark.slow
def test_choosing_the_dose_reports_name_withdraws_the_result_until_the_scan_is_corrected(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.receive([tiny.dose_screen(uid, PatientName=MISTYPED)])

    assert choose(harness, uid, MISTYPED) == len(pair)
    assert descriptions(settle(harness)) == [WITHDRAWAL]

    harness.receive(tiny.changed(pair, PatientName=MISTYPED))
    assert report_of(settle(harness)).PatientName == MISTYPED


@pytest.mark.slow
@before_and_after_retention
@pytest.mark.parametrize(
    ("change", "makes_a_version"),
    [
        ({"IssuerOfPatientID": "HOSPITAL"}, False),
        ({"PatientName": NAME.upper()}, False),
        ({"StudyDescription": "Chest", "ConvolutionKernel": "B31f"}, False),
        ({"AccessionNumber": "OTHER"}, True),
        ({"StudyDate": "20240103"}, True),
        ({"StudyID": "GIVES A WARNING"}, True),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_resend_makes_a_version_only_if_it_changes_a_statement_or_the_filing(
    harness, uid, change, makes_a_version, is_freed
):
    pair, _ = harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    harness.receive(tiny.changed(pair, **change))

    sent = settle(harness)

    assert (bool(sent), pages(sent)) == (makes_a_version, [])
    assert harness.versions(uid)[-1] == ("tiny_pair", 1 + makes_a_version, "current")


@pytest.mark.slow
def test_a_resend_that_changes_a_figure_makes_a_version(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    free(harness, uid)
    harness.receive(tiny.changed(pair, RescaleIntercept=10))
    assert "PredecessorDocumentsSequence" in report_of(settle(harness))


@pytest.mark.slow
def test_a_clerical_change_to_some_images_after_retention_withdraws_nothing(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    free(harness, uid)
    for part in (pair[:1], pair[: tiny.SLICES], pair):
        harness.receive(tiny.changed(part, StudyDescription="Chest", IssuerOfPatientID="HOSPITAL"))
        assert settle(harness) == []


def upload(harness, images):
    for image in images:
        harness.intake.receive([tiny.as_bytes(image)], "admin", origin=Origin.UPLOAD)


def test_an_uploads_results_stay_on_the_node_until_a_person_sends_them(harness, uid):
    upload(harness, tiny.make_pair(uid))

    assert (settle(harness), harness.report(uid).state) == ([], "held")
    assert harness.do(admin_actions.releasable) == []

    harness.act(admin_actions.release, uid)
    assert report_of(settle(harness)).PatientID == WRONG


@pytest.mark.slow
@before_and_after_retention
@pytest.mark.parametrize("change", [merged, moved])
def test_an_upload_under_another_patient_sends_nothing_about_a_delivered_study(
    harness, uid, change, is_freed
):
    pair, _ = harness.delivered_pair(uid)
    if is_freed:
        free(harness, uid)
    upload(harness, outside := change(pair))
    uploaded_uid = outside[0].StudyInstanceUID

    assert (settle(harness), harness.report(uploaded_uid).state) == ([], "blocked")

    if change is merged:
        choose(harness, uid, RIGHT["PatientName"])
    else:
        harness.act(admin_actions.decide_on_copies, uploaded_uid, belong_here=True)
    assert set(descriptions(settle(harness))) == {WITHDRAWAL}
    assert (patients_with_results(harness), harness.report(uploaded_uid).state) == (set(), "held")


@pytest.mark.slow
def test_a_declined_upload_sends_no_page(make_harness, uid):
    harness = make_harness(notify_declined=True)
    upload(harness, tiny.make_pair(uid, StudyID="UNFIT"))
    assert settle(harness) == []


def test_a_restored_node_sends_nothing_until_it_has_heard_of_later_moves(harness, uid, tmp_path):
    harness.analyse(pair := tiny.make_pair(uid))
    (folder := tmp_path / "restored").mkdir()
    assert run("backup", folder / "data", "--config", harness.config_file).exit_code == 0
    restored = NoticeHarness(folder)
    restored.now = harness.now

    assert settle(restored) == []
    assert restored.report(uid).state.needs_attention

    restored.receive(moved(pair))
    assert restored.do(admin_actions.resume_delivery, restored.site.data, "admin")
    assert {each.PatientID for each in settle(restored)} == {"RIGHT"}
    restored.ledger.close()


def test_no_page_is_filed_under_a_stranger_whose_dose_report_outlasts_the_scan(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.receive([tiny.dose_screen(uid, PatientID="STRANGER"), tiny.rejection_note(pair)])

    (page,) = settle(harness)
    assert (page.PatientID, harness.report(uid).state) == (tiny.PATIENT["PatientID"], "withdrawn")


@pytest.mark.slow
def test_an_emptied_birth_date_is_not_taken_for_a_return_to_the_former_one(harness, uid):
    pair, _ = harness.delivered_pair(uid, PatientBirthDate="19500101")
    for birth_date in ("19600101", ""):
        harness.analyse(tiny.changed(pair, PatientBirthDate=birth_date))
    assert len(harness.stored_files()) == len(pair)
