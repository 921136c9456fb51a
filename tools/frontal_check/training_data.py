"""Random changes of framing and tone. Pictures are (n, 1, side, side); places run from −1 to 1."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from analyzers.geometry import Floats
from analyzers.radiograph.frontal_check import SIDE, ImageContent, local_mean, thumbnail
from tools.frontal_check import drawings
from tools.frontal_check.synthetic_images import projections, read_scan, slices

Range = tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """Where the new picture's centre lies in the old, and how far it reaches to each side."""

    x: Range = (-0.1, 0.1)
    y: Range = (-0.18, 0.12)
    half_width: Range = (0.72, 1.15)
    half_height: Range = (0.68, 1.15)
    tilt_rad: float = 0.17
    warp: float = 0.03


def reframed(pictures: Tensor, framing: Framing) -> Tensor:
    count, tilts = len(pictures), (-framing.tilt_rad, framing.tilt_rad)
    ranges = (framing.x, framing.y, framing.half_width, framing.half_height, tilts)
    x, y, width, height, tilt = (_uniform(count, each).flatten() for each in ranges)
    rows = [width * tilt.cos(), -height * tilt.sin(), x, width * tilt.sin(), height * tilt.cos(), y]
    grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [count, 1, SIDE, SIDE], align_corners=False)
    grid += framing.warp * _waves(count, 2, 5).permute(0, 2, 3, 1)
    extended = grid_sample(pictures, grid, padding_mode="border", align_corners=False)
    return extended.masked_fill((grid.abs().amax(3) > 1)[:, None] & chosen(count, 0.5), 0)


def veiled(pictures: Tensor, veils: Tensor) -> Tensor:
    """Lay other shadows over each picture, as arms, breasts and disease do."""
    count = len(pictures)
    return pictures.lerp(veils, _uniform(count, (0, 0.5))) + _uniform(count, (0, 0.12)) * _waves(count, 1, 6)


def retoned(pictures: Tensor) -> Tensor:
    count = len(pictures)
    pictures = pictures.clamp(1e-4, 1) ** _uniform(count, (-0.7, 0.9)).exp()
    pictures = pictures.lerp(local_mean(pictures, 8), _uniform(count, (0, 0.75)) * chosen(count, 0.5))
    pictures = pictures.lerp(local_mean(pictures, 1), _uniform(count, (-1.2, 1)))
    pictures = pictures / (pictures.amax((2, 3), keepdim=True) + 1e-3)
    pictures += _uniform(count, (0, 0.07)) * _waves(count, 1, 4)
    pictures += _uniform(count, (0, 0.015)) * torch.randn_like(pictures)
    return pictures.clamp(_uniform(count, (-0.2, 0.15)), _uniform(count, (0.8, 1.3)))


def marked(pictures: Tensor) -> Tensor:
    """Add the patches and borders that labels, implants and collimators make."""
    count, places = len(pictures), torch.linspace(-1, 1, SIDE)
    for reach, share, is_border in (((0.02, 0.2), 0.5, False), ((0.8, 1.1), 0.25, True)):
        off_centre = (-0.1, 0.1) if is_border else (-1, 1)
        across, down = (
            (axis - _uniform(count, off_centre)).abs() < _uniform(count, reach)
            for axis in (places, places[:, None])
        )
        covered = ((across & down) ^ is_border) & chosen(count, share)
        pictures = torch.where(covered, _uniform(count, (-1, 2)).clamp(0, 1), pictures)
    return pictures


def misposed(pictures: Tensor) -> Tensor:
    """Turn each picture, or make it a negative, or both."""
    poses = torch.randint(1, 8, (len(pictures),)).tolist()
    return torch.stack(
        [
            (1 - each if pose > 3 else each).rot90(pose, (1, 2))
            for each, pose in zip(pictures, poses, strict=True)
        ]
    )


def chosen(count: int, share: float) -> Tensor:
    return _uniform(count, (0, 1)) < share


def _uniform(count: int, limits: Range) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(*limits)


def _waves(count: int, channels: int, knots: int) -> Tensor:
    field: Tensor = interpolate(torch.randn(count, channels, knots, knots), SIDE, mode="bilinear")
    return field


# MERGED: The kinds of picture that the check learns from, and how many of each a batch holds.


# Only scans under CC BY, since the weights are distributed.
CHEST_SCANS, ABDOMEN_SCAN = ("lidc-0002", "lidc-1011-contrast", "kernels"), "abdomen"
_STORED_SIDE = 96

