"""The images of a series that one of its stacks leaves out, and what that means for the stack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

from analyzers.dicom.images import find_difference
from analyzers.dicom.layout import Layout
from analyzers.dicom.passes import Heights

_JOIN_MM = 10  # passes that overlap by more, or lie further apart, are separate scans


@dataclass(frozen=True)
class Change:
    """A place where a series goes on with another reconstruction, so that no stack spans it."""

    z: int  # the stack's slice beside it
    what: str  # "pixel size (0.977 mm and 0.879 mm)"


def describe_omissions(
    label: str, layout: Layout, own: Heights, strays: Sequence[Heights], non_axial: Sequence[str]
) -> Iterator[str]:
    """Yield a sentence for each cause.

    `strays` are the passes too short for a volume. `non_axial` has a reason for each image that is no slice.
    """
    usual, placed = layout.images[0], set(layout.images)
    causes = Counter(reason.removeprefix("It is ").removeprefix("Its images have ") for reason in non_axial)
    causes["a position far from the other slices, or between them."] = len(own.keys() - placed)
    for other in strays:
        what = find_difference(usual.slice, next(iter(other)).slice)
        causes[f"a different {what}." if what else "a different acquisition."] += len(other)
    for cause, count in (+causes).most_common():
        images, were = ("1 image", "was") if count == 1 else (f"{count} images", "were")
        yield f"{images} of {label} {were} left out: {cause}"


def find_changes(layout: Layout, passes: Sequence[Heights]) -> Iterator[Change]:
    """Find the slices beyond which the stack has nothing, and the series has a different reconstruction."""
    present = {z for z, frame in enumerate(layout.frames) if frame}
    ends = [(z, way) for z in sorted(present) for way in (-1, 1) if z + way not in present]
    reach = ceil(_JOIN_MM / layout.grid.spacing_zyx_mm[0])
    for other in passes:
        if not (what := find_difference(layout.images[0].slice, next(iter(other)).slice)):
            continue
        indices = layout.grid.to_index_zyx([image.position_lps_mm for image in other])
        zs = set(map(round, indices[:, 0].tolist()))
        if len(zs & present) <= reach:
            yield from (Change(z, what) for z, way in ends if any(0 < way * (at - z) <= reach for at in zs))
