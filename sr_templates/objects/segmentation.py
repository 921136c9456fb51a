"""A label map as the one-bit frames of a BINARY segmentation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage

from analyzers.geometry import Labels, PlaneOrder, Source, Volume
from analyzers.results import LabelMap, Segment
from sr_templates.encoding import Attributes, Item, coded, item, new_uid
from sr_templates.objects import codes
from sr_templates.objects.series import Series, frame_reference, instances_by_series, nearest_frame
from sr_templates.report import FindingsReport
from sr_templates.types import RenderedObject


class BitPlane(NamedTuple):
    segment_number: int  # from 1
    z: int
    bits: Labels  # eight pixels a byte, the first in the lowest bit


def bit_planes(label_map: LabelMap, order: PlaneOrder) -> list[BitPlane]:
    """Return the planes that hold anything, as the source stores its slices, by segment and then by z."""
    planes = [plane for z in range(len(label_map.labels)) for plane in _planes_of_slice(label_map, order, z)]
    if not planes:  # an image needs a frame
        return [BitPlane(1, 0, np.packbits(np.zeros(label_map.labels[0].size, bool)))]
    return sorted(planes, key=lambda plane: plane[:2])


def pixel_stream(planes: Sequence[BitPlane], pixels_per_plane: int) -> list[bytes]:
    """Join planes with no padding between them (PS3.5 8.1.1). Any eight of them end on a whole byte."""
    if pixels_per_plane % 8 == 0:
        return [plane.bits.tobytes() for plane in planes]
    batches = (np.stack([plane.bits for plane in planes[at : at + 8]]) for at in range(0, len(planes), 8))
    pixels = (np.unpackbits(batch, axis=1, count=pixels_per_plane, bitorder="little") for batch in batches)
    return [np.packbits(batch, bitorder="little").tobytes() for batch in pixels]


def _planes_of_slice(label_map: LabelMap, order: PlaneOrder, z: int) -> Iterator[BitPlane]:
    """Pack each label once, and unite packed labels: that is an eighth of the work for each segment."""
    labels = np.ascontiguousarray(order.to_stored(label_map.labels[z]))
    masks = ((label, labels == label) for label in range(1, int(labels.max()) + 1))
    packed = {label: np.packbits(mask, bitorder="little") for label, mask in masks if mask.any()}
    for number, segment in enumerate(label_map.segments, 1):
        if present := [packed[label] for label in segment.labels if label in packed]:
            yield BitPlane(number, z, reduce(np.bitwise_or, present))


# MERGED: A label map as a BINARY Segmentation (PS3.3 A.51) on the source's own slices.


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


# MERGED: Display colours as DICOM stores them.


_XYZ_FROM_SRGB = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def dicom_cielab(colour_rgb: tuple[int, int, int]) -> tuple[int, ...]:
    """Convert sRGB to the scaled L*a*b* of PS3.3 C.10.7.1.1, with the D65 white that readers assume."""
    srgb = np.array(colour_rgb) / 255
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    relative = _XYZ_FROM_SRGB @ linear / _XYZ_FROM_SRGB.sum(axis=1)
    x, y, z = np.where(relative > (6 / 29) ** 3, np.cbrt(relative), relative * 841 / 108 + 4 / 29)
    fractions = ((116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255)
    return tuple(round(0xFFFF * float(fraction)) for fraction in fractions)
