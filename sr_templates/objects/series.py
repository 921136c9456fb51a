"""A new series in the source's study, and the modules that all of its objects carry (PS3.3 C.7, C.12)."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Protocol, TypeVar

from pydicom.dataset import FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_file_meta_info
from pydicom.uid import UID, ExplicitVRLittleEndian

from analyzers.geometry import Frame, Source
from analyzers.product import MANUFACTURER, MODEL_NAME, VERSION
from analyzers.results import PRIVATE_SCHEME
from sr_templates.encoding import Attributes, Item, Value, item, new_uid, pixel_data, plain
from sr_templates.header import SourceHeader
from sr_templates.types import ObjectKind, RenderedObject, SentObject

# The device is the software, so every installation of a version has one UID.
DEVICE_UID = f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'{MODEL_NAME} {VERSION}').int}"

_FIRST_SERIES_NUMBER = 9000
_SERIES_PER_VERSION = 100
_MODALITIES: dict[ObjectKind, str] = {
    "sr": "SR",
    "seg": "SEG",
    "capture": "OT",
    "withdrawal": "OT",
    "rejection": "KO",
}
_LO_CHARACTERS = 64
_LT_CHARACTERS = 10240


class Publication(Protocol):
    """A report or a notice."""

    @property
    def created(self) -> datetime: ...

    @property
    def version(self) -> int: ...

    @property
    def image_comments(self) -> list[str]: ...

    @property
    def is_ascii(self) -> bool: ...


Subject = TypeVar("Subject", bound=Publication, covariant=True)


@dataclass(frozen=True)
class Series(Generic[Subject]):
    report: Subject
    header: SourceHeader
    kind: ObjectKind
    place: int  # in the order of the result's series
    title: str
    uid: str = field(default_factory=new_uid)

    def instance(
        self, name: str, sop_class_uid: str, attributes: Attributes, frames: Sequence[bytes] = ()
    ) -> RenderedObject:
        """Encode an object of the series from the attributes that its class adds."""
        uid = new_uid()
        identifiers: Attributes = {"SOPClassUID": sop_class_uid, "SOPInstanceUID": uid, "InstanceNumber": 1}
        dataset = item(**{**self._shared_modules(), **identifiers, **attributes})
        parts = (_file_header(sop_class_uid, uid), dataset, *(pixel_data(frames) if frames else ()))
        return RenderedObject(
            name, self.kind, str(sop_class_uid), self.uid, uid, self._number(), self._description(), parts
        )

    def image_attributes(self) -> Attributes:
        """Return what SEG and captures share."""
        lines = self.report.image_comments
        return {
            "BodyPartExamined": "CHEST",
            "LossyImageCompression": "01" if self.header.text("LossyImageCompression") == "01" else "00",
            "PixelRepresentation": 0,
            **({"ImageComments": _shortened("\r\n".join(lines), _LT_CHARACTERS)} if lines else {}),
        }

    def _shared_modules(self) -> Attributes:
        date, time = f"{self.report.created:%Y%m%d %H%M%S}".split()
        return {
            **self._patient_and_study(),
            "Modality": _MODALITIES[self.kind],
            "SeriesInstanceUID": self.uid,
            "SeriesNumber": self._number(),
            "SeriesDescription": self._description(),
            **dict.fromkeys(("SeriesDate", "ContentDate", "InstanceCreationDate"), date),
            **dict.fromkeys(("SeriesTime", "ContentTime", "InstanceCreationTime"), time),
            "Manufacturer": MANUFACTURER,
            "ManufacturerModelName": MODEL_NAME,
            "SoftwareVersions": VERSION,
            "DeviceSerialNumber": DEVICE_UID,
            "CodingSchemeIdentificationSequence": [
                item(
                    CodingSchemeDesignator=PRIVATE_SCHEME,
                    CodingSchemeName=f"{MODEL_NAME} private codes",
                    CodingSchemeResponsibleOrganization=MANUFACTURER,
                )
            ],
        }

    def _patient_and_study(self) -> Attributes:
        """Some archives compare names and count lengths in bytes, so the source's own are the safest."""
        stored = self.header.as_stored
        return stored if stored and self.report.is_ascii else self.header.in_utf_8

    def _number(self) -> int:
        return _FIRST_SERIES_NUMBER + _SERIES_PER_VERSION * (self.report.version - 1) + self.place

    def _description(self) -> str:
        version = self.report.version
        suffix = f" (Version {version}, replaces {version - 1})" if version > 1 else ""
        return _shortened(self.title, _LO_CHARACTERS - len(suffix)) + suffix


def _shortened(text: str, characters: int) -> str:
    text = plain(text)
    return text if len(text) <= characters else text[: characters - 3] + "..."


def _file_header(sop_class_uid: str, sop_instance_uid: str) -> bytes:
    meta = FileMetaDataset()
    meta.MediaStorageSOPClassUID = UID(sop_class_uid)
    meta.MediaStorageSOPInstanceUID = UID(sop_instance_uid)
    meta.TransferSyntaxUID = ExplicitVRLittleEndian
    encoded = DicomBytesIO()
    write_file_meta_info(encoded, meta)
    return bytes(128) + b"DICM" + encoded.getvalue()


# MERGED: How objects point at the images they were made from.


def reference(instance: Frame | RenderedObject | SentObject, **more: Value) -> Item:
    """SOP Instance Reference Macro (PS3.3 table 10-11)."""
    return item(
        ReferencedSOPClassUID=instance.sop_class_uid,
        ReferencedSOPInstanceUID=instance.sop_instance_uid,
        **more,
    )


def frame_reference(frame: Frame, **more: Value) -> Item:
    """Image SOP Instance Reference Macro (PS3.3 table 10-3)."""
    return reference(frame, **more, **({"ReferencedFrameNumber": frame.number} if frame.number else {}))


def instances_by_series(sources: Iterable[Source]) -> dict[str, list[Item]]:
    """Name each instance once, though it may hold many frames, and two scans may share a series."""
    series: dict[str, dict[str, Frame]] = {}
    for source in sources:
        for frame in filter(None, source.frames):
            series.setdefault(source.uid, {})[frame.sop_instance_uid] = frame
    return {uid: [reference(frame) for frame in frames.values()] for uid, frames in series.items()}


def nearest_frame(source: Source, z: int) -> tuple[int, Frame]:
    """Return the stored slice at `z`, or the closest to it where that one is missing, with its own z."""
    if frame := source.frames[z]:
        return z, frame
    stored = ((index, frame) for index, frame in enumerate(source.frames) if frame)
    return min(stored, key=lambda candidate: abs(candidate[0] - z))
