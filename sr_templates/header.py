"""What the objects take over from a source image: the patient, the study and the frame of reference."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from pydicom import DataElement, Dataset, config, dcmread
from pydicom.charset import python_encoding
from pydicom.datadict import dictionary_description, dictionary_VM, dictionary_VR
from pydicom.valuerep import validate_value

from sr_templates.encoding import UTF_8, Attributes, Value, item

# A PACS files the result by these, so they are kept even where they are invalid.
_KEPT = (
    "PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex",
    "StudyInstanceUID", "StudyDate", "AccessionNumber", "FrameOfReferenceUID",
)  # fmt: skip
_TYPE_2 = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex",
    "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_TYPE_3 = ("PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription")
_ISSUERS = ("IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence")
_OF_THE_IMAGE = ("FrameOfReferenceUID", "LossyImageCompression")
_TEXTS = _KEPT + _TYPE_2 + _TYPE_3 + _OF_THE_IMAGE
_READ = (*_TEXTS, *_ISSUERS, "Rows", "Columns")
_INVALID = "{} is not valid DICOM in the scan, and was copied as it is."


@dataclass(frozen=True)
class SourceHeader:
    texts: Mapping[str, str]  # by keyword, without those that are empty or unusable
    in_utf_8: Attributes  # the patient and the study, with their character set
    as_stored: Attributes | None  # the same, byte for byte, if the source names a known character set
    warnings: tuple[str, ...]
    rows: int
    columns: int

    def text(self, keyword: str) -> str:
        return self.texts.get(keyword, "")

    def as_bytes(self) -> bytes:
        """Return the patient and the study as a data set that `read_header` takes, to outlive the image."""
        return item(**(self.as_stored or self.in_utf_8))


def read_header(file: Path | BytesIO) -> SourceHeader:
    """Read the few attributes needed, so that a broken element elsewhere does no harm."""
    with config.disable_value_validation():  # pydicom would log the patient's details
        source = dcmread(file, force=True, stop_before_pixels=True, specific_tags=[*_READ])
        stored = _copy(source, _stored_bytes)  # first, since reading an element decodes it for good
        recoded = _copy(source, _utf_8_bytes) | {"SpecificCharacterSet": UTF_8}
        texts = {key: _text(source[key]) for key in _TEXTS if key in source}
    invalid = [key for key, text in texts.items() if not _is_valid(key, text)]
    usable = {key: text for key, text in texts.items() if text and (key in _KEPT or key not in invalid)}
    return SourceHeader(
        usable,
        in_utf_8=_patient_and_study(recoded, usable),
        as_stored=_patient_and_study(stored, usable) if _names_a_known_character_set(source) else None,
        warnings=tuple(_INVALID.format(dictionary_description(key)) for key in invalid if key in _KEPT),
        rows=source.get("Rows", 0),
        columns=source.get("Columns", 0),
    )


def _patient_and_study(values: Attributes, usable: Iterable[str]) -> Attributes:
    wanted = {*usable, *_ISSUERS, "SpecificCharacterSet"}.difference(_OF_THE_IMAGE)
    return dict.fromkeys(_TYPE_2) | {key: value for key, value in values.items() if value and key in wanted}


def _names_a_known_character_set(source: Dataset) -> bool:
    if not source.get("SpecificCharacterSet"):
        return False
    return all(term in python_encoding for term in _text(source["SpecificCharacterSet"]).split("\\"))


def _copy(source: Dataset, read: Callable[[Dataset, str], bytes]) -> dict[str, Value]:
    return {
        key: [item(**_copy(one, read)) for one in source[key].value]
        if dictionary_VR(key) == "SQ"
        else read(source, key)
        for key in source.dir()
    }


def _stored_bytes(source: Dataset, keyword: str) -> bytes:
    value = source.get_item(keyword).value
    return value.rstrip(b"\0 ") if isinstance(value, bytes) else _utf_8_bytes(source, keyword)


def _utf_8_bytes(source: Dataset, keyword: str) -> bytes:
    return _text(source[keyword]).encode()


def _text(element: DataElement) -> str:
    return "\\".join(map(str, element.value if element.VM > 1 else [element.value] * element.VM))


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


# MERGED: A patient's details as people write them.


SEX_LABELS = {"F": "Female", "M": "Male", "O": "Other sex"}


def format_person_name(form: str) -> str:
    """Take one of a name's alphabetic, ideographic and phonetic forms."""
    family, given, middle, prefix, suffix = (*form.split("^", 4), "", "", "", "")[:5]
    rest = " ".join(filter(None, (prefix, given, middle, suffix)))
    is_east_asian = any(unicodedata.east_asian_width(character) in ("W", "H") for character in form)
    return (" " if is_east_asian else ", ").join(filter(None, (family, rest)))


def format_date(value: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", value)
