"""Grad-CAM heat maps over a radiograph or a CT, and their legend.

The colour scale is absolute, from 0 to 1. A weak map is never stretched to fill it.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from analyzers.geometry import Box, Volume, voxel_nearest_centroid
from analyzers.results import Attention2d, LabelMap, VoxelMap
from sr_templates.pages import theme
from sr_templates.pages.canvas import PANEL_GAP, Canvas, Column
from sr_templates.pages.ct_images import STRONG_TINT, WindowHu, apply_window, labelled_box, overlay
from sr_templates.pages.outlines import dilate, draw_dots, edge
from sr_templates.report import ScoreReport, apply_palette

_Voxel = TypeVar("_Voxel", bound=np.generic)

# The width of each level's line in pixels, or 0 for dots. They differ in form, so they also differ in grey.
_CONTOURS = {0.25: 0, 0.5: 1, 0.75: 5}
_CONTOUR_SAMPLE_SIZE = (56, 20)
_RAMP_RGBA = np.array(  # from 0 to 1. Lightness rises throughout, so it can be read without colour vision
    [(40, 30, 150, 0), (84, 44, 190, 105), (204, 52, 132, 140), (252, 134, 36, 160), (255, 236, 110, 170)]
)
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_RAMP_RGBA)), ramp) for ramp in _RAMP_RGBA.T],
    axis=1,
).astype(np.uint8)
_LEGEND_GREY = 56  # drawn under the legend's translucent colours; about the grey of lung
_LEGEND_WIDTH, _LEGEND_HEIGHT = 400, 18
_EXPLANATION = (
    "The heat map shows which areas raised the score{}. It does not outline disease. "
    "Its scale is the same for every patient, so a low score gives a faint map."
)
_RELATIVE = " more than they do on a typical training radiograph"
_MAX_RADIOGRAPH_HEIGHT, _MAX_CT_HEIGHT = 760, 480
_RADIOGRAPH_BRIGHTNESS = 0.75  # under the heat map, so that its colours stay close to the legend's
_OUTLINE_RGB = (64, 224, 208)  # turquoise, which the heat map never is
_CT_MARGIN_MM = 12


def draw_grad_cam(canvas: Canvas, column: Column, y: int, report: ScoreReport) -> int:
    attention, findings = report.score.attention, report.result.findings
    if isinstance(attention, Attention2d):
        y = _draw_radiograph(canvas, column, y, attention)
    else:
        assert findings  # a 3D heat map is drawn over their reference scan
        label_map = apply_palette(findings.label_maps[0], report.policy.palette)
        crop = _CtCrop.of(findings.reference, label_map, attention)
        y = _draw_ct(canvas, column, y, crop, report.result.window_hu)
    is_relative = isinstance(attention, Attention2d) and attention.is_relative
    return _draw_legend(canvas, column, y + 14, _EXPLANATION.format(_RELATIVE if is_relative else ""))


def _draw_legend(canvas: Canvas, column: Column, y: int, explanation: str) -> int:
    bar = column.indent(round(theme.BOLD.width("Heat")) + 20)
    ramp = np.tile(np.linspace(0, 1, _LEGEND_WIDTH, dtype=np.float32), (_LEGEND_HEIGHT, 1))
    grey = Image.new("L", (_LEGEND_WIDTH, _LEGEND_HEIGHT), _LEGEND_GREY)
    canvas.text(column.left, y, "Heat", theme.BOLD)
    canvas.paste(bar.left, y + 6, _with_heat(grey, Image.fromarray(ramp)))
    for tick in (0, *_CONTOURS, 1):
        bottom = canvas.text(bar.left + tick * _LEGEND_WIDTH, y + 27, f"{tick:g}", theme.CAPTION, "centre")
    return max(bottom, canvas.paragraph(bar.indent(_LEGEND_WIDTH + 44), y + 1, explanation, theme.CAPTION))


def _draw_radiograph(canvas: Canvas, column: Column, y: int, attention: Attention2d) -> int:
    """No R or L is drawn, because only the radiograph's own marker is reliable."""
    left, right = column.split((1, 1), PANEL_GAP)
    rows, columns = attention.picture.shape
    scale = min(left.width / columns, _MAX_RADIOGRAPH_HEIGHT / (rows * attention.pixel_aspect))
    size = (round(columns * scale), round(rows * attention.pixel_aspect * scale))
    grey = _to_8_bits(
        Image.fromarray(attention.picture).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    )
    dimmed = grey.point(lambda level: round(level * _RADIOGRAPH_BRIGHTNESS))
    heat = Image.fromarray(attention.heat).resize(size, Image.Resampling.BICUBIC)
    canvas.panel(left, y, "Radiograph", grey)
    coloured = _with_heat(dimmed, heat)
    if not (outline := attention.outline):
        return canvas.panel(right, y, "Grad-CAM", coloured)
    inside = Image.fromarray(outline.inside).resize(size, Image.Resampling.BICUBIC)
    y = canvas.panel(right, y, "Grad-CAM", _with_outline(coloured, inside))
    return canvas.legend(right, y + 10, [(outline.label, _OUTLINE_RGB)], theme.CAPTION)


