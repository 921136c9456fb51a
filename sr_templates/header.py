"""What the objects take over from a source image: the patient, the study and the frame of reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydicom import DataElement, Dataset, config, dcmread
from pydicom.datadict import dictionary_description, dictionary_VM, dictionary_VR
from pydicom.valuerep import validate_value

from sr_templates.encoding import Attributes, Item, Value, item

# A PACS files the result by these, so they are kept even where they are invalid.
_IDENTITY = (
    "PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex",
    "StudyInstanceUID", "StudyDate", "AccessionNumber",
)  # fmt: skip
_TYPE_2 = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex",
    "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_TYPE_3 = ("PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription")
_ISSUERS = ("IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence")
_OF_THE_IMAGE = ("FrameOfReferenceUID", "PositionReferenceIndicator", "LossyImageCompression")
_COPIED = tuple(dict.fromkeys(_IDENTITY + _TYPE_2 + _TYPE_3))


@dataclass(frozen=True)
class Header:
    patient_and_study: Attributes
    frame_of_reference_uid: str | None
    position_reference: str | None
    is_lossy: bool
    warnings: tuple[str, ...]

    def text(self, keyword: str) -> str:
        return str(self.patient_and_study.get(keyword) or "")


def read_header(path: Path) -> Header:
    """Read the few attributes needed, so that a broken element elsewhere does no harm."""
    with config.disable_value_validation():  # pydicom would log the patient's details
        wanted = [*_COPIED, *_ISSUERS, *_OF_THE_IMAGE]
        source = dcmread(path, force=True, stop_before_pixels=True, specific_tags=wanted)
        texts = {key: _text(source[key]) for key in _COPIED + _OF_THE_IMAGE if key in source}
        issuers = {key: [_copy(one) for one in source[key].value] for key in _ISSUERS if source.get(key)}
    invalid = [key for key, text in texts.items() if not _is_valid(key, text)]
    usable = {key: text for key, text in texts.items() if text and (key in _IDENTITY or key not in invalid)}
    return Header(
        dict.fromkeys(_TYPE_2) | {key: usable[key] for key in _COPIED if key in usable} | issuers,
        frame_of_reference_uid=texts.get("FrameOfReferenceUID") or None,
        position_reference=usable.get("PositionReferenceIndicator"),
        is_lossy=texts.get("LossyImageCompression") == "01",
        warnings=tuple(_warnings(invalid)),
    )


def _text(element: DataElement) -> str:
    return "\\".join(map(str, element.value if element.VM > 1 else [element.value] * element.VM))


def _copy(source: Dataset) -> Item:
    attributes: dict[str, Value] = {
        element.keyword: [_copy(one) for one in element.value] if element.VR == "SQ" else _text(element)
        for element in source
        if element.keyword and element.keyword != "SpecificCharacterSet"
    }
    return item(**attributes)


def _is_valid(keyword: str, text: str) -> bool:
    """U+FFFD stands where the bytes were not of the source's character set."""
    if "\ufffd" in text or ("\\" in text and dictionary_VM(keyword) == "1"):
        return False
    if dictionary_VR(keyword) in ("DA", "TM") and "-" in text:  # pydicom allows the ranges of queries
        return False
    try:
        validate_value(dictionary_VR(keyword), text, config.RAISE)
    except ValueError:
        return False
    return keyword != "PatientSex" or text in ("", "F", "M", "O")


def _warnings(invalid: list[str]) -> Iterator[str]:
    for keyword in invalid:
        if keyword in (*_IDENTITY, "FrameOfReferenceUID"):
            yield f"{dictionary_description(keyword)} is not valid DICOM in the scan, and was copied as read."
