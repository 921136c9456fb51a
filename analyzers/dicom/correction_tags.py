"""The tags that can change a result. An image that is resent with any of them changed is a correction.

The node stores these digests in its results' fingerprints. A change to the order or content of a list
here would make it send a new version of every result whose images are sent again.
"""

import hashlib
from collections.abc import Iterable

from pydicom.datadict import dictionary_VR

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import parse_file

# Every result object copies these from its source images.
STUDY_TAGS = (
    "StudyDate", "StudyTime", "StudyID", "StudyDescription", "ReferringPhysicianName", "AccessionNumber",
    "PatientAge", "PatientBirthTime", "PatientSize", "PatientWeight", "FrameOfReferenceUID",
    "IssuerOfAccessionNumberSequence", "IssuerOfPatientIDQualifiersSequence",
)  # fmt: skip
# These describe a 2D image and how to show it. For a CT image, `Instance.slices` holds the equivalent.
IMAGE_TAGS = (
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
SEGMENTATION_TAGS = (
    "SegmentSequence", "SegmentationType", "MaximumFractionalValue", "ReferencedSeriesSequence",
    "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence",
)  # fmt: skip
# Only these are compared inside the items of a sequence.
ITEM_TAGS = (
    "CodeMeaning", "LUTDescriptor", "LUTData",
    "LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType", "IdentifierTypeCode",
    "SegmentNumber", "SegmentLabel", "SegmentedPropertyTypeCodeSequence", "SeriesInstanceUID",
    "SegmentIdentificationSequence", "ReferencedSegmentNumber",
    "PlanePositionSequence", "ImagePositionPatient", "PlaneOrientationSequence", "ImageOrientationPatient",
    "PixelMeasuresSequence", "PixelSpacing", "SpacingBetweenSlices", "SliceThickness",
)  # fmt: skip


def standard_tags(instance: Instance) -> tuple[str, ...]:
    """Return the keywords that this package's readers use from an image of this kind."""
    of_image = () if instance.slices else IMAGE_TAGS
    return of_image + (SEGMENTATION_TAGS if instance.modality == "SEG" else ())


def tags_digest(instance: Instance, keywords: Iterable[str]) -> str:
    """Return a SHA-256 of an image's geometry, its study tags and the tags in `keywords`.

    It covers the values and not their bytes, so another encoding of the file gives the same digest.
    """
    with without_pydicom_warnings():
        header = parse_file(instance.path).header
        values = _values(header, (*STUDY_TAGS, *keywords))
    was_lossy = header.integer("LossyImageCompression") == 1
    kind = (instance.series_uid, instance.sop_class_uid, instance.modality, was_lossy)
    return hashlib.sha256(repr((kind, instance.slices, values)).encode()).hexdigest()


def _values(header: Header, keywords: tuple[str, ...]) -> dict[str, object]:
    """An empty tag counts as absent."""
    return {key: value for key in keywords if key in header and (value := _value(header, key))}


def _value(header: Header, keyword: str) -> object:
    match dictionary_VR(keyword)[:2]:
        case "SQ":
            return [_values(item, ITEM_TAGS) for item in header.items(keyword)]
        case "US" | "OW":
            return header.words(keyword)
        case "DS" | "IS":
            return header.numbers(keyword)
        case _:
            return header.text(keyword)
