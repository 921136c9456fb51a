"""What every SR has in common: a Comprehensive SR that follows TID 1500, Measurement Report."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydicom.uid import ComprehensiveSRStorage

from analyzers.geometry import PlaneOrder, Volume
from analyzers.product import MANUFACTURER, MODEL_NAME
from analyzers.results import Attention2d, Code, Measure, Region, Unit, Verdict
from sr_templates import score_text
from sr_templates.encoding import Attributes, Item, item, new_uid
from sr_templates.objects import codes, content_items
from sr_templates.objects.content_items import CONTAINS, CONTEXT, MODIFIER
from sr_templates.objects.segmentation import Segmentation, StoredSegment
from sr_templates.objects.series import (
    DEVICE_UID,
    Publication,
    Series,
    frame_reference,
    instances_by_series,
    nearest_frame,
    reference,
)
from sr_templates.report import DISCLAIMER, FindingsReport, Report, ScoreReport, Topic, shown_source
from sr_templates.types import RenderedObject

_REMARK_NAMES = {
    Topic.WARNING: codes.WARNING,
    Topic.NOTE: codes.COMMENT,
    Topic.LIFTED_LIMIT: codes.LIFTED_LIMIT,
    Topic.REPLACEMENT: codes.REPLACEMENT,
}


def sr_document(
    series: Series[Report],
    name: str,
    procedure: Code,
    groups: Sequence[Item],
    own_evidence: Sequence[RenderedObject],
    statements: Sequence[tuple[Code, str]] = (),
) -> RenderedObject:
    """`own_evidence` are the result's objects that the groups refer to, each in a series of its own."""
    tree = [
        _statements(series.report, statements),  # first, for viewers that print the tree as it comes
        content_items.code(MODIFIER, codes.LANGUAGE, codes.ENGLISH),
        *device_observer(),
        content_items.code(MODIFIER, codes.PROCEDURE_REPORTED, procedure),
        content_items.container(codes.IMAGING_MEASUREMENTS, groups),
    ]
    attributes: Attributes = {
        **content_items.container_attributes(codes.MEASUREMENT_REPORT, tree, template_id="1500"),
        **_predecessor(series),
        "CurrentRequestedProcedureEvidenceSequence": _evidence(series, own_evidence),
        "CompletionFlag": "COMPLETE",
        "VerificationFlag": "UNVERIFIED",
        "PerformedProcedureCodeSequence": [],
        "ReferencedPerformedProcedureStepSequence": [],
    }
    return series.instance(name, ComprehensiveSRStorage, attributes)


def caption(report: Report, subject: str) -> Item:
    """Beside a group's point OHIF prints its comment and numbers, and neither its name nor any warning."""
    is_qualified = any(topic in (Topic.WARNING, Topic.LIFTED_LIMIT) for topic, _ in report.remarks)
    return content_items.text(
        CONTAINS, codes.COMMENT, subject + " (see the report's warnings)" * is_qualified
    )


def _statements(report: Report, more: Sequence[tuple[Code, str]]) -> Item:
    statements = [
        (codes.SUMMARY, report.summary),
        *((_REMARK_NAMES[topic], text) for topic, text in report.remarks),
        *more,
        (codes.DISCLAIMER, DISCLAIMER),
    ]
    texts = [content_items.text(CONTAINS, name, text) for name, text in statements]
    return content_items.container(codes.QUALITATIVE_EVALUATIONS, texts)


def device_observer() -> list[Item]:
    """TID 1002 and 1004."""
    return [
        content_items.code(CONTEXT, codes.OBSERVER_TYPE, codes.DEVICE),
        content_items.uid(CONTEXT, codes.DEVICE_UID, DEVICE_UID),
        content_items.text(CONTEXT, codes.DEVICE_MANUFACTURER, MANUFACTURER),
        content_items.text(CONTEXT, codes.DEVICE_MODEL, MODEL_NAME),
    ]


def _evidence(series: Series[Report], own: Sequence[RenderedObject]) -> list[Item]:
    result = series.report.result
    sources = instances_by_series([shown_source(result), *result.inputs.values()])
    return in_study(series, sources | {one.series_uid: [reference(one)] for one in own})


def _predecessor(series: Series[Report]) -> Attributes:
    earlier = series.report.predecessor
    if earlier is None:
        return {}
    document = item(
        ReferencedSOPClassUID=ComprehensiveSRStorage, ReferencedSOPInstanceUID=earlier.sop_instance_uid
    )
    return {"PredecessorDocumentsSequence": in_study(series, {earlier.series_uid: [document]})}


def in_study(series: Series[Publication], instances: Mapping[str, list[Item]]) -> list[Item]:
    """Hierarchical SOP Instance Reference Macro (PS3.3 table C.17-3), from references by series UID."""
    each_series = [item(SeriesInstanceUID=uid, ReferencedSOPSequence=sops) for uid, sops in instances.items()]
    return [
        item(StudyInstanceUID=series.header.text("StudyInstanceUID"), ReferencedSeriesSequence=each_series)
    ]


# MERGED: A result's findings as an SR, with a measurement group for each region.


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
        yield content_items.container(codes.MEASUREMENT_GROUP, children, template_id="1411")


