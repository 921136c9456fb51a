"""The top of every page: what was done, to whom, from which series."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from PIL.Image import Image

from analyzers.product import MODEL_NAME, VERSION
from sr_templates.header import SEX_LABELS, SourceHeader, format_date, format_person_name
from sr_templates.pages.canvas import (
    AMBER,
    BLUE,
    BODY,
    BRIGHT,
    CAPTION,
    MUTED,
    QUIET,
    SOFT,
    Canvas,
    Column,
    TextStyle,
    can_draw,
    joined,
)
from sr_templates.report import DISCLAIMER, Report, Topic

_TITLE = TextStyle(42, BRIGHT, "Semibold")
_NAME = TextStyle(34, BRIGHT, "Semibold")


def draw_masthead(canvas: Canvas, column: Column, y: int, report: Report) -> int:
    scans = {role.capitalize(): joined(s.label, s.acquisition) for role, s in report.result.inputs.items()}
    return draw_title(canvas, column, y, report.title, scans, report.header)


def draw_title(
    canvas: Canvas, column: Column, y: int, title: str, facts: Mapping[str, str], header: SourceHeader | None
) -> int:
    what, who = column.split((1, 1), gutter=48)
    bottom = max(_subject(canvas, what, y, title, facts), _patient(canvas, who, y + 8, header)) + 22
    canvas.rule(column, bottom)
    return bottom


def _subject(canvas: Canvas, column: Column, y: int, title: str, facts: Mapping[str, str]) -> int:
    y = canvas.paragraph(column, y, title, _TITLE) + 2
    indent = round(max(map(QUIET.width, facts), default=0)) + 20
    for label, fact in facts.items():
        canvas.text(column.left, y, label, QUIET)
        y = canvas.paragraph(Column(column.left + indent, column.width - indent), y, fact, BODY)
    return y


def _patient(canvas: Canvas, column: Column, y: int, header: SourceHeader | None) -> int:
    if header is None:
        return canvas.paragraph(
            column, y + 12, "The input is not DICOM, and names no patient", QUIET, "right"
        )
    y = canvas.paragraph(column, y, display_name(header.text("PatientName")), _NAME, "right") + 5
    patient = joined(
        _labelled("ID", header.text("PatientID")) or "No patient ID",
        _labelled("Issuer", header.text("IssuerOfPatientID")),
        _labelled("Born", format_date(header.text("PatientBirthDate"))),
        SEX_LABELS.get(header.text("PatientSex"), ""),
    )
    study = joined(
        _labelled("Study", format_date(header.text("StudyDate"))),
        _labelled("Accession", header.text("AccessionNumber")),
    )
    return canvas.paragraph(
        column, canvas.paragraph(column, y, patient, BODY, "right"), study, QUIET, "right"
    )


def display_name(person_name: str) -> str:
    """Write out each of a name's alphabetic, ideographic and phonetic forms (PS3.5 6.2.1)."""
    name = joined(*map(format_person_name, person_name.split("=")))
    if not can_draw(name):
        return "Name in a script that this page cannot show"
    return name or "No patient name"


def _labelled(label: str, value: str) -> str:
    return value and f"{label} {value}"


# MERGED: Caveats, warnings and notes, as lines that can run on to further pages.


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
            canvas.text(column.left, y, topic.value, TextStyle(BODY.size, _COLOURS[topic], "Semibold"))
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
            style = TextStyle(BODY.size, colour, "Semibold")
            if x > column.left and x + 14 + style.width(text) > column.right:
                x, y = column.left, y + LINE_HEIGHT
            canvas.fill(x, y + 11, 3, 24, colour)
            canvas.text(x + 14, y + 8, text, style)
            x += style.width(text) + 54
    return y + LINE_HEIGHT + 6 if x > column.left else y


# MERGED: What frames every page: its margins, its opening and its footer.


WIDTH = 1920
TEXT = Column(64, WIDTH - 128)
TOP = 40
GUTTER = 56
_FOOTER = 96
SUMMARY = TextStyle(27, BRIGHT)
_PARAMETERS = TextStyle(CAPTION.size, SOFT)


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
