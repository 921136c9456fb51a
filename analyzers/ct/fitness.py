"""The checks that decide which figures one scan can support. docs/ct.md lists their limits."""

from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

import numpy as np
import torch

from analyzers.ct.anatomy import SCANNER_MATRICES, looks_mirrored
from analyzers.ct.calibration import Calibration
from analyzers.ct.issues import ScanIssue, Severity, most_severe_first
from analyzers.dicom.stacks import Stack
from analyzers.lungs.coarse import AIR_BELOW_HU, VOXEL_ML, VOXEL_MM, CoarseChest
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs
from analyzers.masks import (
    box_around,
    count,
    dilate,
    flanked,
    is_empty,
    median_in,
    opened,
    over_windows,
    values_in,
    window_sums,
)

MAX_SLICE_FOR_VOLUME_MM, MAX_SLICE_MM, THIN_SLICE_MM = 10.0, 5.0, 2.5
SLICE_TOLERANCE = 1.02  # for rounding in the header
MIN_AGE_YEARS = 18
# Across both lungs. The narrowest of 349 adults measured 217 mm.
MIN_ADULT_WIDTH_MM, MIN_WIDTH_WITHOUT_AGE_MM = 190, 210
# Unenhanced blood measures about 30 to 60 HU. The pixels decide, since the contrast tags are often wrong.
MAX_BLOOD_HU_WITHOUT_CONTRAST, BLOOD_POOL_ML = 85, 8
MIN_LUNGS_L, MIN_SINGLE_LUNG_L, MAX_LUNGS_L = 0.7, 0.4, 12.0
# End-stage emphysema can be darker than the first limit, but unlike the bowel it has a trachea.
GAS_HU, GAS_WITH_TRACHEA_HU = -975, -990
MAX_UNENCLOSED_LUNG_ML = 300
MAX_AIRWAYS_ML = 200
# The tip of a costophrenic recess is often cut off, and 8 cm² of it contains only a few millilitres.
CUT_FROM_CM2 = {Severity.DEFECT: 40.0, Severity.LIMIT: 8.0, Severity.WARNING: 1.0}
COVERAGE_ADVICE = "The scan must include both lungs completely, from apex to base."


class Edge(StrEnum):
    TOP = "top of the scan range"
    BOTTOM = "bottom of the scan range"
    FIELD = "edge of the field of view"


def find_issues(stack: Stack, whole: CoarseChest, lungs: Lungs, calibration: Calibration) -> list[ScanIssue]:
    """Return everything that is wrong with a scan, the most severe first."""
    of_volume = [*_coverage(stack, whole, lungs), *_segmentation(stack, lungs), *_voxel_size(stack)]
    thickness_mm = 0 if is_spaced(stack) else slice_mm(stack)  # spacing is already among the volume's issues
    of_density = density_issues(stack, lungs, calibration, thickness_mm)
    found = [*(replace(issue, affects_volume=True) for issue in of_volume), *of_density]
    return most_severe_first([*(replace(issue, series=stack.source.label) for issue in found), *_age(stack)])


def density_issues(
    stack: Stack, lungs: Lungs, calibration: Calibration, thickness_mm: float
) -> Iterator[ScanIssue]:
    """Yield the issues that affect only density. They apply to spaced slices as well as to whole scans."""
    if lungs.pleural_air_ml:
        yield pleural_air_issue(stack, lungs)
    if (blood_hu := _blood_pool_hu(lungs) + calibration.offset_hu) > MAX_BLOOD_HU_WITHOUT_CONTRAST:
        enhanced = f"intravenous contrast raises lung density (the blood measures {blood_hu:.0f} HU)"
        advice = "Measuring lung density needs a scan without contrast."
        yield ScanIssue(Severity.LIMIT, enhanced, advice, is_contrast=True)
    thick = f"slices are {thickness_mm:.3g} mm thick, which hides some emphysema"
    if thickness_mm > MAX_SLICE_MM * SLICE_TOLERANCE:
        yield ScanIssue(Severity.LIMIT, thick, f"For lung density the limit is {MAX_SLICE_MM:g} mm.")
    elif thickness_mm > THIN_SLICE_MM * SLICE_TOLERANCE:
        yield ScanIssue(Severity.WARNING, thick, f"Slices of {THIN_SLICE_MM:g} mm or less are best.")
    if stack.is_lossy:
        lossy = "lossy compression has altered the HU values"
        yield ScanIssue(Severity.LIMIT, lossy, "Send the images without lossy compression.")
    if not stack.is_original:
        derived = "the images are derived, not the scanner's original reconstruction"
        yield ScanIssue(Severity.WARNING, derived, in_summary=False)
    yield from calibration.issues()


