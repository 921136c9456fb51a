"""Where torch does the work."""

import torch


class NoGpuError(Exception):
    """CUDA was asked for by name, and is not there."""


def choose_device(name: str) -> torch.device:
    """Turn "auto", "cpu" or "cuda" into a device."""
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "auto":
        return torch.device("cpu")
    raise NoGpuError(f"The device is set to {name}, but torch finds no CUDA GPU. Use auto or cpu.")
