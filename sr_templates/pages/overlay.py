"""CT slices in a lung window, with a label map's colours over them."""

import numpy as np
from PIL import Image, ImageChops

from analyzers.geometry import Box, Hounsfield, Labels
from analyzers.results import Findings, Segment

_WINDOW_HU = (-1350, 150)  # level −600, width 1500
_UNDER_COLOURS = 0.6  # of the brightness, so that the chest wall does not outshine the map
_ABNORMAL = "49755003"  # the SCT category of the segments that should catch the eye
_STRENGTH, _ABNORMAL_STRENGTH = 0.32, 0.7
_LUNG_GREY = 50  # of dimmed lung. At full strength, a pixel of this grey takes exactly the legend's colour

_GREY_OF_HU = np.interp(np.arange(1 << 16).astype(np.int16), _WINDOW_HU, (0, 255)).astype(np.uint8)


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


def dimmed(grey: Image.Image) -> Image.Image:
    return grey.point(lambda level: round(level * _UNDER_COLOURS))


def coloured(grey: Image.Image, labels: Image.Image, segments: tuple[Segment, ...]) -> Image.Image:
    """Add the colours to the grey. Blending them would take away the contrast of the lung beneath."""
    tint = labels.copy()
    tint.putpalette(_palette(segments))
    return ImageChops.add(dimmed(grey).convert("RGB"), tint.convert("RGB"), offset=-_LUNG_GREY)


def windowed(hu: Hounsfield, size: tuple[int, int]) -> Image.Image:
    return lung_window(hu).resize(size, Image.Resampling.BILINEAR)


def overlay(
    hu: Hounsfield, labels: Labels, segments: tuple[Segment, ...], size: tuple[int, int]
) -> Image.Image:
    """Stretch a plane to a width and height. Labels are never interpolated, so no colour is invented."""
    levels = Image.fromarray(labels).resize(size, Image.Resampling.NEAREST)
    return coloured(windowed(hu, size), levels, segments)


def _palette(segments: tuple[Segment, ...]) -> bytes:
    """Return what each label adds, plus `_LUNG_GREY`, since a palette holds no negative numbers."""
    added = np.zeros((256, 3))
    for segment in segments:
        strength = _ABNORMAL_STRENGTH if segment.category.value == _ABNORMAL else _STRENGTH
        added[list(segment.labels)] = strength * np.subtract(segment.colour_rgb, _LUNG_GREY)
    return (added + _LUNG_GREY).round().astype(np.uint8).tobytes()
