"""Alerts and the audit trail's copy, against a mail server, a webhook and syslog sockets on loopback."""

import json
import re
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, HTTPServer
from tempfile import TemporaryDirectory

import pytest
from aiosmtpd.controller import Controller
from pydicom.uid import generate_uid

from node.alerts import GROWTH_SECONDS, AlertWorker
from node.audit_syslog import SyslogWorker
from node.config import load_config, load_config_for_ledger
from node.delivery.notice_worker import NoticeWorker
from node.errors import ConfigError
from node.service import Node
from tests.console import situations
from tests.node import tiny
from tests.node.bench import Bench
from tests.peers import LOOPBACK, free_port, send, wait_for, write_config

AFTER = 900


def mail_url(port):
    return f"mailto://{LOOPBACK}:{port}?from=node@example.org&to=pacs@example.org"


@contextmanager
def mail_server(port):
    mails = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):  # noqa: N802
            mails.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    controller = Controller(Handler(), LOOPBACK, port, server_hostname="localhost", ready_timeout=60)
    controller.start()
    try:
        yield mails
    finally:
        controller.stop()


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["message"]
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer((LOOPBACK, 0), Handler) as server:
        server.messages, server.url = [], f"json://{LOOPBACK}:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class AlertBench(Bench):
    def __init__(self, folder, to, **settings):
        super().__init__(folder, alerts={"to": to}, **settings)
        self.seconds, self.worker = 1e9, AlertWorker(self.site)

    def watch(self, seconds):
        """Check for problems now, and then at each `AFTER` for that long."""
        NoticeWorker(self.site).review()
        self.worker.alert(self.config.alerts, self.seconds)
        for _ in range(seconds // AFTER):
            self.seconds += AFTER
            self.worker.alert(self.config.alerts, self.seconds)


@pytest.fixture
def make_bench(tmp_path):
    with ExitStack() as running:

        def make(to, **settings):
            bench = AlertBench(tmp_path, to, **settings)
            running.callback(bench.ledger.close)
            return bench

        yield make


def problems(messages):
    return [message.splitlines()[:-2] for message in messages]


@pytest.mark.slow
def test_a_problem_is_reported_once_it_lasts_and_again_only_if_it_grows(make_bench, webhook):
    bench = make_bench({"hook": webhook.url})
    situations.with_two_patients(bench)
    bench.watch(0)
    assert webhook.messages == []

    bench.watch(AFTER)
    situations.with_two_patients(bench)
    bench.watch(GROWTH_SECONDS - AFTER)
    assert problems(webhook.messages) == [["The patient is in doubt for 1 study."]]

    bench.watch(AFTER)
    bench.worker = AlertWorker(bench.site)  # a restart
    bench.watch(2 * GROWTH_SECONDS)
    assert problems(webhook.messages)[1:] == [["The patient is in doubt for 2 studies."]]


@pytest.mark.slow
def test_a_destination_is_reported_in_each_outage_but_not_for_a_long_queue(make_bench, webhook):
    bench = make_bench({"hook": webhook.url}, pacs_port=free_port())
    for outages in (0, 1):
        situations.analysed(bench)
        bench.watch(2 * AFTER)
        assert len(webhook.messages) == outages

        count = len(bench.due())
        bench.delivery_worker.deliver_next()
        bench.watch(3 * AFTER)
        assert problems(webhook.messages)[outages:] == [
            [f"Results are not reaching pacs: {count} objects to send."]
        ]

        bench.pass_time(minutes=5)
        bench.deliver()
        bench.watch(0)


@pytest.mark.slow
def test_a_mail_server_that_was_down_gets_the_alert_later_with_no_patient_details(make_bench, webhook):
    bench = make_bench({"mail": mail_url(port := free_port()), "hook": webhook.url}, delivery="hold")
    situations.analysed(bench)
    situations.with_two_patients(bench)
    bench.watch(3 * AFTER)

    with mail_server(port) as mails:
        bench.watch(3 * AFTER)

    (mail,) = mails
    assert mail["To"] == "pacs@example.org"
    assert mail["Subject"] == f"Parenchyma needs attention: PARENCHYMA on {socket.gethostname()}"
    expected = [["The patient is in doubt for 1 study.", "Results wait for release for 1 study."]]
    assert (
        problems([mail.get_body(["plain"]).get_content().strip()]) == problems(webhook.messages) == expected
    )


@pytest.mark.slow
def test_a_full_disk_a_broken_worker_and_an_unreadable_ledger_are_reported(make_bench, webhook):
    bench = make_bench({"hook": webhook.url}, limits={"reserve_mb": 2**40})
    bench.site.worker_start_failures[1] = "A cause that only the log may have."
    bench.watch(AFTER)
    bench.do(lambda ledger: ledger.connection().exec_driver_sql("ALTER TABLE deliveries RENAME TO lost"))
    for seconds in (0, AFTER):
        bench.worker.alert(bench.config.alerts, bench.seconds + seconds)

    first = ["The disk is down to its reserve, so images are refused.", "A worker cannot start."]
    assert problems(webhook.messages) == [first, [*first, "The ledger cannot be read."]]


@pytest.mark.slow
def test_a_node_stores_images_and_feeds_syslog_while_a_mail_server_hangs(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as silent, socket.socket(type=socket.SOCK_DGRAM) as syslog:
        syslog.bind((LOOPBACK, 0))
        silent.settimeout(60)
        syslog.settimeout(60)
        settings = {
            "alerts": {"to": {"mail": mail_url(silent.getsockname()[1])}, "after_seconds": 0.1},
            "audit_syslog": f"udp://{LOOPBACK}:{syslog.getsockname()[1]}",
            "quiet_seconds": 3600,
        }
        config = load_config(write_config(tmp_path, free_port(), **settings), tiny.ANALYZERS)
        with Node(config, tiny.ANALYZERS) as node:
            first, second = generate_uid(), generate_uid()
            send(node.port, [*tiny.make_series(first), tiny.dose_screen(first, **situations.OTHER)])
            with silent.accept()[0]:
                send(node.port, [tiny.dose_screen(second)])
                wait_for(lambda: second.encode() in syslog.recv(10_000))
                silent.close()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"alerts": {"to": {"hook": "https://me:hunter2@example.org"}}}, "jsons://HOST/PATH for a webhook"),
        ({"alerts": {"to": "mailtos://me:hunter2@example.org"}}, "names and their URLs"),
        ({"audit_syslog": "tcp://example.org"}, "tcp://HOST:PORT"),
    ],
)
def test_a_wrong_address_is_refused_without_its_password(tmp_path, settings, advice):
    with pytest.raises(ConfigError, match=advice) as error:
        load_config(write_config(tmp_path, 1, **settings))

    assert "hunter2" not in str(error.value)


