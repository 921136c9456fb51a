"""The part of page one that is read first: key numbers, coronal overlays and their legend."""

import numpy as np

from analyzers.results import Findings, Measure, Segment
from sr_templates.pages.canvas import BLACK, BRIGHT, CAPTION, MUTED, SOFT, STRONG, Canvas, Column
from sr_templates.pages.overlay import Extent, overlay
from sr_templates.pages.regions import printed
from sr_templates.pages.typography import Style

_LABEL = Style(26, SOFT)
_NUMBER = Style(104, BRIGHT, "Light")
_UNIT = Style(38, MUTED, "Light")
_CORONALS = {"Anterior": 0.2, "Middle": 0.5, "Posterior": 0.8}  # the share of the lung in front of each
_MARGIN_MM = 14
_STRIP = 40  # pixels above a slice, for the sides
_TALLEST = 400


def draw_key_numbers(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    whole = findings.regions[0]
    colours = {one.share.key: one.colour_rgb for one in findings.label_maps[0].segments if one.share}
    y = canvas.text(column.left, y, whole.segment.label, CAPTION) + 10
    for measure, value in whole.values.items():
        if measure.headline:
            colour = colours.get(measure.key)
            x = canvas.swatch(column.left, y, colour, _LABEL) if colour else column.left
            canvas.text(x, y, measure.label, _LABEL)
            y = _key_number(canvas, column.left, y + 16, measure, value) + 2
    return y


def _key_number(canvas: Canvas, x: int, y: int, measure: Measure, value: float) -> int:
    digits = printed(measure, value)
    canvas.text(x + _NUMBER.width(digits) + 8, y + _NUMBER.size - _UNIT.size, measure.unit.symbol, _UNIT)
    return canvas.text(x - 3, y, digits, _NUMBER)


def draw_coronals(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    """Draw the patient facing the reader, at one scale across and down."""
    label_map, (z_mm, _, x_mm) = findings.label_maps[0], findings.reference.grid.spacing_zyx_mm
    zs, _, xs = Extent.of(label_map.labels).block(findings, _MARGIN_MM)
    panels = column.split([1] * len(_CORONALS), gutter=12)
    width_mm, height_mm = (xs.stop - xs.start) * x_mm, (zs.stop - zs.start) * z_mm
    pixel_mm = max(width_mm / panels[0].width, height_mm / _TALLEST)
    width, height = round(width_mm / pixel_mm), round(height_mm / pixel_mm)
    in_front = np.count_nonzero(label_map.labels[::4, :, ::4], axis=(0, 2)).cumsum()
    for panel, (name, share) in zip(panels, _CORONALS.items(), strict=True):
        row = int(np.searchsorted(in_front, share * in_front[-1]))
        planes = findings.reference.hu[zs, row, xs][::-1], label_map.labels[zs, row, xs][::-1]
        _panel(canvas, panel, y, name)
        corner = (panel.left + (panel.width - width) // 2, y + _STRIP + (_TALLEST - height) // 2)
        canvas.paste(*corner, overlay(*planes, label_map.segments, (width, height)))
    return y + _STRIP + _TALLEST


def _panel(canvas: Canvas, panel: Column, y: int, name: str) -> None:
    canvas.fill(panel.left, y, panel.width, _STRIP + _TALLEST, BLACK)
    canvas.text(panel.left + 14, y + 6, "R", STRONG)
    canvas.text(panel.right - 14, y + 6, "L", STRONG, "right")
    canvas.text(panel.left + panel.width / 2, y + 9, name, CAPTION, "centre")


def draw_legend(canvas: Canvas, column: Column, y: int, findings: Findings) -> int:
    segments = findings.label_maps[0].segments
    values = {measure.key: measure.format(value) for measure, value in findings.regions[0].values.items()}
    cells = zip(column.split([1] * max(len(segments), 3), gutter=24), segments, strict=False)
    return max(
        _legend_entry(canvas, cell, y, one, values.get(one.share.key, "") if one.share else "")
        for cell, one in cells
    )


def _legend_entry(canvas: Canvas, cell: Column, y: int, segment: Segment, share: str) -> int:
    x = canvas.swatch(cell.left, y, segment.colour_rgb, STRONG)
    text = Column(x, cell.right - x)
    y = canvas.paragraph(text, y, f"{segment.label}\u00a0 {share}", STRONG)
    return canvas.paragraph(text, y, segment.definition, CAPTION)
