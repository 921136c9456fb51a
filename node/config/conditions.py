"""The conditions under a rule's `match` and `exclude`: how each is parsed, and which values satisfy it."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError
from pydicom.datadict import dictionary_VR, keyword_dict

from node.config.values import SettingError, did_you_mean

CALLER = "calling_ae_title"  # the only name in a condition that is not a DICOM keyword

STRUCT_FORMATS = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "UV": "Q", "SV": "q", "FL": "f", "FD": "d"}
SINGLE_VALUED_VRS = ("LT", "ST", "UT", "UR")  # a backslash in these does not separate values
_TEXT_VRS = ("AE", "AS", "CS", "DA", "DS", "DT", "IS", "LO", "PN", "SH", "TM", "UC", "UI", *SINGLE_VALUED_VRS)
_HEADER_TAGS = range(0x00080000, 0x7FE00008)  # after the file meta information, and before the pixel data
_DAYS_PER_AGE_UNIT = {"D": 1, "W": 7, "M": 365.25 / 12, "Y": 365.25}
_EXPECTED = "DICOM keywords and their values, such as {Modality: CT}"

# The lowest and highest number that a value can mean: the age 17Y lasts until the 18th birthday.
Span = tuple[float, float]


@dataclass(frozen=True)
class Presence:
    wanted: bool

    def passes(self, values: Sequence[str], vr: str) -> bool:
        return bool(values) == self.wanted


@dataclass(frozen=True)
class Pattern:
    """Text with DICOM's wildcards. fnmatch never backtracks over `*`, so matching cannot take long."""

    text: str

    def passes(self, values: Sequence[str], vr: str) -> bool:
        if "\\" in self.text:
            values = ["\\".join(values)]
        if vr == "PN":
            values = [spelling for name in values for spelling in (name, *name.split("="))]
        pattern = _normalize(self.text, vr).replace("[", "[[]")
        return any(fnmatchcase(_normalize(value, vr), pattern) for value in values)


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    def passes(self, values: Sequence[str], vr: str) -> bool:
        parse, _ = _ORDERED_VRS[vr]
        return any(self.low <= span[0] <= self.high for span in filter(None, map(parse, values)))


@dataclass(frozen=True)
class Condition:
    """One `Keyword: value` entry. It is met if any of its alternatives passes."""

    keyword: str
    alternatives: tuple[Presence | Pattern | Range, ...]

    def is_met(self, values: Sequence[str]) -> bool:
        vr = vr_of(self.keyword)
        return any(alternative.passes(values, vr) for alternative in self.alternatives)


def vr_of(keyword: str) -> str:
    """Return the value representation of a keyword, or of the last keyword in a dotted path."""
    return "AE" if keyword == CALLER else dictionary_VR(keyword.rpartition(".")[2])[:2]


def read_condition(keyword: str, value: object) -> Condition:
    """Parse one entry, or raise a `SettingError` that says how to correct it."""
    alternatives = value if isinstance(value, list) and value else [value]
    try:
        if keyword != CALLER:
            _check_keyword(keyword)
        return Condition(keyword, tuple(_read_alternative(each, vr_of(keyword)) for each in alternatives))
    except ValueError as error:
        raise SettingError((keyword,), str(error)) from None


def _read_conditions(entries: object) -> tuple[Condition, ...]:
    if not isinstance(entries, dict):
        raise ValueError(f"Expected {_EXPECTED}.")
    return tuple(read_condition(keyword, value) for keyword, value in entries.items())


Conditions = Annotated[tuple[Condition, ...], PlainValidator(_read_conditions), Field(description=_EXPECTED)]


def _check_keyword(path: str) -> None:
    keywords = path.split(".")
    if ":" in path:
        raise ValueError("Put a space after the colon.")
    if unknown := [keyword for keyword in keywords if not keyword or keyword not in keyword_dict]:
        advice = did_you_mean(unknown[0], [CALLER, *keyword_dict]) or "Use one such as StudyDescription."
        raise ValueError(f"There is no such DICOM keyword. {advice}")
    if others := [keyword for keyword in keywords[:-1] if vr_of(keyword) != "SQ"]:
        raise ValueError(f"{others[0]} is not a sequence, so no keyword can follow it.")
    if keyword_dict[keywords[0]] not in _HEADER_TAGS:
        raise ValueError("Rules cannot match the file meta information (group 0002) or the pixel data.")
    if path in ("CodeValue", "CodeMeaning", "CodingSchemeDesignator"):
        raise ValueError(f"Name the sequence that contains it, such as ProcedureCodeSequence.{path}.")


