"""Air trapping on the spaced expiratory slices of an HRCT. They sample the lung, and give no response map."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from analyzers.ct import fitness, measures, segments
from analyzers.ct.breath import says_expiration, says_inspiration
from analyzers.ct.calibration import Calibration
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.kernels import Texture
from analyzers.ct.phases import Phase, normalize_kernel
from analyzers.ct.scans import EXPIRATION, MAX_SCAN_WIDTH_MM, ChestScan, ChestScans
from analyzers.ct.selection import GOOD_FALL_PCT, MIN_FALL_PCT, POOR_EFFORT
from analyzers.devices import choose_device
from analyzers.dicom.stacks import Stack, find_spaced_stacks, is_axial_ct, read_volume
from analyzers.dicom.studies import Study
from analyzers.errors import UnfitInputError
from analyzers.geometry import Floats, Grid, Hounsfield
from analyzers.lungs.coarse import CoarseChest
from analyzers.lungs.segmentation import LEFT, RIGHT, Lungs, find_lungs, sides_at_full_resolution
from analyzers.masks import (
    flat_indices,
    plane_counts,
)
from analyzers.protocol import Case
from analyzers.resampling import DeviceVolume
from analyzers.results import Measure, SecondScan, Segment
from analyzers.thresholds import TRAPPING_HU

MIN_SLICES = 3
MIN_AREA_CM2 = 20  # of lung in a slice
MIN_CORRELATION = 0.4
_STRETCHES = np.arange(1, 1.61, 0.02)  # the length of the lungs on inspiration over that on expiration
_STEP_MM, _MARGIN_MM = 4.0, 20.0
_MATCH_PIXELS = (48, 64)
_BOTH_LUNGS, _RIGHT_LUNG, _LEFT_LUNG = segments.LUNGS
_SIDES = {_BOTH_LUNGS: (RIGHT, LEFT), _RIGHT_LUNG: (RIGHT,), _LEFT_LUNG: (LEFT,)}
SAMPLE_NOTE = (
    "The expiratory slices are spaced, so air trapping is only sampled and there is no response map."
)

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class AirTrappingSample:
    values: dict[Segment, dict[Measure, float]] = field(default_factory=dict)
    slices: SecondScan | None = None  # None if the study has no fit expiratory slices
    issues: Sequence[ScanIssue] = ()

    def summary(self) -> Iterator[str]:
        if self.slices:
            laa, ratio = (measure.format(value) for measure, value in self.values[_BOTH_LUNGS].items())
            yield (
                f"In a sample of {len(self.slices.matched_z)} expiratory slices, {laa} of the lung is at or "
                f"below −856 HU (air trapping), and the expiratory to inspiratory density ratio is {ratio}."
            )


def sample_air_trapping(
    scan: ChestScan, inspiration: Phase, found: ChestScans, case: Case
) -> AirTrappingSample:
    """Use the first fit series. An unfit one gets a warning only if it is described as an expiration."""
    issues = []
    for stack in [] if case.options.series else _spaced_stacks(found, case.study):
        if says_inspiration(stack.description):
            continue
        try:
            with case.stage("measure"):
                return _measure(stack, scan, inspiration, case)
        except UnfitInputError as error:
            if says_expiration(stack.description):
                unused = f"air trapping was not measured on {stack.source.label}"
                issues.append(ScanIssue(Severity.WARNING, unused, str(error), in_summary=False))
    return AirTrappingSample(issues=issues[:1] or list(_too_few_slices(case)))


def _spaced_stacks(found: ChestScans, study: Study) -> Iterator[Stack]:
    """Skip each series whose slices all form one contiguous scan, so that it is not sorted a second time."""
    slice_counts = Counter(instance.series_uid for instance in study.instances for _ in instance.slices)
    stacks = [
        each.stack for each in found.scans if each.stack.thickness_mm and not fitness.is_spaced(each.stack)
    ]
    sources = [stack.source for stack in stacks if all(stack.source.frames)]
    contiguous = {source.uid for source in sources if len(source.frames) == slice_counts[source.uid]}
    others = tuple(instance for instance in study.instances if instance.series_uid not in contiguous)
    return find_spaced_stacks(replace(study, instances=others), MIN_SLICES)


def _too_few_slices(case: Case) -> Iterator[ScanIssue]:
    counts = Counter(
        instance.series_uid
        for instance in filter(is_axial_ct, case.study.instances)
        for image in instance.slices
        if says_expiration(image.technique.description)
    )
    if counts and max(counts.values()) < MIN_SLICES:
        advice = f"That needs {MIN_SLICES} or more expiratory slices in one series."
        yield ScanIssue(Severity.WARNING, "air trapping was not measured", advice, in_summary=False)


def _measure(stack: Stack, scan: ChestScan, inspiration: Phase, case: Case) -> AirTrappingSample:
    exhaled, matched_z = _prepare_slices(stack, scan, inspiration, case)
    inhaled_hu, inhaled_sides = inspiration.volume.hu[matched_z], inspiration.sides[matched_z]
    values = {}
    for segment, labels in _SIDES.items():
        before = inhaled_hu[np.isin(inhaled_sides, labels)]
        after = exhaled.volume.hu[np.isin(exhaled.sides, labels)]
        if before.size and after.size:
            values[segment] = {
                measures.SAMPLE_LAA856: float(100 * np.mean(after <= TRAPPING_HU)),
                measures.SAMPLE_DENSITY_RATIO: float(after.mean() / before.mean()),
            }
    effort = _check_effort(inhaled_hu[inhaled_sides > 0], exhaled.volume.hu[exhaled.sides > 0])
    issues = [replace(issue, series=stack.source.label) for issue in (*effort, *exhaled.issues)]
    slices = SecondScan("Expiration", exhaled.volume, exhaled.sides, tuple(matched_z.tolist()))
    return AirTrappingSample(values, slices, issues)


def _prepare_slices(stack: Stack, scan: ChestScan, inspiration: Phase, case: Case) -> tuple[Phase, Indices]:
    """Return the slices that show lung, ready to measure, and the inspiration's z that matches each."""
    if scan.posture and (posture := stack.patient_position[2:]) and posture != scan.posture:
        raise UnfitInputError("The patient lay in another position than for the inspiration.")
    slices = DeviceVolume.of(read_volume(stack), choose_device(case.options.device))
    filled, planes = _fill_gaps(slices)
    chest = CoarseChest.of(filled)
    if (lungs := find_lungs(chest)) is None:
        raise UnfitInputError("No lungs were found in that series.")
    calibration = Calibration.of(filled, chest, lungs)
    _check_fitness(stack, lungs, calibration)
    sides = sides_at_full_resolution(lungs, filled)[planes.tolist()]
    slices = calibration.dequantize(calibration.remove_offset(slices), sides)
    areas_cm2 = plane_counts(sides.bool(), 0).cpu().numpy() * np.prod(slices.grid.spacing_zyx_mm[1:]) / 100
    if len(used := np.flatnonzero(areas_cm2 > MIN_AREA_CM2)) < MIN_SLICES:
        raise UnfitInputError(f"Fewer than {MIN_SLICES} slices of that series show the lungs.")
    matches = _matching_z(lungs, _nearest_z(planes[used], filled.grid, lungs.chest.grid), scan.lungs)
    # HRCT slices often have a sharper kernel than the inspiration, so their own texture is measured.
    texture = Texture.of(filled, lungs)
    phase = Phase(_subset(slices, used), sides[used.tolist()], tuple(calibration.issues()))
    matched_z = _nearest_z(matches, scan.lungs.chest.grid, inspiration.volume.grid)
    return normalize_kernel(phase, EXPIRATION, texture, texture), matched_z


