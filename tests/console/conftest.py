from contextlib import ExitStack

import pytest

from tests.console.harness import ConsoleHarness


@pytest.fixture
def make_console(tmp_path):
    with ExitStack() as running:
        yield lambda **settings: running.enter_context(ConsoleHarness(tmp_path, **settings))


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    """Shared by a module's tests, so each test must use only the studies that it adds."""
    with ConsoleHarness(tmp_path_factory.mktemp("console")) as harness:
        yield harness
