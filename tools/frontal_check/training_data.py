"""The sources of training examples for the frontal check, and how many each contributes to a batch."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from analyzers.geometry import Floats
from analyzers.radiograph.frontal_check import ImageContent, thumbnail
from tools.frontal_check import augmentation
from tools.frontal_check.augmentation import Framing
from tools.frontal_check.synthetic_images import (
    draw_limbs,
    draw_text,
    draw_trunk,
    projections,
    read_scan,
    slices,
)

# Only scans under CC BY, since the weights are distributed.
CHEST_SCANS, ABDOMEN_SCAN = ("lidc-0002", "lidc-1011-contrast", "kernels"), "abdomen"
_THUMBNAIL_SIDE_PX = 96

# Crops of a frontal chest also stand in for other views: one lung for a lateral, the neck for another part.
_WHOLE = Framing()
_WHOLE_SCAN = Framing(y=(-0.05, 0.15), half_width=(0.8, 1.15), half_height=(0.9, 1.25), warp=0.05)
_SIDE_VIEW = Framing(half_width=(0.75, 1.5), half_height=(0.75, 1.25), tilt_rad=0.3, warp=0.08)
_ONE_LUNG = Framing(x=(-0.52, -0.38), half_width=(0.4, 0.55), half_height=(0.7, 1), tilt_rad=0.2, warp=0.04)
_ANY_FRAMING = Framing(half_width=(0.6, 1.3), half_height=(0.6, 1.3), tilt_rad=0.3, warp=0.06)
_DETAIL = Framing((-0.7, 0.7), (-0.7, 0.7), (0.25, 0.45), (0.25, 0.45), tilt_rad=0.6)
_BELOW_LUNGS = Framing(y=(0.6, 0.75), half_width=(0.6, 1), half_height=(0.3, 0.45), tilt_rad=0.05)
_NECK = Framing(y=(-0.8, -0.65), half_width=(0.4, 1), half_height=(0.25, 0.35), tilt_rad=0.05)
_SPINE = Framing(half_width=(0.2, 0.35))


@dataclass(frozen=True)
class ExampleSource:
    pictures: Tensor
    framing: Framing
    content: ImageContent
    count: int  # in each batch
    reoriented: float = 0  # the fraction that is rotated or inverted, and so labelled OTHER
    overlay: "ExampleSource | None" = None

    def draw(self) -> tuple[Tensor, Tensor]:
        pictures = self._sample(self.count)
        if self.overlay:
            pictures = augmentation.overlay(pictures, self.overlay._sample(self.count))
        is_flipped = augmentation.random_mask(self.count, 0.5)
        is_reoriented = augmentation.random_mask(self.count, self.reoriented)
        pictures = torch.where(is_flipped, pictures.flip(3), pictures)
        flipped = ImageContent.MIRRORED if self.content is ImageContent.FRONTAL else self.content
        labels = torch.where(is_flipped, flipped, self.content).masked_fill(is_reoriented, ImageContent.OTHER)
        return torch.where(is_reoriented, augmentation.rotate_or_invert(pictures), pictures), labels.flatten()

    def _sample(self, count: int) -> Tensor:
        chosen = self.pictures[torch.randint(len(self.pictures), (count,))]
        return augmentation.random_crop(chosen, self.framing)


def draw_batch(sources: Iterable[ExampleSource]) -> tuple[Tensor, Tensor]:
    pictures, labels = map(torch.cat, zip(*(source.draw() for source in sources), strict=True))
    return augmentation.add_markers(augmentation.random_contrast(pictures)), labels


def read_chests(data: Path, *, set_aside: bool) -> list[Floats]:
    """Return the NIH radiographs of the training patients, or of the test patients who are set aside."""
    with (data / "cxr/nih/labels.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if (int(row["patient"]) % 5 == 1) == set_aside]
    return [read_grey(data / "cxr/nih" / path) for path in paths]


def read_grey(path: Path) -> Floats:
    with Image.open(path) as image:
        return np.asarray(np.asarray(image.convert("L")) / 255, np.float32)


def make_example_sources(data: Path, random: np.random.Generator) -> list[ExampleSource]:
    chests = _stack_thumbnails(read_chests(data, set_aside=False))
    drawn = _stack_thumbnails(draw(random) for draw in 150 * (2 * [draw_limbs, draw_trunk] + [draw_text]))
    # Each class needs real texture, or the network would learn only to tell real images from synthetic.
    one_lung = ExampleSource(chests, _ONE_LUNG, ImageContent.LATERAL, 7, reoriented=0.2)
    return [
        ExampleSource(chests, _WHOLE, ImageContent.FRONTAL, 60, reoriented=0.25),
        one_lung,
        *(
            ExampleSource(chests, part, ImageContent.OTHER, 3, 0.3)
            for part in (_DETAIL, _BELOW_LUNGS, _NECK, _SPINE)
        ),
        ExampleSource(drawn, _ANY_FRAMING, ImageContent.OTHER, 10, reoriented=0.4),
        *_ct_sources(data / "ct", one_lung, random),
    ]


def _ct_sources(folder: Path, overlay: ExampleSource, random: np.random.Generator) -> list[ExampleSource]:
    chests, abdomen = [read_scan(folder / name) for name in CHEST_SCANS], read_scan(folder / ABDOMEN_SCAN)

    def views(scans: list[Floats], angles_deg: Iterable[float]) -> Tensor:
        return _stack_thumbnails(
            p for angle in angles_deg for hu in scans for p in projections(hu, angle, 12, random)
        )

    ct_slices = _stack_thumbnails(
        p for hu in (*chests, abdomen) for axis in (0, 0, 1, 2) for p in slices(hu, axis, 40, random)
    )
    laterals = views(chests, range(58, 123, 8))
    return [
        ExampleSource(views(chests, (-6, 0, 6)), _WHOLE_SCAN, ImageContent.FRONTAL, 7, reoriented=0.2),
        ExampleSource(laterals, _SIDE_VIEW, ImageContent.LATERAL, 9, reoriented=0.2),
        ExampleSource(laterals, _SIDE_VIEW, ImageContent.LATERAL, 13, reoriented=0.1, overlay=overlay),
        ExampleSource(views([abdomen], (-8, 0, 8, 90)), _ANY_FRAMING, ImageContent.OTHER, 3, reoriented=0.3),
        ExampleSource(ct_slices, _ANY_FRAMING, ImageContent.OTHER, 13, reoriented=0.3),
    ]


def _stack_thumbnails(pictures: Iterable[Floats]) -> Tensor:
    return torch.stack([thumbnail(picture, _THUMBNAIL_SIDE_PX) for picture in pictures])[:, None]
