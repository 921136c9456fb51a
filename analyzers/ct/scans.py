"""The series of a study that may be chest scans, from DICOM or from image files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from math import prod
from pathlib import Path

import numpy as np

from analyzers.ct.anatomy import why_misread
from analyzers.ct.calibration import Calibration
from analyzers.ct.fitness import (
    FIELD_EDGE,
    UNENCLOSED_LUNG_ML,
    faults_of,
    is_spaced,
    pleural_air_faults,
    unenclosed_lung_ml,
)
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture
from analyzers.ct.pleural_air import without_pleural_air
from analyzers.devices import choose_device
from analyzers.dicom.instances import CT_CLASSES
from analyzers.dicom.stacks import Stack, find_stacks, read_volume
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Volume
from analyzers.lungs.coarse import CoarseChest
from analyzers.lungs.segmentation import Lungs, find_lungs, sides_at_full_resolution
from analyzers.protocol import Case

_LUNG_TIP_CM2 = 4  # a smaller cut loses too little lung to matter, and gets only a warning


@dataclass(frozen=True)
class InputSeries:
    stack: Stack
    role: str | None
    read: Callable[[], Volume]


def input_series(case: Case, passed_over: dict[str, str]) -> Iterator[InputSeries]:
    with case.stage("read"):
        stacks, read = (
            _nifti_stacks(case.study) if case.study.volume_files else _dicom_stacks(case, passed_over)
        )
    roles = {_index_of(name, stacks): role for role, name in case.options.series.items()}
    for index, stack in enumerate(stacks):
        if not roles or index in roles:
            yield InputSeries(stack, roles.get(index), partial(read, index))
        else:
            passed_over.setdefault(stack.source.uid, "Other series were asked for.")


def _dicom_stacks(case: Case, passed_over: dict[str, str]) -> tuple[list[Stack], Callable[[int], Volume]]:
    study = case.study
    # Without an excluded inspiration to compare it with, an expiration could pass for one.
    stacks, others = find_stacks(replace(study, instances=study.instances + study.excluded))
    passed_over |= others
    # The last two stay in memory, so the usual pair is read only once.
    return stacks, lru_cache(maxsize=2)(lambda index: _read_stack(stacks[index], case.options.device))


def _read_stack(stack: Stack, device: str) -> Volume:
    """A series may change its reconstruction below the chest, which does no harm, so look at the lungs."""
    volume = read_volume(stack)
    if not stack.changes or (lungs := find_lungs(CoarseChest.of(volume, choose_device(device)))) is None:
        return volume
    sides, pixel_cm2 = sides_at_full_resolution(lungs, volume), prod(stack.grid.spacing_zyx_mm[1:]) / 100
    for change in stack.changes:
        if np.count_nonzero(sides[change.z]) * pixel_cm2 > _LUNG_TIP_CM2:
            raise UnfitInputError(
                f"The {change.what} changes within the lungs. Reconstruct the whole chest with one setting."
            )
    return volume


def _nifti_stacks(study: Study) -> tuple[list[Stack], Callable[[int], Volume]]:
    from analyzers.volume_files import read_scan  # SimpleITK is slow to import

    volumes = list(map(read_scan, study.volume_files))
    stacks = [Stack(each.source, each.grid, thickness_mm=max(each.grid.spacing_zyx_mm)) for each in volumes]
    return stacks, volumes.__getitem__


def _index_of(name: str, stacks: list[Stack]) -> int:
    matches = [
        index
        for index, stack in enumerate(stacks)
        if str(Path(name)) in (stack.source.uid, str(stack.series_number))
        or name.casefold() == stack.description.casefold()
    ]
    if len(matches) != 1:
        on_offer = ", ".join(stack.source.label for stack in stacks) or "none"
        count = len(matches) or "No"
        raise UnfitInputError(f'{count} axial CT series match "{name}". This study has: {on_offer}.')
    return matches[0]


# MERGED: A look at every CT stack of a study: its lungs, its texture and its faults.


INSPIRATION, EXPIRATION = "inspiration", "expiration"
LEAST_LUNG_L = 0.25  # sinuses hold less
SMALLEST_CHEST_MM = (200, 270)  # length and width
LARGEST_SCAN_MM = (2_500, 1_000)


@dataclass(frozen=True, eq=False)
class ChestScan:
    """A stack that shows lungs. Its voxels are read again on demand: a study may hold a dozen stacks."""

    stack: Stack
    role: str | None  # if a researcher named it
    lungs: Lungs
    texture: Texture
    calibration: Calibration
    faults: list[ScanIssue]
    read: Callable[[], Volume]

    @property
    def is_whole(self) -> bool:
        """Whether its lung volume can be compared with another scan's."""
        return not any(fault.gravity is Severity.DEFECT and fault.affects_volume for fault in self.faults)

    @property
    def posture(self) -> str:
        """PatientPosition without head or feet first: S for supine, P for prone, DL or DR for decubitus."""
        return self.stack.patient_position[2:]

    @property
    def kernel(self) -> str:
        """Less the strength of iterative reconstruction, and Siemens's letter for the rotation speed."""
        return re.sub(r"(?<=\d)[FSD]$", "", self.stack.kernel.split("\\")[0].strip().upper())