def pleural_air_issue(stack: Stack, lungs: Lungs) -> ScanIssue:
    # This can reach the patient's record, so it names no diagnosis.
    air = f"about {round(lungs.pleural_air_ml, -1):.0f} mL of air without vessels lines the chest wall"
    advice = "This air is not counted as lung. Have a radiologist look at the scan."
    return ScanIssue(Severity.DEFECT, air, advice, series=stack.source.label)


def slice_mm(stack: Stack) -> float:
    """Return the slice thickness or the slice spacing, whichever is larger."""
    return max(stack.thickness_mm or 0, stack.grid.spacing_zyx_mm[0])


def is_spaced(stack: Stack) -> bool:
    return stack.thickness_mm is not None and stack.grid.spacing_zyx_mm[0] > 1.5 * stack.thickness_mm


def cut_areas_cm2(lungs: Lungs) -> dict[Edge, float]:
    """Return the area of lung that each edge of the scan cuts through."""
    chest, mask = lungs.chest, lungs.mask
    # Lung that reaches the edge of a slice joins the air around the patient, and drops out of the body mask.
    outside = ~chest.body & (chest.hu < AIR_BELOW_HU)
    faces = {Edge.TOP: mask[-1], Edge.BOTTOM: mask[0], Edge.FIELD: mask & chest.air & dilate(outside)}
    return {edge: count(face) * (VOXEL_MM**2 / 100) for edge, face in faces.items()}


def has_unenclosed_lung(chest: CoarseChest) -> bool:
    """Whether the field of view cuts a lung open in every slice, as in a cardiac CT, so that it is missed."""
    lung_like = ~chest.body & (chest.hu > -965) & (chest.hu < -600)
    unenclosed = opened(lung_like & (flanked(chest.body, 1) | flanked(chest.body, 2)), 3)
    return count(unenclosed) * VOXEL_ML > MAX_UNENCLOSED_LUNG_ML


def _coverage(stack: Stack, whole: CoarseChest, lungs: Lungs) -> Iterator[ScanIssue]:
    areas_cm2 = cut_areas_cm2(lungs)
    if not _has_both_lungs(lungs) and has_unenclosed_lung(whole):
        areas_cm2[Edge.FIELD] = np.inf
    for edge, area_cm2 in areas_cm2.items():
        severity = next((severity for severity, least in CUT_FROM_CM2.items() if area_cm2 >= least), None)
        if severity is Severity.WARNING:
            tip = f"a small part of the lung ({area_cm2:.0f} cm² in cross-section) is cut by the {edge}"
            yield ScanIssue(severity, tip, in_summary=False)
        elif severity is not None:
            cut = f"the lungs are cut by the {edge}, so some lung is not measured"
            yield ScanIssue(severity, cut, COVERAGE_ADVICE)
    if missing := _missing_slices(stack, lungs):
        gap = f"there is a gap in the lungs: {missing} {'slice is' if missing == 1 else 'slices are'} missing"
        yield ScanIssue(Severity.DEFECT, gap, "Send the whole series again.")


def _segmentation(stack: Stack, lungs: Lungs) -> Iterator[ScanIssue]:
    has_both, has_trachea = _has_both_lungs(lungs), not is_empty(lungs.airways)
    if not (MIN_LUNGS_L if has_both else MIN_SINGLE_LUNG_L) <= lungs.volume_l <= MAX_LUNGS_L:
        yield ScanIssue(Severity.DEFECT, f"the lungs measure {lungs.volume_l:.1f} L, which is not plausible")
    elif median_in(lungs.chest.hu, lungs.mask) < (GAS_WITH_TRACHEA_HU if has_trachea else GAS_HU):
        yield ScanIssue(Severity.DEFECT, "the region segmented as lung is nearly pure gas, and may be bowel")
    elif _is_child_sized(lungs, stack.age_years):
        small = "the chest is as small as a child's, and the analysis is for adults only"
        yield ScanIssue(Severity.LIMIT, small, "If the patient is an adult, check the pixel spacing.")
    elif not has_both:
        yield ScanIssue(Severity.WARNING, "only one aerated lung was found")
    if count(lungs.airways) * VOXEL_ML > MAX_AIRWAYS_ML:
        yield ScanIssue(Severity.DEFECT, "the central airways could not be separated from the lungs")
    elif not has_trachea:
        missed = "the trachea was not found, so large airways may be counted as lung"
        yield ScanIssue(Severity.WARNING, missed, in_summary=False)
    if looks_mirrored(lungs):
        mirrored = "the heart and the aorta lie on the right, so the images may swap left and right"
        yield ScanIssue(Severity.WARNING, mirrored, "Check the patient orientation that was recorded.")


