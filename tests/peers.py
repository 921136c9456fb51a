"""Real DICOM peers on loopback: a storage receiver, a sender, `parenchyma serve`, and Debian's Orthanc."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
import urllib.request
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt

from tests import postgresql

LOOPBACK = "127.0.0.1"
PARENCHYMA = Path(sysconfig.get_path("scripts"), "parenchyma")


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def wait_for(condition, timeout_seconds=60, pause_seconds=0.03):
    """Return the first true value of `condition()`, for events in another process."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {timeout_seconds} s for {condition}."
        time.sleep(pause_seconds)
    return value


def system_program(name):
    """Find a program outside the virtual environment, where pynetdicom's scripts shadow DCMTK's."""
    if found := shutil.which(name, path="/usr/bin:/usr/sbin:/usr/local/bin:/opt/homebrew/bin"):
        return found
    stop = pytest.fail if "CI" in os.environ else pytest.skip
    return stop(f"{name} is not installed. Debian has it in the orthanc or dcmtk package.")


def send(port, images, calling="PACS", called="PARENCHYMA"):
    """C-STORE data sets or files over one association, each in its own syntax. Return the statuses."""
    images = [image if isinstance(image, Dataset) else dcmread(image) for image in images]
    kinds = {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}
    association = AE(calling).associate(LOOPBACK, port, [build_context(*kind) for kind in kinds], called)
    assert association.is_established
    association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        return [association.send_c_store(image).get("Status") for image in images]
    finally:
        association.release()


class Receiver:
    """A storage SCP. `answer(dataset)` gives each status, and `received` lists every attempt."""

    def __init__(self, port=0, *, answer=lambda dataset: 0, refuse=(), syntaxes=None):
        self.port, self.answer, self.received, self.stored, self.proposed = port, answer, [], [], []
        self._ae = AE("PACS")
        self._ae.maximum_pdu_size = 2**20
        for context in AllStoragePresentationContexts:
            if context.abstract_syntax not in refuse:
                self._ae.add_supported_context(context.abstract_syntax, syntaxes)

    def __enter__(self):
        handlers = [(evt.EVT_C_STORE, self._store), (evt.EVT_ACCEPTED, self._note_proposal)]
        server = self._ae.start_server((LOOPBACK, self.port), block=False, evt_handlers=handlers)
        self.port = server.server_address[1]
        return self

    def __exit__(self, *error):
        self._ae.shutdown()

    def _note_proposal(self, event):
        self.proposed.append(event.assoc.requestor.requested_contexts)

    def _store(self, event):
        dataset = dcmread(BytesIO(event.encoded_dataset()))
        self.received.append(dataset)
        status = self.answer(dataset)
        if status == 0 or status >> 12 == 0xB:
            self.stored.append(dataset)
        return status


