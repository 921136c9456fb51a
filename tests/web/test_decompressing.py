"""WADO-RS decompresses lossless objects and frames, in another process."""

import subprocess
import tracemalloc
from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import ExplicitVRLittleEndian, RLELossless

from node.web.dicomweb import decompression
from tests.intake.test_arrivals import CRASHING_CODECS
from tests.node import tiny
from tests.peers import system_program
from tests.web.harness import AS_STORED, path_of
from tests.web.test_retrieving import DICOM, store_sample, values

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:pydicom")]

OCTETS = 'multipart/related; type="application/octet-stream"'
LOSSLESS = [
    "MR_small_RLE.dcm", "MR_small_jpeg_ls_lossless.dcm", "MR_small_jp2klossless.dcm", "SC_rgb_jpeg_gdcm.dcm",
    "SC_rgb_rle_2frame.dcm", "SC_rgb_rle_16bit_2frame.dcm", "examples_jpeg2k.dcm",
    "J2K_pixelrep_mismatch.dcm",
]  # fmt: skip


def rle_image(uid, size=16, frames=1, **attributes):
    """Each frame has the same compressed bytes."""
    image = tiny.dose_screen(uid, size=size)
    image.compress(RLELossless, generate_instance_uid=False)
    (frame,) = generate_frames(image.PixelData, number_of_frames=1)
    image.update({"PixelData": encapsulate([frame] * frames), "NumberOfFrames": frames} | attributes)
    return image


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_lossless_object_comes_by_default_with_the_pixels_that_pydicom_decodes(web, name):
    file, original = store_sample(web, name)
    path, count = path_of(original), int(original.get("NumberOfFrames", 1))

    (default,) = web.parts(path, DICOM)

    converted = dcmread(BytesIO(default))
    assert converted.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian
    if name != "SC_rgb_jpeg_gdcm.dcm":  # pydicom has no plugin for lossless JPEG here
        assert np.array_equal(converted.pixel_array, original.pixel_array)
    else:
        assert np.array_equal(converted.pixel_array, store_sample(web, "SC_rgb_rle.dcm")[1].pixel_array)
    if original.SamplesPerPixel == 3:
        original.PhotometricInterpretation, original.PlanarConfiguration = "RGB", 0
    assert values(converted) == values(original)
    assert web.parts(path, f"{DICOM}; transfer-syntax={ExplicitVRLittleEndian}") == [default]
    assert web.parts(path, AS_STORED) == [file]
    assert web.parts(f"{path}/bulk/7FE00010", OCTETS) == [converted.PixelData]
    assert web.parts(f"{path}/frames/{count}", OCTETS) == [
        converted.PixelData[-len(converted.PixelData) // count :]
    ]


@pytest.mark.parametrize("command", [["dcmcjpeg"], ["dcmcjpls"], ["dcmcjpls", "+in"], ["dcmcrle"]])
@pytest.mark.parametrize("colours", ["MONOCHROME2", "RGB", "YBR_FULL"])
def test_what_dcmtk_compressed_comes_back_with_the_same_bytes(web, uid, tmp_path, command, colours):
    image, random = tiny.dose_screen(uid), np.random.default_rng(0)
    if colours == "MONOCHROME2":
        pixels, bits = random.integers(-2048, 2048, (33, 35), np.int16), 12
    else:
        pixels, bits = random.integers(0, 256, (33, 35, 3), np.uint8), 8
    image.set_pixel_data(pixels, colours, bits, generate_instance_uid=False)
    (file := tmp_path / "image.dcm").write_bytes(tiny.as_bytes(image))
    subprocess.run([system_program(command[0]), *command[1:], file, file.with_stem("small")], check=True)
    web.store([file.with_stem("small").read_bytes()])

    converted = dcmread(BytesIO(web.parts(path_of(image), DICOM)[0]))

    if (command, colours) == (["dcmcjpeg"], "YBR_FULL"):  # a stated limit
        image = dcmread(file.with_stem("small"))
    assert (converted.PixelData, converted.PhotometricInterpretation) == (image.PixelData, colours)


def test_what_describes_the_compressed_form_is_left_out(web, uid):
    icon = Dataset()
    icon.add_new("PixelData", "OB", encapsulate([b"icon"]))
    icon["PixelData"].is_undefined_length = True
    image = rle_image(uid, IconImageSequence=[icon], ExtendedOffsetTable=bytes(8))
    web.store([image])

    converted = dcmread(BytesIO(web.parts(path_of(image), DICOM)[0]))

    assert ("IconImageSequence" in converted, "ExtendedOffsetTable" in converted) == (False, False)


@pytest.mark.parametrize(
    "claim", [{"Rows": 40_000, "Columns": 40_000}, {"NumberOfFrames": 10**8}, {"BitsAllocated": 32}]
)
def test_an_object_past_the_limits_comes_as_stored(web, uid, claim):
    web.store([image := rle_image(uid, **claim)])

    assert web.parts(path_of(image), DICOM) == [tiny.as_bytes(image)]


def test_an_object_that_lacks_a_frame_is_not_sent_short(web, uid):
    web.store([image := rle_image(uid, frames=2, NumberOfFrames=3)])

    assert web.http.get(path_of(image)).status_code == 500


def test_a_long_object_is_decompressed_a_frame_at_a_time(web, uid):
    web.store([image := rle_image(uid, size=512, frames=200)])

    tracemalloc.start()
    try:
        with web.http.stream("GET", path_of(image)) as response:
            size_bytes = sum(map(len, response.iter_raw()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert size_bytes > 100 * 2**20 > 10 * peak_bytes


def test_a_codec_that_crashes_fails_only_that_request(web, uid, tmp_path, monkeypatch):
    web.store([image := rle_image(uid)])
    monkeypatch.setattr(decompression, "codecs", decompression.CodecProcess())
    (tmp_path / "imagecodecs.py").write_text(CRASHING_CODECS)
    monkeypatch.syspath_prepend(tmp_path)  # for the processes that start from now on

    response = web.http.get(path_of(image))

    assert (response.status_code, "transfer-syntax=*" in response.text) == (500, True)
    (tmp_path / "imagecodecs.py").unlink()
    assert web.http.get(path_of(image)).status_code == 200
