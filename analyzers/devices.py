"""The choice between CPU and GPU."""

import torch


class NoGpuError(Exception):
    """The device is set to "cuda", but no CUDA GPU is available."""


def choose_device(name: str) -> torch.device:
    """Turn "auto", "cpu" or "cuda" into a device."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name in ("cpu", "auto"):
        return torch.device("cpu")
    raise NoGpuError(f"The device is set to {name}, but torch finds no CUDA GPU. Use auto or cpu.")
