import shutil

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.sr.codedict import codes

from analyzers.results import Status, VoxelMap
from analyzers.volume_files import write_map
from tests.chests import lobes_of, results_in

NAMES = ("right_upper_lobe", "right_middle_lobe", "right_lower_lobe", "left_upper_lobe", "left_lower_lobe")


@pytest.fixture
def folder(phantom_folder, tmp_path):
    return shutil.copytree(phantom_folder / "inspiration", tmp_path / "study")


def add_seg(folder, labels, names, kind="BINARY"):
    """Write it with highdicom, as another program's."""
    segments = [
        highdicom.seg.SegmentDescription(
            number, name, codes.SCT.AnatomicalStructure, codes.SCT.Lung, "MANUAL"
        )
        for number, name in enumerate(names, 1)
    ]
    sources = [dcmread(path) for path in sorted(folder.iterdir())]
    identity = highdicom.UID(), 90, highdicom.UID(), 1, "Other", "Lobe finder", "1", "1"
    highdicom.seg.Segmentation(sources, labels, kind, segments, *identity).save_as(folder / "seg")


def assert_lobes_match(result, lobes):
    volumes_l = [result.measurements[name]["inspiratory_volume_l"] for name in NAMES]
    assert volumes_l == pytest.approx(np.bincount(lobes.ravel())[1:] * 1e-5, rel=0.04)
    assert sum(volumes_l) == pytest.approx(result.measurements["whole_lung"]["inspiratory_volume_l"])


@pytest.mark.parametrize("kind", ["BINARY", pytest.param("LABELMAP", marks=pytest.mark.slow)])
def test_a_seg_in_the_study_gives_figures_by_lobe(phantom, folder, kind):
    lobes = lobes_of(phantom.lungs)
    names = [
        "trachea",
        "lung_upper_lobe_left",
        "Inferior lobe of left lung",
        "RUL",
        "lung_middle_lobe_right",
        "Right lower lobe",
    ]
    labels = np.where(phantom.airways & (lobes == 0), 1, np.array([0, 4, 5, 6, 2, 3])[lobes]).astype(np.uint8)
    add_seg(folder, labels, names, kind)
    result = results_in(folder)["lung_density"]
    assert_lobes_match(result, lobes)
    assert result.inputs["lobes"].uid not in result.passed_over
    assert "The lobes come from the study's lobe SEG." in result.findings.notes
    assert not result.findings.quality


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["shifted", "lacks a lobe"])
def test_a_seg_that_does_not_fit_gives_way_to_the_found_lobes(phantom, folder, single_result, problem):
    lobes = lobes_of(phantom.lungs)
    add_seg(folder, np.roll(lobes, 12, 1) if problem == "shifted" else lobes * (lobes != 2), NAMES)
    result = results_in(folder)["lung_density"]
    assert result.status is Status.DONE
    assert result.measurements == single_result.measurements
    assert "lobes" not in result.inputs
    assert "SEG was not used for the lobes" in result.warnings[0]


def test_a_mask_is_understood_however_its_lobes_are_numbered(phantom, folder, tmp_path):
    lobes = lobes_of(phantom.lungs)
    renumbered = np.array([0, 12, 13, 14, 10, 11], np.uint8)[lobes]
    renumbered[phantom.blood & (lobes == 0)] = 51
    write_map(VoxelMap(renumbered, phantom.inspiration.grid), tmp_path / "lobes.nii.gz")
    assert_lobes_match(results_in(folder, masks={"lobes": tmp_path / "lobes.nii.gz"})["lung_density"], lobes)


def test_a_mask_without_five_lobes_is_declined(phantom, folder, tmp_path):
    write_map(VoxelMap(phantom.lungs, phantom.inspiration.grid), tmp_path / "lungs.nii")
    result = results_in(folder, masks={"lobes": tmp_path / "lungs.nii"})["lung_density"]
    assert "1 in the right lung and 1 in the left" in result.reason
