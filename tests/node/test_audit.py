import getpass
import json

from pydicom.uid import generate_uid

from tests.node import tiny
from tests.node.bench import run


def audit_trail(bench, *arguments):
    output = run("studies", "audit", "--json", *arguments, "--config", bench.config_file).stdout
    assert not any(detail in output for detail in ("SECRET", "Zo"))
    return [
        (entry["actor"], entry["action"], entry["study"]) for entry in map(json.loads, output.splitlines())
    ]


def test_the_audit_trail_says_who_did_what_and_outlives_the_study(make_bench, uid):
    bench, user = make_bench(delivery="hold"), getpass.getuser()
    bench.analyse(tiny.make_series(uid, AccessionNumber="A7"))
    bench.receive(tiny.make_series(other := generate_uid()))
    run("studies", "release", uid, "--config", bench.config_file)
    assert audit_trail(bench, "A7") == [("PACS", "sent", uid), (user, "released", uid)]
    bench.deliver()
    run("studies", "delete", uid, "--yes", "--config", bench.config_file)
    assert audit_trail(bench, uid) == [("PACS", "sent", uid), (user, "released", uid), (user, "deleted", uid)]
    assert audit_trail(bench, "--actor", "PACS") == [("PACS", "sent", uid), ("PACS", "sent", other)]
    assert audit_trail(bench, "--since", "2999-01-01") == []
    assert "only by its UID" in run("studies", "audit", "A7", "--config", bench.config_file).stderr
