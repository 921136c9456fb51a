"""Prepares a chosen scan for measuring: its full-resolution lung mask, corrected HU and a soft kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture, smoothed
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan
from analyzers.ct.selection import ScanChoice
from analyzers.errors import UnfitInputError
from analyzers.geometry import PADDING_HU, Box, Labels, Volume
from analyzers.lungs.parts import as_seeds, fill_lungs
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs, sides_at_full_resolution
from analyzers.masks import (
    box_around,
    count,
    empty_labels,
    flat_indices,
)
from analyzers.overlap import overlapped_map
from analyzers.protocol import Case
from analyzers.resampling import SLAB_SLICES, DeviceVolume, resample_labels
from analyzers.thresholds import EMPHYSEMA_HU, TRAPPING_HU


@dataclass(frozen=True)
class Phase:
    """An inspiration or an expiration, with its lungs. `volume` and `sides` have them as numpy arrays."""

    ct: DeviceVolume
    lungs: Tensor  # RIGHT, LEFT or 0, on the scan's grid
    issues: tuple[ScanIssue, ...] = ()  # notes on what was done to the scan
    blur_mm: float = 0.0
    unsmoothed_pct: float | None = None  # LAA-950, or LAA-856 of an expiration, if there was a blur

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(issue.message for issue in self.issues)

    @cached_property
    def volume(self) -> Volume:
        return self.ct.on_host()

    @cached_property
    def sides(self) -> Labels:
        return self.lungs.cpu().numpy()

    @cached_property
    def box(self) -> Box:
        """The box around the lungs, with the margin that a median filter and interpolation need."""
        grid = self.ct.grid
        return grid.widen(box_around(self.lungs), max(6, *grid.spacing_zyx_mm))

    @property
    def cropped(self) -> DeviceVolume:
        return self.ct.crop(self.box)

    @property
    def in_lung(self) -> Tensor:
        """The lung mask, cropped to `box`."""
        return self.lungs[self.box].bool()

    @cached_property
    def lung_indices(self) -> Tensor:
        """The flat indices in `box` of the lung's voxels, in ascending order."""
        parts = self.lungs[self.box].split(4 * SLAB_SLICES)  # 64-bit indices of the whole take much memory
        return torch.cat(
            [flat_indices(part).int().add_(i * parts[0].numel()) for i, part in enumerate(parts)]
        )

    @cached_property
    def lung_hu(self) -> Tensor:
        return self.lung_voxels(self.ct.hu)

    def lung_voxels(self, values: Tensor) -> Tensor:
        """Return the values of a full-size volume at the lung's voxels."""
        return values[self.box].flatten().index_select(0, self.lung_indices)

    def in_box(self, lung_voxels: Tensor) -> Tensor:
        """Return a volume that is cropped to `box`, from one value for each lung voxel."""
        values = lung_voxels.new_zeros(self.cropped.grid.shape_zyx)
        values.view(-1)[self.lung_indices] = lung_voxels
        return values

    def as_labels(self, lung_voxels: Tensor) -> Labels:
        """Return a full-size label array from one label for each lung voxel."""
        labels = empty_labels(self.lungs)
        labels[self.box] = self.in_box(lung_voxels)
        return labels.cpu().numpy()


def prepare(choice: ScanChoice, role: str, case: Case) -> Phase:
    """Return the scan that was chosen as "inspiration" or "expiration", ready for measuring density."""
    scan = choice.scans[role]
    phase = load_phase(scan, role, case)
    with case.stage("segment"):
        phase = replace(phase, ct=scan.calibration.dequantize(phase.ct, phase.lungs))
        # If both phases share a kernel, its sharpness is clearest on inspiration. Their noise may differ.
        inspiration = choice.scans[INSPIRATION]
        kernel = (inspiration if scan.kernel and scan.kernel == inspiration.kernel else scan).texture
        return normalize_kernel(phase, role, kernel, scan.texture)


def prepare_pair(choice: ScanChoice, case: Case) -> list[Phase]:
    """Return the inspiration and the expiration, ready for measuring density."""
    device = choice.scans[INSPIRATION].lungs.sides.device
    return overlapped_map(device, lambda role: prepare(choice, role, case), (INSPIRATION, EXPIRATION))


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


def normalize_kernel(phase: Phase, role: str, kernel: Texture, noise: Texture) -> Phase:
    """Smooth a phase if `kernel` is sharp or `noise` is high."""
    if not (blur_mm := max(kernel.blur_for_sharpness_mm, noise.blur_for_noise_mm)):
        return phase
    softer = smoothed(phase.ct, phase.lungs, blur_mm)
    threshold_hu = EMPHYSEMA_HU if role == INSPIRATION else TRAPPING_HU
    before_pct = 100 * count(phase.lung_hu <= threshold_hu) / len(phase.lung_hu)
    note = ScanIssue(
        Severity.NOTE,
        f"the {'inspiratory' if role == INSPIRATION else 'expiratory'} images were smoothed, because they "
        f"{'have a sharp kernel' if kernel.is_sharp else 'are noisy'}",
        f"A Gaussian filter of {blur_mm:g} mm matched them to a soft kernel. "
        f"LAA{threshold_hu} before smoothing: {before_pct:.1f} %.",
        series=phase.ct.source.label,
    )
    return Phase(softer, phase.lungs, (*phase.issues, note), blur_mm, before_pct)


def _sides_from_mask(path: Path, volume: DeviceVolume, found: Lungs) -> Tensor:
    """Programs number left and right differently, so take the sides from our own segmentation."""
    from analyzers.volume_files import read_labels  # SimpleITK is slow to import

    mask = torch.from_numpy(read_labels(path, volume.grid) > 0).to(found.mask) & (volume.hu > PADDING_HU)
    coarse = resample_labels(mask, volume.grid, found.chest.grid)
    overlap = count(coarse & found.mask)
    if overlap < max(0.8 * count(coarse), 0.75 * count(found.mask)):
        raise UnfitInputError(f"The mask {path.name} does not lie on the lungs of {volume.source.label}.")
    return fill_lungs(
        as_seeds(found.sides), found.chest.grid, {1: (RIGHT, LEFT)}, mask.view(torch.uint8), volume.grid
    )
