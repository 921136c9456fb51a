"""A full-size CT pair goes from Orthanc to the node, and its results come back."""

from collections import defaultdict

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from benchmarks.scans import simulated_pair
from tests.peers import orthanc_and_node, wait_for
from tests.validators import validation_errors

pytestmark = pytest.mark.real_scans

CLASSES = {
    "Normal": "normal_pct",
    "fSAD": "fsad_pct",
    "Emphysema": "emphysema_pct",
    "Unclassified": "unclassified_pct",
}


@pytest.fixture(scope="module", params=["copd", "subpleural"])
def pair(shared, request):
    return simulated_pair(request.param)


@pytest.fixture(scope="module")
def result_files(pair, tmp_path_factory):
    """The result files that Orthanc receives, by modality, in the order of their series numbers."""
    folder, scans = (
        tmp_path_factory.mktemp("orthanc"),
        [*pair.inspiration.iterdir(), *pair.expiration.iterdir()],
    )
    study_uid, files = dcmread(scans[0]).StudyInstanceUID, defaultdict(list)
    with orthanc_and_node(folder, quiet_seconds=3) as (orthanc, node):
        orthanc.upload(scans)
        orthanc.forward(study_uid)
        wait_for(lambda: any(series["Modality"] == "SR" for series in orthanc.series(study_uid)), 600)
        wait_for(lambda: "sending" not in node.studies("list"), 120)
        assert orthanc.study_uids() == [study_uid]
        results = [
            series for series in orthanc.series(study_uid) if series.get("Manufacturer") == "Parenchyma"
        ]
        for series in sorted(results, key=lambda series: int(series["SeriesNumber"])):
            for instance in series["Instances"]:
                kind = series["Modality"] if series["Modality"] in ("SR", "SEG") else "capture"
                files[kind].append(folder / f"{instance}.dcm")
                files[kind][-1].write_bytes(orthanc.call("GET", f"/instances/{instance}/file"))
    return files


def voxels_by_segment(path):
    """Return each segment's mask, and the matrix from its indices to the patient, from the SEG alone."""
    seg = highdicom.seg.segread(path)
    volume = seg.get_volume()
    return {
        item.SegmentLabel: volume.array[..., n] > 0 for n, item in enumerate(seg.SegmentSequence)
    }, volume.affine


def points_lps_mm(mask, affine, every=101):
    return np.argwhere(mask)[::every] @ affine[:3, :3].T + affine[:3, 3]


def test_the_study_receives_an_sr_segs_and_captures(result_files):
    assert len(result_files["SR"]) == 1
    segs = [dcmread(path, stop_before_pixels=True).SeriesDescription for path in result_files["SEG"]]
    assert segs[:3] == ["PRM SEG", "Lungs SEG", "Lobes SEG"]  # the tumour of one pair adds dense lung
    assert {dcmread(path).PhotometricInterpretation for path in result_files["capture"]} == {"RGB"}
    assert len(result_files["capture"]) > 40


def test_no_validator_finds_an_error(result_files):
    assert validation_errors([path for paths in result_files.values() for path in paths]) == []


def test_the_seg_matches_the_simulated_classes(result_files, pair):
    masks, affine = voxels_by_segment(result_files["SEG"][0])
    truth = sitk.ReadImage(pair.landmarks.with_name("prm.nii.gz"))
    for label, name in enumerate(["Normal", "fSAD", "Emphysema"], 1):
        points = points_lps_mm(masks[name], affine).tolist()
        assert (
            np.mean([truth[truth.TransformPhysicalPointToIndex(point)] == label for point in points]) > 0.85
        )


def test_left_is_the_patients_left_and_the_voxels_give_the_srs_percentages(result_files, pair):
    (classes, affine), (lungs, lung_affine) = map(voxels_by_segment, result_files["SEG"][:2])
    right_x, left_x = (
        points_lps_mm(lungs[name], lung_affine)[:, 0].mean() for name in ("Right lung", "Left lung")
    )
    assert left_x - right_x > 100
    assert np.allclose(affine, lung_affine)
    groups = highdicom.sr.srread(result_files["SR"][0]).content.get_volumetric_roi_measurement_groups()
    for name, group in zip(("Both lungs", "Right lung", "Left lung"), groups, strict=False):
        reported = [measurement.value for measurement in group.get_measurements()[:4]]
        counts = np.array([np.count_nonzero(classes[label] & lungs[name]) for label in CLASSES])
        assert reported == pytest.approx(100 * counts / counts.sum(), abs=0.05)
        if name == "Both lungs":
            assert reported == pytest.approx([pair.truth[key] for key in CLASSES.values()], abs=1.5)
