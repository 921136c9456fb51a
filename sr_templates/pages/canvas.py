"""The drawing surface of a page, and the columns that divide its width. All lengths are in pixels."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

from sr_templates.pages import theme
from sr_templates.pages.theme import BRIGHT, Colour, TextStyle

Align = Literal["left", "centre", "right"]

PANEL_GAP = 24
PANEL_TITLE_HEIGHT = 32
HEADING_CAPTION_OFFSET = theme.HEADING.size - theme.CAPTION.size  # puts a caption on a heading's baseline
_ANCHORS: dict[Align, str] = {"left": "ls", "centre": "ms", "right": "rs"}
_NARROW_PANEL = 300  # narrower panels get smaller side markers, which would otherwise cover the lungs
_SMALL_MARKER = TextStyle(15, BRIGHT, "Semibold")


class Column(NamedTuple):
    left: int
    width: int

    @property
    def right(self) -> int:
        return self.left + self.width

    def indent(self, by: int) -> "Column":
        return Column(self.left + by, self.width - by)

    def split(self, shares: Sequence[float], gap: int) -> list["Column"]:
        """Divide the width in proportion to `shares`, with a gap between neighbours."""
        unit = (self.width + gap) / sum(shares)
        edges = [round(self.left + unit * sum(shares[:count])) for count in range(len(shares) + 1)]
        return [Column(edges[at], edges[at + 1] - edges[at] - gap) for at in range(len(shares))]


class Canvas:
    """An image of fixed width that grows downwards as it is drawn on.

    Text is positioned by the top of its line. Methods here, and the `draw_` functions of this package, take
    the y at which to start and return the y below what they drew.
    """

    def __init__(self, width: int, background: Colour = theme.BACKGROUND) -> None:
        self._background = background
        self._image = Image.new("RGB", (width, 0))

    def to_image(self, height: int) -> Image.Image:
        return self._extend_to(height).crop((0, 0, self._image.width, height))

    def text(self, x: float, y: int, text: str, style: TextStyle, align: Align = "left") -> int:
        text, draw = theme.printable(text), ImageDraw.Draw(self._extend_to(y + style.line_height))
        draw.text((round(x), y + style.size), text, style.colour, style.font(text), _ANCHORS[align])
        return y + style.line_height

    def paragraph(self, column: Column, y: int, text: str, style: TextStyle, align: Align = "left") -> int:
        x = {"left": column.left, "centre": column.left + column.width / 2, "right": column.right}[align]
        for line in style.wrap(text, column.width):
            y = self.text(x, y, line, style, align)
        return y

    def paste(self, left: int, top: int, image: Image.Image) -> None:
        self._extend_to(top + image.height).paste(image, (left, top))

    def fill(self, left: float, top: int, width: float, height: int, colour: Colour) -> None:
        self._extend_to(top + height).paste(colour, (round(left), top, round(left + width), top + height))

    def rule(self, column: Column, y: int, colour: Colour = theme.RULE) -> None:
        self.fill(column.left, y, column.width, 1, colour)

    def heading(self, column: Column, y: int, title: str, caption: str = "") -> int:
        """Draw an underlined title, with any caption at the right end of its line."""
        if caption:
            self.text(column.right, y + HEADING_CAPTION_OFFSET, caption, theme.CAPTION, "right")
        y = self.paragraph(column, y, title, theme.HEADING) + 4
        self.rule(column, y)
        return y + 6

    def swatch(self, column: Column, y: int, colour: Colour, style: TextStyle) -> Column:
        """Draw a square of colour that suits text of `style`, and return the column left for that text."""
        side = round(style.size * 0.66)
        self.fill(column.left, y + style.size - side, side, side, colour)
        return column.indent(side + style.size // 2)

    def legend(self, column: Column, y: int, entries: Sequence[tuple[str, Colour]], style: TextStyle) -> int:
        """Draw labelled swatches side by side, on as many lines as they need."""
        x: float = 0
        for label, colour in entries:
            width = style.width(label) + round(1.2 * style.size)
            if x + width > column.width:
                x, y = 0, y + style.line_height
            self.text(self.swatch(column.indent(round(x)), y, colour, style).left, y, label, style)
            x += width + 20
        return y + style.line_height

    def panel(self, column: Column, y: int, title: str, image: Image.Image, sides: str = "") -> int:
        """Draw a titled image. `sides` has the markers for its left and right edges, such as "RL"."""
        left, top = column.left + (column.width - image.width) // 2, y + PANEL_TITLE_HEIGHT
        self.text(left, y, title, theme.CAPTION)
        self.paste(left, top, image)
        style, badge = (_SMALL_MARKER, 22) if image.width < _NARROW_PANEL else (theme.BOLD, 34)
        for x, side in zip((left, left + image.width - badge), sides, strict=False):
            self.fill(x, top, badge, badge, theme.SURFACE)
            self.text(x + badge / 2, top + 2, side, style, "centre")
        return top + image.height

    def _extend_to(self, y: int) -> Image.Image:
        if y > self._image.height:
            longer = Image.new("RGB", (self._image.width, y + self._image.width), self._background)
            longer.paste(self._image)
            self._image = longer
        return self._image
