"""Fault injection: a sender and a proxy to the PACS that can be paused, and a disk that can be filled."""

import shutil
import socket
import socketserver
import subprocess
import threading
from collections import Counter, deque
from contextlib import contextmanager, suppress

from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pynetdicom import AE, build_context

from tests.node import tiny
from tests.peers import LOOPBACK, wait_for

PATIENCE_SECONDS = 120
P_DATA, A_ASSOCIATE_AC = 4, 2


class Gate:
    """Blocks the nth call of `go_through`, until it is opened."""

    def __init__(self):
        self._left, self._reached, self._opened = 0, threading.Event(), threading.Event()

    def arm(self, nth):
        self._reached, self._opened = threading.Event(), threading.Event()
        self._left = nth

    def go_through(self):
        self._left -= 1
        if self._left == 0:
            self._reached.set()
            self._opened.wait(PATIENCE_SECONDS)

    def wait(self):
        assert self._reached.wait(PATIENCE_SECONDS), "Nothing came to the gate."

    def open(self):
        self._opened.set()


class Scanner:
    """Sends each image until it is acknowledged, and never after that."""

    def __init__(self):
        self.studies, self.unsent, self.acknowledged = [], deque(), {}
        self.statuses, self.gate = Counter(), Gate()

    def scan(self):
        self.studies.append(generate_uid())
        self.unsent.extend(tiny.make_pair(self.studies[-1]))

    @contextmanager
    def sending(self, port):
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_sending, args=(port, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            self.gate.open()
            thread.join()

    def _keep_sending(self, port, stop):
        scanner, context = AE("SCANNER"), build_context(CTImageStorage, ExplicitVRLittleEndian)
        scanner.dimse_timeout = scanner.acse_timeout = 10
        while not stop.is_set():
            if self.unsent:
                with suppress(RuntimeError, OSError, AttributeError):  # the association has gone
                    self._send(scanner.associate(LOOPBACK, port, [context], "PARENCHYMA"))
            stop.wait(0.05)

    def _send(self, association):
        try:
            association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.unsent:
                self.gate.go_through()
                status = association.send_c_store(self.unsent[0]).get("Status")
                self.statuses[status] += 1
                if status != 0:
                    return
                image = self.unsent.popleft()
                self.acknowledged[image.SOPInstanceUID] = image
        finally:
            association.abort()


class Proxy(socketserver.ThreadingTCPServer):
    """Passes bytes between the node and the PACS. Each answer of the PACS goes through the gate."""

    daemon_threads = True

    def __init__(self, port, pacs_port):
        super().__init__((LOOPBACK, port), None)
        self.pacs_port, self.gate, self.stores = pacs_port, Gate(), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, node, address):
        with suppress(OSError), socket.create_connection((LOOPBACK, self.pacs_port)) as pacs:
            for end in (node, pacs):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward, args=(node, pacs), daemon=True).start()
            while len(head := pacs.recv(6, socket.MSG_WAITALL)) == 6:
                body = pacs.recv(int.from_bytes(head[2:]), socket.MSG_WAITALL)
                self.stores += head[0] == P_DATA
                if head[0] in (P_DATA, A_ASSOCIATE_AC):
                    self.gate.go_through()
                node.sendall(head + body)

    def _forward(self, node, pacs):
        with suppress(OSError):
            while chunk := node.recv(2**20):
                pacs.sendall(chunk)
        with suppress(OSError):
            pacs.shutdown(socket.SHUT_RDWR)


class Disk:
    """A tmpfs, for a mount namespace of its own. It is filled by shrinking it to the size of its contents."""

    ROOMY = "size=1g"

    def __init__(self, mount_point):
        self._mount_point, self.is_full = mount_point, False
        mount_point.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", self.ROOMY, "tmpfs", mount_point], check=True)

    def fill(self, leave_bytes):
        # A write that was under way makes the size too small, and the kernel refuses it.
        wait_for(lambda: self._remount(f"size={shutil.disk_usage(self._mount_point).used + leave_bytes}"), 10)
        self.is_full = True

    def clear(self):
        assert self._remount(self.ROOMY)
        self.is_full = False

    def _remount(self, size):
        # Its listed options name the user as seen from outside the namespace, so they cannot be given again.
        command = ["mount", "--options-mode", "ignore", "-o", f"remount,{size}", self._mount_point]
        return subprocess.run(command, capture_output=True).returncode == 0
