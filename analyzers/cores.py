"""How many processor cores this process should use."""

import os
import sys


def available_cores() -> int:
    """Return the cores that it may run on, such as those that Slurm gave it."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def thread_limit() -> int:
    """A worker that shares the machine is given its share as OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(available_cores(), int(limit) if limit.isdecimal() and int(limit) else sys.maxsize)
