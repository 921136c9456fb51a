"""Runs codecs in a child process, so that one that crashes or hangs cannot stop the node."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from node.monitoring import log_to_stderr

TIMEOUT_SECONDS = 120.0
TRIES = 2  # the process may have died for another reason

Answer = TypeVar("Answer")


class CodecProcess:
    """The process starts when it is first needed, runs one call at a time, and ends with this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., Answer], *arguments: object) -> Answer | None:
        """Return what a module-level function returns, or None if it crashes or hangs."""
        with self._lock:
            for _ in range(TRIES):
                process, pipe = self._running = self._running or _start()
                with suppress(EOFError, OSError):
                    pipe.send((function, arguments))
                    if pipe.poll(TIMEOUT_SECONDS):
                        return cast(Answer, pipe.recv())
                process.kill()
                process.join()
                pipe.close()
                self._running = None
        return None


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    pipe, child_end = context.Pipe()
    process = context.Process(target=_serve, args=(child_end,), name="decoder", daemon=True)
    with child_end:
        process.start()
    return process, pipe


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal signals the whole group
    if sys.platform == "linux":  # the thread that started this process may be limited to one core
        with suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    log_to_stderr(logging.WARNING)
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(*arguments))
