"""Prepares a chosen scan for measuring: its full-resolution lung mask, corrected HU and a soft kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture, smoothed
from analyzers.ct.scans import INSPIRATION, ChestScan
from analyzers.ct.selection import ScanChoice
from analyzers.devices import choose_device
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Box, Labels, Mask, Volume
from analyzers.lungs.parts import fill_lungs
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs, sides_at_full_resolution
from analyzers.protocol import Case
from analyzers.resampling import resample_labels
from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU

T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True)
class Phase:
    """An inspiration or an expiration, with its lungs."""

    volume: Volume
    sides: Labels  # RIGHT, LEFT or 0, on the volume's grid
    issues: tuple[ScanIssue, ...] = ()  # notes on what was done to the scan
    blur_mm: float = 0.0
    unsmoothed_pct: float | None = None  # LAA-950, or LAA-856 of an expiration, if there was a blur

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(issue.message for issue in self.issues)

    @cached_property
    def box(self) -> Box:
        """The box around the lungs, with the margin that a median filter and interpolation need."""
        grid = self.volume.grid
        return grid.widen(Box.around(self.sides), max(6, *grid.spacing_zyx_mm))

    @property
    def cropped(self) -> Volume:
        return Volume(self.volume.hu[self.box], self.volume.grid.crop(self.box), self.volume.source)

    @cached_property
    def in_lung(self) -> Mask:
        """The lung mask, cropped to `box`."""
        return self.sides[self.box] > 0

    def lung_voxels(self, values: NDArray[T]) -> NDArray[T]:
        """Return the values of a full-size array at the lung's voxels, always in the same order."""
        return values[self.box][self.in_lung]

    def as_labels(self, lung_voxels: Labels) -> Labels:
        """Return a full-size label array from one label for each lung voxel: the inverse of `lung_voxels`."""
        labels = np.zeros(self.sides.shape, np.uint8)
        labels[self.box][self.in_lung] = lung_voxels
        return labels


def prepare(choice: ScanChoice, role: str, case: Case) -> Phase:
    """Return the scan that was chosen as "inspiration" or "expiration", ready for measuring density."""
    scan = choice.scans[role]
    phase = load_phase(scan, role, case)
    with case.stage("segment"):
        phase = replace(phase, volume=scan.calibration.dequantize(phase.volume, phase.sides))
        # If both phases share a kernel, its sharpness is clearest on inspiration. Their noise may differ.
        inspiration = choice.scans[INSPIRATION]
        kernel = (inspiration if scan.kernel and scan.kernel == inspiration.kernel else scan).texture
        return normalize_kernel(phase, role, kernel, scan.texture, case)


def load_phase(scan: ChestScan, role: str, case: Case) -> Phase:
    """Return a scan with its lung mask and without its HU offset, which is enough for measuring volumes."""
    with case.stage("read"):
        volume = scan.calibration.remove_offset(scan.read())
    with case.stage("segment"):
        if (mask_path := case.options.masks.get(role)) is None:
            return Phase(volume, sides_at_full_resolution(scan.lungs, volume))
        supplied = f"the lung segmentation of {volume.source.label} comes from the mask {mask_path.name}"
        note = ScanIssue(Severity.NOTE, supplied, in_summary=False)
        return Phase(volume, _sides_from_mask(mask_path, volume, scan.lungs), (note,))


def normalize_kernel(phase: Phase, role: str, kernel: Texture, noise: Texture, case: Case) -> Phase:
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
        f"A Gaussian filter of {blur_mm:g} mm matched them to a soft kernel. "
        f"LAA{threshold_hu} before smoothing: {before_pct:.1f} %.",
        series=phase.volume.source.label,
    )
    return Phase(softer, phase.sides, (*phase.issues, note), blur_mm, float(before_pct))


def _sides_from_mask(path: Path, volume: Volume, found: Lungs) -> Labels:
    """Programs number left and right differently, so take the sides from our own segmentation."""
    from analyzers.volume_files import read_labels  # SimpleITK is slow to import

    mask = ((read_labels(path, volume.grid) > 0) & (volume.hu > PADDING_HU)).view(np.uint8)
    coarse = resample_labels(mask, volume.grid, found.chest.grid) > 0
    overlap = np.count_nonzero(coarse & found.mask)
    if overlap < max(0.8 * np.count_nonzero(coarse), 0.75 * np.count_nonzero(found.mask)):
        raise UnfitInputError(f"The mask {path.name} does not lie on the lungs of {volume.source.label}.")
    return fill_lungs(found.sides, found.chest.grid, {1: (RIGHT, LEFT)}, mask, volume.grid)
