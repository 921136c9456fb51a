"""Splitting a series into passes, which are separate scans of the patient, and removing duplicates."""

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzers.dicom.decoding import read_ct_frames, to_hounsfield
from analyzers.dicom.instances import Instance, Plane, Slice
from analyzers.errors import UnfitInputError
from analyzers.geometry import Frame, PlaneOrder, Triple

MIN_SLICES = 8  # in a volume
SAME_POSITION_MM = 0.05


@dataclass(frozen=True, slots=True, eq=False)
class SliceImage:
    """An axial slice with a known position, and the file that contains it."""

    instance: Instance
    slice: Slice
    position_lps_mm: Triple

    @property
    def index(self) -> int:
        """The frame's index in its file, from 0."""
        return (self.slice.number or 1) - 1

    @property
    def frame(self) -> Frame:
        uids = self.instance.sop_class_uid, self.instance.sop_instance_uid
        return Frame(self.instance.path, *uids, self.slice.number, self.position_lps_mm)


SplitKey = Callable[[SliceImage], Any]
Pass = dict[SliceImage, float]  # each image's height in mm along the slice normal, in ascending order

# Images that differ in one of these, and cover the same anatomy, belong to different passes.
_STRONG_KEYS: tuple[SplitKey, ...] = (
    lambda image: image.slice.technique.thickness_mm or 0.0,
    lambda image: image.slice.acquisition,
)
# These can differ within one pass, so they are used only if they split a series into complete passes.
_WEAK_KEYS: tuple[SplitKey, ...] = (
    lambda image: image.instance.sop_instance_uid if image.slice.number else "",
    lambda image: image.slice.technique.frame_of_reference_uid,
    lambda image: image.slice.acquired_at,
    lambda image: (image.slice.instance_number, image.index),
)


def grid_axes(plane: Plane) -> NDArray[np.float64]:
    """Return a Grid's z, y and x axes as rows, made orthonormal to undo rounding in the header."""
    along_row, along_column = np.reshape(plane.orientation, (2, 3))
    transposed = PlaneOrder.of(plane.orientation).transposed
    x, y = (along_column, along_row) if transposed else (along_row, along_column)
    x, y = x * np.sign(x[0]), y * np.sign(y[1])
    z = np.cross(x, y)
    axes = np.array([z, np.cross(z, x), x])
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True) + 0.0)  # adding 0 turns −0 into 0


def find_difference(a: Slice, b: Slice) -> str | None:
    """Return the first difference that prevents two slices from being in one volume, if any."""
    if not _are_close(a.plane.pixel_spacing_mm, b.plane.pixel_spacing_mm):
        sizes = (" × ".join(dict.fromkeys(f"{mm:.3f}" for mm in s.plane.pixel_spacing_mm)) for s in (a, b))
        return f"field of view (pixels of {' and '.join(sorted(sizes))} mm)"
    differences = {
        "matrix": (a.plane.rows, a.plane.columns) != (b.plane.rows, b.plane.columns),
        "orientation": not _are_close(a.plane.orientation, b.plane.orientation),
        "kernel": a.technique.kernel != b.technique.kernel,
        "image type": a.technique.is_original != b.technique.is_original,
        "patient position": a.technique.patient_position != b.technique.patient_position,
    }
    return next((name for name, differs in differences.items() if differs), None)


