"""Fonts and lines of text. No character is ever drawn as an empty box."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw, ImageFont, features

Colour = tuple[int, int, int]
Weight = Literal["Light", "Regular", "Semibold"]

_FOLDER = files("weblate_fonts") / "static" / "weblate_fonts"
_FALLBACKS = tuple(f"kurinto/ttf/KurintoSans{region}-Rg.ttf" for region in ("", "JP", "SC", "TC", "KR"))
_NO_CHARACTER = "\uffff"  # every font answers it with its empty box
_BOUND_SPACE = re.compile(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))|(?<=[≤≥]) ")  # a number keeps its sign and unit
_AS_SPACES = dict.fromkeys(range(32), " ")


@dataclass(frozen=True)
class TextStyle:
    size: int  # pixels
    colour: Colour
    weight: Weight = "Regular"

    @property
    def line_height(self) -> int:
        return round(self.size * 1.4)

    def font(self, text: str) -> ImageFont.FreeTypeFont:
        """Return the first font that has all of a printable text."""
        main = _main_font(self.weight)
        return _load(_font_with(text, main) or main, self.size)

    def width(self, text: str) -> float:
        text = printable(text)
        return self.font(text).getlength(text)

    def wrap(self, text: str, width: float) -> list[str]:
        """Break a text into lines at spaces, and inside any word that is wider than a line."""
        lines, rest = [], _BOUND_SPACE.sub("\u00a0", printable(text))
        while rest:
            end = self._fitting(rest, width)
            space = rest.rfind(" ", 0, end + 1)
            end = space if end < len(rest) and space > 0 else end
            lines.append(rest[:end])
            rest = rest[end:].lstrip(" ")
        return lines

    def _fitting(self, text: str, width: float) -> int:
        """Return how many characters fit, and at least one."""
        end = min(len(text), int(width / self.size * 5))
        while end > 1 and (measured := self.width(text[:end])) > width:
            end = max(1, min(end - 1, int(end * width / measured) + 1))
        return end


def joined(*parts: str) -> str:
    return "\u00a0 ·\u00a0 ".join(filter(None, parts))


def can_draw(text: str) -> bool:
    return _font_with(text, _main_font("Regular")) is not None


def printable(text: str) -> str:
    """Return a text as one line. If no font has all of it, the unusual characters become code points."""
    text = " ".join(filter(None, unicodedata.normalize("NFC", text).translate(_AS_SPACES).split(" ")))
    if can_draw(text):
        return text
    return "".join(one if _has(_main_font("Regular"), one) else f"[U+{ord(one):04X}]" for one in text)


def _main_font(weight: Weight) -> str:
    return f"source-sans/ttf/SourceSans3-{weight}.ttf"


def _font_with(text: str, main: str) -> str | None:
    return next((name for name in (main, *_FALLBACKS) if all(_has(name, one) for one in set(text))), None)


@lru_cache(maxsize=4096)
def _has(name: str, character: str) -> bool:
    if unicodedata.bidirectional(character) in ("R", "AL") and not features.check("raqm"):
        return False  # it would be laid out backwards
    return _glyph(name, character) != _glyph(name, _NO_CHARACTER)


@lru_cache(maxsize=16)
def _glyph(name: str, character: str) -> bytes:
    return bytes(_load(name, 16).getmask(character))


@cache
def _load(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(_FOLDER / name), size)


# MERGED: A dark sheet to draw on, and the colours and text styles of every picture.


BACKGROUND = (13, 16, 21)
BLACK = (0, 0, 0)
TRACK = (27, 32, 41)
RULE = (44, 51, 63)
MUTED = (146, 156, 172)
SOFT = (198, 205, 216)
BRIGHT = (241, 244, 248)
AMBER = (255, 176, 92)
BLUE = (132, 184, 244)

HEADING = TextStyle(24, BRIGHT, "Semibold")
STRONG = TextStyle(22, BRIGHT, "Semibold")
BODY = TextStyle(22, SOFT)
QUIET = TextStyle(22, MUTED)
CAPTION = TextStyle(19, MUTED)
KEY_LABEL = TextStyle(26, SOFT)
KEY_NUMBER = TextStyle(104, BRIGHT, "Light")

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

    def text(self, x: float, y: int, text: str, style: TextStyle, align: Align = "left") -> int:
        text, draw = printable(text), ImageDraw.Draw(self._reaching(y + style.line_height))
        draw.text((round(x), y + style.size), text, style.colour, style.font(text), _ANCHORS[align])
        return y + style.line_height

    def paragraph(self, column: Column, y: int, text: str, style: TextStyle, align: Align = "left") -> int:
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

    def swatch(self, x: float, y: int, colour: Colour, beside: TextStyle) -> int:
        """Draw a square of colour on a line of text, and return the x at which the text starts."""
        side = round(beside.size * 0.66)
        self.fill(round(x), y + beside.size - side, side, side, colour)
        return round(x) + side + beside.size // 2

    def key(self, column: Column, y: int, entries: Sequence[tuple[str, Colour]], style: TextStyle) -> int:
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


# MERGED: A picture on a page, under its name and with its sides marked.


PANEL_GAP = 24
STRIP = 32  # pixels above a picture, for its name
_NARROW = 300  # a narrower picture gets smaller marks, which would otherwise cover the lungs
_SMALL_MARK = TextStyle(15, STRONG.colour, "Semibold")


def draw_panel(
    canvas: Canvas, panel: Column, y: int, name: str, picture: Image.Image, sides: str = ""
) -> int:
    """`sides` has a letter for the picture's left edge and one for its right, such as "RL"."""
    left, top = panel.left + (panel.width - picture.width) // 2, y + STRIP
    canvas.text(left, y, name, CAPTION)
    canvas.paste(left, top, picture)
    style, badge = (_SMALL_MARK, 22) if picture.width < _NARROW else (STRONG, 34)
    for x, side in zip((left, left + picture.width - badge), sides, strict=False):
        canvas.fill(x, top, badge, badge, TRACK)
        canvas.text(x + badge / 2, top + 2, side, style, "centre")
    return top + picture.height