class Serve:
    """`parenchyma serve` in a process group of its own. It is listening on `.port` once entered."""

    def __init__(self, config_file, environment=None, *, fork_server=None):
        self._start = fork_server.start_node if fork_server else self._start_command
        self.config_file, self._environment = Path(config_file), os.environ | (environment or {})
        self._log_file = self.config_file.with_name(f"serve-{time.time_ns()}.log")

    def __enter__(self):
        self._log_file.touch()
        self.process = self._start(self._log_file)
        try:
            self.port = int(self.wait_for_log(r"Listening as .*:(\d+)\n")[1])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        try:
            self.stop()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _start_command(self, log_file):
        with log_file.open("wb") as log:
            command = [PARENCHYMA, "serve", "--config", self.config_file]
            return subprocess.Popen(
                command, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )

    @property
    def log(self):
        return self._log_file.read_text(encoding="utf-8")

    def wait_for_log(self, pattern, timeout_seconds=60):
        wait_for(lambda: self.process.poll() is not None or re.search(pattern, self.log), timeout_seconds)
        match = re.search(pattern, self.log)
        assert match, f"The node ended:\n{self.log}"
        return match

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the node but not its workers, and return its exit code."""
        self.process.send_signal(signal_number)
        return self.process.wait(30)

    def studies(self, *arguments):
        """Run a `parenchyma studies` command with the same config, and return what that prints."""
        command = [PARENCHYMA, "studies", *arguments, "--config", self.config_file]
        return subprocess.run(
            command, env=self._environment, capture_output=True, text=True, check=True
        ).stdout


class Orthanc:
    """Debian's Orthanc, on free ports that are chosen before it starts. It accepts only listed callers."""

    ae_title = "ORTHANC"

    def __init__(self, folder, settings=None):
        self._program, self._folder = system_program("Orthanc"), Path(folder)
        self.settings = settings or {}  # further Orthanc settings, read at each start
        self.dicom_port, self.http_port = free_port(), free_port()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "StorageDirectory": str(self._folder / "storage"),
            "IndexDirectory": str(self._folder / "storage"),
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": False,
            "HttpPort": self.http_port,
            "DicomPort": self.dicom_port,
            "DicomAet": self.ae_title,
            # Orthanc cannot bind to loopback only, so it is told to accept only the node.
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomCheckModalityHost": True,
            "SyncStorageArea": False,
        }
        (self._folder / "orthanc.json").write_text(json.dumps(settings | self.settings))
        with (self._folder / "orthanc.log").open("ab") as log:
            command, environment = [self._program, self._folder / "orthanc.json"], {"TCP_NODELAY": "1"}
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        try:
            wait_for(self._is_up)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()

    def add_node(self, port, ae_title="PARENCHYMA"):
        """List the node as a peer. Orthanc neither forwards to it nor takes its results before this."""
        self.call("PUT", "/modalities/node", {"AET": ae_title, "Host": LOOPBACK, "Port": port})

    def upload(self, paths):
        for path in paths:
            self.call("POST", "/instances", Path(path).read_bytes())

    def forward(self, study_uid):
        """Send a whole study to the node, and return once each instance is acknowledged."""
        self.call("POST", "/modalities/node/store", {"Resources": [self._study_id(study_uid)]})

    def study_uids(self):
        return [study["MainDicomTags"]["StudyInstanceUID"] for study in self.call("GET", "/studies?expand")]

    def series(self, study_uid):
        """Return each series' main tags, with Orthanc's IDs of its instances under "Instances"."""
        found = self.call("GET", f"/studies/{self._study_id(study_uid)}/series")
        return [series["MainDicomTags"] | {"Instances": series["Instances"]} for series in found]

    def download(self, instance_id):
        return dcmread(BytesIO(self.call("GET", f"/instances/{instance_id}/file")))

    def call(self, method, route, body=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(f"http://{LOOPBACK}:{self.http_port}{route}", data, method=method)
        with self._opener.open(request, timeout=600) as response:
            is_json = response.headers.get_content_type() == "application/json"
            content = response.read()
        return json.loads(content) if is_json and content else content

    def _study_id(self, study_uid):
        (found,) = [f for f in self.call("POST", "/tools/lookup", study_uid.encode()) if f["Type"] == "Study"]
        return found["ID"]

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "orthanc.log").read_text()
        with suppress(OSError):
            return self.call("GET", "/system")


def write_config(folder, pacs_port, pacs_ae_title="PACS", **settings):
    """Write the config of a node on any free port, with one PACS on loopback. JSON is YAML."""
    pacs = {"ae_title": pacs_ae_title, "host": LOOPBACK, "port": pacs_port}
    defaults = {"dicom": {"port": 0}, "peers": {"pacs": pacs}, "send_to": ["pacs"], "quiet_seconds": 0.3}
    defaults |= postgresql.settings_for(folder)
    limits = {"reserve_mb": 0} | settings.pop("limits", {})
    path = Path(folder, "parenchyma.yaml")
    path.write_text(json.dumps(defaults | settings | {"limits": limits}, indent=2))
    return path


@contextmanager
def orthanc_and_node(folder, environment=None, **settings):
    """Yield an Orthanc and a `parenchyma serve` that know each other."""
    with Orthanc(Path(folder, "orthanc")) as orthanc:
        config_file = write_config(folder, orthanc.dicom_port, orthanc.ae_title, **settings)
        with Serve(config_file, environment) as node:
            orthanc.add_node(node.port)
            yield orthanc, node
