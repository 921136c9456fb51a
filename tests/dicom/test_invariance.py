"""However a scan is stored, it reads as the same volume."""

import subprocess
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import JPEGLSLossless

from analyzers.dicom import decoding
from analyzers.dicom.stacks import read_volume
from analyzers.geometry import PlaneOrder
from tests.dicom import resave
from tests.dicom.resave import LOSSLESS_SYNTAXES, ORIENTATIONS, as_enhanced, reoriented, rescaled, save
from tests.dicom.scans import assert_is_the_clean_scan, densities, series, stack_in, stacks_in, volume_in

pytestmark = pytest.mark.filterwarnings("error")

RESCALES = [(1, -1024, False, 12), (1, 0, True, 12), (1, 0, True, 16), (0.5, -1100, False, 13)]
RESCALES += [(0.25, -8192, False, 16), (-1, 500, True, 14)]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    order=st.permutations(range(10)),
    numbers=st.permutations(range(10)),
    orientation=st.sampled_from(ORIENTATIONS),
    rescale=st.sampled_from(RESCALES),
    syntax=st.sampled_from(LOSSLESS_SYNTAXES),
    is_enhanced=st.booleans(),
)
def test_order_orientation_rescale_and_syntax_never_change_a_volume(
    order, numbers, orientation, rescale, syntax, is_enhanced
):
    slices = rescaled(reoriented(series(), orientation), *rescale)
    for image, number in zip(slices, numbers, strict=True):
        image.InstanceNumber = number
    slices = [slices[index] for index in order]
    with TemporaryDirectory() as folder:
        save(as_enhanced(slices) if is_enhanced else slices, folder, syntax)
        assert_is_the_clean_scan(volume_in(folder))


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_each_lossless_syntax_keeps_negative_values_and_is_not_lossy(tmp_path, syntax):
    save(rescaled(series(), bits_stored=12), tmp_path / "made")
    save(resave.load(tmp_path / "made"), tmp_path / "resaved", syntax)
    stack = stack_in(tmp_path / "resaved")
    assert not stack.is_lossy
    assert_is_the_clean_scan(read_volume(stack))


@pytest.mark.parametrize(
    "command", ["dcmcjpeg +e1", "dcmcjpeg +el +fs 1 -ot", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td"]
)
def test_enhanced_files_that_dcmtk_transcodes_read_the_same(tmp_path, command):
    [path] = save(as_enhanced(series()), tmp_path / "made")
    subprocess.run([*command.split(), "-e", path, tmp_path / "transcoded"], check=True)
    assert_is_the_clean_scan(volume_in(tmp_path / "transcoded"))


def test_frames_in_several_fragments_read_the_same(tmp_path):
    for path in save(series(), tmp_path, JPEGLSLossless):
        image = pydicom.dcmread(path)
        image.PixelData = encapsulate(list(generate_frames(image.PixelData)), 3, has_bot=False)
        image.save_as(path)
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_volume_can_be_mapped_back_to_the_stored_slices(tmp_path, orientation):
    paths = save(reoriented(series(), orientation), tmp_path)
    volume = volume_in(tmp_path)
    stored = PlaneOrder.of(volume.source.image_orientation).to_stored(volume.hu)
    assert [frame.path for frame in volume.source.frames] == paths
    np.testing.assert_array_equal(stored[3] + 1024, pydicom.dcmread(paths[3]).pixel_array)


@pytest.mark.parametrize(("position", "orientation"), [("HFP", 3), ("FFS", 2), ("FFP", 1), ("FFS", 0)])
def test_patient_position_does_not_flip_the_volume(tmp_path, position, orientation):
    save(reoriented(series(PatientPosition=position), orientation), tmp_path)
    assert stack_in(tmp_path).patient_position == position
    assert_is_the_clean_scan(volume_in(tmp_path))


@pytest.mark.filterwarnings("ignore:::highdicom")
@pytest.mark.parametrize("convert", [as_enhanced, resave.as_legacy_converted])
def test_a_multi_frame_file_gives_the_same_stack_as_single_frame_files(tmp_path, convert):
    save(convert(series()[::-1]), tmp_path)
    stack = stack_in(tmp_path)
    assert (stack.kernel, stack.thickness_mm, stack.is_original) == ("B30f", 2, True)
    assert sorted(frame.number for frame in stack.source.frames) == list(range(1, 11))
    assert_is_the_clean_scan(read_volume(stack))


def test_a_multi_frame_file_is_inflated_once(tmp_path, monkeypatch):
    save(as_enhanced(series()), tmp_path, pydicom.uid.DeflatedExplicitVRLittleEndian)
    calls, inflate = [], decoding.inflating_stream
    monkeypatch.setattr(decoding, "inflating_stream", lambda *given: calls.append(1) or inflate(*given))
    assert_is_the_clean_scan(volume_in(tmp_path))
    assert len(calls) == 1


def test_a_scan_in_two_multi_frame_files_is_one_stack(tmp_path):
    slices = series(SliceThickness=3)
    save(as_enhanced(slices[:4]) + as_enhanced(slices[4:]), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_two_acquisitions_in_one_multi_frame_file_are_two_stacks(tmp_path):
    save(as_enhanced(series(AcquisitionNumber=1) + series(densities(seed=1), AcquisitionNumber=2)), tmp_path)
    for seed, stack in zip((0, 1), stacks_in(tmp_path), strict=True):
        np.testing.assert_array_equal(read_volume(stack).hu, densities(seed=seed))