def _voxel_size(stack: Stack) -> Iterator[ScanIssue]:
    (_, rows, columns), (step_mm, *pixel_mm) = stack.grid.shape_zyx, stack.grid.spacing_zyx_mm
    if is_spaced(stack):
        gaps = f"{stack.thickness_mm:g} mm slices lie {step_mm:.3g} mm apart, which leaves gaps in the lungs"
        yield ScanIssue(Severity.LIMIT, gaps, "Send a series with contiguous slices.")
    elif slice_mm(stack) > MAX_SLICE_FOR_VOLUME_MM * SLICE_TOLERANCE:
        thick = f"slices are {slice_mm(stack):.3g} mm thick, which blurs the edges of the lungs"
        yield ScanIssue(Severity.LIMIT, thick, f"For volumes the limit is {MAX_SLICE_FOR_VOLUME_MM:g} mm.")
    # Scanners do not give pixels of exactly 1 mm, but the error may be too small for the anatomy to show.
    if rows == columns and rows in SCANNER_MATRICES and pixel_mm == [1, 1]:
        default = "the pixel size is exactly 1 mm, so volumes are wrong if that is a file converter's default"
        yield ScanIssue(Severity.WARNING, default, "Check the pixel size against the original images.")


def _age(stack: Stack) -> Iterator[ScanIssue]:
    if stack.age_years is None:
        unknown = "the patient's age is unknown"
        yield ScanIssue(Severity.WARNING, unknown, "The analysis is for adults only.", in_summary=False)
    elif stack.age_years < MIN_AGE_YEARS:
        child = f"the patient is under {MIN_AGE_YEARS}, and the analysis is for adults only"
        yield ScanIssue(Severity.LIMIT, child, affects_volume=True)


def _has_both_lungs(lungs: Lungs) -> bool:
    return not any(is_empty(lungs.sides == side) for side in (RIGHT, LEFT))


def _is_child_sized(lungs: Lungs, age_years: float | None) -> bool:
    """Anonymisers overwrite ages, so check the width of the lungs too, if both are of similar size."""
    columns, counts = lungs.box.x, [count(lungs.sides == side) for side in (RIGHT, LEFT)]
    min_width_mm = MIN_WIDTH_WITHOUT_AGE_MM if age_years is None else MIN_ADULT_WIDTH_MM
    return bool((columns.stop - columns.start) * VOXEL_MM < min_width_mm and min(counts) > max(counts) / 2)


def _missing_slices(stack: Stack, lungs: Lungs) -> int:
    span = lungs.box.z
    ends = lungs.chest.grid.to_lps_mm([(span.start - 0.5, 0, 0), (span.stop - 0.5, 0, 0)])
    lowest, highest = stack.grid.to_index_zyx(ends)[:, 0]
    return sum(
        frame is None and lowest - 0.5 <= z <= highest + 0.5 for z, frame in enumerate(stack.source.frames)
    )


def _blood_pool_hu(lungs: Lungs) -> float:
    """Return the density of the brightest wide vessel or heart chamber. Contrast tags are unreliable."""
    chest, rows = lungs.chest, lungs.sides.amax(2).cpu().numpy()
    lowest, highest = lungs.box.z.start, lungs.box.z.stop - 1
    between = np.zeros(rows.shape, bool)  # the rows between the sternum and the spine
    for z in range(round(lowest + 0.35 * (highest - lowest)), round(lowest + 0.75 * (highest - lowest))):
        if rows[z].any():
            front, back = np.flatnonzero(rows[z])[[0, -1]]
            between[z, slice(*(round(front + fraction * (back - front)) for fraction in (0.12, 0.56)))] = True
    if is_empty(
        mediastinum := torch.from_numpy(between).to(lungs.mask)[..., None] & (chest.off_centre_mm < 60)
    ):
        return 0.0
    box = box_around(mediastinum)
    # Calcium, wires and bone are bright too, but in front of the spine none of them is 12 mm wide.
    hu, sizes = window_sums(chest.hu[box], 3) / 27, [round(12 / VOXEL_MM) | 1] * 3
    wide = values_in(
        over_windows(over_windows(hu, sizes, torch.minimum), sizes, torch.maximum), mediastinum[box]
    )
    return float(wide.topk(min(round(BLOOD_POOL_ML / VOXEL_ML), len(wide))).values[-1])
