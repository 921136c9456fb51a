"""The lower half of page one: the "By region" bar chart, the "By lung" table and the histogram."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from analyzers.results import Findings, Histogram, HistogramAxis, LabelMap, Measure, Outline, Region, Segment
from sr_templates.pages import theme
from sr_templates.pages.canvas import HEADING_CAPTION_OFFSET, Canvas, Column
from sr_templates.pages.sections import CONTENT, GAP
from sr_templates.pages.theme import BODY, CAPTION, TextStyle

_TABLE_WIDTH = 460
_ROW_HEIGHT = 36
_REGION_LABEL_WIDTH, _SUBREGION_INDENT = 204, 16
_MIN_CELL_WIDTH, _MAX_COLUMN_NAME_WIDTH = 72, 130  # a longer column name wraps upwards
_MIN_BAR_WIDTH, _BAR_HEIGHT = 130, 14
_VOLUME_UNITS = ("l", "ml")  # UCUM

_PLOT_HEIGHT = 250
_Y_AXIS_WIDTH = 92
_TICK = TextStyle(17, theme.MUTED)
_THRESHOLD_TICK = TextStyle(17, theme.BRIGHT, "Semibold")
_TICK_STEPS_HU = (50, 100, 200, 250, 500, 1000)
_RAMP_RGB = np.array([theme.BACKGROUND, (30, 58, 100), (62, 118, 186), (140, 192, 240), (236, 246, 255)])
_AREA_RGB = (58, 100, 154)
_BAND_OPACITY = 0.13  # behind the curve, so that a density band is visible even where it has no voxels


def draw_charts(canvas: Canvas, y: int, findings: Findings, histogram_width: int) -> int:
    """Draw whichever of the three have content, side by side. A histogram gets at least `histogram_width`."""
    has_table, histogram = bool(_table_measures(findings)), findings.histogram
    bottom, room = y, CONTENT
    if class_segments(findings) or _chart_measures(findings):
        width = chart_width(findings)
        spare = CONTENT.width - width - GAP - _TABLE_WIDTH - (GAP + histogram_width if histogram else 0)
        if spare < 0 or not (has_table or histogram):  # the chart gets a row to itself
            bottom = draw_chart(canvas, CONTENT, y, findings)
            y = bottom + 28
        else:
            # A histogram lines up with any quality checks, and otherwise gets most of the spare width.
            width += spare // 3 if histogram and not findings.quality else spare
            bottom = draw_chart(canvas, Column(room.left, width), y, findings)
            room = room.indent(width + GAP)
    return max(bottom, draw_table_and_histogram(canvas, room, y, findings))


def draw_table_and_histogram(canvas: Canvas, room: Column, y: int, findings: Findings) -> int:
    """Return 0 if the result has neither."""
    bottom = 0
    if _table_measures(findings):
        bottom = _draw_table(canvas, Column(room.left, _TABLE_WIDTH), y, findings)
        room = room.indent(_TABLE_WIDTH + GAP)
    return max(bottom, _draw_histogram(canvas, room, y, findings.histogram)) if findings.histogram else bottom


def chart_width(findings: Findings) -> int:
    """Return the least width that the "By region" chart needs."""
    names = map(_column_name, _chart_measures(findings))
    return _REGION_LABEL_WIDTH + _MIN_BAR_WIDTH + sum(map(_cell_width, names))


def format_number(measure: Measure, value: float | None) -> str:
    """Format a value without its unit."""
    return "–" if value is None else measure.format(value).removesuffix(measure.unit.symbol).strip()


def class_segments(findings: Findings) -> dict[str, Segment]:
    """Return the first map's classes, such as emphysema, by the key of the measure of their percentage."""
    return {segment.share.key: segment for segment in findings.label_maps[0].segments if segment.share}


def single_lungs(findings: Findings) -> list[Region]:
    """Return the regions of the right and the left lung, where present."""
    whole = findings.regions[0].segment
    return [region for region in findings.regions[1:] if region.segment.kind == whole.kind]


