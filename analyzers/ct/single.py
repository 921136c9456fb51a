"""Lung density from one inspiratory scan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import density, measures, segments
from analyzers.ct.lobes import find_lobes
from analyzers.ct.outcome import HISTOGRAM_EDGES_HU, finished, histogram_bins
from analyzers.ct.phases import Phase, prepare
from analyzers.ct.regions import Division, as_voxel_maps, density_tally, divisions_of, measure_regions
from analyzers.ct.scans import INSPIRATION, require_chest_scans
from analyzers.ct.scores import inspiration_inputs, with_scores
from analyzers.ct.selection import choose_inspiration, is_known_inspiration
from analyzers.ct.thresholds import EMPHYSEMA_HU
from analyzers.protocol import Analyzer, Case
from analyzers.results import Findings, Histogram, HistogramAxis, LabelMap, Region, Result

HEADLINES = (measures.INSPIRATORY_VOLUME, measures.LAA950, measures.PERC15)


def analyse_single(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice = choose_inspiration(found, force=case.options.force)
    scan, inspiration = choice.scans[INSPIRATION], prepare(choice, INSPIRATION, case)
    lobes = find_lobes(case, scan.stack, inspiration)
    notes = [] if is_known_inspiration(scan, found.scans) else ["Inspiration assumed."]
    notes += [
        f"No response map was made. {r.reason}" for r in case.results if r.analyzer == analyzer.fallback_for
    ]
    with case.stage("measure"):
        findings = _measure(inspiration, divisions_of(inspiration, lobes.labels), notes)
    if case.options.maps:
        findings = replace(findings, maps=as_voxel_maps(findings.label_maps, inspiration.volume.grid))
    return with_scores(finished(analyzer, choice, lobes, findings), inspiration_inputs(inspiration), case)


def _measure(inspiration: Phase, divisions: Sequence[Division], notes: Sequence[str]) -> Findings:
    hu = inspiration.lung_voxels(inspiration.volume.hu)
    regions = [region for division in divisions for region in _regions(inspiration, division)]
    classes = inspiration.as_labels((hu <= EMPHYSEMA_HU) + np.uint8(1))
    counts = np.bincount(histogram_bins(hu), minlength=len(HISTOGRAM_EDGES_HU))[:-1]
    return Findings(
        title="Lung density",
        summary=_summary(regions[0]),
        reference=inspiration.volume,
        regions=tuple(map(_with_headlines, regions)),
        label_maps=(
            LabelMap("density", "Lung density", classes, segments.DENSITY_CLASSES),
            *(division.label_map for division in divisions),
        ),
        histogram=Histogram(
            "Density", (HistogramAxis("Inspiration", HISTOGRAM_EDGES_HU, EMPHYSEMA_HU),), counts
        ),
        notes=(*notes, *inspiration.notes),
    )


def _regions(inspiration: Phase, division: Division) -> list[Region]:
    grid, tally = inspiration.volume.grid, density_tally(inspiration, division.label_map.labels)
    return measure_regions(
        division.label_map, grid, lambda segment: density.inspiratory_measures(tally[segment], grid.voxel_ml)
    )


def _with_headlines(region: Region) -> Region:
    return replace(
        region, values={replace(m, headline=m in HEADLINES): value for m, value in region.values.items()}
    )


def _summary(whole: Region) -> str:
    volume, laa, perc15 = (measure.format(whole.values[measure]) for measure in HEADLINES)
    return (
        f"Lung volume is {volume}, with {laa} at or below −950 HU (LAA-950) "
        f"and a 15th percentile density of {perc15}."
    )
