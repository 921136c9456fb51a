import os
import socket
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydicom import uid as uids
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.dsutils import split_dataset
from pynetdicom.sop_class import StorageCommitmentPushModel, Verification
from sqlalchemy import text

from node.errors import StartError
from node.ledger import images
from node.storage import DataDirectory
from tests.node.tiny import SLICES, as_bytes, changed, dose_screen, make_series
from tests.peers import LOOPBACK, send, system_program, wait_for


def associate(port, contexts=None, calling="PACS", called="PARENCHYMA"):
    answers = []
    handlers = [(evt.EVT_PDU_RECV, lambda event: answers.append(event.pdu))]
    contexts = contexts or [build_context(Verification)]
    association = AE(calling).associate(LOOPBACK, port, contexts, called, evt_handlers=handlers)
    association.answers = answers
    return association


def rejection(association):
    """Read the PDU itself, because pynetdicom reports an immediate rejection as a failure to connect."""
    (answer,) = association.answers
    return answer.result, answer.source, answer.reason_diagnostic


def data_set_bytes(path):
    return Path(path).read_bytes()[split_dataset(path)[1] :]


def send_file_unparsed(port, path, monkeypatch):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)
    meta = split_dataset(path)[0]
    association = associate(port, [build_context(meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID)])
    status = association.send_c_store(path).Status
    association.release()
    return status


def test_only_a_listed_ae_title_from_its_address_calling_our_ae_title_is_accepted(listen, caplog):
    peers = {
        "pacs": {"ae_title": "PACS", "host": "localhost", "port": 1},
        "ct": {"ae_title": "CT", "host": "127.0.0.2"},
    }
    _, port = listen(peers=peers)
    assert rejection(associate(port, calling="STRANGER")) == (1, 1, 3)
    assert rejection(associate(port, calling="CT")) == (1, 1, 3)
    assert rejection(associate(port, called="OTHER")) == (1, 1, 7)
    assert "Rejected 'CT' at 127.0.0.1. That AE title is listed only for 127.0.0.2." in caplog.text

    association = associate(port)
    assert association.send_c_echo().Status == 0
    association.release()


def test_dcmtk_can_echo_and_store(listen, tmp_path, uid):
    bench, port = listen()
    (tmp_path / "image.dcm").write_bytes(as_bytes(make_series(uid)[0]))
    peer = ["-aet", "PACS", "-aec", "PARENCHYMA", LOOPBACK, str(port)]
    subprocess.run([system_program("echoscu"), *peer], check=True)
    subprocess.run([system_program("storescu"), *peer, tmp_path / "image.dcm"], check=True)
    assert bench.report(uid).series[0].images == 1


@pytest.mark.parametrize(
    "syntax",
    [
        uids.ImplicitVRLittleEndian,
        uids.ExplicitVRBigEndian,
        uids.DeflatedExplicitVRLittleEndian,
        uids.RLELossless,
    ],
    ids=lambda syntax: syntax.keyword,
)
def test_a_private_class_is_stored_byte_for_byte(listen, tmp_path, uid, monkeypatch, syntax):
    bench, port = listen()
    image = dose_screen(uid, SOPClassUID="1.2.826.0.1.3680043.8.498.77")
    if syntax.is_compressed:
        image.compress(syntax)
    image.file_meta.TransferSyntaxUID = syntax
    (tmp_path / "sent.dcm").write_bytes(as_bytes(image))

    assert send_file_unparsed(port, tmp_path / "sent.dcm", monkeypatch) == 0

    (stored,) = bench.stored_files()
    assert data_set_bytes(stored) == data_set_bytes(tmp_path / "sent.dcm")
    assert split_dataset(stored)[0].TransferSyntaxUID == syntax


def test_any_syntax_is_accepted_lossless_is_preferred_and_commitment_is_refused(listen):
    _, port = listen()
    proposals = [
        (uids.CTImageStorage, [uids.JPEGBaseline8Bit, uids.JPEGLosslessSV1, uids.ExplicitVRLittleEndian]),
        (uids.EnhancedCTImageStorage, [uids.JPEGBaseline8Bit]),
        (uids.MRImageStorage, ["1.2.826.0.1.3680043.8.498.78"]),
        (StorageCommitmentPushModel, [uids.ImplicitVRLittleEndian]),
    ]
    association = associate(port, [build_context(*proposal) for proposal in proposals])
    accepted = [context.transfer_syntax[0] for context in association.accepted_contexts]
    association.release()
    assert accepted == [uids.JPEGLosslessSV1, uids.JPEGBaseline8Bit, "1.2.826.0.1.3680043.8.498.78"]


def test_a_non_patient_object_is_acknowledged(listen, uid):
    _, port = listen()
    palette = dose_screen(uid, SOPClassUID=uids.ColorPaletteStorage, StudyInstanceUID="")
    assert send(port, [palette]) == [0]


