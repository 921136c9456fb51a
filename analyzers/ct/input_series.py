"""The series of a study that may be chest scans, from DICOM or from image files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from pathlib import Path

import numpy as np

from analyzers.devices import choose_device
from analyzers.dicom.stacks import Stack, find_stacks, read_volume
from analyzers.dicom.studies import Study
from analyzers.errors import UnfitInputError
from analyzers.lungs.chest import Chest
from analyzers.lungs.segmentation import find_lungs, sides_at_full_size
from analyzers.protocol import Case
from analyzers.volumes import Volume

_LUNG_TIP_CM2 = 4  # a smaller cut loses too little lung to matter, and gets only a warning


@dataclass(frozen=True)
class InputSeries:
    stack: Stack
    role: str | None
    read: Callable[[], Volume]


def input_series(case: Case, passed_over: dict[str, str]) -> Iterator[InputSeries]:
    with case.stage("read"):
        stacks, read = (
            _nifti_stacks(case.study) if case.study.volume_files else _dicom_stacks(case, passed_over)
        )
    roles = {_index_of(name, stacks): role for role, name in case.options.series.items()}
    for index, stack in enumerate(stacks):
        if not roles or index in roles:
            yield InputSeries(stack, roles.get(index), partial(read, index))
        else:
            passed_over.setdefault(stack.source.uid, "Other series were asked for.")


def _dicom_stacks(case: Case, passed_over: dict[str, str]) -> tuple[list[Stack], Callable[[int], Volume]]:
    study = case.study
    # Without an excluded inspiration to compare it with, an expiration could pass for one.
    stacks, others = find_stacks(replace(study, instances=study.instances + study.excluded))
    passed_over |= others
    # The last two stay in memory, so the usual pair is read only once.
    return stacks, lru_cache(maxsize=2)(lambda index: _read_stack(stacks[index], case.options.device))


def _read_stack(stack: Stack, device: str) -> Volume:
    """A series may change its reconstruction below the chest, which does no harm, so look at the lungs."""
    volume = read_volume(stack)
    if not stack.changes or (lungs := find_lungs(Chest.of(volume, choose_device(device)))) is None:
        return volume
    sides, pixel_cm2 = sides_at_full_size(lungs, volume), prod(stack.grid.spacing_zyx_mm[1:]) / 100
    for change in stack.changes:
        if np.count_nonzero(sides[change.z]) * pixel_cm2 > _LUNG_TIP_CM2:
            raise UnfitInputError(
                f"The {change.what} changes within the lungs. Reconstruct the whole chest with one setting."
            )
    return volume


def _nifti_stacks(study: Study) -> tuple[list[Stack], Callable[[int], Volume]]:
    from analyzers.volume_files import read_scan  # SimpleITK is slow to import

    volumes = list(map(read_scan, study.volume_files))
    stacks = [Stack(each.source, each.grid, thickness_mm=max(each.grid.spacing_zyx_mm)) for each in volumes]
    return stacks, volumes.__getitem__


def _index_of(name: str, stacks: list[Stack]) -> int:
    matches = [
        index
        for index, stack in enumerate(stacks)
        if str(Path(name)) in (stack.source.uid, str(stack.series_number))
        or name.casefold() == stack.description.casefold()
    ]
    if len(matches) != 1:
        on_offer = ", ".join(stack.source.label for stack in stacks) or "none"
        count = len(matches) or "No"
        raise UnfitInputError(f'{count} axial CT series match "{name}". This study has: {on_offer}.')
    return matches[0]
