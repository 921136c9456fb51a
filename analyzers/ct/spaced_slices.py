"""Air trapping from the spaced expiratory slices of an HRCT: a sample of the lung, never a response map."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from analyzers.ct import fitness, measures
from analyzers.ct.breath import says_expiration, says_inspiration
from analyzers.ct.calibration import Calibration
from analyzers.ct.fitness import CUT_FROM_CM2, ENHANCED_BLOOD_HU, ROUNDING, THICKEST_MM
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture
from analyzers.ct.phases import Phase, with_soft_kernel
from analyzers.ct.scans import EXPIRATION, LARGEST_SCAN_MM, ChestScan
from analyzers.ct.selection import GOOD_CHANGE_PCT, LEAST_CHANGE_PCT
from analyzers.devices import choose_device
from analyzers.dicom.stacks import Stack, find_spaced_stacks, is_axial_ct, read_volume
from analyzers.errors import UnfitInputError
from analyzers.geometry import Box, Floats, Grid, Volume
from analyzers.lungs.coarse import CoarseChest
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs, find_lungs, sides_at_full_resolution
from analyzers.protocol import Case
from analyzers.results import Measure, SecondScan
from analyzers.thresholds import TRAPPING_HU

LEAST_SLICES = 3
LEAST_AREA_CM2 = 20  # of lung in a slice
LEAST_CORRELATION = 0.4
_STRETCHES = np.arange(1, 1.61, 0.02)  # the length of the lungs on inspiration over that on expiration
_STEP_MM, _MARGIN_MM = 4.0, 20.0
_MATCH_PIXELS = (48, 64)
_SIDES = {"whole_lung": (RIGHT, LEFT), "right_lung": (RIGHT,), "left_lung": (LEFT,)}

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class AirTrappingSample:
    values: dict[str, dict[Measure, float]] = field(default_factory=dict)  # by region
    slices: SecondScan | None = None
    faults: Sequence[ScanIssue] = ()

    @property
    def summary(self) -> str:
        if self.slices is None:
            return ""
        laa, ratio = (measure.format(value) for measure, value in self.values["whole_lung"].items())
        return (
            f"In a sample of {len(self.slices.matched_z)} expiratory slices, {laa} of the lung is at or "
            f"below −856 HU (air trapping), and the expiratory to inspiratory density ratio is {ratio}."
        )


def sample_air_trapping(scan: ChestScan, inspiration: Phase, case: Case) -> AirTrappingSample:
    """Use the first fit series. An unfit one gets a warning only if it is described as an expiration."""
    faults = []
    for stack in [] if case.options.series else find_spaced_stacks(case.study, LEAST_SLICES):
        if says_inspiration(stack.description):
            continue
        try:
            with case.stage("measure"):
                return _measure(stack, scan, inspiration, case)
        except UnfitInputError as error:
            if says_expiration(stack.description):
                unused = f"air trapping was not measured on {stack.source.label}"
                faults.append(ScanIssue(Severity.WARNING, unused, str(error), in_summary=False))
    return AirTrappingSample(faults=faults[:1] or list(_too_few_slices(case)))


def _too_few_slices(case: Case) -> Iterator[ScanIssue]:
    counts = Counter(
        instance.series_uid
        for instance in filter(is_axial_ct, case.study.instances)
        for image in instance.slices
        if says_expiration(image.technique.description)
    )
    if counts and max(counts.values()) < LEAST_SLICES:
        remedy = f"It needs {LEAST_SLICES} or more expiratory slices in one series."
        yield ScanIssue(Severity.WARNING, "air trapping was not measured", remedy, in_summary=False)


def _measure(stack: Stack, scan: ChestScan, inspiration: Phase, case: Case) -> AirTrappingSample:
    _check_header(stack, scan)
    slices = read_volume(stack)
    filled, planes = _filled(slices)
    chest = CoarseChest.of(filled, choose_device(case.options.device))
    lungs = _checked(find_lungs(chest))
    calibration = Calibration.of(filled, chest, lungs)
    faults = [replace(fault, series=stack.source.label) for fault in calibration.faults()]
    if grave := [fault for fault in faults if fault.gravity >= Severity.LIMIT]:
        raise UnfitInputError(grave[0].sentence)
    sides = sides_at_full_resolution(lungs, filled)[planes]
    slices = calibration.with_fine_steps(calibration.shifted(slices), sides)
    areas_cm2 = np.count_nonzero(sides, (1, 2)) * np.prod(slices.grid.spacing_zyx_mm[1:]) / 100
    if len(used := np.flatnonzero(areas_cm2 > LEAST_AREA_CM2)) < LEAST_SLICES:
        raise UnfitInputError(f"Fewer than {LEAST_SLICES} of its slices show the lungs.")
    # HRCT slices often have a sharper kernel than the inspiration, so their own texture is measured.
    texture = Texture.of(filled, lungs)
    exhaled = with_soft_kernel(Phase(_subset(slices, used), sides[used]), EXPIRATION, texture, texture, case)
    coarse_z = _nearest_z(planes[used], filled.grid, lungs.chest.grid)
    matches = _matching_z(lungs, coarse_z, scan.lungs)
    matched_z = tuple(_nearest_z(matches, scan.lungs.chest.grid, inspiration.volume.grid).tolist())
    inhaled_hu, inhaled_sides = inspiration.volume.hu[list(matched_z)], inspiration.sides[list(matched_z)]
    values, fall_pct = {}, {}
    for region, labels in _SIDES.items():
        before, after = (
            inhaled_hu[np.isin(inhaled_sides, labels)],
            exhaled.volume.hu[np.isin(exhaled.sides, labels)],
        )
        if before.size and after.size:
            values[region] = {
                measures.SAMPLE_LAA856: float(100 * np.mean(after <= TRAPPING_HU)),
                measures.SAMPLE_DENSITY_RATIO: float(after.mean() / before.mean()),
            }
            # Lung keeps its mass, so its rise in density gives its fall in volume.
            fall_pct[region] = 100 * (1 - (before.mean() + 1000) / (after.mean() + 1000))
    faults += [*_effort(fall_pct["whole_lung"], stack), *exhaled.faults]
    return AirTrappingSample(
        values, SecondScan("Expiration", exhaled.volume, exhaled.sides, matched_z), faults
    )


def _check_header(stack: Stack, scan: ChestScan) -> None:
    if stack.is_lossy:
        raise UnfitInputError("Lossy compression has altered its densities.")
    if (stack.thickness_mm or 0) > THICKEST_MM * ROUNDING:
        raise UnfitInputError(f"Its slices are over {THICKEST_MM:g} mm thick.")
    if scan.posture and (posture := stack.patient_position[2:]) and posture != scan.posture:
        raise UnfitInputError("The patient lay in another position than for the inspiration.")


def _effort(fall_pct: float, stack: Stack) -> Iterator[ScanIssue]:
    if fall_pct < LEAST_CHANGE_PCT:
        raise UnfitInputError("Its lungs are hardly denser than on inspiration, as after a poor effort.")
    if fall_pct < GOOD_CHANGE_PCT:
        weak = f"the sampled lung empties by only {fall_pct:.0f} %, and a poor effort looks like air trapping"
        yield ScanIssue(Severity.WARNING, weak, series=stack.source.label)


def _filled(slices: Volume) -> tuple[Volume, Indices]:
    """Fill the gaps with the nearest slice, so that the lung finder works. Return each slice's z too."""
    positions = [frame.position_lps_mm for frame in slices.source.frames if frame]
    heights_mm = np.dot(positions, slices.grid.axes_lps[0])
    if max(np.ptp(heights_mm), *slices.grid.extent_zyx_mm[1:]) > LARGEST_SCAN_MM[1]:
        raise UnfitInputError(f"It is more than {LARGEST_SCAN_MM[1]:,} mm long or wide.")
    planes = ((heights_mm - heights_mm[0] + _MARGIN_MM) / _STEP_MM).round().astype(np.intp)
    nearest = np.abs(np.arange(planes[-1] + planes[0] + 1)[:, None] - planes).argmin(1)
    hu = slices.hu[nearest]
    grid = replace(
        slices.grid, shape_zyx=hu.shape, spacing_zyx_mm=(_STEP_MM, *slices.grid.spacing_zyx_mm[1:])
    )
    return Volume(hu, grid, slices.source), planes


