"""Workers on other machines. They share the ledger and the data directory, and Celery wakes them."""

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

# MERGED: The broker's one message, "there is work". It goes to every worker, and has no arguments.


TASK = EXCHANGE = "parenchyma.wake"
TIMEOUT_SECONDS = 3.0


class WakeupChannel:
    def __init__(self, broker: SecretStr) -> None:
        self._app = _celery(broker.get_secret_value())
        self._rung = threading.Condition()

    def wake_workers(self) -> None:
        try:
            # Undeclared, the exchange would count as a direct one, and the message would reach nobody.
            self._app.send_task(TASK, declare=[self._app.amqp.default_queue.exchange], retry=False)
        except (OperationalError, RedisError) as error:
            raise UnreachableError(f"The broker does not answer: {str(error).rstrip('.')}.") from error

    def wait(self, timeout_seconds: float) -> bool:
        with self._rung:
            return self._rung.wait(timeout_seconds)

    @contextmanager
    def listening(self, name: str) -> Iterator[None]:
        """Celery's worker gets a thread, and so no signals. It forks nothing, and reconnects by itself."""

        def wake() -> None:
            with self._rung:
                self._rung.notify_all()

        self._app.task(wake, name=TASK, shared=False)
        self._app.set_default()
        alone = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
        worker = self._app.WorkController(hostname=name, pool_cls="solo", concurrency=1, **alone)
        threading.Thread(target=worker.start, name="celery", daemon=True).start()
        try:
            yield
        finally:
            state.should_stop = 0  # an exit code. It holds no work, so it is not waited for

    def close(self) -> None:
        self._app.close()


def _celery(url: str) -> Celery:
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
        worker_enable_remote_control=False,  # or whoever reaches Redis could stop a worker
        worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none, but Celery warns
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={**timeouts, "socket_keepalive": True, "max_retries": 0},
    )
    return app


# MERGED: All that could make a worker's results differ from those of `serve`. A worker must match it to claim.  # noqa: E501


def settings_digests(config: Config, analyzers: Sequence[Analyzer]) -> dict[str, str]:
    """Digests, since a rule may name a patient."""
    limits = config.limits
    terms = {
        "the version of Parenchyma": VERSION,
        "the installed analyzers": [(each.name, each.version) for each in analyzers],
        "the time zone": (time.timezone, time.altzone),  # pages print local times
        "rules": [rule.with_defaults(config) for rule in config.rules],
        "peers": sorted((name, peer.objects, peer.can_be_called) for name, peer in config.peers.items()),
        "limits": (limits.attempts, limits.replacements, limits.analysis_seconds),
        **{
            key: getattr(config, key)
            for key in (*DeliverySettings.model_fields, "palette", "emphysema_hu", "trapping_hu")
        },
        **{f"models.{task}": _model(config, task) for task, _ in config.models},
    }
    return {name: hashlib.sha256(repr(value).encode()).hexdigest() for name, value in terms.items()}


def publish_digests(ledger: Transaction, terms: dict[str, str] | None) -> None:
    ledger.execute(update(ClusterRow).values(terms=terms))


def check_digests(ledger: Transaction, own: dict[str, str]) -> None:
    """Raise a `StartError` that says why a worker with these terms may take no study."""
    if (wanted := ledger.scalar(select(ClusterRow.terms))) is None:
        raise StartError("No `parenchyma serve` with a broker has started on this ledger. Start it first.")
    if differing := [name for name in own | wanted if own.get(name) != wanted.get(name)]:
        raise StartError(f"This worker and `serve` differ in {', '.join(differing)}. Make them the same.")


def _model(config: Config, task: str) -> str | None:
    """Its card holds the checksum of its weights, and whether this machine knows it as validated."""
    try:
        folder = getattr(config.models, task)
        return without_foreign_validation(read_card(folder)).model_dump_json() if folder else None
    except ModelError:
        return "unreadable"


# MERGED: What `serve` does for its remote workers: states the terms, wakes them, and clears up after dead ones.  # noqa: E501


log = logging.getLogger(__name__)

RING_SECONDS = 0.25
PAUSE_SECONDS = 2.0


