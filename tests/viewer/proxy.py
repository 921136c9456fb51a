"""OHIF behind Debian's nginx, configured from the code blocks in docs/viewers.md."""

import os
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme

from tests.peers import LOOPBACK, free_port, system_program, wait_for

MANUAL = Path(__file__).parents[2] / "docs" / "viewers.md"
OHIF_VERSION = "3.13.2"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "parenchyma")
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def ohif_tarball():
    tarball = CACHE / f"ohif-app-{OHIF_VERSION}.tgz"
    if not tarball.is_file():
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop(f"OHIF is not installed. In {CACHE}, run: npm pack --ignore-scripts @ohif/app@{OHIF_VERSION}")
    return tarball


@contextmanager
def serve_ohif(node_port, folder):
    """Yield the origin that serves both OHIF and the node's DICOMweb."""
    port = free_port()
    command = [system_program("nginx"), "-e", "stderr", "-c", _write_config(folder, port, node_port)]
    with subprocess.Popen(command) as nginx:
        try:
            wait_for(lambda: nginx.poll() is not None or _is_listening(port))
            assert nginx.poll() is None
            yield f"https://{LOOPBACK}:{port}"
        finally:
            nginx.kill()


def code_block_from_manual(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    return block


def _unpack_ohif(folder):
    subprocess.run(
        ["tar", "-xzf", ohif_tarball(), "-C", folder, "--strip-components=2", "package/dist"], check=True
    )
    (folder / "app-config.js").write_text(code_block_from_manual("js"), encoding="utf-8")


def _write_config(folder, port, node_port):
    """Only ports and paths differ from the manual's. The rest stands in for Debian's nginx.conf."""
    (folder / "ohif").mkdir()
    _unpack_ohif(folder / "ohif")
    trustme.CA().issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(folder / "viewer.pem")
    server = code_block_from_manual("nginx")
    for in_manual, in_test in {
        "listen 8443": f"listen {LOOPBACK}:{port}",
        "127.0.0.1:8080;": f"{LOOPBACK}:{node_port};",
        "/srv/ohif": folder / "ohif",
        "/etc/ssl/viewer.pem": folder / "viewer.pem",
        "/etc/ssl/private/viewer.key": folder / "viewer.pem",
        "/var/log/nginx/error.log": folder / "error.log",
    }.items():
        assert in_manual in server
        server = server.replace(in_manual, str(in_test))
    temporary = "".join(f"{kind}_temp_path {folder / kind};" for kind in TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder / 'nginx.pid'}; events {{}}\n"
        f"http {{ include /etc/nginx/mime.types; {temporary}\n{server}}}\n"
    )
    return folder / "nginx.conf"


def _is_listening(port):
    with socket.socket() as caller:
        return caller.connect_ex((LOOPBACK, port)) == 0
