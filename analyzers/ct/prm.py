"""Voxel-wise measures of a registered pair: the parametric response map (PRM), and lung mechanics.

The mechanics follow Ho et al. 2021, after Amelon et al. 2011.
"""

from dataclasses import dataclass
from math import pi

import torch
from torch import Tensor

from analyzers.ct import measures
from analyzers.geometry import Grid, Hounsfield
from analyzers.overlap import overlapped_map
from analyzers.registration.images import AlignedPair, sample
from analyzers.registration.spline import determinant
from analyzers.resampling import SLAB_SLICES, DeviceVolume, apply_per_axis, resampling_matrices
from analyzers.results import Measure
from analyzers.thresholds import PRM_CEILING_HU, STANDARD_THRESHOLDS, Thresholds

CLASS_COUNT = 5
EXCLUDED, NORMAL, FSAD, EMPHYSEMA, UNCLASSIFIED = range(CLASS_COUNT)
MIN_STRETCH = 0.02  # keeps the mechanics finite in a voxel that is about to fold


@dataclass(frozen=True)
class ResponseMap:
    """Each array has one value for each inspiratory lung voxel. The densities are median-filtered."""

    inspiration_hu: Tensor
    expiration_hu: Tensor
    volume_ratio: Tensor  # expiratory over inspiratory
    classes: Tensor
    thresholds: Thresholds = STANDARD_THRESHOLDS

    @property
    def standard_classes(self) -> Tensor:
        """The classes at the standard thresholds, which the networks were trained on."""
        if self.thresholds == STANDARD_THRESHOLDS:
            return self.classes
        return classify(self.inspiration_hu, self.expiration_hu)


def classify(
    inspiration_hu: Tensor, expiration_hu: Tensor, thresholds: Thresholds = STANDARD_THRESHOLDS
) -> Tensor:
    low, trapped = inspiration_hu <= thresholds.emphysema_hu, expiration_hu <= thresholds.trapping_hu
    # The classes are numbered so that this sum gives them.
    return (NORMAL + 2 * low.byte() + (low ^ trapped)) * (inspiration_hu <= PRM_CEILING_HU)


def median_3x3(planes: Tensor) -> Tensor:
    """Median-filter each slice. Sorting each column of three first leaves only a few comparisons to make."""
    rows = torch.cat([planes[:, :1], planes, planes[:, -1:]], 1)
    padded = torch.cat([rows[..., :1], rows, rows[..., -1:]], 2)
    above, level, below = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
    low, middle, high = (
        [values[..., :-2], values[..., 1:-1], values[..., 2:]]
        for values in (
            above.minimum(level).minimum(below),
            _median(above, level, below),
            above.maximum(level).maximum(below),
        )
    )
    return _median(
        low[0].maximum(low[1]).maximum(low[2]), _median(*middle), high[0].minimum(high[1]).minimum(high[2])
    )


def map_response(
    inspiration: DeviceVolume,
    lung_indices: Tensor,
    expiration: DeviceVolume,
    aligned: AlignedPair,
    thresholds: Thresholds = STANDARD_THRESHOLDS,
) -> ResponseMap:
    """Classify the lung at the inspiration's own resolution: resampling it would change the percentages.

    `lung_indices` are the flat indices of the lung's voxels in the inspiration, in ascending order.
    """
    deformation, device = aligned.deformation.relative_to(expiration.grid), aligned.gradient.device
    filtered = _median_filtered(expiration.hu)
    bases_z, *bases_yx = deformation.bases(inspiration.grid)
    ratio_z, *ratio_yx = resampling_matrices(aligned.grid, inspiration.grid, 0, device)
    starts, plane = range(0, len(inspiration.hu), SLAB_SLICES), inspiration.hu[0].numel()
    firsts = torch.arange(
        0, plane * starts.stop, plane * SLAB_SLICES, dtype=lung_indices.dtype, device=device
    )
    bounds = [*torch.searchsorted(lung_indices, firsts).tolist(), len(lung_indices)]
    inhaled = inspiration.hu.new_empty(len(lung_indices))
    exhaled, ratios = torch.empty(2, len(lung_indices), device=device)

    def measure_slab(number: int) -> None:
        start, voxels = starts[number], slice(bounds[number], bounds[number + 1])
        slab, lung = slice(start, start + SLAB_SLICES), lung_indices[voxels] - start * plane
        inhaled[voxels] = median_3x3(inspiration.hu[slab]).flatten().index_select(0, lung)
        positions_mm = apply_per_axis(deformation.control_mm, [bases_z[slab], *bases_yx]).flatten(1)
        exhaled[voxels] = sample(filtered, expiration.grid, positions_mm.index_select(1, lung))
        ratio = apply_per_axis(aligned.volume_ratio, [ratio_z[slab], *ratio_yx])
        ratios[voxels] = ratio.flatten().index_select(0, lung).clamp_(min=0)

    overlapped_map(device, measure_slab, range(len(starts)))
    return ResponseMap(inhaled, exhaled, ratios, classify(inhaled, exhaled, thresholds), thresholds)


