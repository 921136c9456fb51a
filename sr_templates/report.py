"""A result's findings, or one of its scores, as they are to be published: what objects and pages share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from functools import cached_property
from math import isfinite
from typing import NamedTuple

from analyzers.geometry import Source
from analyzers.results import Findings, LabelMap, Measure, Result, Score
from sr_templates import score_text
from sr_templates.encoding import Attributes, new_uid, plain
from sr_templates.header import SourceHeader
from sr_templates.types import Palette, Policy, Predecessor

DISCLAIMER = "Not a certified medical device. Check these figures against the images."


class Topic(Enum):
    WARNING = "Warning"
    NOTE = "Note"
    LIFTED_LIMIT = "Caveat"
    REPLACEMENT = "Replacement"


class Remark(NamedTuple):
    topic: Topic
    text: str


@dataclass(frozen=True)
class Report(ABC):
    result: Result
    policy: Policy
    header: SourceHeader | None  # None if the scan was not DICOM
    created: datetime

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def summary(self) -> str:
        """What a radiologist can paste into the report."""

    @property
    @abstractmethod
    def predecessor(self) -> Predecessor | None:
        """The SR that this report's own replaces."""

    @property
    def version(self) -> int:
        return self.policy.version

    @property
    def notes(self) -> tuple[str, ...]:
        return ()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The settings that the result's figures depend on. Its scores name them too."""
        return self.result.findings.parameters if self.result.findings else ()

    @property
    def parameters_line(self) -> str:
        return f"Parameters: {'; '.join(self.parameters)}." if self.parameters else ""

    @property
    def replacement(self) -> str | None:
        """The sentence that a result carries if it is not the first of its kind."""
        declined_at = self.policy.declined_at
        of_notice = f'Replaces the "Not analysed" page of {_moment(declined_at)}.' if declined_at else None
        return " ".join(filter(None, [self._replaced_result(), of_notice])) or None

    def _replaced_result(self) -> str | None:
        if self.version == 1:
            return None
        predecessor = self.predecessor
        what = (
            f"the result of {_moment(predecessor.created)}" if predecessor else f"version {self.version - 1}"
        )
        withdrawn = ", which was withdrawn" * self.policy.follows_withdrawal
        # A destination that was down may have missed the version between.
        return (
            f"Version {self.version}, replaces {what}{withdrawn}{', and all before it' * (self.version > 2)}."
        )

    @property
    def remarks(self) -> list[Remark]:
        texts = {
            Topic.WARNING: self.result.warnings + (self.header.warnings if self.header else ()),
            Topic.NOTE: self.notes,
            Topic.LIFTED_LIMIT: self.result.lifted_limits,
            Topic.REPLACEMENT: (self.replacement,),
        }
        return [Remark(topic, text) for topic in Topic for text in texts[topic] if text]

    @property
    def image_comments(self) -> list[str]:
        """What no image may go without."""
        binding = (Topic.LIFTED_LIMIT, Topic.REPLACEMENT)
        remarks = [f"{topic.value}: {text}" for topic, text in self.remarks if topic in binding]
        return list(filter(None, [*remarks, self.parameters_line]))

    @cached_property
    def is_ascii(self) -> bool:
        """Whether all that the objects say can be written in any character set."""
        texts = [self.result.analyzer, self.result.version, self.title, self.summary, *self._other_texts()]
        texts += [*self.parameters, *(remark.text for remark in self.remarks)]
        return plain("".join(texts)).isascii()

    @abstractmethod
    def _other_texts(self) -> Iterator[str]: ...


@dataclass(frozen=True)
class FindingsReport(Report):
    @cached_property
    def findings(self) -> Findings:
        """In the policy's colours, with only the measures that may be shown."""
        assert self.result.findings
        return _to_show(self.result.findings, self.policy)

    @cached_property
    def frame_of_reference(self) -> Attributes:
        """The scan's own. If it has none, all of the result's SEGs and overlays share a new one."""
        uid = self.header.text("FrameOfReferenceUID") if self.header else ""
        return {"FrameOfReferenceUID": uid or new_uid(), "PositionReferenceIndicator": None}

    @property
    def title(self) -> str:
        return self.findings.title

    @property
    def summary(self) -> str:
        return self.findings.summary

    @property
    def predecessor(self) -> Predecessor | None:
        return self.policy.replaces

    @property
    def notes(self) -> tuple[str, ...]:
        return self.findings.notes

    def _other_texts(self) -> Iterator[str]:
        for label_map in self.findings.label_maps:
            yield label_map.title
            yield from (one.label + one.definition + one.kind.meaning for one in label_map.segments)
        for values in (self.findings.quality, *(region.values for region in self.findings.regions)):
            yield from (
                measure.code.meaning + measure.unit.code.meaning for measure in values if measure.code
            )


@dataclass(frozen=True)
class ScoreReport(Report):
    score: Score

    @property
    def title(self) -> str:
        return score_text.marked_title(self.score)

    @property
    def summary(self) -> str:
        caveats = (f"{Topic.LIFTED_LIMIT.value}: {text}" for text in self.result.lifted_limits)
        return " ".join([score_text.score_summary(self.score), *caveats])

    @property
    def predecessor(self) -> Predecessor | None:
        return self.policy.replaces_scores.get(self.score.task)

    @property
    def image_comments(self) -> list[str]:
        model = f"Model: {self.score.model}, SHA-256 {self.score.checksum}"
        remarks = [f"{topic.value}: {text}" for topic, text in self.remarks]
        return list(
            filter(None, [score_text.score_summary(self.score), model, *remarks, self.parameters_line])
        )

    def _other_texts(self) -> Iterator[str]:
        yield from (self.score.model, self.score.basis, *self.score.caveats)


def _moment(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d at %H:%M}"


def shown_source(result: Result) -> Source:
    """Return the scan or radiograph that a result's pictures show."""
    return result.findings.reference.source if result.findings else next(iter(result.inputs.values()))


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


# MERGED: Other colours for a label map's segments.


_BLUE, _GREEN, _RED = (66, 120, 226), (58, 178, 108), (232, 68, 62)

# By segment key. The 3D-cPRM paper shows unclassified lung as normal.
_COLOURS_RGB: dict[Palette, dict[str, tuple[int, int, int]]] = {
    "standard": {},
    "paper": {"normal": _BLUE, "fsad": _GREEN, "emphysema": _RED, "unclassified": _BLUE},
}


def recoloured(label_map: LabelMap, palette: Palette) -> LabelMap:
    colours = _COLOURS_RGB[palette]
    segments = (replace(one, colour_rgb=colours.get(one.key, one.colour_rgb)) for one in label_map.segments)
    return replace(label_map, segments=tuple(segments))
