"""Which callers the listener accepts: by AE title, address and certificate, under the current config."""

from contextlib import ExitStack, suppress
from urllib.error import HTTPError

import pytest
import trustme
from prometheus_client import REGISTRY
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import AE, build_context, build_role
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from node.dimse.listener import MAX_PENDING_CONNECTIONS
from tests.intake.callers import (
    ABORT,
    ACCEPTED,
    associated,
    association_request,
    connect,
    dcmtk,
    read_pdu,
    read_response,
    reload,
    store_pdus,
)
from tests.node.tiny import as_bytes, changed, make_series
from tests.peers import LOOPBACK, Orthanc, send, wait_for


class Authority:
    """A certificate authority as PEM files: its `own` certificate, and one that it `signed`, with the key."""

    def __init__(self, folder):
        authority, self.own, self.signed = trustme.CA(), str(folder / "own.pem"), str(folder / "signed.pem")
        authority.cert_pem.write_to_path(self.own)
        authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(self.signed)


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("hospital"))


@pytest.fixture(scope="module")
def outsider(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("outsider"))


@pytest.fixture
def image_file(tmp_path, uid):
    (path := tmp_path / "image.dcm").write_bytes(as_bytes(make_series(uid, slices=1)[0]))
    return path


def mutual_tls(authority):
    return {"port": 0, "tls": {"certificate": authority.signed, "trusted": authority.own}}


def with_tls(signed_by, trusting):
    return "+tls", signed_by.signed, signed_by.signed, "+cf", trusting.own


def pacs_at(host, **more):
    return {"pacs": {"ae_title": "PACS", "host": host, "port": 1} | more}


def is_accepted(port, source):
    with connect(port, source) as connection:
        connection.sendall(association_request())
        return read_pdu(connection)[0] == ACCEPTED


def counter_value(name):
    return REGISTRY.get_sample_value(f"parenchyma_{name}_total")


def test_dcmtk_stores_over_tls_only_with_a_trusted_certificate_and_a_listed_title(
    listen, hospital, outsider, image_file, caplog
):
    (bench, port), rejected = listen(dicom=mutual_tls(hospital)), counter_value("callers_rejected")
    assert not dcmtk("storescu", port, image_file)
    assert not dcmtk("storescu", port, "+tla", "+cf", hospital.own, image_file)
    assert not dcmtk("storescu", port, *with_tls(outsider, hospital), image_file)
    assert not dcmtk("storescu", port, *with_tls(hospital, hospital), image_file, calling="STRANGER")
    assert bench.stored_files() == []
    for cause in ("WRONG_VERSION_NUMBER", "DID_NOT_RETURN_A_CERTIFICATE", "is not trusted", "No peer has"):
        assert wait_for(lambda: cause in caplog.text)  # noqa: B023
    assert counter_value("callers_rejected") == rejected + 4

    assert dcmtk("storescu", port, *with_tls(hospital, hospital), image_file)
    assert len(bench.stored_files()) == 1


def test_tls_with_no_trusted_authority_asks_for_no_certificate(listen, hospital):
    _, port = listen(dicom={"port": 0, "tls": {"certificate": hospital.signed}})
    assert dcmtk("echoscu", port, "+tla", "+cf", hospital.own)


def test_a_tls_caller_on_a_plain_port_is_explained_in_the_log(listen, hospital, caplog):
    _, port = listen()
    assert not dcmtk("echoscu", port, *with_tls(hospital, hospital))
    assert wait_for(lambda: "dicom.tls is not set" in caplog.text)


def test_certificates_renewed_in_place_take_effect_at_a_reload(listen, tmp_path):
    authority = Authority(tmp_path)
    bench, port = listen(dicom=mutual_tls(authority))
    Authority(tmp_path)
    assert not dcmtk("echoscu", port, *with_tls(authority, authority))
    reload(bench, dicom=mutual_tls(authority))
    assert dcmtk("echoscu", port, *with_tls(authority, authority))


def test_the_oldest_stalled_handshake_is_dropped_to_admit_a_peer(listen, hospital):
    _, port = listen(dicom=mutual_tls(hospital), limits={"associations": 1})
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(port)) for _ in range(MAX_PENDING_CONNECTIONS)]
        stalled[-1].sendall(b"\x16\x03\x01\x02\x00")
        assert dcmtk("echoscu", port, *with_tls(hospital, hospital))
        assert stalled[0].recv(1) == b""
        stalled[-1].setblocking(False)
        with pytest.raises(BlockingIOError):  # so the peer did not wait for it to be dropped
            stalled[-1].recv(1)


