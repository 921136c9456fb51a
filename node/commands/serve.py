"""`parenchyma serve`."""

import logging
import signal
import time

from node.commands.terminal import DEFAULT_CONFIG, ConfigFile, plain_errors, print_what_comes_back
from node.errors import ConfigError
from node.logs import log_to_stderr

log = logging.getLogger(__name__)


def serve(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the node: receive studies by C-STORE, analyse them, and send the results back.

    It logs to standard error. Ctrl-C or SIGTERM stops it, and the next start resumes unfinished work.
    """
    signals: list[int] = []  # a handler that set an Event could deadlock on its lock
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    with plain_errors():
        from node.config import load_config

        settings = load_config(config)
        if not settings.peers:
            raise ConfigError(f"{config} lists no peers, so nothing could call. Add the PACS under peers.")
        from node.service import Node

        log_to_stderr(logging.INFO)
        with Node(settings) as node:
            print_what_comes_back(settings)
            if settings.web:
                log.warning("This version serves no web port, so the web settings have no effect.")
            log.info("Data directory: %s", settings.data_dir)
            log.info("Listening as %s on %s:%d", settings.ae_title, settings.dicom.host, node.port)
            while not signals:
                time.sleep(0.1)
    log.info("Stopped.")
