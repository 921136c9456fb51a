"""The CT images on pages and overlay slices: geometry, window, colours and outlines."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from analyzers.ct import segments
from analyzers.results import SecondScan
from sr_templates.pages.outlines import BOUNDARY_RGB, draw_boundaries
from sr_templates.pages.theme import BACKGROUND
from sr_templates.render import render
from tests.reports.reading import datasets, has_colour, size_of, texts
from tests.reports.sample_results import (
    PAGES_ONLY,
    block_chest,
    density_result,
    prm_result,
    volumes_result,
    with_dense_lung,
    with_findings,
    with_scores,
    with_spaced_slices,
    write_scan,
)


def is_red(pixels):
    red, green, blue = np.moveaxis(np.asarray(pixels).astype(int), -1, 0)
    return red - np.maximum(green, blue) > 50


def panel(page, drawn, name, number=0):
    """Return the pixels of the panel with this title, below its side markers."""
    left, top, _, _ = [box for text, box in drawn if text.startswith(name)][number]
    pixels = np.asarray(page)[top + 64 :, left + 2 :]
    background = has_colour(pixels, BACKGROUND)
    return pixels[: background[:, 0].argmax(), : background[0].argmax()]


def middle_coronal(page, drawn):
    return panel(page, drawn, "Parametric response map, mid")


def one_red_block(volume, sides):
    """Return a response map whose only emphysema is 10 mm wide and 20 mm tall, in the left lung."""
    prm = (sides > 0).astype(np.uint8)
    prm[3:11, 5:19, 16:24] = 3
    return prm_result(volume, volume.source, sides, prm)


def test_a_boundary_is_drawn_on_both_sides_of_its_fissure_with_the_front_on_the_left(drawn):
    volume, sides, _ = block_chest()
    volume = replace(volume, grid=replace(volume.grid, spacing_zyx_mm=(12.0, 6.0, 6.0)))
    result = volumes_result(volume, sides, lobes=True)
    lungs, lobes = result.findings.label_maps
    is_behind = np.arange(21)[:, None] >= 15  # the left lung spans rows 5 to 18
    labels = np.where(sides == 2, np.where(is_behind, 5, 4), lobes.labels).astype(np.uint8)
    hu = np.select([labels == 4, labels == 5], [-900, -750], 40).astype(np.int16)
    result = with_findings(
        result, reference=replace(volume, hu=hu), label_maps=(lungs, replace(lobes, labels=labels))
    )
    (page,) = render(result).pages

    pixels = panel(page, drawn, "Left lung, sagittal")
    greys = np.median(pixels[40:200, :, 1], axis=0)
    upper, lower = (np.flatnonzero(abs(greys - grey) < 2) for grey in (64, 127))
    assert np.median(upper) < np.median(lower)
    fissure = (upper.max() + lower[lower > upper.max()].min()) / 2
    pixel_mm = 60 / (fissure - np.argmax(greys < 160))
    offsets_mm = (np.nonzero(has_colour(pixels[40:200], BOUNDARY_RGB))[1] - fissure) * pixel_mm
    assert (offsets_mm.min(), offsets_mm.max()) == pytest.approx((-4, 4), abs=1.2)
    assert abs(offsets_mm).min() > 2.5


def test_a_boundary_stands_out_on_white_lung():
    image, labels = Image.new("RGB", (60, 60), "white"), np.full((60, 60), 4, np.uint8)
    labels[30:] = 5
    draw_boundaries(image, Image.fromarray(labels), 0.5)
    assert has_colour(image, (0, 0, 0)).sum() > has_colour(image, BOUNDARY_RGB).sum() > 60


def test_a_contour_is_shown_on_slices_through_it_and_on_the_overlay(tmp_path, drawn):
    volume, sides, _ = block_chest()
    rendering = render(with_dense_lung(density_result(write_scan(volume, tmp_path), sides)))

    colour = segments.DENSE_LUNGS[0].colour_rgb
    line = has_colour(panel(rendering.pages[0], drawn, "Axial, z = 45 mm"), colour)
    height, width = size_of(line)
    assert height / width == pytest.approx(9 / 5, rel=0.05)
    assert line.sum() < 0.2 * height * width
    overlays = [has_colour(one.pixel_array[:-100], colour).any() for one in datasets(rendering, "axial")]
    assert overlays == [False, False, False, False, True]


def test_coronals_keep_their_aspect_ratio_and_have_the_left_lung_on_the_side_marked_l(drawn):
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


def test_both_scans_are_shown_in_a_lung_window_and_at_one_scale(drawn):
    volume, sides, prm = block_chest()
    inspiration = replace(volume, hu=np.int16([150, -900, -600])[sides])
    # The same left lung, 10 mm wide, is 15 mm tall in place of 20, on a grid of other voxels.
    lungs = np.zeros((40, 30, 60), np.uint8)
    lungs[5:20, 10:24, 30:50] = 1
    grid = replace(volume.grid, shape_zyx=lungs.shape, spacing_zyx_mm=(1.0, 1.0, 0.5))
    expiration = replace(volume, hu=np.int16([150, -750])[lungs], grid=grid)
    result = prm_result(inspiration, volume.source, sides, prm)
    result = with_findings(result, second_scan=SecondScan("Expiration", expiration, lungs))
    (page,) = render(result, PAGES_ONLY).pages

    inspiratory, expiratory = (
        panel(page, drawn, f"{name}, lung window") for name in ("Inspiration", "Expiration")
    )
    assert np.ptp(inspiratory, axis=-1).max() == np.ptp(expiratory, axis=-1).max() == 0  # no colour
    inspiratory, expiratory = inspiratory[..., 0], expiratory[..., 0]
    middle = inspiratory.shape[1] // 2
    inside = [
        one[len(one) // 3] for one in (inspiratory[:, :middle], inspiratory[:, middle + 20 :], expiratory)
    ]
    assert [np.median(row[(row > 0) & (row < 200)]) for row in inside] == pytest.approx([76, 127, 102], abs=2)
    left_lung = size_of(
        ndimage.binary_opening((abs(inspiratory - 150.0) < 41)[:, middle + 20 :], iterations=8)
    )
    expiratory_lung = size_of(ndimage.binary_opening(abs(expiratory - 130.0) < 48, iterations=8))
    assert expiratory_lung / left_lung == pytest.approx((0.75, 1), abs=0.06)


SOFT_TISSUE_WINDOW_HU = (-160, 240)


def test_every_ct_image_uses_the_results_window_and_the_caption_names_it(tmp_path, drawn):
    volume, sides, _ = block_chest()
    volume = write_scan(replace(volume, hu=np.full_like(volume.hu, 140)), tmp_path)
    result = with_spaced_slices(density_result(volume, sides), volume, sides, (3, 6, 9))
    rendering = render(replace(with_scores(result, "copd_ct"), window_hu=SOFT_TISSUE_WINDOW_HU))

    def commonest_grey(pixels):
        return np.bincount(pixels[(np.ptp(pixels, axis=-1) == 0) & (pixels[..., 0] > 0), 0]).argmax()

    images = [
        panel(rendering.pages[0], drawn, "Inspiration, window −160 to 240 HU"),
        panel(rendering.pages[0], drawn, "Expiration"),
        datasets(rendering, "axial")[0].pixel_array,
    ]
    dimmed = [
        panel(rendering.pages[0], drawn, "Anterior"),
        panel(rendering.score_pages["copd_ct"], drawn, "Axial"),
    ]
    assert [commonest_grey(image) for image in images] == [191] * 3  # three quarters of the way to white
    assert [commonest_grey(image) for image in dimmed] == [round(0.6 * 191)] * 2
    assert not any("lung window" in text for text in texts(drawn))


@pytest.mark.parametrize("hu", [-900, 900], ids=["black", "white"])
def test_a_segment_outside_the_window_still_shows_its_colour(tmp_path, hu):
    volume, sides, _ = block_chest()
    result = one_red_block(write_scan(replace(volume, hu=np.full_like(volume.hu, hu)), tmp_path), sides)
    capture = datasets(render(replace(result, window_hu=SOFT_TISSUE_WINDOW_HU)), "axial")[2]

    assert (
        is_red(capture.pixel_array[:-75]).mean() > 0.1
    )  # above the legend; the block is a fifth of the slice


def test_a_reversed_window_is_refused(result):
    with pytest.raises(ValueError, match=r"window_hu .* not \(240, -160\)"):
        render(replace(result, window_hu=(240, -160)))


def test_a_single_scan_is_shown_with_and_without_its_label_map(drawn):
    volume, sides, _ = block_chest()
    (page,) = render(density_result(volume, sides)).pages

    plain, coloured = panel(page, drawn, "Inspiration, lung"), panel(page, drawn, "Low attenuation, mid")
    assert abs(np.subtract(plain.shape, coloured.shape)).max() <= 2
    assert (is_red(plain).any(), is_red(coloured).any()) == (False, True)
    assert not any("Expiration" in text for text in texts(drawn))


def test_spaced_slices_are_shown_beside_their_matched_levels_from_the_top_down(drawn):
    volume, sides, _ = block_chest()
    by_level = np.broadcast_to(np.arange(-1000, -160, 60, dtype=np.int16)[:, None, None], sides.shape)
    inspiration, expiration = replace(volume, hu=by_level), replace(volume, hu=by_level + np.int16(100))
    (page,) = render(
        with_spaced_slices(density_result(inspiration, sides), expiration, sides, (3, 6, 9))
    ).pages

    def hu_in(name, number):
        grey = panel(page, drawn, name, number)
        return np.median(grey[grey > 0]) / 255 * 1500 - 1350

    # "Inspiration" is drawn twice before these: in the title block, and above the coronal image.
    assert [hu_in("Inspiration", n) for n in (2, 3, 4)] == pytest.approx([-460, -640, -820], abs=7)
    assert [hu_in("Expiration", n) for n in (0, 1, 2)] == pytest.approx([-360, -540, -720], abs=7)
    assert "Expiration, lung window" not in texts(drawn)


def test_an_overlay_slice_keeps_the_contrast_of_the_ct_under_its_colours(tmp_path):
    volume, sides, _ = block_chest()
    hu = np.where(np.arange(27) < 20, -1000, -850).astype(np.int16) + np.zeros_like(volume.hu)
    capture = datasets(render(one_red_block(write_scan(replace(volume, hu=hu), tmp_path), sides)), "axial")[2]

    pixels = capture.pixel_array[:-75]
    contrast = np.ptp(pixels[is_red(pixels)], axis=0)
    assert contrast == pytest.approx([150 / 1500 * 255] * 3, abs=1)  # as in a plain lung window


def test_overlay_slices_run_from_the_apex_down_and_match_the_scans_geometry(tmp_path):
    volume, sides, _ = block_chest()
    captures = datasets(render(one_red_block(write_scan(volume, tmp_path), sides)), "axial")

    assert [one.ImagePositionPatient[2] for one in captures] == [67.5, 62.5, 57.5, 52.5, 47.5]
    capture = captures[2]
    rows, columns = np.nonzero(is_red(capture.pixel_array[:-75]))  # above the legend
    corners = np.array([(columns.min() - 0.5, rows.min() - 0.5), (columns.max() + 0.5, rows.max() + 0.5)])
    assert capture.ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    found_mm = corners * capture.PixelSpacing[0] + capture.ImagePositionPatient[:2]
    assert found_mm == pytest.approx(volume.grid.to_lps_mm([(7, 4.5, 15.5), (7, 18.5, 23.5)])[:, :2], abs=0.1)
