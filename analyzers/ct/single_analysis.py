"""The analyses of one scan: `lung_density`, and `lung_volumes` where density figures would mislead."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from analyzers.ct import measures, region_measures, segments, selection
from analyzers.ct.breath import says_expiration
from analyzers.ct.dense_lung import with_dense_lung
from analyzers.ct.issues import ScanIssue, Severity, messages
from analyzers.ct.lobes import find_lobes
from analyzers.ct.phases import Phase, load_phase, prepare
from analyzers.ct.region_measures import LungDivision, as_voxel_maps, divide_lungs, measure_regions
from analyzers.ct.reporting import build_result, consolidation_note, describe_distribution, histogram
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan, ChestScans, require_chest_scans
from analyzers.ct.scores import inspiration_inputs, with_scores
from analyzers.ct.spaced_slices import SAMPLE_NOTE, AirTrappingSample, sample_air_trapping
from analyzers.ct.visit import with_visit
from analyzers.errors import UnfitInputError
from analyzers.protocol import Analyzer, Case
from analyzers.results import DensityBand, Findings, Histogram, HistogramAxis, LabelMap, Region, Result
from analyzers.thresholds import HIGH_ATTENUATION_HU, Thresholds

PAIR_ANALYZER = "copd_prm"  # both analyses run only if it has declined the study
HISTOGRAM_HIGHEST_HU = -200  # a little past the high-attenuation range


def analyze_density(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice = selection.choose_inspiration(found, force=case.options.force)
    scan, inspiration = choice.scans[INSPIRATION], prepare(choice, INSPIRATION, case)
    lobes = find_lobes(case, scan, inspiration)
    sample = sample_air_trapping(scan, inspiration, found, case)
    with case.stage("measure"):
        divisions = divide_lungs(inspiration, lobes.division)
        findings = _density_findings(inspiration, divisions, sample, case.options.thresholds)
    notes = [SAMPLE_NOTE] if sample.slices else [*_breath_note(scan, found), *_why_no_prm(found, case)]
    maps = as_voxel_maps(findings.label_maps, inspiration.volume.grid) if case.options.maps else {}
    inputs = ({EXPIRATION: sample.slices.volume.source} if sample.slices else {}) | dict(lobes.inputs)
    findings = replace(findings, quality=lobes.quality, notes=tuple(notes), maps=maps)
    findings, dense_issues = with_dense_lung(findings, inspiration, case)
    issues = [*dense_issues, *lobes.issues, *inspiration.issues, *sample.issues]
    result = build_result(analyzer, choice, [inspiration], findings, issues, inputs)
    return with_scores(with_visit(result, scan, inspiration, case), inspiration_inputs(inspiration), case)


def analyze_volumes(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice, density_issues = selection.choose_for_volumes(found, force=case.options.force)
    scan = choice.scans[INSPIRATION]
    if found.unusable and (scan.expiration_sign or says_expiration(scan.stack.description)):
        raise UnfitInputError(found.unusable[0], choice.passed_over)  # that series may be the inspiration
    phase = load_phase(scan, INSPIRATION, case)
    lobes = find_lobes(case, scan, phase)
    with case.stage("measure"):
        divisions = list(map(_without_thirds, divide_lungs(phase, lobes.division)))
        regions = [region for each in divisions for region in _volume_regions(phase, each)]
    label_maps = tuple(division.label_map for division in divisions)
    warnings = [issue for issue in density_issues if issue.severity is Severity.DEFECT]
    notes = messages(density_issues, Severity.LIMIT) if density_issues else _why_no_prm(found, case)
    if doubts_breath := any(issue.doubts_breath for issue in density_issues):
        # Another series may be the true inspiration, so the reader needs to know why it was not used.
        others = (issue for other in found.scans if other is not scan for issue in other.issues[:1])
        warnings += [issue for issue in others if issue.affects_volume and issue.severity >= Severity.LIMIT]
        choice = replace(choice, scans={"scan": scan})  # so that no page calls it the inspiration
    else:
        notes += _breath_note(scan, found)
    findings = Findings(
        title="Lung volumes",
        summary=_volume_summary(regions, density_issues, doubts_breath, selection.may_have_a_pair(found)),
        reference=phase.volume,
        regions=tuple(regions),
        label_maps=label_maps,
        quality=lobes.quality,
        maps=as_voxel_maps(label_maps, phase.volume.grid) if case.options.maps else {},
    )
    findings, dense_issues = with_dense_lung(findings, phase, case)
    findings = replace(findings, notes=(*notes, *consolidation_note(findings.regions[0])))
    warnings = [replace(issue, severity=Severity.WARNING, in_summary=False) for issue in warnings]
    choice = replace(choice, issues=[*warnings, *choice.issues])
    issues = [*dense_issues, *lobes.issues, *phase.issues]
    result = build_result(analyzer, choice, [phase], findings, issues, lobes.inputs)
    return with_visit(result, scan, phase, case)


def _breath_note(scan: ChestScan, found: ChestScans) -> list[str]:
    return [] if selection.is_known_inspiration(scan, found) else ["Inspiration assumed."]


def _why_no_prm(found: ChestScans, case: Case) -> list[str]:
    """Quote why the pair was declined, unless the study is a single CT, of which nobody expects a map."""
    reasons = [result.reason for result in case.results if result.analyzer == PAIR_ANALYZER]
    return [f"No response map was made. {reason}" for reason in reasons if selection.may_have_a_pair(found)]


def _density_findings(
    inspiration: Phase, divisions: Sequence[LungDivision], sample: AirTrappingSample, thresholds: Thresholds
) -> Findings:
    hu, emphysema_hu = inspiration.lung_hu, thresholds.emphysema_hu
    regions = [region for each in divisions for region in _density_regions(inspiration, each, emphysema_hu)]
    classes = torch.full_like(hu, segments.OTHER_LUNG, dtype=torch.uint8)
    classes.masked_fill_(hu <= emphysema_hu, segments.LOW_ATTENUATION)
    classes.masked_fill_(hu == hu.clamp(*HIGH_ATTENUATION_HU), segments.HIGH_ATTENUATION)
    labels = inspiration.as_labels(classes)
    density_map = LabelMap("density", "Lung density", labels, segments.density_classes(thresholds))
    headlines = (measures.INSPIRATORY_VOLUME, measures.low_attenuation(emphysema_hu), measures.PERC15)

    def as_reported(region: Region) -> Region:
        values = {replace(m, headline=m in headlines): value for m, value in region.values.items()}
        return replace(region, values=values | sample.values.get(region.segment, {}))

    return Findings(
        title="Lung density",
        summary=" ".join([*_density_summary(regions, emphysema_hu), *sample.summary()]),
        reference=inspiration.volume,
        regions=tuple(map(as_reported, regions)),
        label_maps=(density_map, *(division.label_map for division in divisions)),
        histogram=_density_histogram(hu, emphysema_hu),
        parameters=(thresholds.emphysema_parameter,),
        second_scan=sample.slices,
    )


def _density_regions(inspiration: Phase, division: LungDivision, emphysema_hu: int) -> list[Region]:
    grid, counts = (
        inspiration.volume.grid,
        region_measures.hu_counts(inspiration, inspiration.lung_voxels(division.labels)),
    )
    regions = measure_regions(
        division,
        grid,
        lambda segment: region_measures.inspiratory_measures(counts[segment], grid.voxel_ml, emphysema_hu),
    )
    return region_measures.with_lobar_differences(regions, emphysema_hu)


def _density_histogram(hu: Tensor, emphysema_hu: int) -> Histogram:
    edges_hu, counts = histogram(HISTOGRAM_HIGHEST_HU, hu)
    bands = (
        DensityBand(float(edges_hu[0]), emphysema_hu, segments.LOW_ATTENUATION_RGB),
        DensityBand(*HIGH_ATTENUATION_HU, segments.HIGH_ATTENUATION_RGB),
    )
    return Histogram("Density", (HistogramAxis("Inspiration", edges_hu, emphysema_hu, bands),), counts)


def _density_summary(regions: Sequence[Region], emphysema_hu: int) -> Iterator[str]:
    laa = measures.low_attenuation(emphysema_hu)
    text = {measure: measure.format(value) for measure, value in regions[0].values.items()}
    yield (
        f"Lung volume is {text[measures.INSPIRATORY_VOLUME]}, with {text[laa]} at or below "
        f"−{-emphysema_hu} HU ({laa.label}) and a 15th percentile density of {text[measures.PERC15]}."
    )
    yield from describe_distribution(regions, {laa: "Low-attenuation lung"})


def _without_thirds(division: LungDivision) -> LungDivision:
    """Thirds have equal volumes by definition, so there is nothing to report about them."""
    kept = tuple(segment for segment in division.label_map.segments if segment not in segments.THIRDS)
    return replace(division, label_map=replace(division.label_map, segments=kept))


def _volume_regions(phase: Phase, division: LungDivision) -> list[Region]:
    grid, counts = phase.ct.grid, region_measures.hu_counts(phase, phase.lung_voxels(division.labels))
    return measure_regions(
        division, grid, lambda segment: {measures.VOLUME: counts[segment].sum() * grid.voxel_ml / 1000}
    )


def _volume_summary(
    regions: Sequence[Region], density_issues: Sequence[ScanIssue], doubts_breath: bool, has_pair: bool
) -> str:
    litres = {each.segment: measures.VOLUME.format(each.values[measures.VOLUME]) for each in regions}
    sides = []
    for side, lung in zip(("right", "left"), segments.LUNGS[1:], strict=True):
        parts = (each for each in litres if segments.is_lobe(each) and each.laterality == lung.laterality)
        lobes = ", ".join(f"{lobe.label.partition(' ')[2]} {litres[lobe]}" for lobe in parts)
        if lung in litres:
            sides.append(f"{side} {litres[lung]}{lobes and ': '}{lobes}")
    separator = "; " if any(map(segments.is_lobe, litres)) else ", "
    breath = " at the scanned depth of breath" if doubts_breath else ""
    volumes = f"Aerated lung volume{breath} is {litres[segments.LUNGS[0]]} ({separator.join(sides)})."
    withheld = "The response map and density figures" if has_pair else "Emphysema and density figures"
    reasons = ", and because ".join(issue.problem for issue in density_issues)
    return f"{volumes} {withheld} are withheld because {reasons}." if density_issues else volumes
