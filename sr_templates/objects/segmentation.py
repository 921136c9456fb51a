"""A label map as a BINARY Segmentation (PS3.3 A.51), with frames that match the source's slices."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage

from analyzers.geometry import PlaneOrder, Volume
from analyzers.results import LabelMap, Result, Segment
from sr_templates.encoding import Attributes, Item, code_sequence, item, new_uid
from sr_templates.objects import codes
from sr_templates.objects.series import Series, frame_reference, nearest_frame, references_by_series
from sr_templates.report import FindingsReport
from sr_templates.types import RenderedObject

_XYZ_FROM_SRGB = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


class SegmentReference(NamedTuple):
    """What an SR needs in order to refer to a segment."""

    seg: RenderedObject
    number: int
    tracking_uid: str


class Segmentation(NamedTuple):
    seg: RenderedObject
    segments: Mapping[str, SegmentReference]  # by segment key


class _SegFrame(NamedTuple):
    segment_number: int  # from 1
    z: int
    bits: bytes  # eight pixels to a byte, with the first in the lowest bit


def segmentation(series: Series, report: FindingsReport, label_map: LabelMap) -> Segmentation:
    volume = report.findings.reference
    order = PlaneOrder.of(volume.source.image_orientation)
    rows, columns = order.to_stored(label_map.labels[0]).shape
    frames = _frames(label_map, order)
    segments = [(segment, number, new_uid()) for number, segment in enumerate(label_map.segments, 1)]
    sources = references_by_series([volume.source])[volume.source.uid]
    source_series = item(SeriesInstanceUID=volume.source.uid, ReferencedInstanceSequence=sources)
    attributes: Attributes = {
        **series.image_attributes(),
        **report.frame_of_reference,
        **_image_module(label_map, rows, columns),
        **_dimension_module(),
        "SourceImageSequence": sources,
        "ReferencedSeriesSequence": [source_series],
        "SegmentSequence": [_segment_description(report.result, *each) for each in segments],
        "NumberOfFrames": len(frames),
        "SharedFunctionalGroupsSequence": [_shared_groups(volume, order)],
        "PerFrameFunctionalGroupsSequence": _per_frame_groups(volume, frames),
    }
    pixels = _pack_frames(frames, rows * columns)
    seg = series.instance(f"seg-{label_map.key}", SegmentationStorage, attributes, pixels)
    return Segmentation(seg, {each.key: SegmentReference(seg, number, uid) for each, number, uid in segments})


def _frames(label_map: LabelMap, order: PlaneOrder) -> list[_SegFrame]:
    """Return the non-empty frames in the source's row and column order, sorted by segment and then by z."""
    frames = [frame for z in range(len(label_map.labels)) for frame in _frames_of_slice(label_map, order, z)]
    if not frames:  # an image needs at least one frame
        return [_SegFrame(1, 0, np.packbits(np.zeros(label_map.labels[0].size, bool)).tobytes())]
    return sorted(frames, key=lambda frame: frame[:2])


def _frames_of_slice(label_map: LabelMap, order: PlaneOrder, z: int) -> Iterator[_SegFrame]:
    # Each label is packed once. A segment's labels are then combined as bytes, an eighth of the work.
    labels = np.ascontiguousarray(order.to_stored(label_map.labels[z]))
    masks = ((label, labels == label) for label in range(1, int(labels.max()) + 1))
    packed = {label: np.packbits(mask, bitorder="little") for label, mask in masks if mask.any()}
    for number, segment in enumerate(label_map.segments, 1):
        if present := [packed[label] for label in segment.labels if label in packed]:
            yield _SegFrame(number, z, reduce(np.bitwise_or, present).tobytes())


def _pack_frames(frames: Sequence[_SegFrame], pixels_per_frame: int) -> list[bytes]:
    """Join frames with no padding between them (PS3.5 8.1.1). Eight frames always end on a whole byte."""
    if pixels_per_frame % 8 == 0:
        return [frame.bits for frame in frames]
    bits = [np.frombuffer(frame.bits, np.uint8) for frame in frames]
    batches = (np.stack(bits[at : at + 8]) for at in range(0, len(frames), 8))
    pixels = (np.unpackbits(batch, axis=1, count=pixels_per_frame, bitorder="little") for batch in batches)
    return [np.packbits(batch, bitorder="little").tobytes() for batch in pixels]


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


