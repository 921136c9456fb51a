"""Grad-CAM heat in colour, and its legend. The scale is absolute: no map is stretched to fill it."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from analyzers.geometry import Box, Grid, Labels, voxel_nearest_centroid
from analyzers.results import Attention2d, Findings, LabelMap, VoxelMap
from sr_templates.pages.canvas import BRIGHT, CAPTION, PANEL_GAP, STRONG, Canvas, Column, draw_panel
from sr_templates.pages.ct_images import STRONG_TINT, labelled_box, overlay

CONTOURS = (0.25, 0.5, 0.75)
_RAMP_RGBA = np.array(  # from 0 to 1. It only ever gets lighter, so it reads without colour vision too
    [(40, 30, 150, 0), (84, 44, 190, 105), (204, 52, 132, 140), (252, 134, 36, 160), (255, 236, 110, 170)]
)
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_RAMP_RGBA)), one) for one in _RAMP_RGBA.T],
    axis=1,
).astype(np.uint8)
_UNDER_THE_LEGEND = 56  # about the grey of lung
_BAR_WIDTH, _BAR_HEIGHT = 400, 18
_MEANING = (
    "Heat shows what raised the score, and does not outline disease. "
    "Its scale is the same for every patient, so a low score gives a cool map."
)


def heated(grey: Image.Image, heat: Image.Image) -> Image.Image:
    """Lay heat, a floating-point image from 0 to 1, over a picture of its size."""
    tint = as_levels(heat)
    tint.putpalette(_PALETTE.tobytes(), "RGBA")
    picture, tint = grey.convert("RGB"), tint.convert("RGBA")
    picture.paste(tint, mask=tint)
    return picture


def contoured(picture: Image.Image, heat: Image.Image) -> Image.Image:
    """Draw heat as lines, which leave the colours of a label map to be read."""
    bands = as_levels(heat).point(lambda level: 60 * sum(level >= 255 * contour for contour in CONTOURS))
    edges = ImageChops.difference(bands, bands.filter(ImageFilter.BoxBlur(1)))
    lined = picture.copy()
    lined.paste(BRIGHT, mask=edges.point(lambda step: min(12 * step, 255)))
    return lined


def draw_heat_legend(canvas: Canvas, column: Column, y: int) -> int:
    left = column.left + round(STRONG.width("Heat")) + 20
    ramp = np.tile(np.linspace(0, 1, _BAR_WIDTH, dtype=np.float32), (_BAR_HEIGHT, 1))
    grey = Image.new("L", (_BAR_WIDTH, _BAR_HEIGHT), _UNDER_THE_LEGEND)
    canvas.text(column.left, y, "Heat", STRONG)
    canvas.paste(left, y + 6, heated(grey, Image.fromarray(ramp)))
    for tick in (0, *CONTOURS, 1):
        below = canvas.text(left + tick * _BAR_WIDTH, y + 27, f"{tick:g}", CAPTION, "centre")
    left += _BAR_WIDTH + 44
    return max(below, canvas.paragraph(Column(left, column.right - left), y + 1, _MEANING, CAPTION))


def as_levels(shares: Image.Image) -> Image.Image:
    """Turn a floating-point image from 0 to 1 into 8 bits."""
    return shares.point(lambda value: value * 255 + 0.5).convert("L")  # the conversion clips


# MERGED: A radiograph beside its Grad-CAM.


_MAX_RADIOGRAPH_HEIGHT = 760
_UNDER_THE_HEAT = 0.75  # of the brightness, so that colours stay near the legend's


def draw_radiograph_views(canvas: Canvas, column: Column, y: int, attention: Attention2d) -> int:
    """Sides are left to the radiograph's own marker: nothing else proves them."""
    panels = column.split((1, 1), PANEL_GAP)
    rows, columns = attention.picture.shape
    scale = min(panels[0].width / columns, _MAX_RADIOGRAPH_HEIGHT / (rows * attention.pixel_aspect))
    size = (round(columns * scale), round(rows * attention.pixel_aspect * scale))
    picture = Image.fromarray(attention.picture).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    grey = as_levels(picture)
    dimmed = grey.point(lambda level: round(level * _UNDER_THE_HEAT))
    heat = Image.fromarray(attention.heat).resize(size, Image.Resampling.BICUBIC)
    draw_panel(canvas, panels[0], y, "Radiograph", grey)
    return draw_panel(canvas, panels[1], y, "Grad-CAM", heated(dimmed, heat))


# MERGED: 3D Grad-CAM in three views through its peak: over the first label map, and over the CT.


Value = TypeVar("Value", bound=np.generic)

_MARGIN_MM = 12
_TALLEST = 480


class View(NamedTuple):
    name: str
    normal: int  # the axis, of z, y and x, that it looks along
    down: int
    across: int
    sides: str

    def plane(self, voxels: NDArray[Value], index_zyx: NDArray[np.intp]) -> NDArray[Value]:
        return np.ascontiguousarray(np.moveaxis(voxels, self.normal, 0)[index_zyx[self.normal]])

    def upright(self, picture: Image.Image) -> Image.Image:
        return picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if self.down == 0 else picture


