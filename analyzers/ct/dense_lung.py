"""Reports the dense lung that the lung mask leaves out: a warning, an estimated volume and a contour."""

from dataclasses import replace

from analyzers.ct import measures, segments
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.ct.region_measures import as_voxel_maps
from analyzers.lungs.dense_lung import DenseLung, find_dense_lung
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.protocol import Case
from analyzers.results import Findings, LabelMap, Outline

_CAUSES = (
    "It may be consolidation, collapse, a mass or pleural fluid. Its volume is a rough estimate from the "
    "shape of the lungs. The figures of an affected lobe describe only its aerated part. "
    "Have a radiologist look at the scan."
)
_CAPTION = "An estimate of where lung is expected but not aerated. No figure of a lung or lobe includes it."
_FAILURE = ScanIssue(
    Severity.WARNING,
    "dense lung was not looked for, because of an error in the program",
    "The other figures are unaffected.",
    in_summary=False,
)


def with_dense_lung(findings: Findings, phase: Phase, case: Case) -> tuple[Findings, list[ScanIssue]]:
    with case.stage("segment"), case.optional_step("The estimate of dense lung"):
        dense = find_dense_lung(phase.ct, phase.lungs)
        return (findings, []) if dense is None else _reported(findings, dense, phase, case)
    return findings, [_FAILURE]


def _reported(
    findings: Findings, dense: DenseLung, phase: Phase, case: Case
) -> tuple[Findings, list[ScanIssue]]:
    right_ml, left_ml = (round(dense.volumes_ml.get(side, 0), -1) for side in (RIGHT, LEFT))
    volumes_ml = dict(zip(segments.LUNGS, (right_ml + left_ml, right_ml, left_ml), strict=True))
    regions = tuple(
        replace(region, values={**region.values, measures.DENSE_LUNG: float(volumes_ml[region.segment])})
        if volumes_ml.get(region.segment)
        else region
        for region in findings.regions
    )
    found = tuple(each for each in segments.DENSE_LUNGS if each.labels[0] in dense.volumes_ml)
    label_map = LabelMap("dense_lung", "Dense lung", dense.sides, found, Outline.CONTOUR, _CAPTION)
    maps = {**findings.maps, **as_voxel_maps([label_map], phase.volume.grid)} if case.options.maps else {}
    sides = (("right", right_ml), ("left", left_ml))
    amounts = " and ".join(f"{ml:.0f} mL on the {side}" for side, ml in sides if ml)
    problem = (
        f"dense tissue or fluid lies where lung is expected (about {amounts}), "
        "and is not counted in any lung or lobe"
    )
    shown = replace(findings, regions=regions, label_maps=(*findings.label_maps, label_map), maps=maps)
    return shown, [ScanIssue(Severity.WARNING, problem, _CAUSES)]
