from dataclasses import replace

import pytest

from analyzers.ct.calibration import Calibration
from analyzers.ct.fitness import find_issues
from analyzers.ct.kernels import Texture
from analyzers.ct.pleural_air import without_pleural_air
from analyzers.ct.scans import ChestScan
from analyzers.dicom.stacks import Stack
from analyzers.lungs.segmentation import find_lungs
from tests.chests import (
    StudyOnDisk,
    chest_of,
    on_device,
    results_in,
)


@pytest.fixture(scope="session")
def examine():
    """Return a function from a volume and header values to a ChestScan. It segments each volume once."""
    seen = {}

    def examined(volume, **header):
        if id(volume.hu) not in seen:
            chest = chest_of(volume)
            calibration = Calibration.of(on_device(volume), chest, lungs := find_lungs(chest))
            lungs = without_pleural_air(chest, lungs, calibration.offset_hu)
            seen[id(volume.hu)] = volume, chest, lungs, Texture.of(on_device(volume), lungs), calibration
        _, chest, lungs, texture, calibration = seen[id(volume.hu)]
        usual = {
            "source": volume.source,
            "grid": volume.grid,
            "age_years": 60,
            "kernel": "B30f",
            "patient_position": "HFS",
        }
        stack = Stack(**(usual | header))
        issues = find_issues(stack, chest, lungs, calibration)
        return ChestScan(stack, None, lungs, texture, calibration, issues, lambda: on_device(volume))

    return examined


@pytest.fixture(scope="session")
def single_result(phantom_folder):
    """The `lung_density` result of the phantom's inspiration alone."""
    return results_in(phantom_folder / "inspiration")["lung_density"]


@pytest.fixture
def analyze_variant(phantom, tmp_path):
    """Return a function that analyses the phantom's inspiration with other densities or attributes."""

    def results(hu=phantom.inspiration.hu, options=None, **attributes):
        StudyOnDisk(tmp_path).add(replace(phantom.inspiration, hu=hu), **attributes)
        return results_in(tmp_path, **(options or {}))

    return results
