"""CT slices in a lung window, with a label map's colours over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from analyzers.geometry import Box, Hounsfield, Labels, Volume
from analyzers.results import Findings, SecondScan, Segment
from sr_templates.pages.canvas import (
    AMBER,
    BLACK,
    BLUE,
    BRIGHT,
    MUTED,
    PANEL_GAP,
    SOFT,
    STRIP,
    Canvas,
    Column,
    TextStyle,
    draw_panel,
)
from sr_templates.report import FindingsReport

_WINDOW_HU = (-1350, 150)  # level −600, width 1500
_ABNORMAL = "49755003"  # the SCT category of the segments that should catch the eye
_LUNG_GREY = 50  # at a strength of 1, a pixel of this grey takes exactly the legend's colour

_GREY_OF_HU = np.interp(np.arange(1 << 16).astype(np.int16), _WINDOW_HU, (0, 255)).astype(np.uint8)


class Tint(NamedTuple):
    """How much of the scan's brightness is kept, and how much of each colour is added, from 0 to 1."""

    brightness: float
    strength: float
    abnormal_strength: float


STRONG_TINT = Tint(0.6, 0.32, 0.66)  # for a map that is read at a glance; the chest wall must not outshine it
LIGHT_TINT = Tint(1.0, 0.18, 0.42)  # for slices on which the lung itself is read


def labelled_box(labels: Labels) -> Box:
    """Return the box around a map's labels, or the whole scan if it has none."""
    return Box.around(labels) if labels.any() else Box(*(slice(0, count) for count in labels.shape))


def legend_segments(findings: Findings) -> list[Segment]:
    """Return the segments whose colours pages draw: later ones cover earlier, and a lung may be absent."""
    segments = findings.label_maps[0].segments
    on_top = {label: segment for segment in segments for label in segment.labels}.values()
    measured = {region.segment.key for region in findings.regions}
    return [one for one in segments if one in on_top and (one.key in measured or not one.laterality)]


def lung_window(hu: Hounsfield) -> Image.Image:
    return Image.fromarray(_GREY_OF_HU.take(hu.view(np.uint16)))


def overlay(
    hu: Hounsfield, labels: Labels, segments: tuple[Segment, ...], size: tuple[int, int], tint: Tint
) -> Image.Image:
    """Stretch a plane to a width and height. Labels are never interpolated, so no colour is invented."""
    grey = lung_window(hu).resize(size, Image.Resampling.BILINEAR)
    return coloured(grey, Image.fromarray(labels).resize(size, Image.Resampling.NEAREST), segments, tint)


def coloured(
    grey: Image.Image, labels: Image.Image, segments: tuple[Segment, ...], tint: Tint
) -> Image.Image:
    """Add the colours to the grey. Blending them would take away the contrast of the lung beneath."""
    dimmed, colours = (
        grey.point((np.arange(256) * tint.brightness).round().astype(int).tolist()),
        labels.copy(),
    )
    colours.putpalette(_palette(segments, tint))
    return ImageChops.add(dimmed.convert("RGB"), colours.convert("RGB"), offset=-_LUNG_GREY)


def _palette(segments: tuple[Segment, ...], tint: Tint) -> bytes:
    """Return what each label adds, plus `_LUNG_GREY`, since a palette holds no negative numbers."""
    added = np.zeros((256, 3))
    for segment in segments:
        strength = tint.abnormal_strength if segment.category.value == _ABNORMAL else tint.strength
        added[list(segment.labels)] = strength * np.subtract(segment.colour_rgb, _LUNG_GREY)
    return (added + _LUNG_GREY).round().astype(np.uint8).tobytes()


# MERGED: Page one's pictures: the scans without colours in a lung window, beside the first label map.


_MIDDLE = 0.5  # a coronal level is the share of the lung that lies in front of it
_OTHER_LEVELS = {"Anterior": 0.2, "Posterior": 0.8}
_MARGIN_MM = 10
_TALLEST = 500
_MOST_PAIRS = 3


