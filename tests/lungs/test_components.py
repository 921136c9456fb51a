"""The torch morphology, components and watershed, against scipy and scikit-image."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import segmentation

from analyzers import masks
from analyzers.lungs.components import Components, fill_holes_by_slice, watershed

SHAPE = (14, 33, 27)
IN_SLICE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def noise(seed=0, sigma=0.8):
    return ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(SHAPE, np.float32), sigma)


@pytest.mark.parametrize("by_slice", [False, True])
@pytest.mark.parametrize(
    "above", [-9, -0.1, 0.1, 0.3, 9], ids=["full", "dense", "tangled", "specks", "empty"]
)
def test_components_match_scipy(above, by_slice):
    mask, other = noise() > above, noise(1) > 0
    labels, count = ndimage.label(mask, IN_SLICE if by_slice else None)
    found = Components(torch.from_numpy(mask), by_slice=by_slice)

    assert found.sizes.tolist() == np.bincount(labels[mask])[1:].tolist()
    assert (
        found.voxels_in(torch.from_numpy(other)).tolist()
        == np.bincount(labels[other], None, count + 1)[1:].tolist()
    )
    assert list(map(found.box, range(count))) == ndimage.find_objects(labels)
    assert np.array_equal(found.mask(torch.arange(count) % 2 == 0), labels % 2 == 1)


def test_holes_are_filled_as_scipy_fills_them():
    mask = noise() > -0.1
    expected = ndimage.binary_fill_holes(mask, IN_SLICE)
    assert (expected != mask).any()
    assert np.array_equal(fill_holes_by_slice(torch.from_numpy(mask)), expected)


def test_morphology_matches_scipy():
    values = noise()
    mask = torch.from_numpy(values > 0.3)
    assert np.array_equal(masks.dilate(mask, 2), ndimage.binary_dilation(mask, iterations=2))
    assert np.array_equal(masks.from_first(mask, 1), np.logical_or.accumulate(mask.numpy(), 1))
    assert np.array_equal(masks.up_to_last(mask, 0), np.logical_or.accumulate(mask.numpy()[::-1], 0)[::-1])
    assert masks.box_around(mask[:3, 5:9]) == ndimage.find_objects(mask[:3, 5:9].int().numpy())[0]
    means = masks.window_sums(torch.from_numpy(values), 5) / 125
    np.testing.assert_allclose(means, ndimage.uniform_filter(values, 5), atol=1e-6)


def test_the_watershed_matches_scikit_image():
    hu, mask, seeds = 4000 * noise(sigma=2.5) - 500, noise(1) > -0.2, np.zeros(SHAPE, np.uint8)
    seeds[hu == ndimage.minimum_filter(hu, 9)] = 1
    seeds *= mask * (1 + np.arange(seeds.size).reshape(SHAPE) % 4).astype(np.uint8)
    expected = segmentation.watershed(hu, seeds, mask=mask)
    found = watershed(*map(torch.from_numpy, (hu, seeds, mask))).numpy()

    assert len(np.unique(expected)) == 5
    assert np.array_equal(found > 0, expected > 0)
    assert np.mean(found == expected) > 0.97  # a voxel on a ridge can join either side


def test_two_seeds_meet_at_the_wall_between_them_however_far_each_is():
    hu, seeds = torch.full((3, 4, 40), -900.0), torch.zeros(3, 4, 40, dtype=torch.uint8)
    hu[..., 5], seeds[0, 0, 0], seeds[2, 3, 39] = -700, 1, 2
    found = watershed(hu, seeds, torch.ones_like(seeds, dtype=torch.bool))
    assert (found[..., :5] == 1).all()
    assert (found[..., 6:] == 2).all()
