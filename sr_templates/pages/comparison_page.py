"""The page of a follow-up: charts over all visits, and each figure then and now."""

from collections.abc import Sequence
from datetime import date

import numpy as np
from PIL import Image, ImageDraw

from analyzers.results import ComparedMeasure, Comparison, Region, Trend
from sr_templates.pages import sections, theme
from sr_templates.pages.canvas import Canvas, Column
from sr_templates.pages.charts import format_number
from sr_templates.pages.sections import CONTENT, GAP, LINE_HEIGHT
from sr_templates.pages.theme import BODY, BOLD, CAPTION
from sr_templates.report import Report

_PLOT_HEIGHT, _PLOT_MARGIN, _OVERSAMPLING = 220, 56, 3
_BARS = "A grey bar spans the values that other corrections for the breath, noise and calibration would give."
_BAND_RGB = (34, 52, 80)


def comparison_page(report: Report, comparison: Comparison) -> Image.Image:
    canvas, (prior, now) = Canvas(sections.PAGE_WIDTH), comparison.visits[-2:]
    scans = {"Then": prior, "Now": now}
    facts = {when: ", ".join(filter(None, (v.date, v.acquisition, v.scanner))) for when, v in scans.items()}
    top = sections.draw_summary(canvas, report, facts) + 28
    dates = [date.fromisoformat(visit.date) for visit in comparison.visits]
    for column, trend in zip(
        CONTENT.split([1] * len(comparison.trends), GAP), comparison.trends, strict=True
    ):
        y = _draw_trend(canvas, column, top, trend, dates)
    y = canvas.text(CONTENT.left, y + 6, _BARS, CAPTION)
    lungs = [each for each in comparison.regions if each.segment.kind == comparison.regions[0].segment.kind]
    y = _draw_table(canvas, y + 28, "By lung", lungs, comparison.rows)
    if lobes := comparison.regions[len(lungs) :]:
        y = _draw_table(canvas, y + 28, "By lobe", lobes, comparison.rows)
    y = canvas.heading(CONTENT, y + 28, "Remarks") + 3
    y = sections.draw_remarks(canvas, CONTENT, y, sections.remark_lines(report, CONTENT))
    return sections.finish_report_page(canvas, y, report)


def _draw_trend(canvas: Canvas, column: Column, y: int, trend: Trend, dates: Sequence[date]) -> int:
    """The scale spans twice the limit or more, so that a change within the limit looks small."""
    measure, centre = trend.measure, trend.values[-2][0]
    caption = "Band: what two scans differ by anyway" if trend.limit else "Follows the depth of breath"
    top = canvas.heading(column, y, f"{measure.label}, {measure.unit.symbol}", caption)
    reach = max(2 * trend.limit or abs(centre) / 2, 1.6 * np.abs(np.subtract(trend.values, centre)).max())
    px_per_day = (column.width - 2 * _PLOT_MARGIN) / (dates[-1] - dates[0]).days
    xs = [_PLOT_MARGIN + (day - dates[0]).days * px_per_day for day in dates]
    ys = (_PLOT_HEIGHT / 2 * (1 - np.subtract(trend.values, centre) / reach)).tolist()
    plot = Image.new("RGB", (column.width * _OVERSAMPLING, _PLOT_HEIGHT * _OVERSAMPLING), theme.SURFACE)
    draw, band = ImageDraw.Draw(plot), plot.height / 2 * trend.limit / reach
    draw.rectangle((0, plot.height / 2 - band, plot.width, plot.height / 2 + band), _BAND_RGB)
    points = [[(x * _OVERSAMPLING, y * _OVERSAMPLING) for y in each] for x, each in zip(xs, ys, strict=True)]
    draw.line([each[0] for each in points], theme.BLUE, 2 * _OVERSAMPLING)
    for each in points:
        draw.line([min(each), max(each)], theme.MUTED, 4 * _OVERSAMPLING)
        draw.circle(each[0], 6 * _OVERSAMPLING, theme.BRIGHT)
    canvas.paste(column.left, top, plot.reduce(_OVERSAMPLING))
    labelled_x = np.inf
    for x, at_y, (value, *_), day in reversed(list(zip(xs, ys, trend.values, dates, strict=True))):
        if x < labelled_x - 100:  # labels must not overlap
            canvas.text(
                column.left + x, top + round(min(at_y)) - 38, format_number(measure, value), BOLD, "centre"
            )
            canvas.text(column.left + x, top + _PLOT_HEIGHT + 4, str(day), CAPTION, "centre")
            labelled_x = x
    return top + _PLOT_HEIGHT + CAPTION.line_height


def _draw_table(
    canvas: Canvas, top: int, title: str, regions: Sequence[Region], rows: Sequence[ComparedMeasure]
) -> int:
    labels, body = CONTENT.split((1, 5), 0)
    cells = [column.split((1, 1, 1), 0) for column in body.split([1] * len(regions), GAP // 2)]
    for region, columns in zip(regions, cells, strict=True):
        canvas.text(columns[-1].right, top, region.segment.label, BOLD, "right")
        for column, name in zip(columns, ("Then", "Now", "Change"), strict=True):
            canvas.text(column.right, top + LINE_HEIGHT + 4, name, CAPTION, "right")
    y = canvas.heading(CONTENT, top + LINE_HEIGHT, title)
    for row in (row for row in rows if any(row.now in region.values for region in regions)):
        style = BOLD if row.change.headline else BODY
        canvas.text(labels.left, y, ", ".join(filter(None, (row.now.label, row.now.unit.symbol))), style)
        for region, columns in zip(regions, cells, strict=True):
            for column, measure in zip(columns, row, strict=True):
                text = format_number(measure, region.values.get(measure))
                is_rise = measure == row.change and text[0].isdigit() and float(text) > 0
                canvas.text(column.right, y, "+" * is_rise + text, style, "right")
        y += LINE_HEIGHT
    return y
