"""CT slices in the result's window, with a label map overlaid: page one's panels and the overlay series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from analyzers.geometry import Box, Hounsfield, Labels, Volume
from analyzers.results import LUNG_WINDOW_HU, Findings, LabelMap, Outline, SecondScan, Segment
from sr_templates.pages import theme
from sr_templates.pages.canvas import PANEL_GAP, PANEL_TITLE_HEIGHT, Canvas, Column
from sr_templates.pages.outlines import draw_boundaries, draw_contours
from sr_templates.pages.theme import TextStyle
from sr_templates.report import FindingsReport

WindowHu = tuple[float, float]  # the values shown as black and as white

_ABNORMAL_CATEGORY = "49755003"  # SNOMED CT: morphologically abnormal structure
_BASE_GREY = 50  # at a strength of 1, a pixel of this grey gets exactly the legend's colour

_MID_CORONAL = 0.5  # a coronal level is given as the fraction of the lungs that lies in front of it
_SMALL_CORONALS = {"Anterior": 0.2, "Posterior": 0.8}
_PANEL_MARGIN_MM = 10
_MAX_PANEL_HEIGHT, _MAX_SAGITTAL_HEIGHT = 500, 420
_MAX_AXIAL_PAIRS = 3
_CONTOUR_SLICES = 4
_FISSURE_WINDOW_HU = (-1050.0, -450.0)  # a fissure is too faint in a lung window

_OVERLAY_STEP_MM, _OVERLAY_MARGIN_MM = 5, 20
_OVERLAY_WIDTH, _OVERLAY_TITLE_HEIGHT = 512, 30
_OVERLAY_TEXT = TextStyle(15, theme.SOFT)


class Tint(NamedTuple):
    """How a label map is overlaid. Each value is from 0 to 1."""

    brightness: float  # of the CT
    strength: float  # of a segment's colour
    abnormal_strength: float  # of an abnormal segment's colour


STRONG_TINT = Tint(0.6, 0.32, 0.66)  # for an overview; the CT is dimmed so that the colours stand out
_LIGHT_TINT = Tint(1.0, 0.18, 0.42)  # for slices on which the lung texture must stay readable


def apply_window(hu: Hounsfield, window_hu: WindowHu) -> Image.Image:
    return Image.fromarray(_grey_levels(*window_hu).take(hu.view(np.uint16)))


@lru_cache(maxsize=4)
def _grey_levels(low_hu: float, high_hu: float) -> Labels:
    """Return a lookup table for every 16-bit value."""
    if not low_hu < high_hu:
        raise ValueError(f"window_hu must be the lowest and then the highest HU, not ({low_hu}, {high_hu}).")
    return np.interp(np.arange(1 << 16).astype(np.int16), (low_hu, high_hu), (0, 255)).astype(np.uint8)


def _window_name(window_hu: WindowHu) -> str:
    if tuple(window_hu) == LUNG_WINDOW_HU:
        return "lung window"
    return "window {:g} to {:g} HU".format(*window_hu).replace("-", "−")


def overlay(grey: Image.Image, labels: Image.Image, segments: tuple[Segment, ...], tint: Tint) -> Image.Image:
    """Add the segments' colours to a grey image. Blending them would reduce the contrast of the CT."""
    added = np.zeros((256, 3))  # by label
    for segment in segments:
        strength = tint.abnormal_strength if segment.category.value == _ABNORMAL_CATEGORY else tint.strength
        added[list(segment.labels)] = strength * np.subtract(segment.colour_rgb, _BASE_GREY)
    # Labels are never interpolated, since that would invent classes.
    colours = labels.resize(grey.size, Image.Resampling.NEAREST)
    # Leave room for the colour, or it would not show where the window makes a segment white.
    brightest = colours.point((255 - added.max(axis=1).clip(0)).astype(int).tolist())
    dimmed = ImageChops.darker(grey.point(lambda level: round(level * tint.brightness)), brightest)
    # A palette has no negative values, so it is raised by an offset that `add` takes off again.
    colours.putpalette((added + _BASE_GREY).round().astype(np.uint8).tobytes())
    return ImageChops.add(dimmed.convert("RGB"), colours.convert("RGB"), offset=-_BASE_GREY)


