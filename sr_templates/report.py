"""One result as it is to be published: all that its objects and pages have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from functools import cached_property
from math import isfinite
from typing import NamedTuple

from analyzers.results import Findings, Measure, Result
from sr_templates.encoding import plain
from sr_templates.header import Header, read_header
from sr_templates.palettes import recoloured
from sr_templates.policy import Policy

DISCLAIMER = "Not a certified medical device. Check these figures against the images."


class Topic(Enum):
    WARNING = "Warning"
    NOTE = "Note"
    LIFTED_LIMIT = "Limit lifted"
    REPLACEMENT = "Replacement"


class Remark(NamedTuple):
    topic: Topic
    text: str


@dataclass(frozen=True)
class Report:
    result: Result
    findings: Findings  # in the policy's colours, with only the measures that may be shown
    policy: Policy
    header: Header | None  # None if the scan was not DICOM
    created: datetime

    @classmethod
    def of(cls, result: Result, policy: Policy) -> "Report":
        if result.findings is None:
            raise ValueError(f"Only a done result can be rendered; this one is {result.status}.")
        frame = next(filter(None, result.findings.reference.source.frames), None)
        header = read_header(frame.path) if frame else None
        return cls(result, _to_show(result.findings, policy), policy, header, datetime.now())

    @property
    def replacement(self) -> str | None:
        """The sentence that a result carries if it is not the first of its kind."""
        version, predecessor = self.policy.version, self.policy.replaces
        if predecessor:
            local_time = predecessor.created.astimezone()
            return f"Version {version}, replaces the result of {local_time:%Y-%m-%d at %H:%M}."
        return f"Version {version}, replaces version {version - 1}." if version > 1 else None

    @property
    def remarks(self) -> list[Remark]:
        texts = {
            Topic.WARNING: self.result.warnings + (self.header.warnings if self.header else ()),
            Topic.NOTE: self.findings.notes,
            Topic.LIFTED_LIMIT: self.result.lifted_limits,
            Topic.REPLACEMENT: (self.replacement,),
        }
        return [Remark(topic, text) for topic in Topic for text in texts[topic] if text]

    @cached_property
    def is_ascii(self) -> bool:
        """Whether all that the objects say can be written in any character set."""
        findings = self.findings
        texts = [self.result.analyzer, self.result.version, findings.title, findings.summary]
        texts += [remark.text for remark in self.remarks]
        for label_map in findings.label_maps:
            texts += [
                label_map.title,
                *(one.label + one.definition + one.kind.meaning for one in label_map.segments),
            ]
        for values in (findings.quality, *(region.values for region in findings.regions)):
            texts += [measure.code.meaning + measure.unit.code.meaning for measure in values if measure.code]
        return plain("".join(texts)).isascii()


def _to_show(findings: Findings, policy: Policy) -> Findings:
    return replace(
        findings,
        regions=tuple(
            replace(region, values=_coded_and_finite(region.values)) for region in findings.regions
        ),
        label_maps=tuple(recoloured(label_map, policy.palette) for label_map in findings.label_maps),
        quality=_coded_and_finite(findings.quality),
    )


def _coded_and_finite(values: Mapping[Measure, float]) -> dict[Measure, float]:
    return {measure: float(value) for measure, value in values.items() if measure.code and isfinite(value)}
