"""Third-party DICOMweb clients can store, search and retrieve."""

from io import BytesIO

import pytest
from pydicom import dcmread
from pydicom.uid import ImplicitVRLittleEndian, RLELossless

from tests.node import tiny
from tests.peers import Orthanc
from tests.web.harness import TOKEN, uids_of

PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


def mixed_series(study_uid):
    images = tiny.make_series(study_uid, slices=3, size=64, PatientID=study_uid[-20:])
    images[1].file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    images[2].compress(RLELossless, encoding_plugin="pydicom", generate_instance_uid=False)
    return images


def test_dicomweb_client_stores_searches_and_retrieves(web, uid):
    images = [dcmread(BytesIO(tiny.as_bytes(image))) for image in mixed_series(uid)]

    assert len(web.client.store_instances(images, uid).ReferencedSOPSequence) == 3

    (study,) = web.client.search_for_studies(search_filters={"PatientID": uid[-20:]}, get_remaining=True)
    (series,) = web.client.search_for_series(uid)
    assert study["00100010"]["Value"] == [{"Alphabetic": "Müller^Zoë"}]
    assert len(web.client.search_for_instances(uid, series["0020000E"]["Value"][0], fields=["Rows"])) == 3
    assert len(web.client.retrieve_study(uid)) == 3
    for image in images:
        assert tiny.as_bytes(web.client.retrieve_instance(*uids_of(image))) == tiny.as_bytes(image)


@pytest.mark.slow
def test_orthanc_stores_searches_and_retrieves(web, uid, tmp_path):
    server = {"Url": f"{web.url}/", "Username": "admin", "Password": TOKEN}
    settings = {"Plugins": [PLUGIN], "DicomWeb": {"Servers": {"node": server}}}
    files = [tiny.as_bytes(image) for image in mixed_series(uid)]

    with Orthanc(tmp_path, settings) as orthanc:

        def ask(action, **body):
            return orthanc.call("POST", f"/dicom-web/servers/node/{action}", body)

        uploads = [orthanc.call("POST", "/instances", file) for file in files]
        ask("stow", Resources=[uploads[0]["ParentStudy"]])
        orthanc.call("DELETE", f"/studies/{uploads[0]['ParentStudy']}")
        (study,) = ask("qido", Uri="/studies", Arguments={"PatientID": uid[-20:]})
        nobody = ask("qido", Uri="/studies", Arguments={"PatientID": "nobody"})
        ask("retrieve", Resources=[{"Study": study["0020000D"]["Value"]}])

        assert [orthanc.call("GET", f"/instances/{each['ID']}/file") for each in uploads] == files
        assert nobody == []
