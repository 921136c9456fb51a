"""The one way from a result to DICOM objects and pages."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from PIL.Image import Image

from analyzers.models.tasks import TASKS
from analyzers.results import Result
from sr_templates.captures import axial_captures, grad_cam_capture, page_captures
from sr_templates.header import Header, read_header
from sr_templates.measurement_report import measurement_report
from sr_templates.pages.layout import report_pages
from sr_templates.pages.score_page import score_page
from sr_templates.policy import Policy
from sr_templates.rendering import RenderedObject, Rendering
from sr_templates.report import FindingsReport, ScoreReport, shown_source
from sr_templates.score_sr import score_sr
from sr_templates.segmentation import segmentation
from sr_templates.series import Series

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


def _findings_objects(report: FindingsReport, header: Header, pages: Sequence[Image]) -> list[RenderedObject]:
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


def _score_objects(report: ScoreReport, header: Header, page: Image) -> list[RenderedObject]:
    """The capture comes before the SR that refers to it."""
    place = _score_place(report)
    grad_cam = grad_cam_capture(Series(report, header, "capture", place, f"{report.title} Grad-CAM"), page)
    sr = score_sr(Series(report, header, "sr", place + 1, f"{report.title} SR"), grad_cam)
    return [replace(one, score=report.score) for one in (grad_cam, sr)]


def _score_place(report: ScoreReport) -> int:
    """A task keeps its numbers whichever other models are installed. A plugin's own come last."""
    tasks = list(dict.fromkeys([*TASKS, *(score.task for score in report.result.scores)]))
    return _FIRST_SCORE + 2 * tasks.index(report.score.task)
