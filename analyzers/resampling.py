"""Resampling between grids that share their axes, as one matrix product per axis."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analyzers.geometry import Box, Grid, Labels

SLAB_SLICES = 8  # scans are processed in slabs that fit the CPU cache, so none is copied whole as floats


def apply_along(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply z, y or x (axis 0, 1 or 2) of (..., z, y, x) values by an (out, in) matrix."""
    if axis == 0:
        return torch.unflatten(matrix @ values.flatten(-2), -1, values.shape[-2:])
    return matrix @ values if axis == 1 else values @ matrix.T


def apply_per_axis(values: Tensor, matrices_zyx: Sequence[Tensor]) -> Tensor:
    # Shrink first and grow last, to keep the intermediate tensors small.
    for axis in sorted((2, 1, 0), key=lambda axis: len(matrices_zyx[axis]) / matrices_zyx[axis].shape[1]):
        values = apply_along(values, matrices_zyx[axis], axis)
    return values


def positions_in(source: Grid, target: Grid) -> list[Tensor]:
    """Return, for each axis, the fractional source index of every target plane."""
    first = source.to_index_zyx(target.origin_lps_mm)
    steps = np.divide(target.spacing_zyx_mm, source.spacing_zyx_mm)
    return [
        (start + step * torch.arange(count, dtype=torch.float64)).float()
        for start, step, count in zip(first, steps, target.shape_zyx, strict=True)
    ]


def interpolation_matrix(positions: Tensor, count: int, blur: float = 0.0) -> Tensor:
    """Return weights that blur `count` samples, with a sigma of `blur` samples, and interpolate linearly."""
    samples = torch.arange(count, dtype=torch.float32)
    weights = (1 - (positions.clamp(0, count - 1)[:, None] - samples).abs()).clamp(min=0)
    if blur == 0:
        return weights
    distance = (samples[:, None] - samples) / blur
    gaussian = torch.exp(-0.5 * distance.square()) * (distance.abs() < 4)  # denormal tails are slow
    return weights @ (gaussian / gaussian.sum(1, keepdim=True))


def blur(values: Tensor, sigma_voxels: float) -> Tensor:
    matrices = [interpolation_matrix(torch.arange(count), count, sigma_voxels) for count in values.shape[-3:]]
    return apply_per_axis(values, [matrix.to(values.device) for matrix in matrices])


def resampling_matrices(source: Grid, target: Grid, blur_mm: float, device: torch.device) -> list[Tensor]:
    return [
        interpolation_matrix(positions, count, blur_mm / spacing_mm).to(device)
        for positions, count, spacing_mm in zip(
            positions_in(source, target), source.shape_zyx, source.spacing_zyx_mm, strict=True
        )
    ]


def resample(values: Tensor, source: Grid, target: Grid, blur_mm: float = 0.0) -> Tensor:
    """Resample (..., z, y, x) floats. Beyond the source's edge, its last value repeats."""
    return apply_per_axis(values, resampling_matrices(source, target, blur_mm, values.device))


def resample_scan(
    values: NDArray[np.generic],
    source: Grid,
    target: Grid,
    *,
    blur_mm: float,
    limits: tuple[float, float],
    device: torch.device,
) -> Tensor:
    """Resample a full-size array of any type, clipped to `limits` first."""
    matrices = resampling_matrices(source, target, blur_mm, device)
    used = Box.around_indices([matrix.any(0).nonzero().flatten().tolist() for matrix in matrices])
    along_z, along_y, along_x = (
        matrix[:, span].contiguous() for matrix, span in zip(matrices, used, strict=True)
    )
    slabs = torch.from_numpy(values[used]).split(SLAB_SLICES)
    planes = torch.cat(
        [along_y @ slab.to(device, torch.float32, copy=True).clamp_(*limits) @ along_x.T for slab in slabs]
    )
    return apply_along(planes, along_z, 0)


def nearest_indices(source: Grid, target: Grid) -> list[NDArray[np.int64]]:
    """Return, for each axis, the source plane nearest to every target plane."""
    return [
        positions.round().clamp(0, count - 1).long().numpy()
        for positions, count in zip(positions_in(source, target), source.shape_zyx, strict=True)
    ]


def resample_labels(labels: Labels, source: Grid, target: Grid) -> Labels:
    z, y, x = nearest_indices(source, target)
    return labels.take(x, 2).take(y, 1).take(z, 0)
