"""Settings for a process of our own that analyses studies. The Python API leaves its caller's as they are."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import threading
from contextlib import suppress

from analyzers.cores import thread_limit

_ENVIRONMENT = {
    # Otherwise idle threads busy-wait, which is ten times slower if another program is using a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # Aligning a tensor leaves small chunks. In these caches, they would keep freed tensors from merging.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
_RESTARTED = "PARENCHYMA_RESTARTED"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_MAX_PREPARED_BYTES = 400 * 2**20  # more could outlast the import, and add to the peak

_glibc: ctypes.CDLL | None = None
_module_count = 0  # at the last collection that was skipped
_has_skipped = False


def missing_environment() -> dict[str, str]:
    """Return the variables that an analysing process should start with, except those that the user set."""
    return {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}


def set_environment(*, may_restart: bool) -> None:
    """Child processes inherit it. For this one, glibc reads its variable only as a program starts."""
    missing = missing_environment()
    os.environ.update(missing)
    if may_restart and "GLIBC_TUNABLES" in missing and _has_glibc() and _RESTARTED not in os.environ:
        os.environ[_RESTARTED] = "1"  # glibc removes its variable from a privileged program
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def tune_process() -> None:
    """Call this before torch is imported, and then `release_memory` between studies."""
    if _skip_collection_while_importing in gc.callbacks:
        return
    gc.callbacks.append(_skip_collection_while_importing)
    atexit.register(gc.freeze)  # saves the final collections, which take half a second with torch loaded
    _reuse_freed_memory()


def prepare_memory(size_bytes: int) -> None:
    """Fault in pages for the first study, on the core that is idle while torch is imported."""
    import numpy as np  # it asks for huge pages, and fills them without the GIL

    def touch() -> None:
        with suppress(MemoryError):
            np.ones(min(size_bytes, _MAX_PREPARED_BYTES), np.uint8)

    if _glibc and thread_limit() > 1 and "torch" not in sys.modules:
        threading.Thread(target=touch, daemon=True).start()


def release_memory() -> None:
    """Free what the last study left. This does nothing in a process that was not tuned."""
    global _has_skipped
    if _has_skipped:  # an import's garbage can refer to its callers' frames, and so to a study's volumes
        _has_skipped = False
        gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)


def _skip_collection_while_importing(phase: str, info: object) -> None:
    """Importing torch makes many lasting objects, which the collector would scan several times."""
    global _module_count, _has_skipped
    if phase == "start" and _module_count != len(sys.modules):
        _module_count, _has_skipped = len(sys.modules), True
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, where only a full collection scans them


def _reuse_freed_memory() -> None:
    """By default glibc maps new pages for each large array, and the kernel must fault in and clear each."""
    global _glibc
    if _has_glibc():
        _glibc = ctypes.CDLL(None)
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            _glibc.mallopt(parameter, value)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
