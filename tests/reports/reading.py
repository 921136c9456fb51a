"""Helpers that read rendered objects back, as a receiver would."""

from io import BytesIO
from itertools import combinations

import highdicom
import numpy as np
from pydicom import dcmread


def as_file(rendered):
    file = BytesIO()
    rendered.write(file)
    file.seek(0)
    return file


def datasets(rendering, name_starts=""):
    return [dcmread(as_file(one)) for one in rendering.objects if one.name.startswith(name_starts)]


def read_sr(rendering):
    return highdicom.sr.srread(as_file(next(one for one in rendering.objects if one.kind == "sr")))


def read_segs(rendering):
    return [highdicom.seg.segread(as_file(one)) for one in rendering.objects if one.kind == "seg"]


def overlapping_texts(drawn):
    return [
        (text, other)
        for (text, a), (other, b) in combinations(drawn, 2)
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
    ]


def write_objects(rendering, folder):
    paths = [folder / f"{one.name}.dcm" for one in rendering.objects]
    for one, path in zip(rendering.objects, paths, strict=True):
        with path.open("wb") as file:
            one.write(file)
    return paths


def pixel_lps_mm(position, orientation, spacing, row, column):
    """PS3.3 C.7.6.2.1.1, for arrays of pixels."""
    along_row, along_column = np.reshape(np.array(orientation, float), (2, 3))
    return (
        np.array(position)
        + np.outer(column, along_row) * spacing[1]
        + np.outer(row, along_column) * spacing[0]
    )


def labels_from_seg(seg, grid):
    """Rebuild a label map from the SEG's own geometry, without looking at its source images."""
    shared, labels = seg.SharedFunctionalGroupsSequence[0], np.zeros(grid.shape_zyx, np.uint8)
    orientation = shared.PlaneOrientationSequence[0].ImageOrientationPatient
    spacing = shared.PixelMeasuresSequence[0].PixelSpacing
    for groups, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        index = grid.to_index_zyx(pixel_lps_mm(position, orientation, spacing, *np.nonzero(pixels)))
        assert np.allclose(index, index.round(), atol=1e-4)
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        labels[tuple(index.round().astype(int).T)] = number
    return labels


def texts(drawn):
    return [text for text, _ in drawn]


def page_text(drawn):
    return " ".join(texts(drawn))


def has_colour(pixels, colour_rgb):
    return (np.asarray(pixels) == colour_rgb).all(axis=-1)


def size_of(mask):
    return np.ptp(np.argwhere(mask), axis=0) + 1