def _chart_regions(findings: Findings) -> list[Region]:
    """Return both lungs, then each lung with its parts from the last map that has any: lobes, else thirds."""
    shown = [findings.regions[0]]
    for lung in single_lungs(findings):
        parts_by_map = (
            [each for each in _regions_of(label_map, findings) if _is_part_of(each, lung)]
            for label_map in reversed(findings.label_maps)
        )
        shown += [lung, *next(filter(None, parts_by_map), [])]
    return shown


def _regions_of(label_map: LabelMap, findings: Findings) -> list[Region]:
    keys = {segment.key for segment in label_map.segments}
    return [region for region in findings.regions if region.segment.key in keys]


def _is_part_of(region: Region, lung: Region) -> bool:
    return region is not lung and region.segment.laterality == lung.segment.laterality


def _chart_measures(findings: Findings) -> list[Measure]:
    """Return the headline measures that the bars show, then those marked `by_region` or `by_lobe`."""
    classes, measures, volume = class_segments(findings), findings.regions[0].values, _bar_volume(findings)
    main = [
        measure for measure in measures if measure == volume or (measure.headline and measure.key in classes)
    ]
    more = [measure for measure in measures if measure.by_region]
    if any(label_map.outline is Outline.BOUNDARIES for label_map in findings.label_maps):
        more += [
            each for region in findings.regions for each in region.values if each.by_lobe or each.headline
        ]
    return list(dict.fromkeys(main + more))


def _table_measures(findings: Findings) -> list[Measure]:
    """Return the measures that neither the chart nor the legend shows."""
    classes, charted = class_segments(findings), _chart_measures(findings)
    return [each for each in findings.regions[0].values if each not in charted and each.key not in classes]


def _bar_volume(findings: Findings) -> Measure | None:
    """Return the volume that the bars show if the label map has no classes."""
    volumes = (measure for measure in findings.regions[0].values if measure.unit.code.value in _VOLUME_UNITS)
    return None if class_segments(findings) else next(volumes, None)


