"""NIfTI, NRRD and MetaImage files are read exactly, or declined with the cause."""

import gzip
import re
import struct

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from analyzers.dicom.studies import Study
from analyzers.errors import UnfitInputError
from analyzers.pipeline import analyze
from analyzers.volume_files import read_labels, read_scan
from analyzers.volume_headers import with_data_file
from tests.chests import cropped
from tests.dicom.scans import assert_has_the_phantoms_figures, why_declined

SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"]
PIXDIM, SCALING, UNITS, FORM_CODES, SROWS = 76, 112, 123, 252, 280  # offsets in a NIfTI-1 header


@pytest.fixture(scope="module")
def slab(phantom):
    return cropped(phantom.inspiration, z=slice(66, 72))


def write_image(volume, path, values=None, stored_as="LPS", compress=False):
    image = sitk.GetImageFromArray(volume.hu if values is None else values)
    image.SetSpacing(volume.grid.spacing_zyx_mm[::-1])
    image.SetOrigin(volume.grid.origin_lps_mm)
    sitk.WriteImage(sitk.DICOMOrient(image, stored_as), path, compress)
    return path


def patch_bytes(path, offset, layout, *values):
    stored = bytearray(path.read_bytes())
    struct.pack_into(layout, stored, offset, *values)
    path.write_bytes(stored)
    return path


def with_sform(path, matrix=None, codes=(1, 1), shift_mm=0):
    """Apply a matrix, in patient coordinates, to the axes of the sform alone."""
    sform = np.reshape(struct.unpack_from("<12f", path.read_bytes(), SROWS), (3, 4))
    sform[:, :3] = (np.eye(3) if matrix is None else matrix) @ sform[:, :3]
    sform[:, 3] += shift_mm
    return patch_bytes(patch_bytes(path, SROWS, "<12f", *sform.ravel()), FORM_CODES, "<2h", *codes)


def sheared(radians):
    return np.array([[1, 0, 0], [0, 1, radians], [0, 0, 1]])


def edit_header(path, pattern, replacement):
    edited, count = re.subn(pattern.encode(), replacement.encode(), path.read_bytes(), count=1)
    assert count == 1
    path.write_bytes(edited)
    return path


def results_of(path):
    return {result.analyzer: result for result in analyze(Study.of_nifti(path)).results}


def assert_reads_as(path, volume):
    found, corners = read_scan(path), [(0, 0, 0), volume.hu.shape]
    np.testing.assert_array_equal(found.hu, volume.hu)
    np.testing.assert_allclose(found.grid.to_lps_mm(corners), volume.grid.to_lps_mm(corners), atol=1e-2)


def assert_refused(path, words):
    with pytest.raises(UnfitInputError, match=re.escape(words)):
        read_scan(path)


@pytest.mark.parametrize("stored_as", ["LPS", "RAI", "SLA"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_scans_and_masks_are_read_in_every_format_and_voxel_order(slab, tmp_path, suffix, stored_as):
    assert_reads_as(write_image(slab, tmp_path / f"scan{suffix}", stored_as=stored_as, compress=True), slab)
    mask = (slab.hu < -900).astype(np.uint8)
    path = write_image(slab, tmp_path / f"mask{suffix}", mask, stored_as)
    np.testing.assert_array_equal(read_labels(path, slab.grid), mask)


def test_an_nrrd_scan_gives_the_true_figures(phantom, tmp_path):
    assert_has_the_phantoms_figures(
        results_of(write_image(phantom.inspiration, tmp_path / "ct.nrrd")), phantom
    )


def test_a_mirrored_sform_is_declined(phantom, tmp_path):
    path = with_sform(write_image(phantom.inspiration, tmp_path / "ct.nii"), np.diag([-1, 1, 1]))
    assert "a qform and an sform, which disagree on left and right." in why_declined(results_of(path))


@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (2, 1), (1, 4)])
@pytest.mark.parametrize(
    ("matrix", "directions"),
    [
        (np.diag([1, -1, 1]), "front and back."),
        (np.diag([1, 1, -1]), "head and feet."),
        (np.eye(3)[[1, 0, 2]], "left and right, and on front and back."),
    ],
)
def test_a_qform_and_sform_that_disagree_are_refused_in_scans_and_masks(
    slab, tmp_path, codes, matrix, directions
):
    path = with_sform(write_image(slab, tmp_path / "ct.nii"), matrix, codes)
    assert_refused(path, f"disagree on {directions}")
    with pytest.raises(UnfitInputError, match=directions):
        read_labels(path, slab.grid)


