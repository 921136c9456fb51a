"""Imports a lobe segmentation from another program: a DICOM SEG in the study, or a mask file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers.ct.phases import Phase
from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import Stack
from analyzers.errors import UnfitInputError
from analyzers.lungs.parts import LOBES, SIDE_OF_LOBE, as_seeds, fill_lungs
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.resampling import resample_labels

MIN_OVERLAP = 0.85
MIN_LOBE_FRACTION = 0.01
# Side and level, in the order of our labels 1 to 5.
_LOBE_ORDER = ((RIGHT, "upper"), (RIGHT, "middle"), (RIGHT, "lower"), (LEFT, "upper"), (LEFT, "lower"))

ImportedLabels = NDArray[np.uint16]  # another program's labels, on the inspiratory grid


def lobes_from_seg(instance: Instance, stack: Stack, inspiration: Phase) -> Tensor | None:
    from analyzers.dicom.lobe_seg import read_lobe_seg  # highdicom and SimpleITK are slow to import

    if (found := read_lobe_seg(instance, stack)) is None:
        return None
    imported, levels = found
    sides = _sides_of(imported, inspiration)
    positions = {label: (sides[label], level) for label, level in levels.items() if label in sides}
    name = "The study's lobe segmentation (DICOM SEG)"
    if sorted(positions.values()) != sorted(_LOBE_ORDER):
        raise UnfitInputError(f"{name} does not have three lobes in the right lung and two in the left.")
    ordered = sorted(positions, key=lambda label: _LOBE_ORDER.index(positions[label]))
    return _fit_to_lungs(imported, ordered, inspiration, name)


def lobes_from_mask(path: Path, inspiration: Phase) -> Tensor:
    """Programs number lobes differently, so identify each label by its position."""
    from analyzers.volume_files import read_labels  # SimpleITK is slow to import

    imported = read_labels(path, inspiration.volume.grid)
    sides = _sides_of(imported, inspiration)
    right, left = ([label for label in sides if sides[label] == side] for side in (RIGHT, LEFT))
    name = f"The lobe mask {path.name}"
    if (len(right), len(left)) != (3, 2):
        found = f"{len(right)} in the right lung and {len(left)} in the left"
        raise UnfitInputError(f"{name} must have five labels in the lungs; it has {found}.")
    sparse = imported[::2, ::4, ::4]
    z, y = ({label: float(np.nonzero(sparse == label)[axis].mean()) for label in sides} for axis in (0, 1))
    right_upper = max(right, key=z.__getitem__)
    middle_then_lower = sorted(set(right) - {right_upper}, key=y.__getitem__)
    ordered = [right_upper, *middle_then_lower, *sorted(left, key=z.__getitem__, reverse=True)]
    return _fit_to_lungs(imported, ordered, inspiration, name)


def _sides_of(imported: ImportedLabels, inspiration: Phase) -> dict[int, int]:
    """Return the side of each label that lies mostly in one lung, and is large enough for a lobe."""
    labels, sides = imported[::2, ::2, ::2].ravel(), inspiration.sides[::2, ::2, ::2].ravel()
    cells = 3 * labels.astype(np.intp) + sides
    counts = np.bincount(cells, minlength=3 * (int(labels.max()) + 1)).reshape(-1, 3)
    min_voxels = MIN_LOBE_FRACTION * np.count_nonzero(sides)
    return {
        label: side
        for label, by_side in enumerate(counts)
        for side in (RIGHT, LEFT)
        if label and by_side[side] > max(min_voxels, 0.7 * by_side.sum())
    }


def _fit_to_lungs(imported: ImportedLabels, ordered: Sequence[int], inspiration: Phase, name: str) -> Tensor:
    """Renumber the `ordered` labels from 1, and make them fill our lung mask exactly, so that they add up."""
    table = np.zeros(int(imported.max()) + 1, np.uint8)
    table[list(ordered)] = range(1, len(ordered) + 1)
    lobes, grid, sides = table[imported], inspiration.volume.grid, inspiration.sides
    overlap = np.count_nonzero(lobes[sides > 0])
    if overlap < MIN_OVERLAP * max(np.count_nonzero(lobes), np.count_nonzero(sides)):
        raise UnfitInputError(f"{name} does not lie on the lungs of the inspiration.")
    coarse = grid.crop(inspiration.box).with_spacing(3)
    labels, is_on_its_side = (
        torch.from_numpy(each).to(inspiration.lungs.device) for each in (lobes, SIDE_OF_LOBE[lobes] == sides)
    )
    nearest = fill_lungs(
        as_seeds(resample_labels(labels, grid, coarse)), coarse, LOBES, inspiration.lungs, grid
    )
    return torch.where(is_on_its_side, labels, nearest)
