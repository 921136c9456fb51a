"""Lobes from another program: a DICOM SEG in the study, or a NIfTI mask."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.dicom.instances import Instance
from analyzers.dicom.stacks import Stack
from analyzers.errors import UnfitInputError
from analyzers.geometry import Labels, Source
from analyzers.lungs.parts import LOBES, fill_lungs
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.protocol import Case
from analyzers.resampling import resample_labels

LEAST_OVERLAP = 0.85
SMALLEST_LOBE_SHARE = 0.01
_LOBE_AT = {
    (RIGHT, "upper"): 1,
    (RIGHT, "middle"): 2,
    (RIGHT, "lower"): 3,
    (LEFT, "upper"): 4,
    (LEFT, "lower"): 5,
}

Foreign = NDArray[np.uint16]  # another program's labels, on the inspiratory grid


@dataclass(frozen=True)
class Lobes:
    labels: Labels | None = None
    inputs: Mapping[str, Source] = field(default_factory=dict)
    faults: tuple[ScanIssue, ...] = ()


def find_lobes(case: Case, stack: Stack, inspiration: Phase) -> Lobes:
    """A mask that was asked for must fit. A SEG that does not costs only the lobes, with a warning."""
    with case.stage("segment"):
        if path := case.options.masks.get("lobes"):
            return Lobes(_from_mask(path, inspiration), {"lobes": Source(str(path), path.name)})
        faults = []
        for instance in _segmentations(case):
            try:
                if (labels := _from_seg(instance, stack, inspiration)) is not None:
                    return Lobes(labels, {"lobes": _source_of(instance)})
            except UnfitInputError as error:
                faults.append(
                    ScanIssue(Severity.WARNING, "lobes are not reported", str(error), in_summary=False)
                )
        return Lobes(faults=tuple(faults[:1]))


def _segmentations(case: Case) -> list[Instance]:
    found = (instance for instance in case.study.instances if instance.modality == "SEG")
    return sorted(found, key=lambda instance: instance.sop_instance_uid)


def _source_of(instance: Instance) -> Source:
    return Source(instance.series_uid, "the study's lobe SEG", frames=(instance.as_frame(),))


def _from_seg(instance: Instance, stack: Stack, inspiration: Phase) -> Labels | None:
    from analyzers.dicom.lobe_seg import read_lobe_seg  # highdicom and SimpleITK are slow to import

    if (found := read_lobe_seg(instance, stack)) is None:
        return None
    foreign, levels = found
    sides = _sides_of(foreign, inspiration)
    lobes = {label: _LOBE_AT.get((sides[label], level)) for label, level in levels.items() if label in sides}
    if len(lobes) != len(_LOBE_AT) or set(lobes.values()) != set(_LOBE_AT.values()):
        raise UnfitInputError(
            "The study's SEG does not hold three lobes in the right lung and two in the left."
        )
    return _fitted(
        foreign, {label: lobe for label, lobe in lobes.items() if lobe}, inspiration, "The study's SEG"
    )


def _from_mask(path: Path, inspiration: Phase) -> Labels:
    """Tools number lobes differently, so each label is named by where it lies."""
    from analyzers.volume_files import read_labels

    foreign = read_labels(path, inspiration.volume.grid)
    sides = _sides_of(foreign, inspiration)
    right, left = ([label for label in sides if sides[label] == side] for side in (RIGHT, LEFT))
    if (len(right), len(left)) != (3, 2):
        found = f"{len(right)} in the right lung and {len(left)} in the left"
        raise UnfitInputError(
            f"The lobe mask {path.name} must have five labels in the lungs; it has {found}."
        )
    sparse = foreign[::2, ::4, ::4]
    z, y = ({label: float(np.nonzero(sparse == label)[axis].mean()) for label in sides} for axis in (0, 1))
    right_upper = max(right, key=z.__getitem__)
    middle_then_lower = sorted(set(right) - {right_upper}, key=y.__getitem__)
    ordered = [right_upper, *middle_then_lower, *sorted(left, key=z.__getitem__, reverse=True)]
    return _fitted(
        foreign,
        {label: lobe for lobe, label in enumerate(ordered, 1)},
        inspiration,
        f"The lobe mask {path.name}",
    )


def _sides_of(foreign: Foreign, inspiration: Phase) -> dict[int, int]:
    """Return the side of each label that lies mostly in one lung, and is large enough for a lobe."""
    labels, sides = foreign[::2, ::2, ::2].ravel(), inspiration.sides[::2, ::2, ::2].ravel()
    cells = 3 * labels.astype(np.intp) + sides
    counts = np.bincount(cells, minlength=3 * (int(labels.max()) + 1)).reshape(-1, 3)
    least = SMALLEST_LOBE_SHARE * np.count_nonzero(sides)
    return {
        label: side
        for label, by_side in enumerate(counts)
        for side in (RIGHT, LEFT)
        if label and by_side[side] > max(least, 0.7 * by_side.sum())
    }


def _fitted(foreign: Foreign, lobe_of: Mapping[int, int], inspiration: Phase, name: str) -> Labels:
    """Share out our own lung mask between the lobes, so that they add up to the lungs."""
    table = np.zeros(int(foreign.max()) + 1, np.uint8)
    table[list(lobe_of)] = list(lobe_of.values())
    lobes, grid, sides = table[foreign], inspiration.volume.grid, inspiration.sides
    shared = np.count_nonzero(inspiration.lung_voxels(lobes))
    if shared < LEAST_OVERLAP * max(np.count_nonzero(lobes), np.count_nonzero(sides)):
        raise UnfitInputError(f"{name} does not lie on the lungs of the inspiration.")
    coarse = grid.crop(inspiration.box).with_spacing(3)
    nearest = fill_lungs(resample_labels(lobes, grid, coarse), coarse, LOBES, sides, grid)
    on_its_side = np.array([0, RIGHT, RIGHT, RIGHT, LEFT, LEFT], np.uint8)[lobes] == sides
    return np.where(on_its_side, lobes, nearest)
