"""The page that says that a result is withdrawn, or that a study was not analysed.

Its fixed words are here. Its reasons come from the analyzers, `node.lifecycle` and `node.ledger.notices`.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from PIL.Image import Image

from analyzers.product import MODEL_NAME
from sr_templates.header import SourceHeader
from sr_templates.pages import theme
from sr_templates.pages.canvas import Canvas, Column
from sr_templates.pages.sections import CONTENT, GAP, PAGE_WIDTH, draw_title_block, finish_page
from sr_templates.pages.theme import Colour, TextStyle
from sr_templates.types import Notice, NoticeKind, SentObject


class NoticeText(NamedTuple):
    title: str
    series_description: str
    statement: str
    advice: str
    colour: Colour


NOTICE_TEXTS = {
    NoticeKind.WITHDRAWAL: NoticeText(
        "Result withdrawn",
        "WITHDRAWN: lung analysis result",
        "Do not use the withdrawn series.",
        "Only the series listed below are withdrawn. Review any report that quotes them.",
        theme.AMBER,
    ),
    NoticeKind.DECLINED: NoticeText(
        "Not analysed",
        "Not analysed: lung analysis",
        "This study was not analysed.",
        "This does not mean that the study is normal or abnormal. Read the images as usual.",
        theme.BLUE,
    ),
}
_DISCLAIMER = "Not a certified medical device. Any later result will say what it replaces."
_MIN_HEIGHT = 880  # viewers show a much shorter page as a thin strip on a black screen
_PADDING = 48


def notice_page(notice: Notice, header: SourceHeader, created: datetime) -> Image:
    canvas, text = Canvas(PAGE_WIDTH), NOTICE_TEXTS[notice.kind]
    facts = {"From": f"{MODEL_NAME}, automated lung analysis", "Issued": f"{created:%Y-%m-%d, %H:%M}"}
    top = _draw_banner(canvas, draw_title_block(canvas, text.title, facts, header) + 40, text) + 48
    left, right = CONTENT.split((2, 3) if notice.subjects else (3, 1), GAP)
    y = canvas.heading(left, top, "Reason")
    for reason in notice.reasons:
        y = canvas.paragraph(left, y + 10, reason, theme.SUMMARY)
    if notice.subjects:
        y = max(y, _draw_withdrawn_series(canvas, right, top, notice.subjects))
    return finish_page(canvas, max(y + 24, _MIN_HEIGHT), _DISCLAIMER, created)


def _draw_banner(canvas: Canvas, top: int, text: NoticeText) -> int:
    statement, advice = TextStyle(76, text.colour, "Light"), theme.SUMMARY.in_colour(theme.SOFT)
    height = statement.line_height + advice.line_height + 2 * _PADDING - 8
    canvas.fill(CONTENT.left, top, CONTENT.width, height, theme.SURFACE)
    canvas.fill(CONTENT.left, top, 6, height, text.colour)
    y = canvas.text(CONTENT.left + _PADDING, top + _PADDING - 16, text.statement, statement)
    canvas.text(CONTENT.left + _PADDING, y + 4, text.advice, advice)
    return top + height


def _draw_withdrawn_series(canvas: Canvas, column: Column, y: int, objects: Sequence[SentObject]) -> int:
    number, description, created, _ = column.split((8, 62, 20, 10), 16)
    canvas.text(created.left, y + 5, "Created", theme.CAPTION)
    y = canvas.heading(column, y, "Withdrawn series", "Objects") + 4
    counts = Counter(sent.series_uid for sent in objects)
    for series in sorted({s.series_uid: s for s in objects}.values(), key=lambda s: s.series_number or 0):
        canvas.text(number.left, y + 8, str(series.series_number or ""), theme.BOLD)
        canvas.text(created.left, y + 8, f"{series.created.astimezone():%Y-%m-%d, %H:%M}", theme.SECONDARY)
        canvas.text(column.right, y + 8, str(counts[series.series_uid]), theme.SECONDARY, "right")
        y = canvas.paragraph(description, y + 8, series.description, theme.BODY)
    return y
