"""Emphysema, bullae and fibrosis are measured. Pleural air and expirations are not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from analyzers.ct.breath import sign_of_expiration
from analyzers.results import Status
from tests.chests import (
    StudyOnDisk,
    ball,
    painted,
    results_in,
)

VOXEL_ML = 0.01


@pytest.fixture(scope="module")
def depth_mm(phantom):
    return ndimage.distance_transform_edt(phantom.lungs > 0, phantom.inspiration.grid.spacing_zyx_mm)


@pytest.fixture(scope="module")
def height(phantom):
    """From 0 at the base of the lungs to 1 at the apex, by volume."""
    areas = np.count_nonzero(phantom.lungs, (1, 2))
    return (areas.cumsum() / areas.sum())[:, None, None]


@pytest.fixture(scope="module")
def parenchyma(phantom):
    return (phantom.lungs > 0) & ~phantom.blood & (phantom.inspiration.hu < -700)


def lowest(values, mask, volume_ml):
    """Return the part of a mask, of this volume, that has the lowest values."""
    values = np.broadcast_to(values, mask.shape)
    return mask & (values <= np.sort(values[mask])[round(volume_ml / VOXEL_ML)])


@pytest.fixture(scope="module")
def pleural_spaces(phantom, depth_mm, height):
    left, y_mm = phantom.lungs == 2, 2.0 * np.arange(phantom.lungs.shape[1])[:, None]
    return {
        "anterior crescent": lowest(depth_mm + 0.3 * y_mm, left, 150),
        "apical crescent": lowest(depth_mm - 60 * height, left, 150),
        "flat anterior layer": lowest(y_mm + 0.01 * depth_mm, left, 150),
        "large": left & ~np.roll(left, (-4, 10, -5), (0, 1, 2)),
    }


def true_percent(phantom, hu, lowest_hu, highest_hu):
    lung_hu = hu[phantom.lungs > 0]
    return 100 * np.mean((lung_hu >= lowest_hu) & (lung_hu <= highest_hu))


def test_subpleural_emphysema_is_measured(phantom, analyze_variant, parenchyma, depth_mm, height):
    loss = 0.9 * ((17 - depth_mm) / 6).clip(0, 1) * parenchyma * (height > 0.7)
    hu = np.rint(phantom.inspiration.hu - loss * (phantom.inspiration.hu + 1000)).astype(np.int16)
    result = analyze_variant(hu)["lung_density"]
    laa_pct = result.measurements["whole_lung"]["laa950_pct"]
    assert laa_pct == pytest.approx(true_percent(phantom, hu, -2000, -950), abs=0.5)
    assert "predominates in the right upper lobe" in result.findings.summary


@pytest.mark.parametrize(("thickness_mm", "description"), [(22, "HRCT INSPIRATION"), (13, "Chest")])
def test_basal_fibrosis_is_measured_and_not_called_an_expiration(
    phantom, analyze_variant, parenchyma, depth_mm, height, thickness_mm, description
):
    hu, rind = phantom.inspiration.hu.copy(), parenchyma & (depth_mm < thickness_mm) & (height < 0.65)
    hu[rind] += np.random.default_rng(0).choice(np.int16([170, 170, 450]), rind.sum())
    result = analyze_variant(hu, SeriesDescription=description)["lung_density"]
    haa_pct = result.measurements["whole_lung"]["haa_pct"]
    assert haa_pct == pytest.approx(true_percent(phantom, hu, -600, -250), abs=1.5)
    where = result.findings.summary.partition("High-attenuation lung predominates in")[2]
    assert [lobe in where for lobe in ("right lower lobe", "left lower lobe", "upper")] == [True, True, False]
    assert "expiration" not in " ".join([result.findings.summary, *result.warnings])


def test_pneumonia_of_one_lung_is_no_sign_of_expiration(phantom, examine, parenchyma):
    scan = examine(painted(phantom.inspiration, parenchyma & (phantom.lungs == 1), -620, 60))
    assert sign_of_expiration(scan.lungs) is None


def test_lungs_that_are_dense_throughout_leave_the_breath_in_doubt(phantom, examine, parenchyma):
    scan = examine(painted(phantom.inspiration, parenchyma, -700))
    assert "denser than" in sign_of_expiration(scan.lungs, "Inspiration")


def test_an_expiration_is_recognised_without_a_flat_trachea(phantom, examine):
    lungs = examine(phantom.expiration).lungs
    assert "denser than" in sign_of_expiration(
        replace(lungs, trachea=torch.zeros_like(lungs.trachea)), "Insp"
    )


@pytest.mark.parametrize("shape", ["anterior crescent", "apical crescent", "flat anterior layer", "large"])
def test_pleural_air_is_found_and_taken_out_of_the_lung(phantom, examine, pleural_spaces, shape):
    space = pleural_spaces[shape]
    lungs = examine(painted(phantom.inspiration, space, -998)).lungs
    assert lungs.pleural_air_ml == pytest.approx(space.sum() * VOXEL_ML, rel=0.35)
    assert lungs.volume_l == pytest.approx(
        np.count_nonzero(phantom.lungs * ~space) * VOXEL_ML / 1000, rel=0.04
    )


def test_pleural_air_is_found_where_scatter_raises_all_air(phantom, examine, pleural_spaces):
    air = pleural_spaces["anterior crescent"] | phantom.airways
    assert examine(painted(phantom.inspiration, air, -970)).lungs.pleural_air_ml > 100


def test_the_air_around_a_wholly_collapsed_lung_is_found(phantom, examine):
    assert (
        examine(
            painted(phantom.inspiration, ndimage.binary_closing(phantom.lungs == 2, iterations=2), -998)
        ).lungs.pleural_air_ml
        > 2000
    )


def test_a_pneumothorax_gets_no_density_even_when_forced(phantom, analyze_variant, pleural_spaces):
    results = analyze_variant(
        painted(phantom.inspiration, pleural_spaces["apical crescent"], -998).hu, {"force": True}
    )
    assert results["lung_density"].status is Status.DECLINED
    assert "air without vessels lines the chest wall" in results["lung_volumes"].findings.summary


def test_pleural_air_in_one_series_rules_out_density_from_another(phantom, pleural_spaces, tmp_path):
    study = StudyOnDisk(tmp_path)
    study.add(phantom.inspiration, SeriesInstanceUID="1.2.3")
    study.add(
        painted(phantom.inspiration, pleural_spaces["apical crescent"], -998), SeriesInstanceUID="1.2.4"
    )
    results = results_in(tmp_path)
    assert results["lung_density"].status is Status.DECLINED
    assert results["lung_volumes"].inputs["inspiration"].uid == "1.2.4"
    assert "Have a radiologist look" in results["lung_volumes"].warnings[0]


def test_an_expiration_with_fibrosis_is_still_an_expiration(phantom, examine):
    lungs, hu = phantom.expiratory_lungs > 0, phantom.expiration.hu.copy()
    depth_mm, areas = ndimage.distance_transform_edt(lungs, (2.5, 2, 2)), np.count_nonzero(lungs, (1, 2))
    hu[lungs & (hu < -600) & (depth_mm < 12) & (areas.cumsum() < 0.65 * areas.sum())[:, None, None]] += 250
    found = examine(replace(phantom.expiration, hu=hu)).lungs
    assert "denser than" in sign_of_expiration(replace(found, trachea=torch.zeros_like(found.trachea)))


@pytest.mark.parametrize("axis", [0, 2])
def test_a_bulla_is_lung(phantom, examine, axis):
    right = phantom.lungs == 1
    voxels = np.argwhere(right)
    centre = voxels[voxels[:, 0].argmax()] - (6, 0, 0) if axis == 0 else voxels[voxels[:, 2].argmin()]
    assert (
        examine(painted(phantom.inspiration, right & ball(phantom.inspiration, centre, 45), -998)).issues
        == []
    )
