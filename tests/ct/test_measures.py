from math import atan, hypot, pi

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from analyzers.ct import measures, prm, region_measures
from analyzers.ct.prm import deformation_indices, local_mechanics
from analyzers.geometry import Grid
from analyzers.registration.images import AlignedPair, TissueImage
from analyzers.registration.spline import Deformation, knots_mm


@pytest.mark.parametrize(
    ("inspiration_hu", "expiration_hu", "expected"),
    [
        (-949, -855.9, prm.NORMAL),
        (-949, -856, prm.FSAD),
        (-950, -856, prm.EMPHYSEMA),
        (-950, -855.9, prm.UNCLASSIFIED),
        (-500, -900, prm.FSAD),
        (-499, -900, prm.EXCLUDED),
    ],
)
def test_a_voxel_on_a_threshold_belongs_to_the_darker_class(inspiration_hu, expiration_hu, expected):
    assert prm.classify(torch.tensor([inspiration_hu]), torch.tensor([expiration_hu])) == expected


def test_the_median_filter_matches_scipy():
    hu = np.random.default_rng(0).integers(-1100, 300, (3, 17, 12), dtype=np.int16)
    assert np.array_equal(
        prm.median_3x3(torch.from_numpy(hu)), ndimage.median_filter(hu, (1, 3, 3), mode="nearest")
    )


def counts_of(voxels_by_hu):
    hu = np.repeat(np.array(list(voxels_by_hu), np.int16), list(voxels_by_hu.values()))
    return np.bincount(region_measures.bins_of(torch.from_numpy(hu)), minlength=len(region_measures.HU))


def test_inspiratory_measures_of_a_known_histogram():
    counts = counts_of({-1020: 4, -950: 6, -949: 5, -800: 75, -600: 3, -250: 2, -249: 4, 100: 1})
    air_voxels = 4 + (6 * 1005 + 5 * 1004 + 75 * 855 + 3 * 655 + 2 * 305 + 4 * 304) / 1055
    assert region_measures.inspiratory_measures(counts, voxel_ml=20) == pytest.approx(
        {
            measures.INSPIRATORY_VOLUME: 2,
            measures.LAA950: 10,
            measures.LAA910: 15,
            measures.PERC15: -949,
            measures.MEAN_DENSITY: -777.21,
            measures.HAA: 5,
            measures.TLC: air_voxels * 0.02,
        }
    )


def test_expiratory_measures_of_a_known_histogram():
    found = region_measures.expiratory_measures(counts_of({-856: 1, -855: 1, 55: 2}), voxel_ml=500)
    assert found == pytest.approx(
        {measures.EXPIRATORY_VOLUME: 2, measures.LAA856: 25, measures.FRC: 0.5 * 1821 / 1055}
    )


GENERAL_ROD, GENERAL_SLAB = (1.8 - 1.3) / 1.3, (1.3 - 1.1) / 1.1


@pytest.mark.parametrize(
    ("stretches", "jacobian", "adi", "sri"),
    [
        pytest.param((1.25, 1.25, 1.25), 1.25**3, 0, None, id="uniform"),
        pytest.param((1.5, 1.5, 1), 2.25, 0.5, 0, id="slab"),
        pytest.param((1, 1.6, 1), 1.6, 0.6, 1, id="rod"),
        pytest.param(
            (1.1, 1.8, 1.3),
            2.574,
            hypot(GENERAL_ROD, GENERAL_SLAB),
            atan(GENERAL_ROD / GENERAL_SLAB) / (pi / 2),
            id="general",
        ),
    ],
)
def test_mechanics_match_the_closed_forms(stretches, jacobian, adi, sri):
    """Through the spline, with the stretch along turned axes, and with a rotation after it."""
    before, after = torch.tensor(Rotation.random(2, rng=1).as_matrix(), dtype=torch.float32)
    matrix = after @ torch.diag(1 / torch.tensor(stretches)) @ before
    grid = Grid((24, 24, 24), (1.5, 1.5, 1.5), (0.0, 0.0, 0.0))
    knots = torch.stack(
        torch.meshgrid(*(knots_mm(extent, 8) for extent in grid.extent_zyx_mm), indexing="ij")
    )
    inhaled, exhaled = (
        TissueImage(torch.full(grid.shape_zyx, t), torch.ones(grid.shape_zyx), grid)
        for t in (0.1, 0.1 * jacobian)
    )
    deformation = Deformation(torch.einsum("ab,bzyx->azyx", matrix, knots), 8, grid, grid)

    found = local_mechanics(AlignedPair.of(inhaled, exhaled, deformation))

    expected = {
        measures.JACOBIAN: jacobian,
        measures.ADI: adi,
        measures.SRI: sri,
        measures.AIR_CHANGE: 1 - 1 / jacobian,
    }
    for measure, value in expected.items():
        assert value is None or found[measure].numpy() == pytest.approx(value, abs=1e-3), measure.key


def test_mechanics_agree_with_the_singular_values_of_random_gradients():
    gradient = torch.eye(3) + 0.15 * torch.randn(1000, 3, 3, generator=torch.Generator().manual_seed(0))
    least, middle, most = (1 / torch.linalg.svdvals(gradient)).T
    found = deformation_indices(gradient)
    assert torch.allclose(found[measures.JACOBIAN], least * middle * most, atol=1e-4)
    assert torch.allclose(found[measures.ADI], torch.hypot(most / middle - 1, middle / least - 1), atol=1e-4)


def test_a_collapsed_voxel_has_finite_mechanics():
    assert all(values.isfinite().all() for values in deformation_indices(torch.zeros(1, 3, 3)).values())