def warp_expiration(expiration: DeviceVolume, onto: Grid, aligned: AlignedPair) -> Hounsfield:
    """Return the expiration's densities, unfiltered, at the voxels of an inspiratory grid."""
    deformation = aligned.deformation.relative_to(expiration.grid)
    hu = expiration.hu.float()
    bases_z, *bases_yx = deformation.bases(onto)
    slabs = [
        sample(hu, expiration.grid, apply_per_axis(deformation.control_mm, [along_z, *bases_yx]).flatten(1))
        .round()
        .short()
        for along_z in bases_z.split(SLAB_SLICES)
    ]
    return torch.cat(slabs).view(onto.shape_zyx).cpu().numpy()


def _median_filtered(hu: Tensor) -> Tensor:
    filtered = torch.empty(hu.shape, device=hu.device)
    slabs = zip(filtered.split(SLAB_SLICES), hu.split(SLAB_SLICES), strict=True)
    overlapped_map(hu.device, lambda pair: pair[0].copy_(median_3x3(pair[1])), slabs)
    return filtered


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.minimum(b).maximum(a.maximum(b).minimum(c))


def deformation_indices(gradient: Tensor) -> dict[Measure, Tensor]:
    """Return the Jacobian, anisotropic deformation index and slab-rod index of (n, 3, 3) gradients."""
    squared = _squared_stretches(gradient.movedim(0, 2))
    # The gradients map inspiration to expiration. The stretches are of the inverse, so the order reverses.
    most, middle, least = squared.clamp(min=MIN_STRETCH**2).rsqrt()
    rod, slab = (most - middle) / middle, (middle - least) / least
    return {
        measures.JACOBIAN: most * middle * least,
        measures.ADI: torch.hypot(rod, slab),
        measures.SRI: torch.atan2(rod, slab) / (pi / 2),
    }


def _squared_stretches(gradient: Tensor) -> Tensor:
    """Return the (3, n) ascending eigenvalues of F Fᵀ, from (3, 3, n) gradients F.

    This is the trigonometric solution of the cubic. It needs doubles where two eigenvalues are equal.
    """
    first, second, third = gradient.to(torch.float64, memory_format=torch.contiguous_format).unbind(1)
    matrix = (first * first[:, None]).addcmul_(second, second[:, None]).addcmul_(third, third[:, None])
    mean = (matrix[0, 0] + matrix[1, 1] + matrix[2, 2]) / 3
    matrix.diagonal().sub_(mean[:, None])
    spread = (matrix.square().sum((0, 1)) / 6).sqrt().clamp(min=1e-12)
    angle = (determinant(matrix) / (2 * spread**3)).clamp(-1, 1).acos() / 3
    cosines = torch.stack([angle + 2 * pi / 3, angle - 2 * pi / 3, angle]).cos()
    return (mean + 2 * spread * cosines).float()


def local_mechanics(aligned: AlignedPair) -> dict[Measure, Tensor]:
    """Return each measure at the voxels of `aligned.in_lung`."""
    lung = aligned.in_lung
    inhaled_air, exhaled_air = (
        (1 - each.tissue[lung]).clamp(0, 1) for each in (aligned.inspiration, aligned.expiration)
    )
    air_change = inhaled_air - exhaled_air * aligned.volume_ratio[lung]
    return deformation_indices(aligned.gradient[:, :, lung].movedim(2, 0)) | {measures.AIR_CHANGE: air_change}
