"""The two entry points: `render` for a result, and `render_notice` for a notice."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

from PIL.Image import Image

from analyzers.models.tasks import TASKS
from analyzers.results import Comparison, Result
from sr_templates.encoding import ascii_signs
from sr_templates.header import SourceHeader, read_header
from sr_templates.objects.captures import grad_cam_capture, overlay_captures, page_captures
from sr_templates.objects.segmentation import segmentation
from sr_templates.objects.series import Series
from sr_templates.objects.structured_report import comparison_sr, findings_sr, rejection_note, score_sr
from sr_templates.pages.comparison_page import comparison_page
from sr_templates.pages.findings_page import report_pages
from sr_templates.pages.notice_page import NOTICE_TEXTS, notice_page
from sr_templates.pages.score_page import score_page
from sr_templates.report import (
    FindingsReport,
    Report,
    ScoreReport,
    displayed_source,
    findings_report,
    score_report,
)
from sr_templates.types import Notice, NoticeKind, ObjectKind, Policy, RenderedObject, Rendering

_DEFAULT_POLICY = Policy()
# Series numbers of a first version. Notices come before results in a viewer's list of series.
_FIRST_NOTICE, _PAGES, _OVERLAY, _SR, _FIRST_SEG, _FIRST_SCORE = 8901, 9001, 9002, 9003, 9011, 9051
_FOLLOW_UP = 9041


def render(result: Result, policy: Policy = _DEFAULT_POLICY, header: SourceHeader | None = None) -> Rendering:
    """Render a result whose status is done. Each call makes new UIDs. The source files must still exist.

    A result from input that is not DICOM belongs to no study, so it gets pages but no objects.
    A follow-up reads no file, and takes its patient and study from `header`.
    """
    if result.comparison:
        return _render_comparison(result, result.comparison, policy, header)
    if not (result.findings or result.scores):
        raise ValueError(f"This result is {result.status}, and has no findings or scores to render.")
    frame = next(filter(None, displayed_source(result).frames), None)
    header, created = read_header(frame.path) if frame else None, datetime.now()
    write_dicom = policy.dicom and header is not None
    pages: tuple[Image, ...] = ()
    score_pages, objects = {}, []
    # Numpy and Pillow release the GIL, so a second thread can work while the pages are drawn.
    with ThreadPoolExecutor(1) as pool:
        if result.findings:
            report = findings_report(result, result.findings, policy, header, created)
            of_volume = pool.submit(_volume_objects, report) if write_dicom else None
            pages = report_pages(report)
        for score in result.scores:
            of_score = score_report(result, score, policy, header, created)
            score_pages[score.task] = score_page(of_score)
            objects += _score_objects(of_score, score_pages[score.task]) if write_dicom else []
        if result.findings and of_volume:
            captures = list(
                page_captures(Series.of(report, "capture", _PAGES, f"{report.title} report"), pages)
            )
            measurements, overlays = of_volume.result()
            objects = [*measurements, *captures, *overlays, *objects]
    return Rendering(tuple(objects), pages, score_pages)


def render_notice(notice: Notice, header: SourceHeader, created: datetime, number: int = 1) -> RenderedObject:
    """Render a study's `number`th notice. It reads no image, so it works after the files are deleted."""
    text, created = NOTICE_TEXTS.get(notice.kind), created.astimezone()
    withdrawn = dict.fromkeys(f"Withdrawn: {sent.description}, {sent.series_uid}" for sent in notice.subjects)
    comments = [text.statement if text else "", *notice.reasons, *withdrawn]
    is_ascii = ascii_signs("".join(comments)).isascii()

    def series(kind: ObjectKind, title: str) -> Series:
        return Series(header, created, kind, _FIRST_NOTICE + number - 1, title, comments, is_ascii)

    if notice.rejection:
        return rejection_note(series("rejection", "Rejection Note"), notice, notice.rejection)
    kind: ObjectKind = "withdrawal" if notice.kind is NoticeKind.WITHDRAWAL else "capture"
    title = NOTICE_TEXTS[notice.kind].series_description
    return next(page_captures(series(kind, title), [notice_page(notice, header, created)]))


def _render_comparison(
    result: Result, comparison: Comparison, policy: Policy, header: SourceHeader | None
) -> Rendering:
    words = comparison.title, comparison.summary, comparison.notes
    report = Report(result, policy, header, datetime.now(), *words, policy.replaces)
    pages, objects = (comparison_page(report, comparison),), []
    if policy.dicom and header:
        objects = [
            comparison_sr(Series.of(report, "sr", _FOLLOW_UP + 1, f"{report.title} SR"), report, comparison),
            *page_captures(Series.of(report, "capture", _FOLLOW_UP, f"{report.title} report"), pages),
        ]
    return Rendering(tuple(objects), pages, {})


def _volume_objects(report: FindingsReport) -> tuple[list[RenderedObject], list[RenderedObject]]:
    """Return the SEGs and the SR, and the overlay series. A PACS must get the SEGs before their SR."""
    segmentations = [
        segmentation(Series.of(report, "seg", number, f"{label_map.title} SEG"), report, label_map)
        for number, label_map in enumerate(report.findings.label_maps, _FIRST_SEG)
    ]
    sr = findings_sr(Series.of(report, "sr", _SR, f"{report.title} SR"), report, segmentations)
    overlays = overlay_captures(Series.of(report, "capture", _OVERLAY, f"{report.title} overlay"), report)
    return [*(each.seg for each in segmentations), sr], list(overlays)


def _score_objects(report: ScoreReport, page: Image) -> list[RenderedObject]:
    """The capture comes first, so that a PACS receives it before the SR that refers to it."""
    # A task's series numbers do not depend on which models are installed. A plugin's tasks come last.
    tasks = list(dict.fromkeys([*TASKS, *(score.task for score in report.result.scores)]))
    number = _FIRST_SCORE + 2 * tasks.index(report.score.task)
    capture = grad_cam_capture(Series.of(report, "capture", number, f"{report.title} Grad-CAM"), report, page)
    sr = score_sr(Series.of(report, "sr", number + 1, f"{report.title} SR"), report, capture)
    return [replace(rendered, score=report.score) for rendered in (capture, sr)]
