"""The report's pages. Page one holds the whole result, and grows in height rather than crowd it."""

from collections.abc import Sequence

from PIL.Image import Image

from analyzers.results import Findings, Measure, Segment
from sr_templates.pages.canvas import (
    AMBER,
    BODY,
    CAPTION,
    KEY_LABEL,
    KEY_NUMBER,
    MUTED,
    PANEL_GAP,
    SOFT,
    STRONG,
    Canvas,
    Column,
    TextStyle,
)
from sr_templates.pages.charts import (
    TO_BASELINE,
    chart_width,
    charted_measures,
    draw_chart,
    draw_histogram,
    draw_table,
    printed,
    share_segments,
    sides,
    tabled_measures,
)
from sr_templates.pages.ct_images import draw_coronals, draw_matched_axials, legend_segments
from sr_templates.pages.sections import (
    GUTTER,
    LINE_HEIGHT,
    TEXT,
    TOP,
    WIDTH,
    Line,
    draw_masthead,
    draw_opening,
    draw_remarks,
    finished,
    remark_lines,
)
from sr_templates.report import FindingsReport

_LINES_ON_PAGE_ONE = 8
_TABLE_WIDTH = 460
_BESIDE_QUALITY, _QUALITY = TEXT.split((76, 24), GUTTER)
_RANGE_WIDTH = 120
_TERM = TextStyle(CAPTION.size, SOFT, "Semibold")


def report_pages(report: FindingsReport) -> tuple[Image, ...]:
    column = _BESIDE_QUALITY if report.findings.quality else TEXT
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
    findings = report.findings
    y = _draw_overview(canvas, draw_opening(canvas, report) + 28, report)
    top = _draw_figures(canvas, y + 34, findings) + 14
    y = _draw_definitions(canvas, column, top, findings)
    if lines:
        y = draw_remarks(canvas, column, canvas.heading(column, y + 16, "Remarks") + 3, lines)
    if continued:
        y = canvas.text(column.left, y, "Continued on page 2.", TextStyle(BODY.size, AMBER, "Semibold"))
    return max(y, _draw_quality(canvas, _QUALITY, top, findings))


def _draw_overview(canvas: Canvas, top: int, report: FindingsReport) -> int:
    findings, second = report.findings, report.findings.second_scan
    roles = (role for role, source in report.result.inputs.items() if source == findings.reference.source)
    title = next(roles, "scan").capitalize()
    numbers, pictures = TEXT.split((2, 10), GUTTER)
    y = draw_legend(canvas, pictures, draw_coronals(canvas, pictures, top, findings, title) + 14, findings)
    y = max(y, draw_key_numbers(canvas, numbers, top, findings))
    if second and second.matched_z:
        y = draw_matched_axials(canvas, TEXT, y + 22, findings, second, title)
    return y


