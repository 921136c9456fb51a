import pytest
import torch

from analyzers.phantom.anatomy import shape_thorax
from analyzers.phantom.breathing import breathe
from analyzers.phantom.lattice import Lattice
from analyzers.phantom.lobes import Lobes
from analyzers.phantom.lung_tissue import choose_lobules

LATTICE = Lattice.spanning((-330, -140, -190), (44, 155, 190), (5, 5, 5))


@pytest.fixture(scope="module")
def chest():
    random = torch.Generator().manual_seed(3)
    thorax = shape_thorax(LATTICE, random, Lobes())
    diseased = choose_lobules(thorax, 30, random)
    return thorax.lungs < 0, diseased > 0, breathe(thorax, diseased, diaphragm_mm=50, sliding=True)


@pytest.fixture(scope="module")
def shrinkage(chest):
    moved = chest[2].to_expiration(LATTICE.points())
    return 1 / torch.stack(torch.gradient(moved, spacing=5, dim=(0, 1, 2)), -1).det()


def test_the_deformation_does_not_fold(shrinkage):
    assert 0.5 < shrinkage.min() < shrinkage.max() < 4


def test_healthy_lung_halves_while_trapped_lung_hardly_shrinks(chest, shrinkage):
    lungs, diseased, _ = chest
    assert shrinkage[lungs & ~diseased].median() == pytest.approx(2, abs=0.2)
    assert shrinkage[lungs & diseased].median() < 1.25


def test_the_forward_and_backward_fields_are_inverses(chest):
    lungs, _, breath = chest
    points = LATTICE.points()[lungs]
    assert (breath.to_inspiration(breath.to_expiration(points)) - points).norm(dim=1).mean() < 0.02


def test_sliding_makes_the_motion_discontinuous_at_the_pleura(chest):
    row = Lattice((-170.0, 20.0, -170.0), (1.0, 1.0, 0.25), (1, 1, 400))  # through the right chest wall
    (origins,) = chest[2].origins(row)
    *_, next_largest, largest = origins[0, 0, :, 0].diff().abs().sort().values
    assert largest > 40
    assert next_largest < 0.5
