"""`notify_declined`: one page for one reason, and none where there is a result."""

import pytest
from pydicom.uid import generate_uid

from node.ledger import admin_actions
from node.ledger.notices import MAX_DECLINED_PAGES
from tests.node.tiny import changed, make_pair, make_series
from tests.notices.harness import DECLINED, DESTINATIONS, WITHDRAWAL, descriptions, with_directive


@pytest.fixture
def harness(make_harness):
    return make_harness(notify_declined=True)


def test_one_page_goes_for_one_reason_and_their_number_is_bounded(harness, uid):
    pair = make_pair(uid)
    harness.analyse([*pair[:-1], *with_directive(pair[-1:], "UNFIT")])
    (page,) = harness.review_and_send()
    assert page.SeriesDescription == DECLINED
    assert page.ImageComments.splitlines() == ["This study was not analysed.", "The scan is UNFIT."]

    harness.analyse(with_directive(make_series(uid, 4), "UNFIT9"))
    assert (harness.review_and_send(), harness.report(uid).state) == ([], "declined")

    for number in range(4):
        harness.correct(pair, f"UNFIT{number}")
        harness.review_and_send()
    assert len({page.SeriesNumber for page in harness.received["pacs"].values()}) == MAX_DECLINED_PAGES


@pytest.mark.parametrize("directive", ["STANDARD", "HEAD", "BUG"])
@pytest.mark.slow
def test_none_goes_if_a_fallback_answers_no_analyzer_takes_it_or_the_fault_is_ours(harness, uid, directive):
    harness.analyse(with_directive(make_series(uid), directive))
    assert DECLINED not in descriptions(harness.review_and_send())


@pytest.mark.slow
def test_none_goes_by_default_nor_when_the_setting_is_turned_on_later(make_harness, uid):
    harness = make_harness()
    harness.analyse(with_directive(make_pair(uid), "UNFIT"))
    harness.reload(notify_declined=True)
    assert harness.review_and_send() == []


@pytest.mark.slow
def test_only_the_first_result_after_it_says_that_it_replaces_it(harness, uid):
    pair = make_pair(uid)
    harness.analyse([*pair[:-1], *with_directive(pair[-1:], "UNFIT")])
    harness.review_and_send()
    for directive, says_so in (("STANDARD", True), ("SOFT", False)):
        harness.correct(pair, directive)
        assert {
            'Replaces the "Not analysed" page of' in str(d.get("ImageComments"))
            for d in harness.review_and_send()
            if d.Modality != "SR"
        } == {says_so}


@pytest.mark.slow
def test_a_page_that_has_not_left_is_cancelled_by_a_result(harness, uid):
    pair = make_pair(uid)
    harness.analyse([*pair[:-1], *with_directive(pair[-1:], "UNFIT")])
    harness.review()
    harness.correct(pair)
    assert not any(
        "Not analysed" in d.SeriesDescription + d.get("ImageComments", "") for d in harness.review_and_send()
    )


@pytest.mark.slow
def test_a_withdrawal_is_sent_instead_where_the_destination_has_the_old_result(harness, uid):
    pair, _ = harness.delivered_pair(uid)
    harness.reload(send_to=DESTINATIONS)
    harness.correct(pair, "UNFIT")
    assert [descriptions(harness.review_and_send(to)) for to in DESTINATIONS] == [[WITHDRAWAL], [DECLINED]]


@pytest.mark.slow
def test_it_waits_under_a_hold(harness, uid):
    harness.analyse(with_directive(make_pair(uid), "UNFIT"), delivery="hold")
    assert (harness.review_and_send(), harness.report(uid).state) == ([], "held")
    assert harness.act(admin_actions.release, uid) == 1
    assert descriptions(harness.review_and_send()) == [DECLINED]


def test_no_notice_that_comes_back_is_kept_or_starts_anything(harness, uid):
    harness.receive(pair := make_pair(uid))
    for directive in ("UNFIT", "STANDARD", "HEAD"):
        harness.correct(pair, directive)
        harness.review_and_send()
    harness.act(admin_actions.retract, uid)
    harness.review_and_send()
    notices = [dataset for dataset in harness.received["pacs"].values() if dataset.SeriesNumber < 9000]
    stored = harness.stored_files()
    assert len(notices) == 3

    harness.receive(
        [*notices, *changed(notices, Manufacturer="PACS"), *changed(notices, SOPInstanceUID=generate_uid())]
    )
    assert (harness.claim(), harness.review_and_send(), harness.stored_files()) == (None, [], stored)
