"""Real Redis and PostgreSQL, a `serve` with no workers of its own, and two `parenchyma worker` processes."""

import json
import os
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import redis
from pydantic import SecretStr
from pydicom.uid import generate_uid
from sqlalchemy import select, update

from node.cluster import WakeupChannel
from node.config import load_config
from node.errors import UnreachableError
from node.ledger import reports
from node.ledger.database import Ledger
from node.ledger.tables import JobRow, StudyRow
from node.lifecycle import JobState
from node.storage import DataDirectory
from tests.cluster import analyzers
from tests.cluster.servers import PASSWORD, Redis, Worker
from tests.faults.scripted import radiograph
from tests.node import tiny
from tests.peers import PARENCHYMA, Receiver, Serve, send, wait_for, write_config

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 180


class Cluster(ExitStack):
    def __init__(self, folder, url):
        super().__init__()
        self.folder, self._url, self.environment = folder, url, analyzers.installed(folder)
        self.workers, self._pauses = [], Path(self.environment["PAUSES"])

    def start(self):
        self.redis, self.pacs = self.enter_context(Redis()), self.enter_context(Receiver())
        self.config_file = self.configure(self.folder)
        self.node = self.enter_context(Serve(self.config_file, self.environment))
        config = load_config(self.config_file, ())
        self.ledger = self.enter_context(closing(Ledger(config.data_dir, url=config.ledger)))
        self.data = DataDirectory(config.data_dir)

    def configure(self, folder, **settings):
        shared = {"ledger": self._url, "broker": self.redis.url, "data_dir": str(self.folder / "data")}
        return write_config(folder, self.pacs.port, workers=0, **shared | settings)

    def ensure_two_workers(self, *arguments):
        while len(living := [worker for worker in self.workers if worker.process.poll() is None]) < 2:
            self.workers.append(self.enter_context(Worker(self.config_file, self.environment, *arguments)))
        assert all(worker.name for worker in living)
        return living

    def send(self, *, paused=False):
        uid = generate_uid()
        if paused:
            (self._pauses / uid).touch()
        assert set(send(self.node.port, tiny.make_pair(uid))) == {0}
        return uid

    def worker_of(self, uid):
        """Wait until a living worker is in the middle of a paused study."""

        def find():
            living = (worker for worker in self.workers if worker.process.poll() is None)
            return next((w for w in living if (self._pauses / f"{uid}-{w.process.pid}").exists()), None)

        return wait_for(find, TIMEOUT_SECONDS)

    def resume(self, *uids):
        for uid in uids:
            (self._pauses / uid).unlink()

    def state(self, uid):
        with self.ledger.read() as ledger:
            return reports.report(ledger, reports.find(ledger, uid)).state

    def wait(self, state, *uids):
        wait_for(lambda: all(self.state(uid) == state for uid in uids), TIMEOUT_SECONDS, 0.2)

    def last_job(self, uid):
        with self.ledger.read() as ledger:
            return ledger.scalar(select(JobRow).join(StudyRow).filter_by(uid=uid).order_by(JobRow.id.desc()))

    def assert_one_result_each(self, *uids):
        self.wait("done", *uids)
        reports_sent = {
            (o.StudyInstanceUID, o.SOPInstanceUID) for o in self.pacs.stored if o.Modality == "SR"
        }
        sent = Counter(study for study, _ in reports_sent)
        assert [sent[uid] for uid in uids] == [1] * len(uids)
        wait_for(lambda: not any(self.data.scratch.iterdir()))
        assert len(list(self.data.root.glob("results/*/*/*"))) == sum(sent.values())
        logs = "".join(process.log for process in (self.node, *self.workers))
        assert [word for word in (PASSWORD, *tiny.PATIENT.values(), "Traceback") if word in logs] == [], logs


@pytest.fixture(scope="module")
def cluster(postgresql, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), postgresql.new_database()) as running:
        running.start()
        yield running


def test_one_message_wakes_a_worker_and_still_does_after_redis_has_restarted():
    def is_woken():
        with ThreadPoolExecutor() as pool, suppress(UnreachableError):
            woken = pool.submit(listener.wait, 0.5)
            sender.wake_workers()
            return woken.result()

    with Redis() as broker:
        sender, listener = (WakeupChannel(SecretStr(broker.url)) for _ in range(2))
        with closing(sender), listener.listening("test"):
            wait_for(is_woken)
            broker.crash()
            assert not is_woken()
            broker.start()
            wait_for(is_woken)


