"""Figures by region: a chart of the main ones, and a table of the others by lung."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from analyzers.results import Findings, Histogram, HistogramAxis, Measure, Region, Segment
from sr_templates.pages.canvas import (
    BACKGROUND,
    BODY,
    BRIGHT,
    CAPTION,
    HEADING,
    MUTED,
    SOFT,
    STRONG,
    TRACK,
    Canvas,
    Column,
    TextStyle,
)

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

    def cells(self, y: int, numbers: Sequence[str], style: TextStyle) -> None:
        for right, number in zip(self._right_edges[1:], numbers, strict=True):
            self.canvas.text(right, y, number, style, "right")


def _cell_width(name: str) -> int:
    return max(
        [_NUMBER_WIDTH, *(round(CAPTION.width(line)) + 18 for line in CAPTION.wrap(name, _WIDEST_NAME))]
    )


# MERGED: A density histogram of one or two axes, with its thresholds and the map's colours.


_HEIGHT = 250
_GUTTER = 92  # left of a joint histogram, for its second axis
_TICK = TextStyle(17, MUTED)
_THRESHOLD = TextStyle(17, BRIGHT, "Semibold")
_TICK_STEPS_HU = (50, 100, 200, 250, 500, 1000)
_RAMP_RGB = np.array([BACKGROUND, (30, 58, 100), (62, 118, 186), (140, 192, 240), (236, 246, 255)])
_AREA_RGB = (58, 100, 154)
_BAND_OPACITY = 0.13  # behind the curve, so that a band shows even where it is empty


def draw_histogram(canvas: Canvas, column: Column, y: int, histogram: Histogram) -> int:
    """Counts are drawn by their square root, which keeps sparse disease visible beside the peak."""
    canvas.text(column.right, y + TO_BASELINE, "Square-root scale", CAPTION, "right")
    top = canvas.heading(column, y, histogram.title) + 10
    across, *others = histogram.axes
    plot = Column(column.left + _GUTTER, column.width - _GUTTER) if others else column
    picture = _joint(histogram.counts, plot.width) if others else _area(histogram.counts, across, plot.width)
    canvas.paste(plot.left, top, picture)
    for upward in others:
        _upward_axis(canvas, plot, top, upward)
    return _across_axis(canvas, plot, top, across)


def _joint(counts: NDArray[np.int64], width: int) -> Image.Image:
    shares = np.sqrt(counts.T[::-1] / max(counts.max(), 1)).astype(np.float32)
    smooth = np.asarray(Image.fromarray(shares).resize((width, _HEIGHT), Image.Resampling.BILINEAR))
    stops = np.linspace(0, 1, len(_RAMP_RGB))
    return Image.fromarray(
        np.dstack([np.interp(smooth, stops, ramp) for ramp in _RAMP_RGB.T]).astype(np.uint8)
    )


def _area(counts: NDArray[np.int64], axis: HistogramAxis, width: int) -> Image.Image:
    hu = np.linspace(axis.edges_hu[0], axis.edges_hu[-1], width)
    centres_hu = (axis.edges_hu[:-1] + axis.edges_hu[1:]) / 2
    heights = np.interp(hu, centres_hu, np.sqrt(counts / max(counts.max(), 1))) * (_HEIGHT - 8)
    coverage = np.clip(heights - np.arange(_HEIGHT)[::-1, None], 0, 1)[..., None]
    colours, behind = np.full((width, 3), _AREA_RGB), np.full((width, 3), BACKGROUND, float)
    for band in axis.bands:
        inside = (hu >= band.lowest_hu) & (hu <= band.highest_hu)
        colours[inside] = band.colour_rgb
        behind[inside] += _BAND_OPACITY * np.subtract(band.colour_rgb, BACKGROUND)
    return Image.fromarray((coverage * colours + (1 - coverage) * behind).astype(np.uint8))


def _across_axis(canvas: Canvas, plot: Column, top: int, axis: HistogramAxis) -> int:
    bottom = top + _HEIGHT
    canvas.rule(plot, bottom, MUTED)
    for offset, label, style in _ticks(axis, plot.width, clearance=52):
        x = plot.left + offset
        canvas.fill(x, bottom, 1, 5, MUTED)
        half = style.width(label) / 2
        canvas.text(min(x, plot.right - half), bottom + 7, label, style, "centre")
    for dash in range(top, bottom, 8):
        canvas.fill(plot.left + _offset(axis, axis.threshold_hu, plot.width), dash, 1, 4, SOFT)
    return canvas.text(plot.left + plot.width / 2, bottom + 31, _title(axis), CAPTION, "centre")


def _upward_axis(canvas: Canvas, plot: Column, top: int, axis: HistogramAxis) -> None:
    bottom = top + _HEIGHT
    canvas.fill(plot.left, top, 1, _HEIGHT, MUTED)
    for offset, label, style in _ticks(axis, _HEIGHT, clearance=22):
        canvas.fill(plot.left - 5, bottom - offset, 5, 1, MUTED)
        canvas.text(plot.left - 10, bottom - offset - 11, label, style, "right")
    for dash in range(plot.left, plot.right, 8):
        canvas.fill(dash, bottom - _offset(axis, axis.threshold_hu, _HEIGHT), 4, 1, SOFT)
    title = Canvas(_HEIGHT)
    height = title.text(_HEIGHT / 2, 0, _title(axis), CAPTION, "centre")
    canvas.paste(plot.left - _GUTTER - 4, top, title.picture(height).rotate(90, expand=True))


def _ticks(axis: HistogramAxis, length: int, clearance: int) -> list[tuple[int, str, TextStyle]]:
    """Return the threshold, then the bands' limits and round values where they have room, by pixel."""
    low, high = float(axis.edges_hu[0]), float(axis.edges_hu[-1])
    step = next((one for one in _TICK_STEPS_HU if one * length / (high - low) >= 1.5 * clearance), 2000)
    limits_hu = [hu for band in axis.bands for hu in (band.lowest_hu, band.highest_hu) if low + 1 < hu < high]
    round_hu = np.arange(np.ceil(low / step) * step, high + 1, step).tolist()
    ticks: list[tuple[int, str, TextStyle]] = []
    for values_hu, style in (([axis.threshold_hu, *limits_hu], _THRESHOLD), (round_hu, _TICK)):
        for hu in values_hu:
            offset = _offset(axis, hu, length)
            if all(abs(offset - taken) >= clearance for taken, _, _ in ticks):
                ticks.append((offset, f"{round(hu)}".replace("-", "−"), style))
    return ticks


def _offset(axis: HistogramAxis, hu: float, length: int) -> int:
    return round(float((hu - axis.edges_hu[0]) / (axis.edges_hu[-1] - axis.edges_hu[0])) * length)


def _title(axis: HistogramAxis) -> str:
    return f"{axis.label}, HU"
