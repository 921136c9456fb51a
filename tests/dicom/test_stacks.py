"""Which series become stacks, and how a stack is described."""

from copy import deepcopy

import numpy as np
import pytest
from pydicom import Dataset, uid

from analyzers.dicom.instances import read_instance
from analyzers.dicom.stacks import is_axial_ct, read_volume
from tests.dicom.resave import as_enhanced, rescaled, save
from tests.dicom.scans import (
    assert_is_the_clean_scan,
    densities,
    series,
    stack_in,
    stacks_in,
    volume_in,
    why_passed_over,
)

pytestmark = pytest.mark.filterwarnings("error")
DERIVED = ["DERIVED", "SECONDARY"]
CORONAL = [1, 0, 0, 0, 0, -1]


def test_a_stack_describes_its_series(tmp_path):
    paths = save(series(ConvolutionKernel=["Br40d", "3"]), tmp_path)
    stack = stack_in(tmp_path)
    assert is_axial_ct(read_instance(paths[0]))
    assert (stack.source.uid, stack.source.label) == ("1.2.3.2", 'series 2 "Thorax"')
    assert (stack.source.acquisition, stack.kernel) == ("2 mm, Br40d 3", "Br40d\\3")
    assert stack.series_number == 2
    assert (stack.frame_of_reference_uid, stack.defect) == ("1.2.3.99", None)


def test_a_series_without_its_optional_attributes_is_read(tmp_path):
    absent = ("SeriesNumber", "SeriesDescription", "SliceThickness", "ConvolutionKernel", "ImageType", "KVP")
    save(series(InstanceNumber=None, **dict.fromkeys(absent)), tmp_path)
    stack = stack_in(tmp_path)
    assert (stack.source.label, stack.thickness_mm, stack.kernel) == ("an unnumbered series", None, "")
    assert_is_the_clean_scan(read_volume(stack))


@pytest.mark.parametrize(
    ("age", "born", "years"),
    [
        ("045Y", "19600310", 45),
        ("018M", "", 1.5),
        ("", "20060310", 18),
        ("000Y", "19600310", 64),
        ("045Y", "20150310", 9),
        ("009Y", "19600310", 9),
        ("999Y", "19600310", 64),
        ("000Y", "", None),
        ("", "", None),
    ],
)
def test_age_is_the_lower_of_the_stated_age_and_the_age_from_the_dates(tmp_path, age, born, years):
    save(series(PatientAge=age, PatientBirthDate=born), tmp_path)
    assert stack_in(tmp_path).age_years == years


def test_a_patient_is_under_18_on_the_day_before_that_birthday(tmp_path):
    save(series(PatientBirthDate="20060311"), tmp_path)
    assert 17.99 < stack_in(tmp_path).age_years < 18


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a scout"),
        ({"ImageType": [*DERIVED, "SCREEN SAVE"]}, "dose report"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "screen capture"),
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "not a CT scan (modality MR)"),
        ({"ImageOrientationPatient": CORONAL}, "coronal"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "sagittal"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.7071, 0.7071]}, "oblique"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "no valid orientation"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"PixelSpacing": [0, 0]}, "pixel size"),
        ({"ImagePositionPatient": [0, 0, 5]}, "only 1 slice position;"),
        ({"SamplesPerPixel": 3}, "colour"),
        ({"ImageType": [*DERIVED, "AXIAL", "CT_SOM5 MIP"]}, "(MIP)"),
        ({"ImageType": [*DERIVED, "REFORMATTED", "MIN_IP"]}, "(MinIP)"),
        ({"ImageType": [*DERIVED, "AXIAL"], "SeriesDescription": "Lung_MIP10"}, "(MIP)"),
        ({"ImageType": [*DERIVED, "REFORMATTED", "AVERAGE"], "SliceThickness": 10}, "averaged slab"),
        ({"ImageType": [*DERIVED, "AXIAL", "MAT_REMOVED"]}, "spectral map"),
        ({"SeriesDescription": "MonoE 40keV"}, "40 keV"),
    ],
)
def test_other_kinds_of_series_are_passed_over_with_a_reason(tmp_path, attributes, reason):
    [path, *_] = save(series(**attributes), tmp_path)
    assert reason in why_passed_over(tmp_path)
    assert is_axial_ct(read_instance(path)) == reason.startswith("only")


@pytest.mark.parametrize(("energy_kev", "stacks"), [(70.0, 1), (140.0, 0)])
def test_only_monoenergetic_images_near_70_kev_are_accepted(tmp_path, energy_kev, stacks):
    (item := Dataset()).MonoenergeticEnergyEquivalent = energy_kev
    save(series(MultienergyCTCharacteristicsSequence=[item]), tmp_path)
    assert len(stacks_in(tmp_path)) == stacks


def test_a_series_of_very_few_images_is_passed_over(tmp_path):
    save(series()[:3], tmp_path)
    assert why_passed_over(tmp_path) == "It has only 3 slice positions; a volume needs at least 8."


