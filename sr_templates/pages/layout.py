"""The report's pages. Page one holds the whole result, and grows in height rather than crowd it."""

from collections.abc import Sequence

from PIL.Image import Image

from analyzers.results import Findings
from sr_templates.pages.canvas import AMBER, BODY, STRONG, Canvas, Column
from sr_templates.pages.histogram import draw_histogram
from sr_templates.pages.masthead import draw_masthead
from sr_templates.pages.overview import draw_coronals, draw_key_numbers, draw_legend
from sr_templates.pages.regions import draw_chart, draw_table
from sr_templates.pages.remarks import LINE_HEIGHT, Line, draw_remarks, remark_lines
from sr_templates.pages.sheet import GUTTER, TEXT, TOP, WIDTH, draw_opening, finished
from sr_templates.pages.typography import Style
from sr_templates.report import FindingsReport

_LINES_ON_PAGE_ONE = 8
_CHART, _TABLE, _HISTOGRAM = TEXT.split((42, 28, 26), GUTTER)


def report_pages(report: FindingsReport) -> tuple[Image, ...]:
    column = Column(TEXT.left, _TABLE.right - TEXT.left) if report.findings.quality else TEXT
    lines = remark_lines(report, column)
    shown = len(lines) if len(lines) <= _LINES_ON_PAGE_ONE else _LINES_ON_PAGE_ONE - 1
    first = Canvas(WIDTH)
    bottom = _draw_first_page(first, report, column, lines[:shown], continued=shown < len(lines))
    canvases, rest = [first], lines[shown:]
    while rest:
        canvases.append(Canvas(WIDTH))
        rest = _draw_further_page(canvases[-1], report, rest, bottom)
    return tuple(
        finished(canvas, bottom, report, f"Page {number} of {len(canvases)}")
        for number, canvas in enumerate(canvases, 1)
    )


def _draw_first_page(
    canvas: Canvas, report: FindingsReport, column: Column, lines: Sequence[Line], continued: bool
) -> int:
    top = _draw_figures(canvas, draw_opening(canvas, report) + 28, report.findings) + 26
    y = draw_remarks(canvas, column, canvas.heading(column, top, "Remarks") + 3, lines) if lines else top
    if continued:
        y = canvas.text(column.left, y, "Continued on page 2.", Style(BODY.size, AMBER, "Semibold"))
    return max(y, _draw_quality(canvas, _HISTOGRAM, top, report.findings))


def _draw_figures(canvas: Canvas, y: int, findings: Findings) -> int:
    numbers, pictures = TEXT.split((2, 9), GUTTER)
    below_pictures = draw_legend(
        canvas, pictures, draw_coronals(canvas, pictures, y, findings) + 14, findings
    )
    y = max(draw_key_numbers(canvas, numbers, y, findings), below_pictures) + 28
    return max(
        draw_chart(canvas, _CHART, y, findings),
        draw_table(canvas, _TABLE, y, findings),
        draw_histogram(canvas, _HISTOGRAM, y, findings.histogram) if findings.histogram else y,
    )


def _draw_quality(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    if findings.quality:
        y = canvas.heading(column, y, "Quality of the analysis") + 3
    for measure, value in findings.quality.items():
        canvas.text(column.left, y, measure.label, BODY)
        canvas.text(column.right, y, measure.format(value), STRONG, "right")
        y += LINE_HEIGHT
    return y


def _draw_further_page(canvas: Canvas, report: FindingsReport, lines: list[Line], bottom: int) -> list[Line]:
    """Return the lines that are still left."""
    y = canvas.heading(TEXT, draw_masthead(canvas, TEXT, TOP, report) + 28, "Remarks, continued") + 3
    room = (bottom - y) // LINE_HEIGHT
    draw_remarks(canvas, TEXT, y, lines[:room])
    return lines[room:]
