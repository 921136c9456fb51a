from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from analyzers.phantom.anatomy import shape_thorax
from analyzers.phantom.lattice import Lattice
from analyzers.phantom.lobes import Lobes
from analyzers.phantom.lung_tissue import grow_trees
from analyzers.phantom.pair import LOBE_NAMES, SMALL, make_pair

LATTICE = Lattice.spanning((-300, -140, -190), (44, 155, 190), (6, 6, 6))
LOBE_REGIONS = [f"{name}_lobe" for name in LOBE_NAMES]
REAL_SHARES = (0.214, 0.088, 0.241, 0.251, 0.206)  # the mean of 39 real lobe maps


def grow(lobes):
    random = torch.Generator().manual_seed(1)
    thorax = shape_thorax(LATTICE, random, lobes)
    return thorax, grow_trees(thorax, random).vessels


def vessel_gaps_mm(lobes, vessels):
    """Return how far the wall of each vessel outside the hila lies from a fissure."""
    outer = vessels.where(vessels.end_mm[:, 2].abs() > 60)
    return lobes.locate(outer.end_mm, outer.end_mm[:, 2] > 0)[1] - outer.radius_mm


def lobe_voxels(thorax):
    lung = thorax.lungs < 0
    return thorax.lobes.locate(LATTICE.points()[lung], thorax.leftward[lung] > 0)[0].bincount(minlength=6)[1:]


def fissure_contrast_hu(pair, above, below):
    """Return the mean peak across a fissure, over the lung 3 slices to each side."""
    z, y, x = np.nonzero((pair.lobes[:-1] == below) & (pair.lobes[1:] == above))
    profiles = np.stack([pair.inspiration.hu[z + step, y, x] for step in (-3, 0, 1, 4)])
    return np.median(profiles[1:3].max(0) - profiles[[0, 3]].mean(0))


@pytest.fixture(scope="module")
def whole():
    return grow(Lobes())


def test_the_lobes_fill_their_lungs_in_real_shares(phantom):
    assert np.array_equal(np.array([0, 1, 1, 1, 2, 2])[phantom.lobes], phantom.lungs)
    volumes_l = np.array([phantom.truth[lobe]["inspiratory_volume_l"] for lobe in LOBE_REGIONS])
    assert volumes_l == pytest.approx(np.bincount(phantom.lobes.ravel())[1:] * 2.5 * 2 * 2 / 1e6)
    assert volumes_l / volumes_l.sum() == pytest.approx(REAL_SHARES, abs=0.015)


def test_the_middle_lobe_lies_in_front_and_the_lower_lobes_behind(phantom):
    z, y, _ = np.transpose(ndimage.center_of_mass(phantom.lungs > 0, phantom.lobes, range(1, 6)))
    assert min(z[0], z[3]) > max(z[1], z[2], z[4])
    assert y[1] < min(y[0], y[3]) < max(y[0], y[3]) < min(y[2], y[4])


def test_the_lobe_with_most_disease_collapses_least(phantom):
    lobes = [phantom.truth[lobe] for lobe in LOBE_REGIONS]
    kept = [lobe["expiratory_volume_l"] / lobe["inspiratory_volume_l"] for lobe in lobes]
    assert np.corrcoef(kept, [lobe["normal_pct"] for lobe in lobes])[0, 1] < -0.95


@pytest.mark.slow
def test_fissures_are_faint_lines_that_fade_on_thick_slices(phantom):
    thin = make_pair(replace(SMALL, spacing_zyx_mm=(1.25, 1.5, 1.5)))
    assert all(60 < fissure_contrast_hu(thin, *lobes) < 150 for lobes in ((1, 2), (1, 3), (2, 3), (4, 5)))
    assert fissure_contrast_hu(phantom, 1, 2) < 0.7 * fissure_contrast_hu(thin, 1, 2)


def test_vessels_come_close_to_the_fissures_and_never_touch_them(whole):
    gaps_mm = vessel_gaps_mm(Lobes(), whole[1])
    assert gaps_mm.min() > 1
    assert (gaps_mm < 6).sum() > 200


def test_without_a_horizontal_fissure_vessels_cross_its_place():
    fused = Lobes(horizontal_fissure=False)
    thorax, vessels = grow(fused)
    assert (lobe_voxels(thorax) > 0).tolist() == [True, False, True, True, True]
    assert vessel_gaps_mm(fused, vessels).min() > 1
    assert (vessel_gaps_mm(Lobes(), vessels) < 0).sum() > 100


@pytest.mark.parametrize("removed", range(1, 6))
def test_after_a_lobectomy_the_other_lobes_expand_in_a_smaller_lung(whole, removed):
    thorax, vessels = grow(Lobes(removed))
    before, after = lobe_voxels(whole[0]), lobe_voxels(thorax)
    side = slice(0, 3) if removed <= 3 else slice(3, 5)
    assert (after == 0).nonzero().tolist() == [[removed - 1]]
    assert 0.75 < after[side].sum() / before[side].sum() < (0.95 if removed == 2 else 0.9)
    assert (after > before)[side].sum() == len(after[side]) - 1
    assert vessel_gaps_mm(thorax.lobes, vessels).min() > 1
