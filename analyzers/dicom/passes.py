"""One series parted into its passes over the patient, without repeated images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from analyzers.dicom.images import Image, are_alike, grid_axes
from analyzers.dicom.repeats import Repeats
from analyzers.dicom.spacing import MIN_SLICES, SAME_POSITION_MM

Key = Callable[[Image], Any]
Heights = dict[Image, float]  # millimetres along the slice normal, in ascending order

# Images that differ in one of these, and cover the same anatomy, belong to different passes.
_MARKS: tuple[Key, ...] = (
    lambda image: image.slice.technique.thickness_mm or 0.0,
    lambda image: image.slice.acquisition,
)
# These may differ on every image and mean nothing, so they count only where they part a series cleanly.
_HINTS: tuple[Key, ...] = (
    lambda image: image.instance.sop_instance_uid if image.slice.number else "",
    lambda image: image.slice.technique.frame_of_reference_uid,
    lambda image: image.slice.acquired_at,
    lambda image: (image.slice.instance_number, image.index),
)


def find_passes(images: Sequence[Image], repeats: Repeats) -> Iterator[Heights]:
    """Yield the passes. One that still holds two images at a position could not be parted."""
    for alike in _by_reconstruction(images):
        normal = grid_axes(alike[0].slice.plane)[0]
        along = (np.array([image.position_lps_mm for image in alike]) @ normal).tolist()
        heights = dict(sorted(zip(alike, along, strict=True), key=lambda pair: pair[1]))
        for marked in _part_by_marks(heights, _MARKS):
            yield from _part_by_hints(_without_copies(marked, repeats))


def coinciding(heights: Heights) -> Iterator[tuple[Image, Image]]:
    return ((a, b) for a, b in pairwise(heights) if heights[b] - heights[a] < SAME_POSITION_MM)


def _by_reconstruction(images: Sequence[Image]) -> list[list[Image]]:
    groups: list[list[Image]] = []
    for image in images:
        # The search is bounded, since a rotating view has a plane for each image.
        group = next((group for group in groups[-64:] if are_alike(group[0].slice, image.slice)), None)
        if group is None:
            groups.append(group := [])
        group.append(image)
    return groups


def _part_by_marks(heights: Heights, marks: Sequence[Key]) -> list[Heights]:
    if not marks or not _overlaps_itself(heights):
        return [heights]
    return [finer for part in _chain(heights, marks[0]) for finer in _part_by_marks(part, marks[1:])]


def _part_by_hints(heights: Heights) -> list[Heights]:
    for hint in _HINTS if _overlaps_itself(heights) else ():
        parts = _chain(heights, hint)
        are_whole = all(len(part) >= MIN_SLICES and not any(coinciding(part)) for part in parts)
        if are_whole and _interleave(parts, heights):
            return parts
    return [heights]


def _interleave(parts: list[Heights], whole: Heights) -> bool:
    """Passes cover the same ground, which stretches of one oddly numbered pass do not."""
    order = {image: number for number, part in enumerate(parts) for image in part}
    return any(coinciding(whole)) or sum(order[a] != order[b] for a, b in pairwise(whole)) >= MIN_SLICES


def _overlaps_itself(heights: Heights) -> bool:
    """Slices that share no tissue are one pass, however they are numbered."""
    return any(
        heights[b] - heights[a] < 0.9 * (a.slice.technique.thickness_mm or np.inf)
        for a, b in pairwise(heights)
    )


def _chain(heights: Heights, key: Key) -> list[Heights]:
    """Join blocks of equal key in order, and begin a new pass where a block returns to scanned ground.

    A step-and-shoot scan has an acquisition number for each rotation, and is one pass.
    """
    blocks: defaultdict[Any, list[Image]] = defaultdict(list)
    for image in heights:
        blocks[key(image)].append(image)
    parts: list[list[Image]] = []
    low, high = -np.inf, np.inf
    for _, block in sorted(blocks.items()):
        first, last = heights[block[0]], heights[block[-1]]
        if first < high + SAME_POSITION_MM and last > low - SAME_POSITION_MM:
            parts.append([])
            low, high = first, last
        parts[-1] += block
        low, high = min(low, first), max(high, last)
    return [{image: heights[image] for image in sorted(part, key=heights.__getitem__)} for part in parts]


def _without_copies(heights: Heights, repeats: Repeats) -> Heights:
    """Drop repeats under new UIDs. If any differ, keep all: two passes may agree on a slice of air."""
    pairs = list(coinciding(heights))
    if not all(repeats.are_same(a, b) for a, b in pairs):
        return heights
    copies = {copy for _, copy in pairs}
    return {image: height for image, height in heights.items() if image not in copies}
