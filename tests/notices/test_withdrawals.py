"""A result that a destination may have is replaced there or withdrawn there, once."""

import pytest

from node.delivery.notice_worker import NoticeWorker
from node.ledger import admin_actions, jobs, outbox
from node.retention import purge
from tests.node import tiny
from tests.node.tiny import SLICES, changed, make_pair, make_series
from tests.notices.harness import (
    DESTINATIONS,
    WITHDRAWAL,
    descriptions,
    moved,
    series_uids,
    with_directive,
    withdrawn_by,
)


def replacement_notes(objects):
    return {d.ImageComments.rpartition("Replacement: ")[2] for d in objects if d.Modality == "SEG"}


@pytest.mark.parametrize(
    ("directive", "why"),
    [("UNFIT", "The scan is UNFIT."), ("HEAD", "There is no chest."), ("BUG", "The new analysis failed.")],
)
def test_a_correction_that_gives_no_result_withdraws_the_old_one_once(harness, uid, directive, why):
    pair, first = harness.delivered_pair(uid)
    harness.correct(pair, directive)

    (page,) = harness.review_and_send()
    assert (page.SeriesDescription, page.StudyInstanceUID) == (WITHDRAWAL, uid)
    assert withdrawn_by(page) == series_uids(first)
    assert all(text in page.ImageComments for text in ("corrected tags", why))
    assert not any(text in page.ImageComments for text in ("Research", "secret"))
    assert harness.report(uid).state == ("failed" if directive == "BUG" else "withdrawn")

    harness.analyse(with_directive(make_series(uid, 4), directive))
    assert harness.review_and_send() == []


def test_no_page_goes_while_the_result_may_yet_be_confirmed_or_replaced(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.receive(with_directive(pair[-1:], "SOFT"))
    assert harness.review_and_send() == []
    assignment = harness.claim()
    assert harness.review_and_send() == []
    harness.finish(assignment)
    harness.review()

    assert all("Version 2" in description for description in descriptions(harness.review_and_send()))
    assert harness.report(uid).notices == ()


@pytest.mark.slow
def test_a_page_that_has_not_left_is_dropped_if_the_result_is_confirmed_again(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "UNFIT")
    harness.review()
    harness.receive(pair[-1:])
    assert harness.review_and_send() == []

    harness.analyse()
    assert harness.review_and_send() == []
    assert harness.versions(uid) == [("tiny_pair", 1, "current")]
    assert purge(harness.site, uid)


@pytest.mark.slow
def test_a_page_is_discarded_if_the_study_changes_while_it_is_drawn(harness, uid, monkeypatch):
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "UNFIT")
    create = harness.site.data.create

    def create_after_a_correction(name):
        monkeypatch.setattr(harness.site.data, "create", create)
        harness.receive(pair[-1:])
        return create(name)

    monkeypatch.setattr(harness.site.data, "create", create_after_a_correction)
    assert harness.review_and_send() == []
    assert list(harness.config.data_dir.glob("results/*/*/*.dcm")) == []


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.slow
def test_a_study_whose_images_all_moved_gets_its_page_under_its_own_patient(harness, uid, is_purged):
    pair, first = harness.delivered_pair(uid, SpecificCharacterSet="ISO_IR 100", AccessionNumber="A1")
    assert not is_purged or purge(harness.site, uid)
    harness.receive(elsewhere := moved(pair))
    harness.review(after_seconds=0)
    assert harness.send() == []  # they may be moved back

    (page,) = harness.review_and_send()
    assert withdrawn_by(page) == series_uids(first)
    assert page.get_item("PatientName").value == "Müller^Zoë".encode("latin-1")
    assert (page.PatientID, page.AccessionNumber) == (tiny.PATIENT["PatientID"], "A1")
    assert not any(text in str(page) for text in ("RIGHT", "Right", elsewhere[0].StudyInstanceUID))


