"""Data sets in the DICOM JSON model (PS3.18 Annex F)."""

import json
import math
from base64 import b64encode
from collections.abc import Collection, Mapping
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import DataElement
from pydicom.multival import MultiValue
from pydicom.valuerep import FLOAT_VR, INT_VR

from analyzers.dicom.part10 import VALUE_ERRORS
from analyzers.dicom.stored_files import StoredFile, to_little_endian

MAX_INLINE_BYTES = 1024

Attributes = dict[str, dict[str, Any]]  # by tag
Tags = Collection[int] | None  # None means all

_NAME_GROUPS = ("Alphabetic", "Ideographic", "Phonetic")


def dumps(attributes: Attributes) -> bytes:
    return json.dumps(dict(sorted(attributes.items())), ensure_ascii=False, separators=(",", ":")).encode()


def from_values(values: Mapping[str, object]) -> Attributes:
    """Convert values by keyword. Give a list for several values, and `Attributes` for a sequence item."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    return {f"{keyword_dict[key]:08X}": _attribute(dictionary_VR(key), each) for key, each in lists.items()}


def from_file(stored: StoredFile, url: str, tags: Tags = None) -> Attributes:
    """Convert a stored file, or only the given tags. `url` is the instance's, for its bulk data URIs."""
    attributes = _from_dataset(stored, stored.dataset, f"{url}/bulk", tags)
    for tag, bulk in stored.bulk.items():
        if tags is None or tag in tags:
            attributes[f"{tag:08X}"] = {"vr": bulk.vr, "BulkDataURI": f"{url}/bulk/{tag:08X}"}
    return attributes


def _from_dataset(stored: StoredFile, dataset: Dataset, url: str, tags: Tags = None) -> Attributes:
    attributes = {}
    for tag, raw in sorted(dataset.items()):
        if tag.element and (tags is None or int(tag) in tags):
            try:
                attributes[f"{tag:08X}"] = _from_element(stored, dataset[tag], f"{url}/{tag:08X}")
            except VALUE_ERRORS:  # send a malformed value as empty, so that the rest can be used
                attributes[f"{tag:08X}"] = {"vr": raw.VR or "UN"}
    return attributes


def _from_element(stored: StoredFile, element: DataElement, url: str) -> dict[str, Any]:
    vr, value = str(element.VR[-2:]), element.value
    if element.keyword == "SpecificCharacterSet":
        return _attribute(vr, ["ISO_IR 192"])  # JSON is always UTF-8
    if vr == "SQ":
        return _attribute(vr, [_from_dataset(stored, item, f"{url}/{n}") for n, item in enumerate(value)])
    if not (value and isinstance(value, bytes)):
        return _attribute(vr, list(value) if isinstance(value, MultiValue | list) else [value])
    if len(value) > MAX_INLINE_BYTES:
        return {"vr": vr, "BulkDataURI": url}
    return {"vr": vr, "InlineBinary": b64encode(to_little_endian(value, stored.swap_bytes(vr))).decode()}


def _attribute(vr: str, values: list[Any]) -> dict[str, Any]:
    values = [_value(vr, value) for value in values]
    return {"vr": vr} if values in ([], [None]) else {"vr": vr, "Value": values}


def _value(vr: str, value: Any) -> object:
    if vr == "SQ":
        return value
    if value is None or value in ("", b""):
        return None
    if vr == "PN":
        return {name: text for name, text in zip(_NAME_GROUPS, str(value).split("="), strict=False) if text}
    if vr == "AT":
        return f"{value:08X}"
    if vr in FLOAT_VR:
        return float(value) if math.isfinite(float(value)) else None
    return int(value) if vr in INT_VR else str(value)
