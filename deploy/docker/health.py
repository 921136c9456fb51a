"""The image's health check: /healthz where it is served in plain HTTP, and otherwise an open port."""

import socket
import sys
from http import HTTPStatus
from http.client import HTTPConnection

from node.config import Config, load_config

TIMEOUT_SECONDS = 20
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def find_problem(config: Config) -> str | None:
    listener = config.web or config.dicom
    address = LOOPBACK_OF.get(listener.host, listener.host), listener.port
    if config.web is None or config.web.tls:  # TLS may require a client certificate
        socket.create_connection(address, TIMEOUT_SECONDS).close()
        return None
    connection = HTTPConnection(*address, TIMEOUT_SECONDS)
    connection.request("GET", "/healthz")
    answer = connection.getresponse()
    return None if answer.status == HTTPStatus.OK else answer.read().decode()


if __name__ == "__main__":
    try:
        sys.exit(find_problem(load_config("parenchyma.yaml")))
    except OSError as error:
        sys.exit(f"The node does not answer: {error}.")
