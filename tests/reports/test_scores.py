import re
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
from PIL import Image
from pydicom.uid import (
    ComputedRadiographyImageStorage,
    DigitalXRayImageStorageForPresentation,
    SecondaryCaptureImageStorage,
)
from scipy import ndimage

from analyzers.models.tasks import TASKS
from analyzers.results import OutlinedArea
from sr_templates.pages.grad_cam import _with_contours
from sr_templates.render import render
from sr_templates.score_text import score_summary
from sr_templates.types import Policy, Predecessor
from tests import validators
from tests.reports.reading import (
    as_file,
    datasets,
    overlapping_texts,
    page_text,
    read_sr,
    texts,
    write_objects,
)
from tests.reports.sample_results import (
    BASIS,
    CHECKSUM,
    PAGES_ONLY,
    block_chest,
    density_result,
    heat_ball,
    radiograph_result,
    score,
    validated,
    with_scores,
    write_scan,
)

EARLIER = Predecessor("2.25.1", "2.25.2", datetime(2026, 3, 4, 9, 30))
REPLACING = Policy(version=2, replaces_scores=dict.fromkeys(TASKS, EARLIER))


@pytest.fixture
def radiograph(tmp_path):
    return radiograph_result(tmp_path)


def all_validated(result, cutoff=0.4):
    return replace(result, scores=tuple(validated(one, cutoff) for one in result.scores))


def values_in(sr):
    return " ".join(str(element.value) for element in sr.iterall() if element.VR in ("UT", "LO", "SH"))


def page_of(result):
    (page,) = render(result, PAGES_ONLY).score_pages.values()
    return np.asarray(page).astype(int)


def is_hot(pixels):
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return (red > 140) & (green > 70) & (red - blue > 60)


def test_a_tasks_series_numbers_do_not_depend_on_the_other_scores(result, radiograph):
    def series(result):
        return [
            (d.SeriesNumber, d.SeriesDescription) for d in datasets(render(result)) if d.SeriesNumber > 9050
        ]

    emphysema = [(9057, "Research: Emphysema score Grad-CAM"), (9058, "Research: Emphysema score SR")]
    assert series(with_scores(result, "emphysema_ct")) == emphysema
    assert series(with_scores(result, "copd", "emphysema_ct")) == [
        (9051, "Research: COPD score Grad-CAM"),
        (9052, "Research: COPD score SR"),
        *emphysema,
    ]
    assert series(all_validated(radiograph)) == [(9053, "CF-ILD score Grad-CAM"), (9054, "CF-ILD score SR")]


def test_the_measurement_objects_contain_nothing_of_a_research_score(result):
    scored = render(with_scores(result, "copd"))
    of_score = [one for one in scored.objects if one.score]
    traces = ["score", "research", "trial-1", CHECKSUM, *(one.sop_instance_uid for one in of_score)]

    assert len(of_score) == 2
    for one in (one for one in scored.objects if not one.score):
        content = as_file(one).read().lower()
        assert [trace for trace in traces if trace.encode() in content] == []
    above_the_footer = (np.asarray(rendering.pages[0])[:-96] for rendering in (scored, render(result)))
    assert np.array_equal(*above_the_footer)


@pytest.mark.parametrize("task", TASKS)
def test_a_research_score_is_marked_as_research_and_gives_no_diagnosis(radiograph, drawn, task):
    rendering = render(replace(radiograph, scores=(score(task, radiograph.scores[0].attention),)))
    capture, sr = datasets(rendering)

    for text in (page_text(drawn), capture.ImageComments, values_in(sr)):
        assert "research only" in text.lower()
        assert not re.search(
            f"positive|negative|cut-off|sensitivity|{TASKS[task].finding.value.lower()}", text.lower()
        )
    (group,) = read_sr(rendering).content.get_image_measurement_groups()
    assert [(one.name.value, one.value) for one in group.get_measurements()] == [("RESEARCH-SCORE", 0.83)]
    assert (group.get_qualitative_evaluations(), group.finding_type) == ([], None)


