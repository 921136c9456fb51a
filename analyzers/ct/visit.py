"""Adds to a CT result the record of the visit, which later CTs of the patient are compared with."""

import re
from dataclasses import replace

import numpy as np

from analyzers.ct import fitness, region_measures, segments
from analyzers.ct.phases import Phase
from analyzers.ct.scans import EXPIRATION, INSPIRATION, ChestScan
from analyzers.dicom.facts import read_study_facts
from analyzers.geometry import Volume
from analyzers.lungs.coarse import VOXEL_MM
from analyzers.output import DECIMALS
from analyzers.protocol import Case
from analyzers.results import Result
from analyzers.signature import chest_signature
from analyzers.visits import HISTOGRAM_HU, ImageReference, Visit


def with_visit(result: Result, scan: ChestScan, phase: Phase, case: Case) -> Result:
    """`scan` is the inspiration, or the only scan, and `phase` is that scan as it was measured."""
    assert result.findings
    facts, patient, thresholds = read_study_facts(case.study), case.study.patient, case.options.thresholds
    made, room_air_hu = next(iter(result.acquisitions.values())), scan.calibration.room_air_hu
    regions = [region for region in result.findings.regions if region.segment not in segments.THIRDS]
    supplied = {"lungs": INSPIRATION in case.options.masks, "lobes": "lobes" in result.inputs}
    visit = Visit(
        case.study.uid,
        facts.study_date,
        facts.study_time,
        patient.id,
        patient.issuer,
        re.sub(r"\D", "", patient.birth_date),
        patient.sex,
        chest_signature(scan.lungs.sides.cpu().numpy(), VOXEL_MM),
        {r.segment.key: {m.key: round(v, DECIMALS) for m, v in r.values.items() if m.code} for r in regions},
        series_uid=scan.stack.source.uid,
        image=_middle_image(phase.volume),
        acquisition=scan.stack.source.acquisition,
        scanner=f"{made.manufacturer} {made.scanner_model}".strip(),
        kernel=scan.kernel,
        is_sharp=scan.texture.is_sharp,
        thickness_mm=round(fitness.slice_mm(scan.stack), 3),
        kvp=made.kvp,
        posture=scan.posture,
        has_contrast=any(issue.is_contrast for issue in scan.issues),
        air_hu=None if room_air_hu is None else room_air_hu + scan.calibration.offset_hu,
        blur_mm=phase.blur_mm,
        noise_hu=round(scan.texture.noise_hu(phase.blur_mm), 1),
        cumulative_pct=cumulative_pct(phase),
        expiration=result.inputs[EXPIRATION].acquisition if EXPIRATION in result.inputs else "",
        thresholds_hu=(thresholds.emphysema_hu, thresholds.trapping_hu)[: len(result.acquisitions)],
        supplied_masks=tuple(name for name, is_supplied in supplied.items() if is_supplied),
        warnings=result.warnings,
        was_forced=bool(result.lifted_limits),
    )
    return replace(result, visit=visit)


def cumulative_pct(phase: Phase) -> tuple[float, ...]:
    counts = region_measures.bins_of(phase.lung_hu).bincount(minlength=len(region_measures.HU)).cpu().numpy()
    at_or_below = counts.cumsum()[np.searchsorted(region_measures.HU, HISTOGRAM_HU)]
    return tuple((100 * at_or_below / counts.sum()).round(DECIMALS).tolist())


def _middle_image(volume: Volume) -> ImageReference | None:
    if not (frames := [frame for frame in volume.source.frames if frame]):
        return None
    frame, centre = frames[len(frames) // 2], min(volume.grid.shape_zyx[1:]) / 2
    return ImageReference(frame.sop_class_uid, frame.sop_instance_uid, frame.number, centre)
