"""Grad-CAM heat in colour, and its legend. The scale is absolute: no map is stretched to fill it."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from sr_templates.pages.canvas import BRIGHT, CAPTION, STRONG, Canvas, Column

CONTOURS = (0.25, 0.5, 0.75)
_RAMP_RGBA = np.array(  # from 0 to 1. It only ever gets lighter, so it reads without colour vision too
    [(40, 30, 150, 0), (84, 44, 190, 105), (204, 52, 132, 140), (252, 134, 36, 160), (255, 236, 110, 170)]
)
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_RAMP_RGBA)), one) for one in _RAMP_RGBA.T],
    axis=1,
).astype(np.uint8)
_UNDER_THE_LEGEND = 56  # about the grey of lung
_BAR_WIDTH, _BAR_HEIGHT = 400, 18
_MEANING = (
    "Heat shows what raised the score, and does not outline disease. "
    "Its scale is the same for every patient, so a low score gives a cool map."
)


def heated(grey: Image.Image, heat: Image.Image) -> Image.Image:
    """Lay heat, a floating-point image from 0 to 1, over a picture of its size."""
    tint = as_levels(heat)
    tint.putpalette(_PALETTE.tobytes(), "RGBA")
    picture, tint = grey.convert("RGB"), tint.convert("RGBA")
    picture.paste(tint, mask=tint)
    return picture


def contoured(picture: Image.Image, heat: Image.Image) -> Image.Image:
    """Draw heat as lines, which leave the colours of a label map to be read."""
    bands = as_levels(heat).point(lambda level: 60 * sum(level >= 255 * contour for contour in CONTOURS))
    edges = ImageChops.difference(bands, bands.filter(ImageFilter.BoxBlur(1)))
    lined = picture.copy()
    lined.paste(BRIGHT, mask=edges.point(lambda step: min(12 * step, 255)))
    return lined


def draw_heat_legend(canvas: Canvas, column: Column, y: int) -> int:
    left = column.left + round(STRONG.width("Heat")) + 20
    ramp = np.tile(np.linspace(0, 1, _BAR_WIDTH, dtype=np.float32), (_BAR_HEIGHT, 1))
    grey = Image.new("L", (_BAR_WIDTH, _BAR_HEIGHT), _UNDER_THE_LEGEND)
    canvas.text(column.left, y, "Heat", STRONG)
    canvas.paste(left, y + 6, heated(grey, Image.fromarray(ramp)))
    for tick in (0, *CONTOURS, 1):
        below = canvas.text(left + tick * _BAR_WIDTH, y + 27, f"{tick:g}", CAPTION, "centre")
    left += _BAR_WIDTH + 44
    return max(below, canvas.paragraph(Column(left, column.right - left), y + 1, _MEANING, CAPTION))


def as_levels(shares: Image.Image) -> Image.Image:
    """Turn a floating-point image from 0 to 1 into 8 bits."""
    return shares.point(lambda value: value * 255 + 0.5).convert("L")  # the conversion clips
