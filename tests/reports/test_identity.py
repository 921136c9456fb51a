from dataclasses import replace

import pytest
from pydicom import Dataset, config, dcmread
from pydicom.uid import ImplicitVRLittleEndian

from sr_templates.render import render
from tests.reports.reading import datasets, write_objects
from tests.reports.sample_results import block_chest, density_result, write_scan
from tests.validators import dcentvfy, dciodvfy

IDENTITY = {
    "PatientName": "Müller^Zoë",
    "PatientID": "A/7 <b>",
    "IssuerOfPatientID": "North",
    "PatientBirthDate": "19511130",
    "PatientSex": "F",
    "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.1",
    "StudyDate": "20240229",
    "StudyTime": "081500.25",
    "StudyID": "77",
    "AccessionNumber": "ACC-9",
    "ReferringPhysicianName": "Ng^Á",
    "PatientWeight": "70.50",
}


@pytest.fixture
def make_result(tmp_path):
    """Make a result from a scan with these attributes, whose first file `edit` may then change."""

    def make(edit=lambda image: None, **attributes):
        volume, sides, _ = block_chest()
        with config.disable_value_validation():
            volume = write_scan(volume, tmp_path / "ct", **attributes)
            image = dcmread(volume.source.frames[0].path)
            edit(image)
            image.save_as(image.filename)
        return density_result(volume, sides)

    return make


def statements(rendering):
    return [item.TextValue for item in datasets(rendering, "sr")[0].ContentSequence[0].ContentSequence]


def test_every_object_has_the_patient_and_study_of_its_source(make_result):
    issuer = Dataset()
    issuer.LocalNamespaceEntityID = "Röntgen"
    result = make_result(
        SpecificCharacterSet="ISO_IR 100", IssuerOfAccessionNumberSequence=[issuer], **IDENTITY
    )

    for dataset in datasets(render(result)):
        assert {keyword: str(dataset.get(keyword)) for keyword in IDENTITY} == IDENTITY
        assert dataset.IssuerOfAccessionNumberSequence[0].LocalNamespaceEntityID == "Röntgen"


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 192", "山田^太郎"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞=홍^길동"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        ("ISO_IR 144", "Иванов^Пётр"),
        ("ISO_IR 127", "قباني^لنزار"),
    ],
)
def test_a_name_keeps_its_encoding_unless_the_reports_own_text_needs_utf_8(
    make_result, tmp_path, character_set, name
):
    result = make_result(SpecificCharacterSet=character_set, PatientName=name)
    kept, recoded = render(result), render(replace(result, warnings=('Series "Rücken 胸" is prone.',)))

    assert {str(dataset.PatientName) for dataset in datasets(kept) + datasets(recoded)} == {name}
    assert dcentvfy([result.findings.reference.source.frames[0].path, *write_objects(kept, tmp_path)]) == []
    assert {dataset.SpecificCharacterSet for dataset in datasets(recoded)} == {"ISO_IR 192"}
    assert statements(recoded)[1:-1] == ['Series "Rücken 胸" is prone.']


def test_a_latin_name_without_a_character_set_is_reencoded_as_utf_8(make_result):
    rendering = render(make_result(SpecificCharacterSet="", PatientName="Müller^Zoë".encode("latin-1")))

    assert {(one.SpecificCharacterSet, str(one.PatientName)) for one in datasets(rendering)} == {
        ("ISO_IR 192", "Müller^Zoë")
    }


def test_absent_attributes_are_written_empty_or_left_out_and_never_invented(make_result, tmp_path):
    type_2 = IDENTITY.keys() - {"StudyInstanceUID", "IssuerOfPatientID", "PatientWeight"}

    def strip(image):
        for keyword in (*type_2, "FrameOfReferenceUID", "PositionReferenceIndicator"):
            delattr(image, keyword)

    rendering = render(make_result(strip, StudyDescription="", PatientWeight=None))

    for dataset in datasets(rendering):
        assert all(dataset[keyword].is_empty for keyword in type_2)
        assert not {"StudyDescription", "PatientWeight", "IssuerOfPatientID"} & set(dataset.dir())
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []


def test_invalid_identifiers_are_copied_with_a_warning_that_does_not_quote_them(make_result, caplog):
    invalid = {
        "PatientID": "12\\34",
        "PatientBirthDate": "1951-11-30",
        "PatientSex": "W",
        "AccessionNumber": "9" * 20,
    }
    result = make_result(**invalid)
    caplog.clear()
    rendering = render(result)

    assert not caplog.records
    with config.disable_value_validation():
        assert all(
            datasets(rendering, "seg")[0].get_item(key).value.decode().strip() == invalid[key]
            for key in invalid
        )
    warnings = statements(rendering)[1:-1]
    assert [warning.split(" is not valid")[0] for warning in warnings] == [
        "Patient ID", "Patient's Birth Date", "Patient's Sex", "Accession Number",
    ]  # fmt: skip


def test_other_invalid_values_are_emptied_or_left_out(make_result, tmp_path):
    rendering = render(
        make_result(StudyTime="08:15:00", StudyID="x" * 17, PatientAge="64", StudyDescription="y" * 65)
    )

    for dataset in datasets(rendering):
        assert (dataset.StudyTime, dataset.StudyID) == ("", "")
        assert not {"PatientAge", "StudyDescription"} & set(dataset.dir())
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []


def test_identity_is_read_from_a_file_with_no_preamble_and_a_broken_private_element(make_result):
    def make_bare(image):
        image.add_new(0x00E10010, "LO", "ELSCINT1")
        image.add_new(0x00E11021, "OB", b"\xff\x00not a number")
        image.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian

    result = make_result(make_bare, **IDENTITY)
    path = result.findings.reference.source.frames[0].path
    path.write_bytes(path.read_bytes()[144 + dcmread(path).file_meta.FileMetaInformationGroupLength :])

    assert {str(dataset.PatientName) for dataset in datasets(render(result))} == {"Müller^Zoë"}


def test_images_made_from_a_lossy_scan_are_marked_as_lossy(make_result, tmp_path):
    rendering = render(make_result(LossyImageCompression="01"))

    assert {one.LossyImageCompression for one in datasets(rendering) if one.Modality != "SR"} == {"01"}
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []


@pytest.mark.real_scans
@pytest.mark.parametrize(
    "scan", ["popi", "lidc-0002", "lidc-1011-contrast", "lung1-001", "kernels", "abdomen"]
)
def test_the_headers_of_real_scanners_give_valid_objects(make_result, shared, tmp_path, scan):
    path = min((shared / "data" / "ct" / scan).rglob("*.dcm"))
    result = make_result()
    source = result.findings.reference.source
    source = replace(source, frames=tuple(replace(frame, path=path) for frame in source.frames))
    volume = replace(result.findings.reference, source=source)
    rendering = render(replace(result, findings=replace(result.findings, reference=volume)))

    assert {one.StudyInstanceUID for one in datasets(rendering)} == {dcmread(path).StudyInstanceUID}
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []
