"""The tags that can change a result. A resend that differs in any of them is a correction."""

import hashlib

from pydicom.datadict import dictionary_VR

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import parse_file

# Beyond the patient, and beyond a CT's slices, which an Instance holds already.
COPIED_TO_RESULTS = (
    "StudyDate", "StudyTime", "StudyID", "StudyDescription", "ReferringPhysicianName", "AccessionNumber",
    "PatientAge", "PatientBirthTime", "PatientSize", "PatientWeight", "FrameOfReferenceUID",
    "IssuerOfAccessionNumberSequence", "IssuerOfPatientIDQualifiersSequence",
)  # fmt: skip
READ_OF_RADIOGRAPHS = (
    "SeriesNumber", "SeriesDescription", "InstanceNumber", "ContentDate", "ImageType",
    "ViewPosition", "ViewCodeSequence", "BodyPartExamined", "AnatomicRegionSequence", "PatientOrientation",
    "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio", "Rows", "Columns",
    "PhotometricInterpretation", "PresentationIntentType", "PresentationLUTShape",
    "BitsAllocated", "BitsStored", "HighBit",
    "PixelRepresentation", "PixelPaddingValue", "PixelPaddingRangeLimit", "RescaleSlope", "RescaleIntercept",
    "ModalityLUTSequence", "VOILUTSequence", "VOILUTFunction", "WindowCenter", "WindowWidth",
    "RedPaletteColorLookupTableDescriptor", "RedPaletteColorLookupTableData",
    "GreenPaletteColorLookupTableData", "BluePaletteColorLookupTableData",
)  # fmt: skip
READ_OF_SEGMENTATIONS = (
    "SegmentSequence", "SegmentationType", "MaximumFractionalValue", "ReferencedSeriesSequence",
    "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence",
)  # fmt: skip
READ_OF_ITEMS = (
    "CodeMeaning", "LUTDescriptor", "LUTData",
    "LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType", "IdentifierTypeCode",
    "SegmentNumber", "SegmentLabel", "SegmentedPropertyTypeCodeSequence", "SeriesInstanceUID",
    "SegmentIdentificationSequence", "ReferencedSegmentNumber",
    "PlanePositionSequence", "ImagePositionPatient", "PlaneOrientationSequence", "ImageOrientationPatient",
    "PixelMeasuresSequence", "PixelSpacing", "SpacingBetweenSlices", "SliceThickness",
)  # fmt: skip


def tags_digest(instance: Instance) -> str:
    """Digest the values, not their bytes, so that another encoding of the file gives the same."""
    keywords: tuple[str, ...] = COPIED_TO_RESULTS + (() if instance.slices else READ_OF_RADIOGRAPHS)
    keywords += READ_OF_SEGMENTATIONS if instance.modality == "SEG" else ()
    with without_pydicom_warnings():
        header = parse_file(instance.path).header
        values = _values(header, keywords)
    was_lossy = header.integer("LossyImageCompression") == 1
    kind = (instance.series_uid, instance.sop_class_uid, instance.modality, was_lossy)
    return hashlib.sha256(repr((kind, instance.slices, values)).encode()).hexdigest()


def _values(header: Header, keywords: tuple[str, ...]) -> dict[str, object]:
    """An empty tag says no more than an absent one."""
    return {key: value for key in keywords if key in header and (value := _value(header, key))}


def _value(header: Header, keyword: str) -> object:
    match dictionary_VR(keyword)[:2]:
        case "SQ":
            return [_values(item, READ_OF_ITEMS) for item in header.items(keyword)]
        case "US" | "OW":
            return header.words(keyword)
        case "DS" | "IS":
            return header.numbers(keyword)
        case _:
            return header.text(keyword)
