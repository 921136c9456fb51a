"""Page one's pictures: the scans without colours in a lung window, beside the first label map."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from analyzers.geometry import Box, Labels, Volume
from analyzers.results import Findings, SecondScan, Segment
from sr_templates.pages.canvas import Canvas, Column
from sr_templates.pages.overlay import STRONG_TINT, coloured, labelled_box, lung_window
from sr_templates.pages.panels import GUTTER, STRIP, draw_panel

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
    *panels, map_panel, small_panel = column.split([2] * len(plain) + [2, 1], GUTTER)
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
    cells = [cell.split((1, 1), 4) for cell in column.split([1] * _MOST_PAIRS, GUTTER)]
    field = _Field.around([reference.size_mm(1), spaced.size_mm(1)], cells[0][0].width, _TALLEST)
    for (left, right), z in zip(cells, shown, strict=False):
        draw_panel(canvas, left, y, reference_title, reference.axial(second.matched_z[z], field), "RL")
        bottom = draw_panel(canvas, right, y, second.title, spaced.axial(z, field), "RL")
    return bottom
