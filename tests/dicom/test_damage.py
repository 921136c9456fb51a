"""A damaged file gives a clear reason, and never a shorter or a wrong scan."""

import random
import struct
import tracemalloc
from contextlib import suppress

import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from analyzers.dicom.instances import read_instance
from analyzers.dicom.part10 import UnreadableFileError
from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies, search_paths
from analyzers.errors import UnfitInputError
from analyzers.input_checks import MAX_HEADER_BYTES
from tests.dicom.resave import LOSSLESS_SYNTAXES, as_enhanced, save
from tests.dicom.scans import assert_is_the_clean_scan, series, stack_in, volume_in, why_passed_over

pytestmark = pytest.mark.filterwarnings("error")
CUT_SHORT = 'File "IM0009.dcm" is cut short or damaged.'


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLSLossless])
def test_a_file_cut_at_any_byte_is_reported_as_damaged(tmp_path, syntax):
    [path] = save(series()[:1], tmp_path, syntax)
    whole = path.read_bytes()
    end_of_series_uid = whole.index(b"1.2.3.2\0") + 8
    for keep in range(len(whole) - 1, -1, -1):
        with path.open("r+b") as file:
            file.truncate(keep)
        if keep >= end_of_series_uid:
            instance = read_instance(path)
            assert (instance.series_uid, instance.damage is None) == ("1.2.3.2", False)
        else:
            with pytest.raises(UnreadableFileError, match="IM0000") as refusal:
                read_instance(path)
            assert refusal.value.is_damaged


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_a_cut_last_slice_makes_its_series_unfit_and_no_other(tmp_path, syntax):
    cut(save(series(), tmp_path, syntax)[-1], -100)
    save(series(SeriesInstanceUID="1.2.3.3", SeriesNumber=3), tmp_path)
    [study] = find_studies([tmp_path])
    [broken, whole], _ = find_stacks(study)
    assert study.damaged == (CUT_SHORT,)
    assert whole.defect is None
    with pytest.raises(UnfitInputError, match=CUT_SHORT):
        read_volume(broken)


def test_a_slice_cut_before_its_position_makes_its_series_unfit(tmp_path):
    last = save(series(), tmp_path)[-1]
    cut(last, last.read_bytes().index(b"1.2.3.2\0") + 8)
    assert stack_in(tmp_path).defect == CUT_SHORT


@pytest.mark.parametrize("keep", [0, 50, 400])
def test_a_file_cut_before_its_series_uid_marks_the_study_in_its_folder_as_damaged(tmp_path, keep):
    cut(last := save(series(), tmp_path / "a")[-1], keep)
    save(series(StudyInstanceUID="1.2.4"), tmp_path / "b")
    found = search_paths([tmp_path])
    assert [study.damaged for study in found.studies] == [(found.unreadable[last],), ()]


def test_a_cut_copy_is_ignored_if_the_image_is_also_there_intact(tmp_path):
    slices = series()
    cut(save([*slices, slices[3]], tmp_path)[-1], -100)
    assert find_studies([tmp_path])[0].damaged == ()
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_a_multi_frame_file_cut_in_its_header_is_named_in_the_reason(tmp_path):
    [path] = save(as_enhanced(series()), tmp_path)
    cut(path, path.read_bytes().index(b"\xe0\x7f\x10\x00") - 50)
    assert why_passed_over(tmp_path) == 'File "IM0000.dcm" is cut short or damaged.'


def test_a_multi_frame_file_that_describes_too_few_frames_is_unfit(tmp_path):
    [enhanced] = as_enhanced(series())
    del enhanced.PerFrameFunctionalGroupsSequence[0]
    save([enhanced], tmp_path)
    assert "has 10 frames but describes 9" in stack_in(tmp_path).defect


@pytest.mark.parametrize("columns", [30, 40])
def test_pixels_that_do_not_fit_the_matrix_are_unfit(tmp_path, columns):
    save(series(Columns=columns), tmp_path)
    assert "pixels do not match its matrix" in stack_in(tmp_path).defect


