"""The pages of a result's measurements. Page one grows to fit them all. Only remarks go on further pages."""

from collections.abc import Sequence

from PIL.Image import Image

from analyzers.results import Findings, LabelMap, Measure, Outline, Segment
from sr_templates.pages import charts, ct_images, sections, theme
from sr_templates.pages.canvas import PANEL_GAP, Canvas, Column
from sr_templates.pages.charts import class_segments, format_number, single_lungs
from sr_templates.pages.ct_images import draw_axial_pairs, draw_coronals, legend_segments, outlined_maps
from sr_templates.pages.sections import CONTENT, GAP, LINE_HEIGHT, PAGE_WIDTH, RemarkLine
from sr_templates.pages.theme import BODY, BOLD, CAPTION, KEY_NUMBER, TextStyle
from sr_templates.report import FindingsReport

_MAX_REMARK_LINES = 8  # on page one
_BESIDE_QUALITY, _QUALITY = CONTENT.split((76, 24), GAP)
_RANGE_WIDTH = 100
_MAX_SAGITTALS_WIDTH = 700
_TERM = TextStyle(CAPTION.size, theme.SOFT, "Semibold")
_UNIT = TextStyle(34, theme.MUTED)


def report_pages(report: FindingsReport) -> tuple[Image, ...]:
    column = _BESIDE_QUALITY if report.findings.quality else CONTENT
    lines = sections.remark_lines(report, column)
    count = len(lines) if len(lines) <= _MAX_REMARK_LINES else _MAX_REMARK_LINES - 1
    canvases, rest = [Canvas(PAGE_WIDTH)], lines[count:]
    bottom = _draw_first_page(canvases[0], report, column, lines[:count], continued=bool(rest))
    while rest:
        canvases.append(canvas := Canvas(PAGE_WIDTH))
        y = canvas.heading(CONTENT, sections.draw_report_title(canvas, report) + 28, "Remarks, continued") + 3
        count = (bottom - y) // LINE_HEIGHT
        sections.draw_remarks(canvas, CONTENT, y, rest[:count])
        rest = rest[count:]
    return tuple(
        sections.finish_report_page(canvas, bottom, report, f"Page {number} of {len(canvases)}")
        for number, canvas in enumerate(canvases, 1)
    )


def _draw_first_page(
    canvas: Canvas, report: FindingsReport, column: Column, lines: Sequence[RemarkLine], continued: bool
) -> int:
    findings = report.findings
    y = _draw_overview(canvas, sections.draw_summary(canvas, report) + 28, report)
    for outlined in outlined_maps(findings, Outline.CONTOUR):
        y = canvas.heading(CONTENT, y + 22, outlined.title, outlined.caption)
        y = ct_images.draw_contour_slices(canvas, CONTENT, y, report, outlined)
    if lobes := outlined_maps(findings, Outline.BOUNDARIES):
        y = _draw_lobes(canvas, y + 34, lobes[0], findings)
        quality_top = y + 30  # level with the remarks, if nothing comes before them
        y = max(y, charts.draw_table_and_histogram(canvas, column, quality_top, findings)) + 14
    else:
        y = quality_top = charts.draw_charts(canvas, y + 34, findings, _QUALITY.width) + 14
    quality_bottom = _draw_quality(canvas, _QUALITY, quality_top, findings)
    y = _draw_definitions(canvas, column if y < quality_bottom else CONTENT, y, findings)
    if lines:
        y = sections.draw_remarks(canvas, column, canvas.heading(column, y + 16, "Remarks") + 3, lines)
    if continued:
        y = canvas.text(column.left, y, "Continued on page 2.", BOLD.in_colour(theme.AMBER))
    return max(y, quality_bottom)


def _draw_overview(canvas: Canvas, top: int, report: FindingsReport) -> int:
    """Draw what is read first: the key numbers, beside the CT images and their legend."""
    findings, second = report.findings, report.findings.second_scan
    numbers, images = CONTENT.split((2, 10), GAP)
    y = _draw_legend(canvas, images, draw_coronals(canvas, images, top, report) + 14, findings)
    y = max(y, _draw_key_numbers(canvas, numbers, top, findings))
    return draw_axial_pairs(canvas, CONTENT, y + 22, report, second) if second and second.matched_z else y


def _draw_lobes(canvas: Canvas, top: int, lobes: LabelMap, findings: Findings) -> int:
    """Draw the "By region" chart, and beside it the boundaries that its lobes depend on."""
    width = max(charts.chart_width(findings), CONTENT.width - GAP - _MAX_SAGITTALS_WIDTH)
    chart, images = Column(CONTENT.left, width), CONTENT.indent(width + GAP)
    y = canvas.paragraph(chart, charts.draw_chart(canvas, chart, top, findings) + 14, lobes.caption, CAPTION)
    return max(y, ct_images.draw_sagittals(canvas, images, top, findings, lobes))


