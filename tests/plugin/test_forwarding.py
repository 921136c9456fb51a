"""What the plugin sends, and when. A storage SCP replaces the node and records every attempt."""

import threading
from itertools import product

import pytest
from pydicom import uid
from pydicom.uid import generate_uid

from analyzers.cf_ild import CfIld
from analyzers.copd_prm import CopdPrm
from analyzers.dicom.instances import read_instance
from analyzers.lung_density import LungDensity
from analyzers.product import MANUFACTURER, MODEL_NAME
from tests.node import tiny
from tests.peers import Receiver, wait_for
from tests.plugin.harness import PluginOrthanc, ct, uids

CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameSingleBitSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    uid.MRImageStorage,
    uid.EncapsulatedPDFStorage,
)
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
MODALITIES = ("CT", "CR", "DX", "dx", "DR", "RG", "OT", "SC", "", "MR")
SEG = {"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG"}
OWN = {"Manufacturer": MANUFACTURER, "ManufacturerModelName": MODEL_NAME}


def one_of_each(study_uid, classes):
    kinds = product(classes, MODALITIES)
    return [ct(study_uid, slices=1, SOPClassUID=sop_class, Modality=name)[0] for sop_class, name in kinds]


def is_accepted(image, folder):
    path = folder / "image.dcm"
    path.write_bytes(tiny.as_bytes(image))
    return any(analyzer.accepts(read_instance(path)) for analyzer in (CfIld(), CopdPrm(), LungDensity()))


@pytest.fixture
def node():
    with Receiver() as receiver:
        yield receiver


@pytest.mark.filterwarnings("ignore:Invalid value for VR CS")
def test_the_plugin_sends_exactly_the_images_that_the_analyzers_accept(tmp_path, node):
    films, scan_uid = one_of_each(generate_uid(), CLASSES), generate_uid()
    scans = one_of_each(scan_uid, CT_CLASSES) + ct(scan_uid, **SEG)
    results = ct(scan_uid, **SEG, **OWN) + ct(films[0].StudyInstanceUID, **OWN)
    renderings, lone_seg = [tiny.dose_screen(scan_uid)], ct(generate_uid(), **SEG)
    with PluginOrthanc(tmp_path, node.port) as orthanc:
        for study in (films, scans, results, renderings, lone_seg):
            orthanc.add(study)
        orthanc.wait_until_sent()
    accepted = [image for image in films + scans if is_accepted(image, tmp_path)]
    assert len(accepted) == 3 * 10 + 4 * 8 + 3 * 2 + 2
    assert set(uids(node.received)) == set(uids(accepted))


@pytest.mark.slow
def test_one_series_that_matches_every_keyword_sends_its_whole_study(tmp_path, node):
    match = {"StudyDescription": ["*thorax*", "ct [chest]?"], "BodyPartExamined": ["CHEST", ""]}
    study_uid, titled = generate_uid(), {"StudyDescription": "CT Thorax, Abdomen"}
    wanted = [
        *ct(study_uid, BodyPartExamined="ABDOMEN", **titled),
        *ct(study_uid, 3, BodyPartExamined="CHEST", **titled),
        *ct(generate_uid(), StudyDescription="CT [Chest]2", BodyPartExamined=""),
    ]
    others = [
        *ct(generate_uid(), BodyPartExamined="ABDOMEN", **titled),
        *ct(generate_uid(), BodyPartExamined="CHEST", StudyDescription="CT c2"),
    ]
    with PluginOrthanc(tmp_path, node.port, {"Match": match}) as orthanc:
        orthanc.add(wanted + others)
        orthanc.wait_until_sent()
    assert set(uids(node.received)) == set(uids(wanted))


@pytest.mark.slow
def test_existing_studies_are_not_sent_but_nothing_after_the_first_start_is_missed(tmp_path, node):
    old, unstable, unseen = (ct(generate_uid()) for _ in range(3))
    # After a kill, Orthanc would itself run again any job that it had last saved as unfinished.
    orthanc = PluginOrthanc(tmp_path, node.port, StableAge=3600, SaveJobs=False)
    plugins = orthanc.settings["Plugins"]
    for images, loaded in ((old, []), (unstable, plugins), (unseen, [])):
        orthanc.settings["Plugins"] = loaded
        with orthanc:
            study_id = orthanc.add(images)
            assert not loaded or orthanc.pending_studies() == [study_id]
    assert not node.received
    orthanc.settings["Plugins"] = plugins
    with orthanc:
        orthanc.wait_until_sent()
    with orthanc:
        orthanc.wait_until_sent()
    assert uids(node.received) == uids(unstable + unseen)


