import pytest
from pydicom.uid import generate_uid

from tests.node.bench import Bench
from tests.peers import Receiver


@pytest.fixture
def uid():
    return generate_uid()


@pytest.fixture
def pacs():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def make_bench(tmp_path):
    benches = []

    def make(**settings):
        benches.append(Bench(tmp_path, **settings))
        return benches[-1]

    yield make
    for bench in benches:
        bench.ledger.close()


@pytest.fixture
def bench(make_bench):
    return make_bench()
