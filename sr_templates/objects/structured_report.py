"""Structured reports: measurements and scores (TID 1500), and rejection notes (TID 2010).

They are not built with highdicom, which is much slower: see benchmarks/sr_writer.py.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydicom.uid import ComprehensiveSRStorage, KeyObjectSelectionDocumentStorage

from analyzers.geometry import PlaneOrder, Volume
from analyzers.product import MANUFACTURER, MODEL_NAME
from analyzers.results import Attention2d, Code, Comparison, Measure, Region, Unit
from sr_templates import score_text
from sr_templates.encoding import Attributes, Item, item, new_uid
from sr_templates.objects import codes
from sr_templates.objects import content_items as content
from sr_templates.objects.content_items import CONTAINS, CONTEXT, MODIFIER
from sr_templates.objects.segmentation import Segmentation, SegmentReference
from sr_templates.objects.series import (
    DEVICE_UID,
    Series,
    frame_reference,
    nearest_frame,
    reference,
    references_by_series,
)
from sr_templates.report import DISCLAIMER, FindingsReport, RemarkKind, Report, ScoreReport, displayed_source
from sr_templates.types import Notice, RejectionReason, RenderedObject

_CURRENT_EVIDENCE = "CurrentRequestedProcedureEvidenceSequence"
_PERCENT = Unit(codes.PERCENT, "%", 0)
_REMARK_CODES = {
    RemarkKind.COPIED_SERIES: codes.WARNING,
    RemarkKind.WARNING: codes.WARNING,
    RemarkKind.NOTE: codes.COMMENT,
    RemarkKind.LIFTED_LIMIT: codes.LIFTED_LIMIT,
    RemarkKind.REPLACEMENT: codes.REPLACEMENT,
}
_REJECTION_TITLES = {
    RejectionReason.SAFETY: codes.REJECTED_FOR_SAFETY,
    RejectionReason.QUALITY: codes.REJECTED_FOR_QUALITY,
    RejectionReason.WORKLIST: codes.WRONG_WORKLIST_ENTRY,
}
_DEVICE_OBSERVER = (  # TID 1002 and 1004
    content.code(CONTEXT, codes.OBSERVER_TYPE, codes.DEVICE),
    content.uid(CONTEXT, codes.DEVICE_UID, DEVICE_UID),
    content.text(CONTEXT, codes.DEVICE_MANUFACTURER, MANUFACTURER),
    content.text(CONTEXT, codes.DEVICE_MODEL, MODEL_NAME),
)


def findings_sr(series: Series, report: FindingsReport, segs: Sequence[Segmentation]) -> RenderedObject:
    """Write one measurement group (TID 1411) for each region. The first also has the quality checks."""
    segments = {key: segment for each in segs for key, segment in each.segments.items()}
    volume, groups = report.findings.reference, []
    for index, region in enumerate(report.findings.regions):
        values = {**region.values, **(report.findings.quality if index == 0 else {})}
        children = [
            *_region_items(region, segments[region.segment.key], volume.source.uid),
            _viewer_caption(report, f"{region.segment.label}: values for the whole region"),
            *_measurements(report, values, _point_at(volume, region.inner_voxel_zyx)),
        ]
        groups.append(content.container(codes.MEASUREMENT_GROUP, children, template_id="1411"))
    evidence = _evidence(series, report, [each.seg for each in segs])
    return _measurement_report(series, report, "sr", codes.CT, groups, evidence)


def score_sr(series: Series, report: ScoreReport, grad_cam: RenderedObject) -> RenderedObject:
    """Write one measurement group (TID 1501) with the score."""
    score = report.score
    procedure = codes.IMAGING if isinstance(score.attention, Attention2d) else codes.CT
    statements = [(codes.MODEL_BASIS, score.basis), *((codes.CAVEAT, text) for text in score.caveats)]
    children = list(_score_items(series, report, grad_cam))
    group = content.container(codes.MEASUREMENT_GROUP, children, template_id="1501")
    evidence = _evidence(series, report, [grad_cam])
    return _measurement_report(series, report, f"{score.task}-sr", procedure, [group], evidence, statements)


def comparison_sr(series: Series, report: Report, comparison: Comparison) -> RenderedObject:
    """Write one measurement group (TID 1501) for each region, and refer to an image of the earlier study."""
    prior, now = comparison.visits[-2:]
    groups: list[bytes] = []
    assert now.image
    frame: Attributes = {"ReferencedFrameNumber": now.image.frame_number} if now.image.frame_number else {}
    point = content.point(codes.SOURCE_OF_MEASUREMENT, (now.image.centre,) * 2, reference(now.image, **frame))
    otherwise = codes.UNDETERMINED if comparison.is_in_doubt else codes.ABSENT
    verdict = content.code(CONTAINS, codes.CHANGE, codes.PRESENT if comparison.changed else otherwise)
    for region in comparison.regions:
        children = [
            content.text(CONTEXT, codes.TRACKING_ID, f"{region.segment.label}, follow-up"),
            content.uid(CONTEXT, codes.TRACKING_UID, new_uid()),
            _finding_site(region),
            _viewer_caption(report, f"{region.segment.label} against {prior.date}. The marker is no lesion"),
            *_measurements(report, region.values, point),
            *([] if groups else [verdict]),
        ]
        groups.append(content.container(codes.MEASUREMENT_GROUP, children, template_id="1501"))
    more = {
        keyword: _study_references(visit.study_uid, {visit.series_uid: [reference(visit.image)]})
        for keyword, visit in ((_CURRENT_EVIDENCE, now), ("PertinentOtherEvidenceSequence", prior))
        if visit.image
    }
    statements = [(codes.PRIOR_STUDY, f"CT of {prior.date}, study {prior.study_uid}")]
    return _measurement_report(series, report, "sr", codes.CT, groups, more, statements)


def rejection_note(series: Series, notice: Notice, reason: RejectionReason) -> RenderedObject:
    """Write a Key Object Selection Document (PS3.3 A.35.4), as IHE transaction RAD-66 requires."""
    tree = [*_DEVICE_OBSERVER, content.text(CONTAINS, codes.KEY_OBJECT_DESCRIPTION, " ".join(notice.reasons))]
    by_series: dict[str, list[Item]] = {}
    for sent in notice.subjects:
        value_type = "COMPOSITE" if sent.sop_class_uid == ComprehensiveSRStorage else "IMAGE"
        tree.append(content.key_object(value_type, reference(sent)))
        by_series.setdefault(sent.series_uid, []).append(reference(sent))
    attributes: Attributes = {
        **content.container_attributes(_REJECTION_TITLES[reason], tree, template_id="2010"),
        _CURRENT_EVIDENCE: _study_references(series.study_uid, by_series),
        "ReferencedPerformedProcedureStepSequence": [],
    }
    return series.instance("rejection", KeyObjectSelectionDocumentStorage, attributes)


def _measurement_report(
    series: Series,
    report: Report,
    name: str,
    procedure: Code,
    groups: Sequence[Item],
    evidence: Attributes,
    extra_statements: Sequence[tuple[Code, str]] = (),
) -> RenderedObject:
    remarks = [(_REMARK_CODES[kind], text) for kind, text in report.remarks()]
    before = len(report.remarks(RemarkKind.COPIED_SERIES))  # the one remark that precedes the summary
    statements = [
        *remarks[:before],
        (codes.SUMMARY, report.summary),
        *remarks[before:],
        *extra_statements,
        (codes.DISCLAIMER, DISCLAIMER),
    ]
    tree = [
        # The text comes first, for viewers that print the tree from the top.
        content.container(codes.QUALITATIVE_EVALUATIONS, [content.text(CONTAINS, *s) for s in statements]),
        content.code(MODIFIER, codes.LANGUAGE, codes.ENGLISH),
        *_DEVICE_OBSERVER,
        content.code(MODIFIER, codes.PROCEDURE_REPORTED, procedure),
        content.container(codes.IMAGING_MEASUREMENTS, groups),
    ]
    attributes = {
        **content.container_attributes(codes.MEASUREMENT_REPORT, tree, template_id="1500"),
        **evidence,
        "CompletionFlag": "COMPLETE",
        "VerificationFlag": "UNVERIFIED",
        "PerformedProcedureCodeSequence": [],
        "ReferencedPerformedProcedureStepSequence": [],
    }
    if earlier := report.predecessor:
        sr = item(
            ReferencedSOPClassUID=ComprehensiveSRStorage, ReferencedSOPInstanceUID=earlier.sop_instance_uid
        )
        attributes["PredecessorDocumentsSequence"] = _study_references(
            series.study_uid, {earlier.series_uid: [sr]}
        )
    return series.instance(name, ComprehensiveSRStorage, attributes)


def _evidence(series: Series, report: Report, own_evidence: Sequence[RenderedObject]) -> Attributes:
    """`own_evidence` lists the result's objects that the groups refer to. Each is alone in its series."""
    evidence = references_by_series([displayed_source(report.result), *report.result.inputs.values()])
    evidence |= {rendered.series_uid: [reference(rendered)] for rendered in own_evidence}
    return {_CURRENT_EVIDENCE: _study_references(series.study_uid, evidence)}


