import os
import re
import socket
import subprocess
import sys

import pytest

from node.config import load_config
from node.config.peers import DimsePeer
from tests.node import tiny
from tests.node.bench import run
from tests.peers import LOOPBACK, PARENCHYMA, write_config


def test_help_loads_no_heavy_library():
    heavy = {"torch", "sqlalchemy", "alembic", "pynetdicom", "pydantic", "numpy", "prometheus_client"}
    script = f"import sys, parenchyma.cli; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_init_writes_a_config_that_loads_and_says_what_to_enter_in_the_pacs(tmp_path):
    path = tmp_path / "site" / "node.yaml"
    result = run("init", "--pacs", 'NO #"1"@localhost:4242', "--research", "--config", path)

    config = load_config(path)
    assert config.peers["pacs"] == DimsePeer(ae_title='NO #"1"', host="localhost", port=4242)
    assert (config.dicom.host, config.research_scores) == (LOOPBACK, True)
    assert re.search(r"AE title +PARENCHYMA\s+Host +127.0.0.1\s+Port +11112", result.output)
    assert "copd_prm" in result.output
    assert (config.web, list(path.parent.iterdir())) == (None, [path])


def test_init_opens_the_console_to_this_machine_with_a_token_that_is_only_in_its_file(tmp_path):
    tokens = set()
    for path in (tmp_path / "one" / "node.yaml", tmp_path / "two" / "node.yaml"):
        output = run("init", "--pacs", "PACS@127.0.0.1:104", "--console", "--config", path).output
        web, token_file = load_config(path).web, path.with_name("admin.token")
        token = token_file.read_text().strip()
        assert (web.host, web.tokens["admin"].get_secret_value()) == (LOOPBACK, token)
        assert token_file.stat().st_mode & 0o777 == 0o600
        assert token not in output + path.read_text()
        assert "http://127.0.0.1:8080/ and sign in as admin" in output
        assert f"cat {token_file}" in output
        tokens.add(token)
    assert [len(token) for token in tokens] == [48, 48]


@pytest.mark.parametrize("name", ["node.yaml", "admin.token"])
def test_init_never_overwrites_and_then_leaves_nothing_behind(tmp_path, name):
    path = tmp_path / name
    path.write_text("mine")
    result = run("init", "--pacs", "PACS@127.0.0.1:104", "--console", "--config", tmp_path / "node.yaml")
    assert (result.exit_code, path.read_text(), list(tmp_path.iterdir())) == (2, "mine", [path])
    assert "already exists" in result.output


@pytest.mark.parametrize("pacs", ["PACS", "PACS@localhost", "PACS@localhost:0", "X" * 17 + "@localhost:104"])
def test_init_refuses_a_malformed_pacs(tmp_path, pacs):
    assert run("init", "--pacs", pacs, "--config", tmp_path / "node.yaml").exit_code == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("mistake", "exit_code", "sentence"),
    [
        (lambda port: {"wokers": 2}, 2, "Did you mean workers?"),
        (lambda port: {"dicom": {"port": port}}, 1, "The port is already in use."),
        (lambda port: {"data_dir": "parenchyma.yaml/data"}, 1, "cannot be written"),
    ],
)
def test_serve_says_in_one_line_why_it_cannot_start(tmp_path, mistake, exit_code, sentence):
    with socket.create_server((LOOPBACK, 0)) as taken:
        config_file = write_config(tmp_path, 1, **mistake(taken.getsockname()[1]))
        command = [PARENCHYMA, "serve", "--config", config_file]
        environment = os.environ | tiny.installed(tmp_path)
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert sentence in line
    assert result.returncode == exit_code


@pytest.mark.filterwarnings("ignore:Found unknown escape sequence")
def test_studies_shows_what_happened_and_releases_held_results(bench, uid):
    def studies(*arguments):
        return run("studies", *arguments, "--config", bench.config_file)

    spare = tiny.make_series(uid, 4, SeriesDescription="[red]\x1b[2Jbone")
    bench.analyse(
        [*tiny.make_pair(uid, AccessionNumber="A1"), *spare, tiny.dose_screen(uid)], delivery="hold"
    )

    assert re.search(f"held +A1 +{uid}", studies("list", "--patient", tiny.PATIENT["PatientID"]).output)
    assert studies("list", "--patient", "nobody").output == "No study matches.\n"
    shown = studies("show", "A1").output
    assert re.search(r"3 +CT +Chest +\d+ images +used by tiny_pair as expiration", shown)
    assert re.search(r"4 +CT +\[red\] \[2Jbone .* passed over: It is one too many", shown)
    assert re.search(r"99 +OT +Dose +1 image +passed over", shown)
    assert "mean_hu=-900" in shown

    assert studies("retry", uid).exit_code == 1
    assert bench.due() == []
    assert studies("release", uid).exit_code == 0
    assert bench.deliver()
    assert studies("release", uid).exit_code == 1
    assert "--rerun makes a new version" in studies("retry", uid).output
    assert studies("retry", uid, "--rerun").exit_code == 0
    assert bench.claim(0).rerun
    assert "No study has that UID" in studies("show", "1.2.3").output


def test_studies_creates_no_ledger(tmp_path):
    result = run("studies", "list", "--config", write_config(tmp_path, 1))
    assert "There is no ledger" in result.output
    assert not (tmp_path / "data").exists()
