import pytest

from tests.evaluation import toys


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("PARENCHYMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def model(tmp_path):
    return toys.write_toy(tmp_path / "toy")


@pytest.fixture
def toy_cases(monkeypatch):
    """Read the toy cases in place of CT pairs, which take seconds each."""
    monkeypatch.setattr("parenchyma.training.preprocessing.load_sample", toys.load_sample)
