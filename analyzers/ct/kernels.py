"""Kernel normalisation. A sharp kernel and noise both widen the lung's histogram, which mimics emphysema.

Both are measured from the lung's in-plane power spectrum, because kernel names differ between
manufacturers and say nothing about dose.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.geometry import Box, Hounsfield, Labels, Volume
from analyzers.lungs.coarse import VOXEL_MM
from analyzers.lungs.segmentation import Lungs
from analyzers.resampling import SLAB_SLICES, interpolation_matrix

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
    def of(cls, volume: Volume, lungs: Lungs) -> "Texture":
        patches = _patches(volume, lungs).clip(-1100, 200).astype(np.float64)
        # Reticulation is fine detail too, so use dense patches only if there are few aerated ones.
        is_aerated = np.median(patches, (1, 2)) < AERATED_HU
        patches = patches[is_aerated] if is_aerated.mean() > MIN_AERATED_FRACTION else patches
        window = np.outer(*map(np.hanning, patches.shape[1:]))
        patches = (patches - patches.mean((1, 2), keepdims=True)) * window
        power = np.abs(np.fft.fft2(patches)) ** 2 / (window.size * np.sum(window**2))
        quietest = np.argsort(power.sum((1, 2)))[: len(power) // 4 + 1]
        rows, columns = map(np.fft.fftfreq, window.shape, volume.grid.spacing_zyx_mm[1:])
        return cls(np.hypot(rows[:, None], columns), power.mean(0), power[quietest].mean(0))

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


def smoothed(volume: Volume, lungs: Labels, blur_mm: float, device: torch.device) -> Volume:
    """Return a copy with a Gaussian blur within each slice, in a box around the lungs."""
    box = volume.grid.widen(Box.around(lungs), 4 * MAX_BLUR_MM)
    hu = volume.hu.copy()
    block = torch.from_numpy(hu[box])
    along_y, along_x = (
        interpolation_matrix(torch.arange(float(count)), count, blur_mm / pixel_mm).to(device)
        for count, pixel_mm in zip(block.shape[1:], volume.grid.spacing_zyx_mm[1:], strict=True)
    )
    for slab in block.split(SLAB_SLICES):
        slab.copy_((along_y @ slab.to(device, torch.float32) @ along_x.T).round_())
    return replace(volume, hu=hu)


def _smallest_blur_mm(measure: Callable[[float], float], reference: float) -> float:
    blurs_mm = np.arange(0.05, MAX_BLUR_MM, 0.05).round(2).tolist()
    return next((blur_mm for blur_mm in blurs_mm if measure(blur_mm) <= reference), MAX_BLUR_MM)


def _patches(volume: Volume, lungs: Lungs) -> Hounsfield:
    """Return squares of the scan that lie wholly in lung, spread evenly through it."""
    width = round(PATCH_MM / VOXEL_MM) + 2
    inside = ndimage.minimum_filter(lungs.mask, (1, width, width))
    centres = np.argwhere(inside if inside.any() else lungs.mask)
    centres = centres[np.linspace(0, len(centres) - 1, PATCHES).astype(int)]
    shape = [
        min(round(PATCH_MM / pixel_mm), count)
        for pixel_mm, count in zip(volume.grid.spacing_zyx_mm[1:], volume.hu.shape[1:], strict=True)
    ]
    windows = sliding_window_view(volume.hu, (1, *shape))
    corners = volume.grid.to_index_zyx(lungs.chest.grid.to_lps_mm(centres)) - np.subtract([1, *shape], 1) / 2
    z, y, x = corners.round().astype(int).clip(0, np.array(windows.shape[:3]) - 1).T
    return np.asarray(windows[z, y, x, 0])
