import pytest

from analyzers.protocol import installed_analyzers
from tests.api.cohorts import INSTANT, use_instant_analyzer


@pytest.fixture
def instant(monkeypatch, tmp_path):
    """Use the instant analyzer, in child processes too. Return a function that lists what it has analysed."""
    use_instant_analyzer(monkeypatch.setattr)
    for name, value in (INSTANT | {"INSTANT_LOG": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    (log := tmp_path / "log").touch()
    yield lambda: [tuple(line.rsplit(" ", 1)) for line in log.read_text().splitlines()]
    installed_analyzers.cache_clear()
