"""A new series in the source's study, its objects' common attributes, and references to other objects."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pydicom import __version__ as pydicom_version
from pydicom.uid import PYDICOM_IMPLEMENTATION_UID, ExplicitVRLittleEndian

from analyzers.geometry import Frame, Source
from analyzers.product import MANUFACTURER, MODEL_NAME, VERSION
from analyzers.results import PRIVATE_SCHEME
from analyzers.visits import ImageReference
from sr_templates.encoding import (
    Attributes,
    Item,
    Value,
    ascii_signs,
    code_sequence,
    item,
    new_uid,
    pixel_data,
)
from sr_templates.header import SourceHeader
from sr_templates.objects import codes
from sr_templates.report import Report
from sr_templates.types import ObjectKind, RenderedObject, SentObject

_SERIES_NUMBERS_PER_VERSION = 100
_MODALITIES = {"sr": "SR", "seg": "SEG", "capture": "OT", "withdrawal": "OT", "rejection": "KO"}
_MAX_LO_LENGTH, _MAX_LT_LENGTH = 64, 10240  # in characters (PS3.5 table 6.2-1)


def _device_uid(name: str, version: str) -> str:
    """The device is the software, so all installations of one version share a UID."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'{name} {version}').int}"


DEVICE_UID = _device_uid(MODEL_NAME, VERSION)


@dataclass(frozen=True)
class Series:
    header: SourceHeader
    created: datetime
    kind: ObjectKind
    number: int
    description: str
    image_comments: Sequence[str]  # lines; empty ones are left out
    is_ascii: bool  # whether our own text is, leaving aside what is copied from `header`
    algorithms: Sequence[tuple[str, str]] = ()  # the name and version of each, apart from the product itself
    uid: str = field(default_factory=new_uid)

    @classmethod
    def of(cls, report: Report, kind: ObjectKind, number: int, title: str) -> "Series":
        """Start a series of a report. A version after the first changes its number and description."""
        assert report.header
        version = report.policy.version
        number += _SERIES_NUMBERS_PER_VERSION * (version - 1)
        suffix = f" (Version {version}, replaces {version - 1})" if version > 1 else ""
        title = _truncate(title, _MAX_LO_LENGTH - len(suffix)) + suffix
        content = report.image_comments, report.is_ascii, report.algorithms
        return cls(report.header, report.created, kind, number, title, *content)

    @property
    def study_uid(self) -> str:
        return self.header.text("StudyInstanceUID")

    def instance(
        self, name: str, sop_class_uid: str, attributes: Attributes, frames: Sequence[bytes] = ()
    ) -> RenderedObject:
        """Encode an object of this series, given the attributes that are specific to its SOP class."""
        uid = new_uid()
        identifiers: Attributes = {"SOPClassUID": sop_class_uid, "SOPInstanceUID": uid, "InstanceNumber": 1}
        dataset = item(**{**self._common_attributes(), **identifiers, **attributes})
        parts = (_file_header(sop_class_uid, uid), dataset, *(pixel_data(frames) if frames else ()))
        return RenderedObject(
            name, self.kind, str(sop_class_uid), self.uid, uid, self.number, self.description, parts
        )

    def image_attributes(self) -> Attributes:
        """Return the attributes that SEGs and captures have in common."""
        comments = "\r\n".join(filter(None, self.image_comments))
        return {
            "BodyPartExamined": "CHEST",
            "LossyImageCompression": "01" if self.header.text("LossyImageCompression") == "01" else "00",
            "PixelRepresentation": 0,
            **({"ImageComments": _truncate(comments, _MAX_LT_LENGTH)} if comments else {}),
        }

    def _common_attributes(self) -> Attributes:
        """The patient, study, series and equipment modules (PS3.3 C.7), and SOP Common (C.12)."""
        # Timezone Offset From UTC applies to the copied Study Date and Time too. So it is copied with them,
        # and our times are converted to it. If the scan has none, stating ours could misdate the study.
        created = self.created.astimezone(self.header.time_zone)
        date, time = f"{created:%Y%m%d %H%M%S}".split()
        # Some archives compare names and count lengths in bytes, so the source's own encoding is the safest.
        original = self.header.in_source_encoding
        return {
            **(original if original and self.is_ascii else self.header.in_utf_8),
            "Modality": _MODALITIES[self.kind],
            "SeriesInstanceUID": self.uid,
            "SeriesNumber": self.number,
            "SeriesDescription": self.description,
            **dict.fromkeys(("SeriesDate", "ContentDate", "InstanceCreationDate"), date),
            **dict.fromkeys(("SeriesTime", "ContentTime", "InstanceCreationTime"), time),
            "Manufacturer": MANUFACTURER,
            "ManufacturerModelName": MODEL_NAME,
            "SoftwareVersions": VERSION,
            "DeviceSerialNumber": DEVICE_UID,
            "ContributingEquipmentSequence": [
                _contributing_equipment(name, version, created)
                for name, version in ((MODEL_NAME, VERSION), *self.algorithms)
            ],
            "CodingSchemeIdentificationSequence": [
                item(
                    CodingSchemeDesignator=PRIVATE_SCHEME,
                    CodingSchemeName=f"{MODEL_NAME} private codes",
                    CodingSchemeResponsibleOrganization=MANUFACTURER,
                )
            ],
        }


