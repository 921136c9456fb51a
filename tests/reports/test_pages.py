from dataclasses import replace

import numpy as np
import pytest

from sr_templates.pages.masthead import display_name
from sr_templates.pages.typography import printable
from sr_templates.policy import Policy
from sr_templates.render import render
from sr_templates.report import DISCLAIMER
from tests.reports.made_results import block_chest, density_result, prm_result, stored, with_findings
from tests.reports.reading import datasets, overlapping

PAGES_ONLY = Policy(dicom=False)


def words(drawn):
    return [text for text, _ in drawn]


def is_red(pixels):
    red, green, blue = np.moveaxis(np.asarray(pixels).astype(int), -1, 0)
    return (red > 180) & (green < 100) & (blue < 100)


def middle_coronal(page, drawn):
    """Return the page from the second R across to the second L, and down to the legend."""
    right, left = ([box for text, box in drawn if text == side][1] for side in "RL")
    legend_top = next(box[1] for text, box in drawn if text.startswith("Unclassified"))
    return page.crop((right[0], right[1], left[2], legend_top - 10))


def one_red_block(volume, sides):
    """Return a response map whose only emphysema is 10 mm wide and 20 mm tall, in the left lung."""
    prm = (sides > 0).astype(np.uint8)
    prm[3:11, 5:19, 16:24] = 3
    return prm_result(volume, volume.source, sides, prm)


def test_page_one_carries_the_whole_result(result, drawn):
    (page,) = render(replace(result, warnings=("Thick slices.",)), Policy(dicom=False, version=2)).pages

    whole = result.measurements["whole_lung"]
    expected = [
        "PHANTOM, CHEST", "ID PHANTOM-001", 'series 2 "Chest"', "Expiration", result.findings.summary,
        f"{whole['fsad_pct']:.1f}", f"{whole['laa950_pct']:.1f}", "may hold other disease", "−950", "−856",
        "Vessel match", "0.87", "1 warning", "Thick slices.", "Version 2, replaces", "copd_prm 1", DISCLAIMER,
    ]  # fmt: skip
    assert [text for text in expected if not any(text in line for line in words(drawn))] == []
    assert "J" not in words(drawn)
    assert page.mode == "RGB"


@pytest.mark.parametrize(("lobes", "shown", "hidden"), [(True, "lobe", "third"), (False, "third", "lobe")])
def test_the_chart_shows_lobes_where_there_are_any_and_thirds_otherwise(drawn, lobes, shown, hidden):
    volume, sides, prm = block_chest()
    render(prm_result(volume, volume.source, sides, prm, lobes))

    assert f"Left lower {shown}" in words(drawn)
    assert not any(hidden in line for line in words(drawn))


def test_a_removed_lung_is_left_out(drawn):
    volume, sides, _ = block_chest()
    render(density_result(volume, np.where(sides == 2, sides, 0)))

    assert {"Left lung", "Left"} <= set(words(drawn))
    assert not any("Right" in line for line in words(drawn))


@pytest.mark.parametrize("analyzer", ["copd_prm", "lung_density"])
def test_no_text_overlaps_another_or_leaves_the_page_however_long(tmp_path, drawn, analyzer):
    volume, sides, prm = block_chest()
    long = dict.fromkeys(("PatientID", "IssuerOfPatientID", "SeriesDescription"), "W" * 64)
    volume = stored(volume, tmp_path, PatientName=f"{'W' * 30}^{'M' * 30}=山田^太郎", **long)
    result = (
        prm_result(volume, volume.source, sides, prm)
        if analyzer == "copd_prm"
        else density_result(volume, sides)
    )
    result = replace(
        with_findings(result, summary="A long summary. " * 30), warnings=("Long warning. " * 30,)
    )
    (page,) = render(replace(result, lifted_limits=("Contrast.",)), Policy(dicom=False, version=2)).pages

    assert [text for text, box in drawn if box[0] < 0 or box[2] > page.width or box[3] > page.height] == []
    assert overlapping(drawn) == []


def test_many_warnings_run_on_to_further_pages_and_none_is_lost(result, drawn):
    warnings = (*(f"Finding number {number} is odd." for number in range(70)), "z" * 500)
    rendering = render(replace(result, warnings=warnings))

    assert len(rendering.pages) == 3
    assert [line for line in words(drawn) if line.startswith("Finding number")] == list(warnings[:-1])
    assert "".join(line for line in words(drawn) if line.startswith("zz")) == warnings[-1]
    assert "Continued on page 2." in words(drawn)
    footer_top = next(box[1] for text, box in drawn if text == DISCLAIMER)
    assert all(box[3] < footer_top for text, box in drawn if text.startswith(("Finding number", "zz")))
    for page, capture in zip(rendering.pages, datasets(rendering, "page"), strict=True):
        assert np.array_equal(capture.pixel_array, np.asarray(page))


def test_coronals_are_in_true_proportion_with_the_left_lung_under_the_l(drawn):
    volume, sides, _ = block_chest()
    (page,) = render(one_red_block(volume, sides), PAGES_ONLY).pages

    red = is_red(middle_coronal(page, drawn))
    rows, columns = np.nonzero(red)
    assert np.ptp(rows) / np.ptp(columns) == pytest.approx(2, rel=0.03)
    assert columns.min() > red.shape[1] / 2


def test_coronals_have_the_head_at_the_top(drawn):
    volume, sides, _ = block_chest()
    prm = (sides > 0).astype(np.uint8)
    prm[10:] *= 3
    (page,) = render(prm_result(volume, volume.source, sides, prm), PAGES_ONLY).pages

    red = is_red(middle_coronal(page, drawn))
    assert np.nonzero(red)[0].max() < len(red) / 2


def test_axial_overlays_step_down_the_lungs_and_lie_on_the_scan(tmp_path):
    volume, sides, _ = block_chest()
    captures = datasets(render(one_red_block(stored(volume, tmp_path), sides)), "axial")

    assert [one.ImagePositionPatient[2] for one in captures] == [67.5, 62.5, 57.5, 52.5, 47.5]
    capture = captures[2]
    rows, columns = np.nonzero(is_red(capture.pixel_array[:-30]))  # above the legend
    corners = np.array([(columns.min() - 0.5, rows.min() - 0.5), (columns.max() + 0.5, rows.max() + 0.5)])
    assert capture.ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    found_mm = corners * capture.PixelSpacing[0] + capture.ImagePositionPatient[:2]
    assert found_mm == pytest.approx(volume.grid.to_lps_mm([(7, 4.5, 15.5), (7, 18.5, 23.5)])[:, :2], abs=0.1)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Müller^Zoë", "Müller, Zoë"),
        ("山田^太郎", "山田 太郎"),
        ("홍^길동", "홍 길동"),
        ("Adams^John^Q^Dr^Jr", "Adams, Dr John Q Jr"),
        ("^^^^", "No patient name"),
        ("\U00013000^\U00013001", "Name in a script that this page cannot show"),
    ],
)
def test_a_name_is_written_out_or_said_to_be_beyond_the_fonts(name, shown):
    assert display_name(name) == shown


def test_other_text_beyond_the_fonts_is_spelt_as_code_points_on_one_line():
    assert printable("Zoë\r\n\U00013000") == "Zoë [U+13000]"
