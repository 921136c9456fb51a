"""Made-up pictures of what is no chest: limbs, symmetrical shadows as of a pelvis or skull, and text."""

import string

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from analyzers.geometry import Floats

_SIDE = 128


def limbs(random: np.random.Generator) -> Floats:
    y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
    picture = np.zeros_like(x)
    count = random.choice([1, 1, 2, 2, 5])
    for middle in np.linspace(-1, 1, 2 * count + 1)[1::2]:
        across = count * (x - middle - random.normal(0, 0.15) * y) + 0.05 * _clouds(20, random)
        from_joint = np.abs(y - random.uniform(-0.8, 0.8))
        bone = random.uniform(0.1, 0.25) * (1 + np.exp(-((from_joint / 0.25) ** 2)))
        picture += _rod(across, random.uniform(0.4, 1) + 0.1 * y)
        picture += (
            random.uniform(1, 4) * (_rod(across, bone) - 0.6 * _rod(across, 0.7 * bone)) * (from_joint > 0.02)
        )
    return _scaled(picture + 0.02 * _clouds(1.5, random))


def shadows(random: np.random.Generator) -> Floats:
    """A body with a spine down its middle, and bones and gas to either side."""
    y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
    body = _rod(np.hypot(x, random.uniform(0, 1) * y), random.uniform(0.7, 1.3))
    spine = _rod(x, 0.12) * (3 + np.sin(random.uniform(20, 45) * y)) * (y < random.uniform(-0.5, 2))
    bones = np.tanh(random.uniform(0.5, 4) * _clouds(random.uniform(3, 14), random))
    gas = (_clouds(random.uniform(2, 6), random) - 1).clip(0, 1)
    weights = random.uniform(0, (0.6, 0.25, 0.4))
    return _scaled(body * (1 + weights[0] * spine + weights[1] * (bones + bones[:, ::-1]) - weights[2] * gas))


def text(random: np.random.Generator) -> Floats:
    page = Image.new("L", (2 * _SIDE, 2 * _SIDE))
    for top in range(0, page.height, random.integers(10, 40)):
        line = "".join(random.choice(list(string.ascii_letters + 12 * " "), random.integers(2, 45)))
        ImageDraw.Draw(page).text((int(random.integers(60)), top), line, 255)
    return _scaled(np.asarray(page))


def _rod(across: np.ndarray, radius: np.ndarray | float) -> np.ndarray:
    return np.asarray(np.sqrt((radius**2 - across**2).clip(min=0)))


def _clouds(size: float, random: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(random.normal(size=(_SIDE, _SIDE)), size)
    return np.asarray(field / field.std())


def _scaled(picture: np.ndarray) -> Floats:
    return np.asarray(np.interp(picture, (picture.min(), picture.max()), (0, 1)), np.float32)
