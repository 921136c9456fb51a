"""/healthz and /metrics. Neither reveals anything about a patient."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from tempfile import TemporaryFile

from fastapi import Request
from fastapi.responses import PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

import node.monitoring  # noqa: F401  (registers the counters, so that they are exported from the start)
from analyzers.product import VERSION
from node.config.access import Role
from node.config.values import MB
from node.errors import NoSpaceError
from node.intake.receiving import Intake
from node.ledger import queues
from node.ledger.database import Transaction
from node.ledger.tables import AuditRow, FetchRow, StudyRow
from node.lifecycle import FetchState, StudyState
from node.site import Site
from node.web.dependencies import SiteDep
from node.web.roles import PUBLIC, requires

CACHE_SECONDS = 1.0  # so that unauthenticated callers cannot keep the ledger busy
TIMEOUT_SECONDS = 10.0


class HealthCheck:
    """Checks whether the node could store and analyse an image now. It is public, so it gives no details."""

    def __init__(self, site: Site, intake: Intake) -> None:
        self._site, self._intake = site, intake
        self._check: asyncio.Task[str | None] | None = None
        self._checked_at = 0.0

    async def respond(self) -> PlainTextResponse:
        is_stale = time.monotonic() - self._checked_at > CACHE_SECONDS
        if self._check is None or (self._check.done() and is_stale):
            self._check = asyncio.create_task(asyncio.to_thread(self._find_problem))
            self._checked_at = time.monotonic()
        done, _ = await asyncio.wait([self._check], timeout=TIMEOUT_SECONDS)
        problem = done.pop().result() if done else "The disk or the ledger does not respond."
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    def _find_problem(self) -> str | None:
        try:
            self._intake.check_room(0, 0)
            TemporaryFile(dir=self._site.data.scratch).close()
            self._write_to_ledger()
        except NoSpaceError:
            return "The disk is down to its reserve."
        except OSError:
            return "The data directory cannot be written."
        except SQLAlchemyError:
            return "The ledger cannot be written."
        if self._site.worker_start_failures:
            return "A worker cannot start. Images are still received. The log has the cause."
        return None

    def _write_to_ledger(self) -> None:
        """Add and delete a row, since a transaction that changes nothing never reaches the disk."""
        with self._site.ledger.write() as ledger:
            ledger.add(row := AuditRow(at=ledger.now, actor="node", action="probed", detail=""))
            ledger.flush()
            ledger.delete(row)


@requires(PUBLIC)
async def health(request: Request) -> Response:
    check: HealthCheck = request.app.state.health
    return await check.respond()


@requires(Role.READ)
def metrics(site: SiteDep) -> Response:
    registry = CollectorRegistry()
    registry.register(_LedgerCollector(site))
    return Response(generate_latest(registry) + generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST)


class _LedgerCollector(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        config = self._site.config
        yield InfoMetricFamily("parenchyma", "The running version.", {"version": VERSION})
        yield _gauge("disk_free_bytes", "Free space under data_dir.", self._site.data.free_bytes())
        yield _gauge("disk_reserve_bytes", "Images are refused below this.", config.limits.reserve_mb * MB)
        with self._site.ledger.read() as ledger:
            yield from _states(ledger)
            waited_seconds = queues.queue_wait_seconds(ledger)
            yield _gauge("queue_wait_seconds", "The longest wait of new work for a worker.", waited_seconds)
            yield from _outbox(ledger, [name for name, peer in config.peers.items() if peer.can_be_called])


def _states(ledger: Transaction) -> Iterator[Metric]:
    studies = dict(ledger.execute(select(StudyRow.state, func.count()).group_by(StudyRow.state)).all())
    yield _gauges("studies", "Studies in the ledger.", "state", {s: studies.get(s, 0) for s in StudyState})
    wanted = dict(ledger.execute(select(FetchRow.state, func.count()).group_by(FetchRow.state)).all())
    yield _gauges("fetches", "Back-fill requests.", "state", {s: wanted.get(s, 0) for s in FetchState})


def _outbox(ledger: Transaction, peers: Iterable[str]) -> Iterator[Metric]:
    owed = dict.fromkeys(peers, queues.OutboxStats()) | queues.outbox_stats(ledger)
    objects = {destination: each.objects for destination, each in owed.items()}
    yield _gauges("outbox_objects", "Objects waiting to be sent.", "destination", objects)
    ages = {destination: each.oldest_seconds for destination, each in owed.items()}
    yield _gauges("outbox_age_seconds", "The age of the oldest unsent result.", "destination", ages)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"parenchyma_{name}", description, value)


def _gauges(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"parenchyma_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
