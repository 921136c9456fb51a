"""SIGHUP, on a real `parenchyma serve`."""

import os
import signal
import ssl
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import trustme
from sqlalchemy import select

from node.config import Config, merge_reloaded_config
from node.ledger.database import Ledger
from node.ledger.tables import AuditRow
from tests.node import tiny
from tests.peers import LOOPBACK, Receiver, Serve, send, wait_for, write_config


def reload(node):
    """Signal the whole group, as a closing terminal does, and return what is then logged."""
    before = len(node.log)
    os.killpg(node.process.pid, signal.SIGHUP)
    wait_for(lambda: "Reloaded the config" in node.log[before:] or "not reloaded" in node.log[before:])
    return node.log[before:]


def children(node):
    lists = Path(f"/proc/{node.process.pid}/task").glob("*/children")
    return {pid for each in lists for pid in each.read_text().split()}


def test_a_reload_changes_every_setting_except_those_that_need_a_restart(tmp_path):
    trustme.CA().issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
    tls = {"certificate": tmp_path / "node.pem"}
    running = Config(web={"tokens": {"a": "old"}, "tls": tls})
    new = Config(
        data_dir=tmp_path,
        workers=2,
        dicom={"port": 104, "tls": tls},
        web={"host": "192.0.2.1", "tokens": {"a": "new"}},
        quiet_seconds=1,
    )
    config, needs_restart = merge_reloaded_config(running, new)

    assert needs_restart == ["data_dir", "workers", "dicom.port", "dicom.tls", "web.host", "web.tls"]
    assert config == Config(web={"tokens": {"a": "new"}, "tls": tls}, quiet_seconds=1)
    assert merge_reloaded_config(running, Config()) == (running, ["web"])


@pytest.mark.slow
def test_new_rules_and_peers_take_effect_and_a_bad_file_changes_nothing(tmp_path, pacs):
    with Serve(write_config(tmp_path, pacs.port), tiny.installed(tmp_path)) as node, Receiver() as research:
        reload(node)  # while the workers are still starting
        send(node.port, tiny.make_pair("1.1"))
        wait_for(lambda: pacs.stored)
        workers = children(node)

        write_config(tmp_path, pacs.port, rules=[{"name": "a", "match": {"Modalty": "MR"}}])
        assert "Did you mean Modality?" in reload(node)
        send(node.port, tiny.make_pair("1.2"))
        wait_for(lambda: any(each.StudyInstanceUID == "1.2" for each in pacs.stored))

        peers = {"research": {"ae_title": "LAB", "host": LOOPBACK, "port": research.port}}
        rules = [{"name": "lab", "analyzers": ["tiny_single"], "send_to": ["research"]}]
        write_config(
            tmp_path, 1, peers=peers, send_to=[], rules=rules, ae_title="LUNG", workers=3, dicom={"port": 104}
        )
        assert "until a restart: workers, dicom.port." in reload(node)
        send(node.port, tiny.make_pair("1.3"), calling="LAB", called="LUNG")
        wait_for(lambda: research.stored)

        assert "tiny_single, version 1" in node.studies("show", "1.3")
        assert workers
        assert workers <= children(node)
        assert "died" not in node.log
        assert node.stop() == 0
    with closing(Ledger(tmp_path / "data")) as ledger, ledger.read() as rows:
        assert len(rows.scalars(select(AuditRow).filter_by(action="reloaded")).all()) == 2


@pytest.mark.slow
def test_a_node_with_web_callers_only_reloads_a_new_token_and_certificate(tmp_path):
    def renew(token):
        authority = trustme.CA()
        authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
        (tmp_path / "token").write_text(f"{token}\n")
        return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def status(token, trust):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.get(
            f"{url}/dicom-web/studies", headers=headers, verify=trust, trust_env=False, timeout=60
        ).status_code

    old_trust = renew("old-secret")
    web = {"port": 0, "tokens": {"admin": "${file:token}"}, "tls": {"certificate": "node.pem"}}
    with Serve(write_config(tmp_path, 1, peers={}, send_to=[], web=web), tiny.installed(tmp_path)) as node:
        url = node.wait_for_log(r"Web: (https://127\.0\.0\.1:\d+)\n")[1]
        assert status("old-secret", old_trust) in (200, 204)
        new_trust = renew("new-secret")
        assert "restart" not in reload(node)
        assert status("new-secret", new_trust) in (200, 204)
        assert status("old-secret", new_trust) == 401
        assert "-secret" not in node.log
