"""Kernel normalisation. A sharp kernel and noise both widen the lung's histogram, which mimics emphysema.

Both are measured from the lung's in-plane power spectrum, because kernel names differ between
manufacturers and say nothing about dose.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers.lungs.coarse import VOXEL_MM
from analyzers.lungs.segmentation import Lungs
from analyzers.masks import (
    box_around,
    count,
    is_empty,
    over_windows,
)
from analyzers.resampling import SLAB_SLICES, DeviceVolume, blur

PATCH_MM, PATCHES = 22.0, 500
VESSEL_BAND_PER_MM, DETAIL_BAND_PER_MM = (0.06, 0.16), (0.3, 0.45)
# A scan over a limit is smoothed down to the reference, which is typical of soft kernels.
SHARPNESS_LIMIT, SHARPNESS_REFERENCE = 0.05, 0.015
NOISE_LIMIT_HU, NOISE_REFERENCE_HU = 24.0, 18.0
MAX_BLUR_MM = 2.0
AERATED_HU, MIN_AERATED_FRACTION = -770, 0.2

Spectrum = NDArray[np.float64]


@dataclass(frozen=True)
class Texture:
    """The power spectrum of a scan's lung. Each `blur_mm` argument predicts a measure after that blur."""

    frequency_per_mm: Spectrum
    power: Spectrum  # HU² at each frequency, which vessels dominate
    noise_power: Spectrum  # the same for the patches with the fewest vessels

    @classmethod
    def of(cls, volume: DeviceVolume, lungs: Lungs) -> "Texture":
        patches = _patches(volume, lungs).clamp(-1100, 200).double()
        # Reticulation is fine detail too, so use dense patches only if there are few aerated ones.
        is_aerated = (patches < AERATED_HU).double().mean((1, 2)) > 0.5
        patches = patches[is_aerated] if count(is_aerated) > MIN_AERATED_FRACTION * PATCHES else patches
        window = np.outer(*map(np.hanning, patches.shape[1:]))
        patches = (patches - patches.mean((1, 2), keepdim=True)) * torch.from_numpy(window).to(patches)
        power = torch.fft.fft2(patches).abs().square() / (window.size * np.sum(window**2))
        quietest = power.sum((1, 2)).argsort()[: len(power) // 4 + 1]
        rows, columns = map(np.fft.fftfreq, window.shape, volume.grid.spacing_zyx_mm[1:])
        return cls(
            np.hypot(rows[:, None], columns),
            *(each.mean(0).cpu().numpy() for each in (power, power[quietest])),
        )

    def sharpness(self, blur_mm: float = 0) -> float:
        """Return the power of fine detail over that of vessels: 0 if the pixels are too large for detail."""
        power, frequency = self._blurred(self.power, blur_mm), self.frequency_per_mm
        bands = (VESSEL_BAND_PER_MM, DETAIL_BAND_PER_MM)
        vessels, detail = (power[(frequency >= low) & (frequency <= high)] for low, high in bands)
        return float(detail.mean() / vessels.mean()) if detail.size and vessels.any() else 0.0

    def noise_hu(self, blur_mm: float = 0, above_per_mm: float = VESSEL_BAND_PER_MM[1]) -> float:
        fine = self.frequency_per_mm > above_per_mm
        return float(np.sqrt(self._blurred(self.noise_power, blur_mm)[fine].sum()))

    @property
    def is_noisy(self) -> bool:
        """Use only the highest frequencies, because the texture of dense lung adds lower ones."""
        return self.noise_hu(above_per_mm=0.25) > NOISE_LIMIT_HU

    @property
    def is_sharp(self) -> bool:
        return self.sharpness() > SHARPNESS_LIMIT

    @property
    def blur_for_sharpness_mm(self) -> float:
        return _smallest_blur_mm(self.sharpness, SHARPNESS_REFERENCE) if self.is_sharp else 0.0

    @property
    def blur_for_noise_mm(self) -> float:
        return _smallest_blur_mm(self.noise_hu, NOISE_REFERENCE_HU) if self.is_noisy else 0.0

    def _blurred(self, power: Spectrum, blur_mm: float) -> Spectrum:
        return np.asarray(power * np.exp(-((2 * np.pi * blur_mm * self.frequency_per_mm) ** 2)))


def smoothed(volume: DeviceVolume, lungs: Tensor, blur_mm: float) -> DeviceVolume:
    """Return a copy with a Gaussian blur within each slice, in a box around the lungs."""
    hu, sigmas = volume.hu.clone(), [0, *(blur_mm / pixel_mm for pixel_mm in volume.grid.spacing_zyx_mm[1:])]
    for slab in hu[volume.grid.widen(box_around(lungs), 4 * MAX_BLUR_MM)].split(SLAB_SLICES):
        slab.copy_(blur(slab.float(), sigmas).round_())
    return replace(volume, hu=hu)


def _smallest_blur_mm(measure: Callable[[float], float], reference: float) -> float:
    blurs_mm = np.arange(0.05, MAX_BLUR_MM, 0.05).round(2).tolist()
    return next((blur_mm for blur_mm in blurs_mm if measure(blur_mm) <= reference), MAX_BLUR_MM)


def _patches(volume: DeviceVolume, lungs: Lungs) -> Tensor:
    """Return squares of the scan that lie wholly in lung, spread evenly through it."""
    width = round(PATCH_MM / VOXEL_MM) + 2
    inside = over_windows(lungs.mask, (1, width, width), torch.bitwise_and)
    voxels = (lungs.mask if is_empty(inside) else inside).nonzero()
    centres = (
        voxels[torch.arange(PATCHES, device=voxels.device) * (len(voxels) - 1) // (PATCHES - 1)].cpu().numpy()
    )
    rows, columns = (
        min(max(round(PATCH_MM / pixel_mm), 1), size)
        for pixel_mm, size in zip(volume.grid.spacing_zyx_mm[1:], volume.hu.shape[1:], strict=True)
    )
    windows = volume.hu.unfold(1, rows, 1).unfold(2, columns, 1)
    corners = (
        volume.grid.to_index_zyx(lungs.chest.grid.to_lps_mm(centres)) - np.subtract([1, rows, columns], 1) / 2
    )
    z, y, x = torch.from_numpy(corners.round().astype(int).clip(0, np.array(windows.shape[:3]) - 1).T).to(
        voxels
    )
    return windows[z, y, x]
