"""A picture on a page, under its name and with its sides marked."""

from PIL.Image import Image

from sr_templates.pages.canvas import CAPTION, STRONG, TRACK, Canvas, Column

GUTTER = 24
_STRIP = 32  # pixels above a picture, for its name
_BADGE = 34


def draw_panel(canvas: Canvas, panel: Column, y: int, name: str, picture: Image, sides: str = "") -> int:
    """`sides` has a letter for the picture's left edge and one for its right, such as "RL"."""
    left, top = panel.left + (panel.width - picture.width) // 2, y + _STRIP
    canvas.text(left, y, name, CAPTION)
    canvas.paste(left, top, picture)
    for x, side in zip((left, left + picture.width - _BADGE), sides, strict=False):
        canvas.fill(x, top, _BADGE, _BADGE, TRACK)
        canvas.text(x + _BADGE / 2, top + 2, side, STRONG, "centre")
    return top + picture.height
