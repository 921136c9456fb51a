"""Numbers, ages, dates and times, as a rule or an image writes them."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase

from pydantic import TypeAdapter, ValidationError
from pydicom.datadict import dictionary_VR

# A value stands for all that it could mean: 17Y is every age from the 17th birthday to the eve of the 18th.
Span = tuple[float, float]

_DAYS = {"D": 1, "W": 7, "M": 365.25 / 12, "Y": 365.25}


@dataclass(frozen=True)
class Scale:
    example: str
    read: Callable[[str], Span | None]


def read_date(text: str) -> date | None:
    parts = re.fullmatch(r"(\d{4})([-.]?)(\d\d)\2(\d\d)", text, re.ASCII)
    try:
        return date(*map(int, parts.group(1, 3, 4))) if parts else None
    except ValueError:
        return None


def _number(text: str) -> Span | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return (value, value) if math.isfinite(value) else None


def _age(text: str) -> Span | None:
    if not (parts := re.fullmatch(r"(\d{1,4}) ?([DWMY]?)", text.upper(), re.ASCII)):
        return None
    count, days = int(parts[1]), _DAYS[parts[2] or "Y"]
    return _up_to(count * days, (count + 1) * days)


def _date(text: str) -> Span | None:
    day = read_date(text)
    return (day.toordinal(), day.toordinal()) if day else None


def _time(text: str) -> Span | None:
    parts = re.fullmatch(r"(\d\d|\d(?=:))(?::?([0-5]\d)(?::?([0-5]\d|60)(?:\.\d*)?)?)?", text, re.ASCII)
    if not parts or int(parts[1]) > 23:
        return None
    given = [(int(part), unit) for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True) if part]
    seconds = sum(count * unit for count, unit in given)
    return _up_to(seconds, seconds + given[-1][1])


def _up_to(start: float, end: float) -> Span:
    return start, math.nextafter(end, start)


SCALES = {
    **dict.fromkeys(
        ("DS", "IS", "US", "SS", "UL", "SL", "UV", "SV", "FL", "FD"), Scale("a number, such as 2.5", _number)
    ),
    "AS": Scale("an age, such as 18Y, 6M, 2W or 10D", _age),
    **dict.fromkeys(("DA", "DT"), Scale("a date, such as 2024-12-31", _date)),
    "TM": Scale("a time, such as 07:30", _time),
}


CALLER = "calling_ae_title"


def vr_of(keyword: str) -> str:
    """Return the value representation of a keyword, or of the last one in a path through sequences."""
    return "AE" if keyword == CALLER else dictionary_VR(keyword.rpartition(".")[2])[:2]


_STRUCT_CODES = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "UV": "Q", "SV": "q", "FL": "f", "FD": "d"}


_SINGLE_TEXTS = ("LT", "ST", "UT", "UR")  # a backslash in these parts no values


_TEXTS = ("AE", "AS", "CS", "DA", "DS", "DT", "IS", "LO", "PN", "SH", "TM", "UC", "UI", *_SINGLE_TEXTS)


READABLE = (*_TEXTS, *_STRUCT_CODES)


# MERGED: One line of a rule: a keyword, and the values, patterns and ranges that satisfy it.


FORMS = "a value, a 'pattern*', {min: …, max: …}, {present: false}, or a list of these"


@dataclass(frozen=True)
class Presence:
    wanted: bool

    def passes(self, values: Sequence[str], vr: str) -> bool:
        return bool(values) == self.wanted


@dataclass(frozen=True)
class Pattern:
    """DICOM's wild cards. fnmatch never backtracks over a `*`, so no pattern takes exponential time."""

    text: str

    def passes(self, values: Sequence[str], vr: str) -> bool:
        if "\\" in self.text:
            values = ["\\".join(values)]
        if vr == "PN":
            values = [spelling for name in values for spelling in (name, *name.split("="))]
        pattern = _folded(self.text, vr).replace("[", "[[]")
        return any(fnmatchcase(_folded(value, vr), pattern) for value in values)


@dataclass(frozen=True)
class Range:
    least: float
    most: float

    def passes(self, values: Sequence[str], vr: str) -> bool:
        return any(self.least <= span[0] <= self.most for span in filter(None, map(SCALES[vr].read, values)))


Test = Presence | Pattern | Range


@dataclass(frozen=True)
class Condition:
    keyword: str
    tests: tuple[Test, ...]

    def holds(self, values: Sequence[str]) -> bool:
        vr = vr_of(self.keyword)
        return any(test.passes(values, vr) for test in self.tests)


def read_condition(keyword: str, written: object) -> Condition:
    """Raise a `ValueError` with advice unless what is written suits the keyword."""
    alternatives = written if isinstance(written, list) and written else [written]
    return Condition(keyword, tuple(_read_test(each, vr_of(keyword)) for each in alternatives))


def _read_test(written: object, vr: str) -> Test:
    if isinstance(written, dict) and written.keys() == {"present"}:
        return _read_presence(written["present"])
    if vr == "SQ":
        raise ValueError("It is a sequence. Name a keyword inside it after a dot, or write {present: true}.")
    if vr not in READABLE:
        raise ValueError("It holds bytes, which no rule can match.")
    if isinstance(written, dict) and written and written.keys() <= {"min", "max"}:
        return _read_range(written, vr)
    if not isinstance(written, str) or not (text := written.strip()):
        raise ValueError(f"It takes {FORMS}.")
    if vr in SCALES and not {"*", "?"} & set(text):
        return Range(*_span(text, vr))
    return _read_pattern(text, vr)


def _read_pattern(text: str, vr: str) -> Pattern:
    """A pattern that can match nothing fails silently, and under `exclude` it lets everything through."""
    if vr == "CS" and re.search("[,|;]", text):
        raise ValueError("It is one code. Write a list in brackets, such as [CR, DX].")
    if unicodedata.category(text[0]) == "Pi":
        raise ValueError("It has curly quotes. Use 'straight' ones.")
    if re.match(r"\.\*|\(\?i\)", text):
        raise ValueError(
            "A pattern is not a regular expression. Use * for any text, and ? for one character."
        )
    return Pattern(text)


def _read_presence(written: object) -> Presence:
    try:
        return Presence(TypeAdapter(bool).validate_python(written))
    except ValidationError:
        raise ValueError("Write {present: true} or {present: false}.") from None


def _read_range(written: dict[str, object], vr: str) -> Range:
    if vr not in SCALES:
        raise ValueError("It holds text, which has no min or max. Give a value, a 'pattern*' or a list.")
    least = _span(written["min"], vr)[0] if "min" in written else -math.inf
    most = _span(written["max"], vr)[1] if "max" in written else math.inf
    if least > most:
        raise ValueError("Its min is over its max. For both ends, list two ranges: [{min: …}, {max: …}].")
    return Range(least, most)


def _span(written: object, vr: str) -> Span:
    if not isinstance(written, str) or not (span := SCALES[vr].read(written.strip())):
        raise ValueError(f"Give {SCALES[vr].example}. For a range, write {{min: …, max: …}}.")
    return span


def _folded(text: str, vr: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.rstrip("^ ") if vr == "PN" else folded
