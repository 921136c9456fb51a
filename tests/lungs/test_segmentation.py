from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from analyzers.geometry import PADDING_HU
from analyzers.lungs.parts import divide_into_thirds
from analyzers.lungs.segmentation import LEFT, RIGHT, find_lungs
from tests.chests import (
    axes_mm,
    ball,
    chest_of,
    dice,
    painted,
    sides_of,
)


@pytest.fixture(scope="module")
def clean(phantom):
    return sides_of(phantom.inspiration)


def fraction_found(sides, mask):
    return np.count_nonzero(sides[mask]) / np.count_nonzero(mask)


def test_each_lung_is_found_on_its_own_side(phantom, clean):
    assert dice(clean == RIGHT, phantom.lungs == RIGHT) > 0.98
    assert dice(clean == LEFT, phantom.lungs == LEFT) > 0.98
    right_x, left_x = (phantom.inspiration.grid.to_lps_mm(np.argwhere(clean == s).mean(0))[0] for s in (1, 2))
    assert right_x < left_x


def test_the_trachea_and_main_bronchi_are_not_lung(phantom, clean):
    wide = ndimage.binary_opening(phantom.airways, np.ones((3, 4, 4)))
    assert fraction_found(clean, wide) < 0.02


def test_a_tracheostomy_changes_nothing(phantom, clean):
    scan = phantom.inspiration
    level = np.flatnonzero(phantom.lungs.any((1, 2)))[-1] + 2
    row, column = np.argwhere(phantom.airways[level]).mean(0)
    z, y, x = np.indices(scan.hu.shape, sparse=True)
    stoma = (abs(z - level) <= 2) & (abs(x - column) <= 3) & (y < row)
    assert dice(sides_of(painted(scan, stoma, -1000)) > 0, clean > 0) > 0.999


def test_a_bulla_as_dark_as_the_trachea_is_lung(phantom):
    voxels = np.argwhere(phantom.lungs == RIGHT)
    bulla = ball(phantom.inspiration, voxels[voxels[:, 0].argmax()], 50) & (phantom.lungs == RIGHT)
    assert fraction_found(sides_of(painted(phantom.inspiration, bulla, -1000)), bulla) > 0.98


def test_dense_dependent_lung_is_lung(phantom):
    lungs = phantom.expiratory_lungs > 0
    dependent = lungs & (np.arange(lungs.shape[1])[:, None] > np.percentile(np.nonzero(lungs)[1], 85))
    assert fraction_found(sides_of(painted(phantom.expiration, dependent, -330, 30)), dependent) > 0.9


def test_a_lung_far_denser_than_the_other_is_found(phantom):
    scan, left = phantom.inspiration, phantom.lungs == LEFT
    hu = np.where(left & (scan.hu < -700), scan.hu + 280, scan.hu)
    assert dice(sides_of(replace(scan, hu=hu)) == LEFT, left) > 0.95


def test_lungs_that_touch_are_separated(phantom):
    scan, (z, y, x) = phantom.inspiration, axes_mm(phantom.inspiration)
    centre_z, _, centre_x = np.argwhere(phantom.lungs).mean(0) * scan.grid.spacing_zyx_mm
    front_y = np.nonzero(phantom.lungs)[1].min() * scan.grid.spacing_zyx_mm[1]
    junction = (abs(x - centre_x) < 35) & (abs(y - front_y - 35) < 16) & (abs(z - centre_z - 40) < 30)
    sides = sides_of(painted(scan, junction & (scan.hu > -700), -870))
    assert fraction_found(sides, junction) > 0.95
    assert np.mean(sides[phantom.lungs > 0] == phantom.lungs[phantom.lungs > 0]) > 0.98


def test_a_single_lung_is_not_split_in_two(phantom):
    sides = sides_of(painted(phantom.inspiration, phantom.lungs == RIGHT, 20))
    assert not (sides == RIGHT).any()
    assert dice(sides == LEFT, phantom.lungs == LEFT) > 0.98


@pytest.mark.parametrize("side", [RIGHT, LEFT])
def test_bowel_against_the_diaphragm_is_not_lung(phantom, side):
    scan = phantom.inspiration
    _, row, column = np.argwhere(phantom.lungs == side).mean(0).astype(int)
    dome = np.flatnonzero(phantom.lungs[:, row, column])[0]
    bowel = ball(scan, (dome - 8, row, column), 45) & ~ndimage.binary_dilation(phantom.lungs)
    bowel &= np.arange(scan.hu.shape[2]) % 10 > 0  # haustra, which look like vessels
    assert fraction_found(sides_of(painted(scan, bowel, -1000)), bowel) < 0.02


def test_padding_is_never_lung(phantom):
    scan, (_, _, x) = phantom.inspiration, axes_mm(phantom.inspiration)
    beyond = np.broadcast_to(x < 30, scan.hu.shape)
    assert not sides_of(painted(scan, beyond, PADDING_HU, 0))[beyond].any()


@pytest.mark.parametrize("hu", [-1000, 40])
def test_a_uniform_scan_has_no_lungs(phantom, hu):
    assert find_lungs(chest_of(painted(phantom.inspiration, True, hu))) is None


def test_thirds_are_equal_in_volume_and_run_from_the_apex(phantom):
    thirds = divide_into_thirds(phantom.lungs)
    assert np.array_equal((thirds + 2) // 3, phantom.lungs)
    for labels in ((1, 2, 3), (4, 5, 6)):
        voxels = [np.nonzero(thirds == label)[0] for label in labels]
        assert [len(z) for z in voxels] == pytest.approx([len(voxels[0])] * 3, rel=0.05)
        assert voxels[0].min() > voxels[1].max() >= voxels[1].min() > voxels[2].max()


def test_a_small_lung_that_touches_a_large_one_keeps_its_side(phantom):
    scan, (z, y, x) = phantom.inspiration, axes_mm(phantom.inspiration)
    centre_z, _, centre_x = np.argwhere(phantom.lungs).mean(0) * scan.grid.spacing_zyx_mm
    front_y = np.nonzero(phantom.lungs)[1].min() * scan.grid.spacing_zyx_mm[1]
    junction = (abs(x - centre_x) < 45) & (abs(y - front_y - 45) < 20) & (abs(z - centre_z - 55) < 25)
    effusion = (phantom.lungs == LEFT) & (z < centre_z + 20)
    sides = sides_of(painted(painted(scan, effusion, 20), junction & (scan.hu > -700), -870))
    assert np.mean(sides[(phantom.lungs == LEFT) & ~effusion] == LEFT) > 0.9


def test_a_walled_bulla_on_the_diaphragm_is_lung(phantom):
    right = phantom.lungs == RIGHT
    _, row, column = np.argwhere(right).mean(0).astype(int)
    bulla = ball(phantom.inspiration, (np.flatnonzero(right[:, row, column])[0] + 3, row, column), 40) & right
    walled = painted(phantom.inspiration, ndimage.binary_dilation(bulla) & right, -420)
    assert fraction_found(sides_of(painted(walled, bulla, -995)), bulla) > 0.95


def test_a_hiatus_hernia_is_not_lung(phantom):
    scan, centre = phantom.inspiration, np.argwhere(phantom.lungs).mean(0) + np.array([-18, 5, 4])
    gas = ball(scan, centre, 34) & (np.arange(scan.hu.shape[2]) != int(centre[2]) + 9)  # with a fold
    assert fraction_found(sides_of(painted(painted(scan, ball(scan, centre, 39), 30), gas, -995)), gas) < 0.02
