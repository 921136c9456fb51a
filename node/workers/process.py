"""The worker: a child process that keeps the analyzers loaded and runs one job at a time."""

import ctypes
import errno
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from analyzers.devices import WORKER_NUMBER, NoGpuError, retest_device
from analyzers.protocol import Analyzer
from node.assignments import Assignment, JobOutcome
from node.config import Config
from node.monitoring import log_to_stderr
from node.tuning import release_memory, tune_process

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
OOM_SCORE = Path("/proc/self/oom_score_adj")
OOM_SCORE_ADJUSTMENT = 500  # as if it used another half of the machine's memory
THREAD_SETTINGS = ("OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class WorkerFailure:
    reason: str
    disk_full: bool = False
    no_gpu: bool = False  # found before the analysis began


class WorkerProcess:
    """The worker is killed when the thread that started it ends. If `threads` is None, it uses every core."""

    def __init__(
        self, config: Config, analyzers: Sequence[Analyzer], warm_up: bool, threads: int | None, number: int
    ) -> None:
        self.device = config.device
        context = multiprocessing.get_context("spawn")  # a fork would copy the listener's threads and sockets
        self._pipe, child_end = context.Pipe()
        arguments = (child_end, config, analyzers, warm_up, threads, number, log.getEffectiveLevel())
        self._process = context.Process(target=_work, args=arguments, name="worker")
        # The child inherits this signal mask, so a SIGHUP to the process group cannot kill it as it starts.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        self._process.start()
        child_end.close()

    def assign(self, assignment: Assignment, config: Config) -> None:
        with suppress(BrokenPipeError):  # `answer` then reports that it died
            self._pipe.send((assignment, config))

    def answer(self, timeout_seconds: float) -> Ready | JobOutcome | WorkerFailure | None:
        try:
            return self._pipe.recv() if self._pipe.poll(timeout_seconds) else None
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode
            hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
            return WorkerFailure(f"The worker died with exit code {code}.{hint}")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(
    pipe: Connection,
    config: Config,
    analyzers: Sequence[Analyzer],
    warm_up: bool,
    threads: int | None,
    number: int,
    log_level: int,
) -> None:
    defer_to_parent()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    log_to_stderr(log_level)
    tune_process()
    os.environ[WORKER_NUMBER] = str(number)
    for name in THREAD_SETTINGS if threads else ():
        os.environ.setdefault(name, str(threads))  # before torch is imported
    from node.workers.analysis import (
        load_models,
        run_job,  # the listener imports this module too
    )

    if failure := _gpu_failure(config):
        pipe.send(failure)
        return
    if warm_up:
        load_models(config)
    pipe.send(Ready())
    while True:
        release_memory()
        try:
            assignment, config = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(_gpu_failure(config) or run_job(assignment, config, analyzers))
        except Exception as error:
            log.exception("Study %s: the job failed", assignment.study_uid)
            pipe.send(
                WorkerFailure(
                    f"The worker raised {type(error).__name__}; the log has more.", _is_disk_full(error)
                )
            )


def _gpu_failure(config: Config) -> WorkerFailure | None:
    try:
        retest_device(config.device)
    except NoGpuError as error:
        return WorkerFailure(str(error), no_gpu=True)
    return None


def _is_disk_full(error: BaseException | None) -> bool:
    """pydicom raises a new OSError to name the tag that it was writing, and only its cause has an errno."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_full or (error is not None and _is_disk_full(error.__cause__ or error.__context__))


def defer_to_parent() -> None:
    """Ignore signals, die when the parent does, and be killed before it when memory runs out."""
    # A terminal and systemd signal the whole group. The node must requeue the job before this process ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # works even if native code hangs
        with suppress(OSError):
            OOM_SCORE.write_text(str(min(1000, int(OOM_SCORE.read_text()) + OOM_SCORE_ADJUSTMENT)))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
