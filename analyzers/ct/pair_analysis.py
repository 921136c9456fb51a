"""The response map and mechanics of an inspiration and an expiration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import measures, segments
from analyzers.ct.lobes import find_lobes
from analyzers.ct.phases import prepare
from analyzers.ct.prm import ResponseMap
from analyzers.ct.region_measures import LungDivision, divisions_of
from analyzers.ct.registered_pair import MeasuredPair, align
from analyzers.ct.reporting import (
    changed_thresholds,
    distribution,
    finished,
    histogram_bins,
    histogram_edges_hu,
)
from analyzers.ct.scans import EXPIRATION, INSPIRATION, require_chest_scans
from analyzers.ct.scores import pair_inputs, with_scores
from analyzers.ct.selection import choose_pair
from analyzers.protocol import Analyzer, Case
from analyzers.results import (
    Findings,
    Histogram,
    HistogramAxis,
    LabelMap,
    Measure,
    Region,
    Result,
    SecondScan,
)
from analyzers.thresholds import PRM_CEILING_HU


def analyze_pair(analyzer: Analyzer, case: Case) -> Result:
    choice = choose_pair(require_chest_scans(case), force=case.options.force)
    inspiration, expiration = (prepare(choice, role, case) for role in (INSPIRATION, EXPIRATION))
    lobes = find_lobes(case, choice.scans[INSPIRATION].stack, inspiration)
    aligned, quality, faults = align(inspiration, expiration, choice, case)
    with case.stage("measure"):
        pair = MeasuredPair.of(inspiration, expiration, aligned, case.options.thresholds)
        findings = _findings(pair, divisions_of(inspiration, lobes.labels), quality)
        if case.options.maps:
            findings = replace(findings, maps=pair.maps(findings.label_maps))
    faults += [*inspiration.faults, *expiration.faults, *lobes.faults]
    return with_scores(finished(analyzer, choice, findings, faults, lobes.inputs), pair_inputs(pair), case)


def _findings(
    pair: MeasuredPair, divisions: Sequence[LungDivision], quality: dict[Measure, float]
) -> Findings:
    regions = [region for division in divisions for region in pair.regions(division)]
    labels, thresholds = pair.inspiration.as_labels(pair.response.classes), pair.response.thresholds
    diseases = {measures.EMPHYSEMA: "Emphysema", measures.FSAD: "Small airways disease"}
    sentences = [_summary(regions[0]), *distribution(regions, diseases), *changed_thresholds(thresholds)]
    return Findings(
        title="Parametric response map",
        summary=" ".join(sentences),
        reference=pair.inspiration.volume,
        regions=tuple(regions),
        label_maps=(
            LabelMap("prm", "PRM", labels, segments.prm_classes(thresholds)),
            *(division.label_map for division in divisions),
        ),
        histogram=_joint_histogram(pair.response),
        quality=quality,
        parameters=(thresholds.emphysema_parameter, thresholds.trapping_parameter),
        second_scan=SecondScan("Expiration", pair.expiration.volume, pair.expiration.sides),
    )


def _summary(whole: Region) -> str:
    said = {measure: measure.format(value) for measure, value in whole.values.items()}
    return (
        f"Parametric response mapping shows {said[measures.FSAD]} functional small airways disease, "
        f"{said[measures.EMPHYSEMA]} emphysema and {said[measures.NORMAL]} lung with neither; lung volume "
        f"is {said[measures.INSPIRATORY_VOLUME]} on inspiration and "
        f"{said[measures.EXPIRATORY_VOLUME]} on expiration."
    )


def _joint_histogram(response: ResponseMap) -> Histogram:
    edges_hu, thresholds = histogram_edges_hu(PRM_CEILING_HU), response.thresholds
    size = len(edges_hu)
    inhaled, exhaled = (
        histogram_bins(hu, edges_hu) for hu in (response.inspiration_hu, response.expiration_hu)
    )
    counts = np.bincount(inhaled.astype(np.uint16) * size + exhaled, minlength=size**2).reshape(size, size)
    axes = (
        HistogramAxis("Inspiration", edges_hu, thresholds.emphysema_hu),
        HistogramAxis("Expiration", edges_hu, thresholds.trapping_hu),
    )
    return Histogram("Joint density", axes, counts[:-1, :-1])
