from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from analyzers.phantom.breathing import TABLE_SHIFT_MM
from analyzers.phantom.pair import SMALL, make_pair

TABLE_SHIFT_LPS_MM = TABLE_SHIFT_MM.numpy()[::-1]


@pytest.fixture(scope="module")
def sliding():
    """A healthy chest that breathes deeply."""
    return make_pair(replace(SMALL, seed=2, trapping_pct=0, emphysema_pct=0, diaphragm_mm=50, sliding=True))


@pytest.fixture(params=["phantom", "sliding"])
def pair(request):
    return request.getfixturevalue(request.param)


def hu_at(volume, points_lps_mm):
    return ndimage.map_coordinates(volume.hu, volume.grid.to_index_zyx(points_lps_mm).T, float, order=1)


def points_of(mask, volume):
    return volume.grid.to_lps_mm(np.argwhere(mask))


def test_the_small_phantoms_matrix_is_not_square_and_not_a_multiple_of_8(phantom):
    _, rows, columns = phantom.inspiration.hu.shape
    assert rows != columns
    assert rows * columns % 8


def test_the_right_lung_is_the_larger_and_lies_on_the_right(phantom):
    right, left = (points_of(phantom.lungs == side, phantom.inspiration) for side in (1, 2))
    assert right[:, 0].mean() < -50 < 50 < left[:, 0].mean()
    assert len(right) > 1.1 * len(left)
    assert phantom.truth["whole_lung"]["inspiratory_volume_l"] == pytest.approx(5.3, abs=0.2)


def test_the_lungs_lie_inside_the_scan_and_the_trachea_reaches_its_top(pair):
    for lungs in (pair.lungs, pair.expiratory_lungs):
        assert np.count_nonzero(lungs[5:-5, 5:-5, 5:-5]) == np.count_nonzero(lungs)
    assert pair.airways[-1].any()
    assert not pair.lungs[pair.airways].any()


def test_lung_and_blood_have_their_real_densities(phantom):
    assert np.median(phantom.inspiration.hu[phantom.prm == 1]) == pytest.approx(-860, abs=12)
    blood_pool = ndimage.binary_erosion(phantom.blood, iterations=2)
    assert phantom.inspiration.hu[blood_pool].mean() == pytest.approx(45, abs=2)


def test_the_lungs_keep_their_mass_as_they_shrink(pair):
    def mass(volume, lungs):
        clear_of_the_wall = ndimage.binary_erosion(lungs)
        return (volume.hu[clear_of_the_wall].mean() + 1000) * np.count_nonzero(lungs)

    assert np.count_nonzero(pair.expiratory_lungs) < 0.7 * np.count_nonzero(pair.lungs)
    inspiratory, expiratory = mass(pair.inspiration, pair.lungs), mass(pair.expiration, pair.expiratory_lungs)
    assert expiratory == pytest.approx(inspiratory, rel=0.04)


def test_landmarks_show_the_same_tissue_in_both_phases(pair):
    inspiratory = hu_at(pair.inspiration, pair.landmarks[:, :3])

    def match(error_mm):
        return np.corrcoef(inspiratory, hu_at(pair.expiration, pair.landmarks[:, 3:] + error_mm))[0, 1]

    assert match(0) > 0.7  # an expiratory voxel blurs together up to twice as much tissue
    assert match(0) > max(match(error_mm) for error_mm in np.r_[np.eye(3), -np.eye(3)])


def test_landmarks_lie_both_deep_and_close_to_the_pleura(phantom):
    grid = phantom.inspiration.grid
    depth_mm = ndimage.distance_transform_edt(phantom.lungs, grid.spacing_zyx_mm)
    depths_mm = depth_mm[tuple(grid.to_index_zyx(phantom.landmarks[:, :3]).round().astype(int).T)]
    assert depths_mm.min() > 0
    assert np.count_nonzero(depths_mm < 7) > 1000
    assert np.count_nonzero(depths_mm > 15) > 500


def test_the_diaphragm_rises_by_the_requested_distance(sliding):
    def right_dome_mm(volume, lungs):
        points = points_of(lungs, volume)
        return points[np.hypot(points[:, 0] + 54, points[:, 1] + 15) < 5, 2].min()

    inspiratory = right_dome_mm(sliding.inspiration, sliding.lungs)
    expiratory = right_dome_mm(sliding.expiration, sliding.expiratory_lungs) - TABLE_SHIFT_LPS_MM[2]
    assert expiratory - inspiratory == pytest.approx(50, abs=5)


def test_the_spine_stays_behind_only_when_the_lungs_slide(phantom, sliding):
    column = np.linspace((0, 50, -260), (0, 50, -120), 141)

    def discs_in_place(pair):
        profiles = hu_at(pair.inspiration, column), hu_at(pair.expiration, column + TABLE_SHIFT_LPS_MM)
        return np.corrcoef(*profiles)[0, 1]

    assert discs_in_place(sliding) > 0.8
    assert discs_in_place(phantom) < 0.5
    low = sliding.landmarks[sliding.landmarks[:, 2] < -200]
    assert (low[:, 5] - low[:, 2]).min() > 30


def test_the_amount_of_disease_is_near_the_target_and_greater_on_the_right(phantom):
    whole, right, left = (phantom.truth[region] for region in ("whole_lung", "right_lung", "left_lung"))
    assert whole["fsad_pct"] == pytest.approx(SMALL.trapping_pct, abs=3)
    assert whole["emphysema_pct"] == pytest.approx(SMALL.emphysema_pct, abs=3)
    assert right["fsad_pct"] > left["fsad_pct"] + 5
    assert right["emphysema_pct"] > left["emphysema_pct"] + 5


def test_emphysema_is_mostly_in_the_upper_half(phantom):
    middle_mm = np.median(points_of(phantom.lungs, phantom.inspiration)[:, 2])
    assert np.mean(points_of(phantom.prm == 3, phantom.inspiration)[:, 2] > middle_mm) > 0.75


def test_a_chest_without_disease_is_normal(sliding):
    assert sliding.truth["whole_lung"]["normal_pct"] > 99


def test_the_true_map_follows_the_median_filtered_inspiration(phantom):
    middle = len(phantom.prm) * 2 // 3
    filtered, prm = ndimage.median_filter(phantom.inspiration.hu[middle], 3), phantom.prm[middle]
    assert np.array_equal(prm > 0, (phantom.lungs[middle] > 0) & (filtered <= -500))
    assert np.array_equal(prm >= 3, (prm > 0) & (filtered <= -950))


def test_the_same_seed_gives_the_same_pair(phantom):
    again = make_pair(SMALL)
    assert np.array_equal(again.inspiration.hu, phantom.inspiration.hu)
    assert np.array_equal(again.expiration.hu, phantom.expiration.hu)
    assert np.array_equal(again.landmarks, phantom.landmarks)