def _with_outline(image: Image.Image, inside: Image.Image) -> Image.Image:
    blurred = _to_8_bits(inside).point(lambda level: 255 * (level > 127)).filter(ImageFilter.BoxBlur(1))
    image.paste(_OUTLINE_RGB, mask=blurred.point(lambda level: min(4 * level, 4 * (255 - level), 255)))
    return image


class _CtView(NamedTuple):
    """Axes are numbered 0 for z, 1 for y and 2 for x."""

    name: str
    normal_axis: int
    vertical_axis: int
    horizontal_axis: int
    sides: str

    def plane(self, voxels: NDArray[_Voxel], index_zyx: NDArray[np.intp]) -> NDArray[_Voxel]:
        return np.ascontiguousarray(np.moveaxis(voxels, self.normal_axis, 0)[index_zyx[self.normal_axis]])

    def upright(self, image: Image.Image) -> Image.Image:
        return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if self.vertical_axis == 0 else image


_VIEWS = (
    _CtView("Axial", 0, 1, 2, "RL"),
    _CtView("Coronal", 1, 0, 2, "RL"),
    _CtView("Sagittal", 2, 0, 1, "AP"),
)


@dataclass(frozen=True)
class _CtCrop:
    """The part of a CT that contains the lungs and the heat map's peak."""

    volume: Volume
    label_map: LabelMap
    heat: VoxelMap
    heat_peak_zyx: NDArray[np.intp]  # on the heat map's grid
    peak_zyx: NDArray[np.intp]  # on the CT's grid
    box: Box

    @classmethod
    def of(cls, volume: Volume, label_map: LabelMap, heat: VoxelMap) -> "_CtCrop":
        # Many voxels may share the maximum, as in a map that is zero everywhere.
        grid, heat_peak = volume.grid, voxel_nearest_centroid(heat.values == heat.values.max())
        peak = grid.to_index_zyx(heat.grid.to_lps_mm(heat_peak)).round().astype(np.intp)
        peak = peak.clip(0, np.subtract(grid.shape_zyx, 1))
        spans = zip(labelled_box(label_map.labels), peak.tolist(), strict=True)
        box = Box.around_indices([(span.start, span.stop - 1, at) for span, at in spans])
        return cls(volume, label_map, heat, heat_peak, peak, grid.widen(box, _CT_MARGIN_MM))

    @property
    def size_zyx_mm(self) -> NDArray[np.float64]:
        return np.multiply([span.stop - span.start for span in self.box], self.volume.grid.spacing_zyx_mm)

    def images(self, view: _CtView, pixel_mm: float, window_hu: WindowHu) -> tuple[Image.Image, Image.Image]:
        """Return the peak's plane twice: as contours over the label map, and as heat colours over the CT."""
        width, height = self.size_zyx_mm[[view.horizontal_axis, view.vertical_axis]] / pixel_mm
        size, peak_in_box = (round(width), round(height)), self.peak_zyx - [span.start for span in self.box]
        hu = view.plane(self.volume.hu[self.box], peak_in_box)
        labels = view.plane(self.label_map.labels[self.box], peak_in_box)
        grey = apply_window(hu, window_hu).resize(size, Image.Resampling.BILINEAR)
        heat = self._heat(view, size)
        classes = overlay(grey, Image.fromarray(labels), self.label_map.segments, STRONG_TINT)
        dimmed = overlay(grey, Image.fromarray(labels), (), STRONG_TINT)
        # The networks see only lung, so heat outside it is an artefact of their low resolution.
        lungs = _smooth_mask(labels > 0, size)
        over_labels = Image.composite(_with_contours(classes, heat), classes, lungs)
        return view.upright(over_labels), view.upright(
            Image.composite(_with_heat(dimmed, heat), dimmed, lungs)
        )

    def _heat(self, view: _CtView, size: tuple[int, int]) -> Image.Image:
        """Resample the heat map to the outer edges of the box. It is zero outside its own grid."""
        corners = np.array([(span.start, span.stop) for span in self.box]).T - 0.5
        indices = self.heat.grid.to_index_zyx(self.volume.grid.to_lps_mm(corners)) + 0.5
        extent = indices[:, [view.horizontal_axis, view.vertical_axis]].ravel().tolist()
        plane = view.plane(self.heat.values.astype(np.float32, copy=False), self.heat_peak_zyx)
        return Image.fromarray(plane).transform(
            size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR
        )


