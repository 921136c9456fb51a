"""The cluster's compose file and the worker's unit, as their own programs read them."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import redis

from node.config import load_config_for_worker, load_config_to_serve
from tests.deploy.test_systemd import PROGRAM, exposures, installed
from tests.deploy.tools import DEPLOY, ROOT, compose, services_with_gpu, tool
from tests.peers import LOOPBACK, PARENCHYMA, free_port, system_program, wait_for

FOLDER = DEPLOY / "cluster"
SECRETS = {"PARENCHYMA_TOKEN": "a-token", "POSTGRES_PASSWORD": "one-password", "REDIS_PASSWORD": "another"}


@pytest.fixture(scope="module")
def services():
    return services_with_gpu(FOLDER, NODE_ADDRESS="", **SECRETS)


@pytest.mark.parametrize("name", SECRETS)
def test_the_cluster_does_not_start_until_the_user_sets_each_secret(name):
    ended = compose(FOLDER, "compose.yaml", **SECRETS | {name: ""})
    assert ended.returncode != 0
    assert "Set it in .env" in ended.stderr


def test_only_the_node_publishes_ports_and_only_on_loopback(services):
    ports = [(name, port) for name, service in services.items() for port in service.get("ports", ())]
    assert [(name, port.partition(":")[0]) for name, port in ports] == [("node", LOOPBACK)] * 2


def test_each_container_can_read_the_config_with_its_own_environment(services, monkeypatch):
    for name, load in (("ct", load_config_for_worker), ("node", load_config_to_serve)):
        for variable, value in services[name]["environment"].items():
            monkeypatch.setenv(variable, value)
        config = load(FOLDER / "parenchyma.yaml")
        assert f"parenchyma:{config.data_dir.parent}:rw" in services[name]["volumes"]
    server = services["postgresql"]["environment"]
    url = "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgresql/{POSTGRES_USER}".format(**server)
    assert config.ledger.get_secret_value() == url
    assert "PARENCHYMA_TOKEN" not in services["ct"]["environment"]


@pytest.mark.slow
def test_the_workers_are_built_with_the_extra_and_given_options_that_exist(services, tmp_path):
    dockerfile = (ROOT / services["ct"]["build"]["dockerfile"]).read_text()
    assert services["ct"]["build"]["args"] == {"EXTRAS": "[cluster]", "TORCH_BUILD": "cu130"}
    assert '\nARG EXTRAS=""\nRUN /opt/parenchyma/bin/pip install "/src${EXTRAS}"\n' in dockerfile
    unit = (FOLDER / "worker.conf").read_text()
    command = re.search(f"ExecStart={PROGRAM} (.+)", unit)[1]
    for name, value in re.findall(r"(\w+)=(\w+)", re.search("Environment=(.+)", unit)[1]):
        command = command.replace(f"${{{name}}}", value)
    for arguments in (services["ct"]["command"], services["radiographs"]["command"], shlex.split(command)):
        parsed = subprocess.run([PARENCHYMA, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert "parenchyma.yaml does not exist" in parsed.stderr


def test_the_brokers_command_starts_a_redis_that_requires_the_password(services, tmp_path):
    shell, flag, script = services["redis"]["command"]
    port, path = free_port(), Path(system_program("redis-server")).parent
    command = [shell, flag, f"{script.replace('$$', '$')} --bind {LOOPBACK} --port {port}"]
    environment = services["redis"]["environment"] | {"PATH": f"{path}:{os.defpath}"}
    with subprocess.Popen(
        command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as server:
        wait_for(lambda: "Ready to accept" in server.stdout.readline())
        try:
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(LOOPBACK, port, retry=None).ping()
        finally:
            redis.Redis(LOOPBACK, port, password=SECRETS["REDIS_PASSWORD"], retry=None).shutdown()


def test_the_workers_unit_is_valid_and_has_the_same_sandbox_as_the_node(tmp_path, tmp_path_factory):
    text = (FOLDER / "worker.conf").read_text().replace(PROGRAM, str(PARENCHYMA))
    (drop_in := tmp_path / "worker.conf").write_text(text)
    verdict = tool(
        "systemd-analyze", "verify", "--recursive-errors=no", unit := installed(tmp_path, [drop_in])
    )
    assert (verdict.returncode, "parenchyma" in verdict.stderr) == (0, False), verdict.stderr
    assert exposures(unit) == exposures(installed(tmp_path_factory.mktemp("plain")))
