"""Fonts and lines of text. No character is ever drawn as an empty box."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal

from PIL import ImageFont, features

Colour = tuple[int, int, int]
Weight = Literal["Light", "Regular", "Semibold"]

_FOLDER = files("weblate_fonts") / "static" / "weblate_fonts"
_FALLBACKS = tuple(f"kurinto/ttf/KurintoSans{region}-Rg.ttf" for region in ("", "JP", "SC", "TC", "KR"))
_NO_CHARACTER = "\uffff"  # every font answers it with its empty box
_BOUND_SPACE = re.compile(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))|(?<=[≤≥]) ")  # a number keeps its sign and unit
_AS_SPACES = dict.fromkeys(range(32), " ")


@dataclass(frozen=True)
class Style:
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
