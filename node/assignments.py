"""What the ledger gives a worker and gets back: plain values, so that a worker needs no database."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, NotRequired, Self, TypedDict

from analyzers.results import Comparison, Evidence, Findings, Measure, Result, Status, score_entry
from analyzers.visits import Visit
from node.lifecycle import Explanation, ResultState
from node.routing.router import Route
from node.storage import DataDirectory
from sr_templates.score_text import format_score, score_summary
from sr_templates.types import Predecessor, RenderedObject


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class Provenance:
    """What a result was made from."""

    analyzer: str
    family: str  # the analyzer at the top of its chain of fallbacks, which may be itself
    identity: str  # a digest of the patient's details
    images: frozenset[str]  # SOP Instance UIDs
    fingerprint: str  # a digest of the analyzer, the identity, the images and their correction tags


@dataclass(frozen=True)
class EarlierResult:
    id: int
    provenance: Provenance
    state: ResultState
    was_offered: bool
    version: int
    report: Predecessor | None  # the SR of its findings
    score_reports: Mapping[str, Predecessor]  # by task
    content: "ResultContent | None" = None
    header: bytes | None = None  # the patient and study tags of its objects
    used_rejected_images: bool = False  # `provenance` leaves them out


@dataclass(frozen=True)
class CopiedResults:
    """Results that were sent for the same pixels under another patient. A PACS may have copied them too."""

    version: int = 0  # the highest
    series: tuple[str, ...] = ()  # the number and description of each


@dataclass(frozen=True)
class Assignment:
    """One attempt at a job. Paths are relative to the data directory."""

    job_id: int
    lease: str
    study_uid: str
    senders: Mapping[str, str]  # the images' paths at the time of the claim, and who sent each
    folder: str  # where to write the objects
    earlier: tuple[EarlierResult, ...]  # oldest first
    declined_at: datetime | None  # when a "Not analysed" page was made, if no result has followed it
    rerun: bool
    copied: CopiedResults = CopiedResults()


@dataclass(frozen=True)
class WrittenObject:
    """A DICOM object that is synced to disk. Its fields are columns of `ObjectRow`."""

    kind: str
    sop_class_uid: str
    series_uid: str
    sop_instance_uid: str
    series_number: int
    description: str
    path: str
    task: str | None
    research_model: str | None


def write_object(obj: RenderedObject, data: DataDirectory, path: str) -> WrittenObject:
    with data.create(path) as file:
        obj.write(file)
    uids, score = (obj.sop_class_uid, obj.series_uid, obj.sop_instance_uid), obj.score
    research_model = score.model if score and score.evidence is Evidence.RESEARCH else None
    task = score.task if score else None
    return WrittenObject(obj.kind, *uids, obj.series_number, obj.description, path, task, research_model)


class MeasureLegend(TypedDict):
    label: str
    unit: str
    decimals: int
    is_headline: bool
    is_reported: bool  # it is in the SR and on the pages; the other measures are for researchers
    definition: NotRequired[str]  # spells out the label


class ScoreLegend(TypedDict):
    title: str
    printed: str  # the score as the pages print it


class Legend(TypedDict, total=False):
    """A result's labels, units and sentences, stored so that the node can show any analyzer's result."""

    title: str
    summary: str
    notes: Sequence[str]
    parameters: Sequence[str]  # the settings that it was made with, such as thresholds
    regions: Mapping[str, str]  # labels, by key
    measures: Mapping[str, MeasureLegend]  # by key
    scores: Mapping[str, ScoreLegend]  # by task
    fallback_reason: str | None  # why the preferred analyzer declined, if this is a fallback's result
    later_fallback_reason: str | None  # the same, in the latest analysis that confirmed this result
    filing: Sequence[str]  # the tags by which its objects are filed and placed. A change needs a new version


def notes_of(legend: Mapping[str, Any]) -> list[str]:
    """A confirmed result gets no new pages, so a new reason, such as an unfit expiration, is shown here."""
    notes, later = list(legend.get("notes", ())), legend.get("later_fallback_reason")
    is_new = later and later != legend.get("fallback_reason", later)  # 0.1.0 did not store the first reason
    return [*notes, f"A later analysis gave no further figures. {later}"] if is_new else notes


@dataclass(frozen=True)
class ResultContent:
    """A `Result` without its voxels. Its fields are columns of `ResultRow`."""

    analyzer_version: str
    status: Status
    reason: str | None
    created_at: datetime  # as its pages print it, so that a replacement can name it
    warnings: Sequence[str]
    inputs: Mapping[str, Mapping[str, str]]  # by role: the series' uid and label
    passed_over: Mapping[str, str]  # by series UID: why it was not used
    measurements: Mapping[str, Mapping[str, float]]
    scores: Sequence[Mapping[str, Any]]  # as in result.json, each with a summary
    legend: Legend

    @classmethod
    def of(cls, result: Result, fallback_reason: str | None, filing: Sequence[str] = ()) -> Self:
        legend = _legend_of(result.content) if result.content else Legend()
        scores = {s.task: ScoreLegend(title=s.title, printed=format_score(s, s.value)) for s in result.scores}
        return cls(
            result.version,
            result.status,
            result.reason,
            datetime.now(UTC),
            result.warnings,
            {role: {"uid": source.uid, "label": source.label} for role, source in result.inputs.items()},
            dict(result.passed_over),
            {
                region: {key: float(value) for key, value in values.items()}
                for region, values in result.measurements.items()
            },
            [score_entry(score) | {"summary": score_summary(score)} for score in result.scores],
            legend | {"scores": scores, "fallback_reason": fallback_reason, "filing": list(filing)},
        )


def content_fields(source: object) -> dict[str, Any]:
    """Return the fields of `ResultContent` from anything that has them, such as a `ResultRow`."""
    return {each.name: getattr(source, each.name) for each in fields(ResultContent)}


def _legend_of(findings: Findings | Comparison) -> Legend:
    return {
        "title": findings.title,
        "summary": findings.summary,
        "notes": list(findings.notes),
        "parameters": list(findings.parameters),
        "regions": {region.segment.key: region.segment.label for region in findings.regions},
        "measures": {one.key: _measure_legend(one) for region in findings.regions for one in region.values},
    }


def _measure_legend(measure: Measure) -> MeasureLegend:
    return {
        "label": measure.label,
        "unit": measure.unit.symbol,
        "decimals": measure.unit.decimals,
        "is_headline": measure.headline,
        "is_reported": measure.code is not None,
        "definition": measure.definition,
    }


@dataclass(frozen=True)
class NewResult:
    content: ResultContent
    provenance: Provenance
    route: Route
    header: bytes | None = None  # the patient and study tags of its objects
    withheld: Explanation | None = None  # why a successful analysis got no objects
    version: int | None = None
    replaces_id: int | None = None
    objects: tuple[WrittenObject, ...] = ()
    visit: Visit | None = None
    slices_path: str | None = None


@dataclass(frozen=True)
class JobOutcome:
    new: tuple[NewResult, ...] = ()
    # Earlier results that are still valid, by id: what this job found, or None if it could not check them.
    confirmed: Mapping[int, NewResult | None] = field(default_factory=dict)
    outdated: frozenset[int] = frozenset()  # earlier results that this job did not give again
    reason: str | None = None  # why no analyzer gave any result
    passed_over: Mapping[str, str] = field(default_factory=dict)  # by series UID: why the rules exclude it
    header: bytes | None = None  # the patient and study tags, for notices
    pixel_digests: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by series UID
    is_worth_retrying: bool = False  # as in `analyzers.pipeline.Analysis`
