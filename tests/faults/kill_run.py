"""Kills a real node again and again, lets it finish, and writes down what became of everything.

    python -m tests.faults.kill_run FOLDER SCENARIO KILLS SEED

It is a program so that it can have a mount namespace and a umask of its own. For `full disk`, run it under
`unshare --map-root-user --mount`.
"""

import json
import os
import random
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

from pydicom import dcmread

from tests.faults.fork_server import ForkServer
from tests.faults.injection import PATIENCE_SECONDS, Disk, Proxy, Scanner
from tests.faults.scripted import WholePair
from tests.node import tiny
from tests.peers import LOOPBACK, Orthanc, Serve, wait_for, write_config

SCENARIOS = NO_FAULT, FULL_DISK, PACS_DOWN = ("no fault", "full disk", "PACS down")
PHASES = RECEIVING, ANALYSING, DELIVERING = ("receiving", "analysing", "delivering")
RESERVE_MB = 16
DISK_FILLS_PER_PHASE = 2  # starts of the node in which the disk also fills and is cleared before the kill
NO_ROOM = "No space left|disk is full|disk I/O error"
OWED = "SELECT id FROM deliveries WHERE state = 'pending'"
RUNNING = "SELECT id FROM jobs WHERE state = 'running'"
UNFINISHED = f"SELECT id FROM jobs WHERE state IN ('settling', 'queued', 'running') UNION ALL {OWED}"

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
RESULT_SET = [["OT", "Tiny overlay"], ["OT", "Tiny report"], ["SEG", "Lungs SEG"], ["SR", "Tiny SR"]]


def possible_scenarios():
    can_mount = shutil.which("unshare") and subprocess.run([*OWN_MOUNTS, "true"]).returncode == 0
    return [scenario for scenario in SCENARIOS if scenario != FULL_DISK or can_mount]


def start_run(folder, scenario, kills, seed):
    """Start this program. It writes `output`, and at its end `evidence.json`, in the folder."""
    run = [sys.executable, "-m", "tests.faults.kill_run", folder, scenario, str(kills), f"{seed} {scenario}"]
    with (folder / "output").open("wb") as output:
        command = OWN_MOUNTS + run if scenario == FULL_DISK else run
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=output, stderr=output, umask=0)


def find_faults(evidence):
    """Return, for each kind of fault, the UIDs or files that show it. After a good run, all are empty."""
    expected = Counter((study, *kind) for study in evidence["studies"] for kind in RESULT_SET)
    found = Counter((study, *kind) for study, objects in evidence["pacs"].items() for *kind, _ in objects)
    in_pacs = {uid for objects in evidence["pacs"].values() for *_, uid in objects}
    return {
        "lost images": evidence["lost"],
        "doubled result objects": sorted((found - expected).elements()),
        "missing result objects": sorted((expected - found).elements()),
        "objects in only one of the ledger and the PACS": sorted(in_pacs ^ set(evidence["objects"])),
        "stray or missing files": evidence["strays"],
    }


