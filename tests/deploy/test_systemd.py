"""The unit and its drop-ins, as systemd reads them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from node.config import load_config_to_serve
from tests.deploy.tools import DEPLOY, output_of, tool
from tests.peers import PARENCHYMA

FOLDER = DEPLOY / "systemd"
UNIT = (FOLDER / "parenchyma.service").read_text()
PROGRAM = "/opt/parenchyma/bin/parenchyma"
DROP_INS = sorted(FOLDER.glob("*.conf"))


def values_of(key):
    return re.findall(rf"^{key}=(.*)$", UNIT, re.MULTILINE)


def installed(folder, drop_ins=()):
    """Return the unit, with this environment's program in it."""
    (unit := folder / "parenchyma.service").write_text(UNIT.replace(PROGRAM, str(PARENCHYMA)))
    (folder / "parenchyma.service.d").mkdir()
    for drop_in in drop_ins:
        shutil.copy(drop_in, folder / "parenchyma.service.d")
    return unit


def exposures(unit):
    found = json.loads(output_of("systemd-analyze", "security", "--offline=yes", "--json=short", unit))
    return {each["json_field"] for each in found if each["exposure"]}


@pytest.mark.parametrize("drop_ins", [[], DROP_INS], ids=["alone", "with its drop-ins"])
def test_systemd_accepts_the_unit_and_rates_its_exposure_under_two(tmp_path, drop_ins):
    unit = installed(tmp_path, drop_ins)
    verdict = tool("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert verdict.returncode == 0, verdict.stderr
    assert "parenchyma" not in verdict.stderr  # a misspelt key is only a warning
    output_of("systemd-analyze", "security", "--offline=yes", "--threshold=20", unit)


@pytest.mark.parametrize(
    ("name", "opened"),
    [
        ("gpu.conf", {"PrivateDevices"}),
        (
            "port-104.conf",
            {"AmbientCapabilities", "CapabilityBoundingSet_CAP_NET_BIND_SERVICE_BROADCAST_RAW)"},
        ),
    ],
)
def test_a_drop_in_relaxes_only_the_settings_that_it_needs(tmp_path, tmp_path_factory, name, opened):
    plain = exposures(installed(tmp_path_factory.mktemp("plain")))
    assert exposures(installed(tmp_path, [FOLDER / name])) - plain == opened


@pytest.fixture
def config_file(tmp_path):
    """The example, with its credentials where the unit's LoadCredential would name them."""
    ((prefix, _),) = (value.split(":") for value in values_of("LoadCredential"))
    for name in ("admin", "prometheus"):
        (tmp_path / f"{prefix}_{name}").write_text(f"token-of-{name}\n")
    text = (FOLDER / "parenchyma.yaml").read_text()
    (path := tmp_path / "parenchyma.yaml").write_text(
        text.replace("/run/credentials/parenchyma.service", str(tmp_path))
    )
    return path


def test_the_example_config_takes_its_tokens_from_credentials_and_writes_where_the_unit_may(config_file):
    config = load_config_to_serve(config_file)
    assert config.web.metrics_token.get_secret_value() == "token-of-prometheus"
    assert config.data_dir.is_relative_to(Path("/var/lib", *values_of("StateDirectory")))
    assert (config.dicom.host, config.web.host) == ("127.0.0.1", "127.0.0.1")


def test_a_wrong_config_ends_the_units_command_with_the_code_that_stops_restarts(config_file):
    config_file.write_text("worker: 2")
    command = values_of("ExecStart")[0].replace(PROGRAM, str(PARENCHYMA)).split()
    ended = subprocess.run(command, cwd=config_file.parent, capture_output=True, text=True, timeout=120)
    assert "parenchyma.yaml, line 1" in ended.stderr
    assert [str(ended.returncode)] == values_of("RestartPreventExitStatus")
