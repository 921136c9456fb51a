import os
import subprocess
import sys

import pytest


def test_what_a_study_leaves_is_released_even_if_it_imported_a_module():
    script = """
import resource, weakref
from node.tuning import release_memory, tune_process

def resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 1e6

class Study:
    def __init__(self):
        self.cycle, self.volume = self, b"1" * 100_000_000

tune_process()
before_mb, study = resident_mb(), weakref.ref(Study())
import asyncio
assert study() and resident_mb() > before_mb + 90
release_memory()
assert not study() and resident_mb() < before_mb + 50
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("given", "starts"), [({}, 2), ({"GLIBC_TUNABLES": ""}, 1)])
def test_the_analyze_command_restarts_once_unless_the_user_has_tuned_glibc(tmp_path, given, starts):
    (script := tmp_path / "parenchyma").write_text(
        "print('start', flush=True); from parenchyma.cli import app; app()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | given
    done = subprocess.run(
        [sys.executable, script, "analyze"], env=environment, capture_output=True, text=True
    )

    assert (done.stdout.split(), done.returncode) == (["start"] * starts, 2)
    assert "Missing option" in done.stderr
