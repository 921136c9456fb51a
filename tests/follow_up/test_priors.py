"""Which earlier visit a study is compared with, and when none is."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import permutations

import pytest

from analyzers.follow_up import compare, is_same_person
from analyzers.visits import MAX_STUDIES_PER_ID, Visit, is_linkable_id
from tests.follow_up.visits import shape, visit

NOW = visit(2022)
ONLY_VOLUME = {"whole_lung": {"volume_l": 5.0}}


@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        (visit(2020, kernel="B70"), "kernel differs (B70 then, B30 now)"),
        (visit(2020, kernel="", is_sharp=True), "kernel differs (the earlier scan is sharp)"),
        (visit(2020, thickness_mm=3), "thickness differs (3 mm then, 1 mm now)"),
        (visit(2020, blur_mm=1.2), "far more smoothing"),
        (visit(2020, kvp=100), "tube voltage differs"),
        (visit(2020, posture="P"), "another position"),
        (visit(2020, has_contrast=True, figures=ONLY_VOLUME), "the earlier scan had intravenous contrast"),
        (visit(2020, figures=ONLY_VOLUME), "no density figures"),
        (visit(2020, breath=0.75), "depth of breath"),
        (visit(2020, breath=0.87, more={"dense_lung_ml": 650}), "the earlier scan has more dense tissue"),
        (visit(2020, thresholds_hu=(-910,)), "threshold differs (−910 HU then, −950 HU now)"),
        (visit(2020, method=0), "release with another method"),
        (visit(2020, was_forced=True), "outside the acquisition limits"),
        (visit(2020, supplied_masks=("lungs",)), "supplied lung mask"),
        (visit(2020, figures={"whole_lung": NOW.figures["whole_lung"]}), "only one of the scans"),
        (visit(2020, birth_date="19600102"), "another person"),
        (visit(2020, sex="M"), "another person"),
        (visit(2020, signature=shape(68, 70)), "another person"),
        (visit(2020, signature={}), "too little lung"),
        (visit(2020, date=NOW.date, time="09:00:00"), "same day"),
        (replace(NOW, study_uid="1.9", series_uid="1.8", date="2020-01-01"), "same images"),
        (visit(2020, series_uid=NOW.series_uid), "same images"),
    ],
)
def test_what_cannot_be_compared_is_declined_with_the_reason(prior, reason):
    result = compare([NOW], [prior])

    assert (result.status, result.changed, result.measurements) == ("declined", None, {})
    assert reason in result.reason


@pytest.mark.parametrize(
    "other", [NOW, visit(2023), visit(2020, date=""), visit(2020, patient_id="P-18"), visit(2020, issuer="B")]
)
def test_only_a_dated_earlier_study_of_the_same_record_is_a_prior(other):
    assert compare([replace(NOW, issuer="A")], [other]) is None


@pytest.mark.parametrize(("then_ml", "status"), [(0, "declined"), (600, "done")])
def test_new_consolidation_in_healthy_lung_is_not_more_emphysema(then_ml, status):
    """The mask loses the consolidated lung, so the same emphysema is a larger share of what is left."""
    prior = visit(2020, emphysema_pct=45, more={"dense_lung_ml": then_ml})
    later = visit(2022, emphysema_pct=45 / 0.85, more={"inspiratory_volume_l": 4.25, "dense_lung_ml": 750})

    assert compare([later], [prior]).status == status


def test_a_study_without_a_date_is_declined():
    assert "no date" in compare([replace(NOW, date="")], [visit(2020)]).reason


def test_a_detail_that_one_study_lacks_contradicts_nothing():
    assert compare([NOW], [visit(2020, birth_date="", sex="", issuer="A", kvp=None)]).status == "done"


def test_the_latest_comparable_visit_is_the_prior_in_any_order_of_arrival():
    visits = [visit(2018), visit(2019), visit(2021, kernel="B70"), visit(2024)]

    first, *others = (compare([NOW], order) for order in permutations(visits))

    assert all(other == first for other in others)
    assert [each.date[:4] for each in first.comparison.visits] == ["2018", "2019", "2022"]
    assert first.prior == "1.2.2019"
    assert any("more recent CT of 2021-03-01 was not compared" in note for note in first.content.notes)


def test_one_misfiled_study_does_not_stop_a_patients_comparisons():
    result = compare([NOW], [visit(2019), visit(2020, signature=shape(68, 70))])

    assert [each.date[:4] for each in result.comparison.visits] == ["2019", "2022"]


def test_an_id_that_three_people_share_links_nobody():
    others = [visit(2020), visit(2021, signature=shape(68, 70)), visit(2023, signature=shape(42, 100))]

    assert "share this patient ID" in compare([NOW], others).reason


def test_an_id_with_too_many_studies_links_nobody():
    prior = visit(2020)
    others = [replace(prior, study_uid=f"1.{number}") for number in range(MAX_STUDIES_PER_ID)]

    assert compare([NOW], others) is None
    assert compare([NOW], others[1:]).status == "done"


@pytest.mark.parametrize(
    "text", ["", " ", "0", "000000", "ANON", "Anonymous", "anonymized_ID", "N/A", "NoID"]
)
def test_a_placeholder_id_links_nobody(text):
    prior, now = visit(2020, patient_id=text), replace(NOW, patient_id=text)

    assert compare([now], [prior]) is None
    assert not is_same_person(prior, now)


def test_pseudonyms_and_short_ids_are_not_placeholders():
    assert all(map(is_linkable_id, ["1", "ANON0042", "LIDC-IDRI-0002", "patient-7", "患者"]))


def test_a_visit_survives_json():
    assert Visit.from_json(json.loads(json.dumps(NOW.as_json()))) == NOW


@pytest.mark.slow
def test_comparing_and_rendering_do_not_import_torch():
    code = "import sys, analyzers.follow_up, sr_templates.render; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