def test_the_commands_do_not_need_the_secret_of_an_alert(tmp_path):
    assert load_config_for_ledger(write_config(tmp_path, 1, alerts={"to": {"a": "${UNSET}"}})).alerts is None


def test_syslog_gets_each_entry_once_despite_an_outage_and_a_restart(tmp_path):
    def forward(worker, detail):
        bench.do(lambda ledger: ledger.audit("oidc:ann", "read", "1.2.3", detail))
        worker.forward(f"tcp://{LOOPBACK}:{port}")

    def received():
        with server.accept()[0] as connection, connection.makefile() as lines:
            return [re.fullmatch(r"<85>1 \S+\+00:00 \S+ parenchyma - audit - (.*)\n", x)[1] for x in lines]

    bench, port = Bench(tmp_path), free_port()
    with closing(bench.ledger):
        forward(worker := SyslogWorker(bench.site), "During the outage")
        with socket.create_server((LOOPBACK, port)) as server:
            server.settimeout(60)
            forward(worker, "Two\nlines, é")
            forward(SyslogWorker(bench.site), "After the restart")
            entries = [json.loads(line) for line in received() + received()]

    assert [entry["detail"] for entry in entries] == [
        "During the outage",
        "Two\nlines, é",
        "After the restart",
    ]
    assert {(e["actor"], e["action"], e["study"]) for e in entries} == {("oidc:ann", "read", "1.2.3")}


def test_a_local_syslog_socket_gets_a_tag_and_no_header(tmp_path):
    bench, syslog = Bench(tmp_path), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with closing(bench.ledger), syslog, TemporaryDirectory() as short_folder:  # a socket's path is limited
        syslog.bind(path := f"{short_folder}/log")
        syslog.settimeout(60)
        bench.do(lambda ledger: ledger.audit("ann", "exported"))

        SyslogWorker(bench.site).forward(path)

        assert json.loads(syslog.recv(10_000).removeprefix(b"<85>parenchyma: "))["action"] == "exported"
