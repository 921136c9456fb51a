"""A result as a Comprehensive SR that follows TID 1500, Measurement Report."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydicom.uid import ComprehensiveSRStorage

from analyzers.geometry import PlaneOrder
from analyzers.product import MANUFACTURER, MODEL_NAME
from analyzers.results import Measure, Region
from analyzers.volumes import Volume
from sr_templates import codes
from sr_templates import content_items as content
from sr_templates.content_items import CONTAINS, CONTEXT, MODIFIER
from sr_templates.encoding import Attributes, Item, item
from sr_templates.references import frame_reference, instances_by_series, nearest_frame, reference
from sr_templates.rendering import RenderedObject
from sr_templates.report import DISCLAIMER, Report, Topic
from sr_templates.segmentation import Segmentation, StoredSegment
from sr_templates.series import DEVICE_UID, Series

_REMARK_NAMES = {
    Topic.WARNING: codes.WARNING,
    Topic.NOTE: codes.COMMENT,
    Topic.LIFTED_LIMIT: codes.LIFTED_LIMIT,
    Topic.REPLACEMENT: codes.REPLACEMENT,
}


def measurement_report(series: Series, segmentations: Sequence[Segmentation]) -> RenderedObject:
    segments = {key: stored for one in segmentations for key, stored in one.segments.items()}
    tree = [
        _statements(series.report),  # first, for viewers that print the tree as it comes
        content.code(MODIFIER, codes.LANGUAGE, codes.ENGLISH),
        *_device_observer(),
        content.code(MODIFIER, codes.PROCEDURE_REPORTED, codes.CT),
        content.container(codes.IMAGING_MEASUREMENTS, list(_groups(series.report, segments))),
    ]
    attributes: Attributes = {
        **content.container_attributes(codes.MEASUREMENT_REPORT, tree, template_id="1500"),
        **_predecessor(series),
        "CurrentRequestedProcedureEvidenceSequence": _evidence(series, segmentations),
        "CompletionFlag": "COMPLETE",
        "VerificationFlag": "UNVERIFIED",
        "PerformedProcedureCodeSequence": [],
        "ReferencedPerformedProcedureStepSequence": [],
    }
    return series.instance("sr", ComprehensiveSRStorage, attributes)


def _statements(report: Report) -> Item:
    statements = [
        (codes.SUMMARY, report.findings.summary),
        *((_REMARK_NAMES[topic], text) for topic, text in report.remarks),
        (codes.DISCLAIMER, DISCLAIMER),
    ]
    texts = [content.text(CONTAINS, name, text) for name, text in statements]
    return content.container(codes.QUALITATIVE_EVALUATIONS, texts)


def _device_observer() -> list[Item]:
    """TID 1002 and 1004."""
    return [
        content.code(CONTEXT, codes.OBSERVER_TYPE, codes.DEVICE),
        content.uid(CONTEXT, codes.DEVICE_UID, DEVICE_UID),
        content.text(CONTEXT, codes.DEVICE_MANUFACTURER, MANUFACTURER),
        content.text(CONTEXT, codes.DEVICE_MODEL, MODEL_NAME),
    ]


def _groups(report: Report, segments: Mapping[str, StoredSegment]) -> Iterator[Item]:
    """TID 1411 for each region. The quality of the analysis goes with the whole."""
    volume = report.findings.reference
    for index, region in enumerate(report.findings.regions):
        values = {**region.values, **(report.findings.quality if index == 0 else {})}
        children = [
            *_region_identity(region, segments[region.segment.key], volume.source.uid),
            *_measurements(report, values, _point(volume, region.inner_voxel_zyx)),
        ]
        yield content.container(codes.MEASUREMENT_GROUP, children, template_id="1411")


def _region_identity(region: Region, stored: StoredSegment, source_series_uid: str) -> list[Item]:
    segment = region.segment
    side = [content.code(MODIFIER, codes.LATERALITY, segment.laterality)] if segment.laterality else []
    return [
        content.text(CONTEXT, codes.TRACKING_ID, segment.label),
        content.uid(CONTEXT, codes.TRACKING_UID, stored.tracking_uid),
        content.code(CONTAINS, codes.FINDING, segment.kind),
        content.image(codes.REFERENCED_SEGMENT, reference(stored.seg, ReferencedSegmentNumber=stored.number)),
        content.uid(CONTAINS, codes.SOURCE_SERIES, source_series_uid),
        content.code(MODIFIER, codes.FINDING_SITE, segment.kind, side),
    ]


def _measurements(report: Report, values: Mapping[Measure, float], point: Item) -> Iterator[Item]:
    """TID 300, each with TID 4019. The first has the point, without which OHIF cannot open a group."""
    algorithm = [
        content.text(MODIFIER, codes.ALGORITHM_NAME, report.result.analyzer),
        content.text(MODIFIER, codes.ALGORITHM_VERSION, report.result.version),
    ]
    for index, (measure, value) in enumerate(values.items()):
        assert measure.code  # a Report holds no others
        how = [content.code(MODIFIER, codes.DERIVATION, measure.derivation)] if measure.derivation else []
        where = [point] if index == 0 else []
        yield content.number(measure.code, value, measure.unit, how + where + algorithm)


def _point(volume: Volume, voxel_zyx: tuple[int, int, int]) -> Item:
    z, y, x = voxel_zyx
    plane = np.zeros(volume.grid.shape_zyx[1:], bool)
    plane[y, x] = True
    stored = PlaneOrder.of(volume.source.image_orientation).to_stored(plane)
    row, column = divmod(int(stored.argmax()), stored.shape[1])
    _, frame = nearest_frame(volume.source, z)
    return content.point(codes.SOURCE_OF_MEASUREMENT, (column + 0.5, row + 0.5), frame_reference(frame))


def _evidence(series: Series, segmentations: Sequence[Segmentation]) -> list[Item]:
    sources = [series.report.findings.reference.source, *series.report.result.inputs.values()]
    segs = {one.seg.series_uid: [reference(one.seg)] for one in segmentations}
    return _in_study(series, instances_by_series(sources) | segs)


def _predecessor(series: Series) -> Attributes:
    earlier = series.report.policy.replaces
    if earlier is None:
        return {}
    document = item(
        ReferencedSOPClassUID=ComprehensiveSRStorage, ReferencedSOPInstanceUID=earlier.sop_instance_uid
    )
    return {"PredecessorDocumentsSequence": _in_study(series, {earlier.series_uid: [document]})}


def _in_study(series: Series, instances: Mapping[str, list[Item]]) -> list[Item]:
    """Hierarchical SOP Instance Reference Macro (PS3.3 table C.17-3), from references by series UID."""
    each_series = [item(SeriesInstanceUID=uid, ReferencedSOPSequence=sops) for uid, sops in instances.items()]
    return [
        item(StudyInstanceUID=series.header.text("StudyInstanceUID"), ReferencedSeriesSequence=each_series)
    ]
