"""The content that pages and DICOM objects share: title, summary, remarks and parameters.

A result gives one FindingsReport for its measurements, and one ScoreReport for each of its scores.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from functools import cached_property
from math import isfinite
from typing import NamedTuple

from analyzers.geometry import Source
from analyzers.results import Findings, LabelMap, Measure, Result, Score
from sr_templates.encoding import Attributes, ascii_signs, new_uid
from sr_templates.header import SourceHeader
from sr_templates.score_text import score_summary, score_title
from sr_templates.types import Palette, Policy, Predecessor

DISCLAIMER = "Not a certified medical device. Check these figures against the images."

_BLUE, _GREEN, _RED = (66, 120, 226), (58, 178, 108), (232, 68, 62)
# Colours that override a segment's own, by segment key. The 3D-cPRM paper shows unclassified lung as normal.
_PALETTES: dict[Palette, dict[str, tuple[int, int, int]]] = {
    "standard": {},
    "paper": {"normal": _BLUE, "fsad": _GREEN, "emphysema": _RED, "unclassified": _BLUE},
}


class RemarkKind(Enum):
    """Each value is the label that is printed before the remark."""

    COPIED_SERIES = "Patient identity warning"
    WARNING = "Warning"
    NOTE = "Note"
    LIFTED_LIMIT = "Caveat"  # an acquisition limit that `--force` overrode
    REPLACEMENT = "Replacement"


class Remark(NamedTuple):
    kind: RemarkKind
    text: str

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.text}"


@dataclass(frozen=True)
class Report:
    result: Result
    policy: Policy
    header: SourceHeader | None  # None if the scan was not DICOM
    created: datetime
    title: str
    summary: str  # for the radiologist to paste into a report
    notes: tuple[str, ...]
    predecessor: Predecessor | None  # the SR that this report's SR replaces

    @property
    def parameters(self) -> tuple[str, ...]:
        """The settings that the measurements depend on. The reports of scores list them too."""
        return self.result.content.parameters if self.result.content else ()

    @property
    def algorithms(self) -> tuple[tuple[str, str], ...]:
        """The name and version of each algorithm that made the report's numbers."""
        return ((self.result.analyzer, self.result.version),)

    @property
    def parameters_line(self) -> str:
        return f"Parameters: {'; '.join(self.parameters)}." if self.parameters else ""

    @property
    def replacement(self) -> str:
        """The sentences that say what this result replaces, or "" if it replaces nothing."""
        version, earlier, sentences = self.policy.version, self.predecessor, []
        if version > 1:
            # An anonymised copy of a study may not have the original's results.
            previous = f"{'any copy of ' if self.policy.copied_series else ''}version {version - 1}"
            what = f"the result of {_format_time(earlier.created)}" if earlier else previous
            what += ", which was withdrawn" if self.policy.follows_withdrawal else ""
            what += ", and all earlier versions" if version > 2 else ""  # a PACS may have missed a version
            sentences.append(f"Version {version}, replaces {what}.")
        if self.policy.declined_at:
            sentences.append(f'Replaces the "Not analysed" page of {_format_time(self.policy.declined_at)}.')
        return " ".join(sentences)

    @property
    def copied_series_warning(self) -> str:
        """It names no other patient, UID or date, because this study may be an anonymised copy."""
        if not self.policy.copied_series:
            return ""
        return (
            "If this study contains any of the following series, do not use them. "
            f"They were made under other patient details: {'; '.join(self.policy.copied_series)}."
        )

    def remarks(self, *kinds: RemarkKind) -> list[Remark]:
        """Return the remarks of the given kinds in that order, or all remarks if no kind is given."""
        texts = {
            RemarkKind.COPIED_SERIES: (self.copied_series_warning,),
            RemarkKind.WARNING: self.result.warnings + (self.header.warnings if self.header else ()),
            RemarkKind.NOTE: self.notes,
            RemarkKind.LIFTED_LIMIT: self.result.lifted_limits,
            RemarkKind.REPLACEMENT: (self.replacement,),
        }
        return [Remark(kind, text) for kind in kinds or RemarkKind for text in texts[kind] if text]

    @property
    def image_comments(self) -> list[str]:
        """The lines of Image Comments in each SEG and capture, which may be viewed without the report."""
        remarks = self.remarks(RemarkKind.COPIED_SERIES, RemarkKind.LIFTED_LIMIT, RemarkKind.REPLACEMENT)
        return [*map(str, remarks), self.parameters_line]

    @cached_property
    def is_ascii(self) -> bool:
        """Whether the report's own text is ASCII, and so can be written in any character set."""
        return ascii_signs("".join(self._texts())).isascii()

    def _texts(self) -> Iterator[str]:
        yield from (self.result.analyzer, self.result.version, self.title, self.summary, *self.parameters)
        yield from (remark.text for remark in self.remarks())


