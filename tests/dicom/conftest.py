import gc
import warnings

import pytest


@pytest.fixture(scope="module", autouse=True)
def _collect_earlier_garbage():
    """Warnings fail these tests, so first collect other modules' garbage, which can raise ResourceWarning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        gc.collect()