@pytest.mark.parametrize(
    ("attributes", "is_original"),
    [
        ({"ImageType": ["ORIGINAL", "SECONDARY", "AXIAL"]}, True),
        ({"SeriesDescription": "Chest low dose + MIP"}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MPR"]}, False),
        ({"ImageType": [*DERIVED, "REFORMATTED", "AVERAGE"]}, False),
    ],
)
def test_thin_axial_series_are_stacks(tmp_path, attributes, is_original):
    save(series(**attributes), tmp_path)
    assert stack_in(tmp_path).is_original == is_original


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"ImageOrientationPatient": CORONAL},
        {"Rows": 37, "Columns": 33},
        {"PixelSpacing": [2, 2]},
        {"AcquisitionNumber": 7},
    ],
)
def test_one_image_that_does_not_belong_in_a_series_is_left_out(tmp_path, attributes):
    save(series() + series(densities(seed=1), **attributes)[3:4], tmp_path)
    assert stack_in(tmp_path).source.label == 'series 2 "Thorax"'
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize("has_new_uids", [False, True])
@pytest.mark.parametrize("count", [1, 10])
def test_images_repeated_with_the_same_densities_count_once(tmp_path, has_new_uids, count):
    slices = series()
    copies = rescaled(slices[:count])
    for copy in copies if has_new_uids else ():
        copy.SOPInstanceUID, copy.InstanceNumber = uid.generate_uid(), copy.InstanceNumber + 10
    save(slices, tmp_path)
    save(copies, tmp_path, uid.RLELossless)
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_a_series_sent_as_both_classic_and_enhanced_counts_once(tmp_path):
    slices = series(AcquisitionNumber=1)
    save(slices + as_enhanced(slices), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize("change", [{"RescaleIntercept": -1000}, {"ImagePositionPatient": [-15, -12, 120]}])
def test_two_different_images_with_one_uid_are_a_defect(tmp_path, change):
    slices = series()
    (other := deepcopy(slices[4])).update(change)
    save([*slices, other], tmp_path)
    assert '"IM0010.dcm" has the same instance UID' in stack_in(tmp_path).defect


@pytest.mark.parametrize("count", [1, 10])
def test_different_images_at_one_position_with_the_same_tags_are_a_defect(tmp_path, count):
    save(series() + series(densities(seed=1))[:count], tmp_path)
    assert "same position" in stack_in(tmp_path).defect


@pytest.mark.parametrize("shift_mm", [0, 1, 0.7])
@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionNumber", [1] * 10 + [2] * 10),
        ("AcquisitionNumber", [n // 2 for n in range(20)]),
        ("AcquisitionTime", [f"1200{n:02}" for n in range(20)]),
        ("InstanceNumber", range(20)),
        ("ConvolutionKernel", ["B30f"] * 10 + ["B70f"] * 10),
        ("SliceThickness", [2] * 10 + [3] * 10),
    ],
)
def test_overlapping_acquisitions_in_one_series_are_split(tmp_path, shift_mm, keyword, values):
    slices = series() + series(densities(seed=1), 100 + shift_mm + 2 * np.arange(10))
    for image, value in zip(slices, values, strict=True):
        setattr(image, keyword, value)
    save(slices, tmp_path)
    stacks = stacks_in(tmp_path)
    assert [stack.source.label for stack in stacks] == [f'series 2 "Thorax", part {n}' for n in (1, 2)]
    found = {read_volume(stack).hu.tobytes() for stack in stacks}
    assert found == {densities(seed=seed).tobytes() for seed in (0, 1)}


@pytest.mark.parametrize(
    ("thickness_mm", "keyword", "value"),
    [
        (4, "AcquisitionNumber", lambda n: n // 4),
        (2, "AcquisitionNumber", lambda n: n % 2),
        (4, "InstanceNumber", lambda n: (n + 10) % 20),
        (4, "FrameOfReferenceUID", lambda n: f"1.2.{n * 7 % 20}"),
    ],
)
def test_numbers_that_vary_within_one_pass_do_not_split_it(tmp_path, thickness_mm, keyword, value):
    slices = series(densities(20), SliceThickness=thickness_mm)
    for n, image in enumerate(slices):
        setattr(image, keyword, value(n))
    save(slices, tmp_path)
    np.testing.assert_array_equal(volume_in(tmp_path).hu, densities(20))


@pytest.mark.parametrize(
    ("syntax", "compression", "is_lossy"),
    [
        (uid.JPEGLSNearLossless, {"jls_error": 2}, True),
        (uid.JPEGLSNearLossless, {"jls_error": 0}, False),
        (uid.JPEG2000, {"j2k_cr": [5]}, True),
    ],
)
def test_lossy_compression_is_found_even_if_the_header_says_lossless(tmp_path, syntax, compression, is_lossy):
    slices = series(LossyImageCompression="00")
    save(slices[:9], tmp_path)
    save(slices[9:], tmp_path, syntax, **compression)
    assert stack_in(tmp_path).is_lossy == is_lossy
    assert np.array_equal(volume_in(tmp_path).hu, densities()) != is_lossy


def test_reversible_jpeg_2000_under_the_lossy_syntax_is_not_lossy(tmp_path):
    for path in save(series(), tmp_path, uid.JPEG2000Lossless):
        path.write_bytes(path.read_bytes().replace(uid.JPEG2000Lossless.encode(), uid.JPEG2000.encode()))
    assert not stack_in(tmp_path).is_lossy


def test_images_that_were_once_lossy_stay_lossy(tmp_path):
    save(series(LossyImageCompression="01"), tmp_path)
    assert stack_in(tmp_path).is_lossy
