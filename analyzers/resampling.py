"""Resampling between grids that share their axes, as one matrix product per axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, floor

import numpy as np
import torch
from torch import Tensor

from analyzers.geometry import Box, Grid, Source, Volume

SLAB_SLICES = 8  # scans are processed in slabs that fit the CPU cache, so none is copied whole as floats
_BLUR_REACH = 4  # in sigmas; a Gaussian's denormal tails are slow
_BLOCK_PLANES = 24


@dataclass(frozen=True)
class DeviceVolume:
    """A `Volume` on the device that analyses it. On the CPU, the two share their memory."""

    hu: Tensor  # int16
    grid: Grid
    source: Source

    @classmethod
    def of(cls, volume: Volume, device: torch.device) -> "DeviceVolume":
        return cls(torch.from_numpy(volume.hu).to(device), volume.grid, volume.source)

    def crop(self, box: Box) -> "DeviceVolume":
        return DeviceVolume(self.hu[box], self.grid.crop(box), self.source)

    def on_host(self) -> Volume:
        return Volume(self.hu.cpu().numpy(), self.grid, self.source)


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


def positions_in(source: Grid, target: Grid, device: torch.device | None = None) -> list[Tensor]:
    """Return, for each axis, the fractional source index of every target plane."""
    first = source.to_index_zyx(target.origin_lps_mm)
    steps = np.divide(target.spacing_zyx_mm, source.spacing_zyx_mm)
    return [
        (start + step * torch.arange(count, dtype=torch.float64, device=device)).float()
        for start, step, count in zip(first, steps, target.shape_zyx, strict=True)
    ]


def interpolation_matrix(positions: Tensor, count: int, blur: float = 0.0) -> Tensor:
    """Return weights that blur `count` samples, with a sigma of `blur` samples, and interpolate linearly."""
    samples = torch.arange(count, dtype=torch.float32, device=positions.device)
    weights = (1 - (positions.clamp(0, count - 1)[:, None] - samples).abs()).clamp(min=0)
    if blur == 0:
        return weights
    distance = ((samples[:, None] - samples) / blur).abs().clamp(max=_BLUR_REACH)
    gaussian = torch.exp(-0.5 * distance.square()) * (distance < _BLUR_REACH)
    return weights @ (gaussian / gaussian.sum(1, keepdim=True))


def blur(values: Tensor, sigma_voxels: float | Sequence[float]) -> Tensor:
    """Apply a Gaussian to (..., z, y, x) floats, with one sigma or with one for each axis."""
    sigmas = np.broadcast_to(sigma_voxels, 3).tolist()
    for axis, (count, sigma) in enumerate(zip(values.shape[-3:], sigmas, strict=True)):
        values = _axis_resampler(0, 1, count, count, sigma, values.device)(values, axis)
    return values


def resampling_matrices(source: Grid, target: Grid, blur_mm: float, device: torch.device) -> list[Tensor]:
    return [
        interpolation_matrix(positions, count, blur_mm / spacing_mm)
        for positions, count, spacing_mm in zip(
            positions_in(source, target, device), source.shape_zyx, source.spacing_zyx_mm, strict=True
        )
    ]


class _AxisResampler:
    """An interpolation matrix, kept as blocks along its diagonal: skipping its zeros is much faster."""

    def __init__(
        self, first: float, step: float, outputs: int, inputs: int, blur: float, device: torch.device
    ) -> None:
        def span(low: int, high: int) -> slice:
            start, stop = (min(max(first + step * each, 0), inputs - 1) for each in (low, high - 1))
            reach = ceil(_BLUR_REACH * blur)
            return slice(max(floor(start) - reach, 0), min(ceil(stop) + reach + 1, inputs))

        self.used, self.growth = span(0, outputs), outputs / inputs
        start, count = self.used.start, self.used.stop - self.used.start
        positions = (first - start + step * torch.arange(outputs, dtype=torch.float64, device=device)).float()
        matrix = interpolation_matrix(positions, count, blur)
        rows = _BLOCK_PLANES if step * _BLOCK_PLANES + 2 * _BLUR_REACH * blur < count / 2 else outputs
        self._blocks = []
        for row in range(0, outputs, rows):
            columns = span(row, min(row + rows, outputs))
            block = matrix[row : row + rows, columns.start - start : columns.stop - start].contiguous()
            self._blocks.append((columns.start, block))

    def __call__(self, values: Tensor, axis: int, first_plane: int = 0) -> Tensor:
        """`values` may leave out the planes before `first_plane`, if none of those is used."""
        parts = [
            apply_along(values.narrow(axis - 3, start - first_plane, block.shape[1]), block, axis)
            for start, block in self._blocks
        ]
        return torch.cat(parts, axis - 3) if len(parts) > 1 else parts[0]


_axis_resampler = lru_cache(64)(_AxisResampler)


def _axis_resamplers(
    source: Grid, target: Grid, blur_mm: float, device: torch.device
) -> list[_AxisResampler]:
    axes = zip(
        source.to_index_zyx(target.origin_lps_mm).round(6).tolist(),
        *(source.spacing_zyx_mm, target.spacing_zyx_mm, source.shape_zyx, target.shape_zyx),
        strict=True,
    )
    return [
        _axis_resampler(first, to_mm / from_mm, outputs, inputs, blur_mm / from_mm, device)
        for first, from_mm, to_mm, inputs, outputs in axes
    ]


def resample(values: Tensor, source: Grid, target: Grid, blur_mm: float = 0.0) -> Tensor:
    """Resample (..., z, y, x) floats. Beyond the source's edge, its last value repeats."""
    resamplers = _axis_resamplers(source, target, blur_mm, values.device)
    for axis in sorted((2, 1, 0), key=lambda axis: resamplers[axis].growth):
        values = resamplers[axis](values, axis)
    return values


def resample_scan(
    values: Tensor, source: Grid, target: Grid, *, blur_mm: float, limits: tuple[float, float]
) -> Tensor:
    """Resample a full-size volume of any type, clipped to `limits` first."""
    along_z, along_y, along_x = _axis_resamplers(source, target, blur_mm, values.device)
    used = Box(along_z.used, along_y.used, along_x.used)
    scan = values[used]
    planes = torch.empty(len(scan), *target.shape_zyx[1:], device=values.device)
    for slab, resampled in zip(scan.split(SLAB_SLICES), planes.split(SLAB_SLICES), strict=True):
        clipped = slab.to(torch.float32, copy=True).clamp_(*limits)
        resampled.copy_(along_x(along_y(clipped, 1, used.y.start), 2, used.x.start))
    return along_z(planes, 0, used.z.start)


def nearest_indices(source: Grid, target: Grid, device: torch.device | None = None) -> list[Tensor]:
    """Return, for each axis, the source plane nearest to every target plane."""
    return [
        positions.round().clamp(0, count - 1).long()
        for positions, count in zip(positions_in(source, target, device), source.shape_zyx, strict=True)
    ]


def resample_labels(labels: Tensor, source: Grid, target: Grid) -> Tensor:
    indices = nearest_indices(source, target, labels.device)
    # Picking along x is by far the slowest, so do it while the volume is smallest.
    for axis in (2, 1, 0) if len(indices[2]) > labels.shape[2] else (0, 1, 2):
        labels = labels.index_select(axis, indices[axis])
    return labels
