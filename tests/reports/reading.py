"""Rendered objects as a receiver gets them."""

from io import BytesIO
from itertools import combinations

import highdicom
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


def overlapping(drawn):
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
