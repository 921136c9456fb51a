import subprocess
import sys

import numpy as np
import pytest
import torch

from analyzers.geometry import Grid
from analyzers.registration.images import Interpolator, sample
from analyzers.registration.modes import AxisModes, bending_energy
from analyzers.registration.spline import Deformation, determinant, knots_mm
from analyzers.resampling import apply_per_axis

DOMAIN = Grid((21, 17, 25), (3.0, 3.0, 3.0), (-40.0, 10.0, 200.0))
SHEAR = torch.tensor([[0.8, 0.1, 0.0], [0.0, 0.9, 0.2], [0.05, 0.0, 1.1]])


def affine(matrix, expiratory_grid=DOMAIN, spacing_mm=14):
    knots = torch.meshgrid(*(knots_mm(extent, spacing_mm) for extent in DOMAIN.extent_zyx_mm), indexing="ij")
    return Deformation(
        torch.einsum("ab,bzyx->azyx", matrix, torch.stack(knots)), spacing_mm, DOMAIN, expiratory_grid
    )


def test_the_gradient_of_an_affine_map_is_its_matrix():
    gradient = affine(SHEAR).gradient(DOMAIN)
    assert torch.allclose(gradient.movedim((0, 1), (-1, -2)), SHEAR, atol=1e-4)
    assert torch.allclose(determinant(gradient), SHEAR.det(), atol=1e-4)


def test_finer_knots_keep_the_deformation():
    coarse = affine(SHEAR)
    coarse.control_mm.add_(torch.randn(coarse.control_mm.shape, generator=torch.Generator().manual_seed(0)))
    assert (coarse.refined(8).positions_mm(DOMAIN) - coarse.positions_mm(DOMAIN)).abs().max() < 0.1


def test_displacement_is_in_patient_coordinates_whatever_the_two_grids():
    # The expiratory grid is turned a quarter about z, so equal positions are not equal points.
    turned = Grid((9, 9, 9), (2.0, 1.0, 1.0), (5.0, -3.0, 190.0), ((0, 0, 1), (-1, 0, 0), (0, 1, 0)))
    displacement = affine(torch.eye(3), turned).displacement_lps_mm(DOMAIN)
    start, end = DOMAIN.to_lps_mm((2, 1, 4)), np.array([5 - 3, -3 + 12, 190 + 6])
    assert displacement[2, 1, 4] == pytest.approx(end - start, abs=1e-3)


def test_sampling_interpolates_at_millimetres_from_the_origin():
    grid = Grid((4, 5, 6), (2.0, 1.0, 0.5), (0.0, 0.0, 0.0))
    z, y, x = torch.meshgrid(*(torch.arange(float(n)) for n in grid.shape_zyx), indexing="ij")
    values = sample(100 * z + 10 * y + x, grid, torch.tensor([[3.0, 2.5, 1.25], [0, 0, 0], [6, 4, 2.5]]).T)
    assert values.tolist() == pytest.approx([177.5, 0, 345], abs=1e-3)


def test_the_interpolator_gives_the_values_and_gradients_of_grid_sample_even_beyond_the_edges():
    random, grid = torch.Generator().manual_seed(0), Grid((4, 5, 6), (1.0, 1.0, 1.0), (0.0, 0.0, 0.0))
    images = torch.rand(2, *grid.shape_zyx, generator=random)
    positions = 7 * torch.rand(3, 200, generator=random) - 1
    values, gradients = Interpolator(images).with_gradient(positions)
    for channel, image in enumerate(images):
        assert torch.allclose(values[channel], sample(image, grid, positions), atol=3e-3)
        for axis, step in enumerate(1e-3 * torch.eye(3)[..., None]):
            change = sample(image, grid, positions + step) - sample(image, grid, positions - step)
            assert (gradients[axis, channel] - change / 2e-3).abs().quantile(0.99) < 5e-3


def test_an_affine_map_has_no_bending_energy_and_a_parabola_has_its_squared_curvature():
    deformation = affine(SHEAR)
    modes = [AxisModes.of(deformation, axis, voxel_mm=1) for axis in range(3)]
    parabola = 0.05 * affine(torch.eye(3)).control_mm[:1].square()
    flat, bent = (
        apply_per_axis(control_mm, [axis.from_knots for axis in modes]).square()
        * bending_energy(modes, [1] * 3)
        for control_mm in (deformation.control_mm, parabola)
    )
    assert (flat.sum(), bent.sum()) == pytest.approx((0, 0.1**2), abs=1e-5)


def test_the_torch_core_imports_without_dicom_libraries_or_scipy():
    absent = ["pydicom", "highdicom", "pynetdicom", "SimpleITK", "scipy", "skimage"]
    core = "analyzers.registration.optimizer, analyzers.ct.prm"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({absent}); import {core}"],
        check=True,
    )
