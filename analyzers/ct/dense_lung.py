"""Reports the dense lung that the lung mask leaves out: a warning, an estimated volume and a contour."""

from dataclasses import replace

from analyzers.ct import measures, segments
from analyzers.ct.issues import ScanIssue, Severity
from analyzers.ct.phases import Phase
from analyzers.ct.region_measures import as_voxel_maps
from analyzers.lungs.dense_lung import find_dense_lung
from analyzers.lungs.segmentation import LEFT, RIGHT
from analyzers.protocol import Case
from analyzers.results import Findings, LabelMap, Outline

_CAUSES = (
    "It may be consolidation, collapse, a mass or pleural fluid. "
    "Its volume is a rough estimate from the shape of the lungs. Have a radiologist look at the scan."
)
_CAPTION = "An estimate of where lung is expected but not aerated. It is in none of the other figures."


def with_dense_lung(findings: Findings, phase: Phase, case: Case) -> tuple[Findings, list[ScanIssue]]:
    with case.stage("segment"):
        if (dense := find_dense_lung(phase.volume, phase.sides)) is None:
            return findings, []
    right_ml, left_ml = (round(dense.volumes_ml.get(side, 0), -1) for side in (RIGHT, LEFT))
    volumes_ml = dict(zip(segments.LUNGS, (right_ml + left_ml, right_ml, left_ml), strict=True))
    regions = tuple(
        replace(region, values={**region.values, measures.DENSE_LUNG: float(volumes_ml[region.segment])})
        if volumes_ml.get(region.segment)
        else region
        for region in findings.regions
    )
    label_map = LabelMap(
        "dense_lung", "Dense lung", dense.sides, segments.DENSE_LUNGS, Outline.CONTOUR, _CAPTION
    )
    maps = {**findings.maps, **as_voxel_maps([label_map], phase.volume.grid)} if case.options.maps else {}
    sides = (("right", right_ml), ("left", left_ml))
    amounts = " and ".join(f"{ml:.0f} mL on the {side}" for side, ml in sides if ml)
    problem = (
        f"dense tissue or fluid lies where lung is expected (about {amounts}), and is not counted as lung"
    )
    shown = replace(findings, regions=regions, label_maps=(*findings.label_maps, label_map), maps=maps)
    return shown, [ScanIssue(Severity.WARNING, problem, _CAUSES)]