def _study_references(study_uid: str, by_series: Mapping[str, list[Item]]) -> list[Item]:
    """Hierarchical SOP Instance Reference Macro (PS3.3 table C.17-3), from references by series UID."""
    items = [item(SeriesInstanceUID=uid, ReferencedSOPSequence=sops) for uid, sops in by_series.items()]
    return [item(StudyInstanceUID=study_uid, ReferencedSeriesSequence=items)]


def _viewer_caption(report: Report, text: str) -> Item:
    """OHIF prints only a group's comment and numbers, so the comment names it and mentions any warnings."""
    if report.remarks(RemarkKind.COPIED_SERIES, RemarkKind.WARNING, RemarkKind.LIFTED_LIMIT):
        text += " (see the report's warnings)"
    return content.text(CONTAINS, codes.COMMENT, text)


def _algorithm(name: str, version: str, parameters: Sequence[str]) -> list[Item]:
    """Algorithm Identification (TID 4019)."""
    return [
        content.text(MODIFIER, codes.ALGORITHM_NAME, name),
        content.text(MODIFIER, codes.ALGORITHM_VERSION, version),
        *(content.text(MODIFIER, codes.ALGORITHM_PARAMETERS, text) for text in parameters),
    ]


def _region_items(region: Region, in_seg: SegmentReference, source_series_uid: str) -> list[Item]:
    segment = region.segment
    return [
        content.text(CONTEXT, codes.TRACKING_ID, segment.label),
        content.uid(CONTEXT, codes.TRACKING_UID, in_seg.tracking_uid),
        content.code(CONTAINS, codes.FINDING, segment.kind),
        content.image(codes.REFERENCED_SEGMENT, reference(in_seg.seg, ReferencedSegmentNumber=in_seg.number)),
        content.uid(CONTAINS, codes.SOURCE_SERIES, source_series_uid),
        _finding_site(region),
    ]


