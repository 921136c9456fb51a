"""A density histogram of one or two axes, with its thresholds and the map's colours."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from analyzers.results import Histogram, HistogramAxis
from sr_templates.pages.canvas import BACKGROUND, BRIGHT, CAPTION, MUTED, SOFT, Canvas, Column
from sr_templates.pages.regions import TO_BASELINE
from sr_templates.pages.typography import Style

_HEIGHT = 250
_GUTTER = 92  # left of a joint histogram, for its second axis
_TICK = Style(17, MUTED)
_THRESHOLD = Style(17, BRIGHT, "Semibold")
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


def _ticks(axis: HistogramAxis, length: int, clearance: int) -> list[tuple[int, str, Style]]:
    """Return the threshold, then the bands' limits and round values where they have room, by pixel."""
    low, high = float(axis.edges_hu[0]), float(axis.edges_hu[-1])
    step = next((one for one in _TICK_STEPS_HU if one * length / (high - low) >= 1.5 * clearance), 2000)
    limits_hu = [hu for band in axis.bands for hu in (band.lowest_hu, band.highest_hu) if low + 1 < hu < high]
    round_hu = np.arange(np.ceil(low / step) * step, high + 1, step).tolist()
    ticks: list[tuple[int, str, Style]] = []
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
