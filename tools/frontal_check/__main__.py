"""Trains the network of `analyzers.radiograph.frontal_check`, and writes its weights into that package."""

from pathlib import Path

import numpy as np
import torch
import typer
from rich.progress import track
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from analyzers.radiograph.frontal_check import WEIGHTS, FrontalCheckNetwork
from tools.frontal_check.training_data import ExampleSource, draw_batch, make_example_sources


def train(sources: list[ExampleSource], steps: int) -> FrontalCheckNetwork:
    network = FrontalCheckNetwork()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.15)
    for _ in track(range(steps), "Training"):
        pictures, labels = draw_batch(sources)
        optimizer.zero_grad()
        cross_entropy(network(pictures), labels, label_smoothing=0.01).backward()
        optimizer.step()
        schedule.step()
    return network


def main(data: Path, steps: int = 1500, out: Path = WEIGHTS) -> None:
    """Train the check from DATA, the folder that contains cxr/nih and ct."""
    torch.manual_seed(0)
    network = train(make_example_sources(data, np.random.default_rng(0)), steps)
    save_file({name: values.contiguous() for name, values in network.state_dict().items()}, out)


if __name__ == "__main__":
    typer.run(main)
