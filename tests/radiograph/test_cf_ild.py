"""What the analyzer scores, declines and passes over."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid

from analyzers.cf_ild import CfIld
from analyzers.dicom.studies import find_studies
from analyzers.phantom.files import write_radiograph
from analyzers.pipeline import analyze
from analyzers.results import Status
from node.assignments import EarlierResult, NewResult, ResultContent
from node.lifecycle import ResultState
from node.workers.versions import Known, New, VersionHistory, provenance_of
from tests.radiograph.films import CAPTURE, MONOCHROME1, chest_of, film, study_of

UNLABELLED = {"BodyPartExamined": None, "AnatomicRegionSequence": None, "SeriesDescription": None}


@pytest.fixture
def run(tmp_path, options):
    def run(*images, **changes):
        return analyze(study_of(tmp_path, *images), replace(options, **changes), analyzers=[CfIld()])

    return run


def test_the_phantoms_radiograph_is_scored_without_a_warning(phantom, tmp_path, run):
    path = write_radiograph(phantom, tmp_path)
    [result] = run().results
    assert (result.status, result.warnings, result.findings) == (Status.DONE, (), None)
    assert [frame.path for frame in result.inputs["radiograph"].frames] == [path]
    assert [score.task for score in result.scores] == ["cf_ild"]


def test_the_heat_map_is_zero_in_the_margins_that_the_model_crops(picture, run, monkeypatch):
    monkeypatch.setattr("analyzers.models.inference.Model.explain", lambda *_: (1, np.ones((64, 64), "f4")))
    heat = run(film(picture)).results[0].scores[0].attention.heat
    expected = np.zeros_like(heat)
    expected[: len(heat) * 3 // 4, len(heat) // 8 :] = 1
    np.testing.assert_allclose(heat, expected, atol=1e-6)


def test_monochrome1_and_monochrome2_score_the_same(picture, run):
    first, second = (each.scores[0] for each in run(film(picture), film(1 - picture, **MONOCHROME1)).results)
    assert first.value == pytest.approx(second.value, abs=0.01)
    np.testing.assert_allclose(first.attention.picture, second.attention.picture, atol=0.001)


@pytest.mark.parametrize(
    "tags",
    [
        {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"},
        CAPTURE,
        CAPTURE | {"Modality": "OT"} | UNLABELLED,
        {"SOPClassUID": uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, "NumberOfFrames": 1},
        {"ViewPosition": None, "SeriesDescription": "Thorax p.a."},
        {"BodyPartExamined": "BRUSTKORB", "AnatomicRegionSequence": None},
        {"PatientAge": "000Y"},
        {"PatientBirthDate": "20020310", "StudyDate": "20200310"},
    ],
)
def test_an_adult_pa_chest_is_accepted_however_it_is_labelled(tmp_path, picture, tags):
    assert chest_of(tmp_path, film(picture, **tags)).warnings == ()


@pytest.mark.parametrize(
    ("tags", "warning"),
    [
        ({"ViewPosition": None}, "view is not stated"),
        ({"ViewPosition": "", "SeriesDescription": "Chest PA and lateral"}, "view is not stated"),
        ({"PatientBirthDate": ""}, "age is not stated"),
        ({"PatientBirthDate": "19000101", "StudyDate": "19000101"}, "age is not stated"),
        ({"PatientOrientation": ["R", "F"]}, "mirrored"),
    ],
)
def test_a_missing_view_or_age_or_a_mirrored_heart_gives_a_warning(picture, run, tags, warning):
    [result] = run(film(picture, **tags)).results
    assert result.status is Status.DONE
    assert [warning in each for each in result.warnings] == [True]


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ViewPosition": "AP"}, "labelled AP, and the model takes PA only"),
        ({"ViewPosition": None, "SeriesDescription": "CHEST AP PORTABLE"}, "labelled AP"),
        ({"ViewPosition": "LL"}, "labelled lateral"),
        ({"PatientAge": "017Y"}, "under 18"),
        ({"PatientBirthDate": "20200310", "StudyDate": "20200310"}, "under 18"),
        ({"PatientAge": "030M", "PatientBirthDate": ""}, "under 18"),
        ({"PatientBirthDate": "20020311", "StudyDate": "20200310"}, "under 18"),
        ({"BodyPartExamined": "TSPINE", "AnatomicRegionSequence": None}, "labelled TSPINE"),
        ({"ImageType": ["DERIVED", "PRIMARY", "", "SOFT_TISSUE"]}, "soft-tissue image"),
    ],
)
def test_an_image_outside_a_limit_is_declined_unless_forced_and_then_names_the_limit(
    picture, run, tags, cause
):
    [declined], [forced] = run(film(picture, **tags)).results, run(force=True).results
    assert (declined.status, forced.status) == (Status.DECLINED, Status.DONE)
    assert cause in declined.reason
    assert [cause in limit for limit in forced.lifted_limits] == [True]


@pytest.mark.parametrize(
    ("change", "tags", "cause"),
    [
        (lambda p: np.rot90(p, 1), {}, "is rotated by 90°"),
        (lambda p: np.rot90(p, 2), {}, "upside down"),
        (lambda p: np.rot90(p, 3), {"PatientOrientation": None}, "is rotated by 90°"),
        (lambda p: p, {"PatientOrientation": ["L", "H"]}, "upside down"),
        (lambda p: 1 - p, {}, "a negative"),
        (lambda p: p, {"PresentationIntentType": "FOR PROCESSING"}, "FOR PROCESSING"),
        (lambda p: p[140:], {}, "frontal view of the whole chest"),
        (np.zeros_like, {}, "frontal view of the whole chest"),
        (lambda p: np.random.default_rng(0).random(p.shape), {}, "frontal view of the whole chest"),
    ],
)
def test_force_does_not_score_an_image_that_is_not_an_upright_chest(picture, run, change, tags, cause):
    [result] = run(film(change(picture), **tags), force=True).results
    assert result.status is Status.DECLINED
    assert cause in result.reason


def test_a_lateral_labelled_pa_is_declined(lateral, run):
    [result] = run(film(lateral)).results
    assert result.status is Status.DECLINED
    assert "lateral view" in result.reason


@pytest.mark.parametrize(("part", "why"), [("KNEE", "Its body part is KNEE."), (None, "It shows no chest.")])
def test_a_knee_has_no_result_and_a_reason(knee, run, part, why):
    analysis = run(film(knee, **UNLABELLED | {"BodyPartExamined": part}))
    assert (analysis.results, analysis.reason) == ((), f"No image of this study is a chest radiograph. {why}")


@pytest.mark.parametrize("force", [False, True])
def test_the_pa_is_scored_and_the_rest_of_its_study_passed_over(picture, lateral, run, force):
    pa, ap = film(picture), film(picture, ViewPosition="AP")
    raw = film(picture, SOPClassUID=uid.DigitalXRayImageStorageForProcessing)
    side = film(lateral, ViewPosition="LL", SeriesInstanceUID=pa.SeriesInstanceUID)
    [result] = run(side, raw, ap, pa, force=force).results
    assert result.inputs["radiograph"].frames[0].sop_instance_uid == pa.SOPInstanceUID
    assert set(result.passed_over) == {side.SOPInstanceUID, raw.SeriesInstanceUID, ap.SeriesInstanceUID}


def test_a_late_second_frontal_gets_its_own_result_and_replaces_nothing(picture, run):
    first = run(image := film(picture))
    basis = provenance_of(first.results[0], first.study, "cf_ild")
    earlier = EarlierResult(1, basis, ResultState.CURRENT, True, 1, None, {})
    both = run(film(picture**2, SeriesInstanceUID=image.SeriesInstanceUID))
    history = VersionHistory([earlier], frozenset(each.sop_instance_uid for each in both.study.instances), 3)
    found = [
        NewResult(ResultContent.of(result, None), provenance_of(result, both.study, "cf_ild"), route=None)
        for result in both.results
    ]
    assert history.decide(found) == [Known(earlier), New()]
    assert history.decide(found[::-1]) == [New(), Known(earlier)]


def test_a_study_with_too_many_radiographs_is_declined(run):
    [result] = run(*(film(np.zeros((2, 2))) for _ in range(65))).results
    assert "65 radiographs, over the limit" in result.reason


def test_without_a_model_there_is_no_result_and_a_reason(picture, run):
    analysis = run(film(picture), models={"cf_ild": None})
    assert (analysis.results, analysis.reason) == ((), "No model is chosen for the CF-ILD score.")


def test_ct_images_and_their_captures_are_not_accepted(phantom_folder, tmp_path, picture):
    [ct] = find_studies([phantom_folder / "inspiration" / "0001.dcm"])
    capture = study_of(tmp_path, film(picture, **CAPTURE, Modality="CT"))
    assert not any(map(CfIld().accepts, [*ct.instances, *capture.instances]))


def test_the_listener_can_load_the_analyzer_without_torch():
    code = "import sys, analyzers.cf_ild; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_the_starter_outlines_the_fields_and_declines_a_chest_whose_bases_are_cut_off(picture, run):
    [result] = run(film(picture), film(picture[:145]), models={}).results
    attention = result.scores[0].attention
    in_field = np.kron(attention.outline.inside > 0.5, np.ones((4, 4), bool))

    assert attention.is_relative
    assert attention.heat[in_field].sum() > 0.75 * attention.heat.sum()
    assert ["cut off" in reason for reason in result.passed_over.values()] == [True]
