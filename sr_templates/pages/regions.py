"""Figures by region: a chart of the main ones, and a table of the others by lung."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from analyzers.results import Findings, Measure, Region, Segment
from sr_templates.pages.canvas import BODY, CAPTION, HEADING, STRONG, TRACK, Canvas, Column
from sr_templates.pages.typography import Style

_ROW = 36
_LABEL_WIDTH = 204
_INDENT = 16
_NUMBER_WIDTH = 72
_WIDEST_NAME = 130  # a longer column name wraps upwards
TO_BASELINE = HEADING.size - CAPTION.size  # for a caption on a heading's line
_BAR_WIDTH, _BAR_HEIGHT = 130, 14
_VOLUME_UNITS = ("l", "ml")  # UCUM

Bar = list[tuple[Segment, float]]  # each part's percentage of the full length


def printed(measure: Measure, value: float | None) -> str:
    """Return a value without its unit."""
    return "–" if value is None else measure.format(value).removesuffix(measure.unit.symbol).strip()


def share_segments(findings: Findings) -> dict[str, Segment]:
    """Return the classes of the map on show, by the key of the measure that gives their share."""
    return {segment.share.key: segment for segment in findings.label_maps[0].segments if segment.share}


def sides(findings: Findings) -> list[Region]:
    whole = findings.regions[0].segment
    return [region for region in findings.regions[1:] if region.segment.kind == whole.kind]


def charted_regions(findings: Findings) -> list[Region]:
    """Return the whole, then each side with its parts from the last map that has any: lobes, else thirds."""
    lungs = sides(findings)
    parts = [region for region in findings.regions[1:] if region not in lungs]
    keys_by_map = [{segment.key for segment in label_map.segments} for label_map in findings.label_maps]
    parts_by_map = [[part for part in parts if part.segment.key in keys] for keys in keys_by_map]
    shown = lungs + next(filter(None, reversed(parts_by_map)), [])
    return [findings.regions[0]] + [
        region for lung in lungs for region in shown if region.segment.laterality == lung.segment.laterality
    ]


def charted_measures(findings: Findings) -> list[Measure]:
    """Return the headline shares of the map, or its volume if it has no classes, then those by region."""
    classes, measures = share_segments(findings), findings.regions[0].values
    volume = _charted_volume(findings)
    main = [one for one in measures if one == volume or (one.headline and one.key in classes)]
    return main + [one for one in measures if one.by_region and one not in main]


def tabled_measures(findings: Findings) -> list[Measure]:
    """Return the measures that neither the chart nor the legend gives."""
    classes, charted = share_segments(findings), charted_measures(findings)
    return [one for one in findings.regions[0].values if one not in charted and one.key not in classes]


def _charted_volume(findings: Findings) -> Measure | None:
    volumes = (one for one in findings.regions[0].values if one.unit.code.value in _VOLUME_UNITS)
    return None if share_segments(findings) else next(volumes, None)


def chart_width(findings: Findings) -> int:
    """Return the width that the chart needs. Its bars take up any more."""
    return _LABEL_WIDTH + _BAR_WIDTH + sum(map(_cell_width, map(_name, charted_measures(findings))))


def draw_chart(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Every bar runs from 0 to 100 %, so that its length means the same for every patient."""
    measures, lungs = charted_measures(findings), [findings.regions[0], *sides(findings)]
    table = _Table(canvas, column, [_name(measure) for measure in measures])
    bars = Column(column.left + _LABEL_WIDTH, table.labels.width - _LABEL_WIDTH)
    scale = "0 to 100 % of the whole" if _charted_volume(findings) else "0 to 100 %"
    canvas.text(bars.left, y + TO_BASELINE, scale, CAPTION)
    y = table.head(y, "By region")
    for region in charted_regions(findings):
        _draw_bar(canvas, bars, y + 12, _bar(findings, region))
        style, indent = (STRONG, 0) if region in lungs else (BODY, _INDENT)
        table.cells(y + 3, [printed(measure, region.values.get(measure)) for measure in measures], style)
        label = Column(column.left + indent, _LABEL_WIDTH - indent)
        y = max(y + _ROW, canvas.paragraph(label, y + 3, region.segment.label, style))
    return y


def _name(measure: Measure) -> str:
    """The chart's heading already says that its numbers are percentages."""
    return measure.label if measure.unit.symbol in ("%", "") else f"{measure.label}, {measure.unit.symbol}"


def _bar(findings: Findings, region: Region) -> Bar:
    """Return a region's classes or, for a map without classes, each side's part of the whole volume."""
    if volume := _charted_volume(findings):
        whole, lungs = findings.regions[0], sides(findings)
        parts = [(lung, lung) for lung in lungs] if region is whole else []
        parts += [(lung, region) for lung in lungs if lung.segment.laterality == region.segment.laterality]
        total = whole.values[volume] or 1
        return [(lung.segment, 100 * part.values.get(volume, 0) / total) for lung, part in parts]
    values = {measure.key: value for measure, value in region.values.items()}
    return [(segment, values.get(key, 0)) for key, segment in share_segments(findings).items()]


def _draw_bar(canvas: Canvas, column: Column, y: int, bar: Bar) -> None:
    canvas.fill(column.left, y, column.width, _BAR_HEIGHT, TRACK)
    x: float = column.left
    for segment, percent in bar:
        width = min(percent / 100 * column.width, column.right - x)
        canvas.fill(x, y, width, _BAR_HEIGHT, segment.colour_rgb)
        x += width


def draw_table(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    regions = [findings.regions[0], *sides(findings)]
    table = _Table(canvas, column, [region.segment.label.split()[0] for region in regions])
    y = table.head(y, "By lung")
    for measure in tabled_measures(findings):
        table.cells(y + 3, [printed(measure, region.values.get(measure)) for region in regions], BODY)
        unit = measure.unit.symbol
        for line in BODY.wrap(measure.label, table.labels.width - CAPTION.width(unit) - 8):
            y = canvas.text(column.left, y + 3, line, BODY) - 3
        canvas.text(column.left + BODY.width(line) + 8, y + 6 - BODY.line_height, unit, CAPTION)
        y += _ROW - BODY.line_height
    return y


@dataclass(frozen=True)
class _Table:
    """Room for labels on the left, and named columns of numbers on the right."""

    canvas: Canvas
    column: Column
    names: Sequence[str]

    @cached_property
    def _right_edges(self) -> list[int]:
        """Of the labels, and then of each column."""
        widths = [_cell_width(name) for name in self.names]
        return [self.column.right - sum(widths[count:]) for count in range(len(widths) + 1)]

    @property
    def labels(self) -> Column:
        return Column(self.column.left, self._right_edges[0] - self.column.left)

    def head(self, y: int, title: str) -> int:
        for right, name in zip(self._right_edges[1:], self.names, strict=True):
            for above, line in enumerate(reversed(CAPTION.wrap(name, _WIDEST_NAME))):
                self.canvas.text(right, y + TO_BASELINE - above * (CAPTION.size + 2), line, CAPTION, "right")
        return self.canvas.heading(self.column, y, title)

    def cells(self, y: int, numbers: Sequence[str], style: Style) -> None:
        for right, number in zip(self._right_edges[1:], numbers, strict=True):
            self.canvas.text(right, y, number, style, "right")


def _cell_width(name: str) -> int:
    return max(
        [_NUMBER_WIDTH, *(round(CAPTION.width(line)) + 18 for line in CAPTION.wrap(name, _WIDEST_NAME))]
    )
