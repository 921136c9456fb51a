"""The estimate of dense lung, on lesions of known size in the phantom."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

from analyzers.lungs.dense_lung import WEIGHTS
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.phantom.pair import SMALL, make_pair
from tests.chests import (
    ball,
    cropped,
    dense_lung_of,
    dice,
    painted,
    sides_of,
)


def dependent_layer(phantom, side, depth_mm=45):
    lung = phantom.lungs == side
    rows = np.arange(lung.shape[1])[:, None] * phantom.inspiration.grid.spacing_zyx_mm[1]
    return lung & (rows > rows[lung.any((0, 2))].max() - depth_mm)


def lateral_mass(phantom, radius_mm):
    """Return the part of the right lung that is near the middle of its lateral wall."""
    lung = phantom.lungs == RIGHT
    z, y, _ = np.argwhere(lung).mean(0).astype(int)
    return lung & ball(phantom.inspiration, (z, y, lung[z, y].argmax()), radius_mm)


def estimate(phantom, lesion, hu=35):
    return dense_lung_of(painted(phantom.inspiration, lesion, hu), phantom.lungs * ~lesion)


def volume_ml(phantom, mask):
    return np.count_nonzero(mask) * phantom.inspiration.grid.voxel_ml


def test_a_healthy_chest_has_none_on_either_breath(phantom):
    assert dense_lung_of(phantom.inspiration, phantom.lungs) is None
    assert dense_lung_of(phantom.expiration, phantom.expiratory_lungs) is None


@pytest.mark.parametrize("side", [RIGHT, LEFT])
def test_a_dependent_layer_is_found_on_its_side(phantom, side):
    lesion = dependent_layer(phantom, side)
    dense = estimate(phantom, lesion)
    assert dense.volumes_ml == {side: pytest.approx(volume_ml(phantom, lesion), rel=0.3)}
    assert dense.volumes_ml[side] == pytest.approx(volume_ml(phantom, dense.sides == side))
    assert dice(dense.sides == side, lesion) > 0.75
    assert not (dense.sides * phantom.lungs)[~lesion].any()


def test_a_mass_is_reported_only_above_100_ml(phantom):
    small, large = lateral_mass(phantom, 31), lateral_mass(phantom, 50)
    assert 50 < volume_ml(phantom, small) < 80
    assert estimate(phantom, small) is None
    assert estimate(phantom, large).volumes_ml == {RIGHT: pytest.approx(volume_ml(phantom, large), rel=0.2)}


@pytest.mark.parametrize("hu", [-1000, -100, 500], ids=["air", "fat", "bone"])
def test_only_soft_tissue_or_fluid_counts(phantom, hu):
    assert estimate(phantom, lateral_mass(phantom, 50), hu) is None


def test_a_mask_that_includes_the_lesion_leaves_nothing_out(phantom):
    assert dense_lung_of(painted(phantom.inspiration, lateral_mass(phantom, 50), 35), phantom.lungs) is None


@pytest.mark.parametrize("side", [RIGHT, LEFT])
def test_no_lung_is_invented_after_a_pneumonectomy(phantom, side):
    assert estimate(phantom, phantom.lungs == side, hu=15) is None


def test_lung_beyond_the_scan_range_is_not_dense(phantom):
    above = slice(int(np.argwhere(phantom.lungs)[:, 0].mean()) - 15, None)
    assert dense_lung_of(cropped(phantom.inspiration, above), phantom.lungs[above]) is None


@pytest.mark.slow
@pytest.mark.parametrize("lobe", [3, 4])
def test_no_lobe_is_invented_after_a_lobectomy(lobe):
    volume = make_pair(replace(SMALL, removed_lobe=lobe)).inspiration
    assert dense_lung_of(volume, sides_of(volume)) is None


def test_the_weights_credit_their_data():
    with safe_open(WEIGHTS, "pt") as weights:
        assert "TotalSegmentator" in weights.metadata()["credit"]
