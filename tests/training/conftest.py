import pytest

from tests.training.lesions import load_array


@pytest.fixture
def arrays(monkeypatch):
    monkeypatch.setattr("analyzers.training.cache.load_sample", load_array)