def test_a_stalled_handshake_is_dropped(listen, hospital, caplog):
    _, port = listen(dicom=mutual_tls(hospital), limits={"idle_seconds": 0.2})
    with connect(port) as stalled, suppress(ConnectionResetError):
        stalled.sendall(b"\x16\x03\x01\x02\x00")
        assert stalled.recv(1) == b""
    assert "The TLS handshake timed out." in caplog.text


@pytest.mark.slow
def test_orthanc_stores_over_tls_only_while_it_is_trusted_and_listed(
    listen, hospital, outsider, image_file, tmp_path, uid
):
    bench, port = listen(dicom=mutual_tls(hospital))
    files = {
        "Certificate": hospital.signed,
        "PrivateKey": hospital.signed,
        "TrustedCertificates": hospital.own,
    }
    untrusting = {"port": 0, "tls": {"certificate": hospital.signed, "trusted": outsider.own}}
    with Orthanc(tmp_path / "orthanc", {f"DicomTls{key}": path for key, path in files.items()}) as orthanc:
        modality = {"AET": "PARENCHYMA", "Host": LOOPBACK, "Port": port, "UseDicomTls": True}
        orthanc.call("PUT", "/modalities/node", modality)
        orthanc.upload([image_file])
        for dicom, title, host in [
            (untrusting, "ORTHANC", LOOPBACK),
            (mutual_tls(hospital), "PACS", LOOPBACK),
            (mutual_tls(hospital), "ORTHANC", "127.0.0.2"),
        ]:
            reload(bench, dicom=dicom, peers=pacs_at(host, ae_title=title))
            with pytest.raises(HTTPError):
                orthanc.forward(uid)
        assert bench.stored_files() == []

        reload(bench, dicom=mutual_tls(hospital), peers=pacs_at(LOOPBACK, ae_title="ORTHANC"))
        orthanc.forward(uid)
    assert len(bench.stored_files()) == 1


def test_a_peer_may_call_from_any_of_its_addresses_or_its_subnet_and_no_other(listen):
    _, port = listen(peers=pacs_at([LOOPBACK, "127.0.0.3", "127.0.1.0/30"]))
    sources = [LOOPBACK, "127.0.0.2", "127.0.0.3", "127.0.1.2", "127.0.1.4"]
    assert [is_accepted(port, source) for source in sources] == [True, False, True, True, False]


def test_peers_and_limits_follow_a_reload_even_within_an_association(listen, uid):
    bench, port = listen()
    first, second, third = map(store_pdus, make_series(uid, slices=3))
    with associated(port) as connection:
        connection.sendall(first)
        assert read_response(connection).Status == 0

        reload(bench, limits={"associations": 1, "reserve_mb": 10**10})
        assert not is_accepted(port, LOOPBACK)
        connection.sendall(second)
        assert read_response(connection).Status == 0xA700

        reload(bench, peers=pacs_at("127.0.0.2"))
        connection.sendall(third)
        assert read_pdu(connection)[0] == ABORT
    assert (is_accepted(port, LOOPBACK), is_accepted(port, "127.0.0.2")) == (False, True)
    assert len(bench.stored_files()) == 1


def associate_for_commitment(port, *roles):
    contexts = [build_context(StorageCommitmentPushModel, ImplicitVRLittleEndian)]
    return AE("PACS").associate(LOOPBACK, port, contexts, "PARENCHYMA", ext_neg=list(roles))


def test_the_node_never_provides_commitment_even_to_a_peer_that_may_send_reports(listen, uid):
    _, port = listen(peers=pacs_at(LOOPBACK, commitment=True))
    as_user = associate_for_commitment(port, build_role(StorageCommitmentPushModel, scu_role=True))
    assert (as_user.accepted_contexts, len(as_user.rejected_contexts)) == ([], 1)

    association = associate_for_commitment(port)
    request = make_series(uid, slices=1)[0], 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
    status, _ = association.send_n_action(*request)
    association.release()
    assert status.Status == 0x0211


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_each_object_is_counted_once(listen, uid):
    (_, port), image = listen(), make_series(uid, slices=1)
    received, refused = counter_value("objects_received"), counter_value("objects_refused")
    send(port, image + image + changed(image, SOPInstanceUID="../1") + changed(image, SeriesInstanceUID="/1"))
    assert (counter_value("objects_received"), counter_value("objects_refused")) == (
        received + 2,
        refused + 2,
    )
