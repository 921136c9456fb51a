"""Chooses the lobes that a result reports: supplied ones, or else those that the image supports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from analyzers.ct import measures, segments
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.ct.region_measures import LungDivision
from analyzers.ct.scans import ChestScan
from analyzers.ct.supplied_lobes import lobes_from_mask, lobes_from_seg
from analyzers.errors import UnfitInputError
from analyzers.geometry import Source
from analyzers.lungs.fissures import Fissure, FoundLobes
from analyzers.lungs.lobe_segmentation import segment_lobes
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.protocol import Case
from analyzers.results import LabelMap, Measure, Outline, Segment

_FOUND, _SUPPLIED = "Found automatically", "Supplied by another program"
_SUPPORT_CAPTION = (
    "The quality checks give the share of each boundary that the image supports. "
    "That is not fissure integrity: do not use it to choose valves."
)
# A reader must not take an unsupported boundary for a finding about the fissure.
_CAUSES = (
    "The fissure may be incomplete, or hidden by thick slices, motion or disease; "
    "or a lobe may have collapsed or been removed."
)
_FAILURE = ScanIssue(
    Severity.WARNING,
    "lobes are not reported, because of an error in the program",
    "The other figures are unaffected.",
    in_summary=False,
)
_SUPPORT = {
    Fissure.RIGHT_OBLIQUE: measures.RIGHT_OBLIQUE_SUPPORT,
    Fissure.HORIZONTAL: measures.HORIZONTAL_SUPPORT,
    Fissure.LEFT_OBLIQUE: measures.LEFT_OBLIQUE_SUPPORT,
}
_LOBES_BY_SIDE = {RIGHT: segments.LOBES[:3], LEFT: segments.LOBES[3:]}
_OBLIQUE_FISSURES = ((RIGHT, "right", Fissure.RIGHT_OBLIQUE), (LEFT, "left", Fissure.LEFT_OBLIQUE))


@dataclass(frozen=True)
class Lobes:
    """The lobes on the inspiratory grid, with what a result says about them."""

    division: LungDivision | None = None  # None if neither lung has lobes
    inputs: Mapping[str, Source] = field(default_factory=dict)
    issues: tuple[ScanIssue, ...] = ()
    quality: Mapping[Measure, float] = field(default_factory=dict)


def find_lobes(case: Case, scan: ChestScan, inspiration: Phase) -> Lobes:
    """A mask that the user gave must fit. If the study's SEG does not, warn and go on without it."""
    with case.stage("lobes"):
        if path := case.options.masks.get("lobes"):
            source = Source(str(path), path.name)
            return _supplied(lobes_from_mask(path, inspiration), source, f"the mask {path.name}")
        issues = []
        segs = (instance for instance in case.study.instances if instance.modality == "SEG")
        for seg in sorted(segs, key=lambda instance: instance.sop_instance_uid):
            try:
                if (labels := lobes_from_seg(seg, scan.stack, inspiration)) is not None:
                    source = Source(seg.series_uid, "the study's lobe SEG", frames=(seg.as_frame(),))
                    return _supplied(labels, source, source.label)
            except UnfitInputError as error:
                unused = "the study's SEG was not used for the lobes"
                issues.append(ScanIssue(Severity.WARNING, unused, str(error), in_summary=False))
        as_read = scan.calibration.remove_offset(scan.read())  # the kernel's blur would hide fissures
        found = Lobes(issues=(_FAILURE,))
        with case.optional_step("The lobe segmenter"):
            found = supported_lobes(segment_lobes(as_read, inspiration.lungs))
        return replace(found, issues=(*issues[:1], *found.issues))


def supported_lobes(found: FoundLobes) -> Lobes:
    """Keep only the boundaries that the image supports, and say what is left out."""
    supported, lobes_by_side, issues = found.supported, {}, []
    for side, name, fissure in _OBLIQUE_FISSURES:
        if fissure in supported:
            lobes_by_side[side] = _LOBES_BY_SIDE[side]
        elif fissure in found.support:
            undivided = f"the {name} lung is not divided into lobes"
            issues.append(_note(f"{undivided}, because its oblique fissure could not be traced", _CAUSES))
    table = np.zeros(len(segments.LOBES) + 1, np.uint8)
    for label in (lobe.labels[0] for lobes in lobes_by_side.values() for lobe in lobes):
        table[label] = label
    if RIGHT in lobes_by_side and Fissure.HORIZONTAL not in supported:
        upper, middle, lower = lobes_by_side[RIGHT]
        lobes_by_side[RIGHT] = (segments.UPPER_AND_MIDDLE_LOBES, lower)
        table[[*upper.labels, *middle.labels]] = segments.UPPER_AND_MIDDLE_LOBES.labels
        together = "the right upper and middle lobes are reported together"
        advice = f"{_CAUSES} If one has, the remaining lobes may be misnamed."
        issues.append(_note(f"{together}, because the horizontal fissure could not be traced", advice))
    division = (
        _division(_renumbered(found.labels, table.tolist()), lobes_by_side, _FOUND, _SUPPORT_CAPTION)
        if table.any()
        else None
    )
    quality = {m: found.support[each] for each, m in _SUPPORT.items() if each in found.support}
    return Lobes(division, issues=tuple(issues), quality=quality)


def _renumbered(labels: Tensor, table: Sequence[int]) -> Tensor:
    """Return `table[labels]`, with a pass over the scan only for each label that changes."""
    for old, new in enumerate(table):
        labels = labels if new == old else labels.masked_fill(labels == old, new)
    return labels


def _supplied(labels: Tensor, source: Source, name: str) -> Lobes:
    division = _division(labels, _LOBES_BY_SIDE, _SUPPLIED)
    return Lobes(division, {"lobes": source}, (_note(f"the lobes come from {name}"),))


def _division(
    labels: Tensor, lobes_by_side: Mapping[int, Sequence[Segment]], origin: str, more_caption: str = ""
) -> LungDivision:
    lobes = tuple(replace(lobe, definition=origin) for lobes in lobes_by_side.values() for lobe in lobes)
    caption = (
        f"Lobes: {origin.lower()}. Each fissure should run between the dotted lines. {more_caption}".rstrip()
    )
    label_map = LabelMap("lobes", "Lobes", labels.cpu().numpy(), lobes, Outline.BOUNDARIES, caption)
    parts = {side: [lobe.labels[0] for lobe in lobes] for side, lobes in lobes_by_side.items()}
    return LungDivision(label_map, parts, labels)


def _note(problem: str, advice: str = "") -> ScanIssue:
    return ScanIssue(Severity.NOTE, problem, advice, in_summary=False)
