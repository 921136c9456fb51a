"""The margins and the sections that all pages share: title and patient, summary, remarks and footer."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from PIL.Image import Image

from analyzers.product import MODEL_NAME, VERSION
from sr_templates.header import SEX_LABELS, SourceHeader, format_date, format_person_name
from sr_templates.pages import theme
from sr_templates.pages.canvas import Canvas, Column
from sr_templates.pages.theme import TextStyle
from sr_templates.report import DISCLAIMER, Remark, RemarkKind, Report

PAGE_WIDTH = 1920
CONTENT = Column(64, PAGE_WIDTH - 128)  # between the margins
GAP = 56  # between columns
LINE_HEIGHT = theme.BODY.line_height + 2  # of remarks and other lists
_TOP_MARGIN, _FOOTER_HEIGHT, _REMARK_INDENT, _BOX_PADDING = 40, 96, 132, 28
_TITLE = TextStyle(42, theme.BRIGHT, "Semibold")
_PATIENT_NAME = TextStyle(34, theme.BRIGHT, "Semibold")


class RemarkLine(NamedTuple):
    kind: RemarkKind | None  # set on a remark's first line only
    text: str


def draw_title_block(
    canvas: Canvas, title: str, facts: Mapping[str, str], header: SourceHeader | None
) -> int:
    """Draw the title and labelled facts at the top left, and the patient and study at the top right."""
    left, right = CONTENT.split((1, 1), gap=48)
    y = canvas.paragraph(left, _TOP_MARGIN, title, _TITLE) + 2
    values = left.indent(round(max(map(theme.SECONDARY.width, facts), default=0)) + 20)
    for label, fact in facts.items():
        canvas.text(left.left, y, label, theme.SECONDARY)
        y = canvas.paragraph(values, y, fact, theme.BODY)
    y = max(y, _draw_patient(canvas, right, _TOP_MARGIN + 8, header)) + 22
    canvas.rule(CONTENT, y)
    return y


def draw_report_title(canvas: Canvas, report: Report, facts: Mapping[str, str] | None = None) -> int:
    scans = {role.capitalize(): _join(s.label, s.acquisition) for role, s in report.result.inputs.items()}
    return draw_title_block(canvas, report.title, facts or scans, report.header)


def draw_summary(canvas: Canvas, report: Report, facts: Mapping[str, str] | None = None) -> int:
    """Draw the title block, the summary, and alerts that a reader must see before the numbers."""
    y = draw_report_title(canvas, report, facts) + 22
    for remark in report.remarks(RemarkKind.COPIED_SERIES):
        y = _draw_warning_box(canvas, y, remark) + 22
    y = canvas.paragraph(CONTENT, y, report.summary, theme.SUMMARY)
    alerts = [(report.replacement, theme.BLUE)] if report.replacement else []
    if count := len(report.remarks(RemarkKind.LIFTED_LIMIT)):
        alerts.append((f"{count} caveat{'s' * (count > 1)} on the acquisition: see below.", theme.AMBER))
    if count := len(report.remarks(RemarkKind.WARNING)):
        alerts.append((f"{count} warning{'s' * (count > 1)}: see below.", theme.AMBER))
    x: float = CONTENT.left
    for text, colour in alerts:
        if x > CONTENT.left and x + 14 + theme.BOLD.width(text) > CONTENT.right:
            x, y = CONTENT.left, y + LINE_HEIGHT
        canvas.fill(x, y + 11, 3, 24, colour)
        canvas.text(x + 14, y + 8, text, theme.BOLD.in_colour(colour))
        x += theme.BOLD.width(text) + 54
    return y + LINE_HEIGHT + 6 if alerts else y


def remark_lines(report: Report, column: Column) -> list[RemarkLine]:
    """Wrap the remarks, most serious first, into lines that can be split across pages."""
    return [
        RemarkLine(None if index else kind, line)
        for kind, text in report.remarks(RemarkKind.LIFTED_LIMIT, RemarkKind.WARNING, RemarkKind.NOTE)
        for index, line in enumerate(theme.BODY.wrap(text, column.width - _REMARK_INDENT))
    ]


def draw_remarks(canvas: Canvas, column: Column, y: int, lines: Sequence[RemarkLine]) -> int:
    for kind, text in lines:
        if kind:
            colour = theme.MUTED if kind is RemarkKind.NOTE else theme.AMBER
            canvas.text(column.left, y, kind.value, theme.BOLD.in_colour(colour))
        canvas.text(column.left + _REMARK_INDENT, y, text, theme.BODY)
        y += LINE_HEIGHT
    return y


def finish_report_page(canvas: Canvas, y: int, report: Report, page_number: str = "") -> Image:
    """Draw the parameters and the footer below `y`, and return the page."""
    if report.parameters:
        style = theme.CAPTION.in_colour(theme.SOFT)
        y = canvas.paragraph(CONTENT, y + 20, report.parameters_line, style) - 10
    analyzer = f"{report.result.analyzer} {report.result.version}"
    return finish_page(canvas, y, DISCLAIMER, report.created, analyzer, page_number)


def finish_page(
    canvas: Canvas, y: int, disclaimer: str, created: datetime, analyzer: str = "", page_number: str = ""
) -> Image:
    """Draw the footer below `y`, and return the page."""
    canvas.rule(CONTENT, y + 24)
    origin = _join(f"{MODEL_NAME} {VERSION}", analyzer, f"{created:%Y-%m-%d, %H:%M}", page_number)
    canvas.text(CONTENT.left, y + 38, disclaimer, theme.CAPTION)
    canvas.text(CONTENT.right, y + 38, origin, theme.CAPTION, "right")
    return canvas.to_image(y + _FOOTER_HEIGHT)


def display_name(person_name: str) -> str:
    """Write out each of a name's alphabetic, ideographic and phonetic forms (PS3.5 6.2.1)."""
    name = _join(*map(format_person_name, person_name.split("=")))
    if not theme.can_draw(name):
        return "No font is available for this patient's name"
    return name or "No patient name"


