from contextlib import ExitStack

import pytest
from pydicom.uid import generate_uid

from tests.web.harness import WebHarness


@pytest.fixture
def uid():
    return generate_uid()


@pytest.fixture
def make_web(tmp_path):
    with ExitStack() as running:
        yield lambda **settings: running.enter_context(WebHarness(tmp_path, **settings))


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Shared by a module's tests, so each test must use its own studies."""
    with WebHarness(tmp_path_factory.mktemp("web")) as bench:
        yield bench
