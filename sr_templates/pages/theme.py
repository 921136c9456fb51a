"""The colours, fonts and text styles of all pages. No character is ever drawn as a missing-glyph box."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal

from PIL import ImageFont, features

Colour = tuple[int, int, int]
Weight = Literal["Light", "Regular", "Semibold"]

_FONT_FOLDER = files("weblate_fonts") / "static" / "weblate_fonts"
_FALLBACK_FONTS = [f"kurinto/ttf/KurintoSans{region}-Rg.ttf" for region in ("", "JP", "SC", "TC", "KR")]
_NONCHARACTER = "\uffff"  # every font draws this as its missing-glyph box
_UNBREAKABLE_SPACE = re.compile(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))|(?<=[≤≥]) ")  # before a unit, after a sign
_CONTROLS_TO_SPACES = dict.fromkeys(range(32), " ")


@dataclass(frozen=True)
class TextStyle:
    size: int  # in pixels
    colour: Colour
    weight: Weight = "Regular"

    @property
    def line_height(self) -> int:
        return round(self.size * 1.4)

    def in_colour(self, colour: Colour) -> "TextStyle":
        return replace(self, colour=colour)

    def font(self, text: str) -> ImageFont.FreeTypeFont:
        """Return the first font that has every character of `text`, which has been through `printable`."""
        return _load_font(_font_with(text, self.weight) or _main_font(self.weight), self.size)

    def width(self, text: str) -> float:
        text = printable(text)
        return self.font(text).getlength(text)

    def wrap(self, text: str, width: float) -> list[str]:
        """Break a text into lines at spaces, and inside any word that is wider than a line."""
        lines, rest = [], _UNBREAKABLE_SPACE.sub("\u00a0", printable(text))
        while rest:
            end = self._characters_that_fit(rest, width)
            space = rest.rfind(" ", 0, end + 1)
            end = space if end < len(rest) and space > 0 else end
            lines.append(rest[:end])
            rest = rest[end:].lstrip(" ")
        return lines

    def _characters_that_fit(self, text: str, width: float) -> int:
        """Return at least 1, so that wrapping always advances."""
        end = min(len(text), int(width / self.size * 5))
        while end > 1 and (measured := self.width(text[:end])) > width:
            end = max(1, min(end - 1, int(end * width / measured) + 1))
        return end


BACKGROUND = (13, 16, 21)
BLACK = (0, 0, 0)
SURFACE = (27, 32, 41)  # behind bars, badges and banners
RULE = (44, 51, 63)
MUTED = (146, 156, 172)
SOFT = (198, 205, 216)
BRIGHT = (241, 244, 248)
AMBER = (255, 176, 92)
BLUE = (132, 184, 244)

KEY_NUMBER = TextStyle(104, BRIGHT, "Light")
SUMMARY = TextStyle(27, BRIGHT)
KEY_LABEL = TextStyle(26, SOFT)
HEADING = TextStyle(24, BRIGHT, "Semibold")
BOLD = TextStyle(22, BRIGHT, "Semibold")
BODY = TextStyle(22, SOFT)
SECONDARY = TextStyle(22, MUTED)
CAPTION = TextStyle(19, MUTED)


def can_draw(text: str) -> bool:
    return _font_with(text, "Regular") is not None


def printable(text: str) -> str:
    """Return a text as one line. If no font has all its characters, the rare ones become "[U+XXXX]"."""
    text = " ".join(
        filter(None, unicodedata.normalize("NFC", text).translate(_CONTROLS_TO_SPACES).split(" "))
    )
    if can_draw(text):
        return text
    return "".join(
        char if _has_glyph(_main_font("Regular"), char) else f"[U+{ord(char):04X}]" for char in text
    )


def _main_font(weight: Weight) -> str:
    return f"source-sans/ttf/SourceSans3-{weight}.ttf"


def _font_with(text: str, weight: Weight) -> str | None:
    fonts = (_main_font(weight), *_FALLBACK_FONTS)
    return next((font for font in fonts if all(_has_glyph(font, char) for char in set(text))), None)


@lru_cache(maxsize=4096)
def _has_glyph(font: str, char: str) -> bool:
    if unicodedata.bidirectional(char) in ("R", "AL") and not features.check("raqm"):
        return False  # without raqm, right-to-left text would be drawn backwards
    return _glyph(font, char) != _glyph(font, _NONCHARACTER)


@lru_cache(maxsize=16)
def _glyph(font: str, char: str) -> bytes:
    return bytes(_load_font(font, 16).getmask(char))


@cache
def _load_font(font: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(_FONT_FOLDER / font), size)
