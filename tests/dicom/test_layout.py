"""The grid comes from the positions of the slices."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from analyzers.dicom.layout import fit_steps
from analyzers.dicom.stacks import read_volume
from tests.dicom.resave import ORIENTATIONS, decimals, reoriented, save
from tests.dicom.scans import assert_is_the_clean_scan, densities, series, stack_in, volume_in

pytestmark = pytest.mark.filterwarnings("error")


def missing(volume):
    return [z for z, frame in enumerate(volume.source.frames) if frame is None]


def test_the_first_pixel_spacing_is_between_rows(tmp_path):
    save(series(PixelSpacing=[0.5, 2]), tmp_path)
    assert stack_in(tmp_path).grid.to_lps_mm((0, 10, 1)).tolist() == [-13, -7, 100]


def test_the_step_ignores_thickness_and_spacing_tags(tmp_path):
    save(series(SliceThickness=5, SpacingBetweenSlices=-7), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_positions_rounded_to_a_tenth_leave_no_gap(tmp_path):
    save(series(z_mm=np.round(0.625 * np.arange(41), 1), SliceThickness=0.625), tmp_path)
    volume = volume_in(tmp_path)
    assert (volume.grid.spacing_zyx_mm[0], missing(volume)) == (pytest.approx(0.625, abs=1e-3), [])
    np.testing.assert_array_equal(volume.hu, densities(41))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    step_mm=st.sampled_from([0.25, 0.3125, 0.45, 0.5, 0.625, 0.7, 0.75, 1, 1.25, 2.5, 5]),
    first_mm=st.floats(-2000, 2000),
    count=st.integers(100, 1500),
    places=st.sampled_from([1, 2, 6]),
    lost=st.sets(st.integers(1, 98), max_size=12),
)
@example(step_mm=0.5, first_mm=0.75, count=100, places=1, lost=set())
@example(step_mm=0.7, first_mm=-312.45, count=400, places=1, lost={5, 6, 50})
def test_the_step_is_found_despite_rounded_positions_and_lost_slices(step_mm, first_mm, count, places, lost):
    heights_mm = np.delete(np.round(first_mm + step_mm * np.arange(count), places), list(lost))
    steps = fit_steps(heights_mm)
    assert (steps.count, steps.step_mm) == (count, pytest.approx(step_mm, abs=1e-3))
    assert set(np.flatnonzero(~steps.nearest(heights_mm)[1])) == lost


def test_missing_slices_are_marked_and_filled_from_the_nearest(tmp_path):
    slices = series(densities(14))
    save(slices[:5] + slices[7:], tmp_path)
    volume = volume_in(tmp_path)
    assert missing(volume) == [5, 6]
    np.testing.assert_array_equal(volume.hu, densities(14)[[0, 1, 2, 3, 4, 4, 7, *range(7, 14)]])


def test_uneven_spacing_uses_the_most_common_step_and_marks_the_gaps(tmp_path):
    save(series(z_mm=[*range(0, 20, 2), 23, 28, 33, 38]), tmp_path)
    volume = volume_in(tmp_path)
    assert (volume.grid.shape_zyx[0], volume.grid.spacing_zyx_mm[0]) == (20, 2)
    assert missing(volume) == [10, 11, 12, 13, 15, 16, 17, 18]


def test_evenly_spaced_hrct_is_a_stack_without_gaps(tmp_path):
    save(series(z_mm=range(0, 100, 10), SliceThickness=1), tmp_path)
    stack = stack_in(tmp_path)
    assert (stack.grid.spacing_zyx_mm[0], stack.thickness_mm, missing(read_volume(stack))) == (10, 1, [])


@pytest.mark.parametrize("stray_mm", [-1e12, 400])
def test_a_far_stray_slice_does_not_stretch_the_grid(tmp_path, stray_mm):
    save(series() + series(z_mm=[stray_mm]), tmp_path)
    assert_is_the_clean_scan(volume_in(tmp_path))


def test_gantry_tilt_is_found_from_positions_even_if_the_tag_is_zero(tmp_path):
    cosines = decimals([1, 0, 0, 0, np.cos(np.radians(12)), -np.sin(np.radians(12))])
    save(series(ImageOrientationPatient=cosines, GantryDetectorTilt=0), tmp_path)
    assert "gantry tilt of 12.0°" in stack_in(tmp_path).defect


def test_a_stale_tilt_tag_and_jitter_in_the_cosines_are_ignored(tmp_path):
    slices = series(GantryDetectorTilt=15)
    slices[6].ImageOrientationPatient = [1, 1e-5, 0, -1e-5, 1, 0]
    save(slices, tmp_path)
    np.testing.assert_array_equal(volume_in(tmp_path).hu, densities())


def test_a_slice_shifted_sideways_is_a_defect(tmp_path):
    slices = series()
    slices[6].ImagePositionPatient[0] = -10
    save(slices, tmp_path)
    assert "shifted sideways against each other, by up to 5.0 mm" in stack_in(tmp_path).defect


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_slightly_oblique_stack_keeps_its_true_axes(tmp_path, orientation):
    x, y, z = Rotation.from_euler("xyz", (6, -4, 9), degrees=True).as_matrix()
    slices = series(ImageOrientationPatient=decimals([*x, *y]))
    for n, image in enumerate(slices):
        image.ImagePositionPatient = decimals(50 + 2 * n * z)
    save(reoriented(slices, orientation), tmp_path)
    volume = volume_in(tmp_path)
    expected = 50 + 9 * 2 * z + 30 * 0.7 * y + 20 * 0.9 * x
    np.testing.assert_allclose(volume.grid.to_lps_mm((9, 30, 20)), expected, atol=1e-4)
    np.testing.assert_array_equal(volume.hu, densities())
