"""Steps that run at the same time give the results that they give in turn."""

from threading import Barrier
from types import SimpleNamespace

import pytest
import torch

from analyzers import protocol
from analyzers.overlap import overlapped_map
from tests.chests import CPU, results_in


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_items_run_at_once_with_half_of_the_threads_each(two_threads):
    both_started = Barrier(2, timeout=30)

    def step(item):
        both_started.wait()
        return item, torch.get_num_threads()

    assert overlapped_map(CPU, step, "abcd") == [("a", 1), ("b", 1), ("c", 1), ("d", 1)]
    with pytest.raises(ZeroDivisionError):
        overlapped_map(CPU, lambda item: 1 / item, [1, 0])
    assert torch.get_num_threads() == 2


def test_steps_can_fill_a_tensor_that_the_caller_made_in_inference_mode(two_threads):
    with torch.inference_mode():
        values = torch.zeros(2)
        overlapped_map(CPU, lambda index: values[index].add_(1), range(2))
    assert values.tolist() == [1, 1]


def test_stages_that_overlap_share_their_seconds(monkeypatch):
    monkeypatch.setattr(protocol, "time", SimpleNamespace(perf_counter=iter([10, 11, 15, 17]).__next__))
    case = protocol.Case(None, protocol.Options(), lambda stage: None)
    with case.stage("segment"), case.stage("read"):
        pass
    assert case.seconds == {"segment": 1 + 2 + 2, "read": 2}


@pytest.mark.slow
def test_a_pair_gives_the_same_figures_with_two_threads(phantom_folder, phantom_result, two_threads):
    found = results_in(phantom_folder)["copd_prm"].measurements
    for region, expected in phantom_result.measurements.items():
        assert found[region] == pytest.approx(expected, abs=0.05)