def _checked(lungs: Lungs | None) -> Lungs:
    if lungs is None:
        raise UnfitInputError("No lungs were found in it.")
    if fitness.cut_areas_cm2(lungs)[fitness.FIELD_EDGE] >= CUT_FROM_CM2[Severity.DEFECT]:
        raise UnfitInputError(f"The lungs are cut by the {fitness.FIELD_EDGE}.")
    if fitness.blood_pool_hu(lungs) > ENHANCED_BLOOD_HU:
        raise UnfitInputError("It was scanned with intravenous contrast.")
    return lungs


def _subset(slices: Volume, used: Indices) -> Volume:
    hu, frames = slices.hu[used], tuple(slices.source.frames[index] for index in used)
    return Volume(hu, replace(slices.grid, shape_zyx=hu.shape), replace(slices.source, frames=frames))


def _nearest_z(zs: Indices, source: Grid, target: Grid) -> Indices:
    indices = target.to_index_zyx(source.to_lps_mm(np.outer(zs, (1, 0, 0))))[:, 0]
    return indices.round().clip(0, target.shape_zyx[0] - 1).astype(np.intp)


def _matching_z(expiration: Lungs, expiratory_z: Indices, inspiration: Lungs) -> Indices:
    """Return the inspiratory level that shows the anatomy of each expiratory one, on the coarse grids.

    The lungs rise and shorten on expiration, so the table's position is no guide. One shift and one stretch
    are fitted to all slices together, since a single slice can resemble the wrong level.
    """
    zs = np.flatnonzero(inspiration.mask.any((1, 2)))
    correlations = _patterns(expiration, expiratory_z) @ _patterns(inspiration, zs).T
    offsets = _STRETCHES[:, None] * (expiratory_z - expiratory_z.mean())
    fits = (
        (np.arange(len(zs))[:, None, None] + offsets).round().astype(np.intp).reshape(-1, len(expiratory_z))
    )
    within = fits.clip(0, len(zs) - 1)
    scores = (correlations[np.arange(len(expiratory_z)), within] * (fits == within)).mean(1)
    if scores.max() < LEAST_CORRELATION:
        raise UnfitInputError("Its slices could not be matched to levels of the inspiration.")
    return np.asarray(zs[within[scores.argmax()]])


def _patterns(lungs: Lungs, zs: Indices) -> Floats:
    """Return each slice's outline, mediastinum and large vessels as a unit vector, scaled to the lungs."""
    _, rows, columns = Box.around(lungs.sides)
    soft = ndimage.gaussian_filter(lungs.chest.hu[zs, rows, columns].clip(-1000, 0), (0, 1, 1))
    scaled = ndimage.zoom(soft, (1, *np.divide(_MATCH_PIXELS, soft.shape[1:])), order=1)
    detail = (scaled - ndimage.gaussian_filter(scaled, (0, 6, 6))).reshape(len(zs), -1)
    return np.asarray(detail / (np.linalg.norm(detail, axis=1, keepdims=True) + 1e-6))
