"""`parenchyma worker`."""

import logging
import signal
from typing import Annotated

import typer

from node.lifecycle import JobClass
from node.monitoring import log_to_stderr
from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, SignalQueue, exit_on_error

log = logging.getLogger(__name__)


def worker(
    config: ConfigFile = DEFAULT_CONFIG,
    takes: Annotated[JobClass, typer.Option(help="Which studies this machine analyses.")] = JobClass.ALL,
    processes: Annotated[int, typer.Option(min=1, help="How many studies to analyse at once.")] = 1,
) -> None:
    """Analyse studies for a node on another machine. The config must set `ledger` and `broker`.

    Logs to standard error. Ctrl-C or SIGTERM stops it, and returns its unfinished studies to the queue.
    """
    signals = SignalQueue()
    with exit_on_error():
        from node.cluster import remote_worker

        log_to_stderr(logging.INFO)
        with remote_worker(config, takes, processes):
            while signals.next() == signal.SIGHUP:
                log.info("A worker needs no reload. It rereads its config when `serve` has new settings.")
    log.info("Stopped.")
