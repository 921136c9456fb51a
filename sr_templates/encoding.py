"""A fast encoder of DICOM data sets, in Explicit VR Little Endian (PS3.5 chapter 7).

A SEG or an SR repeats a few hundred elements thousands of times. Here pydicom encodes each distinct
element once, and sequences are built by joining items that are already encoded.
"""

import struct
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from pydicom import DataElement, config
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import BaseTag, Tag
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds

from analyzers.results import Code

UTF_8 = "ISO_IR 192"

Item = bytes  # an encoded data set or sequence item
# A str is written as UTF-8, and bytes unchanged. A tuple is a multi-valued element, and a list a sequence.
Value = str | bytes | float | tuple[str | float, ...] | list[Item] | None
Attributes = Mapping[str, Value]  # by keyword

_tag = lru_cache(maxsize=None)(Tag)
_SIGNS = str.maketrans(
    {"−": "-", "–": "-", "≤": "<=", "≥": ">=", "×": "x", "±": "+/-", "’": "'", "\u00a0": " "}
)


def ascii_signs(text: str) -> str:
    """Replace signs such as ≤ with ASCII, which is part of every DICOM character set."""
    return text.translate(_SIGNS)


def item(**attributes: Value) -> Item:
    """Encode a data set or sequence item, given its attributes by keyword."""
    by_tag = sorted((int(_tag(keyword)), keyword) for keyword in attributes)
    return b"".join(_element(_tag(keyword), attributes[keyword]) for _, keyword in by_tag)


def code_sequence(code: Code, **more: Value) -> list[Item]:
    return [item(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning, **more)]


def pixel_data(frames: Sequence[bytes]) -> tuple[bytes, ...]:
    """Return the pieces of a PixelData element, to be written after the rest of the data set."""
    length = sum(map(len, frames))
    padding = bytes(length % 2)
    return (_long_header(_tag("PixelData"), b"OB", length + len(padding)), *frames, padding)


def _element(tag: BaseTag, value: Value) -> bytes:
    if not isinstance(value, list):
        return _value_element(int(tag), value)
    items = b"".join(struct.pack("<HHI", 0xFFFE, 0xE000, len(each)) + each for each in value)
    return _long_header(tag, b"SQ", len(items)) + items


def _long_header(tag: BaseTag, vr: bytes, length: int) -> bytes:
    return struct.pack("<HH2s2xI", tag.group, tag.element, vr, length)


@lru_cache(maxsize=1024)
def _value_element(tag: int, value: Hashable) -> bytes:
    vr, encoded = dictionary_VR(tag), DicomBytesIO()
    encoded.is_little_endian, encoded.is_implicit_VR = True, False
    if isinstance(value, bytes):
        padded = value + (b"\0" if vr == "UI" else b" ") * (len(value) % 2)
        write_data_element(encoded, RawDataElement(Tag(tag), vr, len(padded), padded, 0, False, True))
    else:
        values = [_encodable(each, vr) for each in (value if isinstance(value, tuple) else [value])]
        # Validation is off, because a reference must repeat the source's UID even if that is invalid.
        element = DataElement(tag, vr, values if values[1:] else values[0], validation_mode=config.IGNORE)
        write_data_element(encoded, element, [UTF_8])
    return encoded.getvalue()


def _encodable(value: Hashable, vr: str) -> Hashable:
    if isinstance(value, float) and vr == "DS":
        return format_number_as_ds(value)
    return ascii_signs(value) if isinstance(value, str) else value


def new_uid() -> str:
    return str(generate_uid(prefix=None))  # 2.25 and a random UUID
