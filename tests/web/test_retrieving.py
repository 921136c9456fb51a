"""WADO-RS: objects, metadata, frames and bulk data."""

from datetime import timedelta
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, dcmread
from pydicom.encaps import generate_frames
from pydicom.pixels import pack_bits
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    DigitalXRayImageStorageForPresentation,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    generate_uid,
)

from node.web.dicomweb import wado
from tests.node import tiny
from tests.peers import wait_for
from tests.web.harness import ANY_FRAME, AS_STORED, is_serving, path_of, uids_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

SAMPLES = Path(pydicom.__file__).parent / "data"  # files from many vendors, shipped with pydicom
DICOM = 'multipart/related; type="application/dicom"'
UNCOMPRESSED = [
    "CT_small.dcm", "MR_small_implicit.dcm", "MR_small_bigendian.dcm", "image_dfl.dcm", "rtdose.dcm",
    "rtdose_expb.dcm", "ExplVR_BigEnd.dcm", "SC_rgb_small_odd_big_endian.dcm", "liver_1frame.dcm",
    "SC_ybr_full_422_uncompressed.dcm",
]  # fmt: skip
COMPRESSED = {
    "MR_small_RLE.dcm": "image/dicom-rle",
    "MR_small_jpeg_ls_lossless.dcm": "image/jls",
    "MR_small_jp2klossless.dcm": "image/jp2",
    "examples_ybr_color.dcm": "image/jpeg",
}


def store_sample(web, name, folder="test_files"):
    """Several samples share their UIDs, so each gets new ones of the same length. No other byte changes."""
    file = (SAMPLES / folder / name).read_bytes()
    image = dcmread(BytesIO(file))
    if image.file_meta.TransferSyntaxUID != DeflatedExplicitVRLittleEndian:
        for old in (image.StudyInstanceUID, image.SOPInstanceUID):
            file = file.replace(old.encode(), generate_uid(None)[: len(old)].ljust(len(old), "1").encode())
    assert web.store([file]).status_code == 200
    return file, dcmread(BytesIO(file))


def store(web, syntax=ExplicitVRLittleEndian, **attributes):
    image = tiny.dose_screen(generate_uid(), **attributes)
    image.file_meta.TransferSyntaxUID = syntax
    assert web.store([image]).status_code == 200
    return image


def values(dataset):
    return [(e.tag, e.value) for e in dataset.iterall() if e.tag.element and e.VR not in ("SQ", "OW", "OB")]


@pytest.mark.parametrize("name", [*UNCOMPRESSED, "rtplan.dcm", "test-SR.dcm"])
def test_an_uncompressed_object_comes_as_stored_or_by_default_as_explicit_little_endian(web, name):
    file, original = store_sample(web, name)

    (converted,) = web.client.retrieve_series(*uids_of(original)[:2])

    assert web.parts(path_of(original), AS_STORED) == [file]
    assert converted.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian
    assert converted.original_encoding == (False, True)
    assert values(converted) == values(original)
    if "PixelData" in original:
        assert np.array_equal(converted.pixel_array, original.pixel_array)


@pytest.mark.parametrize("name", UNCOMPRESSED)
def test_uncompressed_frames_are_little_endian_in_the_order_asked_for(web, name):
    _, image = store_sample(web, name)
    count = int(image.get("NumberOfFrames", 1))
    numbers = range(count, 0, -1)

    frames = web.client.retrieve_instance_frames(*uids_of(image), numbers, ("application/octet-stream",))

    expected = image.pixel_array
    image.file_meta.TransferSyntaxUID, image.PixelData = ExplicitVRLittleEndian, b"".join(reversed(frames))
    assert np.array_equal(pydicom.pixels.pixel_array(image), expected)


@pytest.mark.parametrize(("name", "media_type"), COMPRESSED.items())
def test_compressed_pixels_are_sent_as_stored_with_their_transfer_syntax(web, name, media_type):
    file, image = store_sample(web, name)
    count, syntax = image.get("NumberOfFrames", 1), image.file_meta.TransferSyntaxUID
    frames, last = (
        list(generate_frames(image.PixelData, number_of_frames=count)),
        f"{path_of(image)}/frames/{count}",
    )

    assert web.parts(path_of(image), AS_STORED) == [file]
    assert web.client.retrieve_instance_frames(*uids_of(image), [count], (media_type,)) == frames[-1:]
    assert web.parts(last, ANY_FRAME) == frames[-1:]
    assert (
        f"transfer-syntax={syntax}\r\n".encode() in web.http.get(last, headers={"Accept": ANY_FRAME}).content
    )
    assert web.client.retrieve_bulkdata(f"{web.url}{path_of(image)}/bulk/7FE00010") == frames


