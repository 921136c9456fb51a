"""The command on real scans, and on pairs with a known answer that are made from one."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from analyzers.dicom.pixels import read_volume
from analyzers.dicom.stacks import find_stacks
from analyzers.dicom.studies import find_studies
from benchmarks.runs import analyze
from benchmarks.scans import CT, POPI, SHARES, contour_dice, made_pair
from tests.chests import StudyOnDisk, results_in

pytestmark = [pytest.mark.real_scans, pytest.mark.usefixtures("shared")]


@pytest.mark.parametrize("name", ["copd", "healthy"])
def test_a_made_pair_gives_its_known_answer(name, tmp_path):
    pair = made_pair(name)
    run, truth = analyze(tmp_path, pair.expiration, pair.inspiration, "--maps", "--no-dicom"), pair.truth
    result, found = run.results["copd_prm"], run.whole_lung("copd_prm")
    assert (run.exit_code, list(run.results)) == (0, ["copd_prm"])
    assert result["inputs"] == {phase: truth[phase] for phase in ("inspiration", "expiration")}
    assert [found[key] for key in SHARES] == pytest.approx([truth[key] for key in SHARES], abs=1.5)
    for key in ("inspiratory_volume_l", "expiratory_volume_l"):
        assert found[key] == pytest.approx(truth[key], rel=0.05)
    assert pair.landmark_errors_mm(run.map_file("copd_prm", "displacement")).mean() <= 0.4
    assert result["quality"]["folded_pct"] == 0
    (score,) = result["scores"]
    assert (score["task"], score["score"] > 0.5) == ("copd", name == "copd")


def test_popi_is_declined_and_registers_when_forced(tmp_path):
    assert analyze(tmp_path, CT / "popi").exit_code == 3
    forced = analyze(tmp_path, CT / "popi", "--force", "--maps")
    assert "falls by only" in " ".join(forced.results["copd_prm"]["lifted_limits"])
    assert POPI.landmark_errors_mm(forced.map_file("copd_prm", "displacement")).mean() <= 1.6


def test_the_lungs_match_clinical_contours(tmp_path):
    run = analyze(tmp_path, CT / "lung1-001", "--maps", "--no-dicom")
    assert contour_dice(run.map_file("lung_density", "lungs")) >= 0.96


def test_a_sharp_kernel_gives_the_soft_ones_emphysema():
    both, sharp = (results_in(CT / name)["lung_density"] for name in ("kernels", "kernels/sharp"))
    assert both.inputs["inspiration"].acquisition == "5 mm, B"
    assert "smoothed" not in " ".join(both.findings.notes)
    assert "before smoothing: 13." in sharp.findings.notes[-1]
    soft_pct, sharp_pct = (result.measurements["whole_lung"]["laa950_pct"] for result in (both, sharp))
    assert sharp_pct == pytest.approx(soft_pct, abs=1.5)


def test_smoothing_a_sharpened_scan_keeps_its_true_emphysema(tmp_path):
    folder = made_pair("copd").inspiration
    ((stack,), _), soft = find_stacks(*find_studies([folder])), results_in(folder)["lung_density"]
    volume = read_volume(stack)
    hu = volume.hu.astype(np.float32)
    hu += 2 * (hu - ndimage.gaussian_filter(hu, (0, 1.2, 1.2)))
    StudyOnDisk(tmp_path).add(replace(volume, hu=hu.clip(-1024, 3000).astype(np.int16)))
    sharp = results_in(tmp_path)["lung_density"]
    assert "is sharp" in sharp.findings.notes[-1]
    soft_pct, sharp_pct = (result.measurements["whole_lung"]["laa950_pct"] for result in (soft, sharp))
    assert soft_pct > 10
    assert sharp_pct == pytest.approx(soft_pct, abs=1.5)


def test_a_lone_scan_gives_its_volume_and_no_response_map():
    results = results_in(CT / "lidc-0002")
    assert "only one chest series" in results["copd_prm"].reason
    assert results["lung_density"].measurements["whole_lung"]["inspiratory_volume_l"] == pytest.approx(
        5.25, rel=0.02
    )


@pytest.mark.parametrize("name", ["copd", "healthy"])
def test_a_lone_expiration_is_declined(name):
    assert "likely an expiration" in results_in(made_pair(name).expiration)["lung_density"].reason


def test_contrast_without_a_tag_is_declined():
    assert "intravenous contrast" in results_in(CT / "lidc-1011-contrast")["lung_density"].reason


def test_the_abdomen_gives_no_figures_even_when_forced():
    results = results_in(CT / "abdomen", force=True)
    assert ["cut by the top" in result.reason for result in results.values()] == [True, True]


def test_a_scout_has_no_result():
    assert results_in(CT / "localizer") == {}
