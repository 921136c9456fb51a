import numpy as np
import pytest
import torch
from scipy import ndimage

from analyzers.geometry import Box, Grid
from analyzers.resampling import resample

GRID = Grid((70, 150, 160), (2.0, 0.7, 0.7), (5.0, -20.0, 100.0))


@pytest.mark.parametrize(("spacing_mm", "blur_mm"), [(0.9, 0), (1.5, 0.7), (4.5, 3)])
def test_resampling_agrees_with_scipy(spacing_mm, blur_mm):
    values = np.random.default_rng(0).random(GRID.shape_zyx, np.float32)
    target = GRID.crop(Box(slice(10, 60), slice(30, 120), slice(25, 125))).with_spacing(spacing_mm)
    indices = GRID.to_index_zyx(target.to_lps_mm(np.moveaxis(np.indices(target.shape_zyx), 0, -1)))
    blurred = ndimage.gaussian_filter(values, np.divide(blur_mm, GRID.spacing_zyx_mm))
    expected = ndimage.map_coordinates(blurred, np.moveaxis(indices, -1, 0), order=1)

    np.testing.assert_allclose(resample(torch.from_numpy(values), GRID, target, blur_mm), expected, atol=3e-4)


def test_the_edge_repeats_beyond_the_source():
    ramp = torch.arange(160.0).expand(GRID.shape_zyx)
    wider = GRID.crop(Box(slice(0, 2), slice(0, 2), slice(-60, 220)))

    assert resample(ramp, GRID, wider)[0, 0].tolist() == pytest.approx(
        np.arange(-60, 220).clip(0, 159), abs=1e-3
    )
