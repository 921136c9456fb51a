"""What passes between the ledger and a worker: plain values, so that a worker needs no database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from analyzers.results import Status
from node.routing.router import Route
from sr_templates.policy import Predecessor


class Standing(StrEnum):
    CURRENT = "current"
    FLAGGED = "flagged"  # offered to a destination, but no longer true of the study
    REPLACED = "replaced"  # its successor has been offered
    WITHDRAWN = "withdrawn"  # a page that says so has been offered, so only a new version can follow
    RETRACTED = "retracted"  # by an administrator: its images give no result until a rerun
    CANCELLED = "cancelled"  # overtaken before it left the node
    WITHHELD = "withheld"  # never rendered; its note says why

    @property
    def is_taken_back(self) -> bool:
        return self in (Standing.WITHDRAWN, Standing.RETRACTED)


@dataclass(frozen=True)
class Basis:
    """What a result was made from."""

    analyzer: str
    family: str  # the analyzer at the top of its chain of fallbacks, which may be itself
    identity: str  # a digest of the patient's
    images: frozenset[str]  # SOP Instance UIDs
    fingerprint: str


@dataclass(frozen=True)
class EarlierResult:
    id: int
    basis: Basis
    standing: Standing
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
    basis: Basis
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
class Outcome:
    new: tuple[NewResult, ...] = ()
    confirmed: Mapping[int, Mapping[str, str]] = field(default_factory=dict)  # id: more series passed over
    unconfirmed: frozenset[int] = frozenset()
    reason: str | None = None  # why no analyzer took the study up
    passed_over: Mapping[str, str] = field(default_factory=dict)  # series UID: why the rules bar it
    header: bytes | None = None  # its patient and study, for any notice
    later_notes: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by the id of a confirmed result
