"""Python 3.13 sets VERIFY_X509_STRICT, which refuses an authority that has no keyUsage."""

import socket
import ssl
import subprocess
from contextlib import suppress

import pytest

from node.config.tls import Tls
from tests.delivery.test_peer_rejections import answering, dimse_sender, error_of, web_sender
from tests.intake.callers import listening
from tests.peers import LOOPBACK, system_program, wait_for
from tests.web.harness import WebHarness

ADVICE = "Python 3.13 and later"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """An authority as `openssl req` makes it by default, and a certificate that it signed."""
    folder = tmp_path_factory.mktemp("authority")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        "-subj /CN=CA -keyout ca.key -out ca.pem",
        "-subj /CN=node -keyout node.key -out node.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{LOOPBACK}",
    ):
        command = [system_program("openssl"), *request.split(), *arguments.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    names = {"certificate": "node.pem", "key": "node.key", "trusted": "ca.pem"}
    return {key: str(folder / name) for key, name in names.items()}


def make_strict(monkeypatch, method):
    make = getattr(Tls, method)

    def strict(self):
        context = make(self)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(Tls, method, strict)


@pytest.mark.parametrize("sender", [dimse_sender, web_sender])
def test_calling_a_peer_names_the_missing_key_usage(tls, sender, monkeypatch):
    make_strict(monkeypatch, "client_context")
    with answering(tls=Tls(**tls).server_context()) as port:
        message = str(error_of(sender(port, tls=tls)))
    assert ("keyUsage" in message, ADVICE in message, "Check tls.trusted" in message) == (True, True, False)


@pytest.mark.parametrize("strict_side", ["server_context", "client_context"])
@pytest.mark.parametrize("service", ["dicom", "web"])
def test_the_log_names_the_missing_key_usage_whichever_side_refuses(
    tls, service, strict_side, tmp_path, monkeypatch, caplog
):
    make_strict(monkeypatch, strict_side)
    caller = Tls(**tls).client_context()
    if strict_side == "server_context":
        caller.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with WebHarness(tmp_path, web={"tls": tls}, dicom={"port": 0, "tls": tls}) as web, listening(web) as port:
        address = LOOPBACK, web.port if service == "web" else port
        with socket.create_connection(address) as connection:  # stays open, so that no reset hides an alert
            with suppress(OSError), caller.wrap_socket(connection.dup(), server_hostname=LOOPBACK) as secured:
                secured.recv(1)
            assert wait_for(lambda: "keyUsage" in caplog.text and ADVICE in caplog.text, 3)