def _region_identity(region: Region, stored: StoredSegment, source_series_uid: str) -> list[Item]:
    segment = region.segment
    side = [content_items.code(MODIFIER, codes.LATERALITY, segment.laterality)] if segment.laterality else []
    return [
        content_items.text(CONTEXT, codes.TRACKING_ID, segment.label),
        content_items.uid(CONTEXT, codes.TRACKING_UID, stored.tracking_uid),
        content_items.code(CONTAINS, codes.FINDING, segment.kind),
        content_items.image(
            codes.REFERENCED_SEGMENT, reference(stored.seg, ReferencedSegmentNumber=stored.number)
        ),
        content_items.uid(CONTAINS, codes.SOURCE_SERIES, source_series_uid),
        content_items.code(MODIFIER, codes.FINDING_SITE, segment.kind, side),
    ]


def _measurements(report: FindingsReport, values: Mapping[Measure, float], point: Item) -> Iterator[Item]:
    """TID 300, each with TID 4019. OHIF shows only those with the point, and fails if none has it."""
    algorithm = [
        content_items.text(MODIFIER, codes.ALGORITHM_NAME, report.result.analyzer),
        content_items.text(MODIFIER, codes.ALGORITHM_VERSION, report.result.version),
        *(content_items.text(MODIFIER, codes.ALGORITHM_PARAMETERS, text) for text in report.parameters),
    ]
    shown = [measure for measure in values if measure.headline] or list(values)[:1]
    for measure, value in values.items():
        assert measure.code  # a report holds no others
        how = (
            [content_items.code(MODIFIER, codes.DERIVATION, measure.derivation)] if measure.derivation else []
        )
        where = [point] if measure in shown else []
        yield content_items.number(measure.code, value, measure.unit, how + where + algorithm)


def _point(volume: Volume, voxel_zyx: tuple[int, int, int]) -> Item:
    z, y, x = voxel_zyx
    plane = np.zeros(volume.grid.shape_zyx[1:], bool)
    plane[y, x] = True
    stored = PlaneOrder.of(volume.source.image_orientation).to_stored(plane)
    row, column = divmod(int(stored.argmax()), stored.shape[1])
    _, frame = nearest_frame(volume.source, z)
    return content_items.point(codes.SOURCE_OF_MEASUREMENT, (column + 0.5, row + 0.5), frame_reference(frame))


# MERGED: A score as an SR of its own, with one measurement group (TID 1501).


_PERCENT = Unit(codes.PERCENT, "%", 0)


def score_sr(series: Series[ScoreReport], grad_cam: RenderedObject) -> RenderedObject:
    score = series.report.score
    procedure = codes.IMAGING if isinstance(score.attention, Attention2d) else codes.CT
    statements = [(codes.MODEL_BASIS, score.basis), *((codes.CAVEAT, text) for text in score.caveats)]
    group = content_items.container(
        codes.MEASUREMENT_GROUP, list(_group(series, grad_cam)), template_id="1501"
    )
    return sr_document(series, f"{score.task}-sr", procedure, [group], [grad_cam], statements)


def _group(series: Series[ScoreReport], grad_cam: RenderedObject) -> Iterator[Item]:
    report, score = series.report, series.report.score
    algorithm, unit = _algorithm(report), Unit(codes.FROM_0_TO_1, "", score_text.decimals(score))
    yield content_items.text(CONTEXT, codes.TRACKING_ID, report.title)
    yield content_items.uid(CONTEXT, codes.TRACKING_UID, new_uid())
    yield content_items.image(codes.VISUAL_EXPLANATION, reference(grad_cam))
    yield caption(report, f"{score_text.defined(report.title, score)}. The point marks no lesion")
    name = codes.SCORE if score.verdict else codes.RESEARCH_SCORE
    yield content_items.number(name, score.value, unit, [_centre(series), *algorithm])
    if score.verdict:
        yield from _verdict(score.verdict, unit, algorithm)


def _verdict(verdict: Verdict, unit: Unit, algorithm: Sequence[Item]) -> Iterator[Item]:
    """The finding is the question and not the answer, so that no viewer shows an absent one as found."""
    yield content_items.number(codes.CUTOFF, verdict.cutoff, unit, algorithm)
    yield content_items.number(codes.SENSITIVITY, verdict.sensitivity_pct, _PERCENT, algorithm)
    yield content_items.number(codes.SPECIFICITY, verdict.specificity_pct, _PERCENT, algorithm)
    yield content_items.code(CONTAINS, verdict.finding, codes.PRESENT if verdict.is_present else codes.ABSENT)


def _algorithm(report: ScoreReport) -> list[Item]:
    """TID 4019. Only the checksum tells one version of a model from another."""
    parameters = (f"{report.result.analyzer} {report.result.version}", *report.parameters)
    return [
        content_items.text(MODIFIER, codes.ALGORITHM_NAME, report.score.model),
        content_items.text(MODIFIER, codes.ALGORITHM_VERSION, f"SHA-256 {report.score.checksum}"),
        *(content_items.text(MODIFIER, codes.ALGORITHM_PARAMETERS, text) for text in parameters),
    ]


def _centre(series: Series[ScoreReport]) -> Item:
    """OHIF cannot open a group without a point. A score is of the whole image, so this marks no lesion."""
    source = shown_source(series.report.result)
    _, frame = nearest_frame(source, len(source.frames) // 2)
    centre = (series.header.columns / 2, series.header.rows / 2)
    return content_items.point(codes.SOURCE_OF_MEASUREMENT, centre, frame_reference(frame))
