"""Matches the rules' conditions against image headers, and explains the outcome."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydicom.datadict import keyword_dict, keyword_for_tag
from pydicom.dataelem import RawDataElement

from analyzers.dicom.age import read_stated_age_years
from analyzers.dicom.headers import Header
from analyzers.dicom.instances import CT_CLASSES, Instance
from analyzers.dicom.part10 import parse_file
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer
from node.config.conditions import CALLER, SINGLE_VALUED_VRS, STRUCT_FORMATS, read_date, vr_of
from node.config.rules import Rule

_CHARACTER_SET = keyword_dict["SpecificCharacterSet"]
_PATIENT_GROUP = 0x0010
# Explanations are logged, so they show only these values, which cannot identify a patient.
_SHOWN_VRS = ("AE", "CS", "DS", "IS", "US", "SS", "UL", "SL", "FL", "FD")  # outside the patient group
_SHOWN_KEYWORDS = (
    *("StudyDescription", "SeriesDescription", "ProtocolName", "ConvolutionKernel", "ContrastBolusAgent"),
    *("Manufacturer", "ManufacturerModelName", "StationName", "SOPClassUID"),
)
_MAX_SHOWN_LENGTH = 80


class Attributes:
    """An image's values by DICOM keyword. The header is not read until a rule needs it."""

    def __init__(self, header: Callable[[], Header], sender: str) -> None:
        self._read_header, self._sender = header, sender

    def values(self, keyword: str) -> list[str]:
        """Return every value as text. An absent or empty attribute has none."""
        if keyword == CALLER:
            return [self._sender]
        if keyword == "PatientAge" and read_stated_age_years(self._header) is None:
            return _age_from_dates(self._header)
        for datasets in self._search_order():
            if found := [value for dataset in datasets for value in self._values_in(dataset, keyword)]:
                return found
        if keyword == "ContrastBolusAgent":  # an enhanced image names the agent in a sequence
            return self.values("ContrastBolusAgentSequence.CodeMeaning")
        return []

    @cached_property
    def _header(self) -> Header:
        return self._read_header()

    def _search_order(self) -> Iterator[list[Header]]:
        yield [self._header]
        yield self._header.items("RequestAttributesSequence")
        yield self._shared_groups
        yield self._frame_groups

    @cached_property
    def _shared_groups(self) -> list[Header]:
        return _with_nested_items(self._header.items("SharedFunctionalGroupsSequence"))

    @cached_property
    def _frame_groups(self) -> list[Header]:
        return _with_nested_items(self._header.items("PerFrameFunctionalGroupsSequence"))

    def _values_in(self, dataset: Header, path: str) -> list[str]:
        keyword, _, rest = path.partition(".")
        if keyword not in dataset:
            return []
        if (vr := vr_of(keyword)) == "SQ":
            items = dataset.items(keyword)
            return [v for item in items for v in self._values_in(item, rest)] if rest else [""] * len(items)
        if vr in STRUCT_FORMATS:
            return _binary_values(dataset, keyword, vr)
        if _CHARACTER_SET not in dataset.elements and _CHARACTER_SET in self._header.elements:
            dataset = Header({**dataset.elements, _CHARACTER_SET: self._header.elements[_CHARACTER_SET]})
        text = dataset.text(keyword)
        text = text.replace(",", ".") if vr == "DS" else text  # some programs write a decimal comma
        values = filter(None, map(str.strip, [text] if vr in SINGLE_VALUED_VRS else text.split("\\")))
        return [value[:8] if vr == "DT" else value for value in values]


def attributes_of(path: Path, sender: str = "") -> Attributes:
    return Attributes(lambda: parse_file(path).header, sender)


def _with_nested_items(datasets: list[Header]) -> list[Header]:
    return datasets + [
        item
        for dataset in datasets
        for tag in dataset.elements
        if (keyword := keyword_for_tag(tag)) and vr_of(keyword) == "SQ"
        for item in dataset.items(keyword)
    ]


def _binary_values(dataset: Header, keyword: str, vr: str) -> list[str]:
    element = dataset.elements[keyword_dict[keyword]]
    if not isinstance(element, RawDataElement):
        return []
    layout = struct.Struct("><"[element.is_little_endian] + STRUCT_FORMATS.get(element.VR or vr, "x"))
    raw = element.value or b""
    whole = raw[: len(raw) - len(raw) % layout.size]
    numbers = [number for unpacked in layout.iter_unpack(whole) for number in unpacked]
    return [f"{number:.{7 if vr == 'FL' else 15}g}" for number in numbers]  # so a float32 0.7 equals 0.7


def _age_from_dates(header: Header) -> list[str]:
    born, scanned = read_date(header.code("PatientBirthDate")), read_date(header.code("StudyDate"))
    if not born or not scanned or scanned <= born:  # anonymisers write the same date in both
        return []
    months = 12 * (scanned.year - born.year) + scanned.month - born.month - (scanned.day < born.day)
    return [f"{months:03}M" if months else f"{(scanned - born).days:03}D"]


