from contextlib import ExitStack

import pytest

from tests.intake.callers import listening
from tests.node.conftest import bench, make_bench, uid  # noqa: F401


@pytest.fixture
def listen(make_bench):  # noqa: F811
    with ExitStack() as stack:

        def start(**settings):
            made = make_bench(**settings)
            return made, stack.enter_context(listening(made))

        yield start
