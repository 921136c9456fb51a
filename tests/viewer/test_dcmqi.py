"""dcmqi reads the same voxels and numbers from the objects as the result and result.json have."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom import dcmread

from analyzers.dicom.studies import find_studies
from analyzers.protocol import Options
from parenchyma import output_folder
from parenchyma.tables import Tables
from sr_templates.render import render
from sr_templates.types import Policy
from tests.reports.reading import write_objects
from tests.reports.sample_results import (
    ORIENTATIONS,
    block_chest,
    prm_result,
    radiograph_result,
    validated,
    with_findings,
    with_orientation,
    write_scan,
)
from tests.viewer.readers import read_seg, read_sr, values_by_code

HU = "[hnsf'U]"
CODED = {  # the key in result.json, and the unit
    "PRM-NORMAL": ("normal_pct", "%"),
    "PRM-FSAD": ("fsad_pct", "%"),
    "PRM-EMPHYSEMA": ("emphysema_pct", "%"),
    "PRM-UNCLASSIFIED": ("unclassified_pct", "%"),
    "118565006": ("inspiratory_volume_l", "l"),
    "VOL-EXPIRATION": ("expiratory_volume_l", "l"),
    "VOL-COLLAPSE": ("collapse_pct", "%"),
    "LAA-950-DIFF": ("laa950_difference_pct", "%"),
    "LAA-950": ("laa950_pct", "%"),
    "LAA-910": ("laa910_pct", "%"),
    "LAA-856": ("laa856_pct", "%"),
    "EI-RATIO": ("density_ratio", "1"),
    "PRM-PD": ("parenchymal_disease_pct", "%"),
    "PERC15": ("perc15_hu", HU),
    "112031": ("mean_hu", HU),
    "HAA": ("haa_pct", "%"),
    "PRM-EXCLUDED": ("excluded_pct", "%"),
}
QUALITY = {
    "REG-DICE": ("lung_dice", "1"),
    "REG-CORRELATION": ("vessel_correlation", "1"),
    "REG-FOLDED": ("folded_pct", "%"),
    "SUPPORT-RO": ("right_oblique_support", "1"),
    "SUPPORT-H": ("horizontal_support", "1"),
    "SUPPORT-LO": ("left_oblique_support", "1"),
}
ROUNDING = {"%": 0.0051, "l": 0.00056, HU: 0.051, "1": 0.00056}  # of the SR's value, and of result.json's
CLASSES = ("Normal", "fSAD", "Emphysema", "Unclassified")


@pytest.fixture(scope="module")
def out(phantom_folder, phantom_result, tmp_path_factory):
    """The output folder of `analyze`, written from the phantom result that all tests share."""
    folder, (study,) = tmp_path_factory.mktemp("out"), find_studies([phantom_folder])
    analysis = SimpleNamespace(results=[with_findings(phantom_result, maps={})], reason=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output_folder, "analyze", lambda *_, **__: analysis)
        record = output_folder.StudyFolder(study, folder, Options(), Policy()).analyze()
    Tables([record]).write(folder)
    return folder


@pytest.fixture(scope="module")
def entry(out):
    (result,) = json.loads((out / "result.json").read_bytes())["results"]
    return result


@pytest.fixture(scope="module")
def segments(out):
    prm, lungs, lobes = (read_seg(*out.glob(f"*/*seg-{key}.dcm")) for key in ("prm", "lungs", "lobes"))
    return prm | lungs | lobes


@pytest.fixture(scope="module")
def groups(out):
    return read_sr(*out.glob("*/copd_prm-sr.dcm"))


def key_of(label):
    return "whole_lung" if label == "Both lungs" else label.lower().replace(" ", "_")


def assert_read_back(segments, label_map, grid):
    for segment in label_map.segments:
        read, found = segments[segment.label], np.isin(label_map.labels, segment.labels)
        assert np.array_equal(read.on_grid(grid), found)
        assert read.attributes["recommendedDisplayRGBValue"] == list(segment.colour_rgb)
        assert read.attributes["SegmentedPropertyTypeCodeSequence"]["CodeValue"] == segment.kind.value


def test_each_segment_has_the_right_voxels_code_and_colour(segments, phantom_result):
    findings = phantom_result.findings
    assert list(segments) == [one.label for label_map in findings.label_maps for one in label_map.segments]
    for label_map in findings.label_maps:
        assert_read_back(segments, label_map, findings.reference.grid)


def test_the_right_lung_is_the_phantoms_right_lung(segments, phantom):
    for side, label in enumerate(("Right lung", "Left lung"), 1):
        assert np.mean(phantom.lungs[segments[label].on_grid(phantom.inspiration.grid)] == side) > 0.95


def test_the_sr_has_the_numbers_of_result_json_in_their_units(groups, entry):
    assert list(map(key_of, groups)) == list(entry["measurements"])
    for label, group in groups.items():
        values, numbers = entry["measurements"][key_of(label)] | entry["quality"], values_by_code(group)
        assert numbers == {
            code: (pytest.approx(values[key], abs=ROUNDING[unit]), unit)
            for code, (key, unit) in (CODED | (QUALITY if label == "Both lungs" else {})).items()
            if key in values
        }
        assert "PRM-FSAD" in numbers


def test_each_group_names_its_own_segment_and_side(groups, segments, out, entry):
    for label, group in groups.items():
        seg = dcmread(
            *out.glob(f"*/*seg-{'lobes' if 'lobe' in label else 'lungs'}.dcm"), stop_before_pixels=True
        )
        attributes = segments[label].attributes
        assert group["segmentationSOPInstanceUID"] == seg.SOPInstanceUID
        assert group["SourceSeriesForImageSegmentation"] == entry["inputs"]["inspiration"]
        assert group["ReferencedSegment"] == attributes["labelID"]
        assert group["TrackingUniqueIdentifier"] == attributes["TrackingUniqueIdentifier"]
        assert group.get("Laterality", {"CodeMeaning": "Both"})["CodeMeaning"] == label.split()[0]


def test_the_voxels_give_the_same_volumes_and_percentages(groups, segments, entry, phantom):
    grid = phantom.inspiration.grid
    classes = [segments[label].on_grid(grid) for label in CLASSES]
    for label in groups:
        values, region = entry["measurements"][key_of(label)], segments[label].on_grid(grid)
        counts = np.array([np.count_nonzero(mask & region) for mask in classes])
        shares = [values[f"{name.lower()}_pct"] for name in CLASSES]
        assert 100 * counts / counts.sum() == pytest.approx(shares, abs=1e-4)
        assert 100 - 100 * counts.sum() / region.sum() == pytest.approx(values["excluded_pct"], abs=1e-4)
        assert segments[label].volume_l == pytest.approx(values["inspiratory_volume_l"], abs=1e-4)


def test_the_scores_sr_has_the_score_of_result_json(out, entry):
    (score,), (group,) = entry["scores"], read_sr(*out.glob("*/*-copd-sr.dcm")).values()
    assert values_by_code(group) == {
        "RESEARCH-SCORE": (pytest.approx(score["score"], abs=ROUNDING["1"]), "{0:1}")
    }
    assert (
        group["measurementItems"][0]["measurementAlgorithmIdentification"]["AlgorithmName"] == score["model"]
    )


def test_a_validated_score_has_its_cut_off_sensitivity_and_specificity(tmp_path):
    result = radiograph_result(tmp_path)
    _, sr = write_objects(render(replace(result, scores=(validated(*result.scores),))), tmp_path)
    (group,) = read_sr(sr).values()
    assert list(values_by_code(group).values()) == [(0.83, "{0:1}"), (0.4, "{0:1}"), (91.2, "%"), (84.0, "%")]


@pytest.mark.parametrize("orientation", [ORIENTATIONS[1], ORIENTATIONS[2], ORIENTATIONS[6]])
def test_rotated_scans_with_an_odd_frame_size_an_empty_slice_and_an_empty_class_are_read_back(
    orientation, tmp_path
):
    volume, sides, prm = block_chest()
    prm[6] = 0
    volume = with_orientation(write_scan(volume, tmp_path / "ct"), orientation)
    result = prm_result(volume, volume.source, sides, prm)
    write_objects(render(result), tmp_path)
    label_map = result.findings.label_maps[0]
    assert_read_back(read_seg(tmp_path / "seg-prm.dcm"), label_map, volume.grid)
