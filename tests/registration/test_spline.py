import subprocess
import sys

import numpy as np
import pytest
import torch

from analyzers.geometry import Grid
from analyzers.registration.images import sample
from analyzers.registration.spline import Deformation, determinant, knots_mm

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


def test_the_torch_core_imports_without_dicom_libraries_or_scipy():
    absent = ["pydicom", "highdicom", "pynetdicom", "SimpleITK", "scipy", "skimage"]
    core = "analyzers.registration.optimizer, analyzers.ct.prm"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({absent}); import {core}"],
        check=True,
    )