_WHOLE = Framing()
_WHOLE_SCAN = Framing(y=(-0.05, 0.15), half_width=(0.8, 1.15), half_height=(0.9, 1.25), warp=0.05)
_SIDE_VIEW = Framing(half_width=(0.75, 1.5), half_height=(0.75, 1.25), tilt_rad=0.3, warp=0.08)
_ONE_LUNG = Framing(x=(-0.52, -0.38), half_width=(0.4, 0.55), half_height=(0.7, 1), tilt_rad=0.2, warp=0.04)
_ANYHOW = Framing(half_width=(0.6, 1.3), half_height=(0.6, 1.3), tilt_rad=0.3, warp=0.06)
_DETAIL = Framing((-0.7, 0.7), (-0.7, 0.7), (0.25, 0.45), (0.25, 0.45), tilt_rad=0.6)
_BELOW_LUNGS = Framing(y=(0.6, 0.75), half_width=(0.6, 1), half_height=(0.3, 0.45), tilt_rad=0.05)
_NECK = Framing(y=(-0.8, -0.65), half_width=(0.4, 1), half_height=(0.25, 0.35), tilt_rad=0.05)
_SPINE = Framing(half_width=(0.2, 0.35))


@dataclass(frozen=True)
class ExampleSource:
    pictures: Tensor
    framing: Framing
    subject: ImageContent
    count: int
    misposed_share: float = 0  # these count as OTHER
    veil: "ExampleSource | None" = None

    def draw(self) -> tuple[Tensor, Tensor]:
        pictures = self._sample(self.count)
        if self.veil:
            pictures = veiled(pictures, self.veil._sample(self.count))
        is_flipped, is_misposed = chosen(self.count, 0.5), chosen(self.count, self.misposed_share)
        pictures = torch.where(is_flipped, pictures.flip(3), pictures)
        flipped = ImageContent.MIRRORED if self.subject is ImageContent.FRONTAL else self.subject
        subjects = torch.where(is_flipped, flipped, self.subject).masked_fill(is_misposed, ImageContent.OTHER)
        return torch.where(is_misposed, misposed(pictures), pictures), subjects.flatten()

    def _sample(self, count: int) -> Tensor:
        return reframed(self.pictures[torch.randint(len(self.pictures), (count,))], self.framing)


def draw_batch(lessons: Iterable[ExampleSource]) -> tuple[Tensor, Tensor]:
    pictures, subjects = map(torch.cat, zip(*(lesson.draw() for lesson in lessons), strict=True))
    return marked(retoned(pictures)), subjects


def read_chests(data: Path, *, set_aside: bool) -> list[Floats]:
    """Return the NIH radiographs to learn from, or those of the patients set aside for measuring."""
    with (data / "cxr/nih/labels.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if (int(row["patient"]) % 5 == 1) == set_aside]
    return [read_grey(data / "cxr/nih" / path) for path in paths]


def read_grey(path: Path) -> Floats:
    with Image.open(path) as image:
        return np.asarray(np.asarray(image.convert("L")) / 255, np.float32)


def make_example_sources(data: Path, random: np.random.Generator) -> list[ExampleSource]:
    chests = _stacked(read_chests(data, set_aside=False))
    drawn = _stacked(
        draw(random) for draw in 150 * (2 * [drawings.limbs, drawings.shadows] + [drawings.text])
    )
    # Real texture in each class, or the check would learn only to tell real from made.
    one_lung = ExampleSource(chests, _ONE_LUNG, ImageContent.LATERAL, 7, misposed_share=0.2)
    return [
        ExampleSource(chests, _WHOLE, ImageContent.FRONTAL, 60, misposed_share=0.25),
        one_lung,
        *(
            ExampleSource(chests, part, ImageContent.OTHER, 3, 0.3)
            for part in (_DETAIL, _BELOW_LUNGS, _NECK, _SPINE)
        ),
        ExampleSource(drawn, _ANYHOW, ImageContent.OTHER, 10, misposed_share=0.4),
        *_ct_lessons(data / "ct", one_lung, random),
    ]


def _ct_lessons(folder: Path, veil: ExampleSource, random: np.random.Generator) -> list[ExampleSource]:
    chests, abdomen = [read_scan(folder / name) for name in CHEST_SCANS], read_scan(folder / ABDOMEN_SCAN)

    def views(scans: list[Floats], angles_deg: Iterable[float]) -> Tensor:
        return _stacked(p for angle in angles_deg for hu in scans for p in projections(hu, angle, 12, random))

    cuts = _stacked(
        p for hu in (*chests, abdomen) for axis in (0, 0, 1, 2) for p in slices(hu, axis, 40, random)
    )
    laterals = views(chests, range(58, 123, 8))
    return [
        ExampleSource(views(chests, (-6, 0, 6)), _WHOLE_SCAN, ImageContent.FRONTAL, 7, misposed_share=0.2),
        ExampleSource(laterals, _SIDE_VIEW, ImageContent.LATERAL, 9, misposed_share=0.2),
        ExampleSource(laterals, _SIDE_VIEW, ImageContent.LATERAL, 13, misposed_share=0.1, veil=veil),
        ExampleSource(views([abdomen], (-8, 0, 8, 90)), _ANYHOW, ImageContent.OTHER, 3, misposed_share=0.3),
        ExampleSource(cuts, _ANYHOW, ImageContent.OTHER, 13, misposed_share=0.3),
    ]


def _stacked(pictures: Iterable[Floats]) -> Tensor:
    return torch.stack([thumbnail(picture, _STORED_SIDE) for picture in pictures])[:, None]
