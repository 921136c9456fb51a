"""A stack's pixels, read into a volume."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from analyzers.dicom.decoding import Words, read_frames
from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.hounsfield import to_hounsfield, why_implausible
from analyzers.dicom.images import Image
from analyzers.dicom.stacks import Stack
from analyzers.errors import UnfitInputError
from analyzers.geometry import Hounsfield, PlaneOrder
from analyzers.volumes import Volume

_THREADS = min(os.cpu_count() or 1, 16)


def read_volume(stack: Stack) -> Volume:
    """Return the stack in HU on its grid, or raise `UnfitInputError`."""
    if stack.defect:
        raise UnfitInputError(stack.defect)
    hu = np.empty(stack.grid.shape_zyx, np.int16)
    places: defaultdict[Image, list[int]] = defaultdict(list)
    for z, image in enumerate(stack.images):
        places[image].append(z)
    with without_pydicom_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[None]] = deque()
        for image, decode in _read(list(places)):
            pending.append(pool.submit(_place, image, decode, hu, places[image]))
            if len(pending) > 4 * _THREADS:  # or the files would pile up in memory
                pending.popleft().result()
        for future in pending:
            future.result()
    if reason := why_implausible(hu):
        raise UnfitInputError(reason)
    return Volume(hu, stack.grid, stack.source)


def _read(images: list[Image]) -> Iterator[tuple[Image, Callable[[], Words]]]:
    by_file: defaultdict[Path, dict[int, Image]] = defaultdict(dict)
    for image in images:
        by_file[image.instance.path][image.index] = image
    for frames in by_file.values():
        for index, decode in read_frames(next(iter(frames.values())).instance, frames):
            yield frames[index], decode


def _place(image: Image, decode: Callable[[], Words], hu: Hounsfield, zs: list[int]) -> None:
    words = PlaneOrder.of(image.slice.plane.orientation).to_grid(decode())
    plane = to_hounsfield(np.asarray(words, np.uint16), image.slice.encoding, out=hu[zs[0]])
    hu[zs[1:]] = plane
