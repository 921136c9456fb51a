"""The choice between the CPU and the GPUs. Importing this module does not import torch."""

import logging
import os
import re
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

DEVICE_NAMES = "auto, cpu, cuda, or cuda:N for the GPU with index N"
WORKER_NUMBER = "PARENCHYMA_WORKER_NUMBER"  # in a worker's environment; it decides the worker's GPU


class NoGpuError(RuntimeError):
    """The device's name demands a CUDA GPU, but that GPU does not exist or does not work."""


def check_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise ValueError(f"{name!r} is not one of {DEVICE_NAMES}.")
    return name


def choose_device(name: str) -> "torch.device":
    """Turn a name into a device. A GPU is chosen only if it ran a small convolution when first asked for."""
    return _tested_device(name)


def retest_device(name: str) -> None:
    """Forget earlier tests, as a GPU may break or recover. If `name` demands a GPU, test it now."""
    _tested_device.cache_clear()
    if name.startswith("cuda"):
        choose_device(name)


def mixed_precision(device: "torch.device", *, is_wanted: bool) -> "torch.autocast":
    """Use bfloat16 within the block, except on a CPU that would emulate it, which takes 20 times as long."""
    import torch

    is_fast = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_wanted and is_fast)


@cache
def _tested_device(name: str) -> "torch.device":
    import torch

    if check_device_name(name) == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, worker = name.partition(":")[2], os.environ.get(WORKER_NUMBER)
    count = torch.cuda.device_count()  # of those that CUDA_VISIBLE_DEVICES allows
    if index and int(index) >= count:
        found = ", ".join(f"cuda:{each}" for each in range(count)) or "no CUDA GPU"
        raise NoGpuError(f"The device is set to {name}, which does not exist. This process can see {found}.")
    if worker and count and not index:
        index = str(int(worker) % count)
    device = torch.device("cuda", int(index)) if index else torch.device("cuda")
    try:
        if worker and count:
            torch.cuda.set_device(device)  # otherwise pinned memory would take up room on the first GPU too
        # `is_available` is also true of a GPU that this build of torch, or its cuDNN, has no kernels for.
        ones = torch.ones(1, 1, 3, 3, device=device)
        torch.conv2d(ones, ones).item()  # kernels run asynchronously, so `item` waits for any error
    except Exception as error:  # torch raises RuntimeError, AssertionError or DeferredCudaCallError
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(". ")  # without debugging advice
        if name != "auto":
            fault = f"{device} does not work" if count > 1 else "no CUDA GPU works"
            message = f"The device is set to {name}, but {fault}. {cause}. Fix that, or use auto or cpu."
            raise NoGpuError(message) from error
        _warn_once(cause)
        return torch.device("cpu")
    return device


@cache
def _warn_once(cause: str) -> None:
    log.warning("The GPU does not work, so the analysis runs on the CPU. %s.", cause)