def _read_alternative(value: object, vr: str) -> Presence | Pattern | Range:
    if isinstance(value, dict) and value.keys() == {"present"}:
        try:
            return Presence(TypeAdapter(bool).validate_python(value["present"]))
        except ValidationError:
            raise ValueError("Write {present: true} or {present: false}.") from None
    if vr == "SQ":
        raise ValueError("It is a sequence. Name a keyword inside it after a dot, or write {present: true}.")
    if vr not in (*_TEXT_VRS, *STRUCT_FORMATS):
        raise ValueError("It contains binary data, which a rule cannot match.")
    if isinstance(value, dict) and value and value.keys() <= {"min", "max"}:
        return _read_range(value, vr)
    if not isinstance(value, str) or not (text := value.strip()):
        raise ValueError("Expected a value, a 'pattern*', {min: …, max: …}, {present: false}, or a list.")
    if vr in _ORDERED_VRS and not {"*", "?"} & set(text):
        return Range(*_read_span(text, vr))
    return _read_pattern(text, vr)


def _read_pattern(text: str, vr: str) -> Pattern:
    """Reject common slips. A pattern that can never match would fail silently, and so exclude nothing."""
    if vr == "CS" and re.search("[,|;]", text):
        raise ValueError("It is read as a single code. Write a list in brackets, such as [CR, DX].")
    if unicodedata.category(text[0]) == "Pi":
        raise ValueError("It has curly quotes. Use 'straight' ones.")
    if re.match(r"\.\*|\(\?i\)", text):
        raise ValueError("A pattern is not a regular expression. Use * for any text and ? for one character.")
    return Pattern(text)


def _read_range(bounds: dict[str, object], vr: str) -> Range:
    if vr not in _ORDERED_VRS:
        raise ValueError("It contains text, which has no min or max. Give a value, a 'pattern*' or a list.")
    low = _read_span(bounds["min"], vr)[0] if "min" in bounds else -math.inf
    high = _read_span(bounds["max"], vr)[1] if "max" in bounds else math.inf
    if low > high:
        raise ValueError("Its min is above its max. To wrap around, list two ranges: [{min: …}, {max: …}].")
    return Range(low, high)


def _read_span(value: object, vr: str) -> Span:
    parse, example = _ORDERED_VRS[vr]
    if not isinstance(value, str) or not (span := parse(value.strip())):
        raise ValueError(f"Give {example}. For a range, write {{min: …, max: …}}.")
    return span


def _normalize(text: str, vr: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.rstrip("^ ") if vr == "PN" else folded


def read_date(text: str) -> date | None:
    parts = re.fullmatch(r"(\d{4})([-.]?)(\d\d)\2(\d\d)", text, re.ASCII)
    try:
        return date(*map(int, parts.group(1, 3, 4))) if parts else None
    except ValueError:
        return None


def _number_span(text: str) -> Span | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return (value, value) if math.isfinite(value) else None


def _age_span_days(text: str) -> Span | None:
    if not (parts := re.fullmatch(r"(\d{1,4}) ?([DWMY]?)", text.upper(), re.ASCII)):
        return None
    count, days = int(parts[1]), _DAYS_PER_AGE_UNIT[parts[2] or "Y"]
    return count * days, math.nextafter((count + 1) * days, 0)


def _date_span_days(text: str) -> Span | None:
    day = read_date(text)
    return (day.toordinal(), day.toordinal()) if day else None


def _time_span_seconds(text: str) -> Span | None:
    parts = re.fullmatch(r"(\d\d|\d(?=:))(?::?([0-5]\d)(?::?([0-5]\d|60)(?:\.\d*)?)?)?", text, re.ASCII)
    if not parts or int(parts[1]) > 23:
        return None
    given = [(int(part), unit) for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True) if part]
    seconds = sum(count * unit for count, unit in given)
    return seconds, math.nextafter(seconds + given[-1][1], 0)


# The value representations that allow `min` and `max`, each with its parser and an example for errors.
_ORDERED_VRS: dict[str, tuple[Callable[[str], Span | None], str]] = {
    **dict.fromkeys(("DS", "IS", *STRUCT_FORMATS), (_number_span, "a number, such as 2.5")),
    **dict.fromkeys(("DA", "DT"), (_date_span_days, "a date, such as 2024-12-31")),
    "AS": (_age_span_days, "an age, such as 18Y, 6M, 2W or 10D"),
    "TM": (_time_span_seconds, "a time, such as 07:30"),
}