@pytest.mark.parametrize(
    ("cutoff", "presence", "word"), [(0.4, "Present", "Positive"), (0.9, "Absent", "Negative")]
)
def test_a_validated_score_adds_the_finding_cut_off_sensitivity_and_specificity(
    radiograph, drawn, cutoff, presence, word
):
    rendering = render(all_validated(radiograph, cutoff))
    (group,) = read_sr(rendering).content.get_image_measurement_groups()

    assert [one.value for one in group.get_measurements()] == [0.83, cutoff, 91.25, 84]
    (finding,) = group.get_qualitative_evaluations()
    assert (finding.name.value, finding.value.meaning) == (TASKS["cf_ild"].finding.value, presence)
    assert {word, f"{cutoff:.2f}", "91 %", "84 %"} <= set(texts(drawn))
    assert "research" not in (page_text(drawn) + values_in(datasets(rendering)[1])).lower()


@pytest.mark.parametrize("is_validated", [False, True])
def test_a_failed_validation_is_stated_wherever_the_score_is_read(radiograph, drawn, is_validated):
    failed = replace(radiograph, scores=(replace(radiograph.scores[0], has_failed_validation=True),))
    capture, sr = datasets(render(all_validated(failed) if is_validated else failed))

    assert "FAILED LATEST VALIDATION" in page_text(drawn)
    for text in (page_text(drawn), capture.ImageComments, values_in(sr)):
        assert "The model failed its latest validation at this site." in text


def test_cf_ild_is_spelt_out_wherever_its_score_is_read(radiograph, drawn):
    capture, sr = datasets(render(radiograph))

    sentence = "CF-ILD stands for chronic fibrosing interstitial lung disease."
    for text in (score_summary(radiograph.scores[0]), page_text(drawn), capture.ImageComments, values_in(sr)):
        assert sentence in text
    assert "stands for" not in score_summary(score("copd", None))


def test_a_scores_summary_includes_a_lifted_limit(radiograph):
    _, sr = datasets(render(replace(radiograph, lifted_limits=("The view is AP.",))))
    assert sr.ContentSequence[0].ContentSequence[0].TextValue.endswith(" Caveat: The view is AP.")


def test_a_score_just_under_its_cut_off_is_not_printed_as_equal_to_it():
    text = score_summary(validated(score("copd", None, 0.266), cutoff=0.267))
    assert re.search(r"score 0\.266 .* Negative for chronic .* cut-off of 0\.267,", text)


def test_page_and_objects_name_the_model_and_carry_every_remark(radiograph, drawn):
    forced = replace(radiograph, warnings=("No view is stated.",), lifted_limits=("Lossy.",))
    capture, sr = datasets(render(forced, REPLACING))
    tree = values_in(sr)

    remarks = ["No view is stated.", "Lossy.", "Version 2, replaces the result of 2026-03-04"]
    for text in (page_text(drawn), capture.ImageComments, tree):
        assert [part for part in ("trial-1", CHECKSUM, *remarks) if part not in text] == []
    for text in (page_text(drawn), tree):
        assert [part for part in (BASIS, *TASKS["cf_ild"].caveats) if part not in text] == []
    assert all(one.SeriesDescription.endswith("(Version 2, replaces 1)") for one in (capture, sr))


def test_the_sr_refers_to_the_radiograph_and_to_its_grad_cam(radiograph):
    rendering = render(radiograph)
    capture, sr = datasets(rendering)
    group = sr.ContentSequence[-1].ContentSequence[0]

    referenced = {one.value for one in group.iterall() if one.keyword == "ReferencedSOPInstanceUID"}
    assert referenced == {capture.SOPInstanceUID, radiograph.inputs["radiograph"].frames[0].sop_instance_uid}
    assert [one.value for one in group.iterall() if one.keyword == "GraphicData"] == [[40, 30]]
    assert np.array_equal(capture.pixel_array, rendering.score_pages["cf_ild"])


def with_attention(result, **changes):
    (one,) = result.scores
    return replace(result, scores=(replace(one, attention=replace(one.attention, **changes)),))


