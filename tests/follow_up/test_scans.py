"""Follow-up from images to objects, on the phantom and on a real scan."""

from dataclasses import replace
from io import BytesIO

import pytest
from pydicom import dcmread

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.follow_up import compare
from analyzers.signature import is_same_chest
from sr_templates.header import read_header
from sr_templates.render import render
from sr_templates.types import Policy
from tests.chests import sides_of
from tests.follow_up import rescans
from tests.validators import dciodvfy, dsrdump

pytestmark = pytest.mark.slow


class Patient:
    def __init__(self, scan, folders):
        self.scan, self.lungs, self.folders = scan, sides_of(scan) > 0, folders
        self.first = rescans.visit_of(scan, folders.mktemp("first"), "20200101")

    def returns_with(self, scan, **attributes):
        self.folder = self.folders.mktemp("later")
        return compare([rescans.visit_of(scan, self.folder, "20220101", **attributes)], [self.first])


@pytest.fixture(scope="module")
def patient(phantom, tmp_path_factory):
    return Patient(phantom.inspiration, tmp_path_factory)


@pytest.fixture(scope="module")
def progression(patient):
    result = patient.returns_with(rescans.with_emphysema(patient.scan, patient.lungs, 6))
    return result, read_header(BytesIO(read_header(patient.folder / "0001.dcm").as_bytes()))


def test_new_noise_and_a_deeper_breath_are_no_change(patient):
    result = patient.returns_with(
        rescans.with_noise(rescans.with_breath(patient.scan, patient.lungs, 1.15), 10)
    )

    assert result.changed is False
    assert "shows no change" in result.content.summary


def test_planted_emphysema_is_a_change_of_its_size(progression):
    result, _ = progression

    assert result.changed
    assert result.measurements["whole_lung"]["change_laa950_pct"] == pytest.approx(6, abs=1.5)


def test_another_kernel_is_declined(patient):
    result = patient.returns_with(rescans.sharpened(patient.scan), ConvolutionKernel="BONE")

    assert "kernel differs (STANDARD then, BONE now)" in result.reason


def test_another_chest_under_the_same_id_is_declined(patient):
    grid = replace(patient.scan.grid, spacing_zyx_mm=(2.5, 2.25, 1.8))

    assert "another person" in patient.returns_with(replace(patient.scan, grid=grid)).reason


def test_the_signature_holds_through_a_full_expiration(patient, phantom):
    assert is_same_chest(patient.first.signature, rescans.signature_of(phantom.expiration))


def test_the_objects_are_valid_and_refer_to_the_earlier_study(patient, progression, tmp_path):
    result, header = progression
    for each in render(result, Policy(), header).objects:
        with (tmp_path / each.name).open("wb") as file:
            each.write(file)

    sr = dcmread(tmp_path / "sr")
    (earlier,) = sr.PertinentOtherEvidenceSequence
    whole = sr.ContentSequence[-1].ContentSequence[0].ContentSequence
    items = {item.ConceptNameCodeSequence[0].CodeValue: item for item in whole}
    assert (sr.StudyInstanceUID, earlier.StudyInstanceUID) == (result.compared[-1].study_uid, result.prior)
    assert earlier.ReferencedSeriesSequence[0].SeriesInstanceUID == patient.first.series_uid
    assert items["CHANGE"].ConceptCodeSequence[0].CodeMeaning == "Present"
    assert float(items["D-LAA-950"].MeasuredValueSequence[0].NumericValue) == pytest.approx(6, abs=1.5)
    assert len(items) == len(whole)
    assert dciodvfy(tmp_path / "page-1") + dciodvfy(tmp_path / "sr") + dsrdump(tmp_path / "sr") == []


def real_scan(shared, name):
    (study,) = find_studies(shared / "data" / "ct" / name)
    return read_volume(find_stacks(study)[0][0])


@pytest.mark.real_scans
def test_a_real_scan_is_told_from_its_rescans_and_from_another_person(shared, tmp_path_factory):
    patient = Patient(real_scan(shared, "lidc-0002"), tmp_path_factory)
    deeper = rescans.with_noise(rescans.with_breath(patient.scan, patient.lungs, 1.15), 10)

    worse = patient.returns_with(rescans.with_emphysema(patient.scan, patient.lungs, 6))

    assert worse.changed
    assert worse.measurements["whole_lung"]["change_adjusted_laa950_pct"] == pytest.approx(6, abs=1.5)
    assert patient.returns_with(deeper).changed is False
    sharp = patient.returns_with(rescans.sharpened(patient.scan), ConvolutionKernel="BONE")
    assert "kernel differs" in sharp.reason
    assert "another person" in patient.returns_with(real_scan(shared, "lung1-001/ct")).reason
