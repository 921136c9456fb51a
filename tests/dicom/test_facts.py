"""The facts of a study and of its scans, as tables and comparisons use them."""

from dataclasses import replace

import numpy as np
import pytest

from analyzers.dicom.facts import StudyFacts, read_acquisition, read_study_facts
from analyzers.dicom.studies import Study, find_studies
from analyzers.results import Acquisition
from tests.chests import StudyOnDisk, results_in
from tests.dicom.resave import as_enhanced, save
from tests.dicom.scans import series, stack_in


@pytest.mark.parametrize("convert", [list, as_enhanced])
def test_the_dose_is_the_mean_over_the_slices(tmp_path, convert):
    slices = series(Manufacturer="Maker", ManufacturerModelName="M 64", KVP=100, ConvolutionKernel="B31f")
    for number, image in enumerate(slices, 1):
        image.CTDIvol, image.ExposureInmAs = number / 2, 10.0 * number
    save(convert(slices), tmp_path)
    assert read_acquisition(stack_in(tmp_path).source) == Acquisition(
        "Maker", "M 64", "B31f", kvp=100, exposure_mas=55, ctdivol_mgy=2.75
    )


def test_a_study_has_its_date_and_the_patients_age_on_that_day(tmp_path):
    patient = {"PatientBirthDate": "19600401", "PatientSex": "F"}
    save(series(StudyDate="20240331", StudyTime="0905", AccessionNumber="A7", **patient), tmp_path)
    (study,) = find_studies([tmp_path])
    assert read_study_facts(study) == StudyFacts("2024-03-31", "09:05:00", "A7", 63, "F")
    assert read_study_facts(Study.of_nifti("scan.nii")) == StudyFacts()


@pytest.mark.slow
def test_a_smoothed_scan_has_its_blur_and_its_laa950_from_before(phantom, tmp_path):
    noise_hu = np.random.default_rng(0).normal(0, 90, phantom.inspiration.hu.shape)
    hu = (phantom.inspiration.hu + noise_hu * (phantom.lungs > 0)).round().astype(np.int16)
    StudyOnDisk(tmp_path).add(replace(phantom.inspiration, hu=hu), Exposure=30)

    result = results_in(tmp_path)["lung_density"]

    scan, figures = result.acquisitions["inspiration"], result.measurements["whole_lung"]
    assert (scan.kernel, scan.kvp, scan.exposure_mas, scan.ctdivol_mgy) == ("STANDARD", 120, 30, None)
    assert f"filter of {scan.blur_mm:g} mm" in " ".join(result.findings.notes)
    true_pct = 100 * np.mean(hu[phantom.lungs > 0] <= -950)
    assert figures["unsmoothed_laa950_pct"] == pytest.approx(true_pct, abs=1)
    assert figures["laa950_pct"] < true_pct - 3
