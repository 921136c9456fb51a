"""The whole CT analysis on a device: a marked one everywhere, and a CUDA GPU where there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from analyzers.lungs.segmentation import RIGHT
from analyzers.results import VoxelMap
from analyzers.volume_files import write_map
from tests.chests import StudyOnDisk, painted, results_in
from tests.lungs.test_dense_lung import dependent_layer
from tests.marked_device import DEVICE, MixedDevicesError, on_marked_device


def calls_in(counter, name):
    return sum(count for caller, count in counter.items() if name in caller)


@pytest.fixture(scope="module")
def pair_on_device(phantom_folder):
    with on_marked_device() as device:
        return results_in(phantom_folder, maps=True, aligned_scan=True)["copd_prm"], device


def test_the_marked_device_refuses_what_cuda_refuses_and_counts_what_would_wait():
    with on_marked_device() as device:
        values = torch.arange(6.0).to(DEVICE)
        with pytest.raises(MixedDevicesError):
            values + torch.ones(6)
        with pytest.raises(MixedDevicesError):
            torch.ones(6)[values > 2]
        with pytest.raises(RuntimeError, match="numpy"):
            np.asarray(values)
        assert (2 * values + torch.tensor(1.0))[[0, 5]].tolist() == [1, 11]
        assert (float(values.sum()), len(values[values > 2]), len(values.nonzero())) == (15, 3, 5)
    assert (device.syncs.total(), device.uploads.total(), device.downloaded_bytes.total()) == (4, 2, 8)


@pytest.mark.slow
def test_a_pair_gives_the_same_result_on_a_device(pair_on_device, phantom_result):
    result, _ = pair_on_device
    assert (result.warnings, result.findings.summary) == ((), phantom_result.findings.summary)
    assert result.scores[0].value == pytest.approx(phantom_result.scores[0].value, abs=1e-3)
    for region, expected in phantom_result.measurements.items():
        assert result.measurements[region] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_each_scan_goes_to_the_device_once_and_little_else_does(pair_on_device, phantom):
    _, device = pair_on_device
    scans = calls_in(device.uploaded_bytes, "DeviceVolume.of")
    weights = calls_in(device.uploaded_bytes, "load")
    assert scans == phantom.inspiration.hu.nbytes + phantom.expiration.hu.nbytes
    assert device.uploaded_bytes.total() - scans - weights < 2e6


@pytest.mark.slow
def test_no_registration_step_waits_for_the_host(pair_on_device):
    _, device = pair_on_device
    transfers = device.syncs + device.uploads
    assert 0 < calls_in(transfers, "analyzers.registration") < 150  # there are 216 steps
    assert device.syncs.total() < 1200


@pytest.mark.slow
def test_corrections_supplied_masks_dense_lung_and_spaced_slices_work_on_a_device(phantom, tmp_path):
    mass = dependent_layer(phantom, RIGHT)
    scan = painted(phantom.inspiration, mass, 35)
    noisy = scan.hu + np.random.default_rng(0).normal(40, 70, scan.hu.shape)
    study, masks = StudyOnDisk(tmp_path / "ct"), {"inspiration": phantom.lungs, "lobes": phantom.lobes}
    study.add(replace(scan, hu=np.rint(noisy / 10).astype(np.int16)), RescaleSlope=10)
    for z, path in enumerate(study.add(phantom.expiration)):
        if z not in (52, 75, 101):
            path.unlink()
    for name, labels in masks.items():
        write_map(VoxelMap(labels * ~mass, scan.grid), tmp_path / f"{name}.nii")

    with on_marked_device():
        result = results_in(tmp_path / "ct", masks={name: tmp_path / f"{name}.nii" for name in masks})[
            "lung_density"
        ]

    said = " ".join([result.findings.summary, *result.findings.notes])
    for words in (
        "corrected by",
        "steps of 10 HU",
        "smoothed",
        "lobes come from",
        "dense tissue",
        "In a sample",
    ):
        assert words in said


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU.")
def test_cuda_agrees_with_the_cpu_within_a_fifth_of_a_point(phantom_folder):
    on_cpu, on_gpu = (results_in(phantom_folder, device=name)["copd_prm"] for name in ("cpu", "cuda"))
    assert on_gpu.warnings == ()
    for region, values in on_cpu.measurements.items():
        shares = {key: value for key, value in values.items() if key.endswith("_pct")}
        assert {key: on_gpu.measurements[region][key] for key in shares} == pytest.approx(shares, abs=0.2)
