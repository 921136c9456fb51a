"""Connected components and a seeded watershed, in torch so that a scan need not leave the GPU.

Neighbours share a face. Both work on a graph, and merge its nodes in a few rounds of whole-array operations.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from analyzers.geometry import Box
from analyzers.masks import flat_indices

# An edge's sort key packs the heights of its two voxels and its own index into 63 bits.
_HEIGHT_BITS, _INDEX_BITS = 17, 29


class Components:
    """The connected parts of a mask, numbered from 0. They are held as runs of voxels along x."""

    def __init__(self, mask: Tensor, *, by_slice: bool = False) -> None:
        self.shape, flat = mask.shape, _with_gaps(mask)
        self._starts, self._stops = (flat_indices(flat[1:] ^ flat[:-1]) + 1).view(-1, 2).T.contiguous()
        row = self.shape[2] + 1
        steps = [row] if by_slice else [row, row * (self.shape[1] + 1)]
        # Of two runs that touch, one starts beside the other, so only the starts need to be looked up.
        beside = torch.cat([self._starts + sign * step for step in steps for sign in (1, -1)])
        found = (torch.searchsorted(self._starts, beside, right=True) - 1).clamp_(min=0)
        touching = flat_indices((self._starts[found] <= beside) & (beside < self._stops[found]))
        runs = torch.arange(len(self._starts), device=mask.device)
        roots = _merged(runs.clone(), runs.repeat(2 * len(steps))[touching], found[touching])
        is_root = roots == runs
        self._of_run, self._count = (is_root.cumsum(0) - 1)[roots], int(is_root.sum())
        self.sizes = self._sum(self._stops - self._starts)  # in voxels

    def voxels_in(self, mask: Tensor) -> Tensor:
        """Return how many voxels of each component lie in a mask, which is broadcast to their shape."""
        before = _with_gaps(mask.expand(self.shape)).cumsum(0, dtype=torch.int32)
        return self._sum((before[self._stops - 1] - before[self._starts - 1]).long())

    def fraction_in(self, mask: Tensor) -> Tensor:
        return self.voxels_in(mask) / self.sizes

    def mask(self, chosen: Tensor | int) -> Tensor:
        """Return the voxels of one component, or of those for which `chosen` is true."""
        is_chosen = (self._of_run == chosen if isinstance(chosen, int) else chosen[self._of_run]).char()
        depth, height, width = self.shape
        changes = is_chosen.new_zeros(depth * (height + 1) * (width + 1))
        changes[self._starts], changes[self._stops] = is_chosen, -is_chosen
        return changes.cumsum_(0).view(depth, height + 1, width + 1)[:, :-1, 1:].bool()

    def largest_first(self, chosen: Tensor) -> list[int]:
        numbers = flat_indices(chosen)
        return numbers[self.sizes[numbers].argsort(descending=True, stable=True)].tolist()

    def box(self, number: int) -> Box:
        lows, highs = (corner[number].tolist() for corner in self.corners)
        return Box(*map(slice, lows, highs))

    @cached_property
    def corners(self) -> tuple[Tensor, Tensor]:
        """The (components, 3) starts and stops of the bounding boxes."""
        rows, height = self._starts // (self.shape[2] + 1), self.shape[1] + 1
        z, y, x = rows // height, rows % height, self._starts - rows * (self.shape[2] + 1) - 1
        ends = torch.stack([z, y, x], 1), torch.stack([z + 1, y + 1, x + self._stops - self._starts], 1)
        numbers, empty = self._of_run[:, None].expand(-1, 3), z.new_zeros(self._count, 3)
        lows, highs = (
            empty.scatter_reduce(0, numbers, each, how, include_self=False)
            for each, how in zip(ends, ("amin", "amax"), strict=True)
        )
        return lows, highs

    def _sum(self, by_run: Tensor) -> Tensor:
        return by_run.new_zeros(self._count).index_add_(0, self._of_run, by_run)


def largest_component(mask: Tensor) -> Tensor:
    components = Components(mask)
    return components.mask(int(components.sizes.argmax())) if len(components.sizes) else mask


def fill_holes_by_slice(mask: Tensor) -> Tensor:
    gaps = Components(~mask, by_slice=True)
    lows, highs = gaps.corners
    is_enclosed = (lows[:, 1:] > 0).all(1) & (highs[:, 1] < mask.shape[1]) & (highs[:, 2] < mask.shape[2])
    return mask | gaps.mask(is_enclosed)


def watershed(hu: Tensor, seeds: Tensor, mask: Tensor) -> Tensor:
    """Grow the labels in `seeds` through a mask, darkest voxels first. A voxel that none reaches stays 0.

    That is the minimum spanning forest from the seeds (Cousty et al. 2009), found by Borůvka's method:
    in each round, every region without a seed joins its neighbour across its lowest edge.
    """
    voxels = flat_indices(mask & ~seeds.bool())
    ends, other_ends, keys, labels = _edges(hu, seeds, mask, voxels)
    nodes, is_free = torch.arange(len(labels), device=hu.device), labels == 0
    roots, no_edge = nodes, torch.iinfo(torch.int64).max
    all_ends, all_other_ends = ends, other_ends
    while len(keys):
        lowest = torch.full_like(nodes, no_edge)
        for each in (ends, other_ends):
            lowest.scatter_reduce_(0, each, keys, "amin")
        joining = flat_indices(is_free & (lowest != no_edge))
        edge = lowest[joining] & (2**_INDEX_BITS - 1)
        across = roots[all_ends[edge]] + roots[all_other_ends[edge]] - joining  # its other end
        is_mutual = is_free[across] & (lowest[across] == lowest[joining])
        parents = roots.index_put([joining], torch.where(is_mutual, across.minimum(joining), across))
        roots = _roots(parents)
        ends, other_ends = (roots.index_select(0, each) for each in (ends, other_ends))
        is_open = is_free.index_select(0, ends) | is_free.index_select(0, other_ends)
        remaining = flat_indices(is_open & (ends != other_ends))
        ends, other_ends, keys = (each.index_select(0, remaining) for each in (ends, other_ends, keys))
    return seeds.flatten().index_put([voxels], labels[roots[: len(voxels)]]).view(seeds.shape)


def _edges(hu: Tensor, seeds: Tensor, mask: Tensor, voxels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each edge's two nodes and its key, and each node's label.

    The nodes are the unlabelled `voxels`, followed by one node for each possible label.
    """
    labels = torch.cat([seeds.new_zeros(len(voxels)), torch.arange(256, device=hu.device).byte()])
    nodes = seeds.flatten().int().add_(len(voxels))
    nodes[voxels] = torch.arange(len(voxels), dtype=torch.int32, device=hu.device)
    heights = (hu.flatten() + 2048).mul_(32).clamp_(0, 2**_HEIGHT_BITS - 1).int()
    free, firsts, seconds = mask & ~seeds.bool(), [], []
    for axis, (count, step) in enumerate(zip(hu.shape, (hu[0].numel(), hu.shape[2], 1), strict=True)):
        (free_a, free_b), (in_a, in_b) = (
            [each.narrow(axis, i, count - 1) for i in (0, 1)] for each in (free, mask)
        )
        is_edge = pad(free_a & in_b | in_a & free_b, [0, 0] * (2 - axis) + [0, 1])
        firsts.append(flat_indices(is_edge))
        seconds.append(firsts[-1] + step)
    pair = torch.cat(firsts), torch.cat(seconds)
    a, b = (heights.index_select(0, each) for each in pair)
    keys = a.maximum(b).long().mul_(2**_HEIGHT_BITS).add_(a.minimum(b)).mul_(2**_INDEX_BITS)
    ends, other_ends = (nodes.index_select(0, each).long() for each in pair)
    return ends, other_ends, keys.add_(torch.arange(len(keys), device=hu.device)), labels


def _with_gaps(mask: Tensor) -> Tensor:
    """Flatten a mask with an empty voxel before each row and an empty row after each slice."""
    return pad(mask, (1, 0, 0, 1)).flatten()


def _merged(parents: Tensor, ends: Tensor, other_ends: Tensor) -> Tensor:
    """Return the lowest node that each node is connected to by the edges."""
    while len(ends):
        parents = _roots(
            parents.scatter_reduce_(0, ends.maximum(other_ends), ends.minimum(other_ends), "amin")
        )
        ends, other_ends = parents.index_select(0, ends), parents.index_select(0, other_ends)
        apart = flat_indices(ends != other_ends)
        ends, other_ends = ends.index_select(0, apart), other_ends.index_select(0, apart)
    return parents


def _roots(parents: Tensor) -> Tensor:
    """Follow each node's parents to the end. Each jump halves the way, and each check waits for a GPU."""
    while True:
        for _ in range(3):
            before, parents = parents, parents.index_select(0, parents)
        if torch.equal(before, parents):
            return parents
