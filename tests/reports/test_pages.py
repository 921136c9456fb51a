"""The text, tables and charts of a findings page."""

from dataclasses import replace

import numpy as np
import pytest

from analyzers.ct import measures, segments
from analyzers.lungs.fissures import Fissure
from sr_templates.pages.sections import display_name
from sr_templates.pages.theme import AMBER, SURFACE, printable
from sr_templates.render import render
from sr_templates.report import DISCLAIMER
from sr_templates.types import Policy
from tests.reports.reading import datasets, has_colour, overlapping_texts, page_text, size_of, texts
from tests.reports.sample_results import (
    PAGES_ONLY,
    PARAMETERS,
    block_chest,
    density_result,
    prm_result,
    volumes_result,
    with_dense_lung,
    with_findings,
    with_spaced_slices,
    write_scan,
)


def row_of(drawn, label):
    """Return the texts on the line of a label's last use, from left to right."""
    _, top, _, bottom = dict(drawn)[label]
    return [text for text, box in drawn if box[1] < (top + bottom) / 2 < box[3]]


def test_page_one_shows_the_whole_result(result, drawn):
    (page,) = render(replace(result, warnings=("Thick slices.",)), Policy(dicom=False, version=2)).pages

    whole = result.measurements["whole_lung"]
    expected = [
        "PHANTOM, CHEST", "ID PHANTOM-001", 'series 2 "Chest"', "Expiration", result.findings.summary,
        f"{whole['fsad_pct']:.1f}", f"{whole['laa950_pct']:.1f}", "may hold other disease", "−950", "−856",
        "Vessel match", "0.87", "1 warning", "Thick slices.", "Version 2, replaces", "copd_prm 1", DISCLAIMER,
        *PARAMETERS, measures.HAA.definition, measures.PERC15.definition, measures.DENSITY_RATIO.definition,
    ]  # fmt: skip
    assert [text for text in expected if text not in page_text(drawn)] == []
    assert "J" not in texts(drawn)
    assert page.mode == "RGB"


@pytest.mark.parametrize(("lobes", "shown", "hidden"), [(True, "lobe", "third"), (False, "third", "lobe")])
def test_the_chart_shows_lobes_where_there_are_any_and_thirds_otherwise(drawn, lobes, shown, hidden):
    volume, sides, prm = block_chest()
    render(prm_result(volume, volume.source, sides, prm, lobes))

    assert f"Left lower {shown}" in texts(drawn)
    assert not any(hidden in line for line in texts(drawn))


def test_a_lung_without_lobes_keeps_its_thirds_beside_the_other_lungs_lobes(drawn):
    volume, sides, prm = block_chest()
    render(prm_result(volume, volume.source, sides, prm, {Fissure.LEFT_OBLIQUE}))

    assert {"Right lower third", "Left lower lobe", "Left lung, sagittal"} <= set(texts(drawn))
    assert not {"Right lower lobe", "Left lower third", "Right lung, sagittal"} & set(texts(drawn))


def test_the_support_of_boundaries_is_not_offered_as_fissure_integrity(result, drawn):
    render(result, PAGES_ONLY)

    assert "0.83" in row_of(drawn, "Horizontal boundary")
    assert "not fissure integrity: do not use it to choose valves" in page_text(drawn)


@pytest.mark.parametrize("make_result", [density_result, volumes_result])
def test_a_missing_lung_is_left_off_the_page(drawn, make_result):
    volume, sides, _ = block_chest()
    render(make_result(volume, np.where(sides == 2, sides, 0)))

    assert "Left lung" in texts(drawn)
    assert not any("Right" in line for line in texts(drawn))


def with_long_labels(result):
    """Give the table labels that must wrap, and the chart more columns than fit beside the table."""
    more = {
        replace(measures.HAA, key=f"more{n}", label=f"Another long measure {n}", by_region=n < 3): 100.0
        for n in range(5)
    }
    regions = tuple(replace(one, values={**one.values, **more}) for one in result.findings.regions)
    return with_findings(result, regions=regions)


