"""Figures by region: a chart of the map's classes, and a table of the other measures by lung."""

from collections.abc import Sequence

from analyzers.results import Findings, Measure, Region, Segment
from sr_templates.pages.canvas import BODY, CAPTION, HEADING, QUIET, STRONG, TRACK, Canvas, Column

_ROW = 36
_LABEL_WIDTH = 200
_NUMBER_WIDTH = 84
_BAR_HEIGHT = 14
_FULL_SCALES_PCT = (5, 10, 20, 50, 100)


def printed(measure: Measure, value: float | None) -> str:
    """Return a value without its unit."""
    return "–" if value is None else measure.format(value).removesuffix(measure.unit.symbol).strip()


def sides(findings: Findings) -> list[Region]:
    whole = findings.regions[0].segment
    return [region for region in findings.regions[1:] if region.segment.kind == whole.kind]


def charted_regions(findings: Findings) -> list[Region]:
    """Return each side followed by its parts, from the last label map that has any: lobes before thirds."""
    lungs = sides(findings)
    parts = [region for region in findings.regions[1:] if region not in lungs]
    keys_by_map = [{segment.key for segment in label_map.segments} for label_map in findings.label_maps]
    parts_by_map = [[part for part in parts if part.segment.key in keys] for keys in keys_by_map]
    shown = lungs + next(filter(None, reversed(parts_by_map)), [])
    return [
        region for lung in lungs for region in shown if region.segment.laterality == lung.segment.laterality
    ]


def draw_chart(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    classes = {one.share.key: one for one in findings.label_maps[0].segments if one.share}
    numbered = [
        measure for measure in findings.regions[0].values if measure.headline and measure.key in classes
    ]
    regions, lungs = charted_regions(findings), sides(findings)
    shares = [
        {one.key: value for one, value in region.values.items() if one.key in classes} for region in regions
    ]
    largest = max((sum(share.values()) for share in shares), default=0)
    full_scale = next((scale for scale in _FULL_SCALES_PCT if largest <= scale), 100)
    bar = Column(column.left + _LABEL_WIDTH, column.width - _LABEL_WIDTH - _NUMBER_WIDTH * len(numbered) - 4)
    y = _head(canvas, column, y, "By region", [])
    canvas.text(bar.left, y - 38, f"0 to {full_scale} % of the region", CAPTION)
    for right, measure in zip(_right_edges(column, len(numbered)), numbered, strict=True):
        canvas.fill(right - 40, y - 8, 40, 3, classes[measure.key].colour_rgb)
        canvas.text(right, y - 38, measure.label, CAPTION, "right")
    for region, share in zip(regions, shares, strict=True):
        _bar(canvas, bar, y + 12, [(one, share.get(key, 0) / full_scale) for key, one in classes.items()])
        numbers = [printed(measure, share.get(measure.key)) for measure in numbered]
        y = _row(canvas, column, y, region.segment.label, numbers, strong=region in lungs)
    return y


def draw_table(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    regions = [findings.regions[0], *sides(findings)]
    charted = {segment.share.key for segment in findings.label_maps[0].segments if segment.share}
    names = [region.segment.label.split()[0] for region in regions]
    y = _head(canvas, column, y, "By lung", names)
    for measure in regions[0].values:
        if measure.key not in charted:
            numbers = [printed(measure, region.values.get(measure)) for region in regions]
            canvas.text(column.left + BODY.width(measure.label) + 8, y + 3, measure.unit.symbol, QUIET)
            y = _row(canvas, column, y, measure.label, numbers)
    return y


def draw_heading(canvas: Canvas, column: Column, y: int, title: str) -> int:
    y = canvas.paragraph(column, y, title, HEADING) + 4
    canvas.rule(column, y)
    return y + 6


def _head(canvas: Canvas, column: Column, y: int, title: str, names: Sequence[str]) -> int:
    for right, name in zip(_right_edges(column, len(names)), names, strict=True):
        canvas.text(right, y + HEADING.size - CAPTION.size, name, CAPTION, "right")
    return draw_heading(canvas, column, y, title)


def _row(
    canvas: Canvas, column: Column, y: int, label: str, numbers: Sequence[str], strong: bool = False
) -> int:
    style = STRONG if strong else BODY
    canvas.text(column.left, y + 3, label, style)
    for right, number in zip(_right_edges(column, len(numbers)), numbers, strict=True):
        canvas.text(right, y + 3, number, style, "right")
    return y + _ROW


def _bar(canvas: Canvas, column: Column, y: int, fractions: Sequence[tuple[Segment, float]]) -> None:
    canvas.fill(column.left, y, column.width, _BAR_HEIGHT, TRACK)
    x: float = column.left
    for segment, fraction in fractions:
        canvas.fill(x, y, fraction * column.width, _BAR_HEIGHT, segment.colour_rgb)
        x += fraction * column.width


def _right_edges(column: Column, count: int) -> list[int]:
    return [column.right - _NUMBER_WIDTH * place for place in reversed(range(count))]
