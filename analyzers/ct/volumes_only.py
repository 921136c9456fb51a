"""Lung volumes alone, with the reason that density is withheld."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analyzers.ct import measures, segments
from analyzers.ct.faults import Fault
from analyzers.ct.lobes import find_lobes
from analyzers.ct.outcome import OUTSIDE_THE_MASK, finished, why_no_response_map
from analyzers.ct.phases import with_lungs
from analyzers.ct.regions import Division, as_voxel_maps, divisions_of, measure_regions
from analyzers.ct.scans import INSPIRATION, require_chest_scans
from analyzers.ct.selection import choose_for_volumes, is_known_inspiration, may_hold_a_pair
from analyzers.geometry import Grid
from analyzers.protocol import Analyzer, Case
from analyzers.results import Findings, LabelMap, Region, Result


def analyse_volumes(analyzer: Analyzer, case: Case) -> Result:
    found = require_chest_scans(case)
    choice, against_density = choose_for_volumes(found, force=case.options.force)
    scan = choice.scans[INSPIRATION]
    phase = with_lungs(scan, INSPIRATION, case)
    lobes = find_lobes(case, scan.stack, phase)
    with case.stage("measure"):
        label_maps = tuple(map(_without_thirds, divisions_of(phase, lobes.labels)))
        regions = [region for label_map in label_maps for region in _regions(label_map, phase.volume.grid)]
    remedies = [fault.sentence for fault in against_density if fault.sentence not in choice.warnings]
    is_doubtful = any(fault.doubts_breath for fault in against_density)
    assumed = [] if is_doubtful or is_known_inspiration(scan, found.scans) else ["Inspiration assumed."]
    findings = Findings(
        title="Lung volumes",
        summary=_summary(regions, against_density, may_hold_a_pair(found)),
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


def _without_thirds(division: Division) -> LabelMap:
    """Thirds are of equal volume by definition, so they would say nothing here."""
    kept = tuple(segment for segment in division.label_map.segments if segment not in segments.THIRDS)
    return replace(division.label_map, segments=kept)


def _regions(label_map: LabelMap, grid: Grid) -> list[Region]:
    labels = label_map.labels
    counts = np.bincount(labels[labels > 0], minlength=256)
    return measure_regions(
        label_map,
        grid,
        lambda segment: {measures.VOLUME: counts[list(segment.labels)].sum() * grid.voxel_ml / 1000},
    )


def _summary(regions: Sequence[Region], against_density: Sequence[Fault], has_pair: bool) -> str:
    litres = {each.segment.key: measures.VOLUME.format(each.values[measures.VOLUME]) for each in regions}
    sides = [f"{side} {litres[f'{side}_lung']}" for side in ("right", "left") if f"{side}_lung" in litres]
    breath = " at the breath scanned" if any(fault.doubts_breath for fault in against_density) else ""
    volumes = f"Aerated lung volume{breath} is {litres['whole_lung']} ({', '.join(sides)})."
    withheld = "The response map and density figures" if has_pair else "Emphysema and density figures"
    reasons = ", and because ".join(fault.finding for fault in against_density)
    return f"{volumes} {withheld} are withheld because {reasons}." if reasons else volumes
