"""The part of page one that is read first: the key numbers and the legend of the map."""

from analyzers.results import Findings, Measure, Segment
from sr_templates.pages.canvas import CAPTION, KEY_LABEL, KEY_NUMBER, MUTED, STRONG, Canvas, Column
from sr_templates.pages.overlay import legend_segments
from sr_templates.pages.panels import GUTTER
from sr_templates.pages.regions import printed, share_segments, sides
from sr_templates.pages.typography import Style

_UNIT = Style(34, MUTED)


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
    cells = zip(column.split([1] * max(len(segments), 3), GUTTER), segments, strict=False)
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
