"""A test node with its web server running, and helpers for requests to it."""

import socket
from base64 import b64encode
from contextlib import ExitStack, suppress

import httpx
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from requests import Session
from sqlalchemy import select

from node.config import load_config
from node.dicomweb.multipart import read_parts, write_parts
from node.ledger.tables import AuditRow
from node.web.server import serving
from tests.node import tiny
from tests.node.bench import Bench
from tests.peers import LOOPBACK, write_config

TOKEN = "open:sésame"
PLAIN_TOKEN = "a-viewer's-token"
WEB = {"port": 0, "tokens": {"admin": TOKEN, "viewer": PLAIN_TOKEN}}
STOW = 'multipart/related; type="application/dicom"; boundary=cut'
AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
ANY_FRAME = "multipart/related; type=application/octet-stream; transfer-syntax=*"  # as OHIF asks


class WebHarness(Bench):
    def __init__(self, folder, web=None, **settings):
        super().__init__(folder, web=WEB | (web or {}), **settings)
        self._running = ExitStack()

    def __enter__(self):
        self._running.callback(self.ledger.close)
        self.port = self._running.enter_context(serving(self.site, self.intake))
        self.origin = f"http://{LOOPBACK}:{self.port}"
        self.url = f"{self.origin}/dicom-web"
        options = {"auth": ("admin", TOKEN), "verify": False, "trust_env": False, "timeout": 60}
        self.http = self._running.enter_context(httpx.Client(base_url=self.url, **options))
        session = self._running.enter_context(Session())
        session.trust_env = False
        self.client = DICOMwebClient(self.url, session, headers={"Authorization": f"Bearer {PLAIN_TOKEN}"})
        self.client.set_http_retry_params(retry=False)
        return self

    def __exit__(self, *error):
        self._running.close()

    def reload(self, web=None, **settings):
        self.site.config = load_config(
            write_config(self.config_file.parent, 1, web=WEB | (web or {}), **settings)
        )

    def store(self, objects, path="/studies", **headers):
        return self.http.post(path, content=body_of(objects), headers={"Content-Type": STOW} | headers)

    def search(self, path, **parameters):
        response = self.http.get(path, params=parameters or None)
        assert response.status_code == 200, response.text
        return [Dataset.from_json(found, lambda uri: None) for found in response.json()]

    def parts(self, path, accept):
        response = self.http.get(path, headers={"Accept": accept})
        assert response.status_code == 200, response.text
        return [b"".join(part) for part in read_parts(response.headers["Content-Type"], [response.content])]

    def audit(self, action):
        with self.ledger.read() as ledger:
            rows = ledger.scalars(select(AuditRow).filter_by(action=action).order_by(AuditRow.id))
            return [(row.actor, row.study_uid, row.detail) for row in rows]

    def connect(self):
        return socket.create_connection((LOOPBACK, self.port), timeout=60)

    def begin(self, request_line, **headers):
        """Return a socket that has sent a request's headers and no more."""
        caller, basic = self.connect(), b64encode(f"admin:{TOKEN}".encode()).decode()
        lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
        head = (
            f"{request_line} HTTP/1.1\r\nHost: node\r\nAuthorization: Basic {basic}\r\n{''.join(lines)}\r\n"
        )
        caller.sendall(head.encode())
        return caller


def body_of(objects):
    files = [each if isinstance(each, bytes) else tiny.as_bytes(each) for each in objects]
    return b"".join(write_parts("cut", [("application/dicom", [file]) for file in files]))


def path_of(image):
    return (
        f"/studies/{image.StudyInstanceUID}/series/{image.SeriesInstanceUID}/instances/{image.SOPInstanceUID}"
    )


def uids_of(image):
    return image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID


def is_serving(web):
    """Return whether a new connection is served."""
    with suppress(ConnectionError), web.begin("GET /healthz") as caller:
        return caller.recv(12) == b"HTTP/1.1 200"
    return False
