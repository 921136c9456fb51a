"""Finds the chest scans of a study: reads each axial CT stack, segments its lungs and checks its fitness."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from math import prod
from pathlib import Path
from threading import Lock

from analyzers.ct import fitness
from analyzers.ct.anatomy import why_header_is_wrong
from analyzers.ct.breath import sign_of_expiration
from analyzers.ct.calibration import Calibration
from analyzers.ct.issues import ScanIssue, Severity, most_severe_first
from analyzers.ct.kernels import Texture
from analyzers.ct.pleural_air import without_pleural_air
from analyzers.devices import choose_device
from analyzers.dicom.instances import CT_CLASSES
from analyzers.dicom.stacks import Stack, find_stacks, read_volume
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.lungs.coarse import CoarseChest
from analyzers.lungs.segmentation import Lungs, find_lungs, sides_at_full_resolution
from analyzers.masks import (
    count,
)
from analyzers.overlap import overlapped_map
from analyzers.protocol import Case
from analyzers.resampling import DeviceVolume

INSPIRATION, EXPIRATION = "inspiration", "expiration"  # the roles that a scan can have
MIN_LUNG_L = 0.25  # the sinuses of a head CT contain less air
MIN_CHEST_LENGTH_MM, MIN_CHEST_WIDTH_MM = 200, 270
MAX_SCAN_LENGTH_MM, MAX_SCAN_WIDTH_MM = 2_500, 1_000
_LUNG_TIP_CM2 = 4  # a smaller cut loses too little lung to matter, and gets only a warning


@dataclass(frozen=True, eq=False)
class ChestScan:
    """A stack that shows lungs. Its voxels are read again on demand, as a study may have a dozen stacks."""

    stack: Stack
    role: str | None  # set only if the user named this series as a phase
    lungs: Lungs
    texture: Texture
    calibration: Calibration
    issues: list[ScanIssue]  # the most severe first
    read: Callable[[], DeviceVolume]

    @property
    def is_complete(self) -> bool:
        """Whether its lung volume is reliable enough to compare with another scan's."""
        return not any(issue.severity is Severity.DEFECT and issue.affects_volume for issue in self.issues)

    @property
    def posture(self) -> str:
        """PatientPosition without head or feet first: S for supine, P for prone, DL or DR for decubitus."""
        return self.stack.patient_position[2:]

    @property
    def kernel(self) -> str:
        """The kernel's name, without the iterative strength and Siemens's letter for the rotation speed."""
        return re.sub(r"(?<=\d)[FSD]$", "", self.stack.kernel.split("\\")[0].strip().upper())

    @cached_property
    def expiration_sign(self) -> str | None:
        return sign_of_expiration(self.lungs, self.stack.description)


@dataclass
class ChestScans:
    scans: list[ChestScan] = field(default_factory=list)
    unusable: list[str] = field(
        default_factory=list
    )  # the reason for each possible chest scan not in `scans`
    passed_over: dict[str, str] = field(default_factory=dict)  # series UID: why it is not used


def require_chest_scans(case: Case) -> ChestScans:
    """Return the study's chest scans, which are found once for all analyzers. Raise if there are none."""
    found = case.shared(_find_chest_scans)
    if found.scans:
        return found
    has_ct = any(instance.sop_class_uid in CT_CLASSES for instance in case.study.instances)
    if reasons := found.unusable or (case.study.damaged if has_ct else ()):
        raise UnfitInputError(" ".join(reasons[:2]), found.passed_over)
    details = list(dict.fromkeys(found.passed_over.values()))[:3]
    raise NotApplicableError(" ".join(["No series of this study is an axial CT of the lungs.", *details]))


def _find_chest_scans(case: Case) -> ChestScans:
    with case.stage("read"):
        stacks, read, passed_over = _open_stacks(case)
    roles = {_index_of(name, stacks): role for role, name in case.options.series.items()}
    reading = Lock()  # reading has threads of its own, and changes the process's warning filters

    def read_alone(index: int) -> DeviceVolume:
        with reading:
            return read(index)

    def examine(index: int) -> ChestScan | UnfitInputError | None:
        try:
            return _examine(stacks[index], roles.get(index), partial(read_alone, index), case)
        except UnfitInputError as error:
            return UnfitInputError(str(error))  # without the traceback, which holds the scan's voxels

    wanted = sorted(roles or range(len(stacks)))
    device = choose_device(case.options.device if wanted else "cpu")
    outcomes = dict(zip(wanted, overlapped_map(device, examine, wanted), strict=True))
    scans = []
    unusable: dict[str, str] = {}  # the stacks of one series often share an error, which is reported once
    for index, stack in enumerate(stacks):
        uid, label = stack.source.uid, stack.source.label
        if index not in outcomes:
            passed_over.setdefault(uid, "Other series were asked for.")
        elif (outcome := outcomes[index]) is None:
            passed_over[uid] = "It shows no lungs."
        elif isinstance(outcome, ChestScan):
            scans.append(outcome)
        else:
            name = label if case.study.volume_files else label[:1].upper() + label[1:]
            passed_over[uid] = f"{name} cannot be used. {outcome}"
            unusable.setdefault(str(outcome), passed_over[uid])
    if scans and (damage := case.study.unassigned_damage):
        reason = f"{damage[0]} The file may belong to this study, so replace it or remove it."
        return ChestScans([], [*unusable.values(), reason], passed_over)
    return ChestScans(_with_shared_pleural_air(scans), list(unusable.values()), passed_over)