@pytest.mark.parametrize("name", ["examples_ybr_color.dcm", "JPEG2000.dcm"])
def test_lossy_pixels_are_never_decompressed(web, name):
    file, image = store_sample(web, name)
    syntax = image.file_meta.TransferSyntaxUID

    assert web.parts(path_of(image), DICOM) == [file]
    for path, accept in [
        (f"{path_of(image)}/frames/1", 'multipart/related; type="application/octet-stream"'),
        (path_of(image), f"{DICOM}; transfer-syntax={ExplicitVRLittleEndian}"),
    ]:
        refusal = web.http.get(path, headers={"Accept": accept})
        assert refusal.status_code == 406
        assert syntax in refusal.text


@pytest.mark.parametrize("syntax", [ImplicitVRLittleEndian, DeflatedExplicitVRLittleEndian])
def test_one_bit_frames_each_begin_at_a_byte(web, syntax):
    masks = np.random.default_rng(0).integers(0, 2, (9, 5, 3), np.uint8)
    bits = {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": pack_bits(masks)}
    image = store(web, syntax, Rows=5, Columns=3, NumberOfFrames=9, **bits)

    frames = web.parts(f"{path_of(image)}/frames/1,2,3,4,5,6,7,8,9", ANY_FRAME)

    assert frames == [pack_bits(mask, pad=False) for mask in masks]


@pytest.mark.parametrize(
    "syntax", [ImplicitVRLittleEndian, ExplicitVRBigEndian, DeflatedExplicitVRLittleEndian]
)
def test_every_bulk_data_uri_gives_its_value_in_little_endian(web, syntax):
    words = np.random.default_rng(0).integers(0, 2**16, 600 * 600).astype("<u2")
    stored = words.astype(">u2") if syntax == ExplicitVRBigEndian else words
    icon = Dataset()
    icon.add_new("RedPaletteColorLookupTableData", "OW", stored[:1000].tobytes())
    icon.add_new("BluePaletteColorLookupTableData", "OW", stored[:4].tobytes())
    long = {"EncapsulatedDocument": b"%PDF" * 50_000, "TextValue": "Lung. " * 20_000 + "End"}
    pixels = {"Rows": 600, "Columns": 600, "PixelData": stored.tobytes()}
    image = store(web, syntax, IconImageSequence=[Dataset(), icon], **long, **pixels)

    (metadata,) = web.http.get(f"{path_of(image)}/metadata").json()

    described = Dataset.from_json(metadata, lambda uri: bytes(web.client.retrieve_bulkdata(uri)[0]))
    for found in (described, dcmread(BytesIO(web.parts(path_of(image), DICOM)[0]))):
        assert found.PixelData == words.tobytes()
        assert found.IconImageSequence[1].RedPaletteColorLookupTableData == words[:1000].tobytes()
        assert found.IconImageSequence[1].BluePaletteColorLookupTableData == words[:4].tobytes()
        assert {key: found.get(key) for key in long} == long


@pytest.mark.parametrize(
    ("name", "folder"),
    [("chrH31.dcm", "charset_files"), ("chrRuss.dcm", "charset_files"), ("test-SR.dcm", "test_files")],
)
def test_metadata_holds_every_value_in_unicode(web, name, folder):
    _, image = store_sample(web, name, folder)

    (metadata,) = web.client.retrieve_study_metadata(image.StudyInstanceUID)

    described = Dataset.from_json(metadata, lambda uri: None)
    assert (described.SpecificCharacterSet, described.PatientName) == ("ISO_IR 192", image.PatientName)
    del described.AvailableTransferSyntaxUID, described.SpecificCharacterSet
    assert [v for v in values(described) if v[1]] == [v for v in values(image)[1:] if v[1]]


def test_broken_values_do_not_break_the_metadata(web, uid):
    image = tiny.dose_screen(uid, SliceLocation="12345", PatientWeight="7777", ImageType=["DERIVED", "", "X"])
    web.store(
        [tiny.as_bytes(image).replace(b"12345 ", b"1,2345").replace(b"DS\x04\x007777", b"DS\x04\x00NaN ")]
    )

    response = web.http.get(f"/studies/{uid}/metadata")

    (metadata,) = response.json()
    assert (metadata["00201041"], metadata["00101030"]) == ({"vr": "DS"}, {"vr": "DS"})
    assert metadata["00080008"]["Value"] == ["DERIVED", None, "X"]


def test_one_object_can_be_retrieved_without_multipart(web):
    image = store(web)

    assert web.http.get(path_of(image), params={"accept": "application/dicom"}).content == tiny.as_bytes(
        image
    )


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("/frames/0", 400), ("/frames/1,", 400), ("/frames/2", 404), ("/rendered", 404), ("9", 404),
        ("/bulk/00100010", 404), ("/bulk/00100010/0", 404), ("/bulk/..%2F..%2Fledger.sqlite", 404),
        ("/bulk/FFFFFFFFFF", 404), ("..", 400), ("%00", 400), ("%5Cx", 400), ("%2F..%2F..%2Flock", 404),
    ],
)  # fmt: skip
def test_missing_resources_and_path_characters_are_refused(web, ending, status):
    assert web.http.get(path_of(store(web)) + ending).status_code == status


