"""The registration's input and output images. They hold tissue fractions: 0 for air, 1 for soft tissue."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from analyzers.geometry import Grid
from analyzers.masks import box_around
from analyzers.registration.spline import Deformation, determinant
from analyzers.resampling import DeviceVolume, blur, resample, resample_scan
from analyzers.thresholds import AIR_HU, TISSUE_HU

FINEST_MM, ALIGNED_VOXEL_MM = 1.5, 3.0
VESSEL_SCALE_MM = 5.0
MARGIN_MM = 15
CONTRAST_VOXELS = 2.4  # the scale of the local mean and spread
MIN_CONTRAST = 0.025  # about 25 HU; a smaller spread is mostly noise, and is not amplified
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

    @cached_property
    def coarse(self) -> "TissueImage":
        return self.resampled(ALIGNED_VOXEL_MM, ALIGNED_VOXEL_MM / 2)

    def resampled(self, voxel_mm: float, blur_mm: float) -> "TissueImage":
        if (grid := self.grid.with_spacing(voxel_mm)) == self.grid:
            return self
        tissue, lung = (resample(values, self.grid, grid, blur_mm) for values in (self.tissue, self.lung))
        return TissueImage(tissue, lung, grid)

    def without_surroundings(self) -> "TissueImage":
        """Replace all but lung with tissue, so that the trachea and stomach cannot bias the coarse levels."""
        return TissueImage(torch.lerp(self.tissue.new_ones(1), self.tissue, self.lung), self.lung, self.grid)

    def vessel_contrast(self) -> Tensor:
        """Return the tissue less its local mean, over its local spread. Breathing changes this little.

        It fades out before the pleura, whose contrast would hide the vessels near it.
        """
        grid, voxel_mm = self.grid, self.grid.spacing_zyx_mm[0]
        coarse = grid.with_spacing(CONTRAST_VOXELS * voxel_mm)
        inside = blur(self.lung, 1.3).sub_(0.75).div_(0.2).clamp_(0, 1)

        def local_sum(values: Tensor) -> Tensor:
            return resample(values, grid, coarse, 0.9 * CONTRAST_VOXELS * voxel_mm)

        count = local_sum(inside).add_(1e-3)
        mean = local_sum(self.tissue * inside) / count
        detail = resample(-mean, coarse, grid).add_(self.tissue).mul_(inside)
        variance = local_sum(detail.square()) / count + MIN_CONTRAST**2
        return detail.mul_(resample(variance.rsqrt_(), coarse, grid))


class Interpolator:
    """Trilinear interpolation of (channels, z, y, x) images, at (3, n) fractional voxel indices.

    One gather gives both the values and their gradients, several times faster than grid_sample on the CPU.
    """

    def __init__(self, images: Tensor) -> None:
        _, depth, height, width = images.shape
        self._images = images.flatten(1)[:, None].expand(-1, 8, -1)
        steps = torch.tensor([height * width, width, 1])
        corners = torch.cartesian_prod(*[torch.arange(2)] * 3) @ steps
        self._steps, self._corners = (each[:, None].to(images.device) for each in (steps, corners))
        self._last = torch.tensor([[depth], [height], [width]]).sub(1.001).to(images.device)

    def with_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (channels, n) values and their (3, channels, n) gradients. Edge values repeat."""
        inside = positions.clamp(min=0).minimum(self._last)
        first, is_inside = inside.long(), inside == positions
        indices = (first * self._steps).sum(0) + self._corners
        values = self._images.gather(2, indices.expand(len(self._images), -1, -1))
        cube = values.view(len(values), 2, 2, 2, len(indices[0])).movedim(0, 3)
        z, y, x = inside.frac_()
        along_z = cube[1] - cube[0]
        square = torch.addcmul(cube[0], along_z, z)
        along_y = square[1] - square[0]
        line = torch.addcmul(square[0], along_y, y)
        along_x = line[1] - line[0]
        along_z = along_z[0].lerp(along_z[1], y)
        gradient = torch.stack([along_z[0].lerp(along_z[1], x), along_y[0].lerp(along_y[1], x), along_x])
        return torch.addcmul(line[0], along_x, x), gradient.mul_(is_inside[:, None])


def sample(image: Tensor, grid: Grid, positions_mm: Tensor) -> Tensor:
    """Interpolate an image at (3, n) positions, in millimetres from the origin of its grid."""
    count = positions_mm.shape[1]
    xyz = positions_mm.new_zeros(3, count + -count % SAMPLING_BATCHES)
    for axis, extent_mm in enumerate(grid.extent_zyx_mm):
        torch.mul(positions_mm[axis], 2 / max(extent_mm, 1e-6), out=xyz[2 - axis, :count])
    batches = image.expand(SAMPLING_BATCHES, 1, *image.shape)
    points = xyz.sub_(1).T.view(SAMPLING_BATCHES, 1, 1, xyz.shape[1] // SAMPLING_BATCHES, 3)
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
        fixed, moving = inspiration.coarse, expiration.coarse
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
