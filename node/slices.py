"""The file in which a worker keeps a result's scans and label maps, for the console's slice viewer.

Each layer has one byte for each voxel, and is cut into cubes that are compressed one by one. So a slice in
any plane is read from a small part of the file. The file has a line of JSON (`SliceIndex`), the offset of
each cube and of the end of the last, and then the cubes: by layer, then from the head, front and right.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from math import ceil, prod
from pathlib import Path
from typing import TypedDict

import numpy as np
from imagecodecs import zstd_decode, zstd_encode

from analyzers.cores import thread_limit
from analyzers.geometry import Grid, Labels, Volume
from analyzers.results import Findings, LabelMap, Result
from sr_templates.pages.ct_images import WindowHu, apply_window
from sr_templates.report import apply_palette
from sr_templates.types import Palette

CUBE_VOXELS = 32  # along each edge
_OFFSET = np.dtype("<u8")

_ReadSlab = Callable[[range], Labels]  # gives a layer's values in these slices of the grid


class LegendEntry(TypedDict):
    label: str
    values: list[int]
    colour: str  # "#rrggbb"


class Layer(TypedDict):
    title: str
    legend: list[LegendEntry] | None  # None for a scan, whose values are grey levels


class SliceIndex(TypedDict):
    shape_zyx: tuple[int, int, int]  # unlike on a `Grid`, z runs from the head to the feet
    spacing_zyx_mm: tuple[float, float, float]
    window_hu: WindowHu
    layers: list[Layer]


def encode_slices(result: Result, palette: Palette) -> list[bytes]:
    """Return the parts of a result's file, or none if it has no volume to show."""
    if not (findings := result.findings):
        return []
    grid, layers = findings.reference.grid, list(_layers(result, findings, palette))
    depth = grid.shape_zyx[0]
    slabs = [range(max(stop - CUBE_VOXELS, 0), stop) for stop in range(depth, 0, -CUBE_VOXELS)]
    with ThreadPoolExecutor(thread_limit()) as pool:
        encoded = [pool.submit(_encode_cubes, read, zs) for _, read in layers for zs in slabs]
    cubes = [cube for slab in encoded for cube in slab.result()]
    index = SliceIndex(
        shape_zyx=grid.shape_zyx,
        spacing_zyx_mm=grid.spacing_zyx_mm,
        window_hu=result.window_hu,
        layers=[layer for layer, _ in layers],
    )
    offsets = np.cumsum([0, *map(len, cubes)], dtype=_OFFSET)
    return [json.dumps(index, default=np.generic.item).encode() + b"\n", offsets.tobytes(), *cubes]


def _encode_cubes(read: _ReadSlab, zs: range) -> list[bytes]:
    """A cube of zeros takes no bytes."""
    slab = read(zs)[::-1]
    projection = slab.max(0)
    spans = (
        [slice(at, at + CUBE_VOXELS) for at in range(0, count, CUBE_VOXELS)] for count in projection.shape
    )
    return [
        bytes(zstd_encode(slab[:, ys, xs].tobytes(), level=1))
        if np.count_nonzero(projection[ys, xs])
        else b""
        for ys, xs in product(*spans)
    ]


def _layers(result: Result, findings: Findings, palette: Palette) -> Iterator[tuple[Layer, _ReadSlab]]:
    reference, second = findings.reference, findings.second_scan
    roles = (role for role, source in result.inputs.items() if source == reference.source)
    scans = {next(roles, "scan").capitalize(): reference}
    if second and second.aligned:
        scans[f"{second.title}, aligned"] = second.aligned
    for title, scan in scans.items():
        yield Layer(title=title, legend=None), partial(_grey_levels, scan, reference.grid, result.window_hu)
    for label_map in findings.label_maps:
        legend = _legend(apply_palette(label_map, palette))
        yield Layer(title=label_map.title, legend=legend), partial(_labels, label_map)


def _labels(label_map: LabelMap, zs: range) -> Labels:
    return label_map.labels[zs.start : zs.stop].astype(np.uint8, copy=False)


def _grey_levels(scan: Volume, grid: Grid, window_hu: WindowHu, zs: range) -> Labels:
    """The scan may cover only a box of the grid. The rest is black."""
    levels = np.zeros((len(zs), *grid.shape_zyx[1:]), np.uint8)
    first_z, y, x = grid.to_index_zyx(scan.grid.origin_lps_mm).round().astype(int)
    depth, height, width = scan.hu.shape
    for z, target in zip(zs, levels[:, y : y + height, x : x + width], strict=True):
        if 0 <= z - first_z < depth:
            target[:] = np.asarray(apply_window(scan.hu[z - first_z], window_hu))
    return levels


def _legend(label_map: LabelMap) -> list[LegendEntry]:
    """Where segments overlap, the last one is shown, as on the report pages."""
    on_top = {value: segment for segment in label_map.segments for value in segment.labels}
    return [
        LegendEntry(label=segment.label, values=values, colour=f"#{bytes(segment.colour_rgb).hex()}")
        for segment in label_map.segments
        if (values := [value for value in segment.labels if on_top[value] is segment])
    ]


def read_index(path: Path) -> SliceIndex:
    with path.open("rb") as file:
        index: SliceIndex = json.loads(file.readline())
    return index


def read_slice(path: Path, layer: int, axis: int, position: int) -> Labels:
    """Return a slice across z, y or x (axis 0, 1 or 2). Raise `IndexError` if there is no such slice."""
    with path.open("rb") as file:
        index: SliceIndex = json.loads(file.readline())
        shape, layers = index["shape_zyx"], len(index["layers"])
        if not (0 <= layer < layers and 0 <= axis < len(shape) and 0 <= position < shape[axis]):
            raise IndexError(f"There is no slice {position} across axis {axis} of layer {layer}.")
        counts = (layers, *(ceil(count / CUBE_VOXELS) for count in shape))
        offsets = np.frombuffer(file.read((prod(counts) + 1) * _OFFSET.itemsize), _OFFSET)
        first_byte, (slab, depth) = file.tell(), divmod(position, CUBE_VOXELS)
        thickness = min(CUBE_VOXELS, shape[axis] - slab * CUBE_VOXELS)
        plane = np.zeros(np.delete(shape, axis), np.uint8)
        numbers = np.arange(prod(counts)).reshape(counts)[layer].take(slab, axis)
        for place, number in np.ndenumerate(numbers):
            start, end = offsets[number : number + 2].tolist()
            if end > start:
                tile = plane[tuple(slice(at * CUBE_VOXELS, (at + 1) * CUBE_VOXELS) for at in place)]
                file.seek(first_byte + start)
                cube = np.frombuffer(zstd_decode(file.read(end - start)), np.uint8)
                tile[:] = cube.reshape(*tile.shape[:axis], thickness, *tile.shape[axis:]).take(depth, axis)
    return plane
