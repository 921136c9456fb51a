"""`parenchyma serve`, which runs the node, and `parenchyma worker`, which runs a remote worker."""

import gc
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.errors import ConfigError
from node.lifecycle import JobClass
from parenchyma.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    SignalQueue,
    exit_on_error,
    print_what_comes_back,
)

if TYPE_CHECKING:
    from node.service import Node

log = logging.getLogger(__name__)


def serve(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the node: receive studies by C-STORE or DICOMweb, analyse them, and send the results back.

    It logs to standard error. SIGHUP reloads the config file. Ctrl-C or SIGTERM stops it, and the next
    start resumes unfinished work.
    """
    signals = SignalQueue()  # before the slow imports, so that an early signal is not lost
    with exit_on_error():
        from node.config import load_config_to_serve

        settings = load_config_to_serve(config)
        from node.monitoring import log_to_stderr
        from node.service import Node

        log_to_stderr(logging.INFO)
        with Node(settings) as node:
            gc.freeze()  # otherwise each full collection rescans all modules, and stops intake for 0.1 s
            print_what_comes_back(settings)
            _log_addresses(node)
            while signals.next() == signal.SIGHUP:
                _reload(node, config)
    log.info("Stopped.")


def _log_addresses(node: "Node") -> None:
    from node.retention import describe_retention

    config = node.site.config
    log.info("Process %d. Data directory: %s. %s", os.getpid(), config.data_dir, describe_retention(config))
    if web := config.web:
        host = f"[{web.host}]" if ":" in web.host else web.host
        log.info("Web: %s://%s:%d", "https" if web.tls else "http", host, node.web_port)
    tls = " with TLS" if config.dicom.tls else ""
    log.info("Listening as %s%s on %s:%d", config.ae_title, tls, config.dicom.host, node.port)


def _reload(node: "Node", path: Path) -> None:
    from node.config import load_config_to_serve

    try:
        needs_restart = node.reload(load_config_to_serve(path))
    except ConfigError as error:
        for line in str(error).splitlines():
            log.error("%s", line)
        log.error("The config was not reloaded. The node keeps its previous settings.")
    except Exception:  # a bug in reloading must not stop a node that is receiving images
        log.exception("The reload failed.")
    else:
        _record_reload(node, needs_restart)
        with suppress(OSError):  # SIGHUP can also mean that the terminal was closed
            print_what_comes_back(node.site.config)


def _record_reload(node: "Node", needs_restart: list[str]) -> None:
    from sqlalchemy.exc import SQLAlchemyError

    note = f"These keep their values until a restart: {', '.join(needs_restart)}." if needs_restart else ""
    try:
        with node.site.ledger.write() as ledger:
            ledger.audit("SIGHUP", "reloaded", detail=note)
    except SQLAlchemyError:
        log.exception("The reload could not be written to the audit trail.")
    log.log(logging.WARNING if note else logging.INFO, "%s", f"Reloaded the config. {note}".strip())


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
        from node.monitoring import log_to_stderr

        log_to_stderr(logging.INFO)
        with remote_worker(config, takes, processes):
            while signals.next() == signal.SIGHUP:
                log.info("A worker needs no reload. It rereads its config when `serve` has new settings.")
    log.info("Stopped.")
