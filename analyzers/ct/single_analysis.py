"""Lung density from one inspiratory scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import measures, region_measures, segments
from analyzers.ct.issues import ScanIssue
from analyzers.ct.lobes import find_lobes
from analyzers.ct.phases import Phase, prepare, with_lungs
from analyzers.ct.region_measures import (
    LungDivision,
    as_voxel_maps,
    density_tally,
    divisions_of,
    measure_regions,
)
from analyzers.ct.reporting import (
    OUTSIDE_THE_MASK,
    distribution,
    finished,
    histogram_bins,
    histogram_edges_hu,
    why_no_response_map,
)
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan, ChestScans, require_chest_scans
from analyzers.ct.scores import inspiration_inputs, with_scores
from analyzers.ct.selection import (
    choose_for_volumes,
    choose_inspiration,
    is_known_inspiration,
    may_hold_a_pair,
)
from analyzers.ct.spaced_slices import AirTrappingSample, sample_air_trapping
from analyzers.geometry import Grid, Hounsfield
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
from analyzers.thresholds import HIGH_ATTENUATION_HU, Thresholds

HISTOGRAM_HIGHEST_HU = -200  # a little past the high-attenuation range


def analyze_density(analyzer: Analyzer, case: Case) -> Result:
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


def _notes(scan: ChestScan, found: ChestScans, sample: AirTrappingSample, case: Case) -> Iterator[str]:
    if sample.slices:
        yield "The expiratory slices are spaced, so air trapping is a sample, and there is no response map."
        return
    if not is_known_inspiration(scan, found.scans):
        yield "Inspiration assumed."
    yield from why_no_response_map(found, case)


def _measure(inspiration: Phase, divisions: Sequence[LungDivision], thresholds: Thresholds) -> Findings:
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


def _regions(inspiration: Phase, division: LungDivision, emphysema_hu: int) -> list[Region]:
    grid, tally = inspiration.volume.grid, density_tally(inspiration, division.label_map.labels)
    return measure_regions(
        division.label_map,
        grid,
        lambda segment: region_measures.inspiratory_measures(tally[segment], grid.voxel_ml, emphysema_hu),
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


# MERGED: Lung volumes alone, with the reason that density is withheld.


def analyze_volumes(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice, against_density = choose_for_volumes(found, force=case.options.force)
    scan = choice.scans[INSPIRATION]
    phase = with_lungs(scan, INSPIRATION, case)
    lobes = find_lobes(case, scan.stack, phase)
    with case.stage("measure"):
        label_maps = tuple(map(_without_thirds, divisions_of(phase, lobes.labels)))
        regions = [
            region for label_map in label_maps for region in _volume_regions(label_map, phase.volume.grid)
        ]
    remedies = [fault.sentence for fault in against_density if fault.sentence not in choice.warnings]
    is_doubtful = any(fault.doubts_breath for fault in against_density)
    assumed = [] if is_doubtful or is_known_inspiration(scan, found.scans) else ["Inspiration assumed."]
    findings = Findings(
        title="Lung volumes",
        summary=_volume_summary(regions, against_density, may_hold_a_pair(found)),
        reference=phase.volume,
        regions=tuple(regions),
        label_maps=label_maps,
        notes=(
            *(remedies if against_density else why_no_response_map(found, case)),
            *assumed,
            OUTSIDE_THE_MASK,
        ),
        maps=as_voxel_maps(label_maps, phase.volume.grid) if case.options.maps else {},
    )
    if is_doubtful:
        choice = replace(choice, scans={"scan": scan})  # so that no page calls it the inspiration
    return finished(analyzer, choice, findings, [*phase.faults, *lobes.faults], lobes.inputs)


def _without_thirds(division: LungDivision) -> LabelMap:
    """Thirds are of equal volume by definition, so they would say nothing here."""
    kept = tuple(segment for segment in division.label_map.segments if segment not in segments.THIRDS)
    return replace(division.label_map, segments=kept)


def _volume_regions(label_map: LabelMap, grid: Grid) -> list[Region]:
    labels = label_map.labels
    counts = np.bincount(labels[labels > 0], minlength=256)
    return measure_regions(
        label_map,
        grid,
        lambda segment: {measures.VOLUME: counts[list(segment.labels)].sum() * grid.voxel_ml / 1000},
    )


def _volume_summary(regions: Sequence[Region], against_density: Sequence[ScanIssue], has_pair: bool) -> str:
    litres = {each.segment.key: measures.VOLUME.format(each.values[measures.VOLUME]) for each in regions}
    sides = [f"{side} {litres[f'{side}_lung']}" for side in ("right", "left") if f"{side}_lung" in litres]
    breath = " at the breath scanned" if any(fault.doubts_breath for fault in against_density) else ""
    volumes = f"Aerated lung volume{breath} is {litres['whole_lung']} ({', '.join(sides)})."
    withheld = "The response map and density figures" if has_pair else "Emphysema and density figures"
    reasons = ", and because ".join(fault.finding for fault in against_density)
    return f"{volumes} {withheld} are withheld because {reasons}." if reasons else volumes
