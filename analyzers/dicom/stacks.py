"""Finding the axial CT stacks of a study from its headers, and reading a stack into a volume."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from analyzers.cores import thread_limit
from analyzers.dicom.decoding import read_ct_frames, to_hounsfield, why_not_hounsfield, why_undecodable
from analyzers.dicom.headers import without_pydicom_warnings
from analyzers.dicom.image_kinds import Exclusion, slice_exclusion, why_not_ct
from analyzers.dicom.instances import MAX_LONE_SLICES, Instance, Technique
from analyzers.dicom.layout import Layout, ReconstructionChange, describe_omissions, find_changes, lay_out
from analyzers.dicom.passes import MIN_SLICES, DuplicateFinder, Pass, SliceImage, coinciding, find_passes
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study
from analyzers.errors import UnfitInputError
from analyzers.geometry import Grid, Hounsfield, PlaneOrder, Source, Volume
from analyzers.input_checks import why_densities_are_implausible, why_too_large

_MIN_SPACED_STEP_MM = 5.5
_MAX_VOLUME_STEP_MM = 9  # the spaced slices of an HRCT lie 10 mm or more apart
_THREADS = min(thread_limit(), 16)


@dataclass(frozen=True)
class Stack:
    """One pass of axial CT slices. A string is empty if the header does not give it."""

    source: Source
    grid: Grid
    series_number: int | None = None
    description: str = ""
    kernel: str = ""  # several values are joined by backslashes, as in "Br40d\\3"
    thickness_mm: float | None = None  # the largest, if it varies
    patient_position: str = ""
    is_original: bool = True
    is_lossy: bool = False
    age_years: float | None = None
    frame_of_reference_uid: str = ""
    defect: str | None = None  # why it cannot be analysed
    notes: tuple[str, ...] = ()  # sentences for the result, such as which images were left out
    changes: tuple[ReconstructionChange, ...] = ()  # a change within the lungs makes the stack unfit
    images: tuple[SliceImage, ...] = field(default=(), repr=False, compare=False)  # nearest to each z


def is_axial_ct(instance: Instance) -> bool:
    return not why_not_ct(instance) and any(slice_exclusion(image) is None for image in instance.slices)


def find_stacks(study: Study) -> tuple[list[Stack], dict[str, str]]:
    """Return the stacks in order of series number and, by series UID, why other series have none.

    Pixels are read only to compare images that share a UID or a position.
    """
    by_series = _group_by_series(study)
    with without_pydicom_warnings():
        found = {uid: _find_in_series(instances) for uid, instances in sorted(by_series.items())}
        stacks = [stack for stacks in found.values() for stack in stacks]
        unused = {uid: by_series[uid] for uid, stacks in found.items() if not stacks}
        if split_scan := _find_split_scan(unused.values()):
            stack, series_uids = split_scan
            stacks.append(stack)
            unused = {uid: series for uid, series in unused.items() if uid not in series_uids}
    stacks = _with_notes_on_shared_uids(stacks, study)
    passed_over = {uid: _why_passed_over(series) for uid, series in unused.items()}
    return sorted(stacks, key=lambda stack: stack.series_number or 0), passed_over


def find_spaced_stacks(study: Study, min_slices: int) -> Iterator[Stack]:
    """Yield the passes whose slices lie far apart, as in HRCT. Their z axis is not to scale."""
    for _, series in sorted(_group_by_series(study).items()):
        with without_pydicom_warnings():
            duplicates = DuplicateFinder()
            passes = list(find_passes(duplicates.without_resent(_axial_images(series))[0], duplicates))
        for heights in passes:
            images, span_mm = tuple(heights), max(heights.values()) - min(heights.values())
            min_step_mm = max(_MIN_SPACED_STEP_MM, 1.5 * (images[0].slice.technique.thickness_mm or 0))
            if _count_positions(heights) >= min_slices and span_mm > min_step_mm * (len(images) - 1):
                grid = lay_out(heights).grid
                grid = replace(grid, shape_zyx=(len(images), *grid.shape_zyx[1:]))
                too_large = why_too_large(*grid.shape_zyx)
                layout = Layout(grid, images, tuple(image.frame for image in images), too_large)
                yield _make_stack(heights, layout, _first_damage(series))


def read_volume(stack: Stack) -> Volume:
    """Return the stack in HU on its grid, or raise `UnfitInputError`."""
    if stack.defect:
        raise UnfitInputError(stack.defect)
    hu = np.empty(stack.grid.shape_zyx, np.int16)
    parts = np.array_split(np.arange(len(hu)), _THREADS)
    with without_pydicom_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda zs: _read_into(hu, stack.images, zs.tolist()), parts))
    if reason := why_densities_are_implausible(hu):
        raise UnfitInputError(reason)
    return Volume(hu, stack.grid, stack.source)


def _group_by_series(study: Study) -> dict[str, list[Instance]]:
    by_series: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in study.instances:
        by_series[instance.series_uid].append(instance)
    return by_series


def _axial_images(series: Sequence[Instance]) -> list[SliceImage]:
    """Sort by UID, so that results do not depend on file names."""
    images = [
        SliceImage(instance, image, image.position_lps_mm)
        for instance in series
        if not why_not_ct(instance)
        for image in instance.slices
        if image.position_lps_mm and not slice_exclusion(image)
    ]
    return sorted(images, key=lambda image: image.instance.sop_instance_uid)


def _find_in_series(series: Sequence[Instance]) -> list[Stack]:
    duplicates = DuplicateFinder()
    images, conflicting = duplicates.without_resent(_axial_images(series))
    problem = "has the same instance UID as another image, but other pixels or another position"
    conflict = file_message(conflicting.instance.path, problem) if conflicting else None
    passes = list(find_passes(images, duplicates))
    non_axial = [reason for instance in series for reason in _exclusions(instance) if reason]
    volumes = [heights for heights in passes if _count_positions(heights) >= MIN_SLICES]
    short_passes = [heights for heights in passes if _count_positions(heights) < MIN_SLICES]
    stacks = []
    for number, heights in enumerate(volumes, 1):
        layout = lay_out(heights)
        stack = _make_stack(heights, layout, _first_damage(series) or conflict)
        notes = describe_omissions(stack.source.label, layout, heights, short_passes, non_axial)
        stack = replace(stack, notes=tuple(notes), changes=tuple(find_changes(layout, passes)))
        stacks.append(stack if len(volumes) == 1 else _label_as_part(stack, number, volumes))
    return stacks


def _find_split_scan(unused: Iterable[Sequence[Instance]]) -> tuple[Stack, set[str]] | None:
    """Find a scan whose slices were given different series UIDs. Return one unfit stack, and those UIDs."""
    short = [images for series in unused if len(images := _axial_images(series)) < MIN_SLICES]
    passes = find_passes([image for images in short for image in images], DuplicateFinder())
    if not (volumes := list(filter(_is_closely_spaced, passes))):
        return None
    uids = {image.instance.series_uid for heights in volumes for image in heights}
    defect = (
        f"Its {sum(map(len, volumes))} images have {len(uids)} different series UIDs, as after faulty "
        "anonymisation. Export the scan again, with one UID for each series."
    )
    longest = max(volumes, key=len)
    return _make_stack(longest, lay_out(longest), defect), uids


def _is_closely_spaced(heights: Pass) -> bool:
    """Return whether the slices are too many and too close together to be the spaced slices of an HRCT."""
    steps_mm = (above - below for below, above in pairwise(heights.values()))
    return _count_positions(heights) > MAX_LONE_SLICES and median(steps_mm) < _MAX_VOLUME_STEP_MM


def _with_notes_on_shared_uids(stacks: Sequence[Stack], study: Study) -> list[Stack]:
    """A UID in two series needs only a note, since each series is read from its own files."""
    pairs = {(instance.sop_instance_uid, instance.series_uid) for instance in study.instances}
    series_counts = Counter(uid for uid, _ in pairs)
    noted = []
    for stack in stacks:
        uids = {image.instance.sop_instance_uid for image in stack.images}
        if count := sum(series_counts[uid] > 1 for uid in uids):
            images, have = ("1 image", "has") if count == 1 else (f"{count} images", "have")
            note = (
                f"{images} of {stack.source.label} {have} the same instance UID as an image of another "
                "series. The figures are not affected, but a viewer may draw the results on the wrong image."
            )
            stack = replace(stack, notes=(*stack.notes, note))
        noted.append(stack)
    return noted


def _count_positions(heights: Pass) -> int:
    return len(heights) - len(list(coinciding(heights)))


def _first_damage(series: Sequence[Instance]) -> str | None:
    return next((instance.damage for instance in series if instance.damage), None)


def _why_passed_over(series: Sequence[Instance]) -> str:
    reasons = Counter(reason for instance in series for reason in _exclusions(instance))
    commonest = next((reason for reason, _ in reasons.most_common(1)), None)
    if reason := _first_damage(series) or commonest:
        return str(reason)
    if (positions := len({image.position_lps_mm for image in _axial_images(series)})) >= MIN_SLICES:
        return "Its images differ in size, orientation or acquisition, and form no volume."
    found = "1 slice position" if positions == 1 else f"{positions} slice positions"
    return f"It has only {found}; a volume needs at least {MIN_SLICES}."


def _exclusions(instance: Instance) -> list[Exclusion | None]:
    """Return an entry for each image in the file, which is None for an axial CT slice."""
    return [reason] if (reason := why_not_ct(instance)) else list(map(slice_exclusion, instance.slices))


def _make_stack(heights: Pass, layout: Layout, series_defect: str | None) -> Stack:
    techniques = Counter(image.slice.technique for image in layout.images)
    [(typical, _)] = techniques.most_common(1)
    thickness_mm = max((each.thickness_mm for each in techniques if each.thickness_mm), default=None)
    return Stack(
        source=_make_source(layout, replace(typical, thickness_mm=thickness_mm)),
        grid=layout.grid,
        series_number=typical.series_number,
        description=typical.description,
        kernel=typical.kernel,
        thickness_mm=thickness_mm,
        patient_position=typical.patient_position,
        is_original=typical.is_original,
        is_lossy=any(map(_is_lossy, layout.images)),
        age_years=typical.age_years,
        frame_of_reference_uid=typical.frame_of_reference_uid,
        defect=series_defect or next(filter(None, _defects(heights, layout)), None),
        images=layout.images,
    )


def _is_lossy(image: SliceImage) -> bool:
    pixels = image.instance.pixel_data
    return image.slice.technique.was_lossy or (pixels is not None and pixels.is_lossy)


def _defects(heights: Pass, layout: Layout) -> Iterator[str | None]:
    yield layout.defect
    yield from map(why_undecodable, (image.instance for image in layout.images))
    yield from map(why_not_hounsfield, (image.slice for image in layout.images))
    for _, second in coinciding(heights):
        problem = "lies at the same position as another image of its series, and nothing tells them apart"
        yield file_message(second.instance.path, problem)


def _make_source(layout: Layout, technique: Technique) -> Source:
    first = layout.images[0]
    number = "" if technique.series_number is None else f" {technique.series_number}"
    description = f' "{technique.description}"' if technique.description else ""
    thickness = f"{technique.thickness_mm:g} mm" if technique.thickness_mm else ""
    return Source(
        uid=first.instance.series_uid,
        label=f"series{number}{description}" if number or description else "an unnumbered series",
        acquisition=", ".join(filter(None, (thickness, technique.kernel.replace("\\", " ")))),
        frames=layout.frames,
        image_orientation=first.slice.plane.orientation,
    )


def _label_as_part(stack: Stack, number: int, parts: Sequence[Pass]) -> Stack:
    label, counts = stack.source.label, f"{len(parts[number - 1])} of its {sum(map(len, parts))}"
    note = f"There are {len(parts)} separate scans in {label}; part {number} has {counts} slices."
    source = replace(stack.source, label=f"{label}, part {number}")
    return replace(stack, source=source, notes=(*stack.notes, note))


def _read_into(hu: Hounsfield, images: Sequence[SliceImage], zs: Iterable[int]) -> None:
    zs_by_file: defaultdict[Path, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for z in zs:
        zs_by_file[images[z].instance.path][images[z].index].append(z)
    instances = {image.instance.path: image.instance for image in images}
    for path, zs_by_frame in zs_by_file.items():
        for index, words in read_ct_frames(instances[path], zs_by_frame):
            image, (first, *copies) = instances[path].slices[index], zs_by_frame[index]
            on_grid = np.asarray(PlaneOrder.of(image.plane.orientation).to_grid(words), np.uint16)
            hu[copies] = to_hounsfield(on_grid, image.encoding, out=hu[first])
