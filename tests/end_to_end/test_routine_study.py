"""A study with the extra series and encodings of routine practice gives the same result, in valid objects."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.fileset import FileSet

from sr_templates.render import render
from tests.chests import StudyOnDisk, results_in
from tests.dicom import resave
from tests.reports.reading import write_objects
from tests.validators import validation_errors

pytestmark = pytest.mark.slow


def test_extra_series_enhanced_ct_and_other_orientations_change_nothing(phantom, phantom_result, tmp_path):
    inspiration, study = phantom.inspiration, StudyOnDisk(tmp_path / "written")
    few = replace(inspiration, hu=inspiration.hu[60:70])
    study.add(inspiration, SeriesDescription="Exp", PatientPosition="FFS")
    study.add(phantom.expiration, SeriesDescription="Insp", PatientPosition="FFS")
    extra_series = {
        "scout": study.add(few, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        "dose": study.add(few, SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesDescription="Dose report"),
        "coronal": study.add(few, ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
        "MIP": study.add(inspiration, ImageType=["DERIVED", "SECONDARY", "AXIAL", "MIP"]),
        "thicker": study.add(inspiration, SliceThickness=5),
        "position": study.add(inspiration, PatientPosition="HFP"),
    }
    disc, file_set = tmp_path / "disc", FileSet()
    resave.save(
        resave.as_enhanced(resave.reoriented(resave.load(study.folder / "1"), 3)), disc / "A", suffix=""
    )
    resave.save(
        resave.reoriented(resave.load(study.folder / "2"), 5)[::-1], disc / "B", uid.JPEGLSLossless, ""
    )
    for path in extra_series["scout"]:
        file_set.add(path)
    file_set.write(disc)
    for name, paths in list(extra_series.items())[1:]:
        shutil.copytree(paths[0].parent, disc / name)
    (disc / "autorun.inf").write_text("[autorun]\n")

    result = results_in(disc)["copd_prm"]

    assert result.measurements == phantom_result.measurements
    assert np.array_equal(result.findings.label_maps[0].labels, phantom_result.findings.label_maps[0].labels)
    assert len(result.passed_over) == len(extra_series)
    for word, paths in extra_series.items():
        assert word in result.passed_over[dcmread(paths[0]).SeriesInstanceUID]


@pytest.mark.parametrize(
    ("name", "character_set"), [("Müller^Zoë", "ISO_IR 100"), ("山田^太郎", "ISO_IR 192")]
)
def test_objects_are_valid_and_keep_the_patients_name(phantom, tmp_path, name, character_set):
    study = StudyOnDisk(tmp_path / "scans")
    for volume in (phantom.inspiration, phantom.expiration):
        scans = study.add(volume, SpecificCharacterSet=character_set, PatientName=name, StudyTime="0800")
    paths = write_objects(render(results_in(study.folder)["copd_prm"]), tmp_path)
    assert {str(dcmread(path).PatientName) for path in paths} == {name}
    assert validation_errors([scans[0], *paths]) == []
