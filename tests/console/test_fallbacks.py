"""Where analyzers fall back on each other, the console shows only the last one's result or reason."""

from functools import partial

import pytest
from pydicom.uid import generate_uid

from node.web.console import formatting
from tests.console.harness import ConsoleHarness, listed, text_of
from tests.node.chain import CHAIN, CONTRAST, CUT, KERNELS_DIFFER, NO_EXPIRATION
from tests.node.tiny import make_series


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with ConsoleHarness(tmp_path_factory.mktemp("console"), analyzers=CHAIN) as harness:
        yield harness


def exported(console, uid):
    return [row for row in console.export() if row["study"] == uid]


def test_a_study_with_figures_is_not_shown_as_declined(console):
    uid = console.study(make_series, SeriesDescription="enhanced")
    text = text_of(console.page(f"/studies/{uid}"))
    assert f"Withheld: {CONTRAST}" in text
    assert ("declined" in text.lower(), NO_EXPIRATION in text) == (False, False)
    assert uid not in listed(console.find(state="declined").text)
    assert [(row["analyzer"], row["status"]) for row in exported(console, uid)] == [("any_volumes", "done")]


def test_a_declined_study_is_shown_with_the_last_fallbacks_reason_alone(console):
    uid = console.study(partial(make_series, SeriesDescription="enhanced and cut"))
    for text in map(text_of, (console.page(f"/studies/{uid}"), console.find(uid).text)):
        assert [reason in text for reason in (CUT, CONTRAST, NO_EXPIRATION)] == [True, False, False]
    assert [(row["status"], row["reason"]) for row in exported(console, uid)] == [("declined", CUT)]


def test_a_result_keeps_its_thresholds_and_says_why_a_late_expiration_added_nothing(console):
    uid = generate_uid()
    console.analyse(make_series(uid, ConvolutionKernel="SOFT"), emphysema_hu=-910)
    console.analyse(make_series(uid, 3, ConvolutionKernel="BONE"))

    text, (row,) = text_of(console.page(f"/studies/{uid}")), exported(console, uid)

    assert row["parameters"] == "Emphysema is at or below -910 HU"
    assert (row["parameters"] in text, KERNELS_DIFFER in text, KERNELS_DIFFER in row["notes"]) == (True,) * 3


def test_cf_ild_is_spelled_out_on_the_models_page_and_for_a_stored_score(console):
    meaning = "chronic fibrosing interstitial lung disease"
    entry = {"task": "cf_ild", "score": 0.5, "evidence": "research", "finding": None, "summary": ""}
    assert [score.definition for score in formatting.scores([entry], {})] == [meaning]
    assert f"CF-ILD score ({meaning})" in text_of(console.page("/models"))