def reference(to: Frame | ImageReference | RenderedObject | SentObject, **more: Value) -> Item:
    """SOP Instance Reference Macro (PS3.3 table 10-11)."""
    return item(ReferencedSOPClassUID=to.sop_class_uid, ReferencedSOPInstanceUID=to.sop_instance_uid, **more)


def frame_reference(frame: Frame, **more: Value) -> Item:
    """Image SOP Instance Reference Macro (PS3.3 table 10-3)."""
    return reference(frame, **more, **({"ReferencedFrameNumber": frame.number} if frame.number else {}))


def references_by_series(sources: Iterable[Source]) -> dict[str, list[Item]]:
    """Reference each instance once, even if it has many frames or two scans share its series."""
    series: dict[str, dict[str, Frame]] = {}
    for source in sources:
        for frame in filter(None, source.frames):
            series.setdefault(source.uid, {})[frame.sop_instance_uid] = frame
    return {uid: [reference(frame) for frame in frames.values()] for uid, frames in series.items()}


def nearest_frame(source: Source, z: int) -> tuple[int, Frame]:
    """Return the index and frame of slice `z`, or of the nearest slice if that one is missing."""
    if frame := source.frames[z]:
        return z, frame
    present = ((index, frame) for index, frame in enumerate(source.frames) if frame)
    return min(present, key=lambda candidate: abs(candidate[0] - z))


def _contributing_equipment(name: str, version: str, created: datetime) -> Item:
    """An algorithm, with the attributes that IHE AI Results requires (section 6.5.3.1)."""
    return item(
        PurposeOfReferenceCodeSequence=code_sequence(codes.PROCESSING_EQUIPMENT),
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=_truncate(name, _MAX_LO_LENGTH),
        SoftwareVersions=_truncate(version, _MAX_LO_LENGTH),
        DeviceUID=_device_uid(name, version),
        ContributionDateTime=f"{created:%Y%m%d%H%M%S%z}",
    )


def _truncate(text: str, length: int) -> str:
    text = ascii_signs(text)  # first, because it can lengthen the text
    return text if len(text) <= length else text[: length - 3] + "..."


def _file_header(sop_class_uid: str, sop_instance_uid: str) -> bytes:
    meta = item(
        FileMetaInformationVersion=b"\0\1",
        MediaStorageSOPClassUID=sop_class_uid,
        MediaStorageSOPInstanceUID=sop_instance_uid,
        TransferSyntaxUID=ExplicitVRLittleEndian,
        ImplementationClassUID=PYDICOM_IMPLEMENTATION_UID,
        ImplementationVersionName=f"PYDICOM {pydicom_version}",
    )
    return bytes(128) + b"DICM" + item(FileMetaInformationGroupLength=len(meta)) + meta
