import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.fileset import FileSet
from pydicom.tag import Tag

from analyzers.dicom.instances import Patient, read_instance
from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.studies import find_studies, search_paths
from analyzers.product import MANUFACTURER, MODEL_NAME
from tests.dicom.resave import save
from tests.dicom.scans import assert_is_the_clean_scan, series, stack_in, volume_in


def test_an_instance_is_a_small_record_that_shares_its_series_values(tmp_path):
    first, second = map(read_instance, save(series()[:2], tmp_path))
    assert (first.study_uid, first.series_uid, first.modality) == ("1.2.3", "1.2.3.2", "CT")
    assert first.patient == Patient("P1", "", "Doe^Jane", "19600310", "F")
    assert first.patient is second.patient
    assert first.slices[0].technique is second.slices[0].technique
    assert pickle.loads(pickle.dumps(first)) == first


def test_finding_stacks_imports_neither_torch_nor_scipy():
    code = "import sys, analyzers.dicom.stacks; sys.exit(bool({'torch', 'scipy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_studies_are_found_at_any_depth_and_each_file_is_reported(tmp_path):
    paths = save(series(), tmp_path / "a/b/c") + save(series(StudyInstanceUID="1.2.4"), tmp_path / "d")
    seen = []
    studies = find_studies([str(tmp_path)], on_file=seen.append)
    assert [(study.uid, len(study.instances)) for study in studies] == [("1.2.3", 10), ("1.2.4", 10)]
    assert seen == paths


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("keeps", ["the prefix", "the meta header", "only the data set"])
def test_files_with_no_preamble_and_no_extension_are_read(tmp_path, syntax, keeps):
    for path in save(series(), tmp_path, syntax, suffix=""):
        data_set = 144 + pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
        path.write_bytes(
            path.read_bytes()[{"the prefix": 128, "the meta header": 132}.get(keeps, data_set) :]
        )
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize("named", [".", "DICOMDIR"])
def test_a_disc_is_read_by_its_folder_or_its_dicomdir(tmp_path, named):
    disc = FileSet()
    for path in save(series(), tmp_path / "made"):
        disc.add(path)
    disc.write(tmp_path / "disc")
    assert search_paths([tmp_path / "disc" / named]).unreadable == {}
    assert_is_the_clean_scan(volume_in(tmp_path / "disc" / named))


def test_stray_files_and_links_change_nothing(tmp_path):
    paths = save(series(), tmp_path)
    (tmp_path / "notes.dcm").write_text("not an image")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "disc.ico").write_bytes(b"\x00\x00\x01\x00" + b"icon" * 50)
    (tmp_path / "._IM0000.dcm").write_bytes(b"\x00\x05\x16\x07" + bytes(4092))
    (tmp_path / ".IM0001.dcm.part").write_bytes(paths[1].read_bytes()[:900])
    with (tmp_path / "viewer.iso").open("wb") as huge:
        huge.truncate(2**33)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "knot").symlink_to(tmp_path / "knot")
    (tmp_path / "link.dcm").symlink_to(paths[0])
    found = search_paths([tmp_path, paths[2], tmp_path / "absent"])
    [study] = found.studies
    assert (len(study.instances), study.damaged) == (10, ())
    strays = {"notes.dcm", "empty.txt", "disc.ico", "viewer.iso", "pipe", "knot", "absent"}
    assert {path.name for path in found.unreadable} == strays
    assert found.unreadable[tmp_path / "notes.dcm"] == 'File "notes.dcm" is not DICOM.'


@pytest.mark.parametrize("kind", [str, Path])
def test_one_path_needs_no_list(tmp_path, kind):
    save(series(), tmp_path)
    assert [study.uid for study in find_studies(kind(tmp_path))] == ["1.2.3"]


@pytest.mark.parametrize("paths", ["absent", ["absent.nii"], [".", "absent"], ""])
def test_a_missing_path_raises(tmp_path, monkeypatch, paths):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError):
        find_studies(paths)


def test_two_volume_files_are_one_study_and_three_are_refused(tmp_path):
    paths = [tmp_path / name for name in ("in.nii.gz", "ex.nrrd", "other.mha")]
    for path in paths:
        path.touch()
    assert [study.volume_files for study in find_studies(paths[:2])] == [tuple(paths[:2])]
    with pytest.raises(ValueError, match="one or two"):
        find_studies(paths)


