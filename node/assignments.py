"""What passes between the ledger and a worker: plain values, so that a worker needs no database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NotRequired, TypedDict

from analyzers.results import Evidence, Findings, Measure, Result, Status
from node.lifecycle import ResultState
from node.routing.router import Route
from node.storage import DataDirectory
from sr_templates.score_text import format_score
from sr_templates.types import Predecessor, RenderedObject


@dataclass(frozen=True)
class Provenance:
    """What a result was made from."""

    analyzer: str
    family: str  # the analyzer at the top of its chain of fallbacks, which may be itself
    identity: str  # a digest of the patient's
    images: frozenset[str]  # SOP Instance UIDs
    fingerprint: str


@dataclass(frozen=True)
class EarlierResult:
    id: int
    basis: Provenance
    standing: ResultState
    offered: bool  # a destination may hold some of it
    version: int
    report: Predecessor | None  # the SR of its findings
    score_reports: Mapping[str, Predecessor]  # by task


@dataclass(frozen=True)
class History:
    results: tuple[EarlierResult, ...] = ()  # oldest first
    declined_at: datetime | None = None  # of a "not analysed" page that no result has followed


@dataclass(frozen=True)
class Assignment:
    """One attempt at a job. Paths are relative to the data directory."""

    job_id: int
    lease: str
    study_uid: str
    senders: Mapping[str, str]  # of each image, by path. Frozen at the claim; stored files never change
    folder: str  # for the objects
    history: History
    rerun: bool


@dataclass(frozen=True)
class WrittenObject:
    kind: str
    sop_class_uid: str
    series_uid: str
    sop_instance_uid: str
    series_number: int
    description: str
    path: str
    task: str | None  # of the score that it shows
    research_model: str | None  # if that is a research score


@dataclass(frozen=True)
class NewResult:
    basis: Provenance
    route: Route
    analyzer_version: str
    status: Status
    reason: str | None
    warnings: tuple[str, ...]
    inputs: Mapping[str, Mapping[str, str]]  # role: the series' uid and label
    passed_over: Mapping[str, str]
    measurements: Mapping[str, Mapping[str, float]]
    scores: tuple[Mapping[str, Any], ...]  # as in result.json, each with its summary
    created_at: datetime  # as its pages print it, so that a replacement can name it
    legend: Mapping[str, Any] = field(default_factory=dict)  # a `node.results.legend.Legend`
    withheld: str | None = None  # why a finished result has no objects
    version: int | None = None
    replaces_id: int | None = None
    objects: tuple[WrittenObject, ...] = ()


@dataclass(frozen=True)
class JobOutcome:
    new: tuple[NewResult, ...] = ()
    confirmed: Mapping[int, Mapping[str, str]] = field(default_factory=dict)  # id: more series passed over
    unconfirmed: frozenset[int] = frozenset()
    reason: str | None = None  # why no analyzer took the study up
    passed_over: Mapping[str, str] = field(default_factory=dict)  # series UID: why the rules bar it
    header: bytes | None = None  # its patient and study, for any notice
    later_notes: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by the id of a confirmed result


# MERGED: How a score is recorded.


# MERGED: A rendered object, synced to the data directory.


def write_object(obj: RenderedObject, data: DataDirectory, path: str) -> WrittenObject:
    with data.create(path) as file:
        obj.write(file)
    score = obj.score
    return WrittenObject(
        obj.kind,
        obj.sop_class_uid,
        obj.series_uid,
        obj.sop_instance_uid,
        obj.series_number,
        obj.description,
        path,
        task=score.task if score else None,
        research_model=score.model if score and score.evidence is Evidence.RESEARCH else None,
    )


# MERGED: The words for a result's numbers. The ledger keeps them, so that any analyzer's result can be shown.


class MeasureWords(TypedDict):
    label: str
    unit: str
    decimals: int
    is_headline: bool
    is_reported: bool  # in the SR and on the pages; the others are for researchers
    definition: NotRequired[str]  # spells out the label


class ScoreWords(TypedDict):
    title: str
    printed: str


class Legend(TypedDict, total=False):
    """Plain JSON. A score without findings has only `scores`, and a result of ledger 0001 has nothing."""

    title: str
    summary: str
    notes: Sequence[str]
    later_notes: Sequence[str]  # why the latest analysis that confirmed it gave no fuller result
    parameters: Sequence[str]  # the settings that it was made with, such as thresholds
    regions: Mapping[str, str]  # by key, as are the measures
    measures: Mapping[str, MeasureWords]
    scores: Mapping[str, ScoreWords]  # by task


def legend_of(result: Result) -> Legend:
    legend = _of_findings(result.findings) if result.findings else Legend()
    legend["scores"] = {
        s.task: {"title": s.title, "printed": format_score(s, s.value)} for s in result.scores
    }
    return legend


def notes_of(legend: Mapping[str, Any] | None) -> list[str]:
    notes, later_notes = ((legend or {}).get(key, ()) for key in ("notes", "later_notes"))
    return [*notes, *(f"From a later analysis: {note}" for note in later_notes if note not in notes)]


def _of_findings(findings: Findings) -> Legend:
    return {
        "title": findings.title,
        "summary": findings.summary,
        "notes": list(findings.notes),
        "parameters": list(findings.parameters),
        "regions": {region.segment.key: region.segment.label for region in findings.regions},
        "measures": {one.key: _words(one) for region in findings.regions for one in region.values},
    }


def _words(measure: Measure) -> MeasureWords:
    return {
        "label": measure.label,
        "unit": measure.unit.symbol,
        "decimals": measure.unit.decimals,
        "is_headline": measure.headline,
        "is_reported": measure.code is not None,
        "definition": measure.definition,
    }