@pytest.mark.slow
def test_late_corrected_and_modified_images_are_sent_with_their_studies(tmp_path, node):
    late, corrected, merged, reported = studies = [ct(generate_uid(), PatientID=name) for name in "ABCD"]
    with PluginOrthanc(tmp_path, node.port, OverwriteInstances=True) as orthanc:
        study_ids = [orthanc.add(study) for study in studies]
        orthanc.wait_until_sent()
        node.received.clear()
        lobes, reported_uid = ct(late[0].StudyInstanceUID, PatientID="A", **SEG), reported[0].StudyInstanceUID
        orthanc.add(lobes + tiny.changed(corrected[:1], ConvolutionKernel="B31f"))
        extras = [*ct(reported_uid, **SEG, **OWN), tiny.dose_screen(reported_uid)]
        orthanc.add(tiny.changed(extras, PatientID="D"))
        kept = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
        order = {"Replace": {"PatientID": "MERGED"}, "Keep": kept, "Force": True}
        patient_id = orthanc.call("GET", f"/studies/{study_ids[2]}")["ParentPatient"]
        orthanc.call("POST", f"/patients/{patient_id}/modify", order)
        orthanc.wait_until_sent()
    received = {image.SOPInstanceUID: image for image in node.received}
    assert sorted(received) == uids(late + lobes + corrected + merged)
    assert received[corrected[0].SOPInstanceUID].ConvolutionKernel == "B31f"
    assert received[merged[0].SOPInstanceUID].PatientID == "MERGED"


@pytest.mark.slow
def test_no_refused_or_deleted_study_blocks_another(tmp_path, node):
    damaged, oversized, deleted, intact = (ct(generate_uid(), slices=5) for _ in range(4))
    statuses = {damaged[2].SOPInstanceUID: 0xC000, oversized[2].SOPInstanceUID: 0xA700}
    node.answer = lambda image: statuses.get(image.SOPInstanceUID, 0)
    with PluginOrthanc(tmp_path, node.port) as orthanc:
        damaged_id, oversized_id, deleted_id = (orthanc.add(each) for each in (damaged, oversized, deleted))
        assert deleted_id in orthanc.pending_studies()
        orthanc.call("DELETE", f"/studies/{deleted_id}")
        orthanc.add(intact)
        wait_for(lambda: set(orthanc.pending_studies()) == {damaged_id, oversized_id})
        assert set(uids(node.stored)) >= set(uids(intact + damaged[:2] + damaged[3:]))
        assert "0xC000" in orthanc.status()["Refused"][damaged_id]
        statuses.clear()
        orthanc.wait_until_sent()
    assert set(uids(node.stored)) >= set(uids(damaged + oversized))
    assert not any(detail in orthanc.log for detail in tiny.PATIENT.values())


@pytest.mark.slow
def test_orthanc_answers_and_stops_during_a_transfer_and_completes_it_after_a_restart(tmp_path, node):
    images, release = ct(generate_uid(), slices=5), threading.Event()
    node.answer = lambda image: 0 if release.wait(60) else 0xC000
    orthanc = PluginOrthanc(tmp_path, node.port, SaveJobs=False)
    with orthanc:
        study_id = orthanc.add(images)
        wait_for(lambda: node.received)
        assert orthanc.status()["Owed"] == [study_id]
        assert not node.stored
        threading.Thread(target=lambda: (wait_for(lambda: not orthanc.status()), release.set())).start()
        node.answer = lambda image: 0xA700
        assert orthanc.stop() == 0
    assert "Orthanc has stopped" in orthanc.log
    assert "Traceback" not in orthanc.log
    node.answer = lambda image: 0
    with orthanc:
        orthanc.wait_until_sent()
    assert set(uids(node.stored)) == set(uids(images))
