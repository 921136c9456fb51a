"""A chain of fallbacks: which one runs, what replaces what, and which reason is given."""

import logging

import pytest
from sqlalchemy import update

from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from analyzers.protocol import preferred_analyzers
from node.ledger import admin_actions, results
from node.ledger.tables import ResultRow
from parenchyma.cli.config_summary import summarize_config
from tests.node.bench import report_of
from tests.node.chain import CHAIN, CONTRAST, CUT, KERNELS_DIFFER, NO_EXPIRATION, Density, Pair, Volumes
from tests.node.tiny import as_bytes, changed, make_pair, make_series
from tests.notices.harness import DECLINED, WITHDRAWAL, descriptions


@pytest.fixture
def harness(make_harness):
    return make_harness(analyzers=CHAIN, notify_declined=True)


@pytest.fixture
def study_of(tmp_path):
    def written(images):
        for number, image in enumerate(images):
            (tmp_path / f"{number}.dcm").write_bytes(as_bytes(image))
        return find_studies([tmp_path])[0]

    return written


def enhanced(uid, number=2):
    return make_series(uid, number, SeriesDescription="enhanced")


def rerun(harness, uid):
    assert harness.act(admin_actions.reanalyse, uid, rerun=True)
    harness.analyse()


@pytest.mark.parametrize(
    ("make", "description", "skip", "expected"),
    [
        (make_pair, "", [], "pair done"),
        (make_pair, "", ["density"], "pair done"),
        (make_pair, "raise", ["density"], "pair failed"),
        (make_pair, "", ["pair"], "density done"),
        (make_series, "", [], "pair declined, density done"),
        (make_series, "raise", [], "pair declined, density failed"),
        (make_series, "", ["density"], "pair declined, any_volumes done"),
        (make_series, "enhanced", [], "pair declined, density declined, any_volumes done"),
    ],
)
def test_a_fallback_runs_only_if_nothing_above_it_is_done_or_failed(
    study_of, uid, make, description, skip, expected
):
    study = study_of(make(uid, SeriesDescription=description))
    found = analyze(study, analyzers=CHAIN[::-1], skip=skip).results
    assert ", ".join(f"{result.analyzer} {result.status}" for result in found) == expected


