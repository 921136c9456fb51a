"""Axial overlays through the lungs, seen from the feet."""

from collections.abc import Iterator
from dataclasses import dataclass

from PIL.Image import Image

from sr_templates.pages.canvas import AMBER, BLACK, BLUE, BRIGHT, MUTED, SOFT, Canvas, Column
from sr_templates.pages.overlay import LIGHT_TINT, labelled_box, legend_segments, overlay
from sr_templates.pages.typography import Style
from sr_templates.report import FindingsReport

_STEP_MM = 5
_MARGIN_MM = 20
_WIDTH = 512
_TOP = 30  # pixels of the strip that marks the sides
_TEXT = Column(10, _WIDTH - 20)
_SMALL = Style(15, SOFT)


@dataclass(frozen=True)
class AxialOverlay:
    image: Image
    z: int
    position_lps_mm: tuple[float, ...]  # the centre of the top left pixel
    pixel_mm: float


def axial_overlays(report: FindingsReport) -> Iterator[AxialOverlay]:
    """Yield slices from the apex down, cropped to the chest, with square pixels."""
    findings = report.findings
    grid, label_map = findings.reference.grid, findings.label_maps[0]
    z_mm, y_mm, x_mm = grid.spacing_zyx_mm
    lungs = labelled_box(label_map.labels)
    _, ys, xs = grid.widen(lungs, _MARGIN_MM)
    pixel_mm = float((xs.stop - xs.start) * x_mm / _WIDTH)
    size = (_WIDTH, round((ys.stop - ys.start) * y_mm / pixel_mm))
    corner_yx = (ys.start - 0.5 + (0.5 - _TOP) * pixel_mm / y_mm, xs.start - 0.5 + 0.5 * pixel_mm / x_mm)
    surround = _surround(report, size[1])
    for z in range(lungs.z.stop - 1, lungs.z.start - 1, -max(1, round(_STEP_MM / z_mm))):
        planes = findings.reference.hu[z, ys, xs], label_map.labels[z, ys, xs]
        image = surround.copy()
        image.paste(overlay(*planes, label_map.segments, size, LIGHT_TINT), (0, _TOP))
        yield AxialOverlay(image, z, tuple(grid.to_lps_mm((z, *corner_yx)).tolist()), pixel_mm)


def _surround(report: FindingsReport, slice_height: int) -> Image:
    """Draw once what all slices share: the sides above, and the legend and notices below."""
    canvas = Canvas(_WIDTH, BLACK)
    side = Style(18, BRIGHT, "Semibold")
    canvas.text(_TEXT.left, 3, "R", side)
    canvas.text(_TEXT.right, 3, "L", side, "right")
    canvas.text(_WIDTH / 2, 6, report.findings.title, _SMALL, "centre")
    classes = [(segment.label, segment.colour_rgb) for segment in legend_segments(report.findings)]
    y = canvas.key(_TEXT, _TOP + slice_height + 6, classes, _SMALL)
    for parameter in report.parameters:
        y = canvas.paragraph(_TEXT, y, parameter, Style(15, MUTED))
    if report.result.lifted_limits:
        y = canvas.paragraph(_TEXT, y, "See the report's caveats on the acquisition.", Style(15, AMBER))
    if report.replacement:
        y = canvas.paragraph(_TEXT, y, report.replacement, Style(15, BLUE))
    return canvas.picture(y + 6)