def draw_chart(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Every bar runs from 0 to 100 %, so that its length means the same for every patient."""
    measures, lungs = _chart_measures(findings), [findings.regions[0], *single_lungs(findings)]
    table = _Table(canvas, column, [_column_name(measure) for measure in measures])
    bars = table.labels.indent(_REGION_LABEL_WIDTH)
    scale = "0 to 100 % of the total volume" if _bar_volume(findings) else "0 to 100 %"
    canvas.text(bars.left, y + HEADING_CAPTION_OFFSET, scale, CAPTION)
    y = table.draw_head(y, "By region")
    for region in _chart_regions(findings):
        _draw_bar(canvas, bars, y + 12, _bar_parts(findings, region))
        style, indent = (theme.BOLD, 0) if region in lungs else (BODY, _SUBREGION_INDENT)
        table.draw_row(y + 3, [format_number(each, region.values.get(each)) for each in measures], style)
        label = Column(column.left, _REGION_LABEL_WIDTH).indent(indent)
        y = max(y + _ROW_HEIGHT, canvas.paragraph(label, y + 3, region.segment.label, style))
    return y


def _column_name(measure: Measure) -> str:
    """Leave out "%", because the chart's heading already says it."""
    unit = measure.unit
    return f"{measure.label}, {unit.symbol}" if unit.symbol and unit.code.value != "%" else measure.label


def _bar_parts(findings: Findings, region: Region) -> list[tuple[Segment, float]]:
    """Return a region's percentage of each class or, without classes, of the total volume in each lung."""
    if volume := _bar_volume(findings):
        whole, lungs = findings.regions[0], single_lungs(findings)
        parts = [(lung, lung) for lung in lungs] if region is whole else []
        parts += [(lung, region) for lung in lungs if lung.segment.laterality == region.segment.laterality]
        total = whole.values[volume] or 1
        return [(lung.segment, 100 * part.values.get(volume, 0) / total) for lung, part in parts]
    values = {measure.key: value for measure, value in region.values.items()}
    return [(segment, values.get(key, 0)) for key, segment in class_segments(findings).items()]


def _draw_bar(canvas: Canvas, column: Column, y: int, parts: list[tuple[Segment, float]]) -> None:
    canvas.fill(column.left, y, column.width, _BAR_HEIGHT, theme.SURFACE)
    x: float = column.left
    for segment, percent in parts:
        width = min(percent / 100 * column.width, column.right - x)
        canvas.fill(x, y, width, _BAR_HEIGHT, segment.colour_rgb)
        x += width


def _draw_table(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    regions = [findings.regions[0], *single_lungs(findings)]
    table = _Table(canvas, column, [region.segment.label.split()[0] for region in regions])
    y = table.draw_head(y, "By lung")
    for measure in _table_measures(findings):
        numbers = [format_number(measure, region.values.get(measure)) for region in regions]
        table.draw_row(y + 3, numbers, BODY)
        unit = measure.unit.symbol
        for line in BODY.wrap(measure.label, table.labels.width - CAPTION.width(unit) - 8):
            y = canvas.text(column.left, y + 3, line, BODY) - 3
        canvas.text(column.left + BODY.width(line) + 8, y + 6 - BODY.line_height, unit, CAPTION)
        y += _ROW_HEIGHT - BODY.line_height
    return y


class _Table:
    """Named columns of numbers at the right of `column`. `labels` is the room that is left for row labels."""

    def __init__(self, canvas: Canvas, column: Column, names: Sequence[str]) -> None:
        widths = [_cell_width(name) for name in names]
        self._canvas, self._column, self._names = canvas, column, names
        self._right_edges = [column.right - sum(widths[index + 1 :]) for index in range(len(widths))]
        self.labels = Column(column.left, column.width - sum(widths))

    def draw_head(self, y: int, title: str) -> int:
        for right, name in zip(self._right_edges, self._names, strict=True):
            for above, line in enumerate(reversed(CAPTION.wrap(name, _MAX_COLUMN_NAME_WIDTH))):
                top = y + HEADING_CAPTION_OFFSET - above * (CAPTION.size + 2)
                self._canvas.text(right, top, line, CAPTION, "right")
        return self._canvas.heading(self._column, y, title)

    def draw_row(self, y: int, numbers: Sequence[str], style: TextStyle) -> None:
        for right, number in zip(self._right_edges, numbers, strict=True):
            self._canvas.text(right, y, number, style, "right")


def _cell_width(name: str) -> int:
    lines = CAPTION.wrap(name, _MAX_COLUMN_NAME_WIDTH)
    return max([_MIN_CELL_WIDTH, *(round(CAPTION.width(line)) + 18 for line in lines)])


def _draw_histogram(canvas: Canvas, column: Column, y: int, histogram: Histogram) -> int:
    """Plot the square root of the counts, so that a little disease stays visible beside the peak."""
    top = canvas.heading(column, y, histogram.title, "Square-root scale") + 10
    x_axis, *y_axes = histogram.axes
    plot = column.indent(_Y_AXIS_WIDTH) if y_axes else column
    heights = np.sqrt(histogram.counts / max(histogram.counts.max(), 1))
    if y_axes:
        canvas.paste(plot.left, top, _joint_plot(heights, plot.width))
        _draw_y_axis(canvas, plot, top, y_axes[0])
    else:
        canvas.paste(plot.left, top, _area_plot(heights, x_axis, plot.width))
    return _draw_x_axis(canvas, plot, top, x_axis)


def _joint_plot(heights: NDArray[np.float64], width: int) -> Image.Image:
    image = Image.fromarray(heights.T[::-1].astype(np.float32))
    smooth = np.asarray(image.resize((width, _PLOT_HEIGHT), Image.Resampling.BILINEAR))
    channels = [np.interp(smooth, np.linspace(0, 1, len(ramp)), ramp) for ramp in _RAMP_RGB.T]
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


def _area_plot(heights: NDArray[np.float64], axis: HistogramAxis, width: int) -> Image.Image:
    hu = np.linspace(axis.edges_hu[0], axis.edges_hu[-1], width)
    curve = np.interp(hu, (axis.edges_hu[:-1] + axis.edges_hu[1:]) / 2, heights) * (_PLOT_HEIGHT - 8)
    coverage = np.clip(curve - np.arange(_PLOT_HEIGHT)[::-1, None], 0, 1)[..., None]
    colours, behind = np.full((width, 3), _AREA_RGB), np.full((width, 3), theme.BACKGROUND, float)
    for band in axis.bands:
        inside = (hu >= band.lowest_hu) & (hu <= band.highest_hu)
        colours[inside] = band.colour_rgb
        behind[inside] += _BAND_OPACITY * np.subtract(band.colour_rgb, theme.BACKGROUND)
    return Image.fromarray((coverage * colours + (1 - coverage) * behind).astype(np.uint8))


def _draw_x_axis(canvas: Canvas, plot: Column, top: int, axis: HistogramAxis) -> int:
    bottom = top + _PLOT_HEIGHT
    canvas.rule(plot, bottom, theme.MUTED)
    for offset, label, style in _ticks(axis, plot.width, min_gap=52):
        x = plot.left + offset
        canvas.fill(x, bottom, 1, 5, theme.MUTED)
        canvas.text(min(x, plot.right - style.width(label) / 2), bottom + 7, label, style, "centre")
    for dash in range(top, bottom, 8):
        canvas.fill(plot.left + _offset(axis, axis.threshold_hu, plot.width), dash, 1, 4, theme.SOFT)
    return canvas.text(plot.left + plot.width / 2, bottom + 31, f"{axis.label}, HU", CAPTION, "centre")


def _draw_y_axis(canvas: Canvas, plot: Column, top: int, axis: HistogramAxis) -> None:
    bottom = top + _PLOT_HEIGHT
    canvas.fill(plot.left, top, 1, _PLOT_HEIGHT, theme.MUTED)
    for offset, label, style in _ticks(axis, _PLOT_HEIGHT, min_gap=22):
        canvas.fill(plot.left - 5, bottom - offset, 5, 1, theme.MUTED)
        canvas.text(plot.left - 10, bottom - offset - 11, label, style, "right")
    for dash in range(plot.left, plot.right, 8):
        canvas.fill(dash, bottom - _offset(axis, axis.threshold_hu, _PLOT_HEIGHT), 4, 1, theme.SOFT)
    title = Canvas(_PLOT_HEIGHT)
    height = title.text(_PLOT_HEIGHT / 2, 0, f"{axis.label}, HU", CAPTION, "centre")
    canvas.paste(plot.left - _Y_AXIS_WIDTH - 4, top, title.to_image(height).rotate(90, expand=True))


def _ticks(axis: HistogramAxis, length: int, min_gap: int) -> list[tuple[int, str, TextStyle]]:
    """Return offset, label and style for the threshold, then for band limits and round values that fit."""
    low, high = float(axis.edges_hu[0]), float(axis.edges_hu[-1])
    step = next((hu for hu in _TICK_STEPS_HU if hu * length / (high - low) >= 1.5 * min_gap), 2000)
    limits_hu = [hu for band in axis.bands for hu in (band.lowest_hu, band.highest_hu) if low + 1 < hu < high]
    round_hu = np.arange(np.ceil(low / step) * step, high + 1, step).tolist()
    ticks: list[tuple[int, str, TextStyle]] = []
    for values_hu, style in (([axis.threshold_hu, *limits_hu], _THRESHOLD_TICK), (round_hu, _TICK)):
        for hu in values_hu:
            offset = _offset(axis, hu, length)
            if all(abs(offset - taken) >= min_gap for taken, _, _ in ticks):
                ticks.append((offset, f"{round(hu)}".replace("-", "−"), style))
    return ticks


def _offset(axis: HistogramAxis, hu: float, length: int) -> int:
    """Return how many pixels along an axis of this length a value lies."""
    return round(float((hu - axis.edges_hu[0]) / (axis.edges_hu[-1] - axis.edges_hu[0])) * length)
