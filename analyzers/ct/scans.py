"""A look at every CT stack of a study: its lungs, its texture and its faults."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from analyzers.ct.anatomy import why_misread
from analyzers.ct.calibration import Calibration
from analyzers.ct.faults import Fault, Gravity
from analyzers.ct.fitness import UNENCLOSED_LUNG_ML, faults_of, is_spaced, pleural_air_faults
from analyzers.ct.input_series import InputSeries, input_series
from analyzers.ct.kernels import Texture
from analyzers.ct.pleural_air import without_pleural_air
from analyzers.ct.signs import FIELD_EDGE, unenclosed_lung_ml
from analyzers.devices import choose_device
from analyzers.dicom.instances import CT_CLASSES
from analyzers.dicom.stacks import Stack
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.lungs.chest import Chest
from analyzers.lungs.segmentation import Lungs, find_lungs
from analyzers.protocol import Case
from analyzers.volumes import Volume

INSPIRATION, EXPIRATION = "inspiration", "expiration"
LEAST_LUNG_L = 0.25  # sinuses hold less
SMALLEST_CHEST_MM = (200, 270)  # length and width
LARGEST_SCAN_MM = (2_500, 1_000)


@dataclass(frozen=True, eq=False)
class Scan:
    """A stack that shows lungs. Its voxels are read again on demand: a study may hold a dozen stacks."""

    stack: Stack
    role: str | None  # if a researcher named it
    lungs: Lungs
    texture: Texture
    calibration: Calibration
    faults: list[Fault]
    read: Callable[[], Volume]

    @property
    def is_whole(self) -> bool:
        """Whether its lung volume can be compared with another scan's."""
        return not any(fault.gravity is Gravity.DEFECT and fault.affects_volume for fault in self.faults)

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
    scans: list[Scan] = field(default_factory=list)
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


def _with_shared_pleural_air(scans: list[Scan]) -> list[Scan]:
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


def _examine(offer: InputSeries, case: Case) -> Scan | None:
    length_mm, *widths_mm = offer.stack.grid.extent_zyx_mm
    if offer.stack.defect and length_mm < SMALLEST_CHEST_MM[0] and max(widths_mm) < SMALLEST_CHEST_MM[1]:
        return None  # a head CT, with its usual gantry tilt
    if length_mm > LARGEST_SCAN_MM[0] or max(widths_mm) > LARGEST_SCAN_MM[1]:
        size = f"It is {length_mm:,.0f} mm long and {max(widths_mm):,.0f} mm wide"
        raise UnfitInputError(f"{size}; the limits are {LARGEST_SCAN_MM[0]:,} and {LARGEST_SCAN_MM[1]:,} mm.")
    with case.stage("read"):
        volume = offer.read()
    with case.stage("segment"):
        chest = Chest.of(volume, choose_device(case.options.device))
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
        faults.insert(0, Fault(Gravity.LIMIT, excluded, affects_volume=True))
    faults.sort(key=lambda fault: -fault.gravity)
    return Scan(offer.stack, offer.role, lungs, texture, calibration, faults, offer.read)
