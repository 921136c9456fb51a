"""Caveats, warnings and notes, as lines that can run on to further pages."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sr_templates.pages.canvas import AMBER, BLUE, BODY, MUTED, Canvas, Column
from sr_templates.pages.typography import Style
from sr_templates.report import Report, Topic

LINE_HEIGHT = BODY.line_height + 2
_INDENT = 132
_COLOURS = {Topic.LIFTED_LIMIT: AMBER, Topic.WARNING: AMBER, Topic.NOTE: MUTED}  # the gravest first


class Line(NamedTuple):
    topic: Topic | None  # on a remark's first line
    text: str


def remark_lines(report: Report, column: Column) -> list[Line]:
    return [
        Line(None if number else topic, line)
        for topic in _COLOURS
        for remark in report.remarks
        if remark.topic is topic
        for number, line in enumerate(BODY.wrap(remark.text, column.width - _INDENT))
    ]


def draw_remarks(canvas: Canvas, column: Column, y: int, lines: Sequence[Line]) -> int:
    for topic, text in lines:
        if topic:
            canvas.text(column.left, y, topic.value, Style(BODY.size, _COLOURS[topic], "Semibold"))
        canvas.text(column.left + _INDENT, y, text, BODY)
        y += LINE_HEIGHT
    return y


def draw_alerts(canvas: Canvas, column: Column, y: int, report: Report) -> int:
    """Say above the numbers what a reader must know before trusting them."""
    counts = Counter(remark.topic for remark in report.remarks)
    lifted, warnings = counts[Topic.LIFTED_LIMIT], counts[Topic.WARNING]
    alerts = [
        (report.replacement, BLUE),
        (lifted and f"{lifted} caveat{'s' * (lifted > 1)} on the acquisition: see below.", AMBER),
        (warnings and f"{warnings} warning{'s' * (warnings > 1)}: see below.", AMBER),
    ]
    x: float = column.left
    for text, colour in alerts:
        if text:
            style = Style(BODY.size, colour, "Semibold")
            if x > column.left and x + 14 + style.width(text) > column.right:
                x, y = column.left, y + LINE_HEIGHT
            canvas.fill(x, y + 11, 3, 24, colour)
            canvas.text(x + 14, y + 8, text, style)
            x += style.width(text) + 54
    return y + LINE_HEIGHT + 6 if x > column.left else y
