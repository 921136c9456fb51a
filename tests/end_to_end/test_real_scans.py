"""The command on real scans, and on pairs with a known answer that are simulated from a real scan."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Box
from benchmarks.runs import analyze
from benchmarks.scans import CT, POPI, SHARES, awkward_scan, contour_dice, simulated_pair
from tests.chests import StudyOnDisk, painted, results_in, sides_of

pytestmark = [pytest.mark.real_scans, pytest.mark.usefixtures("shared")]


@pytest.mark.parametrize("name", ["copd", "healthy"])
def test_a_simulated_pair_gives_its_known_answer(name, tmp_path):
    pair = simulated_pair(name)
    run, truth = analyze(tmp_path, pair.expiration, pair.inspiration, "--maps", "--no-dicom"), pair.truth
    result, found = run.results["copd_prm"], run.whole_lung("copd_prm")
    assert (run.exit_code, list(run.results)) == (0, ["copd_prm"])
    assert result["inputs"] == {phase: truth[phase] for phase in ("inspiration", "expiration")}
    assert [found[key] for key in SHARES] == pytest.approx([truth[key] for key in SHARES], abs=0.5)
    for key in ("inspiratory_volume_l", "expiratory_volume_l"):
        assert found[key] == pytest.approx(truth[key], rel=0.05)
    assert pair.landmark_errors_mm(run.map_file("copd_prm", "displacement")).mean() <= 0.3
    assert result["quality"]["folded_pct"] == 0
    (score,) = result["scores"]
    assert (score["task"], score["score"] > 0.5) == ("copd", name == "copd")


def test_popi_is_declined_and_registers_when_forced(tmp_path):
    assert analyze(tmp_path, CT / "popi").exit_code == 3
    forced = analyze(tmp_path, CT / "popi", "--force", "--maps")
    assert "falls by only" in " ".join(forced.results["copd_prm"]["lifted_limits"])
    assert POPI.landmark_errors_mm(forced.map_file("copd_prm", "displacement")).mean() <= 1.45


def test_the_lungs_match_clinical_contours_and_the_tumour_is_reported_as_dense(tmp_path):
    run = analyze(tmp_path, CT / "lung1-001", "--maps", "--no-dicom")
    assert contour_dice(run.map_file("lung_density", "lungs")) >= 0.96
    assert run.results["lung_density"]["measurements"]["left_lung"]["dense_lung_ml"] > 100


def test_a_sharp_and_a_soft_kernel_give_the_same_emphysema():
    both, sharp = (results_in(CT / name)["lung_density"] for name in ("kernels", "kernels/sharp"))
    assert both.inputs["inspiration"].acquisition == "5 mm, B"
    assert "smoothed" not in " ".join(both.findings.notes)
    assert "before smoothing: 13." in sharp.findings.notes[-1]
    soft_pct, sharp_pct = (result.measurements["whole_lung"]["laa950_pct"] for result in (both, sharp))
    assert sharp_pct == pytest.approx(soft_pct, abs=1.5)


def test_smoothing_a_sharpened_scan_keeps_its_true_emphysema(tmp_path):
    folder = simulated_pair("copd").inspiration
    ((stack,), _), soft = find_stacks(*find_studies([folder])), results_in(folder)["lung_density"]
    volume = read_volume(stack)
    hu = volume.hu.astype(np.float32)
    hu += 2 * (hu - ndimage.gaussian_filter(hu, (0, 1.2, 1.2)))
    StudyOnDisk(tmp_path).add(replace(volume, hu=hu.clip(-1024, 3000).astype(np.int16)))
    sharp = results_in(tmp_path)["lung_density"]
    assert "sharp kernel" in sharp.findings.notes[-1]
    soft_pct, sharp_pct = (result.measurements["whole_lung"]["laa950_pct"] for result in (soft, sharp))
    assert soft_pct > 10
    assert sharp_pct == pytest.approx(soft_pct, abs=1.5)


def test_a_single_scan_gives_its_volume_and_no_response_map():
    results = results_in(CT / "lidc-0002")
    assert "no inspiratory and expiratory pair" in results["copd_prm"].reason
    assert results["lung_density"].measurements["whole_lung"]["inspiratory_volume_l"] == pytest.approx(
        5.25, rel=0.02
    )
    assert "dense_lung_ml" not in results["lung_density"].measurements["whole_lung"]


@pytest.mark.parametrize("name", ["copd", "healthy", "subpleural"])
def test_a_single_expiration_gets_its_volume_and_no_density(name):
    pair = simulated_pair(name)
    results = results_in(pair.expiration)
    assert "may not be a full inspiration" in results["lung_density"].reason
    volume_l = results["lung_volumes"].measurements["whole_lung"]["volume_l"]
    assert volume_l == pytest.approx(pair.truth["expiratory_volume_l"], rel=0.05)


def test_contrast_without_a_tag_gets_volumes_and_no_density(tmp_path):
    run = analyze(tmp_path, CT / "lidc-1011-contrast", "--no-dicom")
    assert (run.exit_code, list(run.whole_lung("lung_volumes"))) == (0, ["volume_l"])
    assert run.results["lung_density"]["measurements"] == {}
    assert "intravenous contrast" in run.results["lung_volumes"]["summary"]


def test_pneumonia_gets_its_aerated_volume_and_says_what_lies_outside_the_mask():
    result = results_in(CT / "consolidation")["lung_volumes"]
    assert result.measurements["whole_lung"]["volume_l"] == pytest.approx(2.8, abs=0.1)
    assert result.measurements["right_lung"]["dense_lung_ml"] > 100
    assert "mL on the right" in result.findings.summary


@pytest.mark.parametrize("kind", ["subpleural_emphysema", "basal_fibrosis"])
def test_simulated_disease_is_measured(kind):
    whole = results_in(awkward_scan(kind, "lung1-001/ct"))["lung_density"].measurements["whole_lung"]
    assert whole["inspiratory_volume_l"] == pytest.approx(5.09, rel=0.02)
    assert whole["laa950_pct" if "emphysema" in kind else "haa_pct"] > 15


def test_values_in_steps_of_10_hu_give_the_original_laa950():
    result = results_in(awkward_scan("ten_hu_steps", "lung1-001/ct"))["lung_density"]
    assert result.measurements["whole_lung"]["laa950_pct"] == pytest.approx(6.6, abs=0.3)


@pytest.mark.parametrize("scan", ["lidc-0002", "lung1-001/ct", "kernels/soft"])
def test_a_simulated_pneumothorax_of_150_ml_gets_no_density(scan, tmp_path):
    ((stack,), _) = find_stacks(*find_studies([CT / scan]))
    volume = read_volume(stack)
    left = sides_of(volume) == 2
    box = Box.around(left)
    y_mm = np.arange(box.y.stop - box.y.start)[:, None] * volume.grid.spacing_zyx_mm[1]
    order = ndimage.distance_transform_edt(left[box], volume.grid.spacing_zyx_mm) + 0.25 * y_mm
    left[box] &= order <= np.sort(order[left[box]])[round(150 / volume.grid.voxel_ml)]
    StudyOnDisk(tmp_path).add(painted(volume, left, -1000, noise_hu=15))
    assert "lines the chest wall" in results_in(tmp_path, force=True)["lung_density"].reason


def test_the_abdomen_gives_no_figures_even_when_forced():
    results = results_in(CT / "abdomen", force=True)
    assert ["cut by the top" in result.reason for result in results.values()] == [True] * 3


def test_a_scout_has_no_result():
    assert results_in(CT / "localizer") == {}
