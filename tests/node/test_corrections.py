"""A PACS corrects a scan by sending it again: in another study, or with other tags."""

import re
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread
from pydicom.datadict import keyword_dict
from pydicom.uid import DigitalXRayImageStorageForPresentation, ImplicitVRLittleEndian, generate_uid

from analyzers import radiograph
from analyzers.dicom import age, correction_tags
from node.errors import LeaseLostError
from node.ledger import jobs, reports
from sr_templates import header
from tests.node.bench import report_of
from tests.node.tiny import PATIENT, SLICES, changed, make_pair, make_series


def moved(images):
    return changed(images, StudyInstanceUID=generate_uid(), PatientID="RIGHT", PatientName="Right^One")


def items(**attributes):
    item = Dataset()
    item.update(attributes)
    return [item]


def make_radiograph(uid):
    kind = {"SOPClassUID": DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    return make_series(uid, slices=1, ViewPosition="LL", WindowCenter="40", WindowWidth="400", **kind)


def test_a_moved_scans_unsent_result_never_reaches_the_wrong_patient(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    first, *rest = moved(pair)

    bench.receive([first])
    assert bench.due() == []
    bench.analyse(rest)

    assert bench.claim() is None
    assert {dataset.PatientID for dataset in bench.deliver()} == {"RIGHT"}
    assert bench.versions(uid) == [("tiny_pair", None, "cancelled")]
    assert "moved" in bench.report(uid).reason
    assert [dcmread(path).PatientID for path in bench.stored_files()] == ["RIGHT"] * 2 * SLICES


def test_a_moved_scans_delivered_result_is_flagged_until_the_scan_is_moved_back(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.deliver()

    bench.receive(changed(pair, StudyInstanceUID=generate_uid()))  # under the same patient
    assert bench.report(uid).state == "flagged"

    bench.analyse(pair)
    assert bench.versions(uid) == [("tiny_pair", 1, "current")]
    assert (bench.claim(), bench.deliver()) == (None, [])


def test_a_study_that_lost_its_images_is_still_found_by_its_patient(bench, uid):
    bench.analyse(pair := make_pair(uid))
    bench.receive(moved(pair))
    assert [found.uid for found in bench.do(reports.latest, 10, PATIENT["PatientID"])] == [uid]


def test_a_move_cancels_the_old_studys_running_job(bench, uid):
    pair = make_pair(uid)
    bench.receive(pair)
    running = bench.claim()
    bench.receive(moved(pair[:1]))
    with pytest.raises(LeaseLostError):
        bench.do(jobs.renew, running)


def test_moving_another_patients_series_out_frees_the_result_that_did_not_use_it(bench, uid):
    bench.analyse(make_pair(uid))
    stray = make_series(uid, 4, PatientID="RIGHT")
    bench.receive(stray)
    assert bench.report(uid).state == "blocked"

    bench.analyse(moved(stray))

    assert report_of(bench.deliver()).StudyInstanceUID == uid
    assert bench.versions(uid) == [("tiny_pair", 1, "current")]


def test_a_study_that_only_shares_uids_with_another_is_left_alone(bench, uid):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.receive(changed(moved(pair), PixelData=bytes(len(pair[0].PixelData))))

    assert report_of(bench.deliver()).StudyInstanceUID == uid
    assert len(bench.stored_files()) == 4 * SLICES


def test_a_corrected_accession_number_replaces_the_result_even_when_it_is_corrected_back(bench, uid):
    pair = make_pair(uid)
    for accession_number in ("FIRST", "SECOND", "FIRST"):
        bench.analyse(changed(pair, AccessionNumber=accession_number))
        assert {dataset.AccessionNumber for dataset in bench.deliver()} == {accession_number}
        assert bench.report(accession_number).uid == uid

    assert [state for *_, state in bench.versions(uid)] == ["replaced", "replaced", "current"]
    assert len(bench.stored_files()) == 2 * SLICES


@pytest.mark.parametrize("tag", [{"PatientAge": "009Y"}, {"ConvolutionKernel": "B70f"}], ids=str)
def test_a_corrected_ct_tag_cancels_the_unsent_result_and_queues_the_study(bench, uid, tag):
    pair = make_pair(uid)
    bench.analyse(pair)
    bench.receive(changed(pair[:1], **tag))
    assert bench.versions(uid) == [("tiny_pair", None, "cancelled")]
    assert len(bench.claim().senders) == 2 * SLICES


@pytest.mark.parametrize(
    "tag",
    [
        {"ViewPosition": "PA"},
        {"ViewCodeSequence": items(CodeMeaning="postero-anterior")},
        {"PatientOrientation": ["R", "F"]},
        {"PatientAge": "031Y"},
        {"BodyPartExamined": "KNEE"},
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"WindowWidth": "800"},
    ],
    ids=lambda tag: next(iter(tag)),
)
def test_a_corrected_radiograph_takes_the_place_of_the_stored_one(bench, uid, tag):
    image = make_radiograph(uid)
    (corrected,) = changed(image, **tag)
    bench.receive([*image, corrected])
    assert [dcmread(path) for path in bench.stored_files()] == [corrected]


@pytest.mark.parametrize("make", [make_radiograph, make_series])
def test_a_routers_cosmetic_changes_leave_the_stored_image_in_place(bench, uid, make):
    image = make(uid)[:1]
    bench.receive(image)
    stored = bench.stored_files()
    (routed,) = changed(image, StationName="ROUTER", WindowCenter="40.0", PatientSize=None)
    routed.private_block(0x0011, "ROUTER", create=True).add_new(1, "LO", "Seen")
    routed.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    bench.receive([routed])
    assert bench.stored_files() == stored


def test_every_tag_that_radiographs_or_result_objects_read_is_compared():
    paths = [*Path(radiograph.__file__).parent.glob("*.py"), Path(age.__file__)]
    source = "".join(path.read_text() for path in paths)
    read = {*re.findall(r"""["'](\w+)["']""", source), *header._READ} & keyword_dict.keys()
    compared = {
        *correction_tags.STUDY_TAGS,
        *correction_tags.IMAGE_TAGS,
        *correction_tags.ITEM_TAGS,
    }
    patient = {"PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"}
    assert read - compared - patient == {
        "StudyInstanceUID",
        "SOPClassUID",
        "LossyImageCompression",
        "TimezoneOffsetFromUTC",
    }
