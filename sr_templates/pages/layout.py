"""The report's pages. Page one holds the whole result, and grows in height rather than crowd it."""

from collections.abc import Sequence

from PIL.Image import Image

from analyzers.product import MODEL_NAME, VERSION
from analyzers.results import Findings
from sr_templates.pages.canvas import AMBER, BODY, BRIGHT, CAPTION, STRONG, Canvas, Column
from sr_templates.pages.histogram import draw_histogram
from sr_templates.pages.masthead import draw_masthead
from sr_templates.pages.overview import draw_coronals, draw_key_numbers, draw_legend
from sr_templates.pages.regions import draw_chart, draw_table
from sr_templates.pages.remarks import LINE_HEIGHT, Line, draw_notices, draw_remarks, remark_lines
from sr_templates.pages.typography import Style, joined
from sr_templates.report import DISCLAIMER, Report

_WIDTH = 1920
_TEXT = Column(64, _WIDTH - 128)
_TOP = 40
_GUTTER = 56
_FOOTER = 96
_LINES_ON_PAGE_ONE = 8
_SUMMARY = Style(27, BRIGHT)
_CHART, _TABLE, _HISTOGRAM = _TEXT.split((42, 28, 26), _GUTTER)


def report_pages(report: Report) -> tuple[Image, ...]:
    column = Column(_TEXT.left, _TABLE.right - _TEXT.left) if report.findings.quality else _TEXT
    lines = remark_lines(report, column)
    shown = len(lines) if len(lines) <= _LINES_ON_PAGE_ONE else _LINES_ON_PAGE_ONE - 1
    first = Canvas(_WIDTH)
    bottom = _draw_first_page(first, report, column, lines[:shown], continued=shown < len(lines))
    canvases, rest = [first], lines[shown:]
    while rest:
        canvases.append(Canvas(_WIDTH))
        rest = _draw_further_page(canvases[-1], report, rest, bottom)
    for number, canvas in enumerate(canvases, 1):
        _draw_footer(canvas, bottom, report, f"Page {number} of {len(canvases)}")
    return tuple(canvas.picture(bottom + _FOOTER) for canvas in canvases)


def _draw_first_page(
    canvas: Canvas, report: Report, column: Column, lines: Sequence[Line], continued: bool
) -> int:
    y = draw_masthead(canvas, _TEXT, _TOP, report)
    y = canvas.paragraph(_TEXT, y + 22, report.findings.summary, _SUMMARY)
    y = draw_notices(canvas, _TEXT, y, report)
    top = _draw_figures(canvas, y + 28, report.findings) + 26
    y = draw_remarks(canvas, column, canvas.heading(column, top, "Remarks") + 3, lines) if lines else top
    if continued:
        y = canvas.text(column.left, y, "Continued on page 2.", Style(BODY.size, AMBER, "Semibold"))
    return max(y, _draw_quality(canvas, _HISTOGRAM, top, report.findings))


def _draw_figures(canvas: Canvas, y: int, findings: Findings) -> int:
    numbers, pictures = _TEXT.split((2, 9), _GUTTER)
    below_pictures = draw_legend(
        canvas, pictures, draw_coronals(canvas, pictures, y, findings) + 14, findings
    )
    y = max(draw_key_numbers(canvas, numbers, y, findings), below_pictures) + 28
    return max(
        draw_chart(canvas, _CHART, y, findings),
        draw_table(canvas, _TABLE, y, findings),
        draw_histogram(canvas, _HISTOGRAM, y, findings.histogram),
    )


def _draw_quality(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    if findings.quality:
        y = canvas.heading(column, y, "Quality of the analysis") + 3
    for measure, value in findings.quality.items():
        canvas.text(column.left, y, measure.label, BODY)
        canvas.text(column.right, y, measure.format(value), STRONG, "right")
        y += LINE_HEIGHT
    return y


def _draw_further_page(canvas: Canvas, report: Report, lines: list[Line], bottom: int) -> list[Line]:
    """Return the lines that are still left."""
    y = canvas.heading(_TEXT, draw_masthead(canvas, _TEXT, _TOP, report) + 28, "Remarks, continued") + 3
    room = (bottom - y) // LINE_HEIGHT
    draw_remarks(canvas, _TEXT, y, lines[:room])
    return lines[room:]


def _draw_footer(canvas: Canvas, y: int, report: Report, page: str) -> None:
    canvas.rule(_TEXT, y + 24)
    made = f"{MODEL_NAME} {VERSION}", f"{report.result.analyzer} {report.result.version}"
    canvas.text(_TEXT.left, y + 38, DISCLAIMER, CAPTION)
    canvas.text(
        _TEXT.right, y + 38, joined(*made, f"{report.created:%Y-%m-%d, %H:%M}", page), CAPTION, "right"
    )
