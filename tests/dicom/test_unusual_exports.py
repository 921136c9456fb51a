"""Unusual DICOM exports of the phantom give its true figures, or are declined with the cause."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from analyzers.dicom.part10 import parse_file
from analyzers.dicom.stacks import read_volume
from analyzers.dicom.studies import find_studies
from analyzers.phantom.files import write_series
from analyzers.radiograph.tags import read_radiograph_tags
from sr_templates.header import read_header
from tests.chests import results_in
from tests.dicom.resave import decimals, load, save
from tests.dicom.scans import (
    assert_has_the_phantoms_figures,
    assert_is_the_clean_scan,
    densities,
    series,
    stack_in,
    stacks_in,
    volume_in,
    why_declined,
    why_passed_over,
)
from tests.radiograph.films import film, write

CORONAL = [1, 0, 0, 0, 0, -1]
DUMMY_DATES = {"PatientBirthDate": "20000101", "StudyDate": "20000101"}


@pytest.fixture
def slices(phantom_folder):
    return load(phantom_folder / "inspiration")


def set_text(image, keyword, text):
    """Store a decimal string that pydicom would refuse."""
    value = (text + " " * (len(text) % 2)).encode()
    image[keyword] = RawDataElement(Tag(keyword), "DS", len(value), value, 0, False, True)


def save_with_texts(images, folder, texts_of):
    for path in save(images, folder):
        image = dcmread(path)
        for keyword, text in texts_of(image).items():
            set_text(image, keyword, text)
        image.save_as(path)
    return path


def with_commas(image):
    numbers = (element for element in image if element.VR == "DS")
    return {
        e.keyword: "\\".join(f"{value:.6f}" for value in np.ravel(e.value)).replace(".", ",") for e in numbers
    }


def zoom(images, factor):
    """Reconstruct these slices again with larger pixels, about the same centre."""
    for image in images:
        sizes = np.array([image.Rows, image.Columns])
        shifts = (sizes - 1) * (1 - factor) / 2
        rows, columns = (
            np.rint(np.arange(n) * factor + by).clip(0, n - 1) for n, by in zip(sizes, shifts, strict=True)
        )
        image.PixelData = image.pixel_array[np.ix_(rows.astype(int), columns.astype(int))].tobytes()
        shift_mm = [*(shifts * image.PixelSpacing)[::-1], 0]
        image.ImagePositionPatient = decimals(np.add(image.ImagePositionPatient, shift_mm))
        image.PixelSpacing = decimals(factor * np.array(image.PixelSpacing))


def with_unique_uids(images, keyword="SeriesInstanceUID"):
    for image in images:
        setattr(image, keyword, uid.generate_uid())
    return images


def test_an_adult_with_dummy_dates_is_measured(phantom, slices, tmp_path):
    for image in slices:
        image.update(DUMMY_DATES | {"PatientAge": "058Y"})
    save(slices, tmp_path)
    result = assert_has_the_phantoms_figures(results_in(tmp_path), phantom)
    assert not any("age" in warning.split() for warning in result.warnings)


def test_a_newborn_with_an_adults_stated_age_gets_no_figures(phantom, tmp_path):
    grid = replace(phantom.inspiration.grid, spacing_zyx_mm=(0.75, 0.6, 0.6))  # lungs of 0.15 L
    write_series(replace(phantom.inspiration, grid=grid), tmp_path, PatientAge="058Y", **DUMMY_DATES)
    assert not any(result.measurements for result in results_in(tmp_path).values())


@pytest.mark.parametrize(("stated", "years"), [("058Y", 58), ("009Y", 9), ("000D", 0), ("", None)])
def test_with_dummy_dates_a_ct_uses_the_stated_age(tmp_path, stated, years):
    save(series(PatientAge=stated, **DUMMY_DATES), tmp_path)
    assert stack_in(tmp_path).age_years == years


@pytest.mark.parametrize(
    ("stated", "pixel_mm", "years"), [("058Y", 3.5, 58), ("058Y", 1.8, 0), ("058Y", None, 0), ("", 3.5, 0)]
)
def test_with_dummy_dates_a_radiograph_needs_an_adults_age_and_size(tmp_path, stated, pixel_mm, years):
    tags = {"PatientAge": stated, "ImagerPixelSpacing": pixel_mm and [pixel_mm] * 2}
    [path] = write(tmp_path, film(np.zeros((100, 100)), **DUMMY_DATES | tags))
    assert read_radiograph_tags(parse_file(path).header).age_years == years


def test_decimal_commas_in_every_number_give_the_true_figures(phantom, slices, tmp_path):
    save_with_texts(slices, tmp_path, with_commas)
    assert_has_the_phantoms_figures(results_in(tmp_path), phantom)
    assert (stack_in(tmp_path).thickness_mm, volume_in(tmp_path).grid.spacing_zyx_mm) == (2.5, (2.5, 2, 2))


def test_no_decimal_comma_reaches_the_header_that_results_copy(tmp_path):
    header = read_header(save_with_texts(series(PatientSize=1.75)[:1], tmp_path, with_commas))
    assert (header.text("PatientID"), header.warnings) == ("P1", ())
    assert b"1,75" not in header.as_bytes()


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        ("PixelSpacing", "0,7,0,9"),
        ("PixelSpacing", "0.7"),
        ("ImagePositionPatient", "-15\\-12\\1,100.5"),
        ("ImageOrientationPatient", "axial"),
    ],
)
def test_the_reason_quotes_an_unreadable_geometry_value(tmp_path, keyword, text):
    save_with_texts(series(), tmp_path, lambda image: {keyword: text})
    assert f'"{text}"' in why_passed_over(tmp_path)


def test_the_reason_quotes_an_unreadable_rescale(tmp_path):
    save_with_texts(series(), tmp_path, lambda image: {"RescaleIntercept": "-1.024,0"})
    assert 'unreadable Rescale Intercept, "-1.024,0"' in stack_in(tmp_path).defect


@pytest.mark.parametrize("files_in_each", [1, 3])
def test_a_scan_split_over_many_series_is_declined_in_one_message(slices, tmp_path, files_in_each):
    for number, image in enumerate(slices):
        image.SeriesInstanceUID = f"1.2.3.{number // files_in_each + 1}"
    save(slices, tmp_path)
    results = results_in(tmp_path)
    count = -(-len(slices) // files_in_each)
    assert why_declined(results).count(f"{len(slices)} images have {count} different series UIDs") == 1
    assert all(len(result.passed_over) == 1 for result in results.values())


def test_a_scan_with_a_study_uid_for_each_file_is_declined_once(slices, tmp_path):
    save(with_unique_uids(with_unique_uids(slices), "StudyInstanceUID"), tmp_path)
    assert f"Each of {len(slices)} CT images has its own study UID" in why_declined(results_in(tmp_path))


def test_single_slices_of_many_patients_stay_separate_studies(tmp_path):
    save(with_unique_uids(with_unique_uids(series(densities(12)), "PatientID"), "StudyInstanceUID"), tmp_path)
    assert len(find_studies([tmp_path])) == 12


@pytest.mark.parametrize(("count", "step_mm"), [(3, 60), (10, 5), (25, 10)])
def test_spaced_slices_in_separate_series_do_not_affect_a_volume(tmp_path, count, step_mm):
    spaced = series(densities(count, seed=1), 100 + step_mm * np.arange(count))
    save(series() + with_unique_uids(spaced), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize("changed", [slice(70, None), slice(68, 71)], ids=["upper half", "three slices"])
def test_a_field_of_view_that_changes_within_the_lungs_is_declined(slices, tmp_path, changed):
    zoom(slices[changed], 1.1)
    save(slices, tmp_path)
    reason = why_declined(results_in(tmp_path, force=True))
    assert "field of view (pixels of 2.000 and 2.200 mm) changes within the lungs" in reason
    assert "cut" not in reason


def test_a_kernel_that_changes_within_the_lungs_is_declined(slices, tmp_path):
    for image in slices[70:]:
        image.ConvolutionKernel = "LUNG"
    save(slices, tmp_path)
    assert "kernel changes within the lungs" in why_declined(results_in(tmp_path))


def test_a_field_of_view_that_changes_below_the_lungs_is_accepted(phantom, slices, tmp_path):
    base = np.flatnonzero(phantom.lungs.any((1, 2)))[0]
    zoom(slices[: base - 2], 1.1)
    save(slices, tmp_path)
    assert_has_the_phantoms_figures(results_in(tmp_path), phantom)
    chest = max(stacks_in(tmp_path), key=lambda stack: len(stack.images))
    assert f"has {len(slices) - base + 2} of its {len(slices)} slices" in chest.notes[0]


def test_a_stray_coronal_image_is_left_out_with_a_note(phantom, slices, tmp_path):
    [stray] = with_unique_uids(deepcopy(slices[:1]), "SOPInstanceUID")
    stray.ImageOrientationPatient = CORONAL
    save([stray, *slices], tmp_path)
    result = assert_has_the_phantoms_figures(results_in(tmp_path), phantom)
    note = '1 image of series 2 "Chest inspiration" was left out: a coronal reformat, not axial.'
    assert note in result.findings.notes


@pytest.mark.parametrize(
    ("z_mm", "attributes", "cause"),
    [
        ([104, 106], {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a scout."),
        ([104, 106], {"PixelSpacing": [2, 2]}, "a different field of view"),
        ([104, 106], {"AcquisitionNumber": 7}, "a different acquisition."),
        ([104, 106], {"ImagePositionPatient": None}, "no position in the patient."),
        ([400, 402], {}, "a position far from the other slices"),
    ],
)
def test_images_left_out_for_one_cause_get_one_note(tmp_path, z_mm, attributes, cause):
    save(series() + series(densities(2, seed=1), z_mm, **attributes), tmp_path)
    [note] = stack_in(tmp_path).notes
    assert note.startswith(f'2 images of series 2 "Thorax" were left out: {cause}')


def test_a_clean_series_and_its_copies_get_no_note(tmp_path):
    images = series()
    save(images + images[:2] + with_unique_uids(deepcopy(images[2:4]), "SOPInstanceUID"), tmp_path)
    assert stack_in(tmp_path).notes == ()


def test_one_uid_in_two_series_is_reported_and_each_keeps_its_own_image(tmp_path):
    first, second = series(), series(densities(seed=1), SeriesInstanceUID="1.2.3.3", SeriesNumber=3)
    second[5].SOPInstanceUID = first[2].SOPInstanceUID
    save(first + second, tmp_path)
    for seed, stack in enumerate(stacks_in(tmp_path)):
        [note] = stack.notes
        assert note.startswith(f"1 image of {stack.source.label} has the same instance UID as an image of")
        np.testing.assert_array_equal(read_volume(stack).hu, densities(seed=seed))
