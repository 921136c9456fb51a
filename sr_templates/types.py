"""What the caller decides about a rendering. Cheap to import: the listener and the config use it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import BinaryIO, Literal

from PIL.Image import Image

from analyzers.results import Score

Palette = Literal["standard", "paper"]


@dataclass(frozen=True)
class Predecessor:
    """An SR of the result that a new one replaces."""

    series_uid: str
    sop_instance_uid: str
    created: datetime


@dataclass(frozen=True)
class Policy:
    palette: Palette = "standard"
    dicom: bool = True  # False: pages only
    version: int = 1
    replaces: Predecessor | None = None  # the SR of its findings
    replaces_scores: Mapping[str, Predecessor] = field(default_factory=dict)  # by task
    follows_withdrawal: bool = False  # what it replaces was withdrawn
    declined_at: datetime | None = None  # of a "not analysed" page that it replaces


# MERGED: What a PACS is told in place of a result. Cheap to import: the ledger and the commands use it.


class NoticeKind(StrEnum):
    WITHDRAWAL = "withdrawal"
    DECLINED = "declined"
    REJECTION = "rejection"


class RejectionReason(StrEnum):
    """The reasons of IHE's Imaging Object Change Management that can apply to a result."""

    SAFETY = "safety"
    QUALITY = "quality"
    WORKLIST = "worklist"


@dataclass(frozen=True)
class SentObject:
    """One of our own objects, as the ledger remembers it."""

    sop_class_uid: str
    sop_instance_uid: str
    series_uid: str
    series_number: int | None
    description: str  # of its series
    created: datetime


@dataclass(frozen=True)
class Notice:
    kind: NoticeKind
    reasons: tuple[str, ...]  # sentences with no finding, and nothing of any patient
    subjects: tuple[SentObject, ...] = ()  # what it withdraws or rejects
    rejection: RejectionReason | None = None


# MERGED: What `render` returns.


ObjectKind = Literal["sr", "seg", "capture", "withdrawal", "rejection"]
OVERLAY_NAME_PREFIX = "axial-"  # begins the name of each capture that is a slice, and no page


@dataclass(frozen=True)
class RenderedObject:
    name: str  # a file stem, unique in the rendering
    kind: ObjectKind
    sop_class_uid: str
    series_uid: str
    sop_instance_uid: str
    series_number: int
    description: str  # of its series
    parts: tuple[bytes, ...] = field(repr=False)  # the file, left in pieces so that no pixel is copied
    score: Score | None = field(default=None, repr=False)  # the one that it shows

    def write(self, file: BinaryIO) -> None:
        """Write a Part 10 file in Explicit VR Little Endian."""
        file.writelines(self.parts)


@dataclass(frozen=True)
class Rendering:
    objects: tuple[RenderedObject, ...]
    pages: tuple[Image, ...]  # of the findings
    score_pages: Mapping[str, Image]  # by task
