"""The kinds of picture that the check learns from, and how many of each a batch holds."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from analyzers.geometry import Floats
from analyzers.radiograph.check import Subject, thumbnail
from analyzers.radiograph.teaching import drawings
from analyzers.radiograph.teaching.from_ct import projections, read_scan, slices
from analyzers.radiograph.teaching.variations import (
    Framing,
    chosen,
    marked,
    misposed,
    reframed,
    retoned,
    veiled,
)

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
class Lesson:
    pictures: Tensor
    framing: Framing
    subject: Subject
    count: int
    misposed_share: float = 0  # these count as OTHER
    veil: "Lesson | None" = None

    def draw(self) -> tuple[Tensor, Tensor]:
        pictures = self._sample(self.count)
        if self.veil:
            pictures = veiled(pictures, self.veil._sample(self.count))
        is_flipped, is_misposed = chosen(self.count, 0.5), chosen(self.count, self.misposed_share)
        pictures = torch.where(is_flipped, pictures.flip(3), pictures)
        flipped = Subject.MIRRORED if self.subject is Subject.FRONTAL else self.subject
        subjects = torch.where(is_flipped, flipped, self.subject).masked_fill(is_misposed, Subject.OTHER)
        return torch.where(is_misposed, misposed(pictures), pictures), subjects.flatten()

    def _sample(self, count: int) -> Tensor:
        return reframed(self.pictures[torch.randint(len(self.pictures), (count,))], self.framing)


def draw_batch(lessons: Iterable[Lesson]) -> tuple[Tensor, Tensor]:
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


def make_lessons(data: Path, random: np.random.Generator) -> list[Lesson]:
    chests = _stacked(read_chests(data, set_aside=False))
    drawn = _stacked(
        draw(random) for draw in 150 * (2 * [drawings.limbs, drawings.shadows] + [drawings.text])
    )
    # Real texture in each class, or the check would learn only to tell real from made.
    one_lung = Lesson(chests, _ONE_LUNG, Subject.LATERAL, 7, misposed_share=0.2)
    return [
        Lesson(chests, _WHOLE, Subject.FRONTAL, 60, misposed_share=0.25),
        one_lung,
        *(Lesson(chests, part, Subject.OTHER, 3, 0.3) for part in (_DETAIL, _BELOW_LUNGS, _NECK, _SPINE)),
        Lesson(drawn, _ANYHOW, Subject.OTHER, 10, misposed_share=0.4),
        *_ct_lessons(data / "ct", one_lung, random),
    ]


def _ct_lessons(folder: Path, veil: Lesson, random: np.random.Generator) -> list[Lesson]:
    chests, abdomen = [read_scan(folder / name) for name in CHEST_SCANS], read_scan(folder / ABDOMEN_SCAN)

    def views(scans: list[Floats], angles_deg: Iterable[float]) -> Tensor:
        return _stacked(p for angle in angles_deg for hu in scans for p in projections(hu, angle, 12, random))

    cuts = _stacked(
        p for hu in (*chests, abdomen) for axis in (0, 0, 1, 2) for p in slices(hu, axis, 40, random)
    )
    laterals = views(chests, range(58, 123, 8))
    return [
        Lesson(views(chests, (-6, 0, 6)), _WHOLE_SCAN, Subject.FRONTAL, 7, misposed_share=0.2),
        Lesson(laterals, _SIDE_VIEW, Subject.LATERAL, 9, misposed_share=0.2),
        Lesson(laterals, _SIDE_VIEW, Subject.LATERAL, 13, misposed_share=0.1, veil=veil),
        Lesson(views([abdomen], (-8, 0, 8, 90)), _ANYHOW, Subject.OTHER, 3, misposed_share=0.3),
        Lesson(cuts, _ANYHOW, Subject.OTHER, 13, misposed_share=0.3),
    ]


def _stacked(pictures: Iterable[Floats]) -> Tensor:
    return torch.stack([thumbnail(picture, _STORED_SIDE) for picture in pictures])[:, None]
