"""Checks of the image and the Orthanc trial that need no Docker engine."""

import json
import shutil
import subprocess
import sys

import pytest
import trustme
import yaml
from pydicom.uid import generate_uid

from node.config import load_config_to_serve
from node.config.sections import Limits
from node.monitoring import REJECTED
from node.web.server import serving
from tests.deploy.tools import DEPLOY, ROOT, compose, output_of, services_with_gpu
from tests.node import tiny
from tests.node.bench import Bench
from tests.peers import LOOPBACK, Receiver, Serve, free_port, system_program, wait_for, write_config
from tests.plugin.harness import PluginOrthanc

TRIAL = DEPLOY / "trial"
SECRETS = {"PARENCHYMA_TOKEN": "a-token", "ORTHANC_PASSWORD": "a-password"}
# Docker's own library, which Debian installs with docker-compose, for the system's Python.
LIST_CONTEXT = """
import pathlib, docker.utils.build
lines = pathlib.Path(".dockerignore").read_text().splitlines()
paths = docker.utils.build.exclude_paths(".", [line for line in lines if line and line[0] != "#"])
print(*(path for path in paths if pathlib.Path(path).is_file()), sep="\\n")
"""
PRIVATE_FILES = (
    "data/ledger.sqlite",
    "data/images/2024-01-02/03/a.dcm",
    "scans/IM0001",
    "results/results.csv",
    "parenchyma.yaml",
    ".env",
    ".git/config",
    "deploy/trial/.env",
    "deploy/prometheus/parenchyma.token",
    "node/.env",
    "node/site.key",
    "analyzers/ct/scan.dcm",
)


@pytest.fixture(scope="module")
def services():
    return services_with_gpu(TRIAL, **SECRETS)


@pytest.mark.parametrize("name", SECRETS)
def test_the_trial_does_not_start_until_the_user_sets_each_secret(name):
    ended = compose(TRIAL, "compose.yaml", **SECRETS | {name: ""})
    assert ended.returncode != 0
    assert "Set it in .env" in ended.stderr


def test_the_trial_publishes_its_ports_only_on_loopback(services):
    ports = [port for service in services.values() for port in service["ports"]]
    assert [port.partition(":")[0] for port in ports] == [LOOPBACK] * 3


def test_the_gpu_file_sets_an_argument_that_the_dockerfile_has(services):
    build = services["parenchyma"]["build"]
    assert (build["context"], build["args"]) == (str(ROOT), {"TORCH_BUILD": "cu130"})
    assert "\nARG TORCH_BUILD=cpu\n" in (ROOT / build["dockerfile"]).read_text()


def test_the_trials_two_configs_name_each_other_and_the_files_that_are_mounted(services, monkeypatch):
    mounts = [volume.split(":") for service in services.values() for volume in service["volumes"]]
    sources = {target: source for source, target, _ in mounts}
    for name, value in services["parenchyma"]["environment"].items():
        monkeypatch.setenv(name, value)
    node = load_config_to_serve(TRIAL / sources["/etc/parenchyma/parenchyma.yaml"])
    orthanc = json.loads((TRIAL / sources["/etc/orthanc/orthanc.json"]).read_text())
    called, caller = orthanc["DicomModalities"][orthanc["Parenchyma"]["Node"]], node.peers["orthanc"]
    assert (called["AET"], called["Port"]) == (node.ae_title, node.dicom.port)
    assert (caller.ae_title, [called["Host"], caller.host]) == (
        orthanc["DicomAet"],
        ["parenchyma", "orthanc"],
    )
    assert (TRIAL / sources[orthanc["PythonScript"]]).is_file()
    assert sources[str(node.data_dir.parent)] == "parenchyma"  # a named volume


@pytest.mark.slow
def test_the_trials_two_configs_bring_results_back_once_moved_to_loopback(tmp_path):
    settings, study_uid = json.loads((TRIAL / "orthanc.json").read_text()), generate_uid()
    kept = {key: settings[key] for key in settings.keys() - {"PythonScript", "DicomModalities", "StableAge"}}
    orthanc, node = PluginOrthanc(tmp_path, **kept), yaml.safe_load((TRIAL / "parenchyma.yaml").read_text())
    node["dicom"] = {"port": orthanc.node_port}
    node["web"] |= {"host": LOOPBACK, "port": 0}
    node["peers"]["orthanc"] |= {"host": "localhost", "port": orthanc.dicom_port}
    (config_file := tmp_path / "parenchyma.yaml").write_text(json.dumps(node | {"data_dir": "data"}))
    with Serve(config_file, tiny.installed(tmp_path) | SECRETS), orthanc:
        orthanc.add(tiny.make_pair(study_uid))
        (report,) = wait_for(lambda: orthanc.reports(study_uid))
    assert report.StudyInstanceUID == study_uid


def test_the_builder_gets_all_of_the_source_and_no_scan_or_secret(tmp_path):
    system_program("docker-compose")
    packages = ("analyzers", "node", "parenchyma", "sr_templates", "LICENSE", "README.md", "pyproject.toml")
    needed = {*output_of("git", "ls-files", *packages, cwd=ROOT).splitlines(), "deploy/docker/health.py"}
    for name in (*needed, *PRIVATE_FILES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copy(ROOT / ".dockerignore", tmp_path)
    sent = output_of("python3", "-I", "-c", LIST_CONTEXT, cwd=tmp_path).splitlines()
    assert set(sent) - {".dockerignore"} == needed


def health(folder):
    command = [sys.executable, DEPLOY / "docker" / "health.py"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    return ended.returncode, ended.stderr.strip()


def bench_with_web(folder, **web):
    return Bench(folder, web={"port": free_port(), "tokens": {"admin": "a-token"}} | web)


@pytest.mark.slow
def test_the_health_check_passes_only_while_the_node_can_store_an_image(tmp_path):
    bench = bench_with_web(tmp_path)
    with serving(bench.site, bench.intake):
        assert health(tmp_path) == (0, "")
        bench.site.config = bench.config.model_copy(update={"limits": Limits(reserve_mb=10**9)})
        assert wait_for(lambda: health(tmp_path)[1]) == "The disk is down to its reserve."
    code, message = health(tmp_path)
    assert (code, message.partition(":")[0]) == (1, "The node does not answer")


@pytest.mark.slow
def test_the_health_check_passes_with_tls_and_is_not_counted_as_a_rejected_caller(tmp_path):
    trustme.CA().issue_cert("node").private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
    bench, before = bench_with_web(tmp_path, tls={"certificate": "node.pem"}), REJECTED.collect()
    with serving(bench.site, bench.intake):
        assert health(tmp_path) == (0, "")
    assert REJECTED.collect() == before


@pytest.mark.slow
def test_the_health_check_tries_the_dicom_port_of_a_node_with_no_web(tmp_path):
    with Receiver() as listener:
        write_config(tmp_path, 1, dicom={"host": "0.0.0.0", "port": listener.port})
        assert health(tmp_path) == (0, "")
    assert health(tmp_path)[0] == 1
