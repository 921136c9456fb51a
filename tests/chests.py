"""Helpers that alter a phantom's scans, write them as a study and analyse it."""

from dataclasses import replace

import numpy as np
import torch
from pydicom.uid import generate_uid

from analyzers.ct.phases import Phase
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Box
from analyzers.lungs.coarse import CoarseChest
from analyzers.lungs.dense_lung import find_dense_lung
from analyzers.lungs.lobe_segmentation import segment_lobes
from analyzers.lungs.segmentation import find_lungs, sides_at_full_resolution
from analyzers.phantom.files import write_series
from analyzers.pipeline import analyze
from analyzers.protocol import Options
from analyzers.resampling import DeviceVolume

CPU = torch.device("cpu")


def painted(volume, mask, hu, noise_hu=12):
    """Return a copy in which a mask has this density."""
    mask, values = np.broadcast_to(mask, volume.hu.shape), volume.hu.copy()
    values[mask] = np.random.default_rng(0).normal(hu, noise_hu, mask.sum())
    return replace(volume, hu=values)


def cropped(volume, z=slice(None), y=slice(None), x=slice(None)):
    box = Box(*(slice(*span.indices(n)[:2]) for span, n in zip((z, y, x), volume.hu.shape, strict=True)))
    return replace(volume, hu=volume.hu[box].copy(), grid=volume.grid.crop(box))


def axes_mm(volume):
    """Return z, y and x from the grid's origin, shaped to broadcast."""
    indices = np.ogrid[tuple(map(slice, volume.hu.shape))]
    return [index * step for index, step in zip(indices, volume.grid.spacing_zyx_mm, strict=True)]


def ball(volume, centre_zyx, radius_mm):
    centre_mm = np.multiply(centre_zyx, volume.grid.spacing_zyx_mm)
    return sum((axis - at) ** 2 for axis, at in zip(axes_mm(volume), centre_mm, strict=True)) < radius_mm**2


def on_device(volume, device=CPU):
    return DeviceVolume.of(volume, torch.device(device))


def chest_of(volume):
    return CoarseChest.of(on_device(volume))


def sides_of(volume):
    return sides_at_full_resolution(find_lungs(chest_of(volume)), on_device(volume)).numpy()


def phase_of(volume, sides, device=CPU):
    return Phase(on_device(volume, device), torch.from_numpy(sides).to(device))


def lobes_found(volume, sides):
    """Return the segmenter's result, with its labels as a numpy array."""
    found = segment_lobes(on_device(volume), torch.from_numpy(sides))
    return replace(found, labels=found.labels.numpy())


def dense_lung_of(volume, sides):
    return find_dense_lung(on_device(volume), torch.from_numpy(sides))


def dice(one, other):
    return 2 * np.count_nonzero(one & other) / (np.count_nonzero(one) + np.count_nonzero(other))


def lobes_of(sides):
    """Cut sides into five made-up lobes, numbered right upper, middle, lower, then left upper, lower."""
    z, y, _ = np.indices(sides.shape, sparse=True)
    centre_z, centre_y, _ = np.argwhere(sides).mean(0)
    lower = (z - centre_z) < 1.2 * (y - centre_y)
    right = np.where(lower, 3, np.where(z > centre_z, 1, 2))
    return np.select([sides == 1, sides == 2], [right, np.where(lower, 5, 4)]).astype(np.uint8)


class StudyOnDisk:
    def __init__(self, folder):
        self.folder, self.uid, self._count = folder, generate_uid(), 0

    def add(self, volume, **attributes):
        """Write a series, and return its files from the lowest slice up."""
        self._count += 1
        shared = {"StudyInstanceUID": self.uid, "SeriesNumber": self._count}
        return write_series(volume, self.folder / str(self._count), **(shared | attributes))


def results_in(folder, **options):
    """Return the results of the one study in a folder, by analyzer."""
    (study,) = find_studies([folder])
    return {result.analyzer: result for result in analyze(study, Options(**options)).results}
