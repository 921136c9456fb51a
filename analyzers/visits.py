"""A visit: what is kept of a CT result, so that a later CT can be compared with it without its images."""

import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

# Raise it in a release that changes the lung mask, the smoothing, a measure or the signature.
# Visits with different values are not compared. A field that is added to `Visit` needs a default.
METHOD = 1
MAX_STUDIES_PER_ID = 50  # an ID with more is taken for one that an anonymiser gave to many people
WHOLE_LUNG = "whole_lung"
HISTOGRAM_HU = np.arange(-1100, -495, 5)
_PLACEHOLDER_ID = re.compile(
    r"0*|9{4,}|x+|(?:(?:an|pseud)on(?:ym(?:ous|i[sz]ed)?)?|unknown|none|null|na|no|removed|redacted|"
    r"deidentified|dummy|default|test|patient|id)+"
)


class ImageReference(NamedTuple):
    sop_class_uid: str
    sop_instance_uid: str
    frame_number: int | None
    centre: float  # the column and the row of a point near its middle


@dataclass(frozen=True)
class Visit:
    """It has no path and no patient name. A value that is not known is empty, or None."""

    study_uid: str
    date: str  # as 2024-03-31
    time: str  # as 14:05:00
    patient_id: str
    issuer: str
    birth_date: str  # digits only
    sex: str
    signature: dict[str, list[int]]  # see `analyzers.signature`
    figures: dict[str, dict[str, float]]  # by region, then by measure, as in result.json
    # These describe the inspiration, or the only scan.
    series_uid: str = ""
    image: ImageReference | None = None  # None if the scan was not DICOM
    acquisition: str = ""  # "1.25 mm, STANDARD"
    scanner: str = ""
    kernel: str = ""
    is_sharp: bool = False
    thickness_mm: float = 0
    kvp: float | None = None
    posture: str = ""
    has_contrast: bool = False
    air_hu: float | None = None  # of the room air, after any correction
    blur_mm: float = 0
    noise_hu: float = 0  # after the blur
    cumulative_pct: tuple[float, ...] = ()  # of the lung at or below each of HISTOGRAM_HU
    # These describe the analysis.
    expiration: str = ""  # its acquisition
    thresholds_hu: tuple[int, ...] = ()  # for emphysema, then for air trapping if there is a response map
    supplied_masks: tuple[str, ...] = ()  # "lungs", "lobes"
    warnings: tuple[str, ...] = ()
    was_forced: bool = False
    method: int = METHOD

    def as_json(self) -> dict[str, Any]:
        return {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        values["image"] = values["image"] and ImageReference(*values["image"])
        return cls(**values)


def is_linkable_id(patient_id: str) -> bool:
    """Say whether an ID can stand for one person: it is not empty, nor a placeholder such as ANONYMOUS."""
    return not _PLACEHOLDER_ID.fullmatch(re.sub(r"[\W_]", "", patient_id.casefold()))
