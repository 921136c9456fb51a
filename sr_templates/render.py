"""The one way from a result to DICOM objects and pages."""

from collections.abc import Sequence

from PIL.Image import Image

from analyzers.results import Result
from sr_templates.captures import axial_captures, page_captures
from sr_templates.header import Header
from sr_templates.measurement_report import measurement_report
from sr_templates.pages.layout import report_pages
from sr_templates.policy import Policy
from sr_templates.rendering import RenderedObject, Rendering
from sr_templates.report import Report
from sr_templates.segmentation import segmentation
from sr_templates.series import Series

_DEFAULT_POLICY = Policy()
_PAGES, _AXIAL, _SR, _FIRST_SEG = 1, 2, 3, 11  # places in the series numbers


def render(result: Result, policy: Policy = _DEFAULT_POLICY) -> Rendering:
    """Render a done result, with new UIDs each time. Its source files must still be in place.

    A scan that was not DICOM has no study to join, and gets pages only.
    """
    report = Report.of(result, policy)
    pages = report_pages(report)
    return Rendering(_objects(report, report.header, pages) if policy.dicom and report.header else (), pages)


def _objects(report: Report, header: Header, pages: Sequence[Image]) -> tuple[RenderedObject, ...]:
    """The SEGs come before the SR that refers to them."""
    title = report.findings.title
    segmentations = [
        segmentation(Series(report, header, "seg", place, f"{label_map.title} SEG"), label_map)
        for place, label_map in enumerate(report.findings.label_maps, _FIRST_SEG)
    ]
    return (
        *(one.seg for one in segmentations),
        measurement_report(Series(report, header, "sr", _SR, f"{title} SR"), segmentations),
        *page_captures(Series(report, header, "capture", _PAGES, f"{title} report"), pages),
        *axial_captures(Series(report, header, "capture", _AXIAL, f"{title} overlay")),
    )