def labelled_box(labels: Labels) -> Box:
    """Return the bounding box of a map's labels, or the whole scan if it has none."""
    projection = labels.max(0)  # on bytes, `max` is several times quicker than `any`
    profiles = labels.max((1, 2)), projection.max(1), projection.max(0)
    return Box.around_indices([np.flatnonzero(each).tolist() or [0, len(each) - 1] for each in profiles])


def legend_segments(findings: Findings) -> list[Segment]:
    """Return the first map's segments, except those that later ones cover and a lung that is absent."""
    segments = findings.label_maps[0].segments
    on_top = {label: segment for segment in segments for label in segment.labels}.values()
    measured = {region.segment.key for region in findings.regions}
    return [each for each in segments if each in on_top and (each.key in measured or not each.laterality)]


def outlined_maps(findings: Findings, outline: Outline) -> list[LabelMap]:
    return [each for each in findings.label_maps if each.outline is outline and each.labels.max()]


@dataclass(frozen=True)
class _FieldOfView:
    """A panel's size in pixels, and its scale. Scans drawn with the same one can be compared by eye."""

    width: int
    height: int
    pixel_mm: float

    @classmethod
    def fit(cls, sizes_mm: list[tuple[float, float]], width: int, max_height: int) -> "_FieldOfView":
        """Fit the largest of several lung widths and heights. The chest wall fills any spare width."""
        width_mm, height_mm = np.max(sizes_mm, axis=0) + 2 * _PANEL_MARGIN_MM
        pixel_mm = float(max(width_mm / width, height_mm / max_height))
        return cls(width, round(height_mm / pixel_mm), pixel_mm)


