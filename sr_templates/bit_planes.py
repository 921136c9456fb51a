"""A label map as the one-bit frames of a BINARY segmentation."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from analyzers.geometry import Labels, PlaneOrder
from analyzers.results import LabelMap


class BitPlane(NamedTuple):
    segment_number: int  # from 1
    z: int
    bits: Labels  # eight pixels a byte, the first in the lowest bit


def bit_planes(label_map: LabelMap, order: PlaneOrder) -> list[BitPlane]:
    """Return the planes that hold anything, as the source stores its slices, by segment and then by z."""
    planes = [plane for z in range(len(label_map.labels)) for plane in _planes_of_slice(label_map, order, z)]
    if not planes:  # an image needs a frame
        return [BitPlane(1, 0, np.packbits(np.zeros(label_map.labels[0].size, bool)))]
    return sorted(planes, key=lambda plane: plane[:2])


def pixel_stream(planes: Sequence[BitPlane], pixels_per_plane: int) -> list[bytes]:
    """Join planes with no padding between them (PS3.5 8.1.1). Any eight of them end on a whole byte."""
    if pixels_per_plane % 8 == 0:
        return [plane.bits.tobytes() for plane in planes]
    batches = (np.stack([plane.bits for plane in planes[at : at + 8]]) for at in range(0, len(planes), 8))
    pixels = (np.unpackbits(batch, axis=1, count=pixels_per_plane, bitorder="little") for batch in batches)
    return [np.packbits(batch, bitorder="little").tobytes() for batch in pixels]


def _planes_of_slice(label_map: LabelMap, order: PlaneOrder, z: int) -> Iterator[BitPlane]:
    """Pack each label once, and unite packed labels: that is an eighth of the work for each segment."""
    labels = np.ascontiguousarray(order.to_stored(label_map.labels[z]))
    masks = ((label, labels == label) for label in range(1, int(labels.max()) + 1))
    packed = {label: np.packbits(mask, bitorder="little") for label, mask in masks if mask.any()}
    for number, segment in enumerate(label_map.segments, 1):
        if present := [packed[label] for label in segment.labels if label in packed]:
            yield BitPlane(number, z, reduce(np.bitwise_or, present))