class KillRun(ExitStack):
    def __init__(self, folder, scenario, seed):
        super().__init__()
        self.folder, self.data, self.seed = folder, folder / "disk" / "data", seed
        self.disk = Disk(folder / "disk") if scenario == FULL_DISK else None
        self.scanner, self.orthanc, self.proxy = Scanner(), None, None
        # A port that is bound but not listening refuses connections, and no other program can take it.
        self._reserved = self.enter_context(socket.socket())
        self._reserved.bind((LOOPBACK, 0))
        self.pacs_port, self.kills, self.lost = self._reserved.getsockname()[1], [], set()
        self.environment = WholePair.installed(folder) | _with_bytecode_in(folder.parent / "bytecode")
        peers = {
            "pacs": {"ae_title": Orthanc.ae_title, "host": LOOPBACK, "port": self.pacs_port},
            "scanner": {"ae_title": "SCANNER", "host": LOOPBACK},
        }
        settings = {"data_dir": str(self.data), "peers": peers, "limits": {"reserve_mb": RESERVE_MB}}
        self.config_file = write_config(folder, self.pacs_port, **settings)
        self.fork_server = self.enter_context(ForkServer(self.config_file, self.environment))
        if scenario != PACS_DOWN:
            self._start_pacs()

    def kill_repeatedly(self, kills):
        """A kill that misses its phase is one more kill, and the phase is tried again."""
        plan = [
            (phase, bool(self.disk) and n < DISK_FILLS_PER_PHASE * len(PHASES))
            for n, phase in enumerate(islice(cycle(PHASES), kills))
        ]
        random.Random(self.seed).shuffle(plan)
        for n, (phase, fills_disk_first) in enumerate(plan):
            rngs = (random.Random(f"{self.seed} {n} {attempt}") for attempt in range(8))
            assert any(self._start_and_kill(phase, fills_disk_first, rng) for rng in rngs), phase

    def finish(self):
        """Let the node finish with no more faults, and return what the tests check."""
        if self.disk:
            self.disk.clear()
        if not self.proxy:
            self._start_pacs()
        with self._running_node():
            wait_for(lambda: not self.scanner.unsent and not self._ask_live(UNFINISHED), 400, 0.2)
            modes = {
                str(p.relative_to(self.data.parent)): _mode(p) for p in (self.data, *self.data.rglob("*"))
            }
        return self._evidence() | {"modes": modes}

    def _start_pacs(self):
        self.orthanc = self.enter_context(Orthanc(self.folder / "orthanc"))
        self.orthanc.add_node(1)
        self._reserved.close()
        self.proxy = self.enter_context(Proxy(self.pacs_port, self.orthanc.dicom_port))

    @contextmanager
    def _running_node(self):
        self.node = Serve(self.config_file, fork_server=self.fork_server)
        with self.node, self.scanner.sending(self.node.port):
            yield

    def _start_and_kill(self, phase, fills_disk_first, rng):
        if fills_disk_first:
            self._empty_the_journal()
        with self._running_node():
            self._clear_disk_once_refusing()
            if fills_disk_first:
                self._fill_and_clear_disk(phase, rng)
            self._kill(phase, rng)
        hit = self._check_kill(phase)
        if self.disk and rng.random() < 0.7:
            self.disk.clear()
        return hit

    def _kill(self, phase, rng):
        gate = self._reach(phase, rng)
        if self.disk:
            self._fill(rng.choice([0, RESERVE_MB * 2**19]))
        if gate and (phase == RECEIVING or rng.random() < 0.5):  # or the PACS's answer never arrives
            gate.open()
        time.sleep(rng.uniform(0, 0.012))
        self.node.stop(signal.SIGKILL)
        if gate:
            gate.open()

    def _reach(self, phase, rng, *, writing=False):
        """Return once the node is seen in the phase, with the gate that pauses it there, if any."""
        gate = {RECEIVING: self.scanner.gate, DELIVERING: self.proxy and self.proxy.gate}.get(phase)
        logged, folders = len(self.node.log), self._job_folders()
        if gate:
            gate.arm(rng.randint(1, tiny.SLICES if phase == RECEIVING else 5))
        if len(self.scanner.unsent) < (2 * tiny.SLICES if phase == RECEIVING else 1):
            self.scanner.scan()
        if gate:
            gate.wait()
        elif phase == DELIVERING:
            self._await_log("Trying again", 0)
        elif writing or rng.random() < 0.4:
            wait_for(lambda: self._job_folders() - folders, PATIENCE_SECONDS, 0.005)
        else:
            self._await_log("Analysing", logged)
            time.sleep(rng.uniform(0, 0.1))
        return gate

    def _fill_and_clear_disk(self, phase, rng):
        gate, logged = self._reach(phase, rng, writing=True), len(self.node.log)
        self._fill(0)
        if gate:
            gate.open()
        with suppress(AssertionError):  # the tests say what these fills must have interrupted
            self._await_log(NO_ROOM, logged, 10)
        self.disk.clear()

    def _clear_disk_once_refusing(self):
        if self.disk and self.disk.is_full:
            refused = self.scanner.statuses[0xA700]

            def is_refusing():
                if not self.scanner.unsent:  # the start may have freed room, by removing a half-written page
                    self.scanner.scan()
                return self.scanner.statuses[0xA700] > refused

            wait_for(is_refusing, PATIENCE_SECONDS)
            self.disk.clear()

    def _fill(self, leave_bytes):
        os.killpg(self.node.process.pid, signal.SIGSTOP)  # so that, to the node, it takes no time
        try:
            self.disk.fill(leave_bytes)
        finally:
            os.killpg(self.node.process.pid, signal.SIGCONT)

    def _empty_the_journal(self):
        """SQLite reuses its journal's pages. With none to reuse, a full disk fails the very next commit."""
        self.disk.clear()
        if (self.data / "ledger.sqlite").exists():
            with closing(sqlite3.connect(self.data / "ledger.sqlite")) as ledger:
                ledger.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _check_kill(self, phase):
        """Say from the ledger whether the kill hit its phase, and note any image that it lost."""
        with self._copy_of_the_ledger() as ask:
            paths = dict(ask("SELECT sop_instance_uid, path FROM instances"))
            unfinished = {RECEIVING: self.scanner.unsent, ANALYSING: ask(RUNNING), DELIVERING: ask(OWED)}
        self.lost |= {u for u in self.scanner.acknowledged if not (self.data / paths.get(u, "-")).is_file()}
        self.kills.append(phase if unfinished[phase] else "missed")
        return bool(unfinished[phase])

    def _evidence(self):
        with self._copy_of_the_ledger() as ask:
            images, objects = (
                dict(ask(f"SELECT sop_instance_uid, path FROM {t}")) for t in ("instances", "objects")
            )
            events = [message for (message,) in ask("SELECT message FROM events")]
        sent = self.scanner.acknowledged
        self.lost |= {
            uid for uid in sent if uid not in images or dcmread(self.data / images[uid]) != sent[uid]
        }
        files = {str(p.relative_to(self.data)) for p in self.data.glob("*/**/*") if p.is_file()}
        return {
            "kills": self.kills,
            "studies": self.scanner.studies,
            "acknowledged": len(sent),
            "refused": self.scanner.statuses[0xA700],
            "statuses": [status for status in self.scanner.statuses if status is not None],
            "lost": sorted(self.lost),
            "strays": sorted(files ^ {*images.values(), *objects.values()}),
            "objects": sorted(objects),
            "stores": self.proxy.stores,
            "pacs": {uid: self._in_pacs(uid) for uid in self.orthanc.study_uids()},
            "events": events,
            "log": "".join(
                path.read_text(encoding="utf-8") for path in sorted(self.folder.glob("serve-*.log"))
            ),
        }

    def _in_pacs(self, study_uid):
        objects = [self.orthanc.download(i) for s in self.orthanc.series(study_uid) for i in s["Instances"]]
        return sorted((o.Modality, o.SeriesDescription, o.SOPInstanceUID) for o in objects)

    @contextmanager
    def _copy_of_the_ledger(self):
        """Opening the ledger itself would do the node's recovery for it."""
        copy = self.folder / "ledger-copy"
        copy.mkdir()
        for name in ("ledger.sqlite", "ledger.sqlite-wal"):
            with suppress(FileNotFoundError):
                shutil.copy(self.data / name, copy)
        with closing(sqlite3.connect(copy / "ledger.sqlite")) as ledger:
            yield lambda query: ledger.execute(query).fetchall()
        shutil.rmtree(copy)

    def _ask_live(self, query):
        with closing(sqlite3.connect(f"file:{self.data}/ledger.sqlite?mode=ro", uri=True)) as ledger:
            return ledger.execute(query).fetchall()

    def _job_folders(self):
        return set(self.data.glob("results/*/*/*"))

    def _await_log(self, pattern, after, timeout_seconds=PATIENCE_SECONDS):
        wait_for(lambda: re.search(pattern, self.node.log[after:]), timeout_seconds, 0.005)


def _with_bytecode_in(folder):
    """Where Python is told to cache none, compiling would be a quarter of each start."""
    if sys.dont_write_bytecode:
        return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    return {}


def _mode(path):
    return path.stat().st_mode & 0o777


if __name__ == "__main__":
    folder, scenario, kills, seed = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the node and the PACS end with it
    with KillRun(Path(folder), scenario, seed) as run:
        run.kill_repeatedly(int(kills))
        Path(folder, "evidence.json").write_text(json.dumps(run.finish()))