@pytest.mark.parametrize("stored_as", ["LPS", "RAS", "RAI", "PIL"])
def test_a_qform_or_sform_with_code_0_is_ignored(slab, tmp_path, stored_as):
    path = write_image(slab, tmp_path / "ct.nii", stored_as=stored_as)
    assert_reads_as(with_sform(path, np.diag([-1, 1, 1]), codes=(1, 0)), slab)
    patch_bytes(with_sform(path, np.diag([-1, 1, 1]), codes=(0, 2)), FORM_CODES + 4, "<3f", 0.6, 0, 0)
    assert_reads_as(path, slab)
    assert_refused(with_sform(path, codes=(0, 0)), "states no orientation")


@pytest.mark.parametrize("sform_code", [2, 4])
def test_an_alignment_to_a_template_does_not_resize_the_scan(slab, tmp_path, sform_code):
    alignment = 1.1 * Rotation.from_euler("xyz", (8, -5, 12), degrees=True).as_matrix() @ sheared(0.05)
    assert_reads_as(
        with_sform(write_image(slab, tmp_path / "ct.nii"), alignment, (1, sform_code), shift_mm=30), slab
    )


@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (0, 2)])
def test_two_voxel_sizes_are_refused(slab, tmp_path, codes):
    path = with_sform(write_image(slab, tmp_path / "ct.nii"), np.diag([1, 1, 2]), codes)
    assert_refused(path, "2 × 2 × 5 in its sform and 2 × 2 × 2.5 in its pixdim")


def test_axes_skewed_by_rounding_give_the_true_figures(phantom, tmp_path):
    path = with_sform(write_image(phantom.inspiration, tmp_path / "ct.nii"), sheared(3e-4), codes=(0, 2))
    assert_has_the_phantoms_figures(results_of(path), phantom)
    volume = read_scan(path)
    np.testing.assert_array_equal(volume.hu, phantom.inspiration.hu)
    np.testing.assert_allclose(np.inner(volume.grid.axes_lps, volume.grid.axes_lps), np.eye(3), atol=1e-9)


@pytest.mark.parametrize("codes", [(0, 2), (1, 1), (1, 2)])
def test_a_real_shear_is_refused_as_sheared(slab, tmp_path, codes):
    path = with_sform(write_image(slab, tmp_path / "ct.nii"), sheared(np.tan(np.radians(12))), codes)
    assert_refused(path, "is sheared: its axes are 12.0° from perpendicular")


def test_a_sheared_nrrd_is_refused_as_sheared(slab, tmp_path):
    assert_refused(
        edit_header(write_image(slab, tmp_path / "ct.nrrd"), r"\(0,0,2.5\)", "(0,0.5,2.5)"), "is sheared"
    )


def test_grey_levels_are_declined_as_not_in_hu(phantom, tmp_path):
    grey = np.interp(phantom.inspiration.hu, (-1000, 400), (0, 255)).astype(np.uint8)
    reason = why_declined(results_of(write_image(phantom.inspiration, tmp_path / "ct.nii", grey)))
    assert "is not in HU: its values run from 0 to 255" in reason


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda hu: np.interp(hu, (-1000, 400), (0, 1)), id="0 to 1"),
        pytest.param(lambda hu: np.interp(hu, (-1000, 400), (-128, 127)), id="signed bytes"),
        pytest.param(lambda hu: np.interp(hu, (-1000, 400), (0, 65535)), id="0 to 65535"),
        pytest.param(lambda hu: (hu - hu.mean()) / hu.std(), id="z-scores"),
        pytest.param(lambda hu: hu + 1024, id="stored values"),
        pytest.param(
            lambda hu: np.where(np.arange(hu.shape[2]) < 20, -976, hu + 1024), id="the same, padded"
        ),
        pytest.param(lambda hu: hu - 1024, id="intercept applied twice"),
        pytest.param(lambda hu: hu * 10, id="tenths"),
        pytest.param(lambda hu: hu.clip(-160, 240), id="soft-tissue window"),
    ],
)
def test_other_scales_are_refused_as_not_in_hu(slab, tmp_path, change):
    assert_refused(
        write_image(slab, tmp_path / "ct.nii", change(slab.hu.clip(-1024).astype(float))), "not in HU"
    )


