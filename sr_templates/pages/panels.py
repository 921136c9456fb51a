"""A picture on a page, under its name and with its sides marked."""

from PIL.Image import Image

from sr_templates.pages.canvas import CAPTION, STRONG, TRACK, Canvas, Column
from sr_templates.pages.typography import Style

GUTTER = 24
STRIP = 32  # pixels above a picture, for its name
_NARROW = 300  # a narrower picture gets smaller marks, which would otherwise cover the lungs
_SMALL_MARK = Style(15, STRONG.colour, "Semibold")


def draw_panel(canvas: Canvas, panel: Column, y: int, name: str, picture: Image, sides: str = "") -> int:
    """`sides` has a letter for the picture's left edge and one for its right, such as "RL"."""
    left, top = panel.left + (panel.width - picture.width) // 2, y + STRIP
    canvas.text(left, y, name, CAPTION)
    canvas.paste(left, top, picture)
    style, badge = (_SMALL_MARK, 22) if picture.width < _NARROW else (STRONG, 34)
    for x, side in zip((left, left + picture.width - badge), sides, strict=False):
        canvas.fill(x, top, badge, badge, TRACK)
        canvas.text(x + badge / 2, top + 2, side, style, "centre")
    return top + picture.height
