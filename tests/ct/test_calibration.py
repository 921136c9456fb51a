"""Values that are offset, clipped or coarsely stored give the same figures as true HU, or none."""

import numpy as np
import pytest

from analyzers.ct.calibration import Calibration
from analyzers.ct.issues import Severity
from analyzers.dicom.studies import Study
from analyzers.pipeline import analyze
from analyzers.results import Status, VoxelMap
from analyzers.volume_files import write_map


@pytest.mark.parametrize("offset_hu", [30, -30])
def test_an_hu_offset_is_corrected_from_the_air_in_the_scan(
    phantom, single_result, analyze_variant, offset_hu
):
    result = analyze_variant(phantom.inspiration.hu + np.int16(offset_hu))["lung_density"]
    found, clean = (each.measurements["whole_lung"] for each in (result, single_result))
    assert found["laa950_pct"] == pytest.approx(clean["laa950_pct"], abs=0.2)
    assert found["perc15_hu"] == pytest.approx(clean["perc15_hu"], abs=1)
    assert "so all densities were corrected by" in result.findings.summary


def test_values_stored_in_steps_of_10_hu_give_the_same_figures(phantom, single_result, analyze_variant):
    stored = np.rint(phantom.inspiration.hu / 10).astype(np.int16)
    found = analyze_variant(stored, RescaleSlope=10)["lung_density"].measurements["whole_lung"]
    for key in ("laa950_pct", "laa910_pct"):
        assert found[key] == pytest.approx(single_result.measurements["whole_lung"][key], abs=0.3)
    assert found["perc15_hu"] == pytest.approx(single_result.measurements["whole_lung"]["perc15_hu"], abs=1)


def test_a_clipped_nifti_file_gets_its_volume_and_no_emphysema_figure(phantom, single_result, tmp_path):
    write_map(VoxelMap(phantom.inspiration.hu.clip(-900), phantom.inspiration.grid), tmp_path / "ct.nii")
    *declined, volumes = analyze(Study.of_nifti(tmp_path / "ct.nii")).results
    assert {result.status for result in declined} == {Status.DECLINED}
    assert "clipped at −900 HU" in volumes.findings.summary
    clean_l = single_result.measurements["whole_lung"]["inspiratory_volume_l"]
    assert volumes.measurements["whole_lung"] == {"volume_l": pytest.approx(clean_l, rel=0.01)}


@pytest.mark.parametrize(
    ("room_air_hu", "trachea_hu", "lowest_hu", "highest_hu", "offset_hu", "severities"),
    [
        pytest.param(-995, -930, -1024, 3000, 0, [], id="scatter in a large patient"),
        pytest.param(-960, -995, -1024, 3000, 0, [], id="a blanket over the patient"),
        pytest.param(None, -960, -1024, 3000, 0, [Severity.WARNING], id="a tight field of view"),
        pytest.param(-1000, -975, -1000, 400, 0, [], id="clipped to -1000..400"),
        pytest.param(None, -1000, -1000, 400, 0, [Severity.DEFECT], id="all air clipped at -1000"),
        pytest.param(-985, -960, -1024, 3000, 0, [Severity.WARNING], id="too small an offset to correct"),
        pytest.param(-970, -945, -1024, 3000, -30, [Severity.WARNING], id="an offset"),
        pytest.param(None, -890, -1024, 3000, -110, [Severity.LIMIT], id="an offset without room air"),
        pytest.param(-1024, -1005, -1024, 3000, 0, [Severity.DEFECT], id="air below the stored range"),
        pytest.param(-1000, -975, -1024, 0, 0, [Severity.DEFECT], id="clipped below the density of blood"),
    ],
)
def test_air_values_decide_the_offset_and_the_severity(
    room_air_hu, trachea_hu, lowest_hu, highest_hu, offset_hu, severities
):
    calibration = Calibration(room_air_hu, trachea_hu, lowest_hu, highest_hu, step_hu=1)
    assert (calibration.offset_hu, [issue.severity for issue in calibration.issues()]) == (
        offset_hu,
        severities,
    )
