"""Cluster tests that need no server: the config, the settings that must match, and job classes."""

import subprocess
import sys

import pytest
from pydicom.uid import generate_uid

from analyzers.models.store import CARD
from node.cluster import settings_digests
from node.config import load_config, load_config_for_ledger, load_config_for_worker, sections
from node.errors import ConfigError, StartError
from node.ledger import fetches, jobs
from node.lifecycle import JobClass
from node.workers.supervisor import JobClaimer
from tests.faults.scripted import Scripted, ct, radiograph
from tests.node import tiny
from tests.peers import write_config

LEDGER, BROKER = "postgresql://parenchyma:hunter2@127.0.0.1/parenchyma", "redis://:hunter2@127.0.0.1/0"


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"ledger": "postgresql://parenchyma:x@hunter2@127.0.0.1/parenchyma"}, "%40"),
        ({"ledger": "postgresql://parenchyma:x/hunter2@127.0.0.1/parenchyma"}, "%2F"),
        ({"ledger": "postgresql://parenchyma:hunter2/parenchyma"}, "Give a URL like postgresql://"),
        ({"ledger": BROKER}, "Give a URL like postgresql://"),
        ({"ledger": LEDGER, "broker": "amqp://:hunter2@127.0.0.1"}, "Give a URL like redis://"),
        ({"broker": BROKER}, "Remote workers need PostgreSQL"),
        ({"ledger": LEDGER, "workers": 0}, "unless there is a broker"),
    ],
)
def test_a_wrong_setting_is_explained_without_its_password(tmp_path, settings, advice):
    with pytest.raises(ConfigError, match=advice) as raised:
        load_config(write_config(tmp_path, 1, **settings))
    assert "hunter2" not in str(raised.value)


def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "find_spec", lambda package: None)
    with pytest.raises(ConfigError, match=r"needs psycopg.*pip install '\.\[cluster\]'"):
        load_config(write_config(tmp_path, 1, ledger=LEDGER))


def test_a_command_needs_the_ledgers_secret_and_a_worker_the_brokers_too(tmp_path, monkeypatch):
    web = {"tokens": {"admin": "${UNSET_TOKEN}"}}
    file = write_config(tmp_path, 1, ledger="${THE_LEDGER}", broker="${THE_BROKER}", workers=0, web=web)
    for name, url, load in (
        ("THE_LEDGER", LEDGER, load_config_for_ledger),
        ("THE_BROKER", BROKER, load_config_for_worker),
    ):
        with pytest.raises(ConfigError, match="Its secret cannot be read here"):
            load(file)
        monkeypatch.setenv(name, url)
        assert "hunter2" not in repr(load(file))


@pytest.mark.slow
def test_a_node_on_one_machine_imports_none_of_the_cluster_dependencies(tmp_path):
    script = (
        "import sys, parenchyma.cli, node.config, node.service\n"
        "with node.service.Node(node.config.load_config(sys.argv[1]), ()):\n"
        "    print({'celery', 'kombu', 'psycopg', 'redis'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, write_config(tmp_path, 1)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "set()\n"


def test_only_settings_that_can_change_a_result_must_match(tmp_path):
    def differing(analyzers=tiny.ANALYZERS, **settings):
        digests = settings_digests(load_config(write_config(tmp_path, 1, **settings)), analyzers)
        return [name for name in digests if digests[name] != usual[name]]

    config = load_config(write_config(tmp_path, 1))
    usual = settings_digests(config, tiny.ANALYZERS)
    assert differing(device="cpu", data_dir="/elsewhere", workers=3, quiet_seconds=9) == []
    assert differing(rules=[{"name": "all"}], research_scores=True) == ["rules", "research_scores"]
    assert differing(emphysema_hu=-910, trapping_hu=-850) == ["emphysema_hu", "trapping_hu"]
    assert differing(tiny.ANALYZERS[:1]) == ["the installed analyzers"]
    (copy := tmp_path / "model").mkdir()
    for file in config.models.copd.iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    assert differing(models={"copd": "./model"}) == []
    (copy / CARD).write_text((copy / CARD).read_text().replace('"name": "', '"name": "other-', 1))
    assert differing(models={"copd": "./model"}) == ["models.copd"]


def test_a_worker_for_ct_and_one_for_radiographs_claim_every_job_in_priority_order(make_bench):
    rules = [{"name": "urgent", "match": {"SeriesDescription": "urgent"}, "priority": 5}, {"name": "rest"}]
    bench, names = make_bench(analyzers=[Scripted()], rules=rules), {}
    for kind in (ct, radiograph):
        for order in ("back-fill", "usual", "urgent"):
            names[uid := generate_uid()] = f"{order} {kind.__name__}"
            if order == "back-fill":
                bench.do(fetches.request, [uid], "pacs", "admin", send=False)
                bench.do(fetches.begin, uid)
            bench.receive(kind(uid, order))
    bench.do(jobs.requeue_uncounted, bench.claim(), "It was claimed only to move the clock.")
    for takes, kind in ((JobClass.CT, "ct"), (JobClass.RADIOGRAPHS, "radiograph")):
        claimer = JobClaimer(bench.site, "far away", takes, 1)
        taken = [names[each.study_uid] for each in iter(lambda p=claimer: p.claim(only_quick=False), None)]
        assert taken == [f"urgent {kind}", f"usual {kind}", f"back-fill {kind}"]


def test_a_data_directory_with_images_but_no_ledger_is_refused(make_bench, uid):
    (bench := make_bench()).receive(tiny.make_series(uid, slices=1))
    bench.ledger.close()
    bench.ledger.path.unlink()
    with pytest.raises(StartError, match="holds images or results, but no ledger"):
        make_bench()