KINDS = {
    "map": lambda volume, sides, prm: prm_result(volume, volume.source, sides, prm),
    "lobes": lambda volume, sides, prm: with_dense_lung(
        prm_result(volume, volume.source, sides, prm, {Fissure.RIGHT_OBLIQUE, Fissure.LEFT_OBLIQUE})
    ),
    "long labels": lambda *chest: with_long_labels(KINDS["map"](*chest)),
    "density": lambda volume, sides, _: density_result(volume, sides),
    "sample": lambda volume, sides, _: with_spaced_slices(
        density_result(volume, sides), volume, sides, (3, 6)
    ),
    "volumes": lambda volume, sides, _: volumes_result(volume, sides, lobes=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_long_texts_neither_overlap_nor_leave_the_page(tmp_path, drawn, kind):
    volume, sides, prm = block_chest()
    long = dict.fromkeys(("PatientID", "IssuerOfPatientID", "SeriesDescription"), "W" * 64)
    volume = write_scan(volume, tmp_path, PatientName=f"{'W' * 30}^{'M' * 30}=山田^太郎", **long)
    result = KINDS[kind](volume, sides, prm)
    result = replace(
        with_findings(result, summary="A long summary. " * 40), warnings=("Long warning. " * 30,)
    )
    (page,) = render(replace(result, lifted_limits=("Contrast.",)), Policy(dicom=False, version=2)).pages

    assert [text for text, box in drawn if box[0] < 0 or box[2] > page.width or box[3] > page.height] == []
    assert overlapping_texts(drawn) == []


def test_many_warnings_continue_on_further_pages_and_none_is_lost(result, drawn):
    warnings = (*(f"Finding number {number} is odd." for number in range(70)), "z" * 500)
    rendering = render(replace(result, warnings=warnings))

    assert len(rendering.pages) == 3
    assert [line for line in texts(drawn) if line.startswith("Finding number")] == list(warnings[:-1])
    assert "".join(line for line in texts(drawn) if line.startswith("zz")) == warnings[-1]
    assert "Continued on page 2." in texts(drawn)
    footer_top = next(box[1] for text, box in drawn if text == DISCLAIMER)
    assert all(box[3] < footer_top for text, box in drawn if text.startswith(("Finding number", "zz")))
    for page, capture in zip(rendering.pages, datasets(rendering, "page"), strict=True):
        assert np.array_equal(capture.pixel_array, np.asarray(page))


@pytest.mark.parametrize("kind", ["map", "density"])
def test_without_a_histogram_the_chart_and_table_fill_the_page_width(drawn, kind):
    result = KINDS[kind](*block_chest())
    (page,) = render(with_findings(result, histogram=None)).pages

    boxes = dict(drawn)
    assert "Square-root scale" not in boxes
    assert boxes["By region"][1] == pytest.approx(boxes["By lung"][1], abs=2)
    assert boxes["Left"][2] == pytest.approx(page.width - 64, abs=2)
    mean_hu = result.measurements["left_lung"]["mean_hu"]
    assert f"−{-mean_hu:.0f}" in row_of(drawn, "Mean density")
    assert overlapping_texts(drawn) == []


def test_the_chart_has_the_headline_percentages_and_then_the_by_region_measures(result, drawn):
    render(result, PAGES_ONLY)

    lobe = result.measurements["left_lower_lobe"]
    keys = ("normal_pct", "fsad_pct", "emphysema_pct", "parenchymal_disease_pct", "haa_pct")
    assert row_of(drawn, "Left lower lobe")[:8] == [
        *(f"{lobe[key]:.1f}" for key in keys),
        f"{lobe['inspiratory_volume_l']:.2f}",
        "33.0",
        f"{lobe['laa950_difference_pct']:.1f}".replace("-", "−"),
    ]


def test_bars_run_to_100_percent_however_little_disease_there_is(drawn):
    volume, sides, _ = block_chest()
    result = density_result(volume, sides)
    (page,) = render(result).pages

    _, top, _, bottom = dict(drawn)["Right lung"]
    row = np.asarray(page)[(top + bottom) // 2, : dict(drawn)["By lung"][0]]
    red, rest = (has_colour(row, colour).sum() for colour in (segments.LOW_ATTENUATION_RGB, SURFACE))
    assert 100 * red / (red + rest) == pytest.approx(result.measurements["right_lung"]["laa950_pct"], abs=1)


def test_the_histogram_has_the_maps_colours_and_shows_a_little_high_attenuation(drawn):
    volume, sides, _ = block_chest()
    hu = volume.hu.copy()
    hu[5, 5, 2:7] = -400  # 0.2 % of the lungs
    (page,) = render(density_result(replace(volume, hu=hu), sides)).pages

    ticks = {text: (box[0] + box[2]) // 2 for text, box in drawn}
    plot = np.asarray(page)[dict(drawn)["Square-root scale"][3] : dict(drawn)["−600"][1]]
    beside_table = np.arange(page.width) > dict(drawn)["Left"][2]
    low, high = (
        has_colour(plot, colour) & beside_table
        for colour in (segments.LOW_ATTENUATION_RGB, segments.HIGH_ATTENUATION_RGB)
    )
    assert np.nonzero(low)[1].max() < ticks["−950"]
    assert ticks["−600"] < np.nonzero(high)[1].min() <= np.nonzero(high)[1].max() < ticks["−250"]
    assert size_of(high)[0] >= 10


def test_each_quality_check_shows_its_range_and_is_amber_outside_it(result, drawn):
    both_limits = replace(measures.VESSEL_MATCH, at_least=0.5, at_most=1.0)
    quality = {measures.LUNG_OVERLAP: 0.85, both_limits: 0.87, measures.FOLDING: 0.0}
    (page,) = render(with_findings(result, quality=quality), PAGES_ONLY).pages

    rows = [row_of(drawn, measure.label)[-2:] for measure in quality]
    assert rows == [["0.85", "≥ 0.90"], ["0.87", "0.50 to 1.00"], ["0.0 %", "≤ 0.1 %"]]
    assert [has_colour(page.crop(dict(drawn)[value]), AMBER).any() for value, _ in rows] == [
        True,
        False,
        False,
    ]


def test_a_page_of_volumes_lists_the_lobes_and_names_only_the_colours_drawn(drawn):
    volume, sides, _ = block_chest()
    result = volumes_result(volume, sides, lobes=True)
    (page,) = render(result).pages

    for region in result.findings.regions:
        assert f"{region.values[measures.VOLUME]:.2f}" in row_of(drawn, region.segment.label)
    assert [has_colour(page, one.colour_rgb).any() for one in segments.LUNGS] == [False, True, True]
    assert not {"By lung", "Square-root scale"} & set(texts(drawn))


def test_a_lifted_limit_is_shown_as_a_caveat(result, drawn):
    thick = "Slices are 6 mm thick, so emphysema is underestimated."
    rendering = render(replace(result, lifted_limits=(thick,)))

    assert row_of(drawn, "Caveat")[:2] == ["Caveat", thick]
    assert "1 caveat on the acquisition: see below." in texts(drawn)
    assert all(f"Caveat: {thick}" in one.ImageComments for one in datasets(rendering) if one.Modality != "SR")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Müller^Zoë", "Müller, Zoë"),
        ("山田^太郎", "山田 太郎"),
        ("홍^길동", "홍 길동"),
        ("Adams^John^Q^Dr^Jr", "Adams, Dr John Q Jr"),
        ("^^^^", "No patient name"),
        ("\U00013000^\U00013001", "No font is available for this patient's name"),
    ],
)
def test_a_name_is_formatted_or_replaced_by_a_message_if_no_font_has_it(name, shown):
    assert display_name(name) == shown


def test_other_characters_that_no_font_has_are_shown_as_code_points():
    assert printable("Zoë\r\n\U00013000") == "Zoë [U+13000]"
