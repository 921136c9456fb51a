"""Tiny CT series with known densities, and helpers that read them back."""

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Grid
from tests.dicom.resave import decimals

GRID = Grid((10, 33, 37), (2.0, 0.7, 0.9), (-15.0, -12.0, 100.0))

_HEADER = {
    "SOPClassUID": uid.CTImageStorage,
    "StudyInstanceUID": "1.2.3",
    "SeriesInstanceUID": "1.2.3.2",
    "FrameOfReferenceUID": "1.2.3.99",
    "StudyDate": "20240310",
    "StudyTime": "120000",
    "StudyID": "1",
    "AccessionNumber": "",
    "ReferringPhysicianName": "",
    "Modality": "CT",
    "Manufacturer": "Acme",
    "PatientID": "P1",
    "PatientName": "Doe^Jane",
    "PatientBirthDate": "19600310",
    "PatientSex": "F",
    "PatientPosition": "HFS",
    "SeriesNumber": 2,
    "SeriesDescription": "Thorax",
    "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    "ConvolutionKernel": "B30f",
    "SliceThickness": 2,
    "KVP": 120,
    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    "PixelSpacing": [0.7, 0.9],
    "RescaleSlope": 1,
    "RescaleIntercept": -1024,
}


def densities(slices=10, seed=0):
    """Return HU in which no two slices, rows or columns are alike."""
    z, y, x = np.indices((slices, *GRID.shape_zyx[1:]))
    noise = np.random.default_rng(seed).integers(0, 16, z.shape)
    return (-1020 + 3 * z + 11 * y + 23 * x + noise).astype(np.int16)


def series(hu=None, z_mm=None, **attributes):
    """Return the slices of a scan on `GRID`, from the feet up."""
    hu = densities(10 if z_mm is None else len(z_mm)) if hu is None else hu
    z_mm = 100 + 2 * np.arange(len(hu)) if z_mm is None else z_mm
    slices = [Dataset() for _ in hu]
    for number, (image, plane, z) in enumerate(zip(slices, hu, z_mm, strict=True), 1):
        image.update(_HEADER)
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.SOPInstanceUID, image.InstanceNumber = uid.generate_uid(), number
        image.ImagePositionPatient = decimals((-15, -12, z))
        image.set_pixel_data((plane + 1024).astype("<i2"), "MONOCHROME2", 16, generate_instance_uid=False)
        image.update(attributes)
    return slices


def stacks_in(folder):
    [study] = find_studies([folder])
    return find_stacks(study)[0]


def stack_in(folder):
    [stack] = stacks_in(folder)
    return stack


def volume_in(folder):
    return read_volume(stack_in(folder))


def why_passed_over(folder):
    [study] = find_studies([folder])
    stacks, passed_over = find_stacks(study)
    assert stacks == []
    return passed_over["1.2.3.2"]


def assert_is_the_clean_scan(volume):
    assert volume.grid == GRID
    assert volume.hu.dtype == np.int16
    assert volume.hu.flags.c_contiguous
    np.testing.assert_array_equal(volume.hu, densities())


def assert_has_the_phantoms_figures(results, phantom):
    """Check the figures of the phantom's inspiration against its true lungs, and return their result."""
    result = results["lung_density"]
    assert result.status == "done", result.reason
    for side, region in enumerate(("right_lung", "left_lung"), 1):
        hu, figures = phantom.inspiration.hu[phantom.lungs == side], result.measurements[region]
        true_l = hu.size * phantom.inspiration.grid.voxel_ml / 1000
        assert figures["inspiratory_volume_l"] == pytest.approx(true_l, rel=0.03)
        assert figures["laa950_pct"] == pytest.approx(100 * np.mean(hu <= -950), abs=0.5)
    return result


def why_declined(results):
    assert {result.status for result in results.values()} == {"declined"}
    return results["lung_density"].reason