def test_a_circle_of_fallbacks_is_an_error_that_names_an_analyzer():
    circular = Pair()
    circular.fallback_for = "any_volumes"
    with pytest.raises(ValueError, match="any_volumes is a fallback for itself"):
        preferred_analyzers([circular, Density(), Volumes()])


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        (
            {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
            "No analyzer takes CT images of this kind. It is a scout.",
        ),
        (
            {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.4", "Modality": "MR"},
            "No analyzer takes images of this kind (modality MR).",
        ),
        (
            {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.1", "Modality": "CR", "BodyPartExamined": "HIP"},
            "No image of this study is a chest radiograph. Its body part is HIP.",
        ),
    ],
)
def test_the_reason_for_no_result_is_about_the_images_that_came(study_of, uid, attributes, reason):
    analysis = analyze(study_of(make_series(uid, slices=1, **attributes)))
    assert (analysis.results, analysis.reason) == ((), reason)


def test_each_fuller_result_replaces_the_last_as_a_new_version(harness, uid):
    for images in (enhanced(uid), make_series(uid, 3), make_series(uid, 4)):
        harness.analyse(images)
        sent = harness.review_and_send()
    assert harness.versions(uid) == [
        ("any_volumes", 1, "replaced"),
        ("density", 2, "replaced"),
        ("pair", 3, "current"),
    ]
    assert all(text.endswith("(Version 3, replaces 2)") for text in descriptions(sent))


def test_a_fallback_replaces_a_result_only_once_its_analyzer_declines_the_same_images(harness, uid):
    harness.analyse(make_series(uid))
    first = report_of(harness.review_and_send())
    harness.analyse(enhanced(uid, 3))
    assert (harness.review_and_send(), harness.versions(uid)) == ([], [("density", 1, "current")])

    harness.analyse(make_series(uid, 4, SeriesDescription="enhanced and fuller"))

    (series,) = report_of(harness.review_and_send()).PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert series.SeriesInstanceUID == first.SeriesInstanceUID
    assert harness.versions(uid) == [("density", 1, "replaced"), ("any_volumes", 2, "current")]


def test_a_rule_that_drops_the_middle_analyzer_does_not_displace_its_result(make_harness, uid):
    harness = make_harness(analyzers=CHAIN)
    harness.analyse(make_series(uid))
    harness.review_and_send()
    later = make_harness(analyzers=CHAIN, rules=[{"name": "ends", "analyzers": ["pair", "any_volumes"]}])
    later.now = harness.now
    rerun(later, uid)
    assert later.review_and_send() == []
    assert later.versions(uid) == [("density", 1, "current"), ("any_volumes", None, "withheld")]


def test_the_whole_chain_follows_one_rule_and_the_summary_names_a_fallback_that_is_left_out(
    make_harness, uid
):
    rules = [
        {"name": "old", "analyzers": ["pair", "density"]},
        {"name": "rest", "analyzers": ["any_volumes"]},
    ]
    harness = make_harness(analyzers=CHAIN, rules=rules)
    harness.analyse(enhanced(uid))
    assert (harness.report(uid).state, harness.report(uid).reason) == ("declined", CONTRAST)
    left_out = [line for line in summarize_config(harness.config, CHAIN) if "leaves out" in line]
    assert left_out == ["  The rule leaves out any_volumes, the fallback for any tiny series."]


def test_a_result_stored_under_the_middle_analyzers_name_is_still_replaced(harness, uid):
    harness.analyse(enhanced(uid))
    harness.review_and_send()
    harness.do(lambda ledger: ledger.execute(update(ResultRow).filter_by(version=1).values(family="density")))
    harness.analyse(make_series(uid, 3))
    harness.review_and_send()
    assert harness.versions(uid) == [("any_volumes", 1, "replaced"), ("density", 2, "current")]


def test_a_study_with_figures_reads_as_declined_in_neither_the_commands_nor_the_log(harness, uid, caplog):
    caplog.set_level(logging.INFO, "node")
    harness.analyse(enhanced(uid))
    assert DECLINED not in descriptions(harness.review_and_send())
    shown = harness.studies("show", uid).output
    harness.act(admin_actions.retract, uid)

    assert f"Withheld: {CONTRAST}" in shown
    assert "any_volumes: done" in caplog.text
    said = shown + harness.studies("show", uid).output + harness.studies("list").output + caplog.text
    assert ("declined" in said, NO_EXPIRATION in said) == (False, False)


def test_the_last_fallbacks_reason_is_given_for_a_declined_study_and_on_its_page(harness, uid):
    harness.analyse(make_series(uid, SeriesDescription="enhanced and cut"))
    (page,) = harness.review_and_send()
    assert page.ImageComments.splitlines() == ["This study was not analysed.", CUT]
    assert (harness.report(uid).state, harness.report(uid).reason) == ("declined", CUT)
    shown = harness.studies("show", uid).output
    assert (NO_EXPIRATION in shown, CONTRAST in shown) == (False, False)


def test_a_late_unfit_expiration_is_explained_beside_the_current_result(harness, uid):
    harness.analyse(make_series(uid, ConvolutionKernel="SOFT"))
    harness.analyse(make_series(uid, 3, ConvolutionKernel="BONE"))
    (result,) = [result for result in harness.report(uid).results if not result.is_superseded]
    assert result.notes[-1] == f"A later analysis gave no further figures. {KERNELS_DIFFER}"


def test_a_withdrawal_gives_the_reason_of_the_withdrawn_results_analyzer(harness, uid):
    expiration = make_series(uid, 3, ConvolutionKernel="SOFT")
    harness.analyse(make_series(uid, ConvolutionKernel="SOFT") + expiration)
    harness.review_and_send()
    harness.analyse(changed(expiration, ConvolutionKernel="BONE"))
    (page,) = harness.review_and_send()
    assert (page.SeriesDescription, KERNELS_DIFFER in page.ImageComments) == (WITHDRAWAL, True)
    assert KERNELS_DIFFER in harness.report(uid).reason


def test_a_page_that_gave_every_reason_is_not_sent_again_and_a_rerun_replaces_it(
    make_harness, uid, monkeypatch
):
    """Version 0.1.0 had no third analyzer, and put the reasons of both others on the page."""
    old = make_harness(analyzers=CHAIN[:2], notify_declined=True)
    with monkeypatch.context() as patched:
        patched.setattr(results, "superseded_ids", lambda rows: set())
        old.analyse(enhanced(uid))
        (page,) = old.review_and_send()
    assert page.ImageComments.splitlines()[1:] == [NO_EXPIRATION, CONTRAST]

    harness = make_harness(analyzers=CHAIN, notify_declined=True)
    harness.now = old.now
    assert (harness.review_and_send(), harness.report(uid).state, harness.report(uid).reason) == (
        [],
        "declined",
        CONTRAST,
    )
    rerun(harness, uid)

    comments = [each.ImageComments for each in harness.review_and_send() if each.Modality != "SR"]
    assert {'Replaces the "Not analysed" page of' in comment for comment in comments} == {True}
    assert (harness.report(uid).state, harness.versions(uid)) == ("done", [("any_volumes", 1, "current")])