def _draw_key_numbers(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Draw the headline measures of both lungs. If there is only one, give it for each lung too."""
    whole, classes = findings.regions[0], class_segments(findings)
    headlines = [measure for measure in whole.values if measure.headline]
    if len(headlines) == 1 and not classes:
        (measure,), in_legend = headlines, legend_segments(findings)
        y = canvas.text(column.left, y, measure.label, CAPTION) + 4
        for region in (each for each in (whole, *single_lungs(findings)) if measure in each.values):
            segment = region.segment if region.segment in in_legend else None
            y = _draw_key_label(canvas, column, y, region.segment.label, segment)
            y = _draw_key_value(canvas, column, y, measure, region.values[measure])
        return y
    y = canvas.text(column.left, y, whole.segment.label, CAPTION) + 4
    for measure in headlines:
        y = _draw_key_label(canvas, column, y, measure.label, classes.get(measure.key))
        y = _draw_key_value(canvas, column, y, measure, whole.values[measure])
    return y


def _draw_key_label(canvas: Canvas, column: Column, y: int, label: str, segment: Segment | None) -> int:
    text = canvas.swatch(column, y, segment.colour_rgb, theme.KEY_LABEL) if segment else column
    return canvas.paragraph(text, y, label, theme.KEY_LABEL) - 20


def _draw_key_value(canvas: Canvas, column: Column, y: int, measure: Measure, value: float) -> int:
    digits = format_number(measure, value)
    x = column.left + round(KEY_NUMBER.width(digits)) + 8
    canvas.text(x, y + KEY_NUMBER.size - _UNIT.size, measure.unit.symbol, _UNIT)
    return canvas.text(column.left - 3, y, digits, KEY_NUMBER) + 8


def _draw_legend(canvas: Canvas, column: Column, top: int, findings: Findings) -> int:
    segments, bottom = legend_segments(findings), top
    values = {measure.key: measure.format(value) for measure, value in findings.regions[0].values.items()}
    for cell, segment in zip(column.split([1] * max(len(segments), 3), PANEL_GAP), segments, strict=False):
        percentage = values.get(segment.share.key, "") if segment.share else ""
        text = canvas.swatch(cell, top, segment.colour_rgb, BOLD)
        y = canvas.paragraph(text, top, f"{segment.label}\u00a0 {percentage}", BOLD)
        bottom = max(bottom, canvas.paragraph(text, y, segment.definition, CAPTION))
    return bottom


def _draw_definitions(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Put as many definitions on a line as fit. One wraps only if it is wider than the column."""
    x, bottom = 0, y
    by_lobe = (measure for region in findings.regions for measure in region.values if measure.by_lobe)
    shown = dict.fromkeys((*findings.regions[0].values, *by_lobe, *findings.quality))
    for measure in (each for each in shown if each.definition):
        term_width = round(_TERM.width(measure.label)) + 8
        width = term_width + round(CAPTION.width(measure.definition))
        if x + width > column.width:
            x, y = 0, bottom
        canvas.text(column.left + x, y, measure.label, _TERM)
        bottom = canvas.paragraph(column.indent(x + term_width), y, measure.definition, CAPTION)
        x += width + 28
    return bottom


def _draw_quality(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    has_ranges = any(map(_acceptable_range, findings.quality))
    if findings.quality:
        y = canvas.heading(column, y, "Quality checks", "Acceptable range" * has_ranges) + 3
    for measure, value in findings.quality.items():
        low, high = measure.at_least, measure.at_most
        is_acceptable = (low is None or value >= low) and (high is None or value <= high)
        style = BOLD if is_acceptable else BOLD.in_colour(theme.AMBER)
        canvas.text(column.left, y, measure.label, BODY)
        canvas.text(column.right - _RANGE_WIDTH * has_ranges, y, measure.format(value), style, "right")
        canvas.text(column.right, y + BODY.size - CAPTION.size, _acceptable_range(measure), CAPTION, "right")
        y += LINE_HEIGHT
    return y


def _acceptable_range(measure: Measure) -> str:
    low, high = measure.at_least, measure.at_most
    if low is None:
        return "" if high is None else f"≤ {measure.format(high)}"
    if high is None:
        return f"≥ {measure.format(low)}"
    return f"{format_number(measure, low)} to {measure.format(high)}"
