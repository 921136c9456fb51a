"""Which figures a scan can support. docs/ct.md lists the rules."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from analyzers.ct import signs
from analyzers.ct.anatomy import SCANNER_MATRICES, mirror_warning
from analyzers.ct.calibration import Calibration
from analyzers.ct.faults import Fault, Gravity
from analyzers.dicom.stacks import Stack
from analyzers.geometry import Box
from analyzers.lungs.chest import Chest
from analyzers.lungs.morphology import VOXEL_ML, VOXEL_MM
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs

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
CUT_FROM_CM2 = {Gravity.DEFECT: 40.0, Gravity.LIMIT: 8.0, Gravity.WARNING: 1.0}


def faults_of(stack: Stack, whole: Chest, lungs: Lungs, calibration: Calibration) -> list[Fault]:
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


def _coverage(stack: Stack, whole: Chest, lungs: Lungs) -> Iterator[Fault]:
    areas_cm2 = signs.cut_areas_cm2(lungs)
    if not _has_both_lungs(lungs) and signs.unenclosed_lung_ml(whole) > UNENCLOSED_LUNG_ML:
        areas_cm2[signs.FIELD_EDGE] = np.inf
    for edge, area_cm2 in areas_cm2.items():
        gravity = next((gravity for gravity, least in CUT_FROM_CM2.items() if area_cm2 >= least), None)
        if gravity is Gravity.WARNING:
            yield Fault(gravity, f"a tip of lung ({area_cm2:.0f} cm²) is cut by the {edge}", in_summary=False)
        elif gravity is not None:
            cut = f"the lungs are cut by the {edge}, so some lung is not measured"
            yield Fault(gravity, cut, "Both lungs must be whole, apex to base.")
    if missing := _missing_slices(stack, lungs):
        count = "1 slice is" if missing == 1 else f"{missing} slices are"
        yield Fault(Gravity.DEFECT, f"there is a gap in the lungs: {count} missing", "Send the whole series.")


def _missing_slices(stack: Stack, lungs: Lungs) -> int:
    span = Box.around(lungs.sides).z
    ends = lungs.chest.grid.to_lps_mm([(span.start - 0.5, 0, 0), (span.stop - 0.5, 0, 0)])
    lowest, highest = stack.grid.to_index_zyx(ends)[:, 0]
    return sum(
        frame is None and lowest - 0.5 <= z <= highest + 0.5 for z, frame in enumerate(stack.source.frames)
    )


def _mask(stack: Stack, whole: Chest, lungs: Lungs) -> Iterator[Fault]:
    has_both, has_trachea = _has_both_lungs(lungs), lungs.airways.any()
    least_l, most_l = PLAUSIBLE_LUNGS_L
    if not (least_l if has_both else SMALLEST_LONE_LUNG_L) <= lungs.volume_l <= most_l:
        yield Fault(Gravity.DEFECT, f"the lungs found hold {lungs.volume_l:.1f} L, which is not plausible")
    elif np.median(lungs.chest.hu[lungs.mask]) < (GAS_WITH_TRACHEA_HU if has_trachea else GAS_HU):
        yield Fault(Gravity.DEFECT, "what was found in place of lungs is nearly pure gas, as in the bowel")
    elif _is_child_sized(lungs, stack.age_years):
        small = "the chest is as small as a child's, and the methods were made for adults"
        yield Fault(Gravity.LIMIT, small, "If the patient is an adult, check the voxel size.")
    elif not has_both:
        yield Fault(Gravity.WARNING, "only one aerated lung was found")
    if np.count_nonzero(lungs.airways) * VOXEL_ML > LARGEST_AIRWAYS_ML:
        yield Fault(Gravity.DEFECT, "the central airways could not be separated from the lungs")
    elif not has_trachea:
        missed = "the trachea was not found, so large airways may count as lung"
        yield Fault(Gravity.WARNING, missed, in_summary=False)
    if mirrored := mirror_warning(whole, lungs):
        yield Fault(Gravity.WARNING, mirrored)


def _gaps(stack: Stack) -> Iterator[Fault]:
    if is_spaced(stack):
        spacing = f"{stack.thickness_mm:g} mm slices lie {stack.grid.spacing_zyx_mm[0]:.3g} mm apart"
        yield Fault(Gravity.LIMIT, f"{spacing}, which leaves gaps in the lungs", "Slices must be contiguous.")
    elif slice_mm(stack) > THICKEST_FOR_VOLUME_MM * ROUNDING:
        thick = f"slices are {slice_mm(stack):.3g} mm thick, which blurs the edges of the lungs"
        yield Fault(Gravity.LIMIT, thick, f"The limit for lung volumes is {THICKEST_FOR_VOLUME_MM:g} mm.")


def _pixel_size(stack: Stack) -> Iterator[Fault]:
    """No scanner's matrix has pixels of exactly 1 mm, but the anatomy cannot show an error this small."""
    (_, rows, columns), (_, *pixel_mm) = stack.grid.shape_zyx, stack.grid.spacing_zyx_mm
    if rows == columns and rows in SCANNER_MATRICES and pixel_mm == [1, 1]:
        default = (
            "the pixel size is exactly 1 mm, which may be a converter's default and would make volumes wrong"
        )
        yield Fault(Gravity.WARNING, default, "Check it against the original images.")


def _thickness(stack: Stack) -> Iterator[Fault]:
    if is_spaced(stack):
        return
    thick = f"slices are {slice_mm(stack):.3g} mm thick, which hides some emphysema"
    if slice_mm(stack) > THICKEST_MM * ROUNDING:
        yield Fault(Gravity.LIMIT, thick, f"For lung density the limit is {THICKEST_MM:g} mm.")
    elif slice_mm(stack) > THICK_MM * ROUNDING:
        yield Fault(Gravity.WARNING, thick, f"Slices of {THICK_MM:g} mm or less are best.")


def _protocol(stack: Stack) -> Iterator[Fault]:
    if stack.is_lossy:
        yield Fault(Gravity.LIMIT, "lossy compression has altered the densities", "Send the original images.")
    if not stack.is_original:
        derived = "the images are derived, not the scanner's original reconstruction"
        yield Fault(Gravity.WARNING, derived, in_summary=False)


def _age(stack: Stack) -> Iterator[Fault]:
    if stack.age_years is None:
        unknown = "the patient's age is unknown"
        yield Fault(Gravity.WARNING, unknown, "The thresholds hold for adults only.", in_summary=False)
    elif stack.age_years < YOUNGEST_YEARS:
        child = f"the patient is under {YOUNGEST_YEARS}, and the methods were made for adults"
        yield Fault(Gravity.LIMIT, child, affects_volume=True)


def pleural_air_faults(stack: Stack, lungs: Lungs) -> Iterator[Fault]:
    if lungs.pleural_air_ml:
        # This can reach the patient's record, so it names no diagnosis.
        air = f"about {round(lungs.pleural_air_ml, -1):.0f} mL of air without vessels lines the chest wall"
        remedy = "It is not counted as lung. Have a radiologist look at the scan."
        yield Fault(Gravity.DEFECT, air, remedy, series=stack.source.label)


def _contrast(lungs: Lungs, calibration: Calibration) -> Iterator[Fault]:
    if (blood_hu := signs.blood_pool_hu(lungs) + calibration.offset_hu) > ENHANCED_BLOOD_HU:
        enhanced = f"intravenous contrast raises lung density (the blood measures {blood_hu:.0f} HU)"
        yield Fault(Gravity.LIMIT, enhanced, "Lung density needs an unenhanced scan.")
