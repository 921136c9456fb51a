from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK as sitk

from analyzers.ct.anatomy import looks_mirrored, why_header_is_wrong
from analyzers.ct.issues import Severity
from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import Study, find_studies
from analyzers.lungs.segmentation import find_lungs
from analyzers.pipeline import analyze
from analyzers.protocol import Options
from analyzers.volume_files import read_scan
from tests.chests import (
    StudyOnDisk,
    chest_of,
    cropped,
    painted,
)

WHOLE_CHESTS = ["lidc-0002", "lidc-1011-contrast", "lung1-001/ct", "kernels/soft", "consolidation"]


def turned(volume, order=(0, 1, 2), signs=(1, 1, 1)):
    """Return a copy whose voxels are flipped and reordered under the same axes."""
    hu = volume.hu[tuple(slice(None, None, sign) for sign in signs)].transpose(order).copy()
    spacing = tuple(volume.grid.spacing_zyx_mm[axis] for axis in order)
    return replace(volume, hu=hu, grid=replace(volume.grid, shape_zyx=hu.shape, spacing_zyx_mm=spacing))


def stretched(volume, factors_zyx):
    spacing = tuple(np.multiply(volume.grid.spacing_zyx_mm, factors_zyx).tolist())
    return replace(volume, grid=replace(volume.grid, spacing_zyx_mm=spacing))


def header_error(volume, *, with_lungs=False):
    """Finding the lungs is slow, and the check must also work where segmentation fails."""
    chest = chest_of(volume)
    return why_header_is_wrong(chest, find_lungs(chest) if with_lungs else None, volume.grid)


def is_mirrored(volume):
    lungs = find_lungs(chest_of(volume))
    return lungs is not None and looks_mirrored(lungs)


def as_image(volume):
    image = sitk.GetImageFromArray(volume.hu)
    image.SetSpacing(volume.grid.spacing_zyx_mm[::-1])
    image.SetOrigin(volume.grid.origin_lps_mm)
    return image


def assert_declined(path, words):
    study = Study.of_nifti(path) if path.is_file() else find_studies([path])[0]
    results = {result.analyzer: result for result in analyze(study, Options(force=True)).results}
    assert [name for name, result in results.items() if result.findings] == []
    assert words in results["lung_density"].reason


def real_scan(shared, name):
    path = shared / "data/ct" / name
    return read_scan(path) if path.is_file() else read_volume(find_stacks(find_studies([path])[0])[0][0])


@pytest.mark.parametrize(
    ("signs", "words"), [((-1, 1, 1), "upside down"), ((1, -1, -1), "back to front")], ids=["z", "half turn"]
)
def test_a_turned_nifti_file_is_declined_for_its_orientation(phantom, tmp_path, signs, words):
    sitk.WriteImage(as_image(turned(phantom.inspiration, signs=signs)), tmp_path / "ct.nii")
    assert_declined(tmp_path / "ct.nii", f"{words} for the orientation in the header")


def test_a_nifti_file_that_lost_its_spacing_is_declined_for_its_voxel_size(phantom, tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(phantom.inspiration.hu), tmp_path / "ct.nii")
    assert_declined(tmp_path / "ct.nii", "voxel size in the header, 1 × 1 × 1 mm")


def test_a_prone_patient_who_was_registered_as_supine_is_declined(phantom, tmp_path):
    StudyOnDisk(tmp_path).add(turned(phantom.inspiration, signs=(1, -1, -1)))
    assert_declined(tmp_path, "back to front for the orientation in the header")


@pytest.mark.parametrize(
    ("order", "signs", "words"),
    [
        ((0, 1, 2), (1, -1, 1), "back to front"),
        ((0, 1, 2), (-1, -1, 1), "upside down"),
        ((0, 2, 1), (1, 1, 1), "on its side"),
        ((1, 0, 2), (-1, 1, 1), "coronal or sagittal"),
        ((2, 0, 1), (-1, 1, 1), "coronal or sagittal"),
    ],
)
def test_the_message_says_how_an_expiration_is_turned(phantom, order, signs, words):
    assert words in header_error(turned(phantom.expiration, order, signs))


@pytest.mark.slow
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_every_orientation_but_the_true_one_and_its_mirror_is_declined(phantom, order):
    for signs in product((1, -1), repeat=3):
        why = header_error(turned(phantom.inspiration, order, signs), with_lungs=True)
        assert why is None if (order, signs[:2]) == ((0, 1, 2), (1, 1)) else "orientation" in why, signs