def _are_close(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    return a == b or all(abs(x - y) < 1e-3 for x, y in zip(a, b, strict=True))


class DuplicateFinder:
    """Compares images by geometry and densities, decoding a file at most once."""

    def __init__(self) -> None:
        self._digests: dict[Path, list[bytes]] = {}

    def are_same(self, a: SliceImage, b: SliceImage) -> bool:
        apart_mm = max(abs(x - y) for x, y in zip(a.position_lps_mm, b.position_lps_mm, strict=True))
        if apart_mm >= SAME_POSITION_MM or find_difference(a.slice, b.slice):
            return False
        try:
            are_copies = a.index == b.index and filecmp.cmp(a.instance.path, b.instance.path, shallow=False)
            return are_copies or self._digest(a) == self._digest(b)
        except (UnfitInputError, OSError):
            return False

    def without_resent(self, images: Sequence[SliceImage]) -> tuple[list[SliceImage], SliceImage | None]:
        """Drop resent copies. Also return the first image that shares a UID with a different image."""
        kept: dict[tuple[str, int], SliceImage] = {}
        conflicting: list[SliceImage] = []
        for image in images:
            first = kept.setdefault((image.instance.sop_instance_uid, image.index), image)
            if first is not image and (conflicting or not self.are_same(first, image)):
                conflicting.append(image)
        return [*kept.values(), *conflicting], next(iter(conflicting), None)

    def _digest(self, image: SliceImage) -> bytes:
        file = image.instance
        if file.path not in self._digests:
            self._digests[file.path] = [
                hashlib.sha256(to_hounsfield(words, file.slices[index].encoding).data).digest()
                for index, words in read_ct_frames(file, range(len(file.slices)))
            ]
        return self._digests[file.path][image.index]


def find_passes(images: Sequence[SliceImage], duplicates: DuplicateFinder) -> Iterator[Pass]:
    """Yield the passes. If one still has two images at a position, nothing told them apart."""
    for group in _group_by_reconstruction(images):
        normal = grid_axes(group[0].slice.plane)[0]
        along = (np.array([image.position_lps_mm for image in group]) @ normal).tolist()
        heights = dict(sorted(zip(group, along, strict=True), key=lambda pair: pair[1]))
        for part in _split_by_strong_keys(heights, _STRONG_KEYS):
            yield from _split_by_weak_keys(_without_copies(part, duplicates))


def coinciding(heights: Pass) -> Iterator[tuple[SliceImage, SliceImage]]:
    """Yield the pairs of images that lie at the same height."""
    return ((a, b) for a, b in pairwise(heights) if heights[b] - heights[a] < SAME_POSITION_MM)


def _group_by_reconstruction(images: Sequence[SliceImage]) -> list[list[SliceImage]]:
    groups: list[list[SliceImage]] = []
    for image in images:
        # Search recent groups only, since a rotating view has a different plane in every image.
        group = next((each for each in groups[-64:] if not find_difference(each[0].slice, image.slice)), None)
        if group is None:
            groups.append(group := [])
        group.append(image)
    return groups


def _split_by_strong_keys(heights: Pass, keys: Sequence[SplitKey]) -> list[Pass]:
    if not keys or not _overlaps_itself(heights):
        return [heights]
    parts = _split_by_key(heights, keys[0])
    return [finer for part in parts for finer in _split_by_strong_keys(part, keys[1:])]


def _split_by_weak_keys(heights: Pass) -> list[Pass]:
    for key in _WEAK_KEYS if _overlaps_itself(heights) else ():
        parts = _split_by_key(heights, key)
        are_complete = all(len(part) >= MIN_SLICES and not any(coinciding(part)) for part in parts)
        if are_complete and _are_interleaved(parts, heights):
            return parts
    return [heights]


def _are_interleaved(parts: list[Pass], whole: Pass) -> bool:
    """Real passes cover the same anatomy. The sections of one oddly numbered pass do not."""
    order = {image: number for number, part in enumerate(parts) for image in part}
    return any(coinciding(whole)) or sum(order[a] != order[b] for a, b in pairwise(whole)) >= MIN_SLICES


def _overlaps_itself(heights: Pass) -> bool:
    """Slices that do not overlap are always one pass, however they are numbered."""
    return any(
        heights[b] - heights[a] < 0.9 * (a.slice.technique.thickness_mm or np.inf)
        for a, b in pairwise(heights)
    )


def _split_by_key(heights: Pass, key: SplitKey) -> list[Pass]:
    """Group images by key. In key order, a group starts a new pass if it returns to a scanned height.

    So a step-and-shoot scan, which has an acquisition number for each rotation, stays one pass.
    """
    groups: defaultdict[Any, list[SliceImage]] = defaultdict(list)
    for image in heights:
        groups[key(image)].append(image)
    parts: list[list[SliceImage]] = []
    low, high = -np.inf, np.inf
    for _, group in sorted(groups.items()):
        first, last = heights[group[0]], heights[group[-1]]
        if first < high + SAME_POSITION_MM and last > low - SAME_POSITION_MM:
            parts.append([])
            low, high = first, last
        parts[-1] += group
        low, high = min(low, first), max(high, last)
    return [{image: heights[image] for image in sorted(part, key=heights.__getitem__)} for part in parts]


def _without_copies(heights: Pass, duplicates: DuplicateFinder) -> Pass:
    """Drop copies with new UIDs, but only if all pairs match: two passes can agree on a slice of air."""
    pairs = list(coinciding(heights))
    if not all(duplicates.are_same(a, b) for a, b in pairs):
        return heights
    copies = {copy for _, copy in pairs}
    return {image: height for image, height in heights.items() if image not in copies}
