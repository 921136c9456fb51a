"""The contents of the wheel. tests/end_to_end runs the program from it."""

import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.deploy.tools import ROOT, output_of

PACKAGES = ("parenchyma/", "node/", "sr_templates/", "analyzers/")


@pytest.mark.slow
def test_the_wheel_contains_every_file_of_the_four_packages_and_no_other(tmp_path):
    tracked = output_of("git", "ls-files", cwd=ROOT).splitlines()
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."], cwd=tmp_path, check=True
    )
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packaged == {name for name in tracked if name.startswith(PACKAGES)}