@pytest.mark.parametrize("kept_bytes", [-100, 400])
def test_a_truncated_data_set_is_not_understood(listen, tmp_path, uid, monkeypatch, kept_bytes):
    bench, port = listen()
    (tmp_path / "cut.dcm").write_bytes(as_bytes(make_series(uid)[0])[:kept_bytes])
    assert send_file_unparsed(port, tmp_path / "cut.dcm", monkeypatch) == 0xC000
    assert bench.stored_files() == []


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_a_uid_with_path_characters_is_refused_but_a_merely_nonstandard_one_is_stored(listen, uid):
    bench, port = listen()
    image = make_series(uid)[:1]
    keywords = ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
    bad = [changed(image, **{keyword: "../1.2"})[0] for keyword in keywords]
    assert send(port, bad + changed(image, SOPInstanceUID="1.02.3a")) == [0x0117, 0x0117, 0x0117, 0]
    assert len(bench.stored_files()) == 1


def test_a_disk_at_its_reserve_is_out_of_resources(listen, uid):
    bench, port = listen(limits={"reserve_mb": 10**10})
    assert send(port, make_series(uid)[:1]) == [0xA700]
    assert bench.stored_files() == []


def test_a_large_object_is_stored_and_an_oversized_one_refused(listen, uid):
    bench, port = listen(limits={"object_mb": 10})
    too_large, large = dose_screen(uid, size=2400), dose_screen(uid, size=2200)
    assert send(port, [too_large, large]) == [0xA700, 0]
    (stored,) = bench.stored_files()
    assert stored.read_bytes().endswith(large.PixelData)
    assert list(DataDirectory(bench.config.data_dir).scratch.iterdir()) == []


def test_an_association_over_the_limit_is_rejected_and_bare_connections_do_not_count(listen):
    _, port = listen(limits={"associations": 1})
    for _ in range(5):
        socket.create_connection((LOOPBACK, port)).close()
    first = wait_for(lambda: (association := associate(port)).is_established and association, 5)
    assert rejection(associate(port)) == (2, 3, 2)
    first.release()


def test_idle_and_stalled_peers_are_dropped(listen):
    _, port = listen(limits={"idle_seconds": 0.3})
    idle = associate(port)
    with socket.create_connection((LOOPBACK, port), timeout=30) as stalled:
        stalled.sendall(struct.pack(">BBL", 1, 0, 100))
        assert stalled.recv(1) == b""
    assert wait_for(lambda: idle.is_aborted)


def test_a_caller_that_announces_a_huge_pdu_is_not_waited_for(listen):
    _, port = listen(limits={"idle_seconds": 600})
    with socket.create_connection((LOOPBACK, port), timeout=30) as caller:
        caller.sendall(struct.pack(">BBL", 1, 0, 2**31))
        assert caller.recv(1) == b""


def test_one_series_over_several_associations_at_once_is_stored_once(listen, uid):
    bench, port = listen()
    series = make_series(uid)
    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda _: send(port, changed(series)), range(4)))
    assert statuses == [[0] * SLICES] * 4
    assert len(bench.stored_files()) == bench.report(uid).series[0].images == SLICES


def test_callers_share_one_core_only_while_there_are_several(listen, uid, monkeypatch):
    (bench, port), cores = listen(), []
    monkeypatch.setattr(bench.intake, "receive", lambda *_: cores.append(os.sched_getaffinity(0)))
    image, everywhere = make_series(uid, slices=1), os.sched_getaffinity(0)
    other = AE("PACS").associate(LOOPBACK, port, [build_context(Verification)], "PARENCHYMA")
    send(port, image)
    other.release()
    send(port, image)
    assert (len(cores[0]), cores[1], os.sched_getaffinity(0)) == (1, everywhere, everywhere)


def test_file_and_folders_are_synced_before_the_ledger_which_syncs_each_commit(bench, uid, monkeypatch):
    steps, fsync, record = [], os.fsync, images.record
    monkeypatch.setattr(os, "fsync", lambda fd: (steps.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(images, "record", lambda *arguments: (steps.append("ledger"), record(*arguments)))

    bench.receive(make_series(uid)[:1])

    (file,) = bench.stored_files()
    assert steps[-3:] == [file.stat().st_ino, file.parent.stat().st_ino, "ledger"]
    assert {folder.stat().st_ino for folder in file.parents[:4]} <= set(steps)
    assert bench.do(lambda ledger: ledger.scalar(text("PRAGMA synchronous"))) == 2  # FULL


def test_only_the_services_user_can_read_the_data(bench, uid):
    bench.analyse(make_series(uid))
    paths = [bench.config.data_dir, *bench.config.data_dir.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_two_nodes_cannot_share_a_data_directory(tmp_path):
    with DataDirectory(tmp_path).locked(), pytest.raises(StartError, match="Another node"):
        DataDirectory(tmp_path).locked().__enter__()
