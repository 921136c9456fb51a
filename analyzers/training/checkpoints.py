"""A fit's state on disk, as safetensors: resuming unpickles nothing."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from analyzers.output import write_atomically
from analyzers.training.recipe import TrainingError

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    network: State
    losses: list[float] = field(default_factory=list)  # one for each step taken
    optimizer: dict[int, State] = field(default_factory=dict)  # by parameter; empty between stages


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {"losses": torch.tensor(checkpoint.losses, dtype=torch.float64)}
    for owner, state in [("network", checkpoint.network), *checkpoint.optimizer.items()]:
        tensors |= {f"{owner}/{name}": value.cpu().contiguous() for name, value in state.items()}
    write_atomically(path, save(tensors))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise TrainingError(f"{path} is damaged. Delete it, and that part is trained again.") from error
    losses, states = tensors.pop("losses").tolist(), dict[str, State]()
    for key, value in tensors.items():
        owner, name = key.split("/")
        states.setdefault(owner, {})[name] = value
    return Checkpoint(states.pop("network"), losses, {int(owner): state for owner, state in states.items()})