def _draw_ct(canvas: Canvas, column: Column, y: int, crop: _CtCrop, window_hu: WindowHu) -> int:
    """Draw two rows of three views, all at one scale."""
    widths_mm = [crop.size_zyx_mm[view.horizontal_axis] for view in _VIEWS]
    height_mm = max(crop.size_zyx_mm[view.vertical_axis] for view in _VIEWS)
    room = column.width - PANEL_GAP * (len(_VIEWS) - 1)
    pixel_mm = max(sum(widths_mm) / room, height_mm / _MAX_CT_HEIGHT)
    panels = column.split(widths_mm, PANEL_GAP)
    over_labels, over_ct = zip(*(crop.images(view, pixel_mm, window_hu) for view in _VIEWS), strict=True)
    entries = [(segment.label, segment.colour_rgb) for segment in crop.label_map.segments]
    y = canvas.legend(column, _draw_ct_row(canvas, panels, y, over_labels) + 10, entries, theme.CAPTION)
    return _draw_ct_row(canvas, panels, _draw_contour_legend(canvas, column, y + 4) + 18, over_ct)


def _draw_contour_legend(canvas: Canvas, column: Column, y: int) -> int:
    title, (width, height) = "Heat map contours", _CONTOUR_SAMPLE_SIZE
    canvas.text(column.left, y, title, theme.CAPTION)
    for index, (contour, line_width) in enumerate(_CONTOURS.items()):
        left = column.left + round(theme.CAPTION.width(title)) + 20 + index * (width + 70)
        sample = Image.new("RGB", (width, height), theme.RULE)
        _draw_contour(sample, Image.linear_gradient("L").resize(sample.size), 0.5, line_width)
        canvas.paste(left, y + 3, sample)
        bottom = canvas.text(left + width + 8, y, f"{contour:g}", theme.CAPTION)
    return bottom


def _draw_ct_row(canvas: Canvas, panels: list[Column], y: int, images: tuple[Image.Image, ...]) -> int:
    height = max(image.height for image in images)
    for view, panel, image in zip(_VIEWS, panels, images, strict=True):
        spare = height - image.height
        padded = image.crop((0, -(spare // 2), image.width, height - spare // 2))
        bottom = canvas.panel(panel, y, f"{view.name}, at the heat map’s peak", padded, view.sides)
    return bottom


def _with_heat(grey: Image.Image, heat: Image.Image) -> Image.Image:
    """Colour an image by `heat`, a floating-point image of the same size with values from 0 to 1."""
    tint = _to_8_bits(heat)
    tint.putpalette(_PALETTE.tobytes(), "RGBA")
    image, tint = grey.convert("RGB"), tint.convert("RGBA")
    image.paste(tint, mask=tint)
    return image


def _with_contours(image: Image.Image, heat: Image.Image) -> Image.Image:
    """Draw `heat` as contour lines, so that a label map's colours stay visible."""
    lined = image.copy()
    for contour, width in _CONTOURS.items():
        _draw_contour(lined, _to_8_bits(heat), contour, width)
    return lined


def _draw_contour(image: Image.Image, heat: Image.Image, level: float, width: int) -> None:
    """A white line with a black rim shows on any colour."""
    inside = heat.point(lambda value: 255 * (value >= 255 * level))
    line = edge(inside, 1)
    if not width:
        draw_dots(image, np.asarray(line) > 0, theme.BRIGHT)
        return
    image.paste(theme.BLACK, mask=dilate(line, width // 2 + 1))
    image.paste(theme.BRIGHT, mask=dilate(line, width // 2))


def _to_8_bits(fractions: Image.Image) -> Image.Image:
    return fractions.point(lambda value: value * 255 + 0.5).convert("L")  # the conversion clips


def _smooth_mask(mask: NDArray[np.bool_], size: tuple[int, int]) -> Image.Image:
    """Resize a mask, and close the holes that small vessels leave in it."""
    resized = Image.fromarray(mask * np.uint8(255)).resize(size, Image.Resampling.BILINEAR)
    return resized.filter(ImageFilter.GaussianBlur(4)).point(lambda level: min(max(4 * (level - 80), 0), 255))
