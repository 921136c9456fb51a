import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest

from analyzers.phantom.files import write_series, write_study


@pytest.fixture
def thin(phantom):
    """The phantom, cut down to three slices a phase."""
    inspiration, expiration = (replace(v, hu=v.hu[:3]) for v in (phantom.inspiration, phantom.expiration))
    return replace(phantom, inspiration=inspiration, expiration=expiration)


def stderr_of(*command):
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stderr


def test_a_study_reads_back_with_its_pixels_and_geometry(thin, tmp_path):
    write_study(thin, tmp_path)
    for phase in ("inspiration", "expiration"):
        volume = getattr(thin, phase)
        images = [pydicom.dcmread(path) for path in sorted((tmp_path / phase).iterdir())]
        assert np.array_equal([image.pixel_array for image in images], volume.hu)
        assert np.allclose(images[2].ImagePositionPatient, volume.grid.to_lps_mm((2, 0, 0)))
        assert images[2].ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
        assert images[2].PixelSpacing == [2, 2]


def test_each_study_series_and_image_gets_its_own_uid(thin, tmp_path):
    images = [pydicom.dcmread(path) for name in "ab" for path in write_study(thin, tmp_path / name)]
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
    assert [len({image[keyword].value for image in images}) for keyword in keywords] == [2, 4, 12]
    assert all(image.file_meta.MediaStorageSOPInstanceUID == image.SOPInstanceUID for image in images)


@pytest.mark.parametrize(
    ("name", "character_set"), [("山田^太郎", "ISO_IR 192"), ("Müller^Zoë", "ISO_IR 100")]
)
def test_attributes_override_any_element(thin, tmp_path, name, character_set):
    attributes = {"PatientName": name, "SpecificCharacterSet": character_set, "InstanceNumber": 7}
    for path in write_series(thin.inspiration, tmp_path, **attributes):
        image = pydicom.dcmread(path)
        assert {keyword: image[keyword].value for keyword in attributes} == attributes


def test_dicom3tools_find_no_error(thin, tmp_path):
    paths = write_study(thin, tmp_path)
    report = (
        stderr_of("dciodvfy", paths[0]) + stderr_of("dciodvfy", paths[-1]) + stderr_of("dcentvfy", *paths)
    )
    assert "CTImage" in report
    assert "Error" not in report
