"""Label maps drawn as lines over a CT image, so that the anatomy under them stays visible."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from analyzers.results import Segment

BOUNDARY_RGB = (0, 224, 255)
_BOUNDARY_OFFSET_MM = 4
_DOT_RADIUS, _DOT_SPACING = 2, 7  # in pixels


def draw_contours(image: Image.Image, labels: Image.Image, segments: Sequence[Segment]) -> None:
    """Draw a line just inside the edge of each segment, in its colour."""
    for segment in segments:
        inside = labels.point([255 * (label in segment.labels) for label in range(256)])
        if inside.getbbox():
            image.paste(segment.colour_rgb, mask=edge(inside.resize(image.size, Image.Resampling.NEAREST), 2))


def draw_boundaries(image: Image.Image, labels: Image.Image, pixel_mm: float) -> None:
    """Draw a dotted line on each side of where two labels meet. A line on a fissure would hide it."""
    values, band = np.asarray(labels), Image.new("L", labels.size)
    meets = (values > 0) & (np.asarray(labels.filter(ImageFilter.MaxFilter(3))) > values)
    for y, x in np.argwhere(meets).tolist():
        ImageDraw.Draw(band).circle((x, y), _BOUNDARY_OFFSET_MM / pixel_mm, 255)
    draw_dots(image, (np.asarray(edge(band, 1)) > 0) & (values > 0), BOUNDARY_RGB)


def draw_dots(image: Image.Image, line: NDArray[np.bool_], colour: tuple[int, int, int]) -> None:
    is_free = line.copy()
    for y, x in np.argwhere(line).tolist():
        if is_free[y, x]:
            # The black rim keeps a dot visible on dense lung, which is white.
            ImageDraw.Draw(image).circle((x, y), _DOT_RADIUS, colour, "black")
            is_free[
                max(y - _DOT_SPACING, 0) : y + _DOT_SPACING, max(x - _DOT_SPACING, 0) : x + _DOT_SPACING
            ] = False


def edge(mask: Image.Image, width: int) -> Image.Image:
    """Return the band just inside a mask whose values are 0 and 255."""
    return ImageChops.darker(mask, dilate(ImageChops.invert(mask), width))


def dilate(mask: Image.Image, radius: int) -> Image.Image:
    """A blur is ten times quicker than Pillow's MaxFilter, and gives the same for a small radius."""
    return mask.filter(ImageFilter.BoxBlur(radius)).point([0] + [255] * 255)
