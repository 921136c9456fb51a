import socket
import subprocess
from contextlib import suppress

import pytest
from pydicom import dcmread

from node.delivery.probe import probe
from tests.delivery.outboxes import STUDY, dimse, uids
from tests.peers import LOOPBACK, Orthanc, free_port, system_program, wait_for


def is_listening(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True


@pytest.fixture(scope="module")
def storescp(certificates, tmp_path_factory):
    """DCMTK's receiver, which demands a client certificate. Yield its port and its folder."""
    port, folder, pem = free_port(), tmp_path_factory.mktemp("storescp"), certificates.server
    command = [system_program("storescp"), "+tls", pem, pem, "+cf", certificates.authority, "-od", folder]
    with subprocess.Popen([*command, str(port)], env={"TCP_NODELAY": "1"}, stderr=subprocess.DEVNULL) as scp:
        try:
            wait_for(lambda: is_listening(port))
            yield port, folder
        finally:
            scp.kill()


def test_dcmtk_gets_a_result_over_tls_with_a_client_certificate(owing, storescp, certificates):
    port, folder = storescp
    bench = owing(pacs=dimse(port, tls=certificates.tls()))
    assert bench.delivery_worker.deliver_next()
    assert uids(map(dcmread, folder.iterdir())) == bench.objects()

    found = probe(bench.config, bench.config.peers["pacs"])
    assert (found.reachable, found.note) == (True, f"PACS at {LOOPBACK}:{port} answers C-ECHO.")


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (lambda c: {"tls": c.tls(trusted=c.other_authority)}, "certificate that this node does not trust"),
        (lambda c: {"tls": True}, "certificate that this node does not trust"),
        (lambda c: {"tls": c.tls(), "host": "localhost"}, "Call it by a name that is in its certificate."),
        (lambda c: {"tls": c.tls(certificate=c.stranger)}, "this node's certificate"),
        (lambda c: {"tls": {"trusted": c.authority}}, "this node's certificate"),
        (lambda c: {}, "without TLS"),
    ],
)
def test_nothing_is_offered_unless_each_side_trusts_the_other(owing, storescp, certificates, settings, note):
    bench = owing(pacs=dimse(storescp[0], **settings(certificates)))
    assert not bench.delivery_worker.deliver_next()
    assert note in bench.report(STUDY).reason
    assert (bench.deliveries("state"), bench.deliveries("offered_at")) == ({"pending"}, {None})


@pytest.mark.slow
def test_orthanc_gets_a_result_over_tls_once_it_trusts_the_node(owing, certificates, tmp_path):
    settings = {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": certificates.server,
        "DicomTlsPrivateKey": certificates.server,
        "DicomTlsTrustedCertificates": certificates.authority,
    }
    with Orthanc(tmp_path / "orthanc", settings) as orthanc:
        orthanc.add_node(1)
        peer = dimse(orthanc.dicom_port, ae_title="ORTHANC")
        bench = owing(pacs=peer | {"tls": certificates.tls(certificate=certificates.stranger)})
        assert not bench.delivery_worker.deliver_next()
        assert orthanc.study_uids() == []

        bench.reload(peers={"pacs": peer | {"tls": certificates.tls()}})
        assert bench.delivery_worker.deliver_next()
        assert uids(map(orthanc.download, orthanc.call("GET", "/instances"))) == bench.objects()
