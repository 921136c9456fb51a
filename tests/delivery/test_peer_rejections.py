"""The clients tell the failures that waiting may mend from those that need a person."""

import socket
import ssl
import threading
from contextlib import contextmanager

import httpx
import pytest
from pydicom.uid import CTImageStorage

from node.config.peers import DimsePeer, WebPeer
from node.config.tls import Tls
from node.dicom_status import SendStatus, no_response
from node.dicomweb.client import WebSender, raise_if_unavailable
from node.dimse.client import DimseSender
from node.errors import PeerRejectionError, UnreachableError
from tests.delivery.outboxes import dimse
from tests.peers import LOOPBACK


@contextmanager
def answering(reply=b"", tls=None):
    """Yield the port of a server that answers the first bytes of one caller, and closes."""

    def serve():
        with server.accept()[0] as connection:
            try:
                with tls.wrap_socket(connection, server_side=True) if tls else connection as secured:
                    secured.recv(2**16)
                    secured.sendall(reply)
            except ssl.SSLError:
                pass

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]


def dimse_sender(port, **settings):
    return DimseSender("NODE", DimsePeer(**dimse(port, **settings)), 10)


def web_sender(port, **settings):
    return WebSender(WebPeer(url=f"https://{LOOPBACK}:{port}", **settings), 10)


def error_of(sender):
    with pytest.raises(UnreachableError) as caught, sender.connected([CTImageStorage]):
        pass
    return caught.value


@pytest.mark.parametrize(
    ("codes", "expected"), [((1, 1, 3), PeerRejectionError), ((2, 3, 2), UnreachableError)]
)
def test_only_a_permanent_association_rejection_needs_a_person(codes, expected):
    with answering(bytes((3, 0, 0, 0, 0, 4, 0, *codes))) as port:
        assert type(error_of(dimse_sender(port))) is expected


@pytest.mark.parametrize("sender", [dimse_sender, web_sender])
def test_an_untrusted_certificate_needs_a_person(sender, certificates):
    with answering(tls=Tls(certificate=certificates.server).server_context()) as port:
        error = error_of(sender(port, tls={"trusted": certificates.other_authority}))
    assert type(error) is PeerRejectionError


@pytest.mark.parametrize("sender", [dimse_sender, web_sender])
def test_a_peer_that_closes_during_the_tls_handshake_may_be_restarting(sender, certificates):
    with answering() as port:
        assert type(error_of(sender(port, tls=certificates.tls()))) is UnreachableError


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ((200, 302, 401, 403, 404, 405, 407), PeerRejectionError),
        ((408, 429, 502, 503, 504), UnreachableError),
    ],
)
def test_a_busy_web_server_needs_no_person(statuses, expected):
    for status in statuses:
        response = httpx.Response(status, headers={"Content-Type": "text/html"})
        with pytest.raises(UnreachableError) as caught:
            raise_if_unavailable(WebPeer(url=f"http://{LOOPBACK}"), response)
        assert caught.type is expected


def test_silence_has_a_status_of_its_own():
    assert no_response("an object").status is SendStatus.NO_RESPONSE