@dataclass(frozen=True)
class FindingsReport(Report):
    findings: Findings  # in the policy's palette, with only the measurements that may be shown
    frame_of_reference: Attributes  # the scan's. If it has none, all SEGs and overlays share one new UID

    def _texts(self) -> Iterator[str]:
        yield from super()._texts()
        for label_map in self.findings.label_maps:
            yield label_map.title
            yield from (s.label + s.definition + s.kind.meaning for s in label_map.segments)
        for values in (self.findings.quality, *(region.values for region in self.findings.regions)):
            yield from (m.code.meaning + m.unit.code.meaning for m in values if m.code)


@dataclass(frozen=True)
class ScoreReport(Report):
    score: Score

    @property
    def algorithms(self) -> tuple[tuple[str, str], ...]:
        return (*super().algorithms, (self.score.model, self.score.checksum))

    @property
    def image_comments(self) -> list[str]:
        model = f"Model: {self.score.model}, SHA-256 {self.score.checksum}"
        remarks, score = [*map(str, self.remarks())], [score_summary(self.score), model]
        before = len(self.remarks(RemarkKind.COPIED_SERIES))  # a viewer may show only the first line
        return [*remarks[:before], *score, *remarks[before:], self.parameters_line]

    def _texts(self) -> Iterator[str]:
        yield from (*super()._texts(), self.score.model, self.score.basis, *self.score.caveats)


def findings_report(
    result: Result, findings: Findings, policy: Policy, header: SourceHeader | None, created: datetime
) -> FindingsReport:
    shown = replace(
        findings,
        regions=tuple(replace(region, values=_reportable(region.values)) for region in findings.regions),
        label_maps=tuple(apply_palette(label_map, policy.palette) for label_map in findings.label_maps),
        quality=_reportable(findings.quality),
    )
    uid = header.text("FrameOfReferenceUID") if header else ""
    frame: Attributes = {"FrameOfReferenceUID": uid or new_uid(), "PositionReferenceIndicator": None}
    words = shown.title, shown.summary, shown.notes
    return FindingsReport(result, policy, header, created, *words, policy.replaces, shown, frame)


def score_report(
    result: Result, score: Score, policy: Policy, header: SourceHeader | None, created: datetime
) -> ScoreReport:
    caveats = (str(Remark(RemarkKind.LIFTED_LIMIT, text)) for text in result.lifted_limits)
    summary, predecessor = " ".join([score_summary(score), *caveats]), policy.replaces_scores.get(score.task)
    return ScoreReport(result, policy, header, created, score_title(score), summary, (), predecessor, score)


def displayed_source(result: Result) -> Source:
    """Return the CT series or radiograph that the result's pages show."""
    return result.findings.reference.source if result.findings else next(iter(result.inputs.values()))


def apply_palette(label_map: LabelMap, palette: Palette) -> LabelMap:
    colours = _PALETTES[palette]
    segments = (replace(s, colour_rgb=colours.get(s.key, s.colour_rgb)) for s in label_map.segments)
    return replace(label_map, segments=tuple(segments))


def _reportable(values: Mapping[Measure, float]) -> dict[Measure, float]:
    return {measure: float(value) for measure, value in values.items() if measure.code and isfinite(value)}


def _format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d at %H:%M}"
