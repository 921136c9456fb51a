from dataclasses import replace

import numpy as np
import pytest

from analyzers.lungs.fissures import Fissure
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.phantom.pair import SMALL, make_pair
from benchmarks import lobes as benchmark
from tests.chests import ball, lobes_found
from tools.lobes.maps import split_maps


@pytest.mark.slow
def test_the_phantoms_lobes_are_found_and_fill_the_lungs(phantom):
    found = lobes_found(phantom.inspiration, phantom.lungs)

    assert found.supported == set(Fissure)
    assert (benchmark.SIDE_OF_LOBE[found.labels] == phantom.lungs).all()
    assert benchmark.dice_by_lobe(found.labels, phantom.lobes).min() > 0.96


def test_a_lung_that_is_nearly_airless_gets_no_boundary_and_a_missing_one_no_figure(phantom):
    right = phantom.lungs == RIGHT
    sides = (right & ball(phantom.inspiration, np.argwhere(right).mean(0), 25)).astype(np.uint8)
    found = lobes_found(phantom.inspiration, sides)

    assert found.support == {Fissure.RIGHT_OBLIQUE: 0, Fissure.HORIZONTAL: 0}
    assert (found.labels == sides).all()


@pytest.mark.slow
@pytest.mark.parametrize("removed_lobe", [1, 2, 5])  # tests/ct has the other two
def test_after_a_lobectomy_only_a_real_fissure_is_supported(removed_lobe):
    phantom, side = make_pair(replace(SMALL, removed_lobe=removed_lobe)), benchmark.SIDE_OF_LOBE[removed_lobe]
    found = lobes_found(phantom.inspiration, phantom.lungs * (phantom.lungs == side))

    assert found.supported <= {Fissure.RIGHT_OBLIQUE}
    if found.supported:
        assert benchmark.dice_by_lobe(found.labels, phantom.lobes)[2] > 0.95


@pytest.mark.real_scans
@pytest.mark.parametrize("name", ["lidc-0002", "consolidation", "lidc-1011-contrast"])
def test_real_boundaries_lie_on_the_model_labelled_points(shared, name):
    ((volume, sides),) = benchmark.real_scans(name)
    found = lobes_found(volume, sides)

    assert found.supported == set(Fissure)
    medians_mm = list(map(np.median, benchmark.marked_distances_mm(name, found.labels, volume.grid).values()))
    assert len(medians_mm) == 3
    assert max(medians_mm) <= 2


@pytest.mark.real_scans
def test_the_kernel_does_not_change_the_lobes_and_one_real_lobe_is_not_divided(shared):
    scans = list(benchmark.real_scans("kernels"))
    results = [(lobes_found(volume, sides), volume.grid) for volume, sides in scans]
    assert benchmark.largest_volume_difference_pct(*results) <= 3

    lower_lobes = np.uint8([0, 0, 0, RIGHT, 0, LEFT])[results[0][0].labels]
    assert not lobes_found(scans[0][0], lower_lobes).supported


@pytest.mark.real_scans
def test_sixty_maps_are_kept_from_training(shared):
    training, test = split_maps(shared / "data")
    assert (len(training), len(test), set(training) & set(test)) == (289, 60, set())
