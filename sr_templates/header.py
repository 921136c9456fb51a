"""The patient, study and frame of reference that result objects copy from a source image."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime, tzinfo
from io import SEEK_END, BytesIO
from pathlib import Path

from pydicom import DataElement, Dataset, config
from pydicom.charset import python_encoding
from pydicom.datadict import dictionary_description, dictionary_VM, dictionary_VR, keyword_dict
from pydicom.valuerep import validate_value

from analyzers.dicom.headers import Header
from analyzers.dicom.part10 import Part10File
from sr_templates.encoding import UTF_8, Attributes, Value, item

SEX_LABELS = {"F": "Female", "M": "Male", "O": "Other sex"}

# A PACS matches the result to its patient and study by these, so they are copied even if invalid.
_IDENTIFIERS = (
    "PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex",
    "StudyInstanceUID", "StudyDate", "AccessionNumber", "FrameOfReferenceUID",
)  # fmt: skip
_TYPE_2 = (  # always written, empty if need be
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex",
    "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_TYPE_3 = (  # optional
    "PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription",
    "TimezoneOffsetFromUTC",
)  # fmt: skip
_ISSUERS = ("IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence")
_IMAGE_LEVEL = ("FrameOfReferenceUID", "LossyImageCompression")
_TEXTS = _IDENTIFIERS + _TYPE_2 + _TYPE_3 + _IMAGE_LEVEL
_READ = (*_TEXTS, *_ISSUERS, "Rows", "Columns")
_UTC_OFFSET = re.compile(r"([+-](0[0-9]|1[0-4])[0-5][0-9])?")
_INVALID = "{} is not valid DICOM in the source images. It was copied unchanged."


@dataclass(frozen=True)
class SourceHeader:
    texts: Mapping[str, str]  # by keyword, without empty values and invalid ones that are not identifiers
    in_utf_8: Attributes  # the patient and study attributes, re-encoded
    in_source_encoding: Attributes | None  # the same, byte for byte; None if the character set is unknown
    warnings: tuple[str, ...]
    rows: int
    columns: int

    def text(self, keyword: str) -> str:
        return self.texts.get(keyword, "")

    @property
    def time_zone(self) -> tzinfo | None:
        """The zone of the scan's dates and times, if it states one."""
        offset = self.text("TimezoneOffsetFromUTC")
        return datetime.strptime(offset, "%z").tzinfo if offset else None

    def as_bytes(self) -> bytes:
        """Encode the patient and study for `read_header`, to keep them after the image is deleted."""
        return item(**(self.in_source_encoding or self.in_utf_8))


def read_header(file: Path | BytesIO) -> SourceHeader:
    """Read only the attributes that are needed, so that a broken element elsewhere does no harm."""
    with config.disable_value_validation():  # pydicom would log the patient's details
        source = _read_attributes(file)
        raw = _copy(source, _raw_bytes)  # first, because accessing an element discards its raw bytes
        recoded = _copy(source, _utf_8_bytes) | {"SpecificCharacterSet": UTF_8}
        texts = {key: _text(source[key]) for key in _TEXTS if key in source}
    invalid = [key for key, text in texts.items() if not _is_valid(key, text)]
    usable = {
        key: text for key, text in texts.items() if text and (key in _IDENTIFIERS or key not in invalid)
    }
    return SourceHeader(
        usable,
        in_utf_8=_patient_and_study(recoded, usable),
        in_source_encoding=_patient_and_study(raw, usable) if _has_known_character_set(source) else None,
        warnings=tuple(
            _INVALID.format(dictionary_description(key)) for key in invalid if key in _IDENTIFIERS
        ),
        rows=source.get("Rows", 0),
        columns=source.get("Columns", 0),
    )


def format_person_name(name: str) -> str:
    """Turn "Doe^Jane" into "Doe, Jane". `name` is one component group of a PN value, without "="."""
    family, given, middle, prefix, suffix = (*name.split("^", 4), "", "", "", "")[:5]
    rest = " ".join(filter(None, (prefix, given, middle, suffix)))
    is_east_asian = any(unicodedata.east_asian_width(character) in ("W", "H") for character in name)
    return (" " if is_east_asian else ", ").join(filter(None, (family, rest)))


def format_date(value: str) -> str:
    """Turn "20240229" into "2024-02-29". Any other text is returned unchanged."""
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", value)


def _read_attributes(file: Path | BytesIO) -> Dataset:
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as opened:
        elements = Part10File(opened).parse_header(opened.seek(0, SEEK_END)).header.elements
    wanted = {keyword_dict[key] for key in (*_READ, "SpecificCharacterSet")}
    return Header({tag: elements[tag] for tag in elements.keys() & wanted}).as_dataset()


def _patient_and_study(values: Attributes, usable: Iterable[str]) -> Attributes:
    wanted = {*usable, *_ISSUERS, "SpecificCharacterSet"}.difference(_IMAGE_LEVEL)
    return dict.fromkeys(_TYPE_2) | {key: value for key, value in values.items() if value and key in wanted}


def _has_known_character_set(source: Dataset) -> bool:
    if not source.get("SpecificCharacterSet"):
        return False
    return all(term in python_encoding for term in _text(source["SpecificCharacterSet"]).split("\\"))


def _copy(source: Dataset, read: Callable[[Dataset, str], bytes]) -> dict[str, Value]:
    return {
        key: [item(**_copy(child, read)) for child in source[key].value]
        if dictionary_VR(key) == "SQ"
        else read(source, key)
        for key in source.dir()
    }


def _raw_bytes(source: Dataset, keyword: str) -> bytes:
    value = source.get_item(keyword).value
    return value.rstrip(b"\0 ") if isinstance(value, bytes) else _utf_8_bytes(source, keyword)


def _utf_8_bytes(source: Dataset, keyword: str) -> bytes:
    return _text(source[keyword]).encode()


def _text(element: DataElement) -> str:
    return "\\".join(map(str, element.value if element.VM > 1 else [element.value] * element.VM))


def _is_valid(keyword: str, text: str) -> bool:
    # pydicom puts U+FFFD in place of bytes that it cannot decode.
    if "\ufffd" in text or ("\\" in text and dictionary_VM(keyword) == "1"):
        return False
    if dictionary_VR(keyword) in ("DA", "TM") and "-" in text:  # pydicom accepts ranges, as used in queries
        return False
    if keyword == "TimezoneOffsetFromUTC":
        return _UTC_OFFSET.fullmatch(text) is not None
    try:
        validate_value(dictionary_VR(keyword), text, config.RAISE)
    except ValueError:
        return False
    return keyword != "PatientSex" or text in ("", "F", "M", "O")