@dataclass(frozen=True)
class RuleMatch:
    """The outcome of matching the rules against one series or image."""

    rules: Sequence[Rule]  # the rules that apply to images of this kind, in order
    mismatches: Mapping[str, str]  # by rule name: describes an unmet condition of its `match`
    exclusions: Mapping[str, str]  # by rule name: describes a met condition of its `exclude`

    @property
    def selected_by(self) -> Rule | None:
        rejected = self.mismatches.keys() | self.exclusions.keys()
        return next((rule for rule in self.rules if rule.name not in rejected), None)

    def explain_rule(self, rule: Rule) -> str:
        if rule.name in self.exclusions:
            return f'Rule "{rule.name}" excludes it: {self.exclusions[rule.name]}.'
        if rule.name in self.mismatches:
            return f'Rule "{rule.name}" does not match it: {self.mismatches[rule.name]}.'
        return f'Rule "{rule.name}" selects it{"" if rule.analyzers else ", and runs no analyzer"}.'

    def explain(self) -> list[str]:
        """Return a sentence for each rule, down to the one that selects the images."""
        tried = self.rules[: self.rules.index(self.selected_by) + 1] if self.selected_by else self.rules
        return list(map(self.explain_rule, tried)) or ["No rule names an analyzer for images of this kind."]


def match_rules(rules: Sequence[Rule], analyzers: Collection[str], images: Iterable[Attributes]) -> RuleMatch:
    """Match images that the named analyzers accept. One image matches, or is excluded, for all of them."""
    rules = [rule for rule in rules if not rule.analyzers or any(map(rule.runs, analyzers))]
    matched: set[str] = set()
    mismatches: dict[str, str] = {}
    exclusions: dict[str, str] = {}
    for image in images:
        for rule in rules:
            if unmet := next((c for c in rule.match if not c.is_met(image.values(c.keyword))), None):
                mismatches.setdefault(rule.name, _describe(unmet.keyword, image, "has another value"))
            else:
                matched.add(rule.name)
            if met := next((c for c in rule.exclude if c.is_met(image.values(c.keyword))), None):
                exclusions.setdefault(rule.name, _describe(met.keyword, image, "has an excluded value"))
    return RuleMatch(rules, {name: mismatches[name] for name in mismatches.keys() - matched}, exclusions)


def _describe(path: str, image: Attributes, if_confidential: str) -> str:
    if not (values := image.values(path)):
        return f"{path} is absent"
    if vr_of(path) == "SQ":
        return f"{path} is present"
    keyword = path.rpartition(".")[2]
    is_about_patient = keyword_dict.get(keyword, 0) >> 16 == _PATIENT_GROUP
    if keyword not in _SHOWN_KEYWORDS and (is_about_patient or vr_of(keyword) not in _SHOWN_VRS):
        return f"{path} {if_confidential}"
    shown = "\\".join(dict.fromkeys(values))
    return f'{path} is "{shown[:_MAX_SHOWN_LENGTH]}{"…" * (len(shown) > _MAX_SHOWN_LENGTH)}"'


@dataclass(frozen=True, eq=False)
class ImageGroup:
    """What a rule selects as a unit: a whole CT series, as part of one gives wrong numbers, or one image."""

    instances: tuple[Instance, ...]
    accepted_by: frozenset[str]  # analyzer names
    match: RuleMatch

    @property
    def series_uid(self) -> str:
        return self.instances[0].series_uid

    @property
    def is_segmentation(self) -> bool:
        return self.instances[0].modality == "SEG"

    @property
    def selected_by(self) -> Rule | None:
        """A lobe SEG only adds to a scan's result, so it must not get an unselected scan analysed."""
        return None if self.is_segmentation else self.match.selected_by


def group_images(
    study: Study, rules: Sequence[Rule], analyzers: Sequence[Analyzer], senders: Mapping[Path, str]
) -> list[ImageGroup]:
    """Group the images that some analyzer accepts, and match the rules against each group."""
    members: defaultdict[tuple[str, str], dict[Instance, list[str]]] = defaultdict(dict)
    for instance in study.instances:
        if names := [analyzer.name for analyzer in analyzers if analyzer.accepts(instance)]:
            image_uid = "" if instance.sop_class_uid in CT_CLASSES else instance.sop_instance_uid
            members[instance.series_uid, image_uid][instance] = names
    groups = []
    for instances in members.values():
        accepted_by = frozenset[str]().union(*instances.values())
        is_segmentation = next(iter(instances)).modality == "SEG"  # any rule may exclude a SEG
        relevant = [analyzer.name for analyzer in analyzers] if is_segmentation else accepted_by
        # A generator, because all of a study's headers together may not fit in memory.
        images = (attributes_of(instance.path, senders[instance.path]) for instance in instances)
        groups.append(ImageGroup(tuple(instances), accepted_by, match_rules(rules, relevant, images)))
    return groups
