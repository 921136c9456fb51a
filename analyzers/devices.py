"""The choice between CPU and GPU."""

import logging
from functools import cache

import torch

log = logging.getLogger(__name__)


class NoGpuError(RuntimeError):
    """The device is set to "cuda", but no CUDA GPU works."""


def choose_device(name: str) -> torch.device:
    """Turn "auto", "cpu" or "cuda" into a device. A GPU is chosen only if it runs a small convolution now."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    try:
        # `is_available` is also true of a GPU that this build of torch, or its cuDNN, has no kernels for.
        ones = torch.ones(1, 1, 3, 3, device="cuda")
        torch.conv2d(ones, ones).item()  # kernels run asynchronously, so `item` waits for any error
    except Exception as error:  # torch raises RuntimeError, AssertionError or DeferredCudaCallError
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(
            ". "
        )  # the rest is debugging advice
        if name != "auto":
            message = (
                f"The device is set to {name}, but no CUDA GPU works. {cause}. Fix that, or use auto or cpu."
            )
            raise NoGpuError(message) from error
        _warn_once(cause)
        return torch.device("cpu")
    return torch.device("cuda")


@cache
def _warn_once(cause: str) -> None:
    log.warning("The GPU does not work, so the analysis runs on the CPU. %s.", cause)