class Dispatcher:
    def __init__(self, site: Site, broker: SecretStr) -> None:
        self._site, self._bell = site, WakeupChannel(broker)
        self._published: dict[str, str] | None = None
        self._publishing = threading.Lock()
        self._has_warned = False

    def start(self, threads: Threads) -> None:
        threads.enter_context(closing(self._bell))
        self.publish()
        threads.repeat("bell", self._ring_or_wait)
        threads.repeat("dispatcher", self._tend)

    def publish(self) -> None:
        with self._publishing:
            if (current := settings_digests(self._site.config, self._site.analyzers)) != self._published:
                with self._site.ledger.write() as ledger:
                    publish_digests(ledger, current)
                self._published = current

    def _ring_or_wait(self) -> None:
        """It rings for as long as any job waits, so no one message matters."""
        with self._site.ledger.read() as ledger:
            has_work = queues.has_work(ledger)
        if has_work:
            self._ring()
        self._site.stopping.wait(PAUSE_SECONDS if self._has_warned else RING_SECONDS)

    def _ring(self) -> None:
        try:
            self._bell.wake_workers()
        except UnreachableError as error:
            if not self._has_warned:
                log.warning("%s Workers find their studies a few seconds later without it.", error)
            self._has_warned = True
        else:
            if self._has_warned:
                log.info("The broker answers again.")
            self._has_warned = False

    def _tend(self) -> None:
        if not self._site.stopping.wait(PAUSE_SECONDS):
            self.publish()  # a model may have been validated
            self._site.data.sweep(self._site.is_recorded, self._may_be_in_hand)

    def _may_be_in_hand(self, name: str) -> bool:
        """A single file is this process's own, and a folder is a job's."""
        return name.endswith(".dcm") or self._site.writer_of(name) is not None


# MERGED: A worker on another machine: the node's own supervisors, woken by the bell and bound by its terms.


UNWOKEN_SECONDS = 5.0  # it looks in the ledger this often with no message, as when Redis is down
STOP_SECONDS = 0.2


@contextmanager
def remote_worker(config_file: Path, job_class: JobClass, processes: int) -> Iterator[None]:
    config = load_config_for_worker(config_file)
    assert config.broker
    with (
        closing(Ledger(config.data_dir, url=config.ledger)) as ledger,
        closing(WakeupChannel(config.broker)) as bell,
    ):
        site = Site(config, installed_analyzers(), ledger)
        ledger.check_schema()
        with ledger.translate_errors(), ledger.read() as transaction:
            check_digests(transaction, settings_digests(config, site.analyzers))
        claimer = RemoteClaimant(site, config_file, bell, job_class, processes)
        with bell.listening(claimer.name), Threads(site.stopping) as threads:
            WorkerPool(site, claimer).start(threads)
            log.info("Working as %s, taking %s.", claimer.name, job_class)
            yield


class RemoteClaimant(JobClaimer):
    def __init__(
        self, site: Site, config_file: Path, bell: WakeupChannel, job_class: JobClass, processes: int
    ) -> None:
        super().__init__(site, f"{os.getpid()}@{socket.gethostname()}", job_class, processes)
        self._config_file, self._bell = config_file, bell
        self._objection: str | None = None

    def await_work(self) -> None:
        deadline = time.monotonic() + UNWOKEN_SECONDS
        while time.monotonic() < deadline and not self._site.stopping.is_set():
            if self._bell.wait(STOP_SECONDS) and not self._objection:
                return

    def claim(self, *, only_quick: bool) -> Assignment | None:
        """If `serve` has been reloaded, this worker's file may have the new settings too."""
        with suppress(StartError):
            return self._claim_under(self._site.config, only_quick)
        try:
            config, _ = merge_reloaded_config(self._site.config, load_config_for_worker(self._config_file))
            return self._claim_under(config, only_quick)
        except (ConfigError, StartError) as error:
            self._object(str(error))
            return None

    def _claim_under(self, config: Config, only_quick: bool) -> Assignment | None:
        """Files are read before the ledger is locked, since a share can hang."""
        site, own = self._site, settings_digests(config, self._site.analyzers)
        with site.ledger.read() as ledger:
            pairing.check(ledger.connection(), config.data_dir)
        with site.ledger.write() as ledger:
            check_digests(ledger, own)
            site.config = config
            self._object(None)
            return self._claim_in(ledger, only_quick)

    def _object(self, objection: str | None) -> None:
        if objection and objection != self._objection:
            log.error("%s It takes no study meanwhile.", objection)
        elif self._objection and not objection:
            log.info("This worker agrees with `serve` again.")
        self._objection = objection