def corrupt_frames(path, corrupt):
    image = pydicom.dcmread(path)
    image.PixelData = encapsulate([corrupt(frame) for frame in generate_frames(image.PixelData)])
    image.save_as(path)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES[4:], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("corrupt", [lambda frame: frame[: len(frame) // 2], lambda frame: frame[::-1]])
def test_the_reason_names_a_file_with_an_undecodable_frame(tmp_path, syntax, corrupt):
    corrupt_frames(save(series(), tmp_path, syntax)[4], corrupt)
    with pytest.raises(UnfitInputError, match=r'"IM0004\.dcm" has pixels that cannot be decoded'):
        volume_in(tmp_path)


def test_a_private_transfer_syntax_is_declined(tmp_path):
    for path in save(series(), tmp_path, uid.ImplicitVRLittleEndian):
        path.write_bytes(path.read_bytes().replace(b"1.2.840.10008.1.2\0", b"1.2.840.113619.5.2"))
    assert "transfer syntax 1.2.840.113619.5.2" in stack_in(tmp_path).defect


@pytest.mark.parametrize(("change", "problem"), [("unlink", "cannot be read"), ("cut", "changed while")])
def test_a_file_that_changes_after_its_header_was_read_is_declined(tmp_path, change, problem):
    path = save(series(), tmp_path)[4]
    stack = stack_in(tmp_path)
    path.unlink() if change == "unlink" else cut(path, -2)
    with pytest.raises(UnfitInputError, match=f'"IM0004.dcm" {problem}'):
        read_volume(stack)


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_flipped_header_bytes_raise_only_our_own_errors(tmp_path, is_enhanced):
    slices = series(SpecificCharacterSet="ISO_IR 100")
    path = save(as_enhanced(slices) if is_enhanced else slices, tmp_path)[0]
    whole, generator, volumes = path.read_bytes(), random.Random(0), []
    for _ in range(60):
        corrupted = bytearray(whole)
        corrupted[generator.randrange(128, whole.index(b"\xe0\x7f\x10\x00") + 12)] = generator.randrange(256)
        path.write_bytes(corrupted)
        for stack in (stack for study in find_studies([tmp_path]) for stack in find_stacks(study)[0]):
            with suppress(UnfitInputError):
                volumes.append(read_volume(stack))
    assert 0 < len(volumes) < 60


def peak_bytes_to_refuse(folder, reason):
    tracemalloc.start()
    try:
        with pytest.raises(UnfitInputError, match=reason):
            volume_in(folder)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("last_mm", "matrix", "reason"),
    [
        (1e3, 60_000, "matrix of 60000 × 60000 is past the limit"),
        (1e9, 512, "slices, past the limit of 10,000"),
        (2e3, 4096, "GiB, past the limit of 8 GiB"),
    ],
)
def test_a_scan_past_a_limit_is_refused_before_allocating(tmp_path, syntax, last_mm, matrix, reason):
    z_mm = [*range(8), *(last_mm - z for z in range(8))]
    save(series(z_mm=z_mm, Rows=matrix, Columns=matrix), tmp_path, syntax)
    assert peak_bytes_to_refuse(tmp_path, reason) < 2**24


def test_a_frame_that_claims_a_huge_size_is_not_decoded(tmp_path):
    size, huge = struct.pack(">HH", 33, 37), struct.pack(">HH", 30_000, 30_000)
    corrupt_frames(
        save(series(), tmp_path, uid.JPEGLSLossless)[4], lambda frame: frame.replace(size, huge, 1)
    )
    assert peak_bytes_to_refuse(tmp_path, "cannot be decoded") < 2**24


def test_a_deflated_header_is_inflated_no_further_than_the_limit(tmp_path):
    slices = series()
    slices[9].private_block(0x0029, "Acme", create=True).add_new(1, "OB", bytes(MAX_HEADER_BYTES))
    save(slices, tmp_path, uid.DeflatedExplicitVRLittleEndian)
    assert stack_in(tmp_path).defect == 'File "IM0009.dcm" has a header past the limit of 64 MiB.'
