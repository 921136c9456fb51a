"""The answer to STOW-RS: what was stored, and why the rest was not (PS3.18 Annex I)."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from fastapi.responses import Response
from pydicom.datadict import keyword_for_tag

from analyzers.input_checks import printable
from node.dicomweb.media_types import DICOM_JSON
from node.web.dicomweb import dicom_json
from node.web.dicomweb.dicom_json import Attributes

ANSWER_TYPES = (DICOM_JSON, "application/dicom+xml")

_STORED = "ReferencedSOPSequence"
_NAMESPACE = "http://dicom.nema.org/PS3.19/models/NativeDICOM"


class Receipt:
    def __init__(self, study_url: str | None) -> None:
        self.status_if_none_stored = 409
        self._study_url = study_url
        self._items: defaultdict[str, list[Attributes]] = defaultdict(list)

    def acknowledge(self, sop_class_uid: str, sop_instance_uid: str, url: str) -> None:
        self._add(_STORED, _reference(sop_class_uid, sop_instance_uid) | {"RetrieveURL": url})

    def fail(self, sop_class_uid: str, sop_instance_uid: str, reason: int, why: str) -> None:
        failure: dict[str, object] = {"FailureReason": reason, "ErrorComment": why}
        if sop_instance_uid:
            self._add("FailedSOPSequence", _reference(sop_class_uid, sop_instance_uid) | failure)
        else:
            self._add("OtherFailuresSequence", failure)

    def as_response(self, media_type: str) -> Response:
        attributes = dicom_json.from_values({"RetrieveURL": self._study_url, **self._items})
        if media_type == DICOM_JSON:
            return Response(dicom_json.dumps(attributes), self._status, media_type=media_type)
        model = _as_xml(Element("NativeDicomModel", xmlns=_NAMESPACE), attributes)
        return Response(tostring(model, "utf-8", xml_declaration=True), self._status, media_type=media_type)

    @property
    def _status(self) -> int:
        if _STORED not in self._items:
            return self.status_if_none_stored
        return 200 if len(self._items) == 1 else 202

    def _add(self, sequence: str, values: dict[str, object]) -> None:
        self._items[sequence].append(dict(sorted(dicom_json.from_values(values).items())))


def _reference(sop_class_uid: str, sop_instance_uid: str) -> dict[str, object]:
    return {
        "ReferencedSOPClassUID": printable(sop_class_uid)[:128],
        "ReferencedSOPInstanceUID": printable(sop_instance_uid)[:128],
    }


def _as_xml(parent: Element, attributes: Attributes) -> Element:
    """The Native DICOM Model of PS3.19, as far as a receipt needs it: no names and no binary values."""
    for tag, attribute in sorted(attributes.items()):
        keyword, vr = keyword_for_tag(int(tag, 16)), attribute["vr"]
        element = SubElement(parent, "DicomAttribute", {"tag": tag, "vr": vr, "keyword": keyword})
        for number, value in enumerate(attribute.get("Value", ()), start=1):
            if vr == "SQ":
                _as_xml(SubElement(element, "Item", number=str(number)), value)
            else:
                SubElement(element, "Value", number=str(number)).text = str(value)
    return parent
