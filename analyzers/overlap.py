"""Runs independent steps of an analysis at the same time.

Most of their operations are too small to keep two cores busy, so two steps with half of the threads each
finish sooner than the same steps in turn.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")


def overlapped_map(device: torch.device, function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Apply a function to two items at a time. A GPU, or a single thread, takes them in turn."""
    threads, items = torch.get_num_threads(), list(items)
    if device != torch.device("cpu") or threads < 2 or len(items) < 2:
        return list(map(function, items))
    # The mode is set for each thread, and a tensor that was made in it cannot be changed outside it.
    function = torch.inference_mode()(function) if torch.is_inference_mode_enabled() else function
    try:
        with ThreadPoolExecutor(2, initializer=_use_threads, initargs=(threads // 2,)) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(threads)  # the last setting is the default of any later thread


def _use_threads(threads: int) -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(threads)
