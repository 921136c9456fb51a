"""A fast encoder of DICOM data sets, in Explicit VR Little Endian (PS3.5 chapter 7).

A SEG and an SR have tens of thousands of elements, which pydicom takes a second to encode.
Here sequences are built by joining items that are already encoded.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.uid import generate_uid
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, EXPLICIT_VR_LENGTH_32, format_number_as_ds

from analyzers.results import Code

UTF_8 = "ISO_IR 192"

Item = bytes  # an encoded data set or sequence item
# A str is written as UTF-8, and bytes unchanged. A tuple is a multi-valued element, and a list a sequence.
Value = str | bytes | float | tuple[str | float, ...] | list[Item] | None
# A tag, the value of an AT, is given as its group and its element.
Attributes = Mapping[str, Value]  # by keyword

_STRUCT_CODES = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d", "AT": "H"}
_vr = cache(dictionary_VR)
_SIGNS = str.maketrans(
    {"−": "-", "–": "-", "≤": "<=", "≥": ">=", "×": "x", "±": "+/-", "’": "'", "\u00a0": " "}
)


def ascii_signs(text: str) -> str:
    """Replace signs such as ≤ with ASCII, which is part of every DICOM character set."""
    return text if text.isascii() else text.translate(_SIGNS)


def item(**attributes: Value) -> Item:
    """Encode a data set or sequence item, given its attributes by keyword."""
    return b"".join(
        [_element(key, attributes[key]) for key in sorted(attributes, key=keyword_dict.__getitem__)]
    )


def code_sequence(code: Code, **more: Value) -> list[Item]:
    return [item(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning, **more)]


def pixel_data(frames: Sequence[bytes]) -> tuple[bytes, ...]:
    """Return the pieces of a PixelData element, to be written after the rest of the data set."""
    length = sum(map(len, frames))
    padding = bytes(length % 2)
    return (_header("PixelData", "OB", length + len(padding)), *frames, padding)


def _element(keyword: str, value: Value) -> bytes:
    if not isinstance(value, list):
        return _value_element(keyword, value)
    items = b"".join([struct.pack("<HHI", 0xFFFE, 0xE000, len(each)) + each for each in value])
    return _header(keyword, "SQ", len(items)) + items


def _header(keyword: str, vr: str, length: int) -> bytes:
    vr = "UN" if length > 0xFFFF and vr not in EXPLICIT_VR_LENGTH_32 else vr  # PS3.5 6.2.2
    layout = "<HH2s2xI" if vr in EXPLICIT_VR_LENGTH_32 else "<HH2sH"
    return struct.pack(layout, *divmod(keyword_dict[keyword], 0x10000), vr.encode(), length)


@lru_cache(maxsize=1024)
def _value_element(keyword: str, value: str | bytes | float | tuple[str | float, ...] | None) -> bytes:
    """Values are not validated, because a reference must repeat the source's UID even if that is invalid."""
    vr = _vr(keyword)
    if not isinstance(value, bytes):
        values = () if value is None else value if isinstance(value, tuple) else (value,)
        if vr in _STRUCT_CODES:
            value = struct.pack(f"<{len(values)}{_STRUCT_CODES[vr]}", *values)
        else:
            codec = "utf-8" if vr in CUSTOMIZABLE_CHARSET_VR else "latin-1"
            value = "\\".join(_text(each, vr) for each in values).encode(codec, "replace")
    value += (b"\0" if vr == "UI" else b" ") * (len(value) % 2)
    return _header(keyword, vr, len(value)) + value


def _text(value: str | float, vr: str) -> str:
    if isinstance(value, str):
        return ascii_signs(value)
    return format_number_as_ds(float(value)) if vr == "DS" else f"{value:d}"


def new_uid() -> str:
    return str(generate_uid(prefix=None))  # 2.25 and a random UUID