def test_an_object_is_found_only_under_its_own_study_and_series(web):
    (study, series, instance), (other_study, other_series, _) = uids_of(store(web)), uids_of(store(web))

    for uids in [(other_study, series, instance), (study, other_series, instance)]:
        assert web.http.get("/studies/{}/series/{}/instances/{}".format(*uids)).status_code == 404


def test_a_missing_file_fails_the_response_and_is_not_silently_left_out(web, uid, monkeypatch):
    monkeypatch.setattr(wado, "CHUNK_BYTES", 1)  # so that the response begins before the last file is opened
    web.store(tiny.make_series(uid, slices=3))
    web.stored_files()[-1].unlink()

    assert web.http.get(f"/studies/{uid}").status_code == 410
    with pytest.raises(httpx.TransportError):
        web.http.get(f"/studies/{uid}/metadata")


def test_the_header_limit_applies_to_metadata_but_not_to_pixels_or_the_stored_object(web, monkeypatch):
    long_header = store(web, DeflatedExplicitVRLittleEndian, TextValue="x" * 2**17)
    large = store(web, DeflatedExplicitVRLittleEndian, size=512)
    monkeypatch.setattr("analyzers.dicom.stored_files.MAX_HEADER_BYTES", 2**16)

    assert [web.http.get(f"{path_of(each)}/metadata").status_code for each in (long_header, large)] == [
        500,
        200,
    ]
    assert web.parts(path_of(long_header), AS_STORED) == [tiny.as_bytes(long_header)]


def test_reads_are_audited_per_series_and_not_per_frame(web, uid):
    images = tiny.make_series(uid, slices=3)
    web.store(images)

    for image in images:
        web.client.retrieve_instance_frames(*uids_of(image), [1])
    web.parts(f"/studies/{uid}", DICOM)
    web.now += timedelta(hours=1)
    web.parts(f"/studies/{uid}", DICOM)

    reads = [(actor, detail) for actor, study_uid, detail in web.audit("read") if study_uid == uid]
    assert reads == [("viewer", f"Series {images[0].SeriesInstanceUID}"), *[("admin", "The whole study")] * 2]


@pytest.mark.slow
def test_a_client_that_stalls_is_disconnected_before_the_response_ends(make_web, uid):
    web = make_web()
    web.store([tiny.dose_screen(uid, size=4096)])
    web.reload(limits={"idle_seconds": 0.5}, web={"connections": 1})

    with web.http.stream("GET", f"/studies/{uid}") as response:
        wait_for(lambda: is_serving(web))
        with pytest.raises(httpx.TransportError):
            response.read()


def test_pixels_in_a_private_syntax_are_not_sent_as_little_endian(make_web, uid):
    web, image = make_web(), tiny.make_series(uid, slices=1)[0]
    image.PixelData = np.frombuffer(image.PixelData, "<i2").byteswap().tobytes()
    image.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    file = tiny.as_bytes(image).replace(b"1.2.840.10008.1.2\0", b"1.2.840.113619.5.2")  # GE's
    assert web.store([file]).status_code == 200
    answer = web.http.get(path_of(image) + "/frames/1", headers={"Accept": "application/octet-stream"})
    assert answer.status_code == 406


def test_a_truncated_resend_of_a_radiograph_does_not_replace_the_intact_one(make_web, uid):
    kind = {"SOPClassUID": DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    web, image = make_web(), tiny.make_series(uid, slices=1, **kind)[0]
    whole = tiny.as_bytes(image)
    assert web.store([whole]).status_code == 200
    status = web.store([whole[: whole.index(b"\x20\x00\x32\x00DS") + 10]]).status_code
    got = web.http.get(path_of(image), headers={"Accept": "application/dicom"}).content
    assert (status, len(got)) == (409, len(whole))
