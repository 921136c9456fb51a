"""Analyses the studies of a cohort in child processes, so that a crash fails only one study."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

from loky import ProcessPoolExecutor  # unlike multiprocessing, it does not run the caller's script again

from analyzers.cores import available_cores, thread_limit
from analyzers.devices import WORKER_NUMBER
from node.tuning import missing_environment, release_memory, tune_process
from node.workers.process import THREAD_SETTINGS, defer_to_parent
from parenchyma.output_folder import StudyFolder, StudyRecord

CRASH_REASON = "The worker process died on this study. It may have run out of memory."


def analyze_in_workers(
    folders: Sequence[StudyFolder], workers: int
) -> Generator[tuple[StudyFolder, StudyRecord]]:
    """Yield each study as it finishes. Each worker has a pool of its own, since a crash breaks a pool."""
    count = min(workers, available_cores(), len(folders))
    threads = str(max(1, thread_limit() // max(1, count)))
    settings = dict.fromkeys((*THREAD_SETTINGS, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    waiting, idle = list(reversed(folders)), list[ProcessPoolExecutor]()
    numbers: dict[ProcessPoolExecutor, int] = {}  # a new worker takes the number and GPU of a dead one
    running: dict[Future[StudyRecord], tuple[StudyFolder, ProcessPoolExecutor]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                if not idle:
                    number = min(set(range(count)) - {numbers[pool] for _, pool in running.values()})
                    idle.append(_new_pool(settings | {WORKER_NUMBER: str(number)}))
                    numbers[idle[0]] = number
                pool = idle.pop()
                with suppress(BrokenProcessPool):  # it died while idle, which is no fault of this study
                    running[pool.submit(_analyze, waiting[-1])] = waiting[-1], pool
                    waiting.pop()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                folder, pool = running.pop(future)
                if isinstance(future.exception(), BrokenProcessPool):
                    yield folder, folder.failed_record(CRASH_REASON)
                else:
                    idle.append(pool)
                    yield folder, future.result()
    finally:
        for _, pool in running.values():
            pool.shutdown(kill_workers=True)
        for pool in idle:
            pool.shutdown()


def _new_pool(environment: dict[str, str]) -> ProcessPoolExecutor:
    environment = missing_environment() | environment
    return ProcessPoolExecutor(1, initializer=_start_worker, initargs=(os.getpid(),), env=environment)


def _analyze(folder: StudyFolder) -> StudyRecord:
    release_memory()
    return folder.analyze()


def _start_worker(parent_pid: int) -> None:
    defer_to_parent()
    tune_process()
    if os.name == "posix" and os.getppid() != parent_pid:  # it was killed while this process started
        os._exit(1)