@dataclass(frozen=True)
class _Field:
    """A picture's size in pixels, and its scale. Scans that share one can be compared by eye."""

    width: int
    height: int
    pixel_mm: float

    @classmethod
    def around(cls, sizes_mm: list[tuple[float, float]], width: int, tallest: int) -> "_Field":
        """Fit the largest of some lungs, given by width and height. Chest wall fills any spare width."""
        width_mm, height_mm = np.max(sizes_mm, axis=0) + 2 * _MARGIN_MM
        pixel_mm = float(max(width_mm / width, height_mm / tallest))
        return cls(width, round(height_mm / pixel_mm), pixel_mm)

    def cut(
        self,
        plane: Image.Image,
        top_centre_xy: tuple[float, float],
        spacing_xy_mm: tuple[float, float],
        resampling: Image.Resampling = Image.Resampling.BILINEAR,
    ) -> Image.Image:
        """Return the field below a point of a plane, with a margin. It is black beyond the scan."""
        (x, y), (x_mm, y_mm) = top_centre_xy, spacing_xy_mm
        half_width, top = self.width * self.pixel_mm / x_mm / 2, y - _MARGIN_MM / y_mm
        extent = (x - half_width, top, x + half_width, top + self.height * self.pixel_mm / y_mm)
        return plane.transform((self.width, self.height), Image.Transform.EXTENT, extent, resampling)


@dataclass(frozen=True)
class _Scan:
    volume: Volume
    labels: Labels  # above 0 in the lungs

    @cached_property
    def lungs(self) -> Box:
        return labelled_box(self.labels)

    @cached_property
    def _voxels_in_front(self) -> NDArray[np.intp]:
        return np.cumsum(np.count_nonzero(self.labels[::4, :, ::4], axis=(0, 2)), dtype=np.intp)

    def size_mm(self, down: int) -> tuple[float, float]:
        """Return the lungs' width, and their extent along the axis z (0) or y (1)."""
        spacing_mm = self.volume.grid.spacing_zyx_mm
        extents = [(span.stop - span.start) * mm for span, mm in zip(self.lungs, spacing_mm, strict=True)]
        return extents[2], extents[down]

    def coronal(self, level: float, field: _Field, segments: tuple[Segment, ...] = ()) -> Image.Image:
        """The patient faces the reader, and the apices are at the same height in every scan."""
        y = int(np.searchsorted(self._voxels_in_front, level * self._voxels_in_front[-1]))
        z_mm, _, x_mm = self.volume.grid.spacing_zyx_mm
        place = (self._centre_x, len(self.labels) - self.lungs.z.stop), (x_mm, z_mm)
        grey = field.cut(lung_window(self.volume.hu[::-1, y]), *place)
        if not segments:
            return grey
        labels = field.cut(Image.fromarray(self.labels[::-1, y]), *place, Image.Resampling.NEAREST)
        return coloured(grey, labels, segments, STRONG_TINT)

    def axial(self, z: int, field: _Field) -> Image.Image:
        _, y_mm, x_mm = self.volume.grid.spacing_zyx_mm
        return field.cut(lung_window(self.volume.hu[z]), (self._centre_x, self.lungs.y.start), (x_mm, y_mm))

    @property
    def _centre_x(self) -> float:
        return float(self.lungs.x.start + self.lungs.x.stop) / 2


