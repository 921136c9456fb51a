"""Morphology and statistics of (z, y, x) masks, on whichever device they are.

Several functions view a mask as bytes, because torch reduces those many times faster than booleans.
"""

import mmap
from collections.abc import Callable, Iterable
from functools import reduce
from math import nan

import torch
from torch import Tensor

from analyzers.geometry import Box


def empty_labels(like: Tensor) -> Tensor:
    """Return zeros for labels on a scan's grid. On the CPU, only the pages that get labels take memory."""
    if like.device != torch.device("cpu"):
        return torch.zeros_like(like, dtype=torch.uint8)
    pages = mmap.mmap(-1, like.numel(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).view(like.shape)


def dilate(mask: Tensor, voxels: int = 1) -> Tensor:
    for _ in range(voxels):
        before, mask = mask, mask.clone()
        for axis, count in enumerate(mask.shape):
            for to, source in ((0, 1), (1, 0)):
                mask.narrow(axis, to, count - 1).bitwise_or_(before.narrow(axis, source, count - 1))
    return mask


def erode(mask: Tensor, voxels: int = 1) -> Tensor:
    return ~dilate(~mask, voxels)


def opened(mask: Tensor, voxels: int = 1) -> Tensor:
    return dilate(erode(mask, voxels), voxels)


def closed(mask: Tensor, voxels: int = 1) -> Tensor:
    return erode(dilate(mask, voxels), voxels)


def from_first(mask: Tensor, axis: int) -> Tensor:
    """Return the voxels at or after the mask's first one, on each line along an axis."""
    return _from_highest_rank(mask, axis, torch.arange(mask.shape[axis], 0, -1, device=mask.device))


def up_to_last(mask: Tensor, axis: int) -> Tensor:
    """Return the voxels at or before the mask's last one, on each line along an axis."""
    return _from_highest_rank(mask, axis, torch.arange(1, mask.shape[axis] + 1, device=mask.device))


def _from_highest_rank(mask: Tensor, axis: int, ranks: Tensor) -> Tensor:
    ranks = ranks.short().view(-1, *[1] * (2 - axis))
    return (mask * ranks).amax(axis, keepdim=True) >= ranks


def flanked(mask: Tensor, axis: int) -> Tensor:
    """Return the voxels that have some of the mask on both sides along an axis."""
    return from_first(mask, axis) & up_to_last(mask, axis)


def over_windows(values: Tensor, sizes_zyx: Iterable[int], combine: Callable[..., Tensor]) -> Tensor:
    """Apply a function such as `torch.add` over an odd-sized box around each voxel. Edges are mirrored."""
    for axis, size in enumerate(sizes_zyx):
        count = values.shape[axis]
        reach = min(size // 2, count)
        before, after = (values.narrow(axis, start, reach).flip(axis) for start in (0, count - reach))
        padded = torch.cat([before, values, after], axis)
        values = padded.narrow(axis, 0, count).clone()
        for shift in range(1, 2 * reach + 1):
            combine(values, padded.narrow(axis, shift, count), out=values)
    return values


def window_sums(values: Tensor, size: int) -> Tensor:
    """Return the sum over a cube around each voxel. For a mask, that is a count."""
    return over_windows(values.short() if values.dtype == torch.bool else values, [size] * 3, torch.add)


def has_label(labels: Tensor, wanted: Iterable[int]) -> Tensor:
    return reduce(torch.bitwise_or, (labels == label for label in wanted))


def count(mask: Tensor) -> int:
    return int(mask.count_nonzero())


def is_empty(mask: Tensor) -> bool:
    return not (mask.numel() and mask.view(torch.uint8).amax())


def plane_counts(mask: Tensor, axis: int) -> Tensor:
    """Return the number of voxels in each plane across an axis."""
    first, second = (other for other in range(3) if other != axis)
    return mask.view(torch.uint8).sum(first, dtype=torch.int16).sum(second - 1)


def box_around(mask: Tensor) -> Box:
    """Return the smallest box that contains a mask or a label volume, which must not be empty."""
    values = mask.view(torch.uint8)
    projection = values.amax(0)
    profiles = torch.cat([values.amax((1, 2)), projection.amax(1), projection.amax(0)]).cpu()
    return Box.around_indices([each.nonzero()[:, 0].tolist() for each in profiles.split(list(mask.shape))])


def flat_indices(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]


def values_in(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values[mask]`, in half the time."""
    return values.flatten().index_select(0, flat_indices(mask))


def percentile(values: Tensor, pct: float) -> float:
    """Return the value with the nearest rank, or NaN if there is none."""
    return float(values.kthvalue(round(pct / 100 * (len(values) - 1)) + 1).values) if len(values) else nan


def median_in(values: Tensor, mask: Tensor) -> float:
    return percentile(values_in(values, mask), 50)


def plane_percentile(mask: Tensor, axis: int, pct: float) -> int:
    """Return the first plane across an axis by which this percentage of the mask's voxels is reached."""
    below = plane_counts(mask, axis).cumsum(0)
    return count(100 * below < pct * below[-1].double())
