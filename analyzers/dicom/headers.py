"""Typed access to raw data elements. Values are decoded on demand, so an unused bad value is harmless."""

import re
import struct
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from typing import TypeVar, cast

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.dataset import Dataset
from pydicom.tag import BaseTag
from pydicom.valuerep import PN_DELIMS, TEXT_VR_DELIMS
from pydicom.values import convert_SQ

from analyzers.input_checks import printable

Element = RawDataElement | DataElement
Value = TypeVar("Value", bound=Hashable)

# What pydicom raises on bytes that are cut short or are not valid data elements.
PARSING_ERRORS = (EOFError, OSError, ValueError, TypeError, LookupError, RuntimeError, struct.error)


@dataclass(frozen=True, slots=True)
class Header:
    """A data set or a sequence item. An absent or malformed value reads as empty."""

    elements: Mapping[int, Element]

    def __contains__(self, keyword: str) -> bool:
        return keyword_dict[keyword] in self.elements

    def code(self, keyword: str) -> str:
        """Return a value whose VR allows only ASCII, such as a UID, a date or a code string."""
        return printable(self._bytes(keyword).rstrip(b"\0").decode("latin-1")).strip()

    def text(self, keyword: str) -> str:
        """Return a name or description, decoded with the data set's character set."""
        encodings = convert_encodings(self.code("SpecificCharacterSet").split("\\"))
        delimiters = PN_DELIMS | {ord("=")} if keyword == "PatientName" else TEXT_VR_DELIMS
        return printable(decode_bytes(self._bytes(keyword), encodings, delimiters)).strip()

    def numbers(self, keyword: str) -> tuple[float, ...]:
        """Return the values of a DS or IS. Some programs write a DS with their locale's decimal comma."""
        stored = self._bytes(keyword).rstrip(b"\0")
        if b"," in stored and dictionary_VR(keyword) == "DS":
            stored = stored.replace(b",", b".")  # "1,100.5" is ambiguous, and fails to parse below
        try:
            values = tuple(map(float, stored.split(b"\\")))
        except ValueError:
            return ()
        return values if all(abs(value) < 1e15 for value in values) else ()  # rejects NaN and huge values

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)

    def integer(self, keyword: str) -> int | None:
        return None if (value := self.number(keyword)) is None else int(value)

    def binary(self, keyword: str, struct_code: str = "H") -> int | None:
        """Return the first value of a binary VR, by default US, truncated to an integer."""
        return None if (value := self.real(keyword, struct_code)) is None else int(value)

    def real(self, keyword: str, struct_code: str = "d") -> float | None:
        """Return the first value of a binary VR, by default FD, if it is finite."""
        element = self.elements.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement):
            return None
        try:
            layout = "><"[element.is_little_endian] + struct_code
            value: float = struct.unpack_from(layout, self._bytes(keyword))[0]
        except struct.error:
            return None
        return value if isfinite(value) else None

    def words(self, keyword: str) -> tuple[int, ...]:
        """Return the values of a US, SS or OW, as unsigned 16-bit integers."""
        element = self.elements.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement):
            return ()
        value = self._bytes(keyword)
        return struct.unpack_from(f"{'><'[element.is_little_endian]}{len(value) // 2}H", value)

    def items(self, keyword: str) -> list["Header"]:
        element = self.elements.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement):
            sequence = element.value if element else ()
        else:
            try:
                sequence = convert_SQ(self._bytes(keyword), element.is_implicit_VR, element.is_little_endian)
            except PARSING_ERRORS:
                return []
        return [Header({int(tag): value for tag, value in item.items()}) for item in sequence]

    def with_groups(self, parent: "Header", keywords: tuple[str, ...]) -> "Header":
        """Return this header overlaid with the first item of each named sequence of `parent`."""
        elements = dict(self.elements)
        for keyword in keywords:
            for item in parent.items(keyword)[:1]:
                elements.update(item.elements)
        return Header(elements)

    def as_dataset(self) -> Dataset:
        """Return the elements for pydicom, which decodes each when it is first accessed."""
        return Dataset({BaseTag(tag): element for tag, element in self.elements.items()})

    def _bytes(self, keyword: str) -> bytes:
        element = self.elements.get(keyword_dict[keyword])
        return (element.value or b"") if isinstance(element, RawDataElement) else b""


def find_word(words: str, text: str) -> str | None:
    """Return the first match of `words`, such as "MIP|MAX IP", ignoring case and punctuation."""
    found = re.search(rf"\b({words})\b", re.sub("[^A-Z]+", " ", text.upper()))
    return found[0] if found else None


def interned(value: Value) -> Value:
    """Return an equal value seen recently, if any, so that the files of a series share memory."""
    return cast(Value, _first_seen(value))


@lru_cache(maxsize=4096, typed=True)
def _first_seen(value: Hashable) -> Hashable:
    return value


@contextmanager
def without_pydicom_warnings() -> Iterator[None]:
    """Silence warnings about misspelt character sets and the like, which no user can act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield
