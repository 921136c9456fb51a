"""The one page that says a result is withdrawn, or that a study was not analysed."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from PIL.Image import Image

from analyzers.product import MODEL_NAME
from sr_templates.header import SourceHeader
from sr_templates.pages.canvas import (
    AMBER,
    BLUE,
    BODY,
    CAPTION,
    QUIET,
    SOFT,
    STRONG,
    TRACK,
    Canvas,
    Colour,
    Column,
    TextStyle,
)
from sr_templates.pages.sections import GUTTER, SUMMARY, TEXT, TOP, WIDTH, draw_title, with_footer
from sr_templates.types import Notice, NoticeKind, SentObject


class Wording(NamedTuple):
    title: str
    description: str  # of the series
    statement: str
    advice: str
    colour: Colour


WORDING = {
    NoticeKind.WITHDRAWAL: Wording(
        "Result withdrawn",
        "WITHDRAWN: lung analysis result",
        "Do not use the withdrawn series.",
        "If a report quotes them, review that report. Only the series listed below are withdrawn.",
        AMBER,
    ),
    NoticeKind.DECLINED: Wording(
        "Not analysed",
        "Not analysed: lung analysis",
        "This study was not analysed.",
        "That is no finding, and rules nothing out. Read the images as usual.",
        BLUE,
    ),
}
_DISCLAIMER = "Not a certified medical device. A later result, if there is one, will say what it replaces."
_SHORTEST = 880  # a viewer blows a thin strip up, or leaves it lost in black
_PADDING = 48
_ADVICE = TextStyle(27, SOFT)


def notice_page(notice: Notice, header: SourceHeader, created: datetime) -> Image:
    canvas, wording = Canvas(WIDTH), WORDING[notice.kind]
    facts = {"From": f"{MODEL_NAME}, automated lung analysis", "Issued": f"{created:%Y-%m-%d, %H:%M}"}
    y = _draw_banner(canvas, draw_title(canvas, TEXT, TOP, wording.title, facts, header) + 40, wording) + 48
    why, what = TEXT.split((2, 3) if notice.subjects else (3, 1), GUTTER)
    y = max(_draw_reasons(canvas, why, y, notice.reasons), _draw_series(canvas, what, y, notice.subjects))
    return with_footer(canvas, max(y + 24, _SHORTEST), _DISCLAIMER, created)


def _draw_banner(canvas: Canvas, y: int, wording: Wording) -> int:
    statement = TextStyle(76, wording.colour, "Light")
    height = statement.line_height + _ADVICE.line_height + 2 * _PADDING - 8
    canvas.fill(TEXT.left, y, TEXT.width, height, TRACK)
    canvas.fill(TEXT.left, y, 6, height, wording.colour)
    below = canvas.text(TEXT.left + _PADDING, y + _PADDING - 16, wording.statement, statement)
    canvas.text(TEXT.left + _PADDING, below + 4, wording.advice, _ADVICE)
    return y + height


def _draw_reasons(canvas: Canvas, column: Column, y: int, reasons: Sequence[str]) -> int:
    y = canvas.heading(column, y, "Why")
    for reason in reasons:
        y = canvas.paragraph(column, y + 10, reason, SUMMARY)
    return y


def _draw_series(canvas: Canvas, column: Column, y: int, subjects: Sequence[SentObject]) -> int:
    if not subjects:
        return y
    number, description, made, count = column.split((8, 62, 20, 10), 16)
    canvas.text(made.left, y + 5, "Made", CAPTION)
    canvas.text(count.right, y + 5, "Objects", CAPTION, "right")
    y = canvas.heading(column, y, "Withdrawn series") + 4
    sizes = Counter(subject.series_uid for subject in subjects)
    for series in sorted({s.series_uid: s for s in subjects}.values(), key=lambda s: s.series_number or 0):
        canvas.text(number.left, y + 8, str(series.series_number or ""), STRONG)
        canvas.text(made.left, y + 8, f"{series.created.astimezone():%Y-%m-%d, %H:%M}", QUIET)
        canvas.text(count.right, y + 8, str(sizes[series.series_uid]), QUIET, "right")
        y = canvas.paragraph(description, y + 8, series.description, BODY)
    return y