def test_a_niftis_own_scaling_and_units_are_applied(slab, tmp_path):
    path = write_image(slab, tmp_path / "ct.nii", (2 * (slab.hu + 3000)).astype(np.uint16))
    patch_bytes(with_sform(path, codes=(1, 0)), SCALING, "<2f", 0.5, -3000)
    assert_reads_as(path, slab)
    patch_bytes(patch_bytes(path, UNITS, "B", 1), PIXDIM + 4, "<3f", 0.002, 0.002, 0.0025)
    assert read_scan(path).grid.spacing_zyx_mm == pytest.approx((2.5, 2, 2))


def test_values_that_are_not_numbers_are_padding(slab, tmp_path):
    values = slab.hu.astype(np.float32)
    values[:, :3] = np.nan
    assert (read_scan(write_image(slab, tmp_path / "ct.nii", values)).hu[:, :3] == -2048).all()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_is_cut_short_is_refused(slab, tmp_path, suffix, compress):
    path = write_image(slab, tmp_path / f"ct{suffix}", compress=compress)
    data_file = with_data_file(path)[-1]
    data_file.write_bytes(data_file.read_bytes()[:-500])
    assert_refused(path, "cut short")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".mhd"])
def test_damaged_compressed_voxels_are_refused(slab, tmp_path, suffix):
    path = write_image(slab, tmp_path / f"ct{suffix}", compress=True)
    data_file = with_data_file(path)[-1]
    patch_bytes(data_file, 20_000, "B", data_file.read_bytes()[20_000] ^ 4)
    assert_refused(path, "damaged")


def test_a_nifti_is_read_whether_or_not_its_name_says_gzip(slab, tmp_path):
    path = write_image(slab, tmp_path / "ct.nii")
    (tmp_path / "packed.nii").write_bytes(gzip.compress(path.read_bytes()))
    assert_reads_as(tmp_path / "packed.nii", slab)
    assert_reads_as(path.rename(tmp_path / "plain.nii.gz"), slab)


@pytest.mark.parametrize(("suffix", "field"), [(".nrrd", "sizes: "), (".mha", "DimSize = "), (".nii", None)])
def test_too_many_voxels_are_refused_from_the_header(slab, tmp_path, suffix, field):
    path = write_image(slab, tmp_path / f"ct{suffix}")
    edit_header(path, f"{field}.*", f"{field}2000 2000 2000") if field else patch_bytes(
        path, 42, "<3h", 2000, 2000, 2000
    )
    assert_refused(path, "has 8,000,000,000 voxels")


def test_an_nrrd_in_ras_space_keeps_left_and_right(slab, tmp_path):
    x, y, z = slab.grid.origin_lps_mm
    path = edit_header(
        write_image(slab, tmp_path / "ct.nrrd"), "left-posterior-superior", "right-anterior-superior"
    )
    edit_header(
        edit_header(path, r"\(2,0,0\) \(0,2,0\)", "(-2,0,0) (0,-2,0)"),
        "origin: .*",
        f"origin: ({-x},{-y},{z})",
    )
    assert_reads_as(path, slab)


@pytest.mark.parametrize(
    ("suffix", "pattern", "replacement", "words"),
    [
        (".nrrd", "space: .*", "space dimension: 3", "states no orientation"),
        (".nrrd", "space: .*", "space: scanner-xyz", "states no orientation"),
        (".nrrd", "space directions.*\n", "", "states no orientation"),
        (".nrrd", "kinds", 'space units: "cm" "cm" "cm"\nkinds', 'gives lengths in "cm"'),
        (".mha", "(?s)TransformMatrix.*?RAI\n", "", "states no orientation"),
        (".mha", "ElementSpacing.*\n", "", "states no voxel size"),
    ],
)
def test_a_text_header_must_state_its_geometry(slab, tmp_path, suffix, pattern, replacement, words):
    assert_refused(edit_header(write_image(slab, tmp_path / f"ct{suffix}"), pattern, replacement), words)


@pytest.mark.parametrize(
    "name", ["../ct.raw", "{elsewhere}/ct.raw", "link.raw", "LIST", "ct%d.raw 1 6 1", "gone"]
)
@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_a_detached_header_reads_only_a_file_beside_it(slab, tmp_path, suffix, name):
    (folder := tmp_path / "scan").mkdir()
    (folder / "link.raw").symlink_to(tmp_path / "ct.raw")
    path = write_image(slab, tmp_path / f"ct{suffix}").rename(folder / f"ct{suffix}")
    assert_refused(edit_header(path, "ct.raw", name.format(elsewhere=tmp_path)), "keeps its voxels in")
