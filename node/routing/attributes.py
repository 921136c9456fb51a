"""An image's values by DICOM keyword, wherever in the header a user would look for them."""

import struct
from collections.abc import Callable, Iterator
from functools import cached_property

from pydicom.datadict import dictionary_VR, keyword_dict, keyword_for_tag
from pydicom.dataelem import RawDataElement

from analyzers.dicom.headers import Header
from node.routing.scales import read_date

CALLER = "calling_ae_title"

_STRUCT_CODES = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "UV": "Q", "SV": "q", "FL": "f", "FD": "d"}
_SINGLE_TEXTS = ("LT", "ST", "UT", "UR")  # a backslash in these parts no values
_TEXTS = ("AE", "AS", "CS", "DA", "DS", "DT", "IS", "LO", "PN", "SH", "TM", "UC", "UI", *_SINGLE_TEXTS)
READABLE = (*_TEXTS, *_STRUCT_CODES)
_CHARACTER_SET = keyword_dict["SpecificCharacterSet"]


def vr_of(keyword: str) -> str:
    """Return the value representation of a keyword, or of the last one in a path through sequences."""
    return "AE" if keyword == CALLER else dictionary_VR(keyword.rpartition(".")[2])[:2]


class Attributes:
    """The header is read only once a rule asks for something in it."""

    def __init__(self, header: Callable[[], Header], sender: str) -> None:
        self._read_header, self._sender = header, sender

    def values(self, keyword: str) -> list[str]:
        """Return every value as text. An absent or empty attribute has none."""
        if keyword == CALLER:
            return [self._sender]
        for places in self._places():
            if found := [value for place in places for value in self._values_in(place, keyword)]:
                return found
        return self._implied(keyword)

    @cached_property
    def _header(self) -> Header:
        return self._read_header()

    def _places(self) -> Iterator[list[Header]]:
        yield [self._header]
        yield self._header.items("RequestAttributesSequence")
        yield self._shared_groups
        yield self._frame_groups

    @cached_property
    def _shared_groups(self) -> list[Header]:
        return _groups(self._header.items("SharedFunctionalGroupsSequence"))

    @cached_property
    def _frame_groups(self) -> list[Header]:
        return _groups(self._header.items("PerFrameFunctionalGroupsSequence"))

    def _implied(self, keyword: str) -> list[str]:
        if keyword == "ContrastBolusAgent":  # as an enhanced image gives it
            return self.values("ContrastBolusAgentSequence.CodeMeaning")
        return _age_at_study(self._header) if keyword == "PatientAge" else []

    def _values_in(self, place: Header, path: str) -> list[str]:
        keyword, _, rest = path.partition(".")
        if keyword not in place:
            return []
        if (vr := vr_of(keyword)) == "SQ":
            items = place.items(keyword)
            return [v for item in items for v in self._values_in(item, rest)] if rest else [""] * len(items)
        if vr in _STRUCT_CODES:
            return _binary_values(place, keyword, vr)
        text = self._with_character_set(place).text(keyword)
        text = text.replace(",", ".") if vr == "DS" else text  # some programs write a decimal comma
        values = filter(None, map(str.strip, [text] if vr in _SINGLE_TEXTS else text.split("\\")))
        return [value[:8] if vr == "DT" else value for value in values]

    def _with_character_set(self, place: Header) -> Header:
        if _CHARACTER_SET in place.elements or _CHARACTER_SET not in self._header.elements:
            return place
        return Header({**place.elements, _CHARACTER_SET: self._header.elements[_CHARACTER_SET]})


def _groups(holders: list[Header]) -> list[Header]:
    """Return each set of functional groups, and the items of its groups."""
    return holders + [
        item
        for holder in holders
        for tag in holder.elements
        if (keyword := keyword_for_tag(tag)) and vr_of(keyword) == "SQ"
        for item in holder.items(keyword)
    ]


def _binary_values(place: Header, keyword: str, vr: str) -> list[str]:
    element = place.elements[keyword_dict[keyword]]
    if not isinstance(element, RawDataElement):
        return []
    layout = struct.Struct("><"[element.is_little_endian] + _STRUCT_CODES.get(element.VR or vr, "x"))
    raw = element.value or b""
    whole = raw[: len(raw) - len(raw) % layout.size]
    numbers = [number for unpacked in layout.iter_unpack(whole) for number in unpacked]
    return [f"{number:.{7 if vr == 'FL' else 15}g}" for number in numbers]  # a stored 0.7 is then 0.7


def _age_at_study(header: Header) -> list[str]:
    born, seen = read_date(header.code("PatientBirthDate")), read_date(header.code("StudyDate"))
    if not born or not seen or seen < born:
        return []
    months = 12 * (seen.year - born.year) + seen.month - born.month - (seen.day < born.day)
    return [f"{months:03}M" if months else f"{(seen - born).days:03}D"]
