"""Starts `parenchyma serve` by forking a process that has imported it, since imports are most of a start.

Each node is a new process that has opened nothing. It spawns its workers as usual.
"""

import gc
import os
import select
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PRELOADED = ("node.service", "parenchyma.cli.config_summary", "alembic.command", "sqlalchemy.dialects.sqlite")


class ForkServer(subprocess.Popen):
    """Runs one node at a time. It reads the path of a log, then writes the node's PID and its exit code."""

    def __init__(self, config_file, environment):
        # Without -P, an editable install's metadata in the current folder would hide the test's analyzers.
        command, pipe = [sys.executable, "-P", "-m", __name__, config_file], subprocess.PIPE
        super().__init__(command, bufsize=0, stdin=pipe, stdout=pipe, env=os.environ | environment)

    def start_node(self, log_file):
        self.stdin.write(f"{log_file}\n".encode())
        return ForkedNode(self.stdout)


class ForkedNode:
    """The part of `Popen` that `tests.peers.Serve` uses."""

    def __init__(self, answers):
        self._answers, self.pid, self.returncode = answers, int(answers.readline()), None

    def poll(self, timeout_seconds=0):
        if self.returncode is None and select.select([self._answers], [], [], timeout_seconds)[0]:
            self.returncode = int(self._answers.readline())
        return self.returncode

    def wait(self, timeout_seconds):
        assert self.poll(timeout_seconds) is not None, "The node did not end."
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _fork_on_request():
    """Return only in a child, whose output then goes to its log."""
    while log_file := sys.stdin.readline().rstrip("\n"):
        if (pid := os.fork()) == 0:
            os.setsid()
            print(os.getpid(), flush=True)
            with Path(log_file).open("ab") as log, Path(os.devnull).open("rb") as nothing:
                for number, file in enumerate((nothing, log, log)):
                    os.dup2(file.fileno(), number)
            return
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":  # each worker imports this module too
    from analyzers.protocol import installed_analyzers
    from parenchyma.cli import app

    for name in PRELOADED:
        import_module(name)
    installed_analyzers()
    import_module("sqlalchemy.orm").configure_mappers()
    gc.freeze()  # or each child's first collection would copy most of the parent's memory
    _fork_on_request()
    app(["serve", "--config", sys.argv[1]])