_VIEWS = (View("Axial", 0, 1, 2, "RL"), View("Coronal", 1, 0, 2, "RL"), View("Sagittal", 2, 0, 1, "AP"))


@dataclass(frozen=True)
class _Scene:
    """The box of the scan that holds the lungs and the peak, with the heat that lies over it."""

    findings: Findings
    label_map: LabelMap
    heat: VoxelMap
    heat_peak_zyx: NDArray[np.intp]
    peak_zyx: NDArray[np.intp]  # in the scan
    box: Box

    @classmethod
    def of(cls, findings: Findings, label_map: LabelMap, heat: VoxelMap) -> "_Scene":
        # Many voxels may be equally hot, as in a map that is cold all over.
        grid, heat_peak = findings.reference.grid, voxel_nearest_centroid(heat.values == heat.values.max())
        peak = grid.to_index_zyx(heat.grid.to_lps_mm(heat_peak)).round().astype(np.intp)
        peak = peak.clip(0, np.subtract(grid.shape_zyx, 1))
        spans = zip(labelled_box(label_map.labels), peak.tolist(), strict=True)
        box = Box.around_indices([(span.start, span.stop - 1, at) for span, at in spans])
        return cls(findings, label_map, heat, heat_peak, peak, grid.widen(box, _MARGIN_MM))

    @property
    def grid(self) -> Grid:
        return self.findings.reference.grid

    @property
    def size_zyx_mm(self) -> NDArray[np.float64]:
        return np.multiply([span.stop - span.start for span in self.box], self.grid.spacing_zyx_mm)

    def pictures(self, view: View, pixel_mm: float) -> tuple[Image.Image, Image.Image]:
        width, height = (round(self.size_zyx_mm[axis] / pixel_mm) for axis in (view.across, view.down))
        size, in_box = (width, height), self.peak_zyx - [span.start for span in self.box]
        hu = view.plane(self.findings.reference.hu[self.box], in_box)
        labels = view.plane(self.label_map.labels[self.box], in_box)
        heat = self._heat(view, size)
        classes = overlay(hu, labels, self.label_map.segments, size, STRONG_TINT)
        grey = overlay(hu, labels, (), size, STRONG_TINT)
        # The networks see only lung, so heat beyond it is an artefact of their coarse cells.
        lungs = _outline(labels, size)
        over_labels = Image.composite(contoured(classes, heat), classes, lungs)
        return view.upright(over_labels), view.upright(Image.composite(heated(grey, heat), grey, lungs))

    def _heat(self, view: View, size: tuple[int, int]) -> Image.Image:
        """Resample to the picture, by the outer edges of the box. There is no heat beyond its own grid."""
        corners = np.array([(span.start, span.stop) for span in self.box]).T - 0.5
        start, stop = self.heat.grid.to_index_zyx(self.grid.to_lps_mm(corners)) + 0.5
        extent = (start[view.across], start[view.down], stop[view.across], stop[view.down])
        plane = Image.fromarray(
            view.plane(self.heat.values.astype(np.float32, copy=False), self.heat_peak_zyx)
        )
        return plane.transform(size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)


def draw_ct_views(
    canvas: Canvas, column: Column, y: int, findings: Findings, label_map: LabelMap, heat: VoxelMap
) -> int:
    """All six pictures have one scale, across and down."""
    scene = _Scene.of(findings, label_map, heat)
    widths_mm = [scene.size_zyx_mm[view.across] for view in _VIEWS]
    room = column.width - PANEL_GAP * (len(_VIEWS) - 1)
    pixel_mm = max(sum(widths_mm) / room, *(scene.size_zyx_mm[view.down] / _TALLEST for view in _VIEWS))
    panels = column.split(widths_mm, PANEL_GAP)
    over_labels, over_ct = zip(*(scene.pictures(view, pixel_mm) for view in _VIEWS), strict=True)
    y = _draw_key(canvas, column, _draw_row(canvas, panels, y, over_labels) + 10, label_map)
    return _draw_row(canvas, panels, y + 18, over_ct)


def _draw_row(canvas: Canvas, panels: list[Column], y: int, pictures: tuple[Image.Image, ...]) -> int:
    height = max(picture.height for picture in pictures)
    for view, panel, picture in zip(_VIEWS, panels, pictures, strict=True):
        spare = height - picture.height
        padded = picture.crop((0, -(spare // 2), picture.width, height - spare // 2))
        bottom = draw_panel(canvas, panel, y, f"{view.name}, through the peak", padded, view.sides)
    return bottom


def _draw_key(canvas: Canvas, column: Column, y: int, label_map: LabelMap) -> int:
    lines = f"Lines: heat of {', '.join(map(str, CONTOURS))}"
    return canvas.key(
        column, y, [*((s.label, s.colour_rgb) for s in label_map.segments), (lines, BRIGHT)], CAPTION
    )


def _outline(labels: Labels, size: tuple[int, int]) -> Image.Image:
    """Return a mask of all that is labelled, without the holes that small vessels leave."""
    mask = Image.fromarray((labels > 0) * np.uint8(255)).resize(size, Image.Resampling.BILINEAR)
    return mask.filter(ImageFilter.GaussianBlur(4)).point(lambda level: min(max(4 * (level - 80), 0), 255))
