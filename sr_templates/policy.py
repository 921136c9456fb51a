"""What the caller decides about a rendering. Cheap to import: the listener and the config use it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Palette = Literal["standard", "paper"]


@dataclass(frozen=True)
class Predecessor:
    """The SR of the result that a new one replaces."""

    series_uid: str
    sop_instance_uid: str
    created: datetime


@dataclass(frozen=True)
class Policy:
    palette: Palette = "standard"
    dicom: bool = True  # False: pages only
    version: int = 1
    replaces: Predecessor | None = None