@pytest.mark.parametrize(
    ("factors_zyx", "voxel"),
    [
        ((2, 1, 1), "2 × 2 × 5 mm"),
        ((0.5, 1, 1), "2 × 2 × 1.25 mm"),
        ((1, 0.5, 0.5), "1 × 1 × 2.5 mm"),
        ((1, 1.5, 1.5), "3 × 3 × 2.5 mm"),
        ((0.1, 0.1, 0.1), "0.2 × 0.2 × 0.25 mm"),
        ((0.001, 0.001, 0.001), "0.002 × 0.002 × 0.0025 mm"),
    ],
)
def test_a_wrong_voxel_size_is_declined_and_the_message_gives_it(phantom, factors_zyx, voxel):
    assert f"voxel size in the header, {voxel}" in header_error(stretched(phantom.inspiration, factors_zyx))


def test_a_default_header_on_a_scanners_matrix_is_declined_though_the_lungs_are_plausible(phantom):
    hu = phantom.inspiration.hu.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    hu = np.pad(hu, [(0, 0), *((0, 512 - count) for count in hu.shape[1:])], constant_values=-1000)
    grid = replace(phantom.inspiration.grid, shape_zyx=hu.shape, spacing_zyx_mm=(1.0, 1.0, 1.0))
    chest = chest_of(replace(phantom.inspiration, hu=hu, grid=grid))
    assert why_header_is_wrong(chest, None, grid) is None
    assert "converter's default" in why_header_is_wrong(chest, None, replace(grid, origin_lps_mm=(0, 0, 0)))


@pytest.mark.parametrize(
    "factors_zyx",
    [(0.5, 0.5, 0.5), (1.15, 1.15, 1.15), (1.25, 0.9, 0.9), (0.8, 1.15, 1.1)],
    ids=["child", "large", "tall and thin", "short and broad"],
)
def test_a_patient_of_another_build_passes(phantom, factors_zyx):
    assert header_error(stretched(phantom.inspiration, factors_zyx)) is None


@pytest.mark.parametrize("disease", ["one lung", "dense bases", "effusions", "contrast and osteoporosis"])
def test_a_diseased_chest_passes(phantom, disease):
    volume, lungs = phantom.inspiration, phantom.lungs
    z, y, _ = np.indices(lungs.shape, sparse=True)
    middle_z, middle_y, _ = np.argwhere(lungs).mean(0)
    if disease == "contrast and osteoporosis":
        volume = painted(replace(volume, hu=volume.hu.clip(max=180)), phantom.blood, 450)
    else:
        dense = {"one lung": lungs == 1, "dense bases": z < middle_z, "effusions": y > middle_y}[disease]
        volume = painted(volume, dense & (lungs > 0), 20)
    assert header_error(volume) is None


@pytest.mark.parametrize("z", [slice(45), slice(100, None)], ids=["abdomen", "neck"])
def test_the_header_of_a_partial_chest_is_not_checked(phantom, z):
    assert header_error(cropped(phantom.inspiration, z=z)) is None


def test_a_mirrored_chest_gets_a_warning_and_a_true_one_does_not(phantom, examine):
    (issue,) = examine(turned(phantom.inspiration, signs=(1, 1, -1))).issues
    assert (issue.severity, "swap left and right" in issue.message) == (Severity.WARNING, True)
    assert not is_mirrored(phantom.inspiration)


@pytest.mark.real_scans
@pytest.mark.parametrize(
    "name",
    [*WHOLE_CHESTS, "kernels/sharp", "abdomen", "popi/inhale", "popi/exhale", "follow-up/baseline.nii.gz"],
)
def test_a_real_scan_passes_without_a_warning(shared, name):
    volume = real_scan(shared, name)
    assert (header_error(volume, with_lungs=True), is_mirrored(volume)) == (None, False)


@pytest.mark.real_scans
@pytest.mark.parametrize("name", WHOLE_CHESTS)
def test_a_real_chest_is_declined_when_turned_or_rescaled(shared, name):
    volume = real_scan(shared, name)
    for order, signs in (((0, 1, 2), (-1, 1, 1)), ((0, 1, 2), (1, -1, -1)), ((0, 2, 1), (1, 1, 1))):
        assert "orientation" in header_error(turned(volume, order, signs), with_lungs=True)
    for factors_zyx in ((2, 1, 1), (0.5, 1, 1), np.reciprocal(volume.grid.spacing_zyx_mm)):
        assert "voxel size" in header_error(stretched(volume, factors_zyx), with_lungs=True)
