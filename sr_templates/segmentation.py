"""A label map as a BINARY Segmentation (PS3.3 A.51) on the source's own slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage

from analyzers.geometry import PlaneOrder, Source, Volume
from analyzers.results import LabelMap, Segment
from sr_templates import codes
from sr_templates.bit_planes import BitPlane, bit_planes, pixel_stream
from sr_templates.colours import dicom_cielab
from sr_templates.encoding import Attributes, Item, coded, item
from sr_templates.references import frame_reference, instances_by_series, nearest_frame
from sr_templates.rendering import RenderedObject
from sr_templates.report import FindingsReport
from sr_templates.series import Series, new_uid


class StoredSegment(NamedTuple):
    """Where the SR finds a segment."""

    seg: RenderedObject
    number: int
    tracking_uid: str


@dataclass(frozen=True)
class Segmentation:
    seg: RenderedObject
    segments: Mapping[str, StoredSegment]  # by key


def segmentation(series: Series[FindingsReport], label_map: LabelMap) -> Segmentation:
    volume = series.report.findings.reference
    order = PlaneOrder.of(volume.source.image_orientation)
    rows, columns = order.to_stored(label_map.labels[0]).shape
    planes = bit_planes(label_map, order)
    tracking_uids = [new_uid() for _ in label_map.segments]
    attributes: Attributes = {
        **series.image_attributes(),
        **series.report.frame_of_reference,
        **_image_module(label_map, rows, columns),
        **_dimension_module(),
        **_reference_modules(volume.source),
        "SegmentSequence": [
            _segment_description(series, segment, number, uid)
            for number, (segment, uid) in enumerate(zip(label_map.segments, tracking_uids, strict=True), 1)
        ],
        "NumberOfFrames": len(planes),
        "SharedFunctionalGroupsSequence": [_shared_groups(volume, order)],
        "PerFrameFunctionalGroupsSequence": _per_frame_groups(volume, planes),
    }
    frames = pixel_stream(planes, rows * columns)
    seg = series.instance(f"seg-{label_map.key}", SegmentationStorage, attributes, frames)
    stored = (StoredSegment(seg, number, uid) for number, uid in enumerate(tracking_uids, 1))
    return Segmentation(seg, {segment.key: next(stored) for segment in label_map.segments})


def _image_module(label_map: LabelMap, rows: int, columns: int) -> Attributes:
    labels = [label for segment in label_map.segments for label in segment.labels]
    return {
        "ImageType": ("DERIVED", "PRIMARY"),
        "SegmentationType": "BINARY",
        "SegmentsOverlap": "NO" if len(set(labels)) == len(labels) else "YES",
        "ContentLabel": "SEGMENTATION",
        "ContentDescription": label_map.title,
        "ContentCreatorName": None,
        "Rows": rows,
        "Columns": columns,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 1,
        "BitsStored": 1,
        "HighBit": 0,
    }


def _segment_description(
    series: Series[FindingsReport], segment: Segment, number: int, tracking_uid: str
) -> Item:
    side = segment.laterality
    modifier: Attributes = {"SegmentedPropertyTypeModifierCodeSequence": coded(side)} if side else {}
    return item(
        SegmentNumber=number,
        SegmentLabel=segment.label,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=f"{series.report.result.analyzer} {series.report.result.version}",
        SegmentedPropertyCategoryCodeSequence=coded(segment.category),
        SegmentedPropertyTypeCodeSequence=coded(segment.kind, **modifier),
        RecommendedDisplayCIELabValue=dicom_cielab(segment.colour_rgb),
        TrackingID=segment.label,
        TrackingUID=tracking_uid,
        **({"SegmentDescription": segment.definition} if segment.definition else {}),
    )


def _reference_modules(source: Source) -> Attributes:
    instances = instances_by_series([source])[source.uid]
    series = item(SeriesInstanceUID=source.uid, ReferencedInstanceSequence=instances)
    return {"SourceImageSequence": instances, "ReferencedSeriesSequence": [series]}


def _dimension_module() -> Attributes:
    uid = new_uid()
    dimensions = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    return {
        "DimensionOrganizationSequence": [item(DimensionOrganizationUID=uid)],
        "DimensionIndexSequence": [
            item(
                DimensionOrganizationUID=uid,
                DimensionIndexPointer=Tag(index),
                FunctionalGroupPointer=Tag(group),
            )
            for index, group in dimensions.items()
        ],
    }


def _shared_groups(volume: Volume, order: PlaneOrder) -> Item:
    z_mm, y_mm, x_mm = (round(float(mm), 9) for mm in volume.grid.spacing_zyx_mm)
    spacing_mm = (x_mm, y_mm) if order.transposed else (y_mm, x_mm)
    return item(
        PlaneOrientationSequence=[
            item(ImageOrientationPatient=tuple(map(float, volume.source.image_orientation)))
        ],
        PixelMeasuresSequence=[item(PixelSpacing=spacing_mm, SliceThickness=z_mm, SpacingBetweenSlices=z_mm)],
    )


def _per_frame_groups(volume: Volume, planes: Sequence[BitPlane]) -> list[Item]:
    """Dimension indices count only what is present, from 1."""
    slices = sorted({plane.z for plane in planes})
    groups_of_slice = {z: _slice_groups(volume, z) for z in slices}
    z_index = {z: index for index, z in enumerate(slices, 1)}
    segment_index = {
        n: index for index, n in enumerate(sorted({plane.segment_number for plane in planes}), 1)
    }
    return [
        item(
            **groups_of_slice[z],
            FrameContentSequence=[item(DimensionIndexValues=(segment_index[number], z_index[z]))],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
        )
        for number, z, _ in planes
    ]


def _slice_groups(volume: Volume, z: int) -> Attributes:
    """A slice that is missing from the scan has a place, but no source image."""
    stored_z, frame = nearest_frame(volume.source, z)
    step_mm = volume.grid.spacing_zyx_mm[0] * np.array(volume.grid.axes_lps[0])
    position_mm = frame.position_lps_mm + (z - stored_z) * step_mm
    source = frame_reference(
        frame, PurposeOfReferenceCodeSequence=coded(codes.SOURCE_IMAGE), SpatialLocationsPreserved="YES"
    )
    derivation = item(SourceImageSequence=[source], DerivationCodeSequence=coded(codes.SEGMENTATION))
    return {
        "DerivationImageSequence": [derivation] if stored_z == z else [],
        "PlanePositionSequence": [item(ImagePositionPatient=tuple(position_mm.tolist()))],
    }
