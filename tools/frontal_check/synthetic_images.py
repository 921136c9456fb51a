"""Projections and slices of CT scans, which stand in for the views that no public set here holds."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Floats

VOXEL_MM = 3.0
_WINDOWS_HU = ((-1350, 150), (-1000, 200), (-1000, 600), (-160, 240))


def read_scan(folder: Path) -> Floats:
    """Return HU in cubic voxels, head first, with the table taken away."""
    volume = read_volume(find_stacks(find_studies([folder])[0])[0][0])
    hu = ndimage.uniform_filter(volume.hu[::-1, ::2, ::2].clip(-1000, 1500).astype(np.float32), (1, 2, 2))
    hu = ndimage.zoom(hu, np.multiply(volume.grid.spacing_zyx_mm, (1, 2, 2)) / VOXEL_MM, order=1)
    parts, _ = ndimage.label(ndimage.binary_opening(hu > -400, iterations=2))
    body = ndimage.binary_dilation(parts == np.bincount(parts[parts > 0]).argmax())
    inside = np.array([ndimage.binary_fill_holes(plane) for plane in body])
    return np.where(inside, hu, np.float32(-1000))


def projections(hu: Floats, angle_deg: float, count: int, random: np.random.Generator) -> list[Floats]:
    """Radiographs from one side (0° is frontal), at various beam energies and with various processing."""
    turned = ndimage.rotate(hu, angle_deg, (1, 2), reshape=False, order=1, cval=-1000)
    water, bone = (turned + 1000).sum(1), (turned - 120).clip(min=0).sum(1)
    return [_developed(water + random.uniform(0, 5) * bone, random) for _ in range(count)]


def slices(hu: Floats, axis: int, count: int, random: np.random.Generator) -> list[Floats]:
    places = (random.uniform(0.15, 0.85, count) * hu.shape[axis]).astype(int)
    windows = [_WINDOWS_HU[index] for index in random.integers(len(_WINDOWS_HU), size=count)]
    return [
        np.interp(hu.take(place, axis), window, (0, 1)).astype(np.float32)
        for place, window in zip(places, windows, strict=True)
    ]


def _developed(thickness: Floats, random: np.random.Generator) -> Floats:
    picture = thickness / thickness.max()
    picture += random.uniform(0, 2) * (picture - ndimage.gaussian_filter(picture, random.uniform(2, 12)))
    black, white = (
        random.uniform(0, 0.8) * np.quantile(picture[picture > 0.1], 0.1),
        np.quantile(picture, 0.99),
    )
    return np.asarray(np.interp(picture, (black, white), (0, 1)), np.float32)
