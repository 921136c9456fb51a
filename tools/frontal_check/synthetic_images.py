"""Training images of what the public radiograph sets lack: CT projections, CT slices and random drawings."""

import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Floats

VOXEL_MM = 3.0
_DRAWING_SIDE_PX = 128
_WINDOWS_HU = ((-1350, 150), (-1000, 200), (-1000, 600), (-160, 240))


def read_scan(folder: Path) -> Floats:
    """Return HU in cubic voxels, head first, with the scanner's table removed."""
    volume = read_volume(find_stacks(find_studies([folder])[0])[0][0])
    hu = ndimage.uniform_filter(volume.hu[::-1, ::2, ::2].clip(-1000, 1500).astype(np.float32), (1, 2, 2))
    hu = ndimage.zoom(hu, np.multiply(volume.grid.spacing_zyx_mm, (1, 2, 2)) / VOXEL_MM, order=1)
    parts, _ = ndimage.label(ndimage.binary_opening(hu > -400, iterations=2))
    body = ndimage.binary_dilation(parts == np.bincount(parts[parts > 0]).argmax())
    inside = np.array([ndimage.binary_fill_holes(plane) for plane in body])
    return np.where(inside, hu, np.float32(-1000))


def projections(hu: Floats, angle_deg: float, count: int, random: np.random.Generator) -> list[Floats]:
    """Simulate radiographs from one angle (0° is frontal), with random beam energy and post-processing."""
    rotated = ndimage.rotate(hu, angle_deg, (1, 2), reshape=False, order=1, cval=-1000)
    water, bone = (rotated + 1000).sum(1), (rotated - 120).clip(min=0).sum(1)
    return [_post_process(water + random.uniform(0, 5) * bone, random) for _ in range(count)]


def slices(hu: Floats, axis: int, count: int, random: np.random.Generator) -> list[Floats]:
    positions = (random.uniform(0.15, 0.85, count) * hu.shape[axis]).astype(int)
    windows = [_WINDOWS_HU[index] for index in random.integers(len(_WINDOWS_HU), size=count)]
    return [
        np.interp(hu.take(position, axis), window, (0, 1)).astype(np.float32)
        for position, window in zip(positions, windows, strict=True)
    ]


def _post_process(thickness: Floats, random: np.random.Generator) -> Floats:
    picture = thickness / thickness.max()
    picture += random.uniform(0, 2) * (picture - ndimage.gaussian_filter(picture, random.uniform(2, 12)))
    black, white = (
        random.uniform(0, 0.8) * np.quantile(picture[picture > 0.1], 0.1),
        np.quantile(picture, 0.99),
    )
    return np.asarray(np.interp(picture, (black, white), (0, 1)), np.float32)


def draw_limbs(random: np.random.Generator) -> Floats:
    y, x = np.mgrid[-1 : 1 : _DRAWING_SIDE_PX * 1j, -1 : 1 : _DRAWING_SIDE_PX * 1j]
    picture = np.zeros_like(x)
    count = random.choice([1, 1, 2, 2, 5])
    for middle in np.linspace(-1, 1, 2 * count + 1)[1::2]:
        across = count * (x - middle - random.normal(0, 0.15) * y) + 0.05 * _smooth_noise(20, random)
        from_joint = np.abs(y - random.uniform(-0.8, 0.8))
        bone = random.uniform(0.1, 0.25) * (1 + np.exp(-((from_joint / 0.25) ** 2)))
        picture += _cylinder(across, random.uniform(0.4, 1) + 0.1 * y)
        picture += (
            random.uniform(1, 4)
            * (_cylinder(across, bone) - 0.6 * _cylinder(across, 0.7 * bone))
            * (from_joint > 0.02)
        )
    return _to_unit_range(picture + 0.02 * _smooth_noise(1.5, random))


def draw_trunk(random: np.random.Generator) -> Floats:
    """Draw a symmetrical shape like a pelvis or a skull: a spine, with bones and gas on either side."""
    y, x = np.mgrid[-1 : 1 : _DRAWING_SIDE_PX * 1j, -1 : 1 : _DRAWING_SIDE_PX * 1j]
    body = _cylinder(np.hypot(x, random.uniform(0, 1) * y), random.uniform(0.7, 1.3))
    spine = _cylinder(x, 0.12) * (3 + np.sin(random.uniform(20, 45) * y)) * (y < random.uniform(-0.5, 2))
    bones = np.tanh(random.uniform(0.5, 4) * _smooth_noise(random.uniform(3, 14), random))
    gas = (_smooth_noise(random.uniform(2, 6), random) - 1).clip(0, 1)
    weights = random.uniform(0, (0.6, 0.25, 0.4))
    return _to_unit_range(
        body * (1 + weights[0] * spine + weights[1] * (bones + bones[:, ::-1]) - weights[2] * gas)
    )


def draw_text(random: np.random.Generator) -> Floats:
    page = Image.new("L", (2 * _DRAWING_SIDE_PX, 2 * _DRAWING_SIDE_PX))
    for top in range(0, page.height, random.integers(10, 40)):
        line = "".join(random.choice(list(string.ascii_letters + 12 * " "), random.integers(2, 45)))
        ImageDraw.Draw(page).text((int(random.integers(60)), top), line, 255)
    return _to_unit_range(np.asarray(page))


def _cylinder(across: np.ndarray, radius: np.ndarray | float) -> np.ndarray:
    """Return half the thickness of a cylinder at a distance `across` from its axis."""
    return np.asarray(np.sqrt((radius**2 - across**2).clip(min=0)))


def _smooth_noise(size: float, random: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(random.normal(size=(_DRAWING_SIDE_PX, _DRAWING_SIDE_PX)), size)
    return np.asarray(field / field.std())


def _to_unit_range(picture: np.ndarray) -> Floats:
    return np.asarray(np.interp(picture, (picture.min(), picture.max()), (0, 1)), np.float32)