def grad_cam_panel(result, drawn):
    drawn.clear()
    page, boxes = page_of(result), dict(drawn)
    return page[boxes["Grad-CAM"][3] + 8 : boxes["Heat"][1] - 22, boxes["Grad-CAM"][0] : -64]


@pytest.mark.parametrize("pixel_aspect", [1, 1.25])
def test_a_radiographs_heat_map_has_the_right_position_and_aspect_ratio(radiograph, drawn, pixel_aspect):
    panel = grad_cam_panel(with_attention(radiograph, pixel_aspect=pixel_aspect), drawn)
    height, width, _ = panel.shape

    assert height / width == pytest.approx(pixel_aspect * 60 / 80, abs=0.01)
    centre = np.argwhere(is_hot(panel)).mean(axis=0) / (height, width)
    assert centre == pytest.approx((7.5 / 30, 30 / 40), abs=0.01)


def test_a_radiographs_outline_is_drawn_as_a_line_in_place_and_named(radiograph, drawn):
    height, width, _ = grad_cam_panel(radiograph, drawn).shape
    inside = np.zeros((60, 40), np.float32)
    inside[30:54, 4:16] = 1
    panel = grad_cam_panel(with_attention(radiograph, outline=OutlinedArea("Lung", inside)), drawn)[:height]
    line = panel[..., 1].astype(int) - panel[..., 0] > 100

    assert np.argwhere(line).min(axis=0) / (height, width) == pytest.approx((0.5, 0.1), abs=0.01)
    assert np.argwhere(line).max(axis=0) / (height, width) == pytest.approx((0.9, 0.4), abs=0.01)
    assert not line[round(0.7 * height), round(0.25 * width)]
    assert "Lung" in dict(drawn)


@pytest.mark.parametrize("is_relative", [False, True])
def test_the_legend_says_if_a_typical_heat_map_was_subtracted(radiograph, drawn, is_relative):
    page_of(with_attention(radiograph, is_relative=is_relative))
    assert ("more than they do on a typical training radiograph" in page_text(drawn)) == is_relative


def test_weak_heat_is_not_stretched_to_look_strong(radiograph, drawn):
    weak = with_attention(radiograph, heat=radiograph.scores[0].attention.heat / 5)
    assert not is_hot(grad_cam_panel(weak, drawn)).any()


def test_ct_views_pass_through_the_peak_with_correct_aspect_ratio_and_side_markers(drawn):
    volume, sides, _ = block_chest()
    volume = replace(volume, hu=np.full_like(volume.hu, -900))  # so that colour depends on heat alone
    peak_mm = volume.grid.origin_lps_mm + np.array([25, 12, 20])  # within the left lung, front and top
    heat = heat_ball(volume.grid, peak_mm, 4, 1)
    page = page_of(replace(density_result(volume, sides), scores=(score("copd_ct", heat),)))

    letters = [(text, box) for text, box in drawn if text in ("R", "L", "A", "P")][-6:]
    assert "".join(text for text, _ in letters) == "RLRLAP"
    bottom, boxes = dict(drawn)["Heat"][1] - 22, [box for _, box in letters]
    size_xyz_mm = np.multiply(volume.grid.shape_zyx, volume.grid.spacing_zyx_mm)[::-1]
    x, y, z = (peak_mm - volume.grid.to_lps_mm((-0.5,) * 3)) / size_xyz_mm - 0.5
    for left, right, wanted in zip(boxes[::2], boxes[1::2], [(y, x), (-z, x), (-z, y)], strict=True):
        hot = is_hot(page[left[1] - 9 : bottom, left[0] - 11 : right[2] + 11])
        assert np.divide(ndimage.center_of_mass(hot), hot.shape) - 0.5 == pytest.approx(wanted, abs=0.04)
        assert hot.any(axis=0).sum() == pytest.approx(hot.any(axis=1).sum(), rel=0.05)  # a ball stays round


