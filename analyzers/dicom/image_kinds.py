"""Telling axial CT slices from scouts, reformats, projections and other images."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from analyzers.dicom.headers import find_word
from analyzers.dicom.instances import CT_CLASSES, Instance, Plane, Slice, Technique

_MAX_OBLIQUITY_DEG = 31  # gantries tilt by up to 30°
_MAX_THIN_REFORMAT_MM = 2.5
_CONVENTIONAL_KEV = range(60, 81)  # monoenergetic images that are equivalent to 120 kVp

# Standard and vendor-specific words in ImageType.
_KINDS_BY_TYPE = {
    "LOCALIZER|SCOUT|TOPOGRAM|SURVIEW": "a scout",
    "SCREEN SAVE|DOSE|PROT": "a dose report or screen capture",
    "MIP|MAX IP|MAXIMUM": "a maximum intensity projection (MIP)",
    "MINIP|MIN IP|MINIMUM|MNIP": "a minimum intensity projection (MinIP)",
    "VRT|VOLREN|SSD|CPR|CURVED": "a 3D or curved rendering",
    "MAT|VNC|VUE|IODINE|ZEFF|EFF ATOMIC NUM|ELECTRON DENSITY|GSI MD|SBI|PBV": "a spectral map",
    "SUBTRACTION": "a subtraction image",
}
# A series description may name the whole protocol, so it is used for derived images only.
_KINDS_BY_DESCRIPTION = {
    "MIPS?": _KINDS_BY_TYPE["MIP|MAX IP|MAXIMUM"],
    "MIN ?IPS?": _KINDS_BY_TYPE["MINIP|MIN IP|MINIMUM|MNIP"],
    "VNC|VUE|IODINE|ZEFF|Z EFFECTIVE": "a spectral map",
}
_KINDS_BY_MODALITY = {
    "SR": "a structured report",
    "SEG": "a segmentation",
    "RTSTRUCT": "a radiotherapy structure set",
    "CT": "a dose report, screen capture or raw data",
}


@dataclass(frozen=True)
class Exclusion:
    """Why an image is not an axial CT slice. Its string is a sentence for a radiographer."""

    cause: str  # "a scout"
    subject: str = "It is"

    def __str__(self) -> str:
        return f"{self.subject} {self.cause}."


def why_not_ct(instance: Instance) -> Exclusion | None:
    if instance.is_own_result:
        return Exclusion("one of our own results")
    if instance.sop_class_uid in CT_CLASSES and instance.modality in ("CT", ""):
        return None
    if kind := _KINDS_BY_MODALITY.get(instance.modality):
        return Exclusion(f"{kind}, not a CT scan")
    return Exclusion(f"not a CT scan (modality {instance.modality or 'not given'})")


def why_not_axial(image: Slice) -> str | None:
    return str(exclusion) if (exclusion := slice_exclusion(image)) else None


def slice_exclusion(image: Slice) -> Exclusion | None:
    if kind := _special_kind(image.technique) or (image.encoding.samples > 1 and "a colour image"):
        return Exclusion(kind)
    if found := image.unreadable_value("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        return Exclusion(found, "Its images have")
    if image.position_lps_mm is None:
        return Exclusion("no position in the patient", "Its images have")
    return _plane_exclusion(image.plane)


@lru_cache(maxsize=256)
def _special_kind(technique: Technique) -> str | None:
    image_type = " ".join(technique.image_type[2:])
    description = "" if technique.is_original else technique.description
    for text, kinds in ((image_type, _KINDS_BY_TYPE), (description, _KINDS_BY_DESCRIPTION)):
        if kind := next((kind for words, kind in kinds.items() if find_word(words, text)), None):
            return kind
    if find_word("AVERAGE|AVG|AIP|MEAN", image_type) and not _is_thin_reformat(technique):
        return "an averaged slab"
    if (energy_kev := _energy_kev(technique)) and energy_kev not in _CONVENTIONAL_KEV:
        return f"a spectral image at {energy_kev} keV"
    return None


def _is_thin_reformat(technique: Technique) -> bool:
    """GE labels every plain reformat AVERAGE, however thin it is."""
    is_thin = (technique.thickness_mm or math.inf) <= _MAX_THIN_REFORMAT_MM
    return is_thin and "REFORMATTED" in technique.image_type


def _energy_kev(technique: Technique) -> int | None:
    named = re.search(r"(?<![0-9.])([0-9]{2,3})(\.[0-9]+)? ?kev", technique.description.lower())
    return technique.energy_kev or (int(named[1]) if named else None)


@lru_cache(maxsize=256)
def _plane_exclusion(plane: Plane) -> Exclusion | None:
    if len(plane.pixel_spacing_mm) != 2 or min(*plane.pixel_spacing_mm, plane.rows, plane.columns) <= 0:
        return Exclusion("no valid matrix and pixel size", "Its images have")
    cosines = np.reshape(plane.orientation if len(plane.orientation) == 6 else np.zeros(6), (2, 3))
    if not np.allclose(cosines @ cosines.T, np.eye(2), atol=0.02):
        return Exclusion("no valid orientation", "Its images have")
    normal = np.abs(np.cross(*cosines))
    if normal.max() < math.cos(math.radians(_MAX_OBLIQUITY_DEG)):
        return Exclusion("an oblique reformat, not axial")
    plane_name = ("sagittal", "coronal", "axial")[int(normal.argmax())]
    return None if plane_name == "axial" else Exclusion(f"a {plane_name} reformat, not axial")
