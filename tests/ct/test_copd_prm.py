from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from analyzers.results import Status
from analyzers.thresholds import Thresholds
from node.slices import encode_slices, read_index, read_slice
from tests.chests import StudyOnDisk, cropped, dice, results_in

SHARES = ("normal_pct", "fsad_pct", "emphysema_pct", "unclassified_pct")
VOLUMES = ("inspiratory_volume_l", "expiratory_volume_l")


@pytest.mark.parametrize("region", ["whole_lung", "right_lung", "left_lung"])
def test_class_percentages_and_volumes_match_the_phantom(phantom, phantom_result, region):
    found, truth = phantom_result.measurements[region], phantom.truth[region]
    assert [found[key] for key in SHARES] == pytest.approx([truth[key] for key in SHARES], abs=1.5)
    assert [found[key] for key in VOLUMES] == pytest.approx([truth[key] for key in VOLUMES], rel=0.03)


def test_the_class_map_matches_the_phantom(phantom, phantom_result):
    found = phantom_result.findings.label_maps[0].labels
    assert all(dice(found == label, phantom.prm == label) > 0.9 for label in (1, 2, 3))


def test_a_fit_pair_has_no_warnings_or_notes(phantom_result):
    assert (phantom_result.warnings, phantom_result.findings.notes, phantom_result.lifted_limits) == (
        (),
        (),
        (),
    )


@pytest.mark.parametrize("key", [*VOLUMES, "tlc_l", "frc_l"])
def test_thirds_add_up_to_their_lung(phantom_result, key):
    figures = phantom_result.measurements
    for side in ("right", "left"):
        thirds = [figures[f"{side}_{level}_third"][key] for level in ("upper", "middle", "lower")]
        assert sum(thirds) == pytest.approx(figures[f"{side}_lung"][key])


def test_mechanics_agree_with_the_volumes_of_each_region(phantom_result):
    for figures in phantom_result.measurements.values():
        air_lost = (figures["tlc_l"] - figures["frc_l"]) / figures["inspiratory_volume_l"]
        assert figures["air_volume_change"] == pytest.approx(air_lost, abs=0.03)
    lower = phantom_result.measurements["left_lower_third"]  # healthy, so it empties evenly
    assert lower["jacobian"] == pytest.approx(
        lower["inspiratory_volume_l"] / lower["expiratory_volume_l"], rel=0.08
    )


def test_counting_by_expiratory_volume_weighs_trapped_lung_more(phantom_result):
    whole = phantom_result.measurements["whole_lung"]
    assert sum(whole[f"expiratory_{key}"] for key in SHARES) == pytest.approx(100)
    # Diseased lung hardly shrinks, so its share grows almost as the lungs shrink.
    shrinkage = whole["inspiratory_volume_l"] / whole["expiratory_volume_l"]
    assert 0.85 * shrinkage < whole["expiratory_emphysema_pct"] / whole["emphysema_pct"] < 1.05 * shrinkage


def test_expiratory_and_dense_lung_figures_match_the_phantom(phantom, phantom_result):
    whole, exhaled = (
        phantom_result.measurements["whole_lung"],
        phantom.expiration.hu[phantom.expiratory_lungs > 0],
    )
    filtered = ndimage.median_filter(phantom.inspiration.hu, (1, 3, 3))[phantom.prm > 0]
    inhaled = phantom.inspiration.hu[phantom.lungs > 0]
    assert whole["laa856_pct"] == pytest.approx(100 * np.mean(exhaled <= -856), abs=1)
    assert whole["density_ratio"] == pytest.approx(exhaled.mean() / inhaled.mean(), abs=0.01)
    assert whole["parenchymal_disease_pct"] == pytest.approx(100 * np.mean(filtered > -810), abs=1)


