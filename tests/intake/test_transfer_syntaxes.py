"""Which contexts the listener refuses when a class is proposed in several, and what senders then do."""

import subprocess

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread
from pydicom import uid as uids
from pydicom.encaps import encapsulate
from pynetdicom import AE, build_context

from tests.intake.callers import dcmtk, reload
from tests.node.tiny import as_bytes, make_series
from tests.peers import LOOPBACK, Orthanc, system_program, wait_for

CT, DX = uids.CTImageStorage, uids.DigitalXRayImageStorageForPresentation
EXPLICIT, LOSSY, PRIVATE = uids.ExplicitVRLittleEndian, uids.JPEGExtended12Bit, "1.2.840.113619.5.2"
MIXED = [PRIVATE, uids.MPEG2MPML, LOSSY, uids.JPEGLSNearLossless, uids.RLELossless, EXPLICIT]


def accepted(port, contexts):
    association = AE("PACS").associate(LOOPBACK, port, contexts, "PARENCHYMA")
    association.release()
    assert {context.result for context in association.rejected_contexts} <= {4}  # for the transfer syntax
    return [context.transfer_syntax[0] for context in association.accepted_contexts]


@pytest.mark.parametrize(
    ("sop_class", "proposed", "expected"),
    [
        (CT, MIXED, MIXED[4:]),
        (uids.EnhancedCTImageStorage, MIXED, MIXED[4:]),
        (DX, MIXED, MIXED[2:]),
        (uids.MRImageStorage, MIXED, MIXED),
        (uids.SecondaryCaptureImageStorage, MIXED, MIXED),
        (CT, [PRIVATE, LOSSY], [LOSSY]),
        (CT, [PRIVATE, uids.MPEG2MPML], [PRIVATE, uids.MPEG2MPML]),
        (CT, [uids.JPEG2000, EXPLICIT], [uids.JPEG2000, EXPLICIT]),
        (CT, [uids.JPEG2000, uids.JPEG2000Lossless], [uids.JPEG2000Lossless]),
        (CT, [uids.HTJ2K, uids.HTJ2KLossless], [uids.HTJ2KLossless]),
    ],
)
def test_a_context_is_refused_only_beside_one_that_analysis_reads_better(
    listen, sop_class, proposed, expected
):
    _, port = listen()
    assert accepted(port, [build_context(sop_class, syntax) for syntax in proposed]) == expected


def test_a_better_syntax_for_another_class_refuses_nothing(listen):
    _, port = listen()
    assert accepted(port, [build_context(CT, LOSSY), build_context(DX, EXPLICIT)]) == [LOSSY, EXPLICIT]


def test_within_a_context_a_lossy_syntax_is_preferred_to_an_undecodable_one(listen):
    _, port = listen()
    assert accepted(port, [build_context(DX, [PRIVATE, LOSSY])]) == [LOSSY]


def lossy_file(folder, image):
    (plain := folder / "plain.dcm").write_bytes(as_bytes(image))
    subprocess.run([system_program("dcmcjpeg"), "+ee", plain, folder / "lossy.dcm"], check=True)
    return folder / "lossy.dcm"


def stored(bench):
    return sorted(map(dcmread, bench.stored_files()), key=lambda image: image.InstanceNumber)


def test_dcmsend_still_sends_a_ct_that_it_holds_only_in_a_lossy_syntax(listen, tmp_path, uid):
    bench, port = listen()

    assert dcmtk("dcmsend", port, lossy_file(tmp_path, *make_series(uid, slices=1)))

    assert [image.file_meta.TransferSyntaxUID for image in stored(bench)] == [LOSSY]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["storescu", "--required", "--propose-jpeg12"], ["dcmsend"]])
def test_dcmtk_does_not_convert_a_lossy_ct_so_its_next_try_is_accepted(
    listen, tmp_path, uid, caplog, command
):
    bench, port = listen()
    first, second = make_series(uid, slices=2)
    (tmp_path / "first.dcm").write_bytes(as_bytes(first))
    arguments = *command[1:], tmp_path / "first.dcm", lossy_file(tmp_path, second)

    assert not dcmtk(command[0], port, *arguments)
    wait_for(lambda: "They will be accepted when it tries again." in caplog.text)
    assert dcmtk(command[0], port, *arguments)

    assert [image.file_meta.TransferSyntaxUID for image in stored(bench)] == [EXPLICIT, LOSSY]


def test_refusals_are_lifted_once_and_only_for_a_caller_that_gave_up(listen, uid):
    _, port = listen()
    contexts = [build_context(CT, LOSSY), build_context(CT, EXPLICIT)]
    association = AE("PACS").associate(LOOPBACK, port, contexts, "PARENCHYMA")
    assert association.send_c_store(*make_series(uid, slices=1)).Status == 0
    association.release()

    assert [accepted(port, contexts) for _ in range(3)] == [[EXPLICIT], [LOSSY, EXPLICIT], [EXPLICIT]]


@pytest.mark.slow
def test_orthanc_forwards_a_whole_study_that_has_lossy_jpeg_and_jpeg_2000(listen, tmp_path, uid):
    bench, port = listen()
    plain, lossy, reversible = make_series(uid, slices=3, size=64)
    pixels = reversible.pixel_array
    reversible.PixelData = encapsulate(
        [imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True)]
    )
    reversible.file_meta.TransferSyntaxUID = uids.JPEG2000  # which Orthanc cannot decompress

    with Orthanc(tmp_path / "orthanc") as orthanc:
        orthanc.add_node(port)
        for file in (as_bytes(plain), lossy_file(tmp_path, lossy).read_bytes(), as_bytes(reversible)):
            orthanc.call("POST", "/instances", file)
        reload(bench, pacs_ae_title=orthanc.ae_title)
        orthanc.forward(uid)

    images = stored(bench)
    assert [each.file_meta.TransferSyntaxUID for each in images] == [EXPLICIT, EXPLICIT, uids.JPEG2000]
    assert images[1].LossyImageCompression == "01"
    assert np.array_equal(images[2].pixel_array, pixels)
