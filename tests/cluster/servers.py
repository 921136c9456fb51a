"""Debian's PostgreSQL and Redis on free loopback ports, and `parenchyma worker`."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import psycopg
import pytest
from pydantic import SecretStr

from node.ledger.database import Ledger
from tests.peers import LOOPBACK, PARENCHYMA, Serve, free_port, system_program, wait_for

PASSWORD = "hunter2-of-the-servers"


def postgresql_program(name):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return found[-1] if found else system_program(name)


class Postgresql:
    """The server refuses to run as root, so root runs it as `postgres`, in a folder open to that user."""

    def __enter__(self):
        initdb, self._numbers = postgresql_program("initdb"), count()
        self.port, self._folder = free_port(), Path(tempfile.mkdtemp(prefix="parenchyma-postgresql-"))
        self._options = {"cwd": self._folder} | ({"user": "postgres"} if os.geteuid() == 0 else {})
        (self._folder / "password").write_text(PASSWORD)
        if "user" in self._options:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "postgres")
        # Sort as English does, like most real servers. ICU needs no system locale for that.
        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        access = ["--username=parenchyma", "--pwfile=password", "--auth=password"]
        command = [initdb, "--no-sync", *locale, *access, "data"]
        subprocess.run(command, check=True, capture_output=True, **self._options)
        self.start()
        return self

    def __exit__(self, *error):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        address = ["-h", LOOPBACK, "-p", str(self.port), "-k", ""]
        command = [postgresql_program("postgres"), "-D", "data", *address, "-F", "-c", "max_connections=300"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        wait_for(self._answers)

    def crash(self):
        """An immediate shutdown: connections are cut, and the next start replays the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def url(self, database="postgres"):
        return f"postgresql://parenchyma:{PASSWORD}@{LOOPBACK}:{self.port}/{database}"

    def new_database(self, options=""):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'ledger{next(self._numbers)}')} {options}")
        return self.url(name)

    def new_ledger(self, like=None):
        """Copy the ledger at a URL, or an empty one, which is quicker than migrating."""
        return self.new_database(f"TEMPLATE {(like or self._migrated).rpartition('/')[2]}")

    @cached_property
    def _migrated(self):
        with closing(Ledger(self._folder, url=SecretStr(url := self.new_database()))) as ledger:
            ledger.migrate()
        return url

    def _answers(self):
        if self._process.poll() is not None:
            pytest.fail("PostgreSQL did not start.")
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


class Redis:
    """It saves nothing, so a restart loses every message."""

    def __enter__(self):
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@{LOOPBACK}:{self.port}/0"
        self.start()
        return self

    def __exit__(self, *error):
        self.crash()

    def start(self):
        options = ["--bind", LOOPBACK, "--port", str(self.port), "--save", "", "--requirepass", PASSWORD]
        self._process = subprocess.Popen(
            [system_program("redis-server"), *options], stdout=subprocess.DEVNULL
        )
        wait_for(self._answers)

    def crash(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port)):
            return True


class Worker(Serve):
    """`parenchyma worker` in a process group of its own. `.name` is its name in the ledger."""

    def __init__(self, config_file, environment, *arguments):
        super().__init__(config_file, environment)
        self._command = [PARENCHYMA, "worker", "--config", self.config_file, *arguments]

    def __enter__(self):
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )
        return self

    @property
    def name(self):
        return self.wait_for_log(r"Working as (\S+),")[1]
