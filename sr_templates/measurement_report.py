"""A result's findings as an SR, with a measurement group for each region."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from analyzers.geometry import PlaneOrder, Volume
from analyzers.results import Measure, Region
from sr_templates import codes
from sr_templates import content_items as content
from sr_templates.content_items import CONTAINS, CONTEXT, MODIFIER
from sr_templates.encoding import Item
from sr_templates.references import frame_reference, nearest_frame, reference
from sr_templates.rendering import RenderedObject
from sr_templates.report import FindingsReport
from sr_templates.segmentation import Segmentation, StoredSegment
from sr_templates.series import Series
from sr_templates.sr_document import caption, sr_document


def measurement_report(
    series: Series[FindingsReport], segmentations: Sequence[Segmentation]
) -> RenderedObject:
    segments = {key: stored for one in segmentations for key, stored in one.segments.items()}
    groups = list(_groups(series.report, segments))
    return sr_document(series, "sr", codes.CT, groups, [one.seg for one in segmentations])


def _groups(report: FindingsReport, segments: Mapping[str, StoredSegment]) -> Iterator[Item]:
    """TID 1411 for each region. The quality of the analysis goes with the whole."""
    volume = report.findings.reference
    for index, region in enumerate(report.findings.regions):
        values = {**region.values, **(report.findings.quality if index == 0 else {})}
        children = [
            *_region_identity(region, segments[region.segment.key], volume.source.uid),
            caption(report, f"{region.segment.label}, as a whole"),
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


def _measurements(report: FindingsReport, values: Mapping[Measure, float], point: Item) -> Iterator[Item]:
    """TID 300, each with TID 4019. OHIF shows only those with the point, and fails if none has it."""
    algorithm = [
        content.text(MODIFIER, codes.ALGORITHM_NAME, report.result.analyzer),
        content.text(MODIFIER, codes.ALGORITHM_VERSION, report.result.version),
        *(content.text(MODIFIER, codes.ALGORITHM_PARAMETERS, text) for text in report.parameters),
    ]
    shown = [measure for measure in values if measure.headline] or list(values)[:1]
    for measure, value in values.items():
        assert measure.code  # a report holds no others
        how = [content.code(MODIFIER, codes.DERIVATION, measure.derivation)] if measure.derivation else []
        where = [point] if measure in shown else []
        yield content.number(measure.code, value, measure.unit, how + where + algorithm)


def _point(volume: Volume, voxel_zyx: tuple[int, int, int]) -> Item:
    z, y, x = voxel_zyx
    plane = np.zeros(volume.grid.shape_zyx[1:], bool)
    plane[y, x] = True
    stored = PlaneOrder.of(volume.source.image_orientation).to_stored(plane)
    row, column = divmod(int(stored.argmax()), stored.shape[1])
    _, frame = nearest_frame(volume.source, z)
    return content.point(codes.SOURCE_OF_MEASUREMENT, (column + 0.5, row + 0.5), frame_reference(frame))
