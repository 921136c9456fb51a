import pytest

from tests.reports.made_results import block_chest, prm_result, stored


@pytest.fixture(scope="session")
def result(tmp_path_factory):
    """A small response map with lobes, whose two scans are on disk."""
    volume, sides, prm = block_chest()
    inspiration, expiration = (stored(volume, tmp_path_factory.mktemp("ct")) for _ in range(2))
    return prm_result(inspiration, expiration.source, sides, prm, lobes=True)
