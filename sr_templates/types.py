"""What `render` and `render_notice` take and return.

The listening process, the config and the command line import this module, so it loads no library.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, BinaryIO, Literal

if TYPE_CHECKING:
    from PIL.Image import Image

    from analyzers.results import Score

Palette = Literal["standard", "paper"]
ObjectKind = Literal["sr", "seg", "capture", "withdrawal", "rejection"]
OVERLAY_NAME_PREFIX = "axial-"  # tells the captures that are overlay slices from those that are pages


@dataclass(frozen=True)
class Predecessor:
    """An SR of the earlier result that a new result replaces."""

    series_uid: str
    sop_instance_uid: str
    created: datetime


@dataclass(frozen=True)
class Policy:
    """How to render a result, and what it replaces."""

    palette: Palette = "standard"
    dicom: bool = True  # False: pages only
    version: int = 1
    replaces: Predecessor | None = None  # the earlier SR of measurements
    replaces_scores: Mapping[str, Predecessor] = field(default_factory=dict)  # the earlier score SRs, by task
    follows_withdrawal: bool = False  # the earlier result was withdrawn
    declined_at: datetime | None = None  # the time of a "Not analysed" page that this result replaces
    # Result series of the same images under another patient or study, which a PACS may have copied into
    # this study. Each is a number and a description, such as "9001 Parametric response map report".
    copied_series: tuple[str, ...] = ()


@dataclass(frozen=True)
class RenderedObject:
    """An encoded DICOM object, with the attributes that are needed to record and send it."""

    name: str  # a file name without extension, unique within the rendering
    kind: ObjectKind
    sop_class_uid: str
    series_uid: str
    sop_instance_uid: str
    series_number: int
    description: str  # Series Description
    parts: tuple[bytes, ...] = field(repr=False)  # the file in pieces, since joining would copy the pixels
    score: "Score | None" = field(default=None, repr=False)  # set on a score's Grad-CAM capture and SR

    def write(self, file: BinaryIO) -> None:
        """Write a Part 10 file in Explicit VR Little Endian."""
        file.writelines(self.parts)


@dataclass(frozen=True)
class Rendering:
    objects: tuple[RenderedObject, ...]
    pages: tuple["Image", ...]  # the pages of measurements
    score_pages: Mapping[str, "Image"]  # by task


class NoticeKind(StrEnum):
    WITHDRAWAL = "withdrawal"  # a page that lists the series not to use
    DECLINED = "declined"  # a "Not analysed" page
    REJECTION = "rejection"  # a rejection note, which asks an archive to hide objects
    IMAGES = "images"  # an upload's own images, which are sent as they are


class RejectionReason(StrEnum):
    """The reasons from IHE Imaging Object Change Management that can apply to a result."""

    SAFETY = "safety"
    QUALITY = "quality"
    WORKLIST = "worklist"


@dataclass(frozen=True)
class SentObject:
    """An object that the node sent earlier, as recorded in the ledger."""

    sop_class_uid: str
    sop_instance_uid: str
    series_uid: str
    series_number: int | None
    description: str  # Series Description
    created: datetime


@dataclass(frozen=True)
class Notice:
    """A message to a PACS that a result is withdrawn or rejected, or that a study was not analysed."""

    kind: NoticeKind
    reasons: tuple[str, ...]  # sentences, which must not contain findings or patient details
    subjects: tuple[SentObject, ...] = ()  # the objects that it withdraws or rejects
    rejection: RejectionReason | None = None