def _check_fitness(stack: Stack, lungs: Lungs, calibration: Calibration) -> None:
    if fitness.cut_areas_cm2(lungs)[fitness.Edge.FIELD] >= fitness.CUT_FROM_CM2[Severity.DEFECT]:
        raise UnfitInputError(f"The lungs are cut by the {fitness.Edge.FIELD}.")
    for issue in fitness.density_issues(stack, lungs, calibration, stack.thickness_mm or 0):
        if issue.severity >= Severity.LIMIT:
            raise UnfitInputError(issue.message)


def _check_effort(inhaled_hu: Hounsfield, exhaled_hu: Hounsfield) -> Iterator[ScanIssue]:
    # Lung keeps its mass, so its rise in density gives its fall in volume.
    fall_pct = 100 * (1 - (inhaled_hu.mean() + 1000) / (exhaled_hu.mean() + 1000))
    if fall_pct < MIN_FALL_PCT:
        raise UnfitInputError("The lungs are hardly denser than on inspiration, as after a weak breath out.")
    if fall_pct < GOOD_FALL_PCT:
        weak = f"the sampled lung shrinks by only {fall_pct:.0f} % on expiration, and {POOR_EFFORT}"
        yield ScanIssue(Severity.WARNING, weak)


def _fill_gaps(slices: DeviceVolume) -> tuple[DeviceVolume, Indices]:
    """Fill the gaps with the nearest slice, so that segmentation works. Also return each slice's new z."""
    positions = [frame.position_lps_mm for frame in slices.source.frames if frame]
    heights_mm = np.dot(positions, slices.grid.axes_lps[0])
    if max(np.ptp(heights_mm), *slices.grid.extent_zyx_mm[1:]) > MAX_SCAN_WIDTH_MM:
        raise UnfitInputError(f"That series is more than {MAX_SCAN_WIDTH_MM:,} mm long or wide.")
    planes = ((heights_mm - heights_mm[0] + _MARGIN_MM) / _STEP_MM).round().astype(np.intp)
    nearest = np.abs(np.arange(planes[-1] + planes[0] + 1)[:, None] - planes).argmin(1)
    hu = slices.hu[nearest.tolist()]
    spacing_mm = (_STEP_MM, *slices.grid.spacing_zyx_mm[1:])
    grid = replace(slices.grid, shape_zyx=(len(hu), *slices.grid.shape_zyx[1:]), spacing_zyx_mm=spacing_mm)
    return DeviceVolume(hu, grid, slices.source), planes