def _draw_figures(canvas: Canvas, y: int, findings: Findings) -> int:
    """Draw whichever of the chart, the table and the histogram have content, side by side."""
    has_table, histogram = bool(tabled_measures(findings)), findings.histogram
    bottom, room = y, TEXT
    if share_segments(findings) or charted_measures(findings):
        width = chart_width(findings)
        spare = TEXT.width - width - _TABLE_WIDTH - _QUALITY.width - 2 * GUTTER
        if spare < 0 or not (has_table or histogram):
            bottom = draw_chart(canvas, TEXT, y, findings)
            y = bottom + 28
        else:
            # The histogram lines up with any quality figures, and otherwise gets most of the spare width.
            chart, room = _take(room, width + (spare if findings.quality else spare // 3))
            bottom = draw_chart(canvas, chart, y, findings)
    if has_table:
        table, room = _take(room, _TABLE_WIDTH)
        bottom = max(bottom, draw_table(canvas, table, y, findings))
    return max(bottom, draw_histogram(canvas, room, y, histogram)) if histogram else bottom


def _take(room: Column, width: int) -> tuple[Column, Column]:
    """Return a column at the left of the room, and what remains."""
    return Column(room.left, width), Column(room.left + width + GUTTER, room.width - width - GUTTER)


def _draw_definitions(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Terms follow each other on a line, and a definition wraps only if it is wider than the column."""
    x, bottom = column.left, y
    for measure in (one for one in (*findings.regions[0].values, *findings.quality) if one.definition):
        indent = round(_TERM.width(measure.label)) + 8
        width = indent + round(CAPTION.width(measure.definition))
        if x + width > column.right:
            x, y = column.left, bottom
        canvas.text(x, y, measure.label, _TERM)
        bottom = canvas.paragraph(
            Column(x + indent, column.right - x - indent), y, measure.definition, CAPTION
        )
        x += width + 28
    return bottom


def _draw_quality(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    if findings.quality:
        canvas.text(column.right, y + TO_BASELINE, "Acceptable range", CAPTION, "right")
        y = canvas.heading(column, y, "Quality checks") + 3
    for measure, value in findings.quality.items():
        style = STRONG if _is_acceptable(measure, value) else TextStyle(STRONG.size, AMBER, "Semibold")
        canvas.text(column.left, y, measure.label, BODY)
        canvas.text(column.right - _RANGE_WIDTH, y, measure.format(value), style, "right")
        canvas.text(column.right, y + BODY.size - CAPTION.size, _acceptable_range(measure), CAPTION, "right")
        y += LINE_HEIGHT
    return y


def _is_acceptable(measure: Measure, value: float) -> bool:
    low, high = measure.at_least, measure.at_most
    return (low is None or value >= low) and (high is None or value <= high)


def _acceptable_range(measure: Measure) -> str:
    low, high = measure.at_least, measure.at_most
    if low is None:
        return "" if high is None else f"≤ {measure.format(high)}"
    return (
        f"≥ {measure.format(low)}" if high is None else f"{printed(measure, low)} to {measure.format(high)}"
    )


def _draw_further_page(canvas: Canvas, report: FindingsReport, lines: list[Line], bottom: int) -> list[Line]:
    """Return the lines that are still left."""
    y = canvas.heading(TEXT, draw_masthead(canvas, TEXT, TOP, report) + 28, "Remarks, continued") + 3
    room = (bottom - y) // LINE_HEIGHT
    draw_remarks(canvas, TEXT, y, lines[:room])
    return lines[room:]


# MERGED: The part of page one that is read first: the key numbers and the legend of the map.


_UNIT = TextStyle(34, MUTED)


def draw_key_numbers(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Draw each headline measure of the whole. A lone one leaves room to give it for each side too."""
    whole, classes = findings.regions[0], share_segments(findings)
    headlines = [measure for measure in whole.values if measure.headline]
    if len(headlines) == 1 and not classes:
        (measure,), drawn = headlines, legend_segments(findings)
        y = canvas.text(column.left, y, measure.label, CAPTION) + 4
        for region in (one for one in (whole, *sides(findings)) if measure in one.values):
            segment = region.segment if region.segment in drawn else None
            y = _key_number(canvas, column, y, region.segment.label, segment, measure, region.values[measure])
        return y
    y = canvas.text(column.left, y, whole.segment.label, CAPTION) + 4
    for one in headlines:
        y = _key_number(canvas, column, y, one.label, classes.get(one.key), one, whole.values[one])
    return y


def _key_number(
    canvas: Canvas,
    column: Column,
    y: int,
    label: str,
    segment: Segment | None,
    measure: Measure,
    value: float,
) -> int:
    x = canvas.swatch(column.left, y, segment.colour_rgb, KEY_LABEL) if segment else column.left
    y = canvas.paragraph(Column(x, column.right - x), y, label, KEY_LABEL) - 20
    digits = printed(measure, value)
    x = column.left + round(KEY_NUMBER.width(digits)) + 8
    canvas.text(x, y + KEY_NUMBER.size - _UNIT.size, measure.unit.symbol, _UNIT)
    return canvas.text(column.left - 3, y, digits, KEY_NUMBER) + 8


def draw_legend(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    segments = legend_segments(findings)
    values = {measure.key: measure.format(value) for measure, value in findings.regions[0].values.items()}
    cells = zip(column.split([1] * max(len(segments), 3), PANEL_GAP), segments, strict=False)
    return max(
        (
            _legend_entry(canvas, cell, y, one, values.get(one.share.key, "") if one.share else "")
            for cell, one in cells
        ),
        default=y,
    )


def _legend_entry(canvas: Canvas, cell: Column, y: int, segment: Segment, share: str) -> int:
    x = canvas.swatch(cell.left, y, segment.colour_rgb, STRONG)
    text = Column(x, cell.right - x)
    y = canvas.paragraph(text, y, f"{segment.label}\u00a0 {share}", STRONG)
    return canvas.paragraph(text, y, segment.definition, CAPTION)
