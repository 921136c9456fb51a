"""CT slices in a lung window, with a label map's colours over them."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from analyzers.geometry import Box, Hounsfield, Labels
from analyzers.results import Findings, Segment

_WINDOW_HU = (-1350, 150)  # level −600, width 1500
_ABNORMAL = "49755003"  # the SCT category of the segments that should catch the eye
_LUNG_GREY = 50  # at a strength of 1, a pixel of this grey takes exactly the legend's colour

_GREY_OF_HU = np.interp(np.arange(1 << 16).astype(np.int16), _WINDOW_HU, (0, 255)).astype(np.uint8)


class Tint(NamedTuple):
    """How much of the scan's brightness is kept, and how much of each colour is added, from 0 to 1."""

    brightness: float
    strength: float
    abnormal_strength: float


STRONG_TINT = Tint(0.6, 0.32, 0.66)  # for a map that is read at a glance; the chest wall must not outshine it
LIGHT_TINT = Tint(1.0, 0.18, 0.42)  # for slices on which the lung itself is read


def labelled_box(labels: Labels) -> Box:
    """Return the box around a map's labels, or the whole scan if it has none."""
    return Box.around(labels) if labels.any() else Box(*(slice(0, count) for count in labels.shape))


def legend_segments(findings: Findings) -> list[Segment]:
    """Return the segments whose colours pages draw: later ones cover earlier, and a lung may be absent."""
    segments = findings.label_maps[0].segments
    on_top = {label: segment for segment in segments for label in segment.labels}.values()
    measured = {region.segment.key for region in findings.regions}
    return [one for one in segments if one in on_top and (one.key in measured or not one.laterality)]


def lung_window(hu: Hounsfield) -> Image.Image:
    return Image.fromarray(_GREY_OF_HU.take(hu.view(np.uint16)))


def overlay(
    hu: Hounsfield, labels: Labels, segments: tuple[Segment, ...], size: tuple[int, int], tint: Tint
) -> Image.Image:
    """Stretch a plane to a width and height. Labels are never interpolated, so no colour is invented."""
    grey = lung_window(hu).resize(size, Image.Resampling.BILINEAR)
    return coloured(grey, Image.fromarray(labels).resize(size, Image.Resampling.NEAREST), segments, tint)


def coloured(
    grey: Image.Image, labels: Image.Image, segments: tuple[Segment, ...], tint: Tint
) -> Image.Image:
    """Add the colours to the grey. Blending them would take away the contrast of the lung beneath."""
    dimmed, colours = (
        grey.point((np.arange(256) * tint.brightness).round().astype(int).tolist()),
        labels.copy(),
    )
    colours.putpalette(_palette(segments, tint))
    return ImageChops.add(dimmed.convert("RGB"), colours.convert("RGB"), offset=-_LUNG_GREY)


def _palette(segments: tuple[Segment, ...], tint: Tint) -> bytes:
    """Return what each label adds, plus `_LUNG_GREY`, since a palette holds no negative numbers."""
    added = np.zeros((256, 3))
    for segment in segments:
        strength = tint.abnormal_strength if segment.category.value == _ABNORMAL else tint.strength
        added[list(segment.labels)] = strength * np.subtract(segment.colour_rgb, _LUNG_GREY)
    return (added + _LUNG_GREY).round().astype(np.uint8).tobytes()
