"""A chosen scan made ready to measure: at full size, with its lungs, true HU and a soft kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture, smoothed
from analyzers.ct.scans import INSPIRATION, ChestScan
from analyzers.ct.selection import ScanChoice
from analyzers.devices import choose_device
from analyzers.geometry import Box, Labels, Mask, Volume
from analyzers.lungs.segmentation import sides_at_full_resolution
from analyzers.protocol import Case
from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU

T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True)
class Phase:
    volume: Volume
    sides: Labels
    faults: tuple[ScanIssue, ...] = ()  # what was done to the scan

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(fault.sentence for fault in self.faults)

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


def prepare(choice: ScanChoice, role: str, case: Case) -> Phase:
    scan = choice.scans[role]
    phase = with_lungs(scan, role, case)
    with case.stage("segment"):
        phase = replace(phase, volume=scan.calibration.with_fine_steps(phase.volume, phase.sides))
        # Where both phases have one kernel, inspiration shows it best. Their doses may differ.
        inspiration = choice.scans[INSPIRATION]
        kernel = (inspiration if scan.kernel and scan.kernel == inspiration.kernel else scan).texture
        return with_soft_kernel(phase, role, kernel, scan.texture, case)


def with_lungs(scan: ChestScan, role: str, case: Case) -> Phase:
    with case.stage("read"):
        volume = scan.calibration.shifted(scan.read())
    with case.stage("segment"):
        if (mask_path := case.options.masks.get(role)) is None:
            return Phase(volume, sides_at_full_resolution(scan.lungs, volume))
        from analyzers.lungs.supplied import supplied_sides  # SimpleITK is slow to import

        supplied = f"the lungs of {volume.source.label} come from the mask {mask_path.name}"
        note = ScanIssue(Severity.NOTE, supplied, in_summary=False)
        return Phase(volume, supplied_sides(mask_path, volume, scan.lungs), (note,))


def with_soft_kernel(phase: Phase, role: str, kernel: Texture, noise: Texture, case: Case) -> Phase:
    """Smooth a phase if `kernel` is sharp or `noise` is high."""
    if not (blur_mm := max(kernel.blur_for_sharpness_mm, noise.blur_for_noise_mm)):
        return phase
    softer = smoothed(phase.volume, phase.sides, blur_mm, choose_device(case.options.device))
    threshold_hu = EMPHYSEMA_HU if role == INSPIRATION else TRAPPING_HU
    before_pct = 100 * np.mean(phase.lung_voxels(phase.volume.hu) <= threshold_hu)
    note = ScanIssue(
        Severity.NOTE,
        f"the {'inspiratory' if role == INSPIRATION else 'expiratory'} images were smoothed, because they "
        f"{'have a sharp kernel' if kernel.is_sharp else 'are noisy'}",
        f"A Gaussian of {blur_mm:g} mm matched them to a soft kernel. "
        f"LAA{threshold_hu} before smoothing: {before_pct:.1f} %.",
        series=phase.volume.source.label,
    )
    return Phase(softer, phase.sides, (*phase.faults, note))
