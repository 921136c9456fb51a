"""A dark sheet to draw on, and the colours and text styles of every picture."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

from sr_templates.pages.typography import Colour, Style, printable

BACKGROUND = (13, 16, 21)
BLACK = (0, 0, 0)
TRACK = (27, 32, 41)
RULE = (44, 51, 63)
MUTED = (146, 156, 172)
SOFT = (198, 205, 216)
BRIGHT = (241, 244, 248)
AMBER = (255, 176, 92)
BLUE = (132, 184, 244)

HEADING = Style(24, BRIGHT, "Semibold")
STRONG = Style(22, BRIGHT, "Semibold")
BODY = Style(22, SOFT)
QUIET = Style(22, MUTED)
CAPTION = Style(19, MUTED)
KEY_LABEL = Style(26, SOFT)
KEY_NUMBER = Style(104, BRIGHT, "Light")

Align = Literal["left", "centre", "right"]
_ANCHORS: dict[Align, str] = {"left": "ls", "centre": "ms", "right": "rs"}


class Column(NamedTuple):
    left: int
    width: int

    @property
    def right(self) -> int:
        return self.left + self.width

    def split(self, shares: Sequence[float], gutter: int) -> list["Column"]:
        """Divide the width in proportion, with a gutter between neighbours."""
        unit = (self.width + gutter) / sum(shares)
        edges = [round(self.left + unit * sum(shares[:count])) for count in range(len(shares) + 1)]
        return [Column(edges[at], edges[at + 1] - edges[at] - gutter) for at in range(len(shares))]


class Canvas:
    """A sheet as long as what is drawn on it.

    Text is placed by the top of its line, and a method that draws lines returns the y below them.
    """

    def __init__(self, width: int, background: Colour = BACKGROUND) -> None:
        self._background = background
        self._image = Image.new("RGB", (width, 0))

    def picture(self, height: int) -> Image.Image:
        return self._reaching(height).crop((0, 0, self._image.width, height))

    def text(self, x: float, y: int, text: str, style: Style, align: Align = "left") -> int:
        text, draw = printable(text), ImageDraw.Draw(self._reaching(y + style.line_height))
        draw.text((round(x), y + style.size), text, style.colour, style.font(text), _ANCHORS[align])
        return y + style.line_height

    def paragraph(self, column: Column, y: int, text: str, style: Style, align: Align = "left") -> int:
        x = {"left": column.left, "centre": column.left + column.width / 2, "right": column.right}[align]
        for line in style.wrap(text, column.width):
            y = self.text(x, y, line, style, align)
        return y

    def paste(self, left: int, top: int, picture: Image.Image) -> None:
        self._reaching(top + picture.height).paste(picture, (left, top))

    def fill(self, left: float, top: int, width: float, height: int, colour: Colour) -> None:
        self._reaching(top + height).paste(colour, (round(left), top, round(left + width), top + height))

    def rule(self, column: Column, y: int, colour: Colour = RULE) -> None:
        self.fill(column.left, y, column.width, 1, colour)

    def heading(self, column: Column, y: int, title: str) -> int:
        y = self.paragraph(column, y, title, HEADING) + 4
        self.rule(column, y)
        return y + 6

    def swatch(self, x: float, y: int, colour: Colour, beside: Style) -> int:
        """Draw a square of colour on a line of text, and return the x at which the text starts."""
        side = round(beside.size * 0.66)
        self.fill(round(x), y + beside.size - side, side, side, colour)
        return round(x) + side + beside.size // 2

    def key(self, column: Column, y: int, entries: Sequence[tuple[str, Colour]], style: Style) -> int:
        """Name colours side by side, on as many lines as they need."""
        x: float = column.left
        for label, colour in entries:
            width = style.width(label) + round(1.2 * style.size)
            if x + width > column.right:
                x, y = column.left, y + style.line_height
            self.text(self.swatch(x, y, colour, style), y, label, style)
            x += width + 20
        return y + style.line_height

    def _reaching(self, y: int) -> Image.Image:
        if y > self._image.height:
            longer = Image.new("RGB", (self._image.width, y + self._image.width), self._background)
            longer.paste(self._image)
            self._image = longer
        return self._image
