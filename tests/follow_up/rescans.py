"""Simulated later scans of one person, made from a CT and its lung mask."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from analyzers.lungs.coarse import VOXEL_MM
from analyzers.lungs.segmentation import find_lungs
from analyzers.phantom.files import write_series
from analyzers.signature import chest_signature
from tests.chests import chest_of, results_in


def visit_of(volume, folder, date, **attributes):
    """Analyse a scan as a study of that date, and return its visit."""
    write_series(volume, folder, StudyDate=date, **attributes)
    return next(result.visit for result in results_in(folder).values() if result.visit)


def signature_of(volume):
    return chest_signature(find_lungs(chest_of(volume)).sides.numpy(), VOXEL_MM)


def with_hu(volume, hu):
    return replace(volume, hu=np.where(volume.hu < -2000, volume.hu, hu.round().clip(-1024)).astype(np.int16))


def with_noise(volume, noise_hu, seed=0):
    """Add noise that is correlated within a slice, as with a soft kernel."""
    noise = np.random.default_rng(seed).standard_normal(volume.hu.shape, np.float32)
    noise = ndimage.gaussian_filter(noise, (0, 0.7, 0.7))
    return with_hu(volume, volume.hu + noise * (noise_hu / noise[0].std()))


def with_breath(volume, lungs, ratio):
    """Multiply the lungs' volume by `ratio`, and keep their mass. The scan's noise keeps its size."""
    smooth = ndimage.gaussian_filter(volume.hu.astype(np.float32), (0, 1.5, 1.5))
    hu = volume.hu + lungs * (smooth.clip(max=-700) + 1000) * (1 / ratio - 1)
    spacing_mm = np.multiply(volume.grid.spacing_zyx_mm, ratio ** np.array((0.6, 0.27, 0.13)))
    return replace(with_hu(volume, hu), grid=replace(volume.grid, spacing_zyx_mm=tuple(spacing_mm.tolist())))


def with_emphysema(volume, lungs, points):
    """Destroy lobules until LAA-950 has risen by `points`."""
    random = np.random.default_rng(0)
    lobules = ndimage.gaussian_filter(random.random(np.array(lungs.shape) // 4 + 1), 0.7)
    field = lobules[np.ix_(*(np.arange(count) // 4 for count in lungs.shape))]
    spared = lungs & (volume.hu > -950) & (volume.hu < -750)
    destroyed = spared & (field > np.quantile(field[spared], 1 - points / 100 * lungs.sum() / spared.sum()))
    hu = volume.hu.copy()
    hu[destroyed] = random.normal(-980, 10, destroyed.sum())
    return replace(volume, hu=hu)


def sharpened(volume):
    hu = volume.hu.astype(np.float32)
    return with_hu(volume, 2 * hu - ndimage.gaussian_filter(hu, (0, 1, 1)))
