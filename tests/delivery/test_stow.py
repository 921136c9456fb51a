import json
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread

from node.config.tls import Tls
from node.delivery.probe import probe
from node.dicom_status import SendStatus
from node.dicomweb.client import MAX_RESPONSE_BYTES, outcome_of_response
from tests.delivery.outboxes import STUDY, uids
from tests.peers import LOOPBACK, Orthanc, wait_for

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
STORED, FAILED, WARNING, FAILURE = "00081199", "00081198", "00081196", "00081197"


def listing(sequence, uid, **reasons):
    item = {"00081155": {"vr": "UI", "Value": [uid]}}
    item |= {tag: {"vr": "US", "Value": [reason]} for tag, reason in reasons.items()}
    return json.dumps({STORED: {"vr": "SQ"}} | {sequence: {"vr": "SQ", "Value": [item]}}).encode()


def stored(dataset):
    return 200, {"Content-Type": "application/dicom+json"}, listing(STORED, dataset.SOPInstanceUID)


class Handler(BaseHTTPRequestHandler):
    """Answers each STOW-RS with `server.answer(dataset)`, and anything else with 501."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        _, part, end = (b"\r\n" + body).split(f"\r\n--{self.headers.get_boundary()}".encode())
        head, content = part.split(b"\r\n\r\n", 1)
        assert (head, end) == (b"\r\nContent-Type: application/dicom", b"--\r\n")
        self.server.received.append(dcmread(BytesIO(content)))
        self.server.requests.append((self.path, self.headers["Authorization"]))
        status, headers, body = self.server.answer(self.server.received[-1])
        with suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(answer=stored, tls=None):
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answer, server.received, server.requests = answer, [], []
        server.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{server.server_port}/dicom-web"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_orthanc_stores_a_result_exactly_as_it_was_written(owing, tmp_path):
    with Orthanc(tmp_path / "orthanc", {"Plugins": [str(PLUGIN)]}) as orthanc:
        bench = owing(pacs={"url": f"http://{LOOPBACK}:{orthanc.http_port}/dicom-web/"})
        assert probe(bench.config, bench.config.peers["pacs"]).note.endswith("answers a search.")
        assert bench.delivery_worker.deliver_next()
        files = [orthanc.call("GET", f"/instances/{one}/file") for one in orthanc.call("GET", "/instances")]
    assert sorted(files) == sorted(
        path.read_bytes() for path in bench.config.data_dir.glob("results/**/*.dcm")
    )
    assert bench.report(STUDY).state == "done"


@pytest.mark.slow
def test_orthanc_accepts_only_the_right_password(owing, tmp_path):
    settings = {
        "Plugins": [str(PLUGIN)],
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"node": "hunter2"},
    }
    orthanc = Orthanc(tmp_path / "orthanc", settings)
    peer = {"url": f"http://{LOOPBACK}:{orthanc.http_port}/dicom-web", "username": "node"}
    bench = owing(pacs=peer | {"password": "wrong"})
    orthanc._is_up = lambda: "401" in probe(bench.config, bench.config.peers["pacs"]).note
    with orthanc:
        assert not bench.delivery_worker.deliver_next()
        assert "refused this node's credentials (HTTP 401)" in bench.report(STUDY).reason
        bench.reload(peers={"pacs": peer | {"password": "hunter2"}})
        assert bench.delivery_worker.deliver_next()
    assert bench.report(STUDY).state == "done"


@pytest.mark.parametrize(
    ("credentials", "header"),
    [
        ({"token": "hunter2"}, "Bearer hunter2"),
        ({"username": "node", "password": "hünter2"}, f"Basic {b64encode('node:hünter2'.encode()).decode()}"),
        ({}, None),
    ],
)
def test_credentials_come_from_the_config_and_go_through_no_proxy(owing, monkeypatch, credentials, header):
    with serving() as server, serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        bench = owing(pacs={"url": server.url} | credentials)
        assert bench.delivery_worker.deliver_next()
    assert set(server.requests) == {("/dicom-web/studies", header)}
    assert (uids(server.received), proxy.received) == (bench.objects(), [])


def test_an_untrusted_https_server_is_sent_nothing(owing, certificates):
    listening = Tls(certificate=certificates.server, trusted=certificates.authority).server_context()
    with serving(tls=listening) as server:
        bench = owing(pacs={"url": server.url, "token": "hunter2"})
        assert not bench.delivery_worker.deliver_next()
        assert "has a certificate that this node does not trust" in bench.report(STUDY).reason
        assert (server.requests, bench.deliveries("offered_at")) == ([], {None})

        bench.reload(peers={"pacs": {"url": server.url, "tls": certificates.tls()}})
        assert bench.delivery_worker.deliver_next()
    assert uids(server.received) == bench.objects()


def test_a_server_that_is_down_is_offered_nothing(owing, port):
    bench = owing(pacs={"url": f"http://{LOOPBACK}:{port}"})
    assert not bench.delivery_worker.deliver_next()
    assert bench.report(STUDY).reason == f"http://{LOOPBACK}:{port} does not answer."
    assert bench.deliveries("offered_at") == {None}
    assert not probe(bench.config, bench.config.peers["pacs"]).reachable


def test_a_failure_of_the_whole_service_costs_one_request_and_no_attempt(owing):
    with serving() as server, serving() as elsewhere:
        bench = owing(pacs={"url": server.url, "token": "hunter2"})
        failures = [
            (401, {}, "credentials"),
            (403, {}, "credentials"),
            (404, {}, "no such DICOMweb service"),
            (429, {}, "busy or down"),
            (503, {}, "busy or down"),
            (307, {"Location": f"{elsewhere.url}/studies"}, "another address"),
            (200, {"Content-Type": "text/html; charset=utf-8"}, "a web page"),
        ]
        for status, headers, note in failures:
            server.answer = lambda dataset, status=status, headers=headers: (status, headers, b"Zoe")
            assert not bench.delivery_worker.deliver_next()
            assert note in bench.report(STUDY).reason
        assert (len(server.requests), elsewhere.requests) == (len(failures), [])
        assert (bench.deliveries("state"), bench.deliveries("attempts")) == ({"pending"}, {0})

        server.answer = stored
        assert bench.delivery_worker.deliver_next()
    assert bench.report(STUDY).state == "done"


def test_an_object_that_is_too_large_is_parked_while_the_rest_is_sent(owing):
    with serving(lambda dataset: (413, {}, b"") if dataset.Modality == "SEG" else stored(dataset)) as server:
        bench = owing(pacs={"url": server.url})
        bench.delivery_worker.deliver_next()
    assert bench.deliveries("state") == {"sent", "parked"}
    assert (
        bench.report(STUDY).reason == "pacs: The peer refused Segmentation Storage as too large (HTTP 413)."
    )


def test_a_response_over_the_size_limit_is_not_read(owing):
    def padded(dataset):
        return 200, {}, listing(STORED, dataset.SOPInstanceUID) + b" " * MAX_RESPONSE_BYTES

    with serving(padded) as server:
        bench = owing(pacs={"url": server.url})
        bench.delivery_worker.deliver_next()
    assert (bench.deliveries("state"), bench.deliveries("attempts")) == ({"pending"}, {1})


@pytest.mark.parametrize("send_seconds", [0.5, 600], ids=["timed out", "interrupted"])
def test_a_silent_server_is_disconnected_and_the_object_stays_pending(owing, send_seconds):
    finished = threading.Event()
    with serving(lambda dataset: finished.wait(100) and stored(dataset)) as server:
        bench = owing(pacs={"url": server.url}, limits={"send_seconds": send_seconds})
        delivery_worker = threading.Thread(target=wait_for, args=(bench.delivery_worker.deliver_next,))
        delivery_worker.start()
        wait_for(lambda: server.received)
        if send_seconds > 1:
            bench.delivery_worker.interrupt()
        delivery_worker.join(30)
        finished.set()
        assert not delivery_worker.is_alive()
    assert (len(server.received), bench.deliveries("state")) == (1, {"pending"})


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, listing(STORED, "1.2"), SendStatus.STORED),
        (202, listing(STORED, "1.2", **{WARNING: 0xB000}), SendStatus.STORED),
        (409, listing(FAILED, "1.2", **{FAILURE: 0x0111}), SendStatus.STORED),
        (200, listing(STORED, "1.3"), SendStatus.ERROR),
        (200, listing(FAILED, "1.2", **{FAILURE: 0x0110}), SendStatus.ERROR),
        (202, listing(FAILED, "1.2", **{FAILURE: 0xB00E}), SendStatus.ERROR),
        (202, listing(FAILED, "1.2", **{FAILURE: 0}), SendStatus.ERROR),
        (202, listing(FAILED, "1.2"), SendStatus.ERROR),
        (409, listing(FAILED, "1.2", **{FAILURE: 0xA700}), SendStatus.LATER),
        (409, listing(FAILED, "1.2", **{FAILURE: 0x0122}), SendStatus.REFUSED),
        (409, listing(FAILED, "1.2", **{FAILURE: 0xC122}), SendStatus.REFUSED),
        (500, listing(STORED, "1.2"), SendStatus.ERROR),
        (200, b"", SendStatus.ERROR),
        (200, b"{}", SendStatus.ERROR),
        (200, b"<html>1.2</html>", SendStatus.ERROR),
        (200, b"[" * 100_000, SendStatus.ERROR),
        (200, b'{"00081199": {"Value": [7]}}', SendStatus.ERROR),
        (400, b"", SendStatus.ERROR),
        (415, b"", SendStatus.REFUSED),
        (507, b"", SendStatus.LATER),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_an_object_counts_as_stored_only_if_the_response_lists_it(status, body, expected):
    assert outcome_of_response(status, body, "1.2", "an object").status is expected
