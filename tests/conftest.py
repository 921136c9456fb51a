"""Fixtures for every test: a small phantom, and the public scans."""

import os
from pathlib import Path
from zlib import crc32

import pytest

from analyzers.models.store import STARTERS, failure_record, read_card
from analyzers.output import write_atomically
from analyzers.phantom.files import write_study

pytest_plugins = ["tests.postgresql"]
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does, before torch is imported
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # they share the cores
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))


@pytest.fixture(scope="session", autouse=True)
def _without_the_developers_own_models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARENCHYMA_MODELS", str(tmp_path_factory.mktemp("models")))
        yield


@pytest.fixture
def starter_failure(tmp_path, monkeypatch):
    """The reason why the CF-ILD starter failed validation, as a model store for this test records it."""
    monkeypatch.setenv("PARENCHYMA_MODELS", str(tmp_path / "models"))
    reason = "This model failed validation at this site on 2026-03-04."
    write_atomically(failure_record(read_card(STARTERS / "cf_ild")), reason.encode())
    return reason


@pytest.fixture(scope="session")
def _segment_each_scans_lobes_once():
    """Many tests analyse the same voxels under other tags or options."""
    from analyzers.ct import lobes  # torch is slow to import

    segment_lobes, seen = lobes.segment_lobes, {}

    def segment(volume, sides):
        if sides.numel() > 10**7:  # a real scan, whose labels are too large to keep
            return segment_lobes(volume, sides)
        key = (
            volume.grid,
            crc32(volume.hu.cpu().numpy().tobytes()),
            crc32(sides.cpu().numpy().tobytes()),
            sides.device,
        )
        if key not in seen:
            seen[key] = segment_lobes(volume, sides)
        return seen[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lobes, "segment_lobes", segment)
        yield


@pytest.fixture(scope="session")
def phantom(_segment_each_scans_lobes_once):
    """Shared by the whole run: copy an array before changing it."""
    from analyzers.phantom.pair import SMALL, make_pair  # torch is slow to import

    return make_pair(SMALL)


@pytest.fixture(scope="session")
def phantom_folder(phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantom")
    write_study(phantom, folder)
    return folder


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop(f"The public scans are not in {folder}.")
    return folder


@pytest.fixture(scope="session")
def phantom_result(phantom_folder):
    """The phantom's response map, with its voxel maps."""
    from tests.chests import results_in

    return results_in(phantom_folder, maps=True, aligned_scan=True)["copd_prm"]
