"""A slice together with the file that holds it."""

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


@dataclass(frozen=True, slots=True, eq=False)
class SliceImage:
    instance: Instance
    slice: Slice
    position_lps_mm: Triple

    @property
    def index(self) -> int:
        """Its place among the file's frames."""
        return (self.slice.number or 1) - 1

    @property
    def frame(self) -> Frame:
        file = self.instance
        return Frame(
            file.path, file.sop_class_uid, file.sop_instance_uid, self.slice.number, self.position_lps_mm
        )


def grid_axes(plane: Plane) -> NDArray[np.float64]:
    """Return the z, y and x of a Grid as rows, made square again after the header's rounding."""
    along_row, along_column = np.reshape(plane.orientation, (2, 3))
    transposed = PlaneOrder.of(plane.orientation).transposed
    x, y = (along_column, along_row) if transposed else (along_row, along_column)
    x, y = x * np.sign(x[0]), y * np.sign(y[1])
    z = np.cross(x, y)
    axes = np.array([z, np.cross(z, x), x])
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True) + 0.0)  # adding 0 clears −0


def are_alike(a: Slice, b: Slice) -> bool:
    """Say whether two slices could lie in one volume, allowing for rounding."""
    return find_difference(a, b) is None


def find_difference(a: Slice, b: Slice) -> str | None:
    """Name what keeps two slices out of one volume."""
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


MIN_SLICES = 8


SAME_POSITION_MM = 0.05


# MERGED: Images that a series holds twice.


class DuplicateFinder:
    """Compares images by geometry and densities, decoding a file at most once."""

    def __init__(self) -> None:
        self._digests: dict[Path, list[bytes]] = {}

    def are_same(self, a: SliceImage, b: SliceImage) -> bool:
        apart_mm = max(abs(x - y) for x, y in zip(a.position_lps_mm, b.position_lps_mm, strict=True))
        if apart_mm >= SAME_POSITION_MM or not are_alike(a.slice, b.slice):
            return False
        try:
            are_copies = a.index == b.index and filecmp.cmp(a.instance.path, b.instance.path, shallow=False)
            return are_copies or self._digest(a) == self._digest(b)
        except (UnfitInputError, OSError):
            return False

    def without_resent(self, images: Sequence[SliceImage]) -> tuple[list[SliceImage], SliceImage | None]:
        """Keep one image of each SOP instance. Also return one that has another image's UID, if any."""
        kept: dict[tuple[str, int], SliceImage] = {}
        impostors: list[SliceImage] = []
        for image in images:
            first = kept.setdefault((image.instance.sop_instance_uid, image.index), image)
            if first is not image and (impostors or not self.are_same(first, image)):
                impostors.append(image)
        return [*kept.values(), *impostors], next(iter(impostors), None)

    def _digest(self, image: SliceImage) -> bytes:
        file = image.instance
        if file.path not in self._digests:
            self._digests[file.path] = [
                hashlib.sha256(to_hounsfield(decode(), file.slices[index].encoding).data).digest()
                for index, decode in read_ct_frames(file, range(len(file.slices)))
            ]
        return self._digests[file.path][image.index]


# MERGED: One series parted into its passes over the patient, without repeated images.


Key = Callable[[SliceImage], Any]
Heights = dict[SliceImage, float]  # millimetres along the slice normal, in ascending order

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


def find_passes(images: Sequence[SliceImage], repeats: DuplicateFinder) -> Iterator[Heights]:
    """Yield the passes. One that still holds two images at a position could not be parted."""
    for alike in _by_reconstruction(images):
        normal = grid_axes(alike[0].slice.plane)[0]
        along = (np.array([image.position_lps_mm for image in alike]) @ normal).tolist()
        heights = dict(sorted(zip(alike, along, strict=True), key=lambda pair: pair[1]))
        for marked in _part_by_marks(heights, _MARKS):
            yield from _part_by_hints(_without_copies(marked, repeats))


def coinciding(heights: Heights) -> Iterator[tuple[SliceImage, SliceImage]]:
    return ((a, b) for a, b in pairwise(heights) if heights[b] - heights[a] < SAME_POSITION_MM)


def _by_reconstruction(images: Sequence[SliceImage]) -> list[list[SliceImage]]:
    groups: list[list[SliceImage]] = []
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
    blocks: defaultdict[Any, list[SliceImage]] = defaultdict(list)
    for image in heights:
        blocks[key(image)].append(image)
    parts: list[list[SliceImage]] = []
    low, high = -np.inf, np.inf
    for _, block in sorted(blocks.items()):
        first, last = heights[block[0]], heights[block[-1]]
        if first < high + SAME_POSITION_MM and last > low - SAME_POSITION_MM:
            parts.append([])
            low, high = first, last
        parts[-1] += block
        low, high = min(low, first), max(high, last)
    return [{image: heights[image] for image in sorted(part, key=heights.__getitem__)} for part in parts]


def _without_copies(heights: Heights, repeats: DuplicateFinder) -> Heights:
    """Drop repeats under new UIDs. If any differ, keep all: two passes may agree on a slice of air."""
    pairs = list(coinciding(heights))
    if not all(repeats.are_same(a, b) for a, b in pairs):
        return heights
    copies = {copy for _, copy in pairs}
    return {image: height for image, height in heights.items() if image not in copies}
