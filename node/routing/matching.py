"""An image's values by DICOM keyword, wherever in the header a user would look for them."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydicom.datadict import keyword_dict, keyword_for_tag
from pydicom.dataelem import RawDataElement

from analyzers.dicom.headers import Header
from analyzers.dicom.instances import CT_CLASSES, Instance
from analyzers.dicom.part10 import parse_file
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer
from node.config.conditions import _SINGLE_TEXTS, _STRUCT_CODES, CALLER, read_date, vr_of
from node.config.rules import Rule

_CHARACTER_SET = keyword_dict["SpecificCharacterSet"]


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


# MERGED: What each rule makes of a series, and why. No sentence gives a value that could tell who the patient is.  # noqa: E501


_PATIENT_GROUP = 0x0010
_HARMLESS_VRS = ("AE", "CS", "DS", "IS", "US", "SS", "UL", "SL", "FL", "FD")
_HARMLESS_TEXTS = (
    *("StudyDescription", "SeriesDescription", "ProtocolName", "ConvolutionKernel", "ContrastBolusAgent"),
    *("Manufacturer", "ManufacturerModelName", "StationName", "SOPClassUID"),
)
_LONGEST_VALUE = 80


@dataclass(frozen=True)
class RuleMatch:
    rules: Sequence[Rule]  # those that concern a series of this kind
    misses: Mapping[str, str]  # by rule: a line of its `match` that is not met
    exclusions: Mapping[str, str]  # by rule: a line of its `exclude` that is met

    @property
    def taker(self) -> Rule | None:
        return next((rule for rule in self.rules if not self.refusal_by(rule)), None)

    def refusal_by(self, rule: Rule) -> str | None:
        if exclusion := self.exclusions.get(rule.name):
            return f'Rule "{rule.name}" excludes it: {exclusion}.'
        miss = self.misses.get(rule.name)
        return miss and f'Rule "{rule.name}" does not match it: {miss}.'

    def sentences(self) -> list[str]:
        """Say why each rule lets it pass, down to the one that takes it."""
        taker = self.taker
        above = self.rules[: self.rules.index(taker)] if taker else self.rules
        refusals = list(filter(None, map(self.refusal_by, above)))
        if taker:
            for_none = "" if taker.analyzers else ", for no analyzer"
            return [*refusals, f'Rule "{taker.name}" takes it{for_none}.']
        return refusals or ["No rule names an analyzer for images of this kind."]


def judge(rules: Sequence[Rule], accepted_by: Collection[str], images: Iterable[Attributes]) -> RuleMatch:
    """A rule matches a series if it matches any of its images, and excludes it likewise."""
    rules = [rule for rule in rules if not rule.analyzers or any(map(rule.runs, accepted_by))]
    matched: set[str] = set()
    misses: dict[str, str] = {}
    exclusions: dict[str, str] = {}
    for image in images:
        for rule in rules:
            if unmet := next((c for c in rule.match if not c.holds(image.values(c.keyword))), None):
                misses.setdefault(rule.name, _state(unmet.keyword, image, "has another value"))
            else:
                matched.add(rule.name)
            if met := next((c for c in rule.exclude if c.holds(image.values(c.keyword))), None):
                exclusions.setdefault(rule.name, _state(met.keyword, image, "has an excluded value"))
    return RuleMatch(rules, {name: why for name, why in misses.items() if name not in matched}, exclusions)


def _state(keyword: str, image: Attributes, discreetly: str) -> str:
    if not (values := image.values(keyword)):
        return f"{keyword} is absent"
    if vr_of(keyword) == "SQ":
        return f"{keyword} is present"
    if not _is_harmless(keyword.rpartition(".")[2]):
        return f"{keyword} {discreetly}"
    shown = "\\".join(dict.fromkeys(values))
    return f'{keyword} is "{shown[:_LONGEST_VALUE]}{"…" * (len(shown) > _LONGEST_VALUE)}"'


def _is_harmless(keyword: str) -> bool:
    is_of_patient = keyword_dict.get(keyword, 0) >> 16 == _PATIENT_GROUP
    return keyword in _HARMLESS_TEXTS or (vr_of(keyword) in _HARMLESS_VRS and not is_of_patient)


# MERGED: A study, divided into what the rules take or leave as a whole.


# A lobe SEG only adds to a scan's result. Whoever sends one must not bring in a scan that no rule takes.
COMPANION = "SEG"


@dataclass(frozen=True, eq=False)
class ImageGroup:
    """A CT series, since a part of one would give wrong numbers, or any other image by itself."""

    instances: tuple[Instance, ...]
    accepted_by: frozenset[str]
    judgement: RuleMatch

    @property
    def series_uid(self) -> str:
        return self.instances[0].series_uid

    @property
    def is_companion(self) -> bool:
        return self.instances[0].modality == COMPANION

    @property
    def taker(self) -> Rule | None:
        return None if self.is_companion else self.judgement.taker


def subjects_of(
    study: Study, rules: Sequence[Rule], analyzers: Sequence[Analyzer], senders: Mapping[Path, str]
) -> list[ImageGroup]:
    """Return those that some analyzer could use."""
    groups: defaultdict[tuple[str, str], dict[Instance, list[str]]] = defaultdict(dict)
    for instance in study.instances:
        if names := [analyzer.name for analyzer in analyzers if analyzer.accepts(instance)]:
            image = "" if instance.sop_class_uid in CT_CLASSES else instance.sop_instance_uid
            groups[instance.series_uid, image][instance] = names
    subjects = []
    for group in groups.values():
        accepted_by = frozenset[str]().union(*group.values())
        is_companion = next(iter(group)).modality == COMPANION  # any rule may exclude one
        concerned = [analyzer.name for analyzer in analyzers] if is_companion else accepted_by
        subjects.append(ImageGroup(tuple(group), accepted_by, judge(rules, concerned, _read(group, senders))))
    return subjects


def attributes_of(path: Path, sender: str) -> Attributes:
    return Attributes(lambda: parse_file(path).header, sender)


def _read(instances: Iterable[Instance], senders: Mapping[Path, str]) -> Iterable[Attributes]:
    """One at a time: a study's headers together may fill the memory."""
    return (attributes_of(instance.path, senders[instance.path]) for instance in instances)