@dataclass
class ChestScans:
    scans: list[ChestScan] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # why each stack that may show lungs gives none
    passed_over: dict[str, str] = field(default_factory=dict)


def chest_scans(case: Case) -> ChestScans:
    found = ChestScans()
    attributed = {instance.damage for instance in case.study.instances}
    errors: set[str] = set()
    for offer in input_series(case, found.passed_over):
        uid = offer.stack.source.uid
        try:
            if scan := _examine(offer, case):
                found.scans.append(scan)
            else:
                found.passed_over[uid] = "It shows no lungs."
        except UnfitInputError as error:
            found.passed_over[uid] = f"{_capitalised(offer.stack.source.label)} cannot be used. {error}"
            if str(error) not in errors:  # the parts of one series often share their fault
                errors.add(str(error))
                found.unreadable.append(found.passed_over[uid])
    found.scans[:] = _with_shared_pleural_air(found.scans)
    if found.scans and (stray := [damage for damage in case.study.damaged if damage not in attributed]):
        found.scans.clear()
        found.unreadable.append(f"{stray[0]} It may belong to this study: replace it, or take it away.")
    return found


def _with_shared_pleural_air(scans: list[ChestScan]) -> list[ChestScan]:
    """Pleural air is the patient's, so it rules out density in a series that shows it less clearly too."""
    faults = [fault for scan in scans for fault in pleural_air_faults(scan.stack, scan.lungs)][:1]
    return [
        scan if scan.lungs.pleural_air_ml else replace(scan, faults=[*faults, *scan.faults]) for scan in scans
    ]


def _capitalised(text: str) -> str:
    """A file's name keeps its case."""
    return text if text.partition(" ")[0].count(".") else text[:1].upper() + text[1:]


def require_chest_scans(case: Case) -> ChestScans:
    found = case.shared(chest_scans)
    if found.scans:
        return found
    has_ct = any(instance.sop_class_uid in CT_CLASSES for instance in case.study.instances)
    if reasons := found.unreadable or (case.study.damaged if has_ct else ()):
        raise UnfitInputError(" ".join(reasons[:2]), found.passed_over)
    whys = list(dict.fromkeys(found.passed_over.values()))
    raise NotApplicableError(" ".join(["No series of this study is an axial CT of the lungs.", *whys[:3]]))


def _examine(offer: InputSeries, case: Case) -> ChestScan | None:
    length_mm, *widths_mm = offer.stack.grid.extent_zyx_mm
    if offer.stack.defect and length_mm < SMALLEST_CHEST_MM[0] and max(widths_mm) < SMALLEST_CHEST_MM[1]:
        return None  # a head CT, with its usual gantry tilt
    if length_mm > LARGEST_SCAN_MM[0] or max(widths_mm) > LARGEST_SCAN_MM[1]:
        size = f"It is {length_mm:,.0f} mm long and {max(widths_mm):,.0f} mm wide"
        raise UnfitInputError(f"{size}; the limits are {LARGEST_SCAN_MM[0]:,} and {LARGEST_SCAN_MM[1]:,} mm.")
    with case.stage("read"):
        volume = offer.read()
    with case.stage("segment"):
        chest = CoarseChest.of(volume, choose_device(case.options.device))
        lungs = find_lungs(chest)
        if not is_spaced(offer.stack) and (why := why_misread(chest, lungs, volume.grid)):
            raise UnfitInputError(_capitalised(why))
        if lungs is None or lungs.volume_l < LEAST_LUNG_L:
            if unenclosed_lung_ml(chest) > UNENCLOSED_LUNG_ML:
                raise UnfitInputError(f"The lungs are cut by the {FIELD_EDGE}. Both lungs must be whole.")
            return None
        calibration = Calibration.of(volume, chest, lungs)
        lungs = without_pleural_air(chest, lungs, calibration.offset_hu)
        texture, faults = Texture.of(volume, lungs), faults_of(offer.stack, chest, lungs, calibration)
    if any(instance.series_uid == offer.stack.source.uid for instance in case.study.excluded):
        excluded = f"the site's routing rules exclude {offer.stack.source.label}"
        faults.insert(0, ScanIssue(Severity.LIMIT, excluded, affects_volume=True))
    faults.sort(key=lambda fault: -fault.gravity)
    return ChestScan(offer.stack, offer.role, lungs, texture, calibration, faults, offer.read)
