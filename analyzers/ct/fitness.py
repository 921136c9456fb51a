"""Signs in the pixels that a scan is unfit, where tags are silent or wrong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage

from analyzers.ct.anatomy import SCANNER_MATRICES, mirror_warning
from analyzers.ct.calibration import Calibration
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.dicom.stacks import Stack
from analyzers.geometry import Box
from analyzers.lungs.coarse import (
    AIR_BELOW_HU,
    VOXEL_FACE_CM2,
    VOXEL_ML,
    VOXEL_MM,
    CoarseChest,
    dilate,
    flanked,
    opened,
)
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs

BLOOD_POOL_ML = 8
FIELD_EDGE = "edge of the field of view"


def cut_areas_cm2(lungs: Lungs) -> dict[str, float]:
    """Return the area of lung that lies open at each edge of the scan."""
    chest, mask = lungs.chest, lungs.mask
    # A slice in which lung reaches the edge of the image has lost that lung to the air outside.
    beyond = ~chest.body & (chest.hu < AIR_BELOW_HU)
    faces = {
        "top of the scan range": mask[-1],
        "bottom of the scan range": mask[0],
        FIELD_EDGE: mask & chest.air & dilate(beyond),
    }
    return {edge: np.count_nonzero(face) * VOXEL_FACE_CM2 for edge, face in faces.items()}


def unenclosed_lung_ml(chest: CoarseChest) -> float:
    """Return the volume of lung that the field of view has cut open in every slice, as in a cardiac CT."""
    lung_like = ~chest.body & (chest.hu > -965) & (chest.hu < -600)
    return (
        np.count_nonzero(opened(lung_like & (flanked(chest.body, 1) | flanked(chest.body, 2)), 3)) * VOXEL_ML
    )


def blood_pool_hu(lungs: Lungs) -> float:
    """Return the density of the brightest wide vessel or chamber in front of the spine."""
    chest, rows = lungs.chest, np.any(lungs.mask, 2)
    lowest, highest = np.flatnonzero(rows.any(1))[[0, -1]]
    mediastinum = np.zeros_like(lungs.mask)
    central = chest.off_centre_mm < 60
    for z in range(round(lowest + 0.35 * (highest - lowest)), round(lowest + 0.75 * (highest - lowest))):
        if rows[z].any():
            front, back = np.flatnonzero(rows[z])[[0, -1]]
            first, stop = (round(front + share * (back - front)) for share in (0.12, 0.56))
            mediastinum[z, first:stop] = central
    if not mediastinum.any():
        return 0.0
    box = Box.around(mediastinum)
    hu = ndimage.uniform_filter(chest.hu[box], 3)
    # Calcium, wires and bone are bright too, but none of them here is this wide.
    wide = ndimage.grey_opening(hu, round(12 / VOXEL_MM) | 1)[mediastinum[box]]
    return float(np.sort(wide)[-min(round(BLOOD_POOL_ML / VOXEL_ML), wide.size)])


# MERGED: Which figures a scan can support. docs/ct.md lists the rules.


THICKEST_FOR_VOLUME_MM, THICKEST_MM, THICK_MM = 10.0, 5.0, 2.5
ROUNDING = 1.02
YOUNGEST_YEARS = 18
# Across both lungs, with and without an adult age. The narrowest of 349 adults measured 217.
NARROWEST_ADULT_MM, NARROW_ADULT_MM = 190, 210
ENHANCED_BLOOD_HU = 85
PLAUSIBLE_LUNGS_L, SMALLEST_LONE_LUNG_L = (0.7, 12.0), 0.4
# End-stage emphysema can pass the first, but it has a trachea, which the bowel has not.
GAS_HU, GAS_WITH_TRACHEA_HU = -975, -990
UNENCLOSED_LUNG_ML = 300
LARGEST_AIRWAYS_ML = 200
# The tip of a costophrenic recess is often clipped, and 8 cm² of it holds only a few millilitres.
CUT_FROM_CM2 = {Severity.DEFECT: 40.0, Severity.LIMIT: 8.0, Severity.WARNING: 1.0}


def faults_of(stack: Stack, whole: CoarseChest, lungs: Lungs, calibration: Calibration) -> list[ScanIssue]:
    """Return what is wrong with a scan, the gravest first."""
    of_extent = [
        *_coverage(stack, whole, lungs),
        *_mask(stack, whole, lungs),
        *_gaps(stack),
        *_pixel_size(stack),
    ]
    of_density = [
        *pleural_air_faults(stack, lungs),
        *_contrast(lungs, calibration),
        *_thickness(stack),
        *_protocol(stack),
        *calibration.faults(),
    ]
    found = [*(replace(fault, affects_volume=True) for fault in of_extent), *of_density]
    named = [replace(fault, series=stack.source.label) for fault in found]
    return sorted([*named, *_age(stack)], key=lambda fault: -fault.gravity)


def slice_mm(stack: Stack) -> float:
    return max(stack.thickness_mm or 0, stack.grid.spacing_zyx_mm[0])


def is_spaced(stack: Stack) -> bool:
    return stack.thickness_mm is not None and stack.grid.spacing_zyx_mm[0] > 1.5 * stack.thickness_mm


def _has_both_lungs(lungs: Lungs) -> bool:
    return all((lungs.sides == side).any() for side in (RIGHT, LEFT))


def _is_child_sized(lungs: Lungs, age_years: float | None) -> bool:
    """Anonymisers overwrite ages and dates, so the body is judged too. One lung alone says nothing."""
    columns, counts = Box.around(lungs.sides).x, np.bincount(lungs.sides[lungs.mask], minlength=3)[1:]
    return bool(
        (columns.stop - columns.start) * VOXEL_MM
        < (NARROW_ADULT_MM if age_years is None else NARROWEST_ADULT_MM)
        and counts.min() > counts.max() / 2
    )


def _coverage(stack: Stack, whole: CoarseChest, lungs: Lungs) -> Iterator[ScanIssue]:
    areas_cm2 = cut_areas_cm2(lungs)
    if not _has_both_lungs(lungs) and unenclosed_lung_ml(whole) > UNENCLOSED_LUNG_ML:
        areas_cm2[FIELD_EDGE] = np.inf
    for edge, area_cm2 in areas_cm2.items():
        gravity = next((gravity for gravity, least in CUT_FROM_CM2.items() if area_cm2 >= least), None)
        if gravity is Severity.WARNING:
            yield ScanIssue(
                gravity, f"a tip of lung ({area_cm2:.0f} cm²) is cut by the {edge}", in_summary=False
            )
        elif gravity is not None:
            cut = f"the lungs are cut by the {edge}, so some lung is not measured"
            yield ScanIssue(gravity, cut, "Both lungs must be whole, apex to base.")
    if missing := _missing_slices(stack, lungs):
        count = "1 slice is" if missing == 1 else f"{missing} slices are"
        yield ScanIssue(
            Severity.DEFECT, f"there is a gap in the lungs: {count} missing", "Send the whole series."
        )


def _missing_slices(stack: Stack, lungs: Lungs) -> int:
    span = Box.around(lungs.sides).z
    ends = lungs.chest.grid.to_lps_mm([(span.start - 0.5, 0, 0), (span.stop - 0.5, 0, 0)])
    lowest, highest = stack.grid.to_index_zyx(ends)[:, 0]
    return sum(
        frame is None and lowest - 0.5 <= z <= highest + 0.5 for z, frame in enumerate(stack.source.frames)
    )


def _mask(stack: Stack, whole: CoarseChest, lungs: Lungs) -> Iterator[ScanIssue]:
    has_both, has_trachea = _has_both_lungs(lungs), lungs.airways.any()
    least_l, most_l = PLAUSIBLE_LUNGS_L
    if not (least_l if has_both else SMALLEST_LONE_LUNG_L) <= lungs.volume_l <= most_l:
        yield ScanIssue(
            Severity.DEFECT, f"the lungs found hold {lungs.volume_l:.1f} L, which is not plausible"
        )
    elif np.median(lungs.chest.hu[lungs.mask]) < (GAS_WITH_TRACHEA_HU if has_trachea else GAS_HU):
        yield ScanIssue(
            Severity.DEFECT, "what was found in place of lungs is nearly pure gas, as in the bowel"
        )
    elif _is_child_sized(lungs, stack.age_years):
        small = "the chest is as small as a child's, and the methods were made for adults"
        yield ScanIssue(Severity.LIMIT, small, "If the patient is an adult, check the voxel size.")
    elif not has_both:
        yield ScanIssue(Severity.WARNING, "only one aerated lung was found")
    if np.count_nonzero(lungs.airways) * VOXEL_ML > LARGEST_AIRWAYS_ML:
        yield ScanIssue(Severity.DEFECT, "the central airways could not be separated from the lungs")
    elif not has_trachea:
        missed = "the trachea was not found, so large airways may count as lung"
        yield ScanIssue(Severity.WARNING, missed, in_summary=False)
    if mirrored := mirror_warning(whole, lungs):
        yield ScanIssue(Severity.WARNING, mirrored)


def _gaps(stack: Stack) -> Iterator[ScanIssue]:
    if is_spaced(stack):
        spacing = f"{stack.thickness_mm:g} mm slices lie {stack.grid.spacing_zyx_mm[0]:.3g} mm apart"
        yield ScanIssue(
            Severity.LIMIT, f"{spacing}, which leaves gaps in the lungs", "Slices must be contiguous."
        )
    elif slice_mm(stack) > THICKEST_FOR_VOLUME_MM * ROUNDING:
        thick = f"slices are {slice_mm(stack):.3g} mm thick, which blurs the edges of the lungs"
        yield ScanIssue(
            Severity.LIMIT, thick, f"The limit for lung volumes is {THICKEST_FOR_VOLUME_MM:g} mm."
        )


def _pixel_size(stack: Stack) -> Iterator[ScanIssue]:
    """No scanner's matrix has pixels of exactly 1 mm, but the anatomy cannot show an error this small."""
    (_, rows, columns), (_, *pixel_mm) = stack.grid.shape_zyx, stack.grid.spacing_zyx_mm
    if rows == columns and rows in SCANNER_MATRICES and pixel_mm == [1, 1]:
        default = (
            "the pixel size is exactly 1 mm, which may be a converter's default and would make volumes wrong"
        )
        yield ScanIssue(Severity.WARNING, default, "Check it against the original images.")


