"""Workers on other machines, which share the node's ledger and data directory. Celery only wakes them.

`serve` runs a `Dispatcher`, and `parenchyma worker` runs `remote_worker`.
"""

import hashlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from celery import Celery
from celery.worker import state
from kombu.common import Broadcast
from kombu.exceptions import OperationalError
from pydantic import SecretStr
from redis import RedisError
from sqlalchemy import select, update

from analyzers.models.store import ModelError, read_card, without_foreign_validation
from analyzers.product import VERSION
from analyzers.protocol import Analyzer, installed_analyzers
from node.assignments import Assignment
from node.config import Config, load_config_for_worker, merge_reloaded_config
from node.config.rules import DeliverySettings
from node.errors import ConfigError, StartError, UnreachableError
from node.ledger import pairing, queues
from node.ledger.database import Ledger, Transaction
from node.ledger.tables import ClusterRow
from node.lifecycle import JobClass
from node.site import Site, Threads
from node.workers.scheduler import WorkerPool
from node.workers.supervisor import JobClaimer

log = logging.getLogger(__name__)

TASK = EXCHANGE = "parenchyma.wake"
TIMEOUT_SECONDS = 3.0
WAKE_SECONDS = 0.25
PAUSE_SECONDS = 2.0
POLL_SECONDS = 5.0  # how often a worker checks the ledger without a wake-up, as when Redis is down
STOP_CHECK_SECONDS = 0.2


class WakeupChannel:
    """Broadcasts one message, "there is work", to every worker. The message has no arguments."""

    def __init__(self, broker: SecretStr) -> None:
        self._app = _celery_app(broker.get_secret_value())
        self._woken = threading.Condition()

    def wake_workers(self) -> None:
        try:
            # Celery treats an undeclared exchange as direct, and the message would then reach no worker.
            self._app.send_task(TASK, declare=[self._app.amqp.default_queue.exchange], retry=False)
        except (OperationalError, RedisError) as error:
            raise UnreachableError(f"The broker does not answer: {str(error).rstrip('.')}.") from error

    def wait(self, timeout_seconds: float) -> bool:
        with self._woken:
            return self._woken.wait(timeout_seconds)

    @contextmanager
    def listening(self, name: str) -> Iterator[None]:
        """Run Celery's consumer in a thread, where it handles no signals. It reconnects by itself."""

        def wake() -> None:
            with self._woken:
                self._woken.notify_all()

        self._app.task(wake, name=TASK, shared=False)
        self._app.set_default()
        standalone = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
        worker = self._app.WorkController(hostname=name, pool_cls="solo", concurrency=1, **standalone)
        threading.Thread(target=worker.start, name="celery", daemon=True).start()
        try:
            yield
        finally:
            state.should_stop = 0  # Celery's exit code. The consumer has no job, so do not wait for it

    def close(self) -> None:
        self._app.close()


def _celery_app(url: str) -> Celery:
    for library in ("celery", "kombu"):  # they log each message, and a traceback for each reconnection
        logging.getLogger(library).setLevel(logging.CRITICAL)
    app = Celery("parenchyma", broker=url, set_as_current=False, fixups=[])
    timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    app.conf.update(
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_queues=[Broadcast(EXCHANGE)],
        task_default_queue=EXCHANGE,
        worker_enable_remote_control=False,  # otherwise anyone who reaches Redis could stop a worker
        worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none, but Celery warns
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={**timeouts, "socket_keepalive": True, "max_retries": 0},
    )
    return app


def settings_digests(config: Config, analyzers: Sequence[Analyzer]) -> dict[str, str]:
    """Hash each setting that can change a result. The ledger stores hashes, as a rule may name a patient."""
    limits = config.limits
    settings = {
        "the version of Parenchyma": VERSION,
        "the installed analyzers": [(each.name, each.version) for each in analyzers],
        "the time zone": (time.timezone, time.altzone),  # pages print local times
        "rules": [rule.with_defaults(config) for rule in config.rules],
        "peers": sorted((name, peer.objects, peer.can_be_called) for name, peer in config.peers.items()),
        "fetch_priors_from": config.fetch_priors_from,
        "limits": (limits.attempts, limits.replacements, limits.analysis_seconds),
        **{
            key: getattr(config, key)
            for key in (*DeliverySettings.model_fields, "palette", "emphysema_hu", "trapping_hu")
        },
        **{f"models.{task}": _model_card(config, task) for task, _ in config.models},
    }
    return {name: hashlib.sha256(repr(value).encode()).hexdigest() for name, value in settings.items()}


def check_digests(ledger: Transaction, own: dict[str, str]) -> None:
    """Raise a `StartError` unless a worker's own settings match those that the node has published."""
    if (wanted := ledger.scalar(select(ClusterRow.terms))) is None:
        raise StartError("No `parenchyma serve` with a broker has started on this ledger. Start it first.")
    if differing := [name for name in own | wanted if own.get(name) != wanted.get(name)]:
        raise StartError(f"This worker and `serve` differ in {', '.join(differing)}. Make them the same.")


