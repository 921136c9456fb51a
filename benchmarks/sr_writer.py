"""The CPU time to write a PRM result's SR with our encoder, and with highdicom's TID 1500 templates.

Run as `python -m benchmarks.sr_writer`. It exits 1 if highdicom costs less than half a second more for
a result, since it should then replace our SR writer.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from io import BytesIO

import numpy as np
import typer
from highdicom import sr
from pydicom import Dataset, dcmread, dcmwrite

from analyzers.ct.segments import LOBES
from analyzers.dicom.studies import find_studies
from analyzers.geometry import Source
from analyzers.pipeline import analyze
from analyzers.product import MANUFACTURER, MODEL_NAME
from analyzers.results import Code, LabelMap, Measure, Region, Result
from benchmarks.scans import simulated_pair
from sr_templates.encoding import ascii_signs, new_uid
from sr_templates.header import read_header
from sr_templates.objects import codes
from sr_templates.objects.segmentation import Segmentation, SegmentReference, segmentation
from sr_templates.objects.series import DEVICE_UID, Series
from sr_templates.objects.structured_report import findings_sr
from sr_templates.report import DISCLAIMER, FindingsReport, findings_report
from sr_templates.types import Policy

ALLOWED_EXTRA_SECONDS = 0.5
RUNS = 7


def write_with_ours(report: FindingsReport, segs: Sequence[Segmentation]) -> bytes:
    return b"".join(findings_sr(Series.of(report, "sr", 9003, "SR"), report, segs).parts)


def write_with_highdicom(report: FindingsReport, segs: Sequence[Segmentation]) -> bytes:
    """Write the same content. The evidence is built in memory, so highdicom pays for no file reads."""
    evidence, tree, file = _evidence(report, segs), _content_tree(report, segs), BytesIO()
    sr.ComprehensiveSR(evidence, tree, new_uid(), 9003, new_uid(), 1).save_as(file)
    return file.getvalue()


def write_highdicom_tree(report: FindingsReport, segs: Sequence[Segmentation]) -> bytes:
    """Encode the content tree alone. It is not a whole SR, but is the least that the templates can cost."""
    file = BytesIO()
    dcmwrite(file, _content_tree(report, segs), implicit_vr=False, little_endian=True)
    return file.getvalue()


def _content_tree(report: FindingsReport, segs: Sequence[Segmentation]) -> Dataset:
    findings = report.findings
    segments = {key: in_seg for seg in segs for key, in_seg in seg.segments.items()}
    groups = [
        _group(report, region, {**region.values, **({} if index else findings.quality)}, segments)
        for index, region in enumerate(findings.regions)
    ]
    device = sr.DeviceObserverIdentifyingAttributes(DEVICE_UID, None, MANUFACTURER, MODEL_NAME)
    context = sr.ObservationContext(None, sr.ObserverContext(_concept(codes.DEVICE), device))
    content = sr.MeasurementReport(context, _concept(codes.CT), groups)
    statements = sr.ContainerContentItem(
        _concept(codes.QUALITATIVE_EVALUATIONS), relationship_type="CONTAINS"
    )
    statements.ContentSequence = [
        _text(codes.SUMMARY, report.summary),
        *(_text(codes.COMMENT, remark.text) for remark in report.remarks()),
        _text(codes.DISCLAIMER, DISCLAIMER),
    ]
    content[0].ContentSequence.append(statements)
    return content[0]


def _group(
    report: FindingsReport,
    region: Region,
    values: Mapping[Measure, float],
    segments: Mapping[str, SegmentReference],
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    segment, in_seg, source = region.segment, segments[region.segment.key], report.findings.reference.source
    z, y, x = region.inner_voxel_zyx
    image = sr.SourceImageForRegion(source.frames[z].sop_class_uid, source.frames[z].sop_instance_uid)
    point = sr.CoordinatesForMeasurement("POINT", np.array([[x + 0.5, y + 0.5]]), image)
    parameters = [ascii_signs(text) for text in report.parameters]
    algorithm = sr.AlgorithmIdentification(report.result.analyzer, report.result.version, parameters)
    measurements = [
        sr.Measurement(
            _concept(measure.code),
            value,
            _concept(measure.unit.code),
            algorithm_id=algorithm,
            derivation=measure.derivation and _concept(measure.derivation),
            referenced_coordinates=[point] if measure.headline else None,
        )
        for measure, value in values.items()
    ]
    seg_uids = in_seg.seg.sop_class_uid, in_seg.seg.sop_instance_uid
    side = segment.laterality and _concept(segment.laterality)
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(in_seg.tracking_uid, segment.label),
        referenced_segment=sr.ReferencedSegment(
            *seg_uids, in_seg.number, source_series=sr.SourceSeriesForSegmentation(source.uid)
        ),
        finding_type=_concept(segment.kind),
        finding_sites=[sr.FindingSite(_concept(segment.kind), side)],
    )
    # The constructor rejects measurements that have a point, and OHIF shows no others.
    group[0].ContentSequence.extend([_text(codes.COMMENT, segment.label), *(one[0] for one in measurements)])
    return group


def _evidence(report: FindingsReport, segs: Sequence[Segmentation]) -> list[Dataset]:
    instances = [(source.uid, frame) for source in report.result.inputs.values() for frame in source.frames]
    instances += [(one.seg.series_uid, one.seg) for one in segs]
    first = dcmread(BytesIO(report.header.as_bytes()), force=True)  # highdicom copies its patient and study
    datasets = [first, *(Dataset() for _ in instances[1:])]
    for dataset, (series_uid, instance) in zip(datasets, instances, strict=True):
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = first.StudyInstanceUID, series_uid
        dataset.SOPClassUID, dataset.SOPInstanceUID = instance.sop_class_uid, instance.sop_instance_uid
    return datasets


def _concept(code: Code) -> sr.CodedConcept:
    return sr.CodedConcept(code.value, code.scheme, ascii_signs(code.meaning))


def _text(name: Code, text: str) -> sr.TextContentItem:
    return sr.TextContentItem(_concept(name), ascii_signs(text), "CONTAINS")


def with_lobes(result: Result) -> Result:
    """Add five lobe regions. Their numbers are copied from other regions, which costs the same to write."""
    findings = result.findings
    lobes = [replace(one, segment=lobe) for lobe, one in zip(LOBES, findings.regions[1:], strict=False)]
    lobe_map = LabelMap("lobes", "Lobes", findings.label_maps[1].labels, LOBES)
    regions, label_maps = (*findings.regions, *lobes), (*findings.label_maps, lobe_map)
    return replace(result, findings=replace(findings, regions=regions, label_maps=label_maps))


def with_slice_count(result: Result, count: int) -> Result:
    """Lengthen the evidence list to `count` slices for each series."""

    def lengthened(source: Source) -> Source:
        extra = [
            replace(source.frames[0], sop_instance_uid=new_uid()) for _ in range(len(source.frames), count)
        ]
        return replace(source, frames=(*source.frames, *extra))

    return replace(result, inputs={role: lengthened(source) for role, source in result.inputs.items()})


def measurements_in(file: bytes) -> list[list[tuple[str, float]]]:
    groups = sr.srread(BytesIO(file)).content.get_volumetric_roi_measurement_groups()
    return [[(one.name.value, one.value) for one in group.get_measurements()] for group in groups]


def median_cpu_seconds(write: Callable[[], bytes]) -> float:
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        write()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds)


def compare(name: str, result: Result) -> float:
    """Print both writers' times, and return how many more seconds highdicom takes."""
    header = read_header(result.findings.reference.source.frames[0].path)
    report = findings_report(result, result.findings, Policy(), header, datetime.now())
    series = Series.of(report, "seg", 9011, "SEG")
    segs = [segmentation(series, report, one) for one in report.findings.label_maps]
    numbers = measurements_in(write_with_ours(report, segs))
    assert numbers == measurements_in(write_with_highdicom(report, segs))
    ours = median_cpu_seconds(lambda: write_with_ours(report, segs))
    theirs = median_cpu_seconds(lambda: write_with_highdicom(report, segs))
    tree = median_cpu_seconds(lambda: write_highdicom_tree(report, segs))
    slices = sum(len(source.frames) for source in result.inputs.values())
    print(
        f"{name}: {len(numbers)} regions, {sum(map(len, numbers))} measurements, {slices} slices: "
        f"ours {ours:.3f} s, highdicom {theirs:.3f} s, highdicom's content tree alone {tree:.3f} s"
    )
    return theirs - ours


def highdicom_import_seconds() -> float:
    """Measure in a new process that has already imported the renderer, as a worker has."""
    script = (
        "import time, sr_templates.render; start = time.process_time(); "
        "import highdicom; print(time.process_time() - start)"
    )
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def report_on(result: Result) -> None:
    extra_seconds = compare("As analysed", result)
    compare("With lobes", with_lobes(result))
    compare("With lobes and 700 slices a series", with_slice_count(with_lobes(result), 700))
    print(f"Importing highdicom, once for each process: {highdicom_import_seconds():.2f} s")
    raise typer.Exit(int(extra_seconds <= ALLOWED_EXTRA_SECONDS))


def main() -> None:
    pair = simulated_pair("copd")
    (study,) = find_studies([pair.inspiration, pair.expiration])
    (result,) = analyze(study).results
    report_on(result)


if __name__ == "__main__":
    typer.run(main)
