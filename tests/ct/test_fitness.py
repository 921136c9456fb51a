from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from analyzers.ct.breath import sign_of_expiration
from analyzers.ct.issues import Severity
from analyzers.ct.kernels import smoothed
from analyzers.geometry import PADDING_HU
from tests.chests import (
    chest_of,
    cropped,
    on_device,
    painted,
)

NOTE, WARNING, LIMIT, DEFECT = Severity


def assert_most_severe(scan, severity, words):
    assert (scan.issues[0].severity, words in scan.issues[0].message) == (severity, True), scan.issues


def lung_slices(phantom):
    return np.flatnonzero(phantom.lungs.any((1, 2)))


def test_both_phases_of_the_phantom_have_no_issues(phantom, examine):
    assert examine(phantom.inspiration).issues == examine(phantom.expiration).issues == []


@pytest.mark.parametrize(
    ("header", "severity", "words"),
    [
        ({"thickness_mm": 3}, WARNING, "3 mm thick"),
        ({"thickness_mm": 5}, WARNING, "5 mm thick"),
        ({"thickness_mm": 6}, LIMIT, "the limit is 5 mm"),
        ({"thickness_mm": 1}, LIMIT, "1 mm slices lie 2.5 mm apart"),
        ({"is_lossy": True}, LIMIT, "lossy"),
        ({"is_original": False}, WARNING, "derived"),
        ({"age_years": 17.9}, LIMIT, "under 18"),
        ({"age_years": None}, WARNING, "age is unknown"),
    ],
)
def test_header_values_give_an_issue(phantom, examine, header, severity, words):
    assert_most_severe(examine(phantom.inspiration, **header), severity, words)


def test_contrast_is_detected_from_the_blood_pool(phantom, examine):
    assert_most_severe(examine(painted(phantom.inspiration, phantom.blood, 120)), LIMIT, "contrast")


def test_lungs_cut_at_the_apex_are_a_defect(phantom, examine):
    scan = examine(cropped(phantom.inspiration, z=slice(lung_slices(phantom)[-12])))
    assert_most_severe(scan, DEFECT, "top of the scan range")


def test_lungs_cut_at_the_base_are_a_defect(phantom, examine):
    scan = examine(cropped(phantom.inspiration, z=slice(lung_slices(phantom)[20], None)))
    assert_most_severe(scan, DEFECT, "bottom of the scan range")


@pytest.mark.parametrize("depth_voxels", [3, 30])
def test_lungs_cut_by_the_field_of_view_are_a_defect(phantom, examine, depth_voxels):
    edge = np.flatnonzero(phantom.lungs.any((0, 1)))[depth_voxels]
    padded = painted(phantom.inspiration, np.arange(phantom.lungs.shape[2]) < edge, PADDING_HU, 0)
    assert_most_severe(examine(padded), DEFECT, "field of view")


def test_a_missing_slice_matters_only_within_the_lungs(phantom, examine):
    def without(z):
        frames = tuple(None if index == z else "frame" for index in range(len(phantom.lungs)))
        return examine(phantom.inspiration, source=replace(phantom.inspiration.source, frames=frames))

    assert_most_severe(without(lung_slices(phantom)[50]), DEFECT, "gap in the lungs: 1 slice is missing")
    assert without(1).issues == []


def test_a_single_lung_is_a_warning(phantom, examine):
    assert_most_severe(examine(painted(phantom.inspiration, phantom.lungs == 2, 20)), WARNING, "only one")


def test_a_soft_kernel_scan_is_not_smoothed(phantom, examine):
    textures = [examine(volume).texture for volume in (phantom.inspiration, phantom.expiration)]
    assert [(t.blur_for_sharpness_mm, t.blur_for_noise_mm) for t in textures] == [(0, 0), (0, 0)]


@pytest.mark.slow
def test_smoothing_a_noisy_scan_restores_its_laa950(phantom, examine):
    hu, lung = (values.repeat(2, 1).repeat(2, 2) for values in (phantom.inspiration.hu, phantom.lungs > 0))
    grid = replace(phantom.inspiration.grid, shape_zyx=hu.shape, spacing_zyx_mm=(2.5, 1.0, 1.0))
    soft = ndimage.gaussian_filter(hu.astype(np.float32), (0, 1, 1))
    harsh = soft + 60 * np.random.default_rng(0).standard_normal(soft.shape, np.float32)
    volume = replace(phantom.inspiration, hu=harsh.astype(np.int16), grid=grid)
    texture = examine(volume).texture
    blur_mm = max(texture.blur_for_sharpness_mm, texture.blur_for_noise_mm)
    softened = smoothed(on_device(volume), torch.from_numpy(lung), blur_mm).on_host()
    truth, before, after = (100 * np.mean(hu[lung] <= -950) for hu in (soft, harsh, softened.hu))
    assert before > truth + 5
    assert after == pytest.approx(truth, abs=1.5)


def test_bowel_gas_is_not_measured_as_lung(phantom, examine):
    gas = (phantom.lungs > 0) & (np.arange(phantom.lungs.shape[0]) % 16 > 0)[:, None, None]
    assert_most_severe(examine(painted(phantom.inspiration, gas, -995)), DEFECT, "pure gas")


def test_a_field_of_view_that_just_clears_the_lungs_is_enough(phantom, examine):
    edge = np.flatnonzero(phantom.lungs.any((0, 1)))[0] - 2
    assert (
        examine(painted(phantom.inspiration, np.arange(phantom.lungs.shape[2]) < edge, PADDING_HU, 0)).issues
        == []
    )


def test_end_stage_emphysema_is_not_taken_for_bowel_gas(phantom, examine):
    parenchyma = (phantom.lungs > 0) & (phantom.inspiration.hu < -750)
    assert examine(painted(phantom.inspiration, parenchyma, -985)).issues == []


def test_a_sabre_sheath_trachea_is_no_issue_and_no_sign_of_expiration(phantom, examine):
    above_carina = np.arange(len(phantom.lungs))[:, None, None] > lung_slices(phantom)[-25]
    trachea = phantom.airways & above_carina
    off_centre = np.abs(np.arange(trachea.shape[2]) - np.nonzero(trachea)[2].mean()) > 2
    scan = examine(painted(phantom.inspiration, trachea & off_centre, 30))
    assert (scan.issues, sign_of_expiration(scan.lungs)) == ([], None)


def test_a_patient_wider_than_the_field_of_view_is_no_issue(phantom, examine):
    outside = ~chest_of(phantom.inspiration).body.any(0).numpy()
    rows = np.flatnonzero(phantom.lungs.any((0, 2)))
    flanks = outside & np.isin(np.arange(len(outside)), rows[15:-5])[:, None]
    assert examine(painted(phantom.inspiration, flanks, -100, 40)).issues == []


def test_a_childs_chest_is_a_limit_whatever_age_is_stated(phantom, examine):
    grid = replace(phantom.inspiration.grid, spacing_zyx_mm=(1.5, 1.2, 1.2))
    assert_most_severe(
        examine(replace(phantom.inspiration, hu=phantom.inspiration.hu.copy(), grid=grid)), LIMIT, "child"
    )


@pytest.mark.slow
def test_pixels_wider_than_a_texture_patch_need_no_smoothing(phantom, examine):
    hu, grid = phantom.inspiration.hu[:, ::24, ::24].copy(), phantom.inspiration.grid
    grid = replace(grid, shape_zyx=hu.shape, spacing_zyx_mm=(2.5, 48, 48))
    texture = examine(replace(phantom.inspiration, hu=hu, grid=grid)).texture
    assert texture.blur_for_sharpness_mm == texture.blur_for_noise_mm == 0