def test_killing_a_worker_mid_analysis_and_restarting_redis_mid_queue_loses_and_repeats_nothing(cluster):
    cluster.ensure_two_workers()
    begun = [cluster.send(paused=True) for _ in range(2)]
    victim, survivor = map(cluster.worker_of, begun)
    queued = [cluster.send() for _ in range(3)]
    cluster.wait("queued", *queued)
    with cluster.data.create(f"{cluster.last_job(begun[0]).folder}/half-written.dcm"):
        os.killpg(victim.process.pid, signal.SIGKILL)
    victim.process.wait()
    cluster.redis.crash()
    cluster.node.wait_for_log("The broker does not answer")
    cluster.resume(*begun)
    cluster.wait("done", begun[1], queued[0])  # with no broker at all
    cluster.redis.start()
    with cluster.ledger.write() as ledger:  # in place of waiting out the minute of its lease
        dead = update(JobRow).filter_by(worker=victim.name, state=JobState.RUNNING)
        assert ledger.execute(dead.values(lease_ends_at=ledger.now)).rowcount == 1
    cluster.assert_one_result_each(*begun, *queued)
    assert (cluster.last_job(begun[0]).attempts, cluster.last_job(begun[0]).worker) == (2, survivor.name)


def test_restarting_postgresql_mid_analysis_refuses_images_meanwhile_and_costs_no_attempt(
    cluster, postgresql
):
    cluster.ensure_two_workers()
    begun = [cluster.send(paused=True) for _ in range(2)]
    workers = list(map(cluster.worker_of, begun))
    queued, late = cluster.send(), tiny.make_pair(generate_uid())
    postgresql.crash()
    try:
        assert send(cluster.node.port, late[:2]) == [0xA700] * 2
        cluster.resume(begun[0])
        workers[0].wait_for_log("so analysis waits")
    finally:
        postgresql.start()
    cluster.resume(begun[1])
    assert set(send(cluster.node.port, late)) == {0}
    cluster.assert_one_result_each(*begun, queued, late[0].StudyInstanceUID)
    assert [cluster.last_job(uid).attempts for uid in begun] == [1, 1]


def test_a_radiograph_overtakes_the_cts_and_the_broker_carries_only_an_empty_message(cluster, uid):
    cluster.ensure_two_workers()
    begun = [cluster.send(paused=True) for _ in range(2)]
    assert len(set(map(cluster.worker_of, begun))) == 2
    with redis.from_url(cluster.redis.url) as client, client.pubsub(ignore_subscribe_messages=True) as tap:
        wait_for(lambda: client.pubsub_numpat())  # the workers are back, though Redis was restarted
        tap.psubscribe("*")
        queued = cluster.send()
        message = wait_for(tap.get_message)["data"]
    assert send(cluster.node.port, radiograph(uid)) == [0]
    cluster.wait("declined", uid)
    assert cluster.state(queued) == "queued"
    cluster.resume(*begun)
    cluster.assert_one_result_each(*begun, queued)
    envelope = json.loads(message)
    assert (envelope["content-type"], envelope["headers"]["argsrepr"]) == ("application/json", "()")
    assert queued.encode() not in message


def test_a_worker_that_is_stopped_returns_its_study_without_using_an_attempt(cluster):
    cluster.ensure_two_workers()
    first = cluster.worker_of(uid := cluster.send(paused=True))
    assert first.stop() == 0
    second = cluster.worker_of(uid)
    cluster.resume(uid)
    cluster.assert_one_result_each(uid)
    assert (cluster.last_job(uid).attempts, cluster.last_job(uid).worker) == (1, second.name)


def test_a_worker_waits_while_its_file_differs_from_the_reloaded_nodes_and_then_resumes(cluster):
    worker, _ = cluster.ensure_two_workers()
    cluster.configure(cluster.folder, palette="paper")
    cluster.node.process.send_signal(signal.SIGHUP)
    cluster.node.wait_for_log("Reloaded the config")
    cluster.configure(cluster.folder)
    uid = cluster.send()
    worker.wait_for_log("This worker and `serve` differ in palette")
    assert cluster.state(uid) == "queued"
    cluster.configure(cluster.folder, palette="paper")
    cluster.assert_one_result_each(uid)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"delivery": "hold"}, "differ in delivery"), ({"data_dir": "."}, "Mount the share")],
)
def test_a_worker_with_other_settings_or_without_the_share_does_not_start(
    cluster, tmp_path, settings, advice
):
    command = [PARENCHYMA, "worker", "--config", cluster.configure(tmp_path, **settings)]
    environment = os.environ | cluster.environment
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (ended.returncode, advice in ended.stderr) == (1, True), ended.stderr
