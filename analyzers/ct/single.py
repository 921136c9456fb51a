"""Lung density from one inspiratory scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import density, measures, segments
from analyzers.ct.lobes import find_lobes
from analyzers.ct.outcome import (
    finished,
    histogram_bins,
    histogram_edges_hu,
    why_no_response_map,
)
from analyzers.ct.phases import Phase, prepare
from analyzers.ct.regions import Division, as_voxel_maps, density_tally, divisions_of, measure_regions
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScans, Scan, require_chest_scans
from analyzers.ct.scores import inspiration_inputs, with_scores
from analyzers.ct.selection import choose_inspiration, is_known_inspiration
from analyzers.ct.spaced_slices import AirTrappingSample, sample_air_trapping
from analyzers.ct.summary import distribution
from analyzers.ct.thresholds import HIGH_ATTENUATION_HU, Thresholds
from analyzers.geometry import Hounsfield
from analyzers.protocol import Analyzer, Case
from analyzers.results import (
    DensityBand,
    Findings,
    Histogram,
    HistogramAxis,
    LabelMap,
    Measure,
    Region,
    Result,
)

HISTOGRAM_HIGHEST_HU = -200  # a little past the high-attenuation range


def analyse_single(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice = choose_inspiration(found, force=case.options.force)
    scan, inspiration = choice.scans[INSPIRATION], prepare(choice, INSPIRATION, case)
    lobes = find_lobes(case, scan.stack, inspiration)
    sample = sample_air_trapping(scan, inspiration, case)
    with case.stage("measure"):
        findings = _measure(inspiration, divisions_of(inspiration, lobes.labels), case.options.thresholds)
    findings = replace(
        findings,
        summary=f"{findings.summary} {sample.summary}".rstrip(),
        regions=tuple(
            replace(region, values={**region.values, **sample.values.get(region.segment.key, {})})
            for region in findings.regions
        ),
        notes=tuple(_notes(scan, found, sample, case)),
        maps=as_voxel_maps(findings.label_maps, inspiration.volume.grid) if case.options.maps else {},
        second_scan=sample.slices,
    )
    inputs = {EXPIRATION: sample.slices.volume.source} if sample.slices else {}
    faults = [*inspiration.faults, *sample.faults, *lobes.faults]
    result = finished(analyzer, choice, findings, faults, inputs | dict(lobes.inputs))
    return with_scores(result, inspiration_inputs(inspiration), case)


def _notes(scan: Scan, found: ChestScans, sample: AirTrappingSample, case: Case) -> Iterator[str]:
    if sample.slices:
        yield "The expiratory slices are spaced, so air trapping is a sample, and there is no response map."
        return
    if not is_known_inspiration(scan, found.scans):
        yield "Inspiration assumed."
    yield from why_no_response_map(found, case)


def _measure(inspiration: Phase, divisions: Sequence[Division], thresholds: Thresholds) -> Findings:
    hu, emphysema_hu = inspiration.lung_voxels(inspiration.volume.hu), thresholds.emphysema_hu
    regions = [region for division in divisions for region in _regions(inspiration, division, emphysema_hu)]
    classes = np.full(hu.shape, segments.OTHER_LUNG, np.uint8)
    classes[hu <= emphysema_hu] = segments.LOW_ATTENUATION
    classes[(hu >= HIGH_ATTENUATION_HU[0]) & (hu <= HIGH_ATTENUATION_HU[1])] = segments.HIGH_ATTENUATION
    low = measures.low_attenuation(emphysema_hu)
    headlines = (measures.INSPIRATORY_VOLUME, low, measures.PERC15)
    return Findings(
        title="Lung density",
        summary=_summary(regions, emphysema_hu),
        reference=inspiration.volume,
        regions=tuple(_with_headlines(region, headlines) for region in regions),
        label_maps=(
            LabelMap(
                "density",
                "Lung density",
                inspiration.as_labels(classes),
                segments.density_classes(thresholds),
            ),
            *(division.label_map for division in divisions),
        ),
        histogram=_histogram(hu, emphysema_hu),
        parameters=(thresholds.emphysema_parameter,),
    )


def _regions(inspiration: Phase, division: Division, emphysema_hu: int) -> list[Region]:
    grid, tally = inspiration.volume.grid, density_tally(inspiration, division.label_map.labels)
    return measure_regions(
        division.label_map,
        grid,
        lambda segment: density.inspiratory_measures(tally[segment], grid.voxel_ml, emphysema_hu),
    )


def _with_headlines(region: Region, headlines: Sequence[Measure]) -> Region:
    return replace(
        region, values={replace(m, headline=m in headlines): value for m, value in region.values.items()}
    )


def _histogram(hu: Hounsfield, emphysema_hu: int) -> Histogram:
    edges_hu = histogram_edges_hu(HISTOGRAM_HIGHEST_HU)
    bands = (
        DensityBand(float(edges_hu[0]), emphysema_hu, segments.LOW_ATTENUATION_RGB),
        DensityBand(*HIGH_ATTENUATION_HU, segments.HIGH_ATTENUATION_RGB),
    )
    counts = np.bincount(histogram_bins(hu, edges_hu), minlength=len(edges_hu))[:-1]
    return Histogram("Density", (HistogramAxis("Inspiration", edges_hu, emphysema_hu, bands),), counts)


def _summary(regions: Sequence[Region], emphysema_hu: int) -> str:
    whole, low = regions[0], measures.low_attenuation(emphysema_hu)
    volume, laa, perc15 = (
        measure.format(whole.values[measure])
        for measure in (measures.INSPIRATORY_VOLUME, low, measures.PERC15)
    )
    figures = (
        f"Lung volume is {volume}, with {laa} at or below −{-emphysema_hu} HU ({low.label}) "
        f"and a 15th percentile density of {perc15}."
    )
    return " ".join([figures, *distribution(regions, {low: "Low-attenuation lung"})])
