"""A study, divided into what the rules take or leave as a whole."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from analyzers.dicom.instances import CT_CLASSES, Instance
from analyzers.dicom.part10 import parse_file
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer
from node.config.rules import Rule
from node.routing.attributes import Attributes
from node.routing.judgement import Judgement, judge

# A lobe SEG only adds to a scan's result. Whoever sends one must not bring in a scan that no rule takes.
COMPANION = "SEG"


@dataclass(frozen=True, eq=False)
class Subject:
    """A CT series, since a part of one would give wrong numbers, or any other image by itself."""

    instances: tuple[Instance, ...]
    accepted_by: frozenset[str]
    judgement: Judgement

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
) -> list[Subject]:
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
        subjects.append(Subject(tuple(group), accepted_by, judge(rules, concerned, _read(group, senders))))
    return subjects


def attributes_of(path: Path, sender: str) -> Attributes:
    return Attributes(lambda: parse_file(path).header, sender)


def _read(instances: Iterable[Instance], senders: Mapping[Path, str]) -> Iterable[Attributes]:
    """One at a time: a study's headers together may fill the memory."""
    return (attributes_of(instance.path, senders[instance.path]) for instance in instances)