def test_an_empty_folder_has_no_studies(tmp_path):
    assert find_studies([tmp_path]) == []


def test_control_characters_are_removed_from_file_names(tmp_path):
    (path := tmp_path / "a\x1b[2J").write_text("text")
    with pytest.raises(UnreadableFileError, match=r'"a \[2J" is not DICOM'):
        read_instance(path)


def test_our_own_results_are_never_input(tmp_path):
    save(series(), tmp_path)
    ours = {"Manufacturer": MANUFACTURER, "ManufacturerModelName": MODEL_NAME, "PatientID": "old"}
    paths = save(series(SeriesInstanceUID="1.2.3.9", **ours), tmp_path)
    [study] = find_studies([tmp_path])
    assert read_instance(paths[0]).is_own_result
    assert (len(study.instances), study.conflict) == (10, None)


def test_broken_irrelevant_elements_raise_no_warning(tmp_path, recwarn):
    slices = series(SpecificCharacterSet="ISO_IR 100", SeriesDescription="Thorax à vide")
    broken = [(0x00091001, "FD", b"ab"), (0x00181150, "IS", b"1.x "), (0x00189321, "SQ", b"garbage!")]
    for path in save(slices, tmp_path):
        image = pydicom.dcmread(path)
        for tag, vr, value in broken:
            image[tag] = RawDataElement(Tag(tag), vr, len(value), value, 0, False, True)
        image.save_as(path)
        path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"ISO IR 100"))
    recwarn.clear()
    assert stack_in(tmp_path).description == "Thorax à vide"
    assert_is_the_clean_scan(volume_in(tmp_path))
    assert not recwarn


def test_a_header_of_a_megabyte_is_read(tmp_path):
    slices = series()
    slices[4].private_block(0x0019, "Acme", create=True).add_new(1, "OB", bytes(2**20))
    save(slices, tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


def study_of(folder, first, second):
    save(series(**first)[:2] + series(**second)[:1], folder)
    [study] = find_studies([folder])
    return study


@pytest.mark.parametrize(
    ("keyword", "value", "field"),
    [
        ("PatientID", "p1", "ID"),
        ("IssuerOfPatientID", "B", "ID issuer"),
        ("PatientName", "Doe^Janet", "name"),
        ("PatientBirthDate", "19600311", "birth date"),
    ],
)
def test_images_of_two_patients_are_a_conflict_that_names_neither(tmp_path, keyword, value, field):
    study = study_of(tmp_path, {"IssuerOfPatientID": "A"}, {keyword: value})
    assert study.conflict == f"The images of this study disagree on the patient's {field}."


@pytest.mark.parametrize(
    "other",
    [
        {"PatientName": "DOE^JANE^^^"},
        {"PatientName": "Doe ^Jane ", "PatientID": " P1 "},
        {"PatientName": "", "PatientBirthDate": "", "PatientSex": ""},
    ],
)
def test_differences_of_case_padding_or_empty_fields_are_no_conflict(tmp_path, other):
    study = study_of(tmp_path, {}, other)
    assert (study.conflict, study.patient) == (None, Patient("P1", "", "Doe^Jane", "19600310", "F"))


@pytest.mark.parametrize(
    ("name", "character_set", "in_utf8"),
    [
        ("Müller^Zoë", "ISO_IR 100", "MÜLLER^ZOË"),
        ("Yamada^Tarou=山田^太郎", ["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        ("Yamada^Tarou=山田^太郎", ["", "ISO 2022 IR 87"], "Yamada^Tarou"),
    ],
)
def test_one_name_in_two_character_sets_is_one_patient(tmp_path, name, character_set, in_utf8):
    first = {"SpecificCharacterSet": character_set, "PatientName": name}
    study = study_of(tmp_path, first, {"SpecificCharacterSet": "ISO_IR 192", "PatientName": in_utf8})
    assert (study.conflict, study.patient.name) == (None, name)


def test_a_folder_copied_twice_is_one_scan(tmp_path):
    save(series(), tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert_is_the_clean_scan(volume_in(tmp_path))
