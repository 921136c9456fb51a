from dataclasses import replace

import numpy as np
import pytest
from highdicom.color import CIELabColor
from pydicom import dcmread

from analyzers.ct.segments import prm_classes
from analyzers.thresholds import STANDARD_THRESHOLDS
from sr_templates.render import render
from sr_templates.types import Policy
from tests.reports.reading import datasets, labels_from_seg, pixel_lps_mm, read_segs, read_sr, write_objects
from tests.reports.sample_results import (
    ORIENTATIONS,
    block_chest,
    prm_result,
    with_findings,
    with_orientation,
    write_scan,
)
from tests.validators import dciodvfy


def with_source_frames(result, frames):
    volume = result.findings.reference
    source = replace(volume.source, frames=tuple(frames))
    return replace(
        with_findings(result, reference=replace(volume, source=source)), inputs={"inspiration": source}
    )


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_seg_voxels_and_sr_points_are_in_the_right_place_for_every_image_orientation(result, orientation):
    volume = with_orientation(result.findings.reference, orientation)
    rendering = render(with_findings(result, reference=volume))
    seg = datasets(rendering, "seg-prm")[0]

    assert np.array_equal(labels_from_seg(seg, volume.grid), result.findings.label_maps[0].labels)
    shared = seg.SharedFunctionalGroupsSequence[0]
    assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == list(orientation)
    positions = {frame.sop_instance_uid: frame.position_lps_mm for frame in volume.source.frames}
    groups = datasets(rendering, "sr")[0].ContentSequence[-1].ContentSequence
    for group, region in zip(groups, result.findings.regions, strict=True):
        children = [child for item in group.ContentSequence for child in item.get("ContentSequence", [])]
        point, *repeats = [child for child in children if child.ValueType == "SCOORD"]
        assert all(repeat == point for repeat in repeats)  # each headline number has it
        position = positions[point.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID]
        column, row = np.array(point.GraphicData) - 0.5
        lps_mm = pixel_lps_mm(
            position, orientation, shared.PixelMeasuresSequence[0].PixelSpacing, row, column
        )
        assert lps_mm[0] == pytest.approx(volume.grid.to_lps_mm(region.inner_voxel_zyx))


@pytest.mark.parametrize("columns", [27, 24], ids=["567 pixels", "504 pixels"])
def test_highdicom_finds_every_segment_on_its_source_slices_with_no_padding_between_frames(tmp_path, columns):
    volume, sides, prm = block_chest()
    hu, sides, prm = (array[..., :columns] for array in (volume.hu, sides, prm))
    volume = write_scan(replace(volume, hu=hu, grid=replace(volume.grid, shape_zyx=hu.shape)), tmp_path)
    result = prm_result(volume, volume.source, sides, prm, lobes=True)
    uids = [frame.sop_instance_uid for frame in volume.source.frames]

    for seg, label_map in zip(read_segs(render(result)), result.findings.label_maps, strict=True):
        expected = np.stack([np.isin(label_map.labels, one.labels) for one in label_map.segments], axis=-1)
        assert np.array_equal(
            seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True), expected
        )
        assert seg.NumberOfFrames == expected.any(axis=(1, 2)).sum()
        assert len(seg.PixelData) == 2 * -(-seg.NumberOfFrames * 21 * columns // 16)
        assert seg.FrameOfReferenceUID == dcmread(volume.source.frames[0].path).FrameOfReferenceUID
        assert seg.SegmentsOverlap == ("YES" if expected.sum(axis=-1).max() > 1 else "NO")


def test_voxel_counts_give_the_percentages_of_each_region_in_the_sr(result):
    rendering = render(result)
    uids = [frame.sop_instance_uid for frame in result.findings.reference.source.frames]
    segs = {seg.SOPInstanceUID: seg for seg in read_segs(rendering)}
    voxels = {
        uid: seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
        for uid, seg in segs.items()
    }
    classes = next(iter(voxels.values()))
    groups = read_sr(rendering).content.get_volumetric_roi_measurement_groups()

    assert len(groups) == 14
    for group in groups:
        reference = group.referenced_segment[0].ReferencedSOPSequence[0]
        uid, number = reference.ReferencedSOPInstanceUID, reference.ReferencedSegmentNumber
        counts = classes[voxels[uid][..., number - 1] > 0].sum(axis=0)
        reported = {one.name.value: one.value for one in group.get_measurements()}
        assert [reported[one.share.code.value] for one in prm_classes(STANDARD_THRESHOLDS)] == pytest.approx(
            100 * counts / counts.sum()
        )
        assert group.tracking_uid == segs[uid].get_segment_description(number).tracking_uid


@pytest.mark.parametrize(("palette", "normal_rgb"), [("standard", (58, 178, 108)), ("paper", (66, 120, 226))])
def test_segments_recommend_the_colours_of_the_palette(result, palette, normal_rgb):
    normal, _, emphysema, _ = datasets(render(result, Policy(palette)), "seg-prm")[0].SegmentSequence

    for segment, rgb in ((normal, normal_rgb), (emphysema, (232, 68, 62))):
        assert CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue).to_rgb() == pytest.approx(
            rgb, abs=1
        )


def test_a_map_with_no_labels_at_all_is_one_blank_frame(result, tmp_path):
    first, *others = result.findings.label_maps
    rendering = render(with_findings(result, label_maps=(replace(first, labels=0 * first.labels), *others)))
    seg = read_segs(rendering)[0]

    assert (seg.NumberOfFrames, seg.number_of_segments, seg.pixel_array.any()) == (1, 4, False)
    assert dciodvfy(write_objects(rendering, tmp_path)[0]) == []


def test_missing_slices_keep_their_voxels_and_reference_no_image(result, tmp_path):
    volume = result.findings.reference
    frames = [None if z in (0, 2, 6) else frame for z, frame in enumerate(volume.source.frames)]
    rendering = render(with_source_frames(result, frames))
    seg = datasets(rendering, "seg-prm")[0]

    assert np.array_equal(labels_from_seg(seg, volume.grid), result.findings.label_maps[0].labels)
    assert sum(not groups.DerivationImageSequence for groups in seg.PerFrameFunctionalGroupsSequence) == 2 * 3
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 11
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []


def test_an_enhanced_source_is_listed_once_and_referenced_by_frame(result, tmp_path):
    frames = result.findings.reference.source.frames
    enhanced = replace(frames[0], sop_class_uid="1.2.840.10008.5.1.4.1.1.2.1")
    frames = [
        replace(enhanced, number=14 - z, position_lps_mm=one.position_lps_mm) for z, one in enumerate(frames)
    ]
    rendering = render(with_source_frames(result, frames))
    seg = read_segs(rendering)[0]

    labels = seg.get_pixels_by_source_frame(
        enhanced.sop_instance_uid,
        range(14, 0, -1),
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    assert np.array_equal(labels, result.findings.label_maps[0].labels)
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 1
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []
