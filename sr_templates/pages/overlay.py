"""CT slices in a lung window, with a label map's colours over them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from analyzers.geometry import Grid, Hounsfield, Labels
from analyzers.results import Segment

_WINDOW_HU = (-1050, 700)
_BRIGHTEST = 170  # of 255, so that the chest wall does not outshine the map
_ABNORMAL = "49755003"  # the SCT category of the segments that should catch the eye
_OPACITY, _ABNORMAL_OPACITY = 0.46, 0.9

_GREY_OF_HU = np.interp(np.arange(1 << 16).astype(np.int16), _WINDOW_HU, (0, _BRIGHTEST)).astype(np.uint8)


@dataclass(frozen=True)
class Extent:
    """The block of voxels that holds a label map's labels, or the whole scan if it has none."""

    start_zyx: NDArray[np.intp]
    stop_zyx: NDArray[np.intp]

    @classmethod
    def of(cls, labels: Labels) -> "Extent":
        shadow = labels.max(axis=0)
        profiles = (labels.max(axis=(1, 2)), shadow.max(axis=1), shadow.max(axis=0))
        starts = [(profile > 0).argmax() for profile in profiles]
        stops = [len(profile) - (profile[::-1] > 0).argmax() for profile in profiles]
        return cls(np.array(starts), np.array(stops))

    def block(self, grid: Grid, margin_mm: float) -> tuple[slice, ...]:
        margin = np.ceil(margin_mm / np.array(grid.spacing_zyx_mm)).astype(int)
        start, stop = (
            np.maximum(self.start_zyx - margin, 0),
            np.minimum(self.stop_zyx + margin, grid.shape_zyx),
        )
        return tuple(map(slice, start.tolist(), stop.tolist()))


def windowed(hu: Hounsfield, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(_GREY_OF_HU.take(hu.view(np.uint16))).resize(size, Image.Resampling.BILINEAR)


def overlay(
    hu: Hounsfield, labels: Labels, segments: tuple[Segment, ...], size: tuple[int, int]
) -> Image.Image:
    """Stretch a plane to a width and height. Labels are never interpolated, so no colour is invented."""
    tint = Image.fromarray(labels).resize(size, Image.Resampling.NEAREST)
    tint.putpalette(_palette(segments), "RGBA")
    picture, tint = windowed(hu, size).convert("RGB"), tint.convert("RGBA")
    picture.paste(tint, mask=tint)
    return picture


def _palette(segments: tuple[Segment, ...]) -> bytes:
    rgba = np.zeros((256, 4), np.uint8)
    for segment in segments:
        opacity = _ABNORMAL_OPACITY if segment.category.value == _ABNORMAL else _OPACITY
        rgba[list(segment.labels)] = (*segment.colour_rgb, round(255 * opacity))
    return rgba.tobytes()
