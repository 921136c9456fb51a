"""The one way from a result to DICOM objects and pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from PIL.Image import Image
from pydicom.uid import ComprehensiveSRStorage, KeyObjectSelectionDocumentStorage

from analyzers.models.tasks import TASKS
from analyzers.results import Result
from sr_templates.encoding import Attributes, Item, plain
from sr_templates.header import SourceHeader, read_header
from sr_templates.objects import codes, content_items
from sr_templates.objects.captures import axial_captures, grad_cam_capture, page_captures
from sr_templates.objects.segmentation import segmentation
from sr_templates.objects.series import Series, reference
from sr_templates.objects.structured_report import device_observer, in_study, measurement_report, score_sr
from sr_templates.pages.findings_page import report_pages
from sr_templates.pages.notice_page import WORDING, notice_page
from sr_templates.pages.score_page import score_page
from sr_templates.report import FindingsReport, ScoreReport, shown_source
from sr_templates.types import (
    Notice,
    NoticeKind,
    ObjectKind,
    Policy,
    RejectionReason,
    RenderedObject,
    Rendering,
)

_DEFAULT_POLICY = Policy()
_PAGES, _AXIAL, _SR, _FIRST_SEG, _FIRST_SCORE = 1, 2, 3, 11, 51  # places in the series numbers


def render(result: Result, policy: Policy = _DEFAULT_POLICY) -> Rendering:
    """Render a done result, with new UIDs each time. Its source files must still be in place.

    A scan that was not DICOM has no study to join, and gets pages only.
    """
    if not (result.findings or result.scores):
        raise ValueError(f"Only a done result can be rendered; this one is {result.status}.")
    frame = next(filter(None, shown_source(result).frames), None)
    header, created = read_header(frame.path) if frame else None, datetime.now()
    findings = FindingsReport(result, policy, header, created) if result.findings else None
    scores = [ScoreReport(result, policy, header, created, score) for score in result.scores]
    pages = report_pages(findings) if findings else ()
    score_pages = {report.score.task: score_page(report) for report in scores}
    objects: list[RenderedObject] = []
    if policy.dicom and header:
        objects += _findings_objects(findings, header, pages) if findings else ()
        for report in scores:
            objects += _score_objects(report, header, score_pages[report.score.task])
    return Rendering(tuple(objects), pages, score_pages)


def _findings_objects(
    report: FindingsReport, header: SourceHeader, pages: Sequence[Image]
) -> list[RenderedObject]:
    """The SEGs come before the SR that refers to them."""
    title = report.title
    segmentations = [
        segmentation(Series(report, header, "seg", place, f"{label_map.title} SEG"), label_map)
        for place, label_map in enumerate(report.findings.label_maps, _FIRST_SEG)
    ]
    return [
        *(one.seg for one in segmentations),
        measurement_report(Series(report, header, "sr", _SR, f"{title} SR"), segmentations),
        *page_captures(Series(report, header, "capture", _PAGES, f"{title} report"), pages),
        *axial_captures(Series(report, header, "capture", _AXIAL, f"{title} overlay")),
    ]


def _score_objects(report: ScoreReport, header: SourceHeader, page: Image) -> list[RenderedObject]:
    """The capture comes before the SR that refers to it."""
    place = _score_place(report)
    grad_cam = grad_cam_capture(Series(report, header, "capture", place, f"{report.title} Grad-CAM"), page)
    sr = score_sr(Series(report, header, "sr", place + 1, f"{report.title} SR"), grad_cam)
    return [replace(one, score=report.score) for one in (grad_cam, sr)]


def _score_place(report: ScoreReport) -> int:
    """A task keeps its numbers whichever other models are installed. A plugin's own come last."""
    tasks = list(dict.fromkeys([*TASKS, *(score.task for score in report.result.scores)]))
    return _FIRST_SCORE + 2 * tasks.index(report.score.task)


# MERGED: A notice as a DICOM object. It needs no image, so it can be made after the study's files are gone.


_FIRST_PLACE = -100  # so that a list of series shows notices before the results
_REJECTION_TITLES = {
    RejectionReason.SAFETY: codes.REJECTED_FOR_SAFETY,
    RejectionReason.QUALITY: codes.REJECTED_FOR_QUALITY,
    RejectionReason.WORKLIST: codes.WRONG_WORKLIST_ENTRY,
}


@dataclass(frozen=True)
class _Issue:
    notice: Notice
    created: datetime
    version: int = 1

    @property
    def image_comments(self) -> list[str]:
        series = {f"Withdrawn: {s.description}, {s.series_uid}": None for s in self.notice.subjects}
        wording = WORDING.get(self.notice.kind)
        return [*([wording.statement] if wording else []), *self.notice.reasons, *series]

    @property
    def is_ascii(self) -> bool:
        return plain("".join(self.image_comments)).isascii()


def render_notice(notice: Notice, header: SourceHeader, created: datetime, number: int = 1) -> RenderedObject:
    """`number` counts the study's notices."""
    issue, place = _Issue(notice, created.astimezone()), _FIRST_PLACE + number
    if notice.rejection:
        return _rejection_note(Series(issue, header, "rejection", place, "Rejection Note"), notice.rejection)
    kind: ObjectKind = "withdrawal" if notice.kind is NoticeKind.WITHDRAWAL else "capture"
    series = Series(issue, header, kind, place, WORDING[notice.kind].description)
    (capture,) = page_captures(series, [notice_page(notice, header, issue.created)])
    return capture


def _rejection_note(series: Series[_Issue], rejection: RejectionReason) -> RenderedObject:
    """A Key Object Selection Document (PS3.3 A.35.4, TID 2010), as IHE's RAD-66 stores it."""
    notice = series.report.notice
    tree = [
        *device_observer(),
        content_items.text(content_items.CONTAINS, codes.KEY_OBJECT_DESCRIPTION, " ".join(notice.reasons)),
    ]
    by_series: dict[str, list[Item]] = {}
    for subject in notice.subjects:
        value_type = "COMPOSITE" if subject.sop_class_uid == ComprehensiveSRStorage else "IMAGE"
        tree.append(content_items.selected(value_type, reference(subject)))
        by_series.setdefault(subject.series_uid, []).append(reference(subject))
    attributes: Attributes = {
        **content_items.container_attributes(_REJECTION_TITLES[rejection], tree, template_id="2010"),
        "CurrentRequestedProcedureEvidenceSequence": in_study(series, by_series),
        "ReferencedPerformedProcedureStepSequence": [],
    }
    return series.instance("rejection", KeyObjectSelectionDocumentStorage, attributes)