def _model_card(config: Config, task: str) -> str | None:
    """The card has the weights' checksum, and a validation only if this machine has the record of it."""
    try:
        folder = getattr(config.models, task)
        return without_foreign_validation(read_card(folder)).model_dump_json() if folder else None
    except ModelError:
        return "unreadable"


class Dispatcher:
    """Publishes the node's settings to remote workers, wakes them, and removes files that dead ones left."""

    def __init__(self, site: Site, broker: SecretStr) -> None:
        self._site, self._wakeups = site, WakeupChannel(broker)
        self._published: dict[str, str] | None = None
        self._publishing = threading.Lock()
        self._is_broker_down = False

    def start(self, threads: Threads) -> None:
        threads.enter_context(closing(self._wakeups))
        self.publish()
        threads.repeat("wakeup", self._wake_workers_and_wait)
        threads.repeat("dispatcher", self._refresh_and_sweep)

    def publish(self) -> None:
        with self._publishing:
            if (current := settings_digests(self._site.config, self._site.analyzers)) != self._published:
                with self._site.ledger.write() as ledger:
                    ledger.execute(update(ClusterRow).values(terms=current))
                self._published = current

    def _wake_workers_and_wait(self) -> None:
        """Repeat the wake-up for as long as any job waits, so that a lost message does not matter."""
        with self._site.ledger.read() as ledger:
            has_work = queues.has_work(ledger)
        if has_work:
            self._wake_workers()
        self._site.stopping.wait(PAUSE_SECONDS if self._is_broker_down else WAKE_SECONDS)

    def _wake_workers(self) -> None:
        try:
            self._wakeups.wake_workers()
        except UnreachableError as error:
            if not self._is_broker_down:
                log.warning("%s Without it, workers start each study a few seconds later.", error)
            self._is_broker_down = True
        else:
            if self._is_broker_down:
                log.info("The broker answers again.")
            self._is_broker_down = False

    def _refresh_and_sweep(self) -> None:
        if not self._site.stopping.wait(PAUSE_SECONDS):
            self.publish()  # a model may have been validated
            self._site.data.sweep(self._site.is_recorded, self._may_be_in_use)

    def _may_be_in_use(self, name: str) -> bool:
        """A single file is being written by this process. A folder is in use while its job runs."""
        return name.endswith(".dcm") or self._site.writer_of(name) is not None


@contextmanager
def remote_worker(config_file: Path, job_class: JobClass, processes: int) -> Iterator[None]:
    config = load_config_for_worker(config_file)
    assert config.broker
    ledger, wakeups = Ledger(config.data_dir, url=config.ledger), WakeupChannel(config.broker)
    with closing(ledger), closing(wakeups):
        site = Site(config, installed_analyzers(), ledger)
        ledger.check_schema()
        with ledger.translate_errors(), ledger.read() as transaction:
            check_digests(transaction, settings_digests(config, site.analyzers))
        claimer = RemoteJobClaimer(site, config_file, wakeups, job_class, processes)
        with wakeups.listening(claimer.name), Threads(site.stopping) as threads:
            WorkerPool(site, claimer).start(threads)
            log.info("Working as %s, taking %s.", claimer.name, job_class)
            yield


class RemoteJobClaimer(JobClaimer):
    """Claims a job only while this worker's settings match the node's."""

    def __init__(
        self, site: Site, config_file: Path, wakeups: WakeupChannel, job_class: JobClass, processes: int
    ) -> None:
        super().__init__(site, f"{os.getpid()}@{socket.gethostname()}", job_class, processes)
        self._config_file, self._wakeups = config_file, wakeups
        self._mismatch: str | None = None

    def await_work(self) -> None:
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline and not self._site.stopping.is_set():
            if self._wakeups.wait(STOP_CHECK_SECONDS) and not self._mismatch:
                return

    def claim(self, *, only_quick: bool) -> Assignment | None:
        """On a mismatch, reread the config file: `serve` may have been reloaded with new settings."""
        with suppress(StartError):
            return self._claim_with_config(self._site.config, only_quick)
        try:
            config, _ = merge_reloaded_config(self._site.config, load_config_for_worker(self._config_file))
            return self._claim_with_config(config, only_quick)
        except (ConfigError, StartError) as error:
            self._log_mismatch(str(error))
            return None

    def _claim_with_config(self, config: Config, only_quick: bool) -> Assignment | None:
        """Read all files before taking the ledger's write lock, because a network share can hang."""
        site, own = self._site, settings_digests(config, self._site.analyzers)
        with site.ledger.read() as ledger:
            pairing.check(ledger.connection(), config.data_dir)
        with site.ledger.write() as ledger:
            check_digests(ledger, own)
            site.config = config
            self._log_mismatch(None)
            return self._claim_in(ledger, only_quick)

    def _log_mismatch(self, mismatch: str | None) -> None:
        if mismatch and mismatch != self._mismatch:
            log.error("%s Until then, this worker analyses no study.", mismatch)
        elif self._mismatch and not mismatch:
            log.info("This worker's settings match those of `serve` again.")
        self._mismatch = mismatch
