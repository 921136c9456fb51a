"""A registered pair on one coarse grid: for judging the match, and for mechanics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from analyzers.geometry import Grid
from analyzers.registration.spline import Deformation, determinant
from analyzers.registration.tissue import TissueImage, sample
from analyzers.resampling import resample

VOXEL_MM = 3.0
VESSEL_SCALE_MM = 5.0


@dataclass(frozen=True)
class AlignedPair:
    deformation: Deformation
    inspiration: TissueImage
    expiration: TissueImage  # warped onto the inspiration's grid
    gradient: Tensor  # (3, 3, z, y, x)
    volume_ratio: Tensor  # expiratory over inspiratory

    @classmethod
    def of(cls, inspiration: TissueImage, expiration: TissueImage, deformation: Deformation) -> "AlignedPair":
        fixed, moving = _coarse(inspiration), _coarse(expiration)
        places_mm = deformation.places_mm(fixed.grid).flatten(1)
        tissue, lung = (
            sample(image, moving.grid, places_mm).view(fixed.grid.shape_zyx)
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
        """Correlate fine detail deep in the lungs, where matching outlines earns nothing."""
        deep = self._blurred(self.inspiration.lung) > 0.97
        details = [
            (each.tissue - self._blurred(each.tissue))[deep] for each in (self.inspiration, self.expiration)
        ]
        return float(torch.corrcoef(torch.stack(details))[0, 1].nan_to_num())

    def _blurred(self, values: Tensor) -> Tensor:
        return resample(values, self.grid, self.grid, VESSEL_SCALE_MM)


def _coarse(image: TissueImage) -> TissueImage:
    tissue, lung = (image.coarsen(values, VOXEL_MM) for values in (image.tissue, image.lung))
    return TissueImage(tissue, lung, image.grid.with_spacing(VOXEL_MM))