def _thickness(stack: Stack) -> Iterator[ScanIssue]:
    if is_spaced(stack):
        return
    thick = f"slices are {slice_mm(stack):.3g} mm thick, which hides some emphysema"
    if slice_mm(stack) > THICKEST_MM * ROUNDING:
        yield ScanIssue(Severity.LIMIT, thick, f"For lung density the limit is {THICKEST_MM:g} mm.")
    elif slice_mm(stack) > THICK_MM * ROUNDING:
        yield ScanIssue(Severity.WARNING, thick, f"Slices of {THICK_MM:g} mm or less are best.")


def _protocol(stack: Stack) -> Iterator[ScanIssue]:
    if stack.is_lossy:
        yield ScanIssue(
            Severity.LIMIT, "lossy compression has altered the densities", "Send the original images."
        )
    if not stack.is_original:
        derived = "the images are derived, not the scanner's original reconstruction"
        yield ScanIssue(Severity.WARNING, derived, in_summary=False)


def _age(stack: Stack) -> Iterator[ScanIssue]:
    if stack.age_years is None:
        unknown = "the patient's age is unknown"
        yield ScanIssue(Severity.WARNING, unknown, "The thresholds hold for adults only.", in_summary=False)
    elif stack.age_years < YOUNGEST_YEARS:
        child = f"the patient is under {YOUNGEST_YEARS}, and the methods were made for adults"
        yield ScanIssue(Severity.LIMIT, child, affects_volume=True)


def pleural_air_faults(stack: Stack, lungs: Lungs) -> Iterator[ScanIssue]:
    if lungs.pleural_air_ml:
        # This can reach the patient's record, so it names no diagnosis.
        air = f"about {round(lungs.pleural_air_ml, -1):.0f} mL of air without vessels lines the chest wall"
        remedy = "It is not counted as lung. Have a radiologist look at the scan."
        yield ScanIssue(Severity.DEFECT, air, remedy, series=stack.source.label)


def _contrast(lungs: Lungs, calibration: Calibration) -> Iterator[ScanIssue]:
    if (blood_hu := blood_pool_hu(lungs) + calibration.offset_hu) > ENHANCED_BLOOD_HU:
        enhanced = f"intravenous contrast raises lung density (the blood measures {blood_hu:.0f} HU)"
        yield ScanIssue(Severity.LIMIT, enhanced, "Lung density needs an unenhanced scan.")
