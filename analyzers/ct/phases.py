"""A chosen scan made ready to measure: at full size, with its lungs, and with a soft kernel's texture."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from analyzers.ct.kernels import smoothed
from analyzers.ct.scans import INSPIRATION
from analyzers.ct.selection import Choice
from analyzers.ct.thresholds import EMPHYSEMA_HU, TRAPPING_HU
from analyzers.devices import choose_device
from analyzers.geometry import Box, Labels, Mask
from analyzers.lungs.segmentation import Lungs, sides_at_full_size
from analyzers.protocol import Case
from analyzers.volumes import Volume

T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True)
class Phase:
    volume: Volume
    sides: Labels
    notes: tuple[str, ...] = ()

    @cached_property
    def box(self) -> Box:
        """The lungs, with the margin that a median and an interpolation need."""
        grid = self.volume.grid
        return grid.widen(Box.around(self.sides), max(6, *grid.spacing_zyx_mm))

    @property
    def cropped(self) -> Volume:
        return Volume(self.volume.hu[self.box], self.volume.grid.crop(self.box), self.volume.source)

    @cached_property
    def in_lung(self) -> Mask:
        """The mask within `box`."""
        return self.sides[self.box] > 0

    def lung_voxels(self, values: NDArray[T]) -> NDArray[T]:
        """Return the values of a full-size array at the lung's voxels, always in the same order."""
        return values[self.box][self.in_lung]

    def as_labels(self, lung_voxels: Labels) -> Labels:
        labels = np.zeros(self.sides.shape, np.uint8)
        labels[self.box][self.in_lung] = lung_voxels
        return labels


def prepare(choice: Choice, role: str, case: Case) -> Phase:
    scan = choice.scans[role]
    with case.stage("read"):
        volume = scan.read()
    with case.stage("segment"):
        phase = _with_lungs(volume, scan.lungs, case.options.masks.get(role))
        # Where both phases have one kernel, inspiration shows it best. Their doses may differ.
        inspiration = choice.scans[INSPIRATION]
        kernel = (inspiration if scan.kernel and scan.kernel == inspiration.kernel else scan).texture
        if not (blur_mm := max(kernel.blur_for_sharpness_mm, scan.texture.blur_for_noise_mm)):
            return phase
        softer = smoothed(volume, phase.sides, blur_mm, choose_device(case.options.device))
        threshold_hu = EMPHYSEMA_HU if role == INSPIRATION else TRAPPING_HU
        before_pct = 100 * np.mean(phase.lung_voxels(volume.hu) <= threshold_hu)
    note = (
        f"The {role} is {'sharp' if kernel.is_sharp else 'noisy'}, so it was smoothed to match a soft kernel "
        f"(Gaussian, {blur_mm:g} mm). LAA{threshold_hu} before smoothing: {before_pct:.1f} %."
    )
    return Phase(softer, phase.sides, (*phase.notes, note))


def _with_lungs(volume: Volume, found: Lungs, mask_path: Path | None) -> Phase:
    if mask_path is None:
        return Phase(volume, sides_at_full_size(found, volume))
    from analyzers.lungs.supplied import supplied_sides  # SimpleITK is slow to import

    note = f"The lungs of {volume.source.label} come from the mask {mask_path.name}."
    return Phase(volume, supplied_sides(mask_path, volume, found), (note,))