def draw_coronals(canvas: Canvas, column: Column, y: int, findings: Findings, reference_title: str) -> int:
    """Draw the middle level of each scan and of the map, then the map's front and back at half the size."""
    label_map, second = findings.label_maps[0], findings.second_scan
    reference = _Scan(findings.reference, label_map.labels)
    plain = [(reference_title, reference)]
    if second and not second.matched_z:
        plain.append((second.title, _Scan(second.volume, second.lungs)))
    *panels, map_panel, small_panel = column.split([2] * len(plain) + [2, 1], PANEL_GAP)
    sizes_mm = [scan.size_mm(0) for _, scan in plain]
    field = _Field.around(sizes_mm, map_panel.width, _TALLEST)
    for panel, (title, scan) in zip(panels, plain, strict=True):
        draw_panel(canvas, panel, y, f"{title}, lung window", scan.coronal(_MIDDLE, field), "RL")
    picture = reference.coronal(_MIDDLE, field, label_map.segments)
    bottom = draw_panel(canvas, map_panel, y, f"{label_map.title}, mid-coronal", picture, "RL")
    small = _Field.around(sizes_mm, small_panel.width, max((field.height - STRIP) // 2 - 4, 1))
    for top, (name, level) in zip((y, bottom - small.height - STRIP), _OTHER_LEVELS.items(), strict=True):
        draw_panel(canvas, small_panel, top, name, reference.coronal(level, small, label_map.segments), "RL")
    return bottom


def draw_matched_axials(
    canvas: Canvas, column: Column, y: int, findings: Findings, second: SecondScan, reference_title: str
) -> int:
    """Draw a few of the second scan's slices from the top down, each beside the reference at its level."""
    reference = _Scan(findings.reference, findings.label_maps[0].labels)
    spaced = _Scan(second.volume, second.lungs)
    from_top = np.argsort(second.matched_z)[::-1]
    shown = [int(part[len(part) // 2]) for part in np.array_split(from_top, _MOST_PAIRS) if len(part)]
    cells = [cell.split((1, 1), 4) for cell in column.split([1] * _MOST_PAIRS, PANEL_GAP)]
    field = _Field.around([reference.size_mm(1), spaced.size_mm(1)], cells[0][0].width, _TALLEST)
    for (left, right), z in zip(cells, shown, strict=False):
        draw_panel(canvas, left, y, reference_title, reference.axial(second.matched_z[z], field), "RL")
        bottom = draw_panel(canvas, right, y, second.title, spaced.axial(z, field), "RL")
    return bottom


# MERGED: Axial overlays through the lungs, seen from the feet.


_STEP_MM = 5
_OVERLAY_MARGIN_MM = 20
_WIDTH = 512
_TOP = 30  # pixels of the strip that marks the sides
_TEXT = Column(10, _WIDTH - 20)
_SMALL = TextStyle(15, SOFT)


@dataclass(frozen=True)
class AxialOverlay:
    image: Image.Image
    z: int
    position_lps_mm: tuple[float, ...]  # the centre of the top left pixel
    pixel_mm: float


def axial_overlays(report: FindingsReport) -> Iterator[AxialOverlay]:
    """Yield slices from the apex down, cropped to the chest, with square pixels."""
    findings = report.findings
    grid, label_map = findings.reference.grid, findings.label_maps[0]
    z_mm, y_mm, x_mm = grid.spacing_zyx_mm
    lungs = labelled_box(label_map.labels)
    _, ys, xs = grid.widen(lungs, _OVERLAY_MARGIN_MM)
    pixel_mm = float((xs.stop - xs.start) * x_mm / _WIDTH)
    size = (_WIDTH, round((ys.stop - ys.start) * y_mm / pixel_mm))
    corner_yx = (ys.start - 0.5 + (0.5 - _TOP) * pixel_mm / y_mm, xs.start - 0.5 + 0.5 * pixel_mm / x_mm)
    surround = _surround(report, size[1])
    for z in range(lungs.z.stop - 1, lungs.z.start - 1, -max(1, round(_STEP_MM / z_mm))):
        planes = findings.reference.hu[z, ys, xs], label_map.labels[z, ys, xs]
        image = surround.copy()
        image.paste(overlay(*planes, label_map.segments, size, LIGHT_TINT), (0, _TOP))
        yield AxialOverlay(image, z, tuple(grid.to_lps_mm((z, *corner_yx)).tolist()), pixel_mm)


def _surround(report: FindingsReport, slice_height: int) -> Image.Image:
    """Draw once what all slices share: the sides above, and the legend and notices below."""
    canvas = Canvas(_WIDTH, BLACK)
    side = TextStyle(18, BRIGHT, "Semibold")
    canvas.text(_TEXT.left, 3, "R", side)
    canvas.text(_TEXT.right, 3, "L", side, "right")
    canvas.text(_WIDTH / 2, 6, report.findings.title, _SMALL, "centre")
    classes = [(segment.label, segment.colour_rgb) for segment in legend_segments(report.findings)]
    y = canvas.key(_TEXT, _TOP + slice_height + 6, classes, _SMALL)
    for parameter in report.parameters:
        y = canvas.paragraph(_TEXT, y, parameter, TextStyle(15, MUTED))
    if report.result.lifted_limits:
        y = canvas.paragraph(_TEXT, y, "See the report's caveats on the acquisition.", TextStyle(15, AMBER))
    if report.replacement:
        y = canvas.paragraph(_TEXT, y, report.replacement, TextStyle(15, BLUE))
    return canvas.picture(y + 6)
