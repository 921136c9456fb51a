"""VoxResNet at the paper's size, with random weights: `python -m benchmarks.voxresnet`."""

import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from analyzers.ct.scores import volume_input
from analyzers.models.card import Card
from analyzers.models.inference import Model, build_network, load_model
from analyzers.phantom.pair import SMALL, make_pair
from parenchyma.training.model_folder import write_model
from parenchyma.training.recipe import read_recipe
from tests.chests import phase_of

T = TypeVar("T")


def untrained_model() -> Model:
    """Time and memory do not depend on what the weights have learnt."""
    card = Card(name="untrained", task="copd_ct", input=read_recipe("copd_ct").input, basis="Random weights.")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), card, build_network(card.input).state_dict())
        return load_model(Path(folder), "cpu")


def timed(title: str, work: Callable[[], T]) -> T:
    wall, cpu = time.perf_counter(), time.process_time()
    outcome = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    print(f"{title:<24}{wall:6.1f} s{cpu:6.1f} s of CPU   peak memory so far {peak_gb:.1f} GB")
    return outcome


def main() -> None:
    torch.manual_seed(0)
    model, phantom = untrained_model(), make_pair(SMALL)
    spec, inspiration = model.card.input, phase_of(phantom.inspiration, phantom.lungs)
    print(f"VoxResNet on {' × '.join(map(str, spec.shape))} voxels; CPU threads: {torch.get_num_threads()}")
    values = timed("Input", lambda: volume_input(inspiration, spec)).values
    score, heat = timed("Score and Grad-CAM", lambda: model.explain(values))
    plain = build_network(spec).eval()
    plain.load_state_dict(model.network.state_dict())
    with torch.no_grad():
        logit = timed("Plain float32 forward", lambda: plain(values[None]))
    print(f"Score {score:.4f}, and {float(logit.sigmoid()):.4f} by the plain pass; heat of {heat.shape}")


if __name__ == "__main__":
    main()
