"""3D Grad-CAM in three views through its peak: over the first label map, and over the CT."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from analyzers.geometry import Box, Grid, Labels, voxel_nearest_centroid
from analyzers.results import Findings, LabelMap, VoxelMap
from sr_templates.pages.canvas import BRIGHT, CAPTION, Canvas, Column
from sr_templates.pages.heat import CONTOURS, contoured, heated
from sr_templates.pages.overlay import STRONG_TINT, labelled_box, overlay
from sr_templates.pages.panels import GUTTER, draw_panel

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
    room = column.width - GUTTER * (len(_VIEWS) - 1)
    pixel_mm = max(sum(widths_mm) / room, *(scene.size_zyx_mm[view.down] / _TALLEST for view in _VIEWS))
    panels = column.split(widths_mm, GUTTER)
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