@pytest.mark.slow
def test_a_stray_series_that_is_the_last_to_leave_does_not_put_its_patient_on_the_page(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    stray = make_series(uid, 4, PatientID="STRAY")
    harness.receive([*stray, *moved(pair), *moved(stray)])

    (page,) = harness.review_and_send()
    assert page.PatientID == tiny.PATIENT["PatientID"]


def test_after_a_merge_the_page_waits_for_agreement_and_names_one_patient_alone(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    *most, last = changed(
        pair, PatientID="MERGED", PatientName="山田^太郎", SpecificCharacterSet="ISO_IR 192"
    )
    harness.receive(most)
    assert harness.review_and_send() == []
    harness.receive([last])
    harness.do(jobs.fail, harness.claim(), "The worker died.", 1)

    former, page = harness.review_and_send()
    assert (former.PatientID, "MERGED" in str(former)) == (tiny.PATIENT["PatientID"], False)
    assert (page.PatientID, page.PatientName) == ("MERGED", "山田^太郎")
    assert not any(text in str(page) for text in tiny.PATIENT.values())


def test_the_same_images_give_a_new_version_that_says_it_follows_the_withdrawal(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "UNFIT")
    harness.review_and_send()
    harness.correct(pair)

    (note,) = replacement_notes(harness.review_and_send())
    assert note.startswith("Version 2, replaces the result of")
    assert note.endswith(", which was withdrawn.")
    assert (harness.report(uid).state, harness.review_and_send()) == ("done", [])


@pytest.mark.slow
def test_other_images_in_an_emptied_study_follow_its_withdrawal_too(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.receive(moved(pair))
    harness.review_and_send()
    harness.analyse()
    harness.analyse(make_pair(uid))

    (note,) = replacement_notes(d for d in harness.review_and_send() if d.StudyInstanceUID == uid)
    assert "which was withdrawn" in note


@pytest.mark.parametrize(("directive", "allowed", "lost"), [("NOSCORE", True, 4), ("SOFT", False, 2)])
def test_a_score_that_the_new_version_does_not_include_is_withdrawn_alone(
    make_harness, uid, directive, allowed, lost
):
    harness = make_harness(research_scores=True)
    pair, first = harness.delivered_pair(uid)
    harness.reload(research_scores=allowed)
    harness.correct(pair, directive)

    (page,) = [dataset for dataset in harness.review_and_send() if dataset.SeriesDescription == WITHDRAWAL]
    scores = [d for d in first if d.SeriesDescription.startswith(("Research", "Other"))]
    assert withdrawn_by(page) == series_uids(scores[:lost])
    assert not any(text in page.ImageComments for text in ("0.62", "held"))
    assert harness.report(uid).state == "done"


@pytest.mark.slow
def test_at_the_limit_on_replacements_the_last_version_is_withdrawn(make_harness, uid):
    harness = make_harness(limits={"replacements": 0})
    pair, _ = harness.delivered_pair(uid)
    harness.correct(pair, "SOFT")

    (page,) = harness.review_and_send()
    assert "limit on replacements" in page.ImageComments
    assert "--rerun" in harness.report(uid).reason


@pytest.mark.slow
def test_a_rerun_gives_the_fallbacks_result_once_the_fuller_one_is_withdrawn(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.receive(moved(pair[SLICES:]))
    while assignment := harness.claim():
        harness.finish(assignment)
    assert WITHDRAWAL in descriptions(harness.review_and_send())

    assert harness.act(admin_actions.reanalyse, uid, rerun=True)
    harness.analyse()
    harness.review_and_send()
    assert harness.versions(uid) == [("tiny_pair", 1, "replaced"), ("tiny_single", 2, "current")]


@pytest.mark.slow
def test_each_destination_is_told_of_just_what_it_may_have(make_harness, uid):
    harness = make_harness(send_to=DESTINATIONS)
    pair, first = harness.delivered_pair(uid)
    harness.correct(pair, "UNFIT")
    assert (descriptions(harness.review_and_send()), harness.review_and_send("archive")) == ([WITHDRAWAL], [])

    harness.correct(pair)
    (unanswered,) = harness.send("archive", is_answered=False)
    harness.correct(pair, "UNFIT")
    assert harness.review_and_send() == []
    (page,) = harness.review_and_send("archive")
    assert withdrawn_by(page) == {unanswered.SeriesInstanceUID} != series_uids(first)


def test_a_replacement_follows_its_predecessor_whatever_the_rules_say_now(harness, uid):
    pair, first = harness.delivered_pair(uid)
    harness.reload(send_to=("archive",), delivery="hold", research_scores=True)
    harness.correct(pair, "SOFT")

    assert descriptions(harness.review_and_send()) == [
        f"{title} (Version 2, replaces 1)" for title in descriptions(first)
    ]
    assert (harness.review_and_send("archive"), harness.report(uid).state) == ([], "held")


@pytest.mark.slow
def test_a_destination_that_missed_a_version_gets_the_one_after(make_harness, uid):
    harness = make_harness(send_to=DESTINATIONS)
    pair, _ = harness.delivered_pair(uid)
    harness.send("archive")
    harness.reload(send_to=("pacs",))
    for directive in ("SOFT", "SOFTER"):
        harness.correct(pair, directive)
        harness.review_and_send()

    (note,) = replacement_notes(harness.review_and_send("archive"))
    assert note.startswith("Version 3")
    assert note.endswith("and all earlier versions.")


@pytest.mark.slow
def test_a_hold_applies_again_once_the_predecessor_is_withdrawn(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.reload(delivery="hold")
    harness.correct(pair, "UNFIT")
    assert descriptions(harness.review_and_send()) == [WITHDRAWAL]
    harness.correct(pair)
    assert (harness.review_and_send(), harness.report(uid).state) == ([], "held")


@pytest.mark.slow
def test_a_replacement_that_the_destination_refuses_leaves_a_withdrawal(harness, uid):
    pair, first = harness.delivered_pair(uid)
    harness.correct(pair, "SOFT")
    for item in harness.due():
        harness.do(outbox.park, item, "Refused.")

    (page,) = harness.review_and_send()
    assert withdrawn_by(page) == series_uids(first)


@pytest.mark.slow
def test_a_page_for_a_peer_that_has_left_the_config_is_parked_and_says_why(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.reload(peers={}, send_to=())
    harness.correct(pair, "UNFIT")
    harness.review()
    assert harness.report(uid).state == "parked"
    assert "pacs has an earlier result" in harness.report(uid).reason


@pytest.mark.slow
def test_a_rule_that_no_longer_takes_a_study_withdraws_nothing(make_harness, uid):
    before = make_harness()
    before.delivered_pair(uid)
    harness = make_harness(rules=[{"name": "knees", "match": {"BodyPartExamined": "KNEE"}}])
    harness.now = before.now
    harness.analyse(make_series(uid, 4))
    assert (harness.review_and_send(), harness.versions(uid)) == ([], [("tiny_pair", 1, "current")])


@pytest.mark.slow
def test_a_page_that_cannot_be_made_delays_no_other_and_is_tried_again(harness, uid, monkeypatch):
    pairs = [harness.delivered_pair(each)[0] for each in (uid, f"{uid[:-2]}.1")]
    for pair in pairs:
        harness.correct(pair, "UNFIT")
    make_next, failures = NoticeWorker._make_next, [OSError()]

    def fail_once(notice_worker, study_uid):
        if failures:
            raise failures.pop()
        return make_next(notice_worker, study_uid)

    monkeypatch.setattr(NoticeWorker, "_make_next", fail_once)
    assert [len(harness.review_and_send()), len(harness.review_and_send())] == [1, 1]
