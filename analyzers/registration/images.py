"""The registration's input and output images. They hold tissue fractions: 0 for air, 1 for soft tissue."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from analyzers.geometry import Grid
from analyzers.masks import (
    box_around,
)
from analyzers.registration.spline import Deformation, determinant
from analyzers.resampling import DeviceVolume, resample, resample_scan
from analyzers.thresholds import AIR_HU, TISSUE_HU

FINEST_MM, ALIGNED_VOXEL_MM = 1.5, 3.0
VESSEL_SCALE_MM = 5.0
MARGIN_MM = 15
SAMPLING_BATCHES = 16  # on the CPU, grid_sample is parallel only over the batch dimension


@dataclass(frozen=True)
class TissueImage:
    tissue: Tensor
    lung: Tensor  # the fraction of each voxel that is inside the lung mask
    grid: Grid

    @classmethod
    def of(cls, volume: DeviceVolume, lungs: Tensor) -> "TissueImage":
        grid = volume.grid.crop(volume.grid.widen(box_around(lungs), MARGIN_MM)).with_spacing(FINEST_MM)
        # Large voxels need more blur, or the registration would align the two scans' voxel edges.
        blur_mm = max(0.6, 0.4 * min(volume.grid.spacing_zyx_mm))
        hu, lung = (
            resample_scan(values, volume.grid, grid, blur_mm=blur_mm, limits=limits)
            for values, limits in ((volume.hu, (-1024, TISSUE_HU)), (lungs, (0, 1)))
        )
        return cls(hu.sub_(AIR_HU).div_(TISSUE_HU - AIR_HU), lung, grid)

    def without_surroundings(self) -> "TissueImage":
        """Replace all but lung with tissue, so that the trachea and stomach cannot bias the coarse levels."""
        return TissueImage(torch.lerp(self.tissue.new_ones(1), self.tissue, self.lung), self.lung, self.grid)

    def rigid_tissue(self) -> Tensor:
        """Return the part that does not get denser on expiration: chest wall and the larger vessels."""
        vessel = ((self.tissue - 0.3) / 0.5).clamp_(0, 1).mul_(self.tissue)
        return torch.maximum(vessel, 1 - self.lung).minimum(self.tissue)

    def coarsen(self, values: Tensor, voxel_mm: float) -> Tensor:
        """Blur and downsample values from this image's grid to one level of the pyramid."""
        if voxel_mm == FINEST_MM:
            return values
        return resample(values, self.grid, self.grid.with_spacing(voxel_mm), blur_mm=voxel_mm / 2)


def sample(image: Tensor, grid: Grid, positions_mm: Tensor) -> Tensor:
    """Interpolate an image at (3, n) positions, in millimetres from the origin of its grid."""
    count = positions_mm.shape[1]
    scale = positions_mm.new_tensor([2 / max(extent_mm, 1e-6) for extent_mm in grid.extent_zyx_mm])
    xyz = pad(positions_mm * scale[:, None] - 1, (0, -count % SAMPLING_BATCHES)).flip(0).T
    batches = image.expand(SAMPLING_BATCHES, 1, *image.shape)
    points = xyz.reshape(SAMPLING_BATCHES, 1, 1, -1, 3)
    return grid_sample(batches, points, padding_mode="border", align_corners=True).flatten()[:count]


@dataclass(frozen=True)
class AlignedPair:
    """A registered pair on one coarse grid, for the registration's quality figures and for mechanics."""

    deformation: Deformation
    inspiration: TissueImage
    expiration: TissueImage  # warped onto the inspiration's grid
    gradient: Tensor  # (3, 3, z, y, x)
    volume_ratio: Tensor  # expiratory over inspiratory

    @classmethod
    def of(cls, inspiration: TissueImage, expiration: TissueImage, deformation: Deformation) -> "AlignedPair":
        fixed, moving = _coarse(inspiration), _coarse(expiration)
        positions_mm = deformation.positions_mm(fixed.grid).flatten(1)
        tissue, lung = (
            sample(image, moving.grid, positions_mm).view(fixed.grid.shape_zyx)
            for image in (moving.tissue, moving.lung)
        )
        gradient = deformation.gradient(fixed.grid)
        return cls(deformation, fixed, TissueImage(tissue, lung, fixed.grid), gradient, determinant(gradient))

    @property
    def grid(self) -> Grid:
        return self.inspiration.grid

    @property
    def in_lung(self) -> Tensor:
        return self.inspiration.lung > 0.5

    def folded_pct(self) -> float:
        return 100 * float((self.volume_ratio[self.in_lung] <= 0).float().mean())

    def lung_dice(self) -> float:
        fixed, warped = self.in_lung, self.expiration.lung > 0.5
        return 2 * int((fixed & warped).sum()) / int(fixed.sum() + warped.sum())

    def vessel_correlation(self) -> float:
        """Correlate fine detail deep in the lungs, which matching outlines alone cannot raise."""
        deep = self._blurred(self.inspiration.lung) > 0.97
        details = [
            (each.tissue - self._blurred(each.tissue))[deep] for each in (self.inspiration, self.expiration)
        ]
        return float(torch.corrcoef(torch.stack(details))[0, 1].nan_to_num())

    def _blurred(self, values: Tensor) -> Tensor:
        return resample(values, self.grid, self.grid, VESSEL_SCALE_MM)


def _coarse(image: TissueImage) -> TissueImage:
    tissue, lung = (image.coarsen(values, ALIGNED_VOXEL_MM) for values in (image.tissue, image.lung))
    return TissueImage(tissue, lung, image.grid.with_spacing(ALIGNED_VOXEL_MM))
