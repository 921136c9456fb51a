import pytest

from tests.training.lesions import load_array


@pytest.fixture
def load_arrays(monkeypatch):
    monkeypatch.setattr("parenchyma.training.preprocessing.load_sample", load_array)
