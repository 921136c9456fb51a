"""The `copd_prm` analysis: the response map, densities and mechanics of an inspiration and an expiration."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from analyzers.ct import measures, segments
from analyzers.ct.dense_lung import with_dense_lung
from analyzers.ct.lobes import find_lobes
from analyzers.ct.phases import prepare_pair
from analyzers.ct.prm import ResponseMap
from analyzers.ct.region_measures import LungDivision, divide_lungs
from analyzers.ct.registered_pair import MeasuredPair, align
from analyzers.ct.reporting import build_result, describe_distribution, histogram
from analyzers.ct.scans import INSPIRATION, require_chest_scans
from analyzers.ct.scores import pair_inputs, with_scores
from analyzers.ct.selection import choose_pair
from analyzers.ct.visit import with_visit
from analyzers.overlap import overlapped_map
from analyzers.protocol import Analyzer, Case
from analyzers.results import Findings, Histogram, HistogramAxis, LabelMap, Region, Result, SecondScan
from analyzers.thresholds import EMPHYSEMA_HU, PRM_CEILING_HU, TRAPPING_HU, Thresholds


def analyze_pair(analyzer: Analyzer, case: Case) -> Result:
    choice = choose_pair(require_chest_scans(case), force=case.options.force)
    inspiration, expiration = prepare_pair(choice, case)
    lobes = find_lobes(case, choice.scans[INSPIRATION], inspiration)
    aligned, quality, issues = align(inspiration, expiration, choice, case)
    with case.stage("measure"):
        pair = MeasuredPair.of(inspiration, expiration, aligned, case.options.thresholds)
        findings = _findings(pair, divide_lungs(inspiration, lobes.division))
        maps = pair.maps(findings.label_maps) if case.options.maps else {}
        warped = pair.aligned_expiration() if case.options.aligned_scan else None
    second_scan = SecondScan("Expiration", expiration.volume, expiration.sides, aligned=warped)
    findings = replace(findings, quality={**quality, **lobes.quality}, maps=maps, second_scan=second_scan)
    findings, dense_issues = with_dense_lung(findings, inspiration, case)
    issues += [*dense_issues, *lobes.issues, *inspiration.issues, *expiration.issues]
    result = build_result(analyzer, choice, (inspiration, expiration), findings, issues, lobes.inputs)
    result = with_visit(result, choice.scans[INSPIRATION], inspiration, case)
    return with_scores(result, pair_inputs(pair), case)


def _findings(pair: MeasuredPair, divisions: Sequence[LungDivision]) -> Findings:
    by_division = overlapped_map(pair.inspiration.lungs.device, pair.regions, divisions)
    regions = [region for each in by_division for region in each]
    labels, thresholds = pair.inspiration.as_labels(pair.response.classes), pair.response.thresholds
    prm_map = LabelMap("prm", "PRM", labels, segments.prm_classes(thresholds))
    return Findings(
        title="Parametric response map",
        summary=" ".join(_summary(regions, thresholds)),
        reference=pair.inspiration.volume,
        regions=tuple(regions),
        label_maps=(prm_map, *(division.label_map for division in divisions)),
        histogram=_joint_histogram(pair.response),
        parameters=(thresholds.emphysema_parameter, thresholds.trapping_parameter),
    )


def _summary(regions: Sequence[Region], thresholds: Thresholds) -> Iterator[str]:
    text = {measure: measure.format(value) for measure, value in regions[0].values.items()}
    yield (
        f"Parametric response mapping shows {text[measures.FSAD]} functional small airways disease, "
        f"{text[measures.EMPHYSEMA]} emphysema and {text[measures.NORMAL]} lung with neither; lung volume "
        f"is {text[measures.INSPIRATORY_VOLUME]} on inspiration and "
        f"{text[measures.EXPIRATORY_VOLUME]} on expiration."
    )
    diseases = {measures.EMPHYSEMA: "Emphysema", measures.FSAD: "Small airways disease"}
    yield from describe_distribution(regions, diseases)
    for name, hu, standard_hu in (
        ("emphysema", thresholds.emphysema_hu, EMPHYSEMA_HU),
        ("air trapping", thresholds.trapping_hu, TRAPPING_HU),
    ):
        if hu != standard_hu:
            yield f"The {name} threshold is −{-hu} HU, not the standard −{-standard_hu} HU."


def _joint_histogram(response: ResponseMap) -> Histogram:
    edges_hu, counts = histogram(PRM_CEILING_HU, response.inspiration_hu, response.expiration_hu)
    axes = (
        HistogramAxis("Inspiration", edges_hu, response.thresholds.emphysema_hu),
        HistogramAxis("Expiration", edges_hu, response.thresholds.trapping_hu),
    )
    return Histogram("Joint density", axes, counts)