def _open_stacks(case: Case) -> tuple[list[Stack], Callable[[int], DeviceVolume], dict[str, str]]:
    """Return the stacks, a function that reads one by its index, and why other series are passed over."""
    study = case.study
    if study.volume_files:
        from analyzers.volume_files import read_scan  # SimpleITK is slow to import

        volumes = list(map(read_scan, study.volume_files))
        stacks = [Stack(v.source, v.grid, thickness_mm=max(v.grid.spacing_zyx_mm)) for v in volumes]
        device = choose_device(case.options.device)
        return stacks, lru_cache(2)(lambda index: DeviceVolume.of(volumes[index], device)), {}
    # Series that routing excludes count too, or an expiration could pass for an excluded inspiration.
    stacks, passed_over = find_stacks(replace(study, instances=study.instances + study.excluded))
    # The last two stay in memory, so the usual pair is read only once.
    return stacks, lru_cache(2)(lambda index: _read_stack(stacks[index], case.options.device)), passed_over


def _read_stack(stack: Stack, device: str) -> DeviceVolume:
    """Decline a change of reconstruction settings within the lungs. One below the chest does no harm."""
    volume = DeviceVolume.of(read_volume(stack), choose_device(device))
    if not stack.changes or (lungs := find_lungs(CoarseChest.of(volume))) is None:
        return volume
    sides, pixel_cm2 = sides_at_full_resolution(lungs, volume), prod(stack.grid.spacing_zyx_mm[1:]) / 100
    for change in stack.changes:
        if count(sides[change.z]) * pixel_cm2 > _LUNG_TIP_CM2:
            raise UnfitInputError(
                f"The {change.what} changes within the lungs. Reconstruct the whole chest with one setting."
            )
    return volume


def _index_of(name: str, stacks: Sequence[Stack]) -> int:
    """Find the stack that the user named by its UID, file path, series number or description."""
    matches = [
        index
        for index, stack in enumerate(stacks)
        if str(Path(name)) in (stack.source.uid, str(stack.series_number))
        or name.casefold() == stack.description.casefold()
    ]
    if len(matches) != 1:
        number, available = len(matches) or "No", ", ".join(stack.source.label for stack in stacks) or "none"
        raise UnfitInputError(f'{number} axial CT series match "{name}". This study has: {available}.')
    return matches[0]


def _examine(
    stack: Stack, role: str | None, read: Callable[[], DeviceVolume], case: Case
) -> ChestScan | None:
    """Return None if the stack shows no lungs."""
    length_mm, width_mm = stack.grid.extent_zyx_mm[0], max(stack.grid.extent_zyx_mm[1:])
    if stack.defect and length_mm < MIN_CHEST_LENGTH_MM and width_mm < MIN_CHEST_WIDTH_MM:
        return None  # a head CT, with its usual gantry tilt
    if length_mm > MAX_SCAN_LENGTH_MM or width_mm > MAX_SCAN_WIDTH_MM:
        size = f"It is {length_mm:,.0f} mm long and {width_mm:,.0f} mm wide"
        raise UnfitInputError(f"{size}; the limits are {MAX_SCAN_LENGTH_MM:,} and {MAX_SCAN_WIDTH_MM:,} mm.")
    with case.stage("read"):
        volume = read()
    with case.stage("segment"):
        chest = CoarseChest.of(volume)
        lungs = find_lungs(chest)
        if not fitness.is_spaced(stack) and (reason := why_header_is_wrong(chest, lungs, volume.grid)):
            raise UnfitInputError(reason)
        if lungs is None or lungs.volume_l < MIN_LUNG_L:
            if fitness.has_unenclosed_lung(chest):
                raise UnfitInputError(
                    f"The lungs are cut by the {fitness.Edge.FIELD}. {fitness.COVERAGE_ADVICE}"
                )
            return None
        calibration = Calibration.of(volume, chest, lungs)
        lungs = without_pleural_air(chest, lungs, calibration.offset_hu)
        texture, issues = Texture.of(volume, lungs), fitness.find_issues(stack, chest, lungs, calibration)
    if any(instance.series_uid == stack.source.uid for instance in case.study.excluded):
        excluded = f"the site's routing rules exclude {stack.source.label}"
        issues = most_severe_first([ScanIssue(Severity.LIMIT, excluded, affects_volume=True), *issues])
    return ChestScan(stack, role, lungs, texture, calibration, issues, read)


def _with_shared_pleural_air(scans: list[ChestScan]) -> list[ChestScan]:
    """Pleural air in one series rules out density in all of them, though others show it less clearly."""
    shared = [fitness.pleural_air_issue(s.stack, s.lungs) for s in scans if s.lungs.pleural_air_ml][:1]
    return [s if s.lungs.pleural_air_ml else replace(s, issues=[*shared, *s.issues]) for s in scans]