def test_the_viewer_shows_the_scan_and_the_aligned_expiration_under_the_map(phantom_result, tmp_path):
    (path := tmp_path / "slices").write_bytes(b"".join(encode_slices(phantom_result, "standard")))
    titles = [layer["title"] for layer in read_index(path)["layers"]]
    assert titles[:5] == ["Inspiration", "Expiration, aligned", "PRM", "Lungs", "Lobes"]

    y = phantom_result.findings.reference.grid.shape_zyx[1] // 2
    _, expiration, prm = (read_slice(path, layer, 1, y) for layer in range(3))
    expiration_hu = expiration / 255 * 1500 - 1350
    assert dice((expiration_hu <= -856) & (prm > 0), np.isin(prm, (2, 3))) > 0.85


def test_the_warped_expiration_lies_on_the_inspiration(phantom, phantom_result):
    warped = phantom_result.findings.maps["warped_expiration"]
    assert warped.values.shape == phantom.prm.shape
    trapped = warped.values <= -856
    assert dice(trapped & (phantom.prm > 0), np.isin(phantom.prm, (2, 3))) > 0.9


@pytest.mark.slow
def test_thresholds_change_the_classes_but_not_the_laa_figures_or_the_score(
    phantom, phantom_folder, phantom_result
):
    result = results_in(phantom_folder, thresholds=Thresholds(-910, -800))["copd_prm"]
    found, usual = (each.measurements["whole_lung"] for each in (result, phantom_result))
    filtered = ndimage.median_filter(phantom.inspiration.hu, (1, 3, 3))[phantom.prm > 0]
    low_pct = found["emphysema_pct"] + found["unclassified_pct"]
    assert low_pct == pytest.approx(100 * np.mean(filtered <= -910), abs=0.5)
    assert found["normal_pct"] < usual["normal_pct"] - 5
    assert all(found[key] == usual[key] for key in ("laa950_pct", "laa910_pct", "laa856_pct"))
    assert result.scores[0].value == phantom_result.scores[0].value
    assert "threshold is −800 HU, not the standard −856 HU" in result.findings.summary


def test_each_regions_inner_voxel_lies_inside_it(phantom_result):
    findings = phantom_result.findings
    labels = {segment: each.labels for each in findings.label_maps for segment in each.segments}
    assert all(labels[r.segment][r.inner_voxel_zyx] in r.segment.labels for r in findings.regions)


@pytest.mark.slow
def test_phases_may_differ_in_field_of_view_thickness_and_frame_of_reference(phantom, tmp_path):
    narrow = cropped(phantom.expiration, z=slice(1, None), y=slice(4, None), x=slice(8, -6))
    depth, (_, *pixel_mm) = len(narrow.hu) // 2, narrow.grid.spacing_zyx_mm
    thick = narrow.hu[: 2 * depth].reshape(depth, 2, *narrow.hu.shape[1:]).mean(1).round().astype(np.int16)
    grid = replace(
        narrow.grid, shape_zyx=thick.shape, spacing_zyx_mm=(5, *pixel_mm), origin_lps_mm=(40, -300, 900)
    )
    study = StudyOnDisk(tmp_path)
    study.add(replace(narrow, hu=thick, grid=grid))
    study.add(phantom.inspiration)
    found, truth = results_in(tmp_path)["copd_prm"].measurements["whole_lung"], phantom.truth["whole_lung"]
    assert [found[key] for key in SHARES] == pytest.approx([truth[key] for key in SHARES], abs=2)


@pytest.mark.slow
def test_another_patients_expiration_under_the_same_name_is_declined(phantom, tmp_path):
    study = StudyOnDisk(tmp_path)
    study.add(phantom.inspiration)
    study.add(replace(phantom.expiration, hu=phantom.expiration.hu[..., ::-1]))
    results = results_in(tmp_path, force=True)
    assert (results["copd_prm"].status, results["lung_density"].status) == (Status.DECLINED, Status.DONE)
    assert "could not be aligned" in results["copd_prm"].reason
    assert f"No response map was made. {results['copd_prm'].reason}" in results["lung_density"].findings.notes