def _subset(slices: DeviceVolume, used: Indices) -> DeviceVolume:
    hu, frames = slices.hu[used.tolist()], tuple(slices.source.frames[index] for index in used)
    return DeviceVolume(
        hu,
        replace(slices.grid, shape_zyx=(len(hu), *slices.grid.shape_zyx[1:])),
        replace(slices.source, frames=frames),
    )


def _nearest_z(zs: Indices, source: Grid, target: Grid) -> Indices:
    indices = target.to_index_zyx(source.to_lps_mm(np.outer(zs, (1, 0, 0))))[:, 0]
    return indices.round().clip(0, target.shape_zyx[0] - 1).astype(np.intp)


def _matching_z(expiration: Lungs, expiratory_z: Indices, inspiration: Lungs) -> Indices:
    """Return the inspiratory level that shows the anatomy of each expiratory one, on the coarse grids.

    The lungs rise and shorten on expiration, so the table's position is no guide. One shift and one stretch
    are fitted to all slices together, since a single slice can resemble the wrong level.
    """
    zs = flat_indices(plane_counts(inspiration.mask, 0)).cpu().numpy()
    correlations = _slice_features(expiration, expiratory_z) @ _slice_features(inspiration, zs).T
    offsets = _STRETCHES[:, None] * (expiratory_z - expiratory_z.mean())
    levels = np.arange(len(zs))[:, None, None] + offsets  # for each shift, stretch and slice
    fits = levels.round().astype(np.intp).reshape(-1, len(expiratory_z))
    within = fits.clip(0, len(zs) - 1)
    scores = (correlations[np.arange(len(expiratory_z)), within] * (fits == within)).mean(1)
    if scores.max() < MIN_CORRELATION:
        raise UnfitInputError("The expiratory slices could not be matched to levels of the inspiratory scan.")
    return np.asarray(zs[within[scores.argmax()]])


def _slice_features(lungs: Lungs, zs: Indices) -> Floats:
    """Return each slice's outline, mediastinum and large vessels as a unit vector, scaled to the lungs."""
    from scipy import ndimage  # slow to import, and seldom needed

    hu = lungs.chest.hu[zs.tolist(), lungs.box.y, lungs.box.x].cpu().numpy()
    soft = ndimage.gaussian_filter(hu.clip(-1000, 0), (0, 1, 1))
    scaled = ndimage.zoom(soft, (1, *np.divide(_MATCH_PIXELS, soft.shape[1:])), order=1)
    detail = (scaled - ndimage.gaussian_filter(scaled, (0, 6, 6))).reshape(len(zs), -1)
    return np.asarray(detail / (np.linalg.norm(detail, axis=1, keepdims=True) + 1e-6))
