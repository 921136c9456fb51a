"""Whether the node could take an image now. Anyone may ask, so the answer holds no detail."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from tempfile import TemporaryFile

from fastapi.responses import PlainTextResponse
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

import node.monitoring  # noqa: F401  (they read 0 until something happens)
from analyzers.product import VERSION
from node.config.values import MB
from node.errors import NoSpaceError
from node.intake.receiving import Intake
from node.ledger import queues
from node.ledger.database import Transaction
from node.ledger.tables import AuditRow, FetchRow, StudyRow
from node.lifecycle import FetchState, StudyState
from node.site import Site

FRESH_SECONDS = 1.0  # so that callers with no token cannot keep the ledger busy
SLOWEST_SECONDS = 10.0


class Health:
    def __init__(self, site: Site, intake: Intake) -> None:
        self._site, self._intake = site, intake
        self._check: asyncio.Task[str | None] | None = None
        self._checked_at = 0.0

    async def answer(self) -> PlainTextResponse:
        is_stale = time.monotonic() - self._checked_at > FRESH_SECONDS
        if self._check is None or (self._check.done() and is_stale):
            self._check = asyncio.create_task(asyncio.to_thread(self._find_fault))
            self._checked_at = time.monotonic()
        done, _ = await asyncio.wait([self._check], timeout=SLOWEST_SECONDS)
        fault = done.pop().result() if done else "The disk or the ledger does not answer."
        return PlainTextResponse(f"{fault or 'ok'}\n", 503 if fault else 200)

    def _find_fault(self) -> str | None:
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
        return None

    def _write_to_ledger(self) -> None:
        """A transaction that changes nothing would never reach the disk."""
        with self._site.ledger.write() as ledger:
            ledger.add(row := AuditRow(at=ledger.now, actor="node", action="probed", detail=""))
            ledger.flush()
            ledger.delete(row)


# MERGED: /metrics. Its labels are states and peers' names, never anything of a patient.


def exposition(site: Site) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Ledger(site))
    return generate_latest(registry) + generate_latest(REGISTRY)


class _Ledger(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        config = self._site.config
        yield InfoMetricFamily("parenchyma", "The running version.", {"version": VERSION})
        yield _gauge("disk_free_bytes", "Free space under data_dir.", self._site.data.free_bytes())
        yield _gauge("disk_reserve_bytes", "Images are refused below this.", config.limits.reserve_mb * MB)
        with self._site.ledger.read() as ledger:
            yield from _states(ledger)
            yield _queue_wait(ledger)
            yield from _outbox(ledger, [name for name, peer in config.peers.items() if peer.can_be_called])


def _states(ledger: Transaction) -> Iterator[Metric]:
    studies = dict(ledger.execute(select(StudyRow.state, func.count()).group_by(StudyRow.state)).all())
    yield _gauges("studies", "Studies in the ledger.", "state", {s: studies.get(s, 0) for s in StudyState})
    wanted = dict(ledger.execute(select(FetchRow.state, func.count()).group_by(FetchRow.state)).all())
    yield _gauges("fetches", "Studies asked of peers.", "state", {s: wanted.get(s, 0) for s in FetchState})


def _queue_wait(ledger: Transaction) -> Metric:
    waited_seconds = queues.queue_wait_seconds(ledger)
    return _gauge("queue_wait_seconds", "The longest that new work has waited for a worker.", waited_seconds)


def _outbox(ledger: Transaction, peers: Iterable[str]) -> Iterator[Metric]:
    owed = dict.fromkeys(peers, queues.OutboxStats()) | queues.outbox_stats(ledger)
    objects = {destination: each.objects for destination, each in owed.items()}
    yield _gauges("outbox_objects", "Objects that are owed.", "destination", objects)
    ages = {destination: each.oldest_seconds for destination, each in owed.items()}
    yield _gauges("outbox_age_seconds", "The age of the oldest result that is owed.", "destination", ages)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"parenchyma_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"parenchyma_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