def _draw_warning_box(canvas: Canvas, top: int, remark: Remark) -> int:
    inside = Column(CONTENT.left + _BOX_PADDING, CONTENT.width - 2 * _BOX_PADDING)
    title, body = _PATIENT_NAME.in_colour(theme.BACKGROUND), theme.SUMMARY.in_colour(theme.BACKGROUND)
    height = title.line_height + body.line_height * len(body.wrap(remark.text, inside.width)) + _BOX_PADDING
    canvas.fill(CONTENT.left, top, CONTENT.width, height, theme.AMBER)
    y = canvas.text(inside.left, top + _BOX_PADDING // 2, remark.kind.value, title)
    canvas.paragraph(inside, y, remark.text, body)
    return top + height


def _draw_patient(canvas: Canvas, column: Column, y: int, header: SourceHeader | None) -> int:
    if header is None:
        text = "No patient details: the input is not DICOM"
        return canvas.paragraph(column, y + 12, text, theme.SECONDARY, "right")
    patient = _join(
        _labelled("ID", header.text("PatientID")) or "No patient ID",
        _labelled("Issuer", header.text("IssuerOfPatientID")),
        _labelled("Born", format_date(header.text("PatientBirthDate"))),
        SEX_LABELS.get(header.text("PatientSex"), ""),
    )
    study = _join(
        _labelled("Study", format_date(header.text("StudyDate"))),
        _labelled("Accession", header.text("AccessionNumber")),
    )
    y = canvas.paragraph(column, y, display_name(header.text("PatientName")), _PATIENT_NAME, "right")
    y = canvas.paragraph(column, y + 5, patient, theme.BODY, "right")
    return canvas.paragraph(column, y, study, theme.SECONDARY, "right")


def _labelled(label: str, value: str) -> str:
    return value and f"{label} {value}"


def _join(*parts: str) -> str:
    return "\u00a0 ·\u00a0 ".join(filter(None, parts))