def test_the_three_contours_differ_in_grey_and_match_their_legend(drawn):
    volume, sides, _ = block_chest()
    heat = heat_ball(volume.grid, volume.grid.origin_lps_mm + np.array([25, 12, 20]), 4, 1)
    page = page_of(replace(density_result(volume, sides), scores=(score("copd_ct", heat),))).mean(axis=2)
    _, top, _, bottom = dict(drawn)["Heat map contours"]
    keys = {text: box[0] for text, box in drawn if text.startswith("0.") and top - 5 < box[1] < bottom}
    ramp = Image.fromarray(np.tile(np.linspace(1, 0, 200, dtype=np.float32)[:, None], (1, 80)))
    lines = np.asarray(_with_contours(Image.new("RGB", ramp.size, "grey"), ramp).convert("L"))

    def form(grey):
        """Return the rows that a horizontal line covers in white, and whether it is unbroken."""
        is_white = grey > 220
        return int(is_white.any(axis=1).sum()), bool(is_white.all(axis=1).any())

    in_legend = [form(page[top - 4 : bottom + 4, left - 60 : left - 12]) for left in keys.values()]
    assert list(keys) == ["0.25", "0.5", "0.75"]
    assert in_legend == [form(lines[y - 10 : y + 10]) for y in (150, 100, 50)]
    assert len(set(in_legend)) == 3


def test_no_heat_is_drawn_outside_the_lungs(drawn):
    volume, sides, _ = block_chest()
    heat = heat_ball(volume.grid, volume.grid.origin_lps_mm + np.array([25, 12, 20]), 4, 1)
    right_only = replace(density_result(volume, sides * (sides == 1)), scores=(score("copd_ct", heat),))
    page, top = page_of(right_only), [box for text, box in drawn if text == "R"][-1][1]
    assert not is_hot(page[top : dict(drawn)["Heat"][1] - 22]).any()


def test_long_texts_neither_overlap_nor_leave_a_scores_page(radiograph, drawn):
    long = {"model": "W" * 64, "basis": "A long basis. " * 43, "caveats": ("A long caveat. " * 20,) * 3}
    one = validated(replace(radiograph.scores[0], title=TASKS["copd_ct"].title, **long))
    height, width, _ = page_of(replace(radiograph, scores=(one,), warnings=("A warning.",) * 12)).shape

    assert all(box[0] >= 0 and box[2] <= width and box[3] <= height for _, box in drawn)
    assert overlapping_texts(drawn) == []


SOURCES = {
    "CR": {
        "SOPClassUID": ComputedRadiographyImageStorage,
        "Modality": "CR",
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Müller^Zoë",
    },
    "DX": {
        "SOPClassUID": DigitalXRayImageStorageForPresentation,
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientName": "山田^太郎",
    },
    "SC": {"SOPClassUID": SecondaryCaptureImageStorage, "Modality": "OT", "LossyImageCompression": "01"},
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_validated"), [("CR", False), ("DX", True), ("SC", False)])
def test_a_radiographs_score_passes_the_validators(tmp_path, kind, is_validated):
    result = replace(
        radiograph_result(tmp_path, **SOURCES[kind]), warnings=("≤ 5 mm",), lifted_limits=("A.",)
    )
    rendering = render(all_validated(result), REPLACING) if is_validated else render(result)
    paths = write_objects(rendering, tmp_path)

    assert {str(one.PatientName) for one in datasets(rendering)} == {
        SOURCES[kind].get("PatientName", "Doe^Jane")
    }
    assert validators.validation_errors(paths) == []
    assert validators.dcentvfy([*paths, tmp_path / "source.dcm"]) == []


@pytest.mark.slow
def test_a_cts_score_and_measurements_pass_the_validators(tmp_path):
    volume, sides, _ = block_chest()
    volume = write_scan(volume, tmp_path / "ct", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    paths = write_objects(render(with_scores(density_result(volume, sides), "copd_ct")), tmp_path)

    assert validators.validation_errors(tmp_path.glob("copd_ct-*")) == []
    assert validators.dcentvfy([*paths, volume.source.frames[0].path]) == []
