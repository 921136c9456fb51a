"""An HRCT: a whole inspiration, and a few expiratory slices."""

from dataclasses import replace

import numpy as np
import pytest

from tests.chests import StudyOnDisk, painted, results_in

THREE_LEVELS = (52, 75, 101)


def hrct_result(phantom, folder, spaced, levels, **attributes):
    study = StudyOnDisk(folder)
    study.add(phantom.inspiration)
    for z, path in enumerate(study.add(spaced, **attributes)):
        if z not in levels:
            path.unlink()
    return results_in(folder)["lung_density"]


@pytest.mark.parametrize("levels", [THREE_LEVELS, range(46, 112, 8)], ids=["3 slices", "every 20 mm"])
def test_air_trapping_is_sampled_at_the_matching_levels(phantom, single_result, tmp_path, levels):
    result = hrct_result(phantom, tmp_path, phantom.expiration, levels)
    starts, ends = np.hsplit(phantom.landmarks, 2)
    heights = (
        phantom.expiration.grid.to_index_zyx(ends)[:, 0],
        phantom.inspiration.grid.to_index_zyx(starts)[:, 0],
    )
    true_z = np.polyval(np.polyfit(*heights, 2), levels).round().astype(int)
    exhaled = phantom.expiration.hu[list(levels)][phantom.expiratory_lungs[list(levels)] > 0]
    inhaled = phantom.inspiration.hu[true_z][phantom.lungs[true_z] > 0]

    found = result.measurements["whole_lung"]
    assert found.pop("sample_laa856_pct") == pytest.approx(100 * np.mean(exhaled <= -856), abs=1.5)
    assert found.pop("sample_density_ratio") == pytest.approx(exhaled.mean() / inhaled.mean(), abs=0.015)
    assert found == single_result.measurements["whole_lung"]
    assert result.findings.second_scan.matched_z == pytest.approx(true_z, abs=4)
    assert f"In a sample of {len(levels)} expiratory slices" in result.findings.summary
    assert len(result.inputs["expiration"].frames) == len(levels)


@pytest.mark.parametrize(
    ("change", "words"),
    [("contrast", "Intravenous contrast"), ("no effort", "hardly denser"), ("prone", "another position")],
)
def test_unfit_slices_give_a_result_without_the_sample(phantom, single_result, tmp_path, change, words):
    hu = phantom.expiration.hu
    spaced = {
        "contrast": painted(phantom.expiration, (hu > 10) & (hu < 80), 150),
        "no effort": phantom.inspiration,
        "prone": phantom.expiration,
    }[change]
    position = "HFP" if change == "prone" else "HFS"
    result = hrct_result(
        phantom, tmp_path, spaced, THREE_LEVELS, SeriesDescription="EXP", PatientPosition=position
    )
    assert result.measurements == single_result.measurements
    assert words in " ".join(result.warnings)


def test_an_hu_offset_in_the_slices_is_corrected(phantom, tmp_path):
    offset = replace(phantom.expiration, hu=phantom.expiration.hu + np.int16(40))
    found = hrct_result(phantom, tmp_path, offset, THREE_LEVELS).measurements["whole_lung"]
    exhaled = phantom.expiration.hu[list(THREE_LEVELS)][phantom.expiratory_lungs[list(THREE_LEVELS)] > 0]
    assert found["sample_laa856_pct"] == pytest.approx(100 * np.mean(exhaled <= -856), abs=1.5)


@pytest.mark.parametrize(("blood_hu", "offset_hu", "is_enhanced"), [(45, 70, False), (105, -30, True)])
def test_the_contrast_check_allows_for_an_hu_offset(phantom, tmp_path, blood_hu, offset_hu, is_enhanced):
    hu = phantom.expiration.hu
    hu = painted(phantom.expiration, (hu > 10) & (hu < 80), blood_hu).hu + np.int16(offset_hu)
    spaced = replace(phantom.expiration, hu=hu)
    result = hrct_result(phantom, tmp_path, spaced, THREE_LEVELS, SeriesDescription="EXP")
    assert ("Intravenous contrast" in " ".join(result.warnings)) == is_enhanced
    assert ("sample_laa856_pct" in result.measurements["whole_lung"]) != is_enhanced


def test_spaced_slices_in_the_series_of_the_inspiration_are_found(phantom, tmp_path):
    study, series = StudyOnDisk(tmp_path), {"SeriesInstanceUID": "1.2.3", "SeriesNumber": 1}
    study.add(phantom.inspiration, AcquisitionNumber=1, **series)
    for z, path in enumerate(study.add(phantom.expiration, AcquisitionNumber=2, **series)):
        if z not in THREE_LEVELS:
            path.unlink()
    assert "sample_laa856_pct" in results_in(tmp_path)["lung_density"].measurements["whole_lung"]


@pytest.mark.slow
def test_force_makes_no_response_map_of_spaced_slices(phantom, tmp_path):
    hrct_result(phantom, tmp_path, phantom.expiration, range(2, 138, 4))
    assert "too far for a response map" in results_in(tmp_path, force=True)["copd_prm"].reason


def test_two_slices_are_too_few_for_a_sample(phantom, single_result, tmp_path):
    result = hrct_result(phantom, tmp_path, phantom.expiration, THREE_LEVELS[:2], SeriesDescription="EXP")
    assert result.measurements == single_result.measurements
    assert "needs 3 or more" in result.warnings[0]
