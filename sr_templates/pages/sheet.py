"""What frames every page: its margins, its opening and its footer."""

from datetime import datetime

from PIL.Image import Image

from analyzers.product import MODEL_NAME, VERSION
from sr_templates.pages.canvas import BRIGHT, CAPTION, SOFT, Canvas, Column
from sr_templates.pages.masthead import draw_masthead
from sr_templates.pages.remarks import draw_alerts
from sr_templates.pages.typography import Style, joined
from sr_templates.report import DISCLAIMER, Report

WIDTH = 1920
TEXT = Column(64, WIDTH - 128)
TOP = 40
GUTTER = 56
_FOOTER = 96
SUMMARY = Style(27, BRIGHT)
_PARAMETERS = Style(CAPTION.size, SOFT)


def draw_opening(canvas: Canvas, report: Report) -> int:
    y = draw_masthead(canvas, TEXT, TOP, report)
    y = canvas.paragraph(TEXT, y + 22, report.summary, SUMMARY)
    return draw_alerts(canvas, TEXT, y, report)


def finished(canvas: Canvas, y: int, report: Report, page: str = "") -> Image:
    """Draw the parameters and the footer below `y`, and return the page."""
    if report.parameters:
        y = canvas.paragraph(TEXT, y + 20, report.parameters_line, _PARAMETERS) - 10
    analyzer = f"{report.result.analyzer} {report.result.version}"
    return with_footer(canvas, y, DISCLAIMER, report.created, analyzer, page)


def with_footer(
    canvas: Canvas, y: int, disclaimer: str, created: datetime, analyzer: str = "", page: str = ""
) -> Image:
    canvas.rule(TEXT, y + 24)
    made = joined(f"{MODEL_NAME} {VERSION}", analyzer, f"{created:%Y-%m-%d, %H:%M}", page)
    canvas.text(TEXT.left, y + 38, disclaimer, CAPTION)
    canvas.text(TEXT.right, y + 38, made, CAPTION, "right")
    return canvas.picture(y + _FOOTER)
