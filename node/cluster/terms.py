"""All that could make a worker's results differ from those of `serve`. A worker must match it to claim."""

import hashlib
import time
from collections.abc import Sequence

from sqlalchemy import select, update

from analyzers.models.folder import ModelError, read_card
from analyzers.models.store import as_known_here
from analyzers.product import VERSION
from analyzers.protocol import Analyzer
from node.config import Config
from node.config.rules import DeliverySettings
from node.errors import StartError
from node.ledger.database import Transaction
from node.ledger.tables import ClusterRow


def terms_of(config: Config, analyzers: Sequence[Analyzer]) -> dict[str, str]:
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


def publish(ledger: Transaction, terms: dict[str, str] | None) -> None:
    ledger.execute(update(ClusterRow).values(terms=terms))


def check(ledger: Transaction, own: dict[str, str]) -> None:
    """Raise a `StartError` that says why a worker with these terms may take no study."""
    if (wanted := ledger.scalar(select(ClusterRow.terms))) is None:
        raise StartError("No `parenchyma serve` with a broker has started on this ledger. Start it first.")
    if differing := [name for name in own | wanted if own.get(name) != wanted.get(name)]:
        raise StartError(f"This worker and `serve` differ in {', '.join(differing)}. Make them the same.")


def _model(config: Config, task: str) -> str | None:
    """Its card holds the checksum of its weights, and whether this machine knows it as validated."""
    try:
        folder = getattr(config.models, task)
        return as_known_here(read_card(folder)).model_dump_json() if folder else None
    except ModelError:
        return "unreadable"
