"""Small deflated files that inflate to gigabytes, read in a process whose memory is capped."""

import struct
import subprocess
import sys
import zlib
from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmwrite, uid
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from tests.radiograph.films import film

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")]

BLOCK_BYTES = 2**24
# The cap is 512 MiB above what the imports take, which depends on the number of cores.
PROGRAM = """
import resource, sys, time
from pathlib import Path
from types import SimpleNamespace
from analyzers.dicom.decoding import PixelFormat, read_all_frames
from analyzers.dicom.instances import read_instance
from analyzers.dicom.lobe_seg import read_lobe_seg
from analyzers.dicom.part10 import parse_file
from analyzers.errors import UnfitInputError
from analyzers.radiograph.reading import read_radiograph
from sr_templates.header import read_header

path = Path(sys.argv[1])
stack = SimpleNamespace(source=SimpleNamespace(uid="2.25.8"), frame_of_reference_uid="2.25.9")
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
start, parsed = time.process_time(), parse_file(path)
try:
    print(eval(sys.argv[2]))
except UnfitInputError as error:
    print(error)
print(time.process_time() - start)
"""
COUNT_FRAMES = "sum(1 for _ in read_all_frames(path, parsed.pixel_data, PixelFormat.of(parsed.header)))"
READ_SEG = "read_lobe_seg(read_instance(path), stack)"


def run_capped(expression, path):
    """Return the expression's value or the reason for refusing the file, and the CPU seconds taken."""
    done = subprocess.run([sys.executable, "-c", PROGRAM, path, expression], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-600:]
    answer, seconds = done.stdout.splitlines()
    return answer, float(seconds)


def write_deflated(path, image, pixel_bytes, more_header=b""):
    """Write `image` with that many zero bytes as its pixels, without holding them in memory."""
    del image.PixelData
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dcmwrite(whole := BytesIO(), image, enforce_file_format=True)
    meta_bytes = 144 + struct.unpack_from("<I", whole.getvalue(), 140)[0]
    header = DicomBytesIO()
    header.is_little_endian, header.is_implicit_VR = True, False
    write_dataset(header, image)
    header.write(more_header + struct.pack("<HH2s2xI", 0x7FE0, 0x10, b"OW", pixel_bytes))
    deflater = zlib.compressobj(wbits=-15)
    start, block = (
        deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH)  # a flushed block can be repeated
        for data in (header.getvalue(), bytes(BLOCK_BYTES))
    )
    count, rest = divmod(pixel_bytes, BLOCK_BYTES)
    end = deflater.compress(bytes(rest)) + deflater.flush()
    path.write_bytes(whole.getvalue()[:meta_bytes] + start + block * count + end)
    return path


def image_claiming(side_px, **attributes):
    return film(np.zeros((8, 8)), Rows=side_px, Columns=side_px, PatientID="P7", **attributes)


def seg_claiming(side_px, labels=("RUL", "RLL")):
    segments = [Dataset() for _ in labels]
    for number, (segment, label) in enumerate(zip(segments, labels, strict=True), 1):
        segment.SegmentNumber, segment.SegmentLabel = number, label
    identity = {"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG", "FrameOfReferenceUID": "2.25.9"}
    return image_claiming(side_px, SegmentSequence=segments, NumberOfFrames=1, **identity)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("read_header(path).text('PatientID')", "P7"),
        ("read_radiograph(read_instance(path), parsed.header)", "40000 × 40000, over the limit"),
    ],
    ids=["header", "pixels"],
)
def test_a_huge_radiograph_is_refused_and_its_patient_is_still_read(tmp_path, expression, expected):
    path = write_deflated(tmp_path / "image.dcm", image_claiming(40_000), 2 * 40_000**2)
    answer, seconds = run_capped(expression, path)

    assert expected in answer
    assert seconds < 2


@pytest.mark.parametrize(
    ("side_px", "labels", "expected"),
    [
        (40_000, ("RUL", "RLL"), "40000 × 40000 is past the limit"),
        (512, ("RUL", "RLL"), "pixels do not match its matrix"),
        (40_000, ("Liver", "Spleen"), "None"),
    ],
)
def test_a_huge_seg_is_not_inflated(tmp_path, side_px, labels, expected):
    path = write_deflated(tmp_path / "seg.dcm", seg_claiming(side_px, labels), 2 * 40_000**2)
    answer, seconds = run_capped(READ_SEG, path)

    assert expected in answer
    assert seconds < 2


def test_a_seg_whose_compressed_frame_claims_another_matrix_is_not_decoded(tmp_path):
    seg = seg_claiming(512)
    jpeg_ls = b"\xff\xd8\xff\xf7" + struct.pack(">HBHHB3B", 11, 16, 40_000, 40_000, 1, 1, 0x11, 0)
    seg.PixelData = encapsulate([jpeg_ls + b"\xff\xda\x00\x08\x01\x01\x00\x00\x00\x00\xff\xd9"])
    seg["PixelData"].VR, seg.file_meta.TransferSyntaxUID = "OB", uid.JPEGLSLossless
    dcmwrite(tmp_path / "seg.dcm", seg, enforce_file_format=True)

    assert "pixels do not match its matrix" in run_capped(READ_SEG, tmp_path / "seg.dcm")[0]


def test_deflated_frames_are_inflated_one_at_a_time(tmp_path):
    path = write_deflated(tmp_path / "image.dcm", image_claiming(2048, NumberOfFrames=80), 80 * 2 * 2048**2)

    assert run_capped(COUNT_FRAMES, path)[0] == "80"


def test_a_frame_with_hundreds_of_samples_to_a_pixel_is_refused(tmp_path):
    path = write_deflated(tmp_path / "image.dcm", image_claiming(2048, SamplesPerPixel=300), 600 * 2048**2)

    assert "has pixels in a form that cannot be read" in run_capped(COUNT_FRAMES, path)[0]


def test_a_header_of_millions_of_empty_items_is_refused(tmp_path):
    start = struct.pack("<HH2s2xI", 0x5200, 0x9230, b"SQ", 0xFFFFFFFF)
    empty_item, end = (struct.pack("<HHI", 0xFFFE, element, 0) for element in (0xE000, 0xE0DD))
    path = write_deflated(
        tmp_path / "image.dcm", image_claiming(8), 128, start + empty_item * 7_000_000 + end
    )
    answer, seconds = run_capped("parsed.header.text('PatientID'), parsed.problem", path)

    assert answer == str(("P7", "has a header past the limit of 500,000 sequence items"))
    assert seconds < 3
