"""The response map and mechanics of an inspiration and an expiration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import measures, segments
from analyzers.ct.lobes import find_lobes
from analyzers.ct.outcome import HISTOGRAM_EDGES_HU, finished, histogram_bins
from analyzers.ct.pair_measures import MeasuredPair
from analyzers.ct.phases import Phase, prepare
from analyzers.ct.prm import Response
from analyzers.ct.regions import Division, divisions_of
from analyzers.ct.scans import EXPIRATION, INSPIRATION, require_chest_scans
from analyzers.ct.selection import Choice, choose_pair
from analyzers.ct.thresholds import EMPHYSEMA_HU, TRAPPING_HU
from analyzers.devices import choose_device
from analyzers.errors import UnfitInputError
from analyzers.protocol import Analyzer, Case
from analyzers.registration.aligned import AlignedPair
from analyzers.registration.fitting import register
from analyzers.registration.levels import levels_for
from analyzers.registration.tissue import TissueImage
from analyzers.results import Findings, Histogram, HistogramAxis, LabelMap, Measure, Region, Result

MOST_FOLDED_PCT = 0.1
LEAST_DICE = 0.9
# Two people's lungs, forced into one shape, correlate up to about 0.35.
LEAST_CORRELATION, GOOD_CORRELATION = 0.5, 0.7


def analyse_pair(analyzer: Analyzer, case: Case) -> Result:
    choice = choose_pair(require_chest_scans(case), force=case.options.force)
    inspiration, expiration = (prepare(choice, role, case) for role in (INSPIRATION, EXPIRATION))
    lobes = find_lobes(case, choice.scans[INSPIRATION].stack, inspiration)
    with case.stage("register"):
        aligned = _align(inspiration, expiration, case.options.device)
        quality = {
            measures.LUNG_OVERLAP: aligned.lung_dice(),
            measures.VESSEL_MATCH: aligned.vessel_correlation(),
            measures.FOLDING: aligned.folded_pct(),
        }
    warnings = _judge(quality, choice)
    with case.stage("measure"):
        pair = MeasuredPair.of(inspiration, expiration, aligned)
        findings = _findings(pair, divisions_of(inspiration, lobes.labels), quality)
        if case.options.maps:
            findings = replace(findings, maps=pair.maps(findings.label_maps))
    return finished(analyzer, choice, lobes, findings, warnings)


def _align(inspiration: Phase, expiration: Phase, device_name: str) -> AlignedPair:
    device = choose_device(device_name)
    fixed, moving = (TissueImage.of(phase.volume, phase.sides, device) for phase in (inspiration, expiration))
    levels = levels_for(inspiration.volume.grid, expiration.volume.grid)
    return AlignedPair.of(fixed, moving, register(fixed, moving, levels))


def _judge(quality: dict[Measure, float], choice: Choice) -> list[str]:
    """Return the warnings on a registration, or decline it."""
    dice, correlation, folded_pct = quality.values()
    if folded_pct > MOST_FOLDED_PCT:
        fault = f"the registration folds in {folded_pct:.1f} % of the lung"
    elif dice < LEAST_DICE:
        fault = f"their lungs overlap by only {dice:.2f} (Dice), and {LEAST_DICE} is needed"
    elif correlation < LEAST_CORRELATION:
        fault = f"their vessels correlate by only {correlation:.2f}, and {LEAST_CORRELATION} is needed"
    elif correlation < GOOD_CORRELATION:
        return [f"The two phases' vessels match only fairly ({correlation:.2f}). Check for motion."]
    else:
        return []
    causes = "Check both for breathing motion, and that they show the same patient."
    raise UnfitInputError(f"The two phases could not be aligned: {fault}. {causes}", choice.passed_over)


def _findings(pair: MeasuredPair, divisions: Sequence[Division], quality: dict[Measure, float]) -> Findings:
    regions = [region for division in divisions for region in pair.regions(division)]
    classes = LabelMap("prm", "PRM", pair.inspiration.as_labels(pair.response.classes), segments.PRM_CLASSES)
    return Findings(
        title="Parametric response map",
        summary=_summary(regions[0]),
        reference=pair.inspiration.volume,
        regions=tuple(regions),
        label_maps=(classes, *(division.label_map for division in divisions)),
        histogram=_joint_histogram(pair.response),
        quality=quality,
        notes=pair.inspiration.notes + pair.expiration.notes,
    )


def _summary(whole: Region) -> str:
    said = {measure: measure.format(value) for measure, value in whole.values.items()}
    return (
        f"Parametric response mapping shows {said[measures.FSAD]} functional small airways disease, "
        f"{said[measures.EMPHYSEMA]} emphysema and {said[measures.NORMAL]} lung with neither; lung volume "
        f"is {said[measures.INSPIRATORY_VOLUME]} on inspiration and "
        f"{said[measures.EXPIRATORY_VOLUME]} on expiration."
    )


def _joint_histogram(response: Response) -> Histogram:
    size = len(HISTOGRAM_EDGES_HU)
    cells = histogram_bins(response.inspiration_hu).astype(np.uint16) * size + histogram_bins(
        response.expiration_hu
    )
    axes = (
        HistogramAxis("Inspiration", HISTOGRAM_EDGES_HU, EMPHYSEMA_HU),
        HistogramAxis("Expiration", HISTOGRAM_EDGES_HU, TRAPPING_HU),
    )
    return Histogram(
        "Joint density", axes, np.bincount(cells, minlength=size**2).reshape(size, size)[:-1, :-1]
    )