@dataclass(frozen=True)
class _Plane:
    """The part of one slice that a panel shows. It starts one margin above `top_centre_xy`."""

    index: tuple[int | slice, ...]
    field: _FieldOfView
    top_centre_xy: tuple[float, float]
    spacing_xy_mm: tuple[float, float]

    def grey(self, hu: Hounsfield, window_hu: WindowHu) -> Image.Image:
        return self._crop(apply_window(hu[self.index], window_hu), Image.Resampling.BILINEAR)

    def labels(self, labels: Labels) -> Image.Image:
        return self._crop(Image.fromarray(labels[self.index]), Image.Resampling.NEAREST)

    def _crop(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        """Outside the scan, the result is black."""
        field, (x, y), (x_mm, y_mm) = self.field, self.top_centre_xy, self.spacing_xy_mm
        half_width, top = field.width * field.pixel_mm / x_mm / 2, y - _PANEL_MARGIN_MM / y_mm
        extent = (x - half_width, top, x + half_width, top + field.height * field.pixel_mm / y_mm)
        return image.transform((field.width, field.height), Image.Transform.EXTENT, extent, resampling)


@dataclass(frozen=True)
class _Slicer:
    """Cuts images through the lungs of one scan."""

    volume: Volume
    labels: Labels  # above 0 in the lungs
    window_hu: WindowHu
    contours: Sequence[LabelMap] = ()  # drawn on every image but a coronal one without an overlay

    @cached_property
    def _lungs(self) -> Box:
        return labelled_box(self.labels)

    @cached_property
    def _voxels_in_front(self) -> NDArray[np.intp]:
        return np.cumsum(np.count_nonzero(self.labels[::4, :, ::4], axis=(0, 2)), dtype=np.intp)

    @property
    def _centre_x(self) -> float:
        return float(self._lungs.x.start + self._lungs.x.stop) / 2

    @property
    def _slices_above(self) -> int:
        return int(len(self.labels) - self._lungs.z.stop)

    def size_mm(self, vertical_axis: int, horizontal_axis: int = 2) -> tuple[float, float]:
        """Return the lungs' width and height in an image with these of the axes z, y and x (0 to 2)."""
        spacing_mm = self.volume.grid.spacing_zyx_mm
        extents = [(span.stop - span.start) * mm for span, mm in zip(self._lungs, spacing_mm, strict=True)]
        return extents[horizontal_axis], extents[vertical_axis]

    def coronal(self, level: float, field: _FieldOfView, segments: tuple[Segment, ...] = ()) -> Image.Image:
        """Return a view from the front, with the lung apices at the same height for every scan."""
        y = int(np.searchsorted(self._voxels_in_front, level * self._voxels_in_front[-1]))
        z_mm, _, x_mm = self.volume.grid.spacing_zyx_mm
        plane = _Plane(np.s_[::-1, y], field, (self._centre_x, self._slices_above), (x_mm, z_mm))
        grey = plane.grey(self.volume.hu, self.window_hu)
        if not segments:
            return grey
        return self._with_contours(overlay(grey, plane.labels(self.labels), segments, STRONG_TINT), plane)

    def axial(self, z: int, field: _FieldOfView) -> Image.Image:
        _, y_mm, x_mm = self.volume.grid.spacing_zyx_mm
        plane = _Plane(np.s_[z, :], field, (self._centre_x, self._lungs.y.start), (x_mm, y_mm))
        return self._with_contours(plane.grey(self.volume.hu, self.window_hu), plane)

    def sagittal(self, x: int, field: _FieldOfView) -> Image.Image:
        """Return a view from the patient's left, with the boundaries between the labels."""
        z_mm, y_mm, _ = self.volume.grid.spacing_zyx_mm
        centre_y = (self._lungs.y.start + self._lungs.y.stop) / 2
        plane = _Plane(np.s_[::-1, :, x], field, (centre_y, self._slices_above), (y_mm, z_mm))
        image = self._with_contours(plane.grey(self.volume.hu, self.window_hu), plane)
        draw_boundaries(image, plane.labels(self.labels), field.pixel_mm)
        return image

    def _with_contours(self, image: Image.Image, plane: _Plane) -> Image.Image:
        image = image.convert("RGB")
        for each in self.contours:
            draw_contours(image, plane.labels(each.labels), each.segments)
        return image


def draw_coronals(canvas: Canvas, column: Column, y: int, report: FindingsReport) -> int:
    """Draw each scan and the label map at the middle level, then the map's front and back at half size."""
    findings, window_hu = report.findings, report.result.window_hu
    label_map, second = findings.label_maps[0], findings.second_scan
    reference = _Slicer(
        findings.reference, label_map.labels, window_hu, outlined_maps(findings, Outline.CONTOUR)
    )
    scans = [(_reference_title(report), reference)]
    if second and not second.matched_z:
        scans.append((second.title, _Slicer(second.volume, second.lungs, window_hu)))
    *panels, map_panel, small_panel = column.split([2] * len(scans) + [2, 1], PANEL_GAP)
    sizes_mm = [scan.size_mm(0) for _, scan in scans]
    field = _FieldOfView.fit(sizes_mm, map_panel.width, _MAX_PANEL_HEIGHT)
    for panel, (title, scan) in zip(panels, scans, strict=True):
        canvas.panel(panel, y, f"{title}, {_window_name(window_hu)}", scan.coronal(_MID_CORONAL, field), "RL")
    image = reference.coronal(_MID_CORONAL, field, label_map.segments)
    bottom = canvas.panel(map_panel, y, f"{label_map.title}, mid-coronal", image, "RL")
    half_height = max((field.height - PANEL_TITLE_HEIGHT) // 2 - 4, 1)
    small = _FieldOfView.fit(sizes_mm, small_panel.width, half_height)
    tops = (y, bottom - small.height - PANEL_TITLE_HEIGHT)
    for top, (title, level) in zip(tops, _SMALL_CORONALS.items(), strict=True):
        canvas.panel(small_panel, top, title, reference.coronal(level, small, label_map.segments), "RL")
    return bottom


def draw_axial_pairs(
    canvas: Canvas, column: Column, y: int, report: FindingsReport, second: SecondScan
) -> int:
    """Draw a few of the second scan's spaced slices from the top down, each beside its matching slice."""
    findings, window_hu = report.findings, report.result.window_hu
    reference = _Slicer(findings.reference, findings.label_maps[0].labels, window_hu)
    spaced = _Slicer(second.volume, second.lungs, window_hu)
    from_top = np.argsort(second.matched_z)[::-1]
    shown = [int(part[len(part) // 2]) for part in np.array_split(from_top, _MAX_AXIAL_PAIRS) if len(part)]
    cells = [cell.split((1, 1), 4) for cell in column.split([1] * _MAX_AXIAL_PAIRS, PANEL_GAP)]
    field = _FieldOfView.fit([reference.size_mm(1), spaced.size_mm(1)], cells[0][0].width, _MAX_PANEL_HEIGHT)
    for (left, right), z in zip(cells, shown, strict=False):
        canvas.panel(left, y, _reference_title(report), reference.axial(second.matched_z[z], field), "RL")
        bottom = canvas.panel(right, y, second.title, spaced.axial(z, field), "RL")
    return bottom


def draw_contour_slices(
    canvas: Canvas, column: Column, y: int, report: FindingsReport, outlined: LabelMap
) -> int:
    """Draw axial slices from the top down, spread evenly through the volume of a label map."""
    findings = report.findings
    extent = findings.label_maps[0].labels | outlined.labels
    scan = _Slicer(findings.reference, extent, report.result.window_hu, [outlined])
    panels = column.split([1] * _CONTOUR_SLICES, PANEL_GAP)
    field = _FieldOfView.fit([scan.size_mm(1)], panels[0].width, _MAX_PANEL_HEIGHT)
    levels = _even_levels(np.count_nonzero(outlined.labels, axis=(1, 2)), len(panels))
    for panel, z in zip(panels, reversed(levels), strict=True):
        title = f"Axial, z = {findings.reference.grid.to_lps_mm((z, 0, 0))[2]:z.0f} mm".replace("-", "−")
        bottom = canvas.panel(panel, y, title, scan.axial(z, field), "RL")
    return bottom


def draw_sagittals(canvas: Canvas, column: Column, y: int, findings: Findings, lobes: LabelMap) -> int:
    """Draw the boundaries on a sagittal slice of each lung that has lobes, with any contours."""
    y = canvas.heading(column, y, lobes.title, f"Narrow {_window_name(_FISSURE_WINDOW_HU)}")
    sides = {each.laterality: None for each in lobes.segments if each.laterality}
    contours, panels = outlined_maps(findings, Outline.CONTOUR), column.split((1, 1), PANEL_GAP)
    scan = _Slicer(findings.reference, lobes.labels, _FISSURE_WINDOW_HU, contours)
    field = _FieldOfView.fit([scan.size_mm(0, 1)], panels[0].width, _MAX_SAGITTAL_HEIGHT)
    for panel, side in zip(panels, sides, strict=False):
        labels = [label for each in lobes.segments if each.laterality == side for label in each.labels]
        voxels_by_x = np.isin(lobes.labels[::4, ::4], labels).sum((0, 1))
        (x,) = _even_levels(voxels_by_x, 1)
        bottom = canvas.panel(panel, y, f"{side.meaning} lung, sagittal", scan.sagittal(x, field), "AP")
    return bottom


def _even_levels(voxels_by_slice: NDArray[np.intp], count: int) -> list[int]:
    """Return the slice at the middle of each of `count` slabs that hold equally many voxels."""
    running = np.cumsum(voxels_by_slice)
    return [int(np.searchsorted(running, (slab + 0.5) / count * running[-1])) for slab in range(count)]


def _reference_title(report: FindingsReport) -> str:
    reference = report.findings.reference.source
    roles = (role for role, source in report.result.inputs.items() if source == reference)
    return next(roles, "scan").capitalize()


class OverlaySlice(NamedTuple):
    image: Image.Image
    z: int
    position_lps_mm: tuple[float, ...]  # of the centre of the top left pixel
    pixel_mm: float


def axial_overlays(report: FindingsReport) -> Iterator[OverlaySlice]:
    """Yield the overlay series from the apex down, cropped to the chest and with square pixels."""
    volume, label_map = report.findings.reference, report.findings.label_maps[0]
    z_mm, y_mm, x_mm = volume.grid.spacing_zyx_mm
    contours = outlined_maps(report.findings, Outline.CONTOUR)
    lungs = labelled_box(reduce(np.bitwise_or, (each.labels for each in contours), label_map.labels))
    _, ys, xs = volume.grid.widen(lungs, _OVERLAY_MARGIN_MM)
    pixel_mm = float((xs.stop - xs.start) * x_mm / _OVERLAY_WIDTH)
    size = (_OVERLAY_WIDTH, round((ys.stop - ys.start) * y_mm / pixel_mm))
    top = ys.start - 0.5 + (0.5 - _OVERLAY_TITLE_HEIGHT) * pixel_mm / y_mm
    left = xs.start - 0.5 + 0.5 * pixel_mm / x_mm
    background = _overlay_background(report, size[1])
    for z in range(lungs.z.stop - 1, lungs.z.start - 1, -max(1, round(_OVERLAY_STEP_MM / z_mm))):
        grey = apply_window(volume.hu[z, ys, xs], report.result.window_hu).resize(
            size, Image.Resampling.BILINEAR
        )
        labels, image = Image.fromarray(label_map.labels[z, ys, xs]), background.copy()
        tinted = overlay(grey, labels, label_map.segments, _LIGHT_TINT)
        for each in contours:
            draw_contours(tinted, Image.fromarray(each.labels[z, ys, xs]), each.segments)
        image.paste(tinted, (0, _OVERLAY_TITLE_HEIGHT))
        yield OverlaySlice(image, z, tuple(volume.grid.to_lps_mm((z, top, left)).tolist()), pixel_mm)


def _overlay_background(report: FindingsReport, slice_height: int) -> Image.Image:
    """Draw what all slices share: the title and side markers above, and the legend and remarks below."""
    canvas, column = Canvas(_OVERLAY_WIDTH, theme.BLACK), Column(10, _OVERLAY_WIDTH - 20)
    marker = TextStyle(18, theme.BRIGHT, "Semibold")
    title = f"{report.title}, {_window_name(report.result.window_hu)}"
    canvas.text(column.left, 3, "R", marker)
    canvas.text(column.right, 3, "L", marker, "right")
    canvas.text(_OVERLAY_WIDTH / 2, 6, title, _OVERLAY_TEXT, "centre")
    entries = [(segment.label, segment.colour_rgb) for segment in legend_segments(report.findings)]
    for each in outlined_maps(report.findings, Outline.CONTOUR):
        entries.append((f"{each.title} (contour)", each.segments[0].colour_rgb))
    y = canvas.legend(column, _OVERLAY_TITLE_HEIGHT + slice_height + 6, entries, _OVERLAY_TEXT)
    for parameter in report.parameters:
        y = canvas.paragraph(column, y, parameter, _OVERLAY_TEXT.in_colour(theme.MUTED))
    if report.result.lifted_limits:
        caveat = "The scan is outside the acquisition limits. See the report's caveats."
        y = canvas.paragraph(column, y, caveat, _OVERLAY_TEXT.in_colour(theme.AMBER))
    y = canvas.paragraph(column, y, report.replacement, _OVERLAY_TEXT.in_colour(theme.BLUE))
    return canvas.to_image(y + 6)