def _segment_description(result: Result, segment: Segment, number: int, tracking_uid: str) -> Item:
    side = segment.laterality
    modifier: Attributes = {"SegmentedPropertyTypeModifierCodeSequence": code_sequence(side)} if side else {}
    return item(
        SegmentNumber=number,
        SegmentLabel=segment.label,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=f"{result.analyzer} {result.version}",
        SegmentedPropertyCategoryCodeSequence=code_sequence(segment.category),
        SegmentedPropertyTypeCodeSequence=code_sequence(segment.kind, **modifier),
        RecommendedDisplayCIELabValue=_cielab(segment.colour_rgb),
        TrackingID=segment.label,
        TrackingUID=tracking_uid,
        **({"SegmentDescription": segment.definition} if segment.definition else {}),
    )


def _cielab(colour_rgb: tuple[int, int, int]) -> tuple[int, ...]:
    """Convert sRGB to the scaled L*a*b* of PS3.3 C.10.7.1.1, with the D65 white point that readers assume."""
    srgb = np.array(colour_rgb) / 255
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    relative = _XYZ_FROM_SRGB @ linear / _XYZ_FROM_SRGB.sum(axis=1)
    x, y, z = np.where(relative > (6 / 29) ** 3, np.cbrt(relative), relative * 841 / 108 + 4 / 29)
    fractions = ((116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255)
    return tuple(round(0xFFFF * float(fraction)) for fraction in fractions)


def _dimension_module() -> Attributes:
    organization = {"DimensionOrganizationUID": new_uid()}
    dimensions = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    tags = {keyword: divmod(Tag(keyword), 0x10000) for pair in dimensions.items() for keyword in pair}
    return {
        "DimensionOrganizationSequence": [item(**organization)],
        "DimensionIndexSequence": [
            item(**organization, DimensionIndexPointer=tags[index], FunctionalGroupPointer=tags[group])
            for index, group in dimensions.items()
        ],
    }


def _shared_groups(volume: Volume, order: PlaneOrder) -> Item:
    z_mm, y_mm, x_mm = (round(float(mm), 9) for mm in volume.grid.spacing_zyx_mm)
    spacing_mm = (x_mm, y_mm) if order.transposed else (y_mm, x_mm)
    orientation = tuple(map(float, volume.source.image_orientation))
    return item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[item(PixelSpacing=spacing_mm, SliceThickness=z_mm, SpacingBetweenSlices=z_mm)],
    )


def _per_frame_groups(volume: Volume, frames: Sequence[_SegFrame]) -> list[Item]:
    """Dimension indices start at 1, and count only the segments and slices that have frames."""
    numbers = sorted({frame.segment_number for frame in frames})
    slices = sorted({frame.z for frame in frames})
    segment_index = {number: index for index, number in enumerate(numbers, 1)}
    z_index = {z: index for index, z in enumerate(slices, 1)}
    groups_of_slice = {z: _slice_groups(volume, z) for z in slices}
    return [
        item(
            **groups_of_slice[z],
            FrameContentSequence=[item(DimensionIndexValues=(segment_index[number], z_index[z]))],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
        )
        for number, z, _ in frames
    ]


def _slice_groups(volume: Volume, z: int) -> Attributes:
    """A slice that is missing from the scan gets a position, but no source image."""
    nearest_z, frame = nearest_frame(volume.source, z)
    step_mm = volume.grid.spacing_zyx_mm[0] * np.array(volume.grid.axes_lps[0])
    position_mm = frame.position_lps_mm + (z - nearest_z) * step_mm
    purpose = code_sequence(codes.SOURCE_IMAGE)
    source = frame_reference(frame, PurposeOfReferenceCodeSequence=purpose, SpatialLocationsPreserved="YES")
    derivation = item(SourceImageSequence=[source], DerivationCodeSequence=code_sequence(codes.SEGMENTATION))
    return {
        "DerivationImageSequence": [derivation] if nearest_z == z else [],
        "PlanePositionSequence": [item(ImagePositionPatient=tuple(position_mm.tolist()))],
    }