def _finding_site(region: Region) -> Item:
    segment = region.segment
    side = [content.code(MODIFIER, codes.LATERALITY, segment.laterality)] if segment.laterality else []
    return content.code(MODIFIER, codes.FINDING_SITE, segment.kind, side)


def _measurements(report: Report, values: Mapping[Measure, float], point: Item) -> Iterator[Item]:
    """TID 300. OHIF shows only the measurements that have a point, and fails on a group that has none."""
    algorithm = _algorithm(report.result.analyzer, report.result.version, report.parameters)
    with_point = [measure for measure in values if measure.headline] or list(values)[:1]
    for measure, value in values.items():
        assert measure.code  # `findings_report` has dropped the others
        how = [content.code(MODIFIER, codes.DERIVATION, measure.derivation)] if measure.derivation else []
        where = [point] if measure in with_point else []
        yield content.number(measure.code, value, measure.unit, how + where + algorithm)


def _point_at(volume: Volume, voxel_zyx: tuple[int, int, int]) -> Item:
    z, y, x = voxel_zyx
    plane = np.zeros(volume.grid.shape_zyx[1:], bool)
    plane[y, x] = True
    in_file = PlaneOrder.of(volume.source.image_orientation).to_stored(plane)
    row, column = divmod(int(in_file.argmax()), in_file.shape[1])
    _, frame = nearest_frame(volume.source, z)
    return content.point(codes.SOURCE_OF_MEASUREMENT, (column + 0.5, row + 0.5), frame_reference(frame))


def _score_items(series: Series, report: ScoreReport, grad_cam: RenderedObject) -> Iterator[Item]:
    score, result, source = report.score, report.result, displayed_source(report.result)
    unit = Unit(codes.FROM_0_TO_1, "", score_text.decimals(score))
    parameters = [f"{result.analyzer} {result.version}", *report.parameters]
    # A model's only version is the checksum of its weights.
    algorithm = _algorithm(score.model, f"SHA-256 {score.checksum}", parameters)
    # A score applies to the whole image, but OHIF cannot open a group without a point. Use the centre.
    _, frame = nearest_frame(source, len(source.frames) // 2)
    centre = (series.header.columns / 2, series.header.rows / 2)
    point = content.point(codes.SOURCE_OF_MEASUREMENT, centre, frame_reference(frame))
    title = f"{report.title} ({name})" if (name := score_text.full_name(score)) else report.title
    yield content.text(CONTEXT, codes.TRACKING_ID, report.title)
    yield content.uid(CONTEXT, codes.TRACKING_UID, new_uid())
    yield content.image(codes.VISUAL_EXPLANATION, reference(grad_cam))
    yield _viewer_caption(report, f"{title}. The marker does not indicate a lesion")
    concept = codes.SCORE if score.verdict else codes.RESEARCH_SCORE
    yield content.number(concept, score.value, unit, [point, *algorithm])
    if verdict := score.verdict:
        yield content.number(codes.CUTOFF, verdict.cutoff, unit, algorithm)
        yield content.number(codes.SENSITIVITY, verdict.sensitivity_pct, _PERCENT, algorithm)
        yield content.number(codes.SPECIFICITY, verdict.specificity_pct, _PERCENT, algorithm)
        # The disease is the item's name, not its value, so that no viewer lists an absent disease as found.
        yield content.code(CONTAINS, verdict.finding, codes.PRESENT if verdict.is_present else codes.ABSENT)
