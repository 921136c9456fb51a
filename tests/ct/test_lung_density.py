import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyzers.thresholds import Thresholds
from tests.chests import StudyOnDisk, cropped, results_in
from tests.dicom import resave


def test_density_figures_match_the_phantom(phantom, single_result):
    for region, labels in {"whole_lung": (1, 2), "right_lung": (1,), "left_lung": (2,)}.items():
        hu, found = phantom.inspiration.hu[np.isin(phantom.lungs, labels)], single_result.measurements[region]
        assert found["inspiratory_volume_l"] == pytest.approx(hu.size * 1e-5, rel=0.02)
        assert found["laa950_pct"] == pytest.approx(100 * np.mean(hu <= -950), abs=0.3)
        assert found["laa910_pct"] == pytest.approx(100 * np.mean(hu <= -910), abs=0.5)
        assert found["perc15_hu"] == pytest.approx(np.percentile(hu, 15), abs=2)
        assert found["mean_hu"] == pytest.approx(hu.mean(), abs=8)


def test_the_label_map_agrees_with_the_percentages(single_result):
    counts, whole = (
        np.bincount(single_result.findings.label_maps[0].labels.ravel()),
        single_result.measurements["whole_lung"],
    )
    assert 100 * counts[2:] / counts[1:].sum() == pytest.approx([whole["laa950_pct"], whole["haa_pct"]])
    assert single_result.findings.histogram.axes[0].edges_hu[-1] > -250


def test_a_single_ct_notes_only_that_inspiration_was_assumed(single_result):
    assert single_result.findings.notes == ("Inspiration assumed.",)


def test_a_threshold_that_was_set_gets_its_own_figure_and_laa950_keeps_its_meaning(
    phantom, single_result, analyze_variant
):
    result = analyze_variant(options={"thresholds": Thresholds(emphysema_hu=-930)})["lung_density"]
    whole, hu = result.measurements["whole_lung"], phantom.inspiration.hu[phantom.lungs > 0]
    assert whole.pop("laa930_pct") == pytest.approx(100 * np.mean(hu <= -930), abs=0.3)
    assert whole == single_result.measurements["whole_lung"]
    assert "−930 HU (LAA-930)" in result.findings.summary
    assert result.findings.parameters == ("Emphysema threshold −930 HU on inspiration",)


def test_the_response_map_reports_the_same_figures(single_result, phantom_result):
    for region, figures in single_result.measurements.items():
        assert figures.items() <= phantom_result.measurements[region].items()


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    order=st.randoms(use_true_random=False),
    orientation=st.sampled_from(resave.ORIENTATIONS),
    rescale=st.sampled_from([(1, -2048, False), (0.5, 0, True), (1, 100, True)]),
    syntax=st.sampled_from(resave.LOSSLESS_SYNTAXES),
)
def test_how_a_scan_is_stored_never_changes_its_result(
    phantom_folder, single_result, tmp_path_factory, order, orientation, rescale, syntax
):
    slices = resave.rescaled(
        resave.reoriented(resave.load(phantom_folder / "inspiration"), orientation), *rescale
    )
    order.shuffle(slices)
    folder = tmp_path_factory.mktemp("stored")
    resave.save(slices, folder, syntax, suffix="")
    result = results_in(folder)["lung_density"]
    assert result.measurements == single_result.measurements
    assert np.array_equal(result.findings.label_maps[0].labels, single_result.findings.label_maps[0].labels)


@pytest.mark.parametrize(
    ("pixel_mm", "words"), [(100, "the limits are 2,500 and 1,000 mm"), (0.005, "voxel size")]
)
def test_a_scan_of_impossible_size_is_declined(phantom, tmp_path, pixel_mm, words):
    StudyOnDisk(tmp_path).add(cropped(phantom.inspiration, z=slice(60, 70)), PixelSpacing=[pixel_mm] * 2)
    assert [words in result.reason for result in results_in(tmp_path).values()] == [True] * 3
